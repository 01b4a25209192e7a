"""A run's model with its own preprocessing, from the run folder alone."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedflower.config.resolution import resolve
from fedflower.data.dataset import AnyImages, PixelRange, Shape
from fedflower.data.files.decoders import survey
from fedflower.data.files.images import Picture
from fedflower.data.files.parallel import each_of
from fedflower.data.files.released import READERS
from fedflower.data.files.scale import SAY_THE_RANGE
from fedflower.errors import InputError
from fedflower.learning import evaluation
from fedflower.learning.augment.views import Views
from fedflower.learning.devices import Weights, pick_device
from fedflower.learning.heads import head_of
from fedflower.learning.models import build_model, load_saved
from fedflower.learning.models.trainable import set_trainable
from fedflower.learning.novelty import Novelty
from fedflower.learning.samples import samples_on
from fedflower.runs.contents import SUMMARY, Contents, Prediction
from fedflower.runs.graph import GRAPH, load_graph
from fedflower.runs.novelty_file import read_novelty
from fedflower.runs.settings import run_settings
from fedflower.runs.weights import read_weights

BYTES_AT_ONCE = 2**26  # of decoded images


class Classifier(nn.Module):
    """From images of shape (N, C, H, W), as floats from 0 to 1, to the classes' probabilities."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Normalise, and classify."""
        return self._outputs(images).softmax(dim=1)

    def _outputs(self, images: Tensor) -> Tensor:
        return evaluation.batch_logits(self.model, (images - self.mean) / self.std).float()


class ScoringClassifier(Classifier):
    """Also gives each image's novelty, which its model has as a last column after the logits."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return the probabilities and the novelty."""
        outputs = self._outputs(images)
        return outputs[:, :-1].softmax(dim=1), outputs[:, -1]


class _ScoringHead(nn.Module):
    """Stands in for a head, so that one pass of the backbone serves the novelty score too."""

    def __init__(self, head: nn.Module, novelty: nn.Module) -> None:
        super().__init__()
        self.head, self.novelty = head, novelty

    def forward(self, features: Tensor) -> Tensor:
        logits = self.head(features)
        return torch.cat([logits, self.novelty(features).to(logits.dtype)[:, None]], dim=1)


class SavedModel:
    """The run's final model, or that of a kept round. It reads the folder and writes nothing."""

    def __init__(self, folder: str | Path, server_round: int | None, device: str) -> None:
        self.run = run = Contents.load(folder)
        if "input" not in run.summary:
            raise InputError(f"{run.path / SUMMARY} is absent or damaged; a resume writes it anew.")
        if "settings" in run.summary:  # a site's model
            self.settings = resolve(run.summary["settings"] | {"device": device})
        else:
            self.settings = run_settings(run.path, {"device": device})
        self.device, given = pick_device(self.settings.device), run.summary["input"]
        self.classes: list[str] = run.summary["classes"]
        self.shape: Shape = tuple(given["shape"])
        self.pixel_range: PixelRange | None = given["range"] and tuple(given["range"])
        self._views = Views(tuple(given["mean"]), tuple(given["std"]), mirror=False)
        self.round = server_round
        if server_round is None:
            self.round = run.summary["best_round"] or run.summary["round"]
        with torch.random.fork_rng(devices=[]):  # the caller's own draws stay as they were
            self._model = self._built(weights := read_weights(run, server_round))
        self._scoring = self._with_novelty(Novelty.of(read_novelty(run, weights, server_round)))
        self.has_novelty = self._scoring is not None

    def classifier(self, *, with_novelty: bool = False) -> Classifier:
        """Return the model with its normalisation, in evaluation mode. It may also score."""
        moments = self._views.mean, self._views.std
        if with_novelty and self._scoring:
            return ScoringClassifier(self._scoring, *moments).to(self.device).eval()
        return Classifier(self._model, *moments).to(self.device).eval()

    def logits(self, pixels: AnyImages) -> Tensor:
        """Return the logits of 8-bit images."""
        return self._outputs(self._model, pixels)

    def _outputs(self, model: nn.Module, pixels: AnyImages) -> Tensor:
        """Run a model with the run's own threads, and so get the run's own bits."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self.settings.threads)
        try:
            samples = samples_on(pixels, self.device)
            return evaluation.logits_of(model, samples, self._views.plain)
        finally:
            torch.set_num_threads(threads)

    def predict(
        self, paths: Sequence[Path], stated_range: str | None = None
    ) -> Iterator[Prediction | InputError]:
        """Yield what the model makes of each image, or why it cannot be read."""
        reader, pixel_range = READERS[self.settings.data_reader], self.pixel_range
        if stated_range:
            pixel_range = self.settings.changed({"pixel-range": stated_range}).pixel_bounds
        if not pixel_range and (deep := survey(paths, reader)[1]):
            pixel_range = reader.range_for_a_model(deep)
            for levels in filter(np.any, deep):  # no file may owe its range to the others
                if reader.range_for_a_model([levels]) != pixel_range:
                    raise InputError(f"these images differ in bit depth. {SAY_THE_RANGE}")
        size = max(1, min(evaluation.BATCH, BYTES_AT_ONCE // int(np.prod(self.shape))))
        for batch in (paths[start : start + size] for start in range(0, len(paths), size)):
            read = each_of(
                lambda p: reader.read(p, self.shape, self.settings.resize, pixel_range), batch
            )
            results = list(zip(batch, read, strict=True))
            yield from (each for _, each in results if isinstance(each, InputError))
            readable = [(path, each.pixels) for path, each in results if isinstance(each, Picture)]
            if readable:
                paths_read, pixels = zip(*readable, strict=True)
                yield from self._predictions(paths_read, np.stack(pixels))

    def _predictions(self, paths: Sequence[Path], pixels: AnyImages) -> Iterator[Prediction]:
        classes, outputs = len(self.classes), self._outputs(self._scoring or self._model, pixels)
        rows = outputs[:, :classes].softmax(dim=1).tolist()
        scores = outputs[:, classes].tolist() if self._scoring else [None] * len(rows)
        for path, row, score in zip(paths, rows, scores, strict=True):
            yield Prediction.of(path, self.classes, row, score)

    def _with_novelty(self, novelty: Novelty | None) -> nn.Module | None:
        """Return a model that shares this one's weights. A saved graph has no head to score at."""
        if not (novelty and (found := head_of(self._model, len(self.classes)))):
            return None
        tensors = itertools.chain(self._model.parameters(), self._model.buffers())
        replaced = {id(found[1]): _ScoringHead(found[1], novelty.to(self.device))}
        return copy.deepcopy(self._model, {**{id(each): each for each in tensors}, **replaced})

    def _built(self, weights: Weights) -> nn.Module:
        settings, classes = self.settings, len(self.classes)
        spec, side = settings.model, settings.image_size
        try:
            model = build_model(
                spec, self.shape, classes, self.device, image_size=side, pretrained=False
            )
            set_trainable(model, settings.trainable, classes)  # for LoRA's tensors
        except InputError:
            if not (self.run.path / GRAPH).exists():
                raise
            self.device = torch.device("cpu")
            return load_graph(self.run.path, weights)
        load_saved(model, settings.model, weights, self.run.path)
        return model
