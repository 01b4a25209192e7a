"""Writing a run folder, one process at a time."""

import contextlib
import io
import itertools
import re
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
import tomli_w

from fedflower.config.defaults import DERIVED, derived_in
from fedflower.config.resolution import read_toml
from fedflower.config.settings import Settings
from fedflower.core import files
from fedflower.errors import setting_error
from fedflower.runs.checkpoints import Arrays, Checkpoints
from fedflower.runs.contents import CHECKPOINTS, CONFIG, METRICS, MODEL, PARTITION, STATUS, SUMMARY
from fedflower.runs.deployment import DEPLOYMENT
from fedflower.runs.migrate import FORMAT


class RunFolder:
    """A run folder that this process has to itself."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / CHECKPOINTS)

    @classmethod
    @contextlib.contextmanager
    def create(cls, settings: Settings) -> Iterator["RunFolder"]:
        """Make the folder for a new run. One that holds anything is refused."""
        try:
            path = Path(settings.out) if settings.out else _fresh_path(settings.dataset)
            files.make_folder(path)
            require_empty(path)
            with contextlib.suppress(PermissionError):  # in another user's, its files are private
                path.chmod(0o700)
        except OSError as error:
            advice = f"cannot make this folder ({error.strerror}); choose another."
            raise setting_error("out", settings.out or "runs", advice) from None
        with cls.open(path) as folder:
            require_empty(path)  # again, now that nobody else can start here
            (path / DEPLOYMENT).unlink(missing_ok=True)  # of a cloud that was killed as it began
            yield folder

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path) -> Iterator["RunFolder"]:
        """Take the folder's lock, which the system frees if this process dies."""
        with files.locked(path, wait=False):
            for written in (path, path / CHECKPOINTS):
                files.remove_partials(written)
            yield cls(path)

    def write_setup(self, settings: Settings, partition: bytes) -> None:
        """Record the settings and the partition."""
        derived: object = derived_in(settings)
        if self.has_begun():  # a resume takes every value as given
            derived = read_toml(self.path / CONFIG, "config").get(DERIVED, [])
        config = {"format": FORMAT, DERIVED: derived} | settings.as_config()
        files.replace(self.path / CONFIG, tomli_w.dumps(config).encode())
        files.replace(self.path / PARTITION, partition)

    def has_begun(self) -> bool:
        """Tell whether the folder holds enough for a resume."""
        return (self.path / CONFIG).exists()

    def has_partition(self, partition: bytes) -> bool:
        """Tell whether the saved partition is this one. An unreadable file counts as a match."""
        try:
            with np.load(self.path / PARTITION) as saved, np.load(io.BytesIO(partition)) as given:
                moves = "edge" if (self.path / DEPLOYMENT).exists() else None  # as clients choose
                return saved.keys() == given.keys() and all(
                    np.array_equal(saved[name], given[name]) for name in given if name != moves
                )
        except files.UNREADABLE_NPZ:
            return True

    def metrics(self) -> list[files.Record]:
        """Return the lines written so far."""
        return files.read_lines(self.path / METRICS)

    def write_metrics(self, lines: list[files.Record]) -> None:
        """Replace ``metrics.jsonl``."""
        files.replace(self.path / METRICS, b"".join(map(files.to_json, lines)))

    def append_metrics(self, line: files.Record) -> None:
        """Add a round's line. It goes before the round's checkpoint, so none is ever missing."""
        files.append(self.path / METRICS, files.to_json(line))

    def write_model(self, model: Arrays) -> None:
        """Replace ``model.safetensors``."""
        files.replace(self.path / MODEL, safetensors.numpy.save(model))

    def write_snapshot(self, server_round: int, name: str, model: Arrays) -> None:
        """Keep a model from within a round under ``snapshots/``."""
        folder = self.path / "snapshots" / f"round-{server_round:06d}"
        files.make_folder(folder)
        contiguous = {key: np.array(array, order="C") for key, array in model.items()}
        files.replace(folder / f"{name}.safetensors", safetensors.numpy.save(contiguous))

    def write_summary(self, summary: files.Record) -> None:
        """Replace ``summary.json``."""
        files.replace(self.path / SUMMARY, files.to_json(summary, indent=2))


def require_empty(path: Path) -> None:
    """Refuse a folder that holds anything, for a new run."""
    if (path / CONFIG).exists():
        advice = f"it holds a run already. Choose another, or go on with: fedflower resume {path}"
        raise setting_error("out", str(path), advice)
    if any(not (e.name.startswith(".") or e.name in (DEPLOYMENT, STATUS)) for e in path.iterdir()):
        raise setting_error(
            "out", str(path), "this folder is not empty; choose a new or an empty one."
        )


def _fresh_path(dataset: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", Path(dataset).stem) + time.strftime("-%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = Path("runs", name if attempt == 1 else f"{name}-{attempt}").absolute()
        files.make_folder(path.parent)
        with contextlib.suppress(FileExistsError):
            files.make_folder(path, exist_ok=False)
            break
    return path
