"""A frozen backbone's output for each image: computed once, and kept for all workers and runs."""

import contextlib
import copy
import hashlib
import itertools
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedflower.core import files
from fedflower.core.seeds import stream
from fedflower.data.dataset import AnyImages, Images, Shape
from fedflower.data.files.cache import cache_dir, private_folder
from fedflower.data.stored import digests_of
from fedflower.learning.devices import to_device
from fedflower.learning.heads import as_logits, head_of

# Every batch is filled up to this size. A kernel's order of sums follows the batch's shape, so
# an image's features then do not depend on which images happened to be computed with it.
BATCH = 16
BATCHES_AT_ONCE = 16  # between two writes, so that an interrupted run keeps its work
LOCK_SECONDS = 600
ROUNDING = 1e-4  # of the largest feature

View = Callable[[Tensor], Tensor]
Fold = Callable[[nn.Module], None]


class FrozenFeatures:
    """A model in two parts: a backbone that never changes, and a linear ``head`` on its output.

    ``head`` shares the model's parameters, under the same names. The split
    ``is_exact_in_training`` unless the backbone has dropout or the like. ``fold`` may replace
    the layers of a copy of the backbone by quicker ones.
    """

    def __init__(
        self, model: nn.Module, path: str, view: View, shape: Shape, fold: Fold | None
    ) -> None:
        self._path, self.head = path, _head_alone(model, path)
        linear = model.get_submodule(path)
        self.has_bias = linear.bias is not None
        backbone = _copied(model, {id(linear): nn.Identity()}).eval()
        self._view, self._device = view, next(model.parameters()).device
        self._threads = torch.get_num_threads()
        probe = stream(0, "probe").integers(256, size=(BATCH, *shape), dtype=np.uint8)
        with torch.no_grad():
            images = view(to_device(probe[:2], self._device))
            features = as_logits(backbone(images))
            logits, self.size = self.head(features), features.shape[-1]
            if features.ndim != 2 or not torch.equal(as_logits(model.eval()(images)), logits):
                raise ValueError("the model does more than apply its head to features")
            self.is_exact_in_training = torch.equal(as_logits(model.train()(images)), logits)
            self._backbone = _folded(backbone, fold, images, features) if fold else backbone
        # The probe's features tell apart code, preprocessing, devices and numbers of threads.
        self._probe = self._computed(probe)
        digest = hashlib.sha256(self._probe.tobytes())
        for tensor in backbone.state_dict().values():
            digest.update(np.ascontiguousarray(tensor.cpu().numpy()).data)
        self._file = cache_dir() / "features" / f"{digest.hexdigest()[:24]}.sqlite"

    @classmethod
    def of(
        cls, model: nn.Module, classes: int, view: View, shape: Shape, fold: Fold | None
    ) -> "FrozenFeatures | None":
        """Split a model of which only a final linear layer is trained."""
        path, head = head_of(model, classes) or ("", None)
        if not (path and isinstance(head, nn.Linear)):
            return None
        if {p for p in model.parameters() if p.requires_grad} != set(head.parameters()):
            return None
        try:
            return cls(model, path, view, shape, fold)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the model cannot be copied or taken apart, and so it runs whole
            return None

    def with_head_of(self, model: nn.Module) -> "FrozenFeatures":
        """Return the split of another model with the same backbone, without probing that again."""
        other = copy.copy(self)
        other.head = _head_alone(model, self._path)
        return other

    def is_cache_usable(self) -> bool:
        """Tell whether features that are computed now can be found later."""
        with contextlib.suppress(OSError, sqlite3.Error), _opened(self._file):
            return True
        return False

    def __call__(self, images: AnyImages, threads: int = 1) -> Tensor:
        """Return the features of 8-bit images, on the device. ``threads`` change no bit."""
        keys = digests_of(images)
        features = np.empty((len(images), self._probe.shape[1]), self._probe.dtype)
        known = _read(self._file, keys)
        for row, key in enumerate(keys):
            if key in known:
                features[row] = np.frombuffer(known[key], features.dtype)
        missing = [row for row, key in enumerate(keys) if key not in known]
        # A batch has one thread of the pool to itself, with torch's own threads as they are here.
        pool = ThreadPoolExecutor(threads, "features", torch.set_num_threads, (self._threads,))
        try:
            computed = (pool.map if threads > 1 else map)(
                lambda rows: self._computed(images[list(rows)]), _pieces(missing, BATCH)
            )
            for rows in _pieces(missing, BATCH * BATCHES_AT_ONCE):
                batches = itertools.islice(computed, BATCHES_AT_ONCE)
                features[list(rows)] = np.concatenate(list(batches))
                _write(self._file, [(keys[row], features[row].tobytes()) for row in rows])
        finally:
            pool.shutdown(cancel_futures=True)
        return to_device(features, self._device)

    @torch.no_grad()
    def _computed(self, images: Images) -> np.typing.NDArray[np.floating]:
        full = to_device(np.resize(images, (BATCH, *images.shape[1:])), self._device)
        return as_logits(self._backbone(self._view(full)))[: len(images)].cpu().numpy()


def _copied(model: nn.Module, replaced: dict[int, nn.Module]) -> nn.Module:
    """Return a copy that shares the model's tensors, with some layers replaced, by their id."""
    shared = {id(each): each for each in itertools.chain(model.parameters(), model.buffers())}
    return copy.deepcopy(model, {**shared, **replaced})


def _folded(backbone: nn.Module, fold: Fold, images: Tensor, features: Tensor) -> nn.Module:
    """Return a folded copy if it gives these features. A variant with other layers does not."""
    with contextlib.suppress(AttributeError, TypeError, RuntimeError):
        fold(folded := _copied(backbone, {}))
        if (as_logits(folded(images)) - features).abs().max() <= ROUNDING * features.abs().max():
            return folded
    return backbone


def _head_alone(model: nn.Module, path: str) -> nn.Module:
    """Return the layer at ``path``, nested so that its parameters keep their names."""
    head = model.get_submodule(path)
    for name in reversed(path.split(".")):
        head, inner = nn.Sequential(), head
        head.add_module(name, inner)
    return head


def _pieces(rows: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[sqlite3.Connection]:
    private_folder(file.parent.name)  # which may have been deleted meanwhile
    file.touch(files.PRIVATE_FILE)  # which also marks it as used
    with contextlib.closing(sqlite3.connect(file, timeout=LOCK_SECONDS)) as table, table:
        table.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, value BLOB)")
        yield table


def _read(file: Path, keys: list[bytes]) -> dict[bytes, bytes]:
    """Return the features that are kept. A cache that cannot be used costs only time."""
    query = "SELECT image, value FROM features WHERE image = ?"
    with contextlib.suppress(OSError, sqlite3.Error), _opened(file) as table:
        table.execute("BEGIN")  # or each query would take the file's lock anew
        return dict(row for key in keys for row in table.execute(query, (key,)))
    return {}


def _write(file: Path, rows: list[tuple[bytes, bytes]]) -> None:
    with contextlib.suppress(OSError, sqlite3.Error), _opened(file) as table:
        table.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)
