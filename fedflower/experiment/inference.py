"""Using a run's model after training: evaluating it, and classifying image files."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from PIL import Image

from fedflower.config.resolution import resolve
from fedflower.config.settings import Settings
from fedflower.core.files import Record
from fedflower.data.dataset import Dataset, Images, Indices, Split
from fedflower.data.files import images
from fedflower.data.loading import load_dataset
from fedflower.data.partition.indices import Partition
from fedflower.errors import InputError, setting_error
from fedflower.experiment.allocation import dataset_of
from fedflower.experiment.exported import GRAPH, load_graph
from fedflower.learning import evaluation
from fedflower.learning.augment.views import Views
from fedflower.learning.devices import Weights, load_weights, pick_device, to_device
from fedflower.learning.models import build_model
from fedflower.learning.models.trainable import set_trainable
from fedflower.runs.checkpoints import Checkpoints
from fedflower.runs.deployment import DEPLOYMENT
from fedflower.runs.result import CHECKPOINTS, MODEL, PARTITION, SUMMARY, Run, saved_settings


class Trained:
    """A run's model with its own preprocessing. It reads the folder and writes nothing."""

    def __init__(self, folder: str, server_round: int | None, device: str) -> None:
        self._run = run = Run.load(folder)
        if "input" not in run.summary:
            raise InputError(f"{run.path / SUMMARY} is absent or damaged; a resume writes it anew.")
        self._settings = resolve({"device": device}, saved_settings(run.path))
        self._device = pick_device(self._settings.device)
        self.classes: list[str] = run.summary["classes"]
        given = run.summary["input"]
        self._shape = tuple(given["shape"])
        self._views = Views(tuple(given["mean"]), tuple(given["std"]), mirror=False)
        self._checkpoints = Checkpoints(run.path / CHECKPOINTS)
        self._round = run.summary["round"] if server_round is None else server_round
        try:
            self._model = self._built()
        except InputError:
            if not (run.path / GRAPH).exists():
                raise
            self._model = load_graph(run.path, self._weights(server_round))
            self._device = torch.device("cpu")
            return
        try:
            load_weights(self._model, self._weights(server_round))
        except RuntimeError:
            raise setting_error(
                "model", self._settings.model, f"the weights in {run.path} are another model's."
            ) from None

    def predict(self, paths: Sequence[Path]) -> Iterator[tuple[Path, str, float] | InputError]:
        """Yield each image's class and confidence, or why it cannot be read."""
        for start in range(0, len(paths), evaluation.BATCH):
            readable, pixels = [], []
            for path in paths[start : start + evaluation.BATCH]:
                try:
                    pixels.append(images.read(path, self._shape, self._settings.resize))
                    readable.append(path)
                except InputError as error:
                    yield error
            if readable:
                confidence, predicted = self._logits(np.stack(pixels)).softmax(dim=1).max(dim=1)
                names = [self.classes[k] for k in predicted.tolist()]
                yield from zip(readable, names, confidence.tolist(), strict=True)

    def evaluate(self, changes: dict[str, object]) -> Record:
        """Evaluate the model on the run's own data, or on the ``dataset`` in ``changes``."""
        settings = resolve(changes, saved_settings(self._run.path))
        own = self._same_data(settings)
        split, shares = (
            self._own_data(settings, own) if own else self._other_data(settings, changes)
        )
        logits, labels = self._logits(split.images), to_device(split.labels, self._device)
        whole = evaluation.evaluate(logits, labels)
        right = (logits.argmax(dim=1) == labels).cpu().numpy()

        def accuracy(hits: np.typing.NDArray[np.bool_]) -> Record:
            return {"accuracy": float(hits.mean()) if len(hits) else None, "examples": len(hits)}

        return {
            "round": self._round,
            "dataset": settings.dataset,
            "split": self._run.summary["split"] if own else "test",
            **accuracy(right),
            "loss": whole.loss,
            "also_in_training": None if own else self._also_in_training(split.images),
            "classes": {
                name: accuracy(right[split.labels == k]) for k, name in enumerate(self.classes)
            },
            "clients": {name: accuracy(right[share]) for name, share in shares.items()},
        }

    def _built(self) -> torch.nn.Module:
        settings, classes = self._settings, len(self.classes)
        what = settings.model, self._shape, classes, self._device
        model = build_model(*what, side=settings.image_size, pretrained=False)
        set_trainable(model, settings.trainable, classes)  # for LoRA's tensors
        return model

    def _weights(self, server_round: int | None) -> Weights:
        if server_round is None:
            path = self._run.path / MODEL
            try:
                return safetensors.numpy.load_file(path)
            except (OSError, safetensors.SafetensorError):
                raise InputError(f"{path} is absent or damaged; a resume writes it anew.") from None
        if server_round not in (kept := self._checkpoints.rounds()):
            raise setting_error(
                "round", server_round, f"the run keeps the checkpoints of rounds {kept}."
            )
        return self._checkpoints.load(server_round).model

    def _logits(self, pixels: Images) -> torch.Tensor:
        torch.set_num_threads(self._settings.threads)
        return evaluation.logits_of(self._model, to_device(pixels, self._device), self._views.plain)

    def _same_data(self, settings: Settings) -> Dataset | None:
        """Return the run's own data, even if it has moved: only its held-out split may be used."""
        if settings.dataset != self._settings.dataset:
            return self._if_trained_on(settings)
        if (dataset := dataset_of(settings)).fingerprint != self._run.summary["data"]:
            raise InputError(
                f"dataset = {settings.dataset!r} has changed since the run, so its test split may "
                "hold images that the model was trained on. Give separate data with --dataset."
            )
        return dataset

    def _if_trained_on(self, settings: Settings) -> Dataset | None:
        """Return the data that these settings name, if it loads and is the run's own."""
        with contextlib.suppress(InputError):  # other data need not be fit for training
            if (dataset := dataset_of(settings)).fingerprint == self._run.summary["data"]:
                return dataset
        return None

    def _also_in_training(self, pixels: Images) -> int | None:
        """Count the images that the run's own training files hold too, if those are at hand."""
        if not (self._settings.own_data and Path(self._settings.dataset).exists()):
            return None
        if (dataset := self._if_trained_on(self._settings)) is None:
            return None
        known = {hash(image.tobytes()) for image in dataset.train.images}
        return sum(hash(image.tobytes()) in known for image in pixels)

    def _own_data(self, settings: Settings, dataset: Dataset) -> tuple[Split, dict[str, Indices]]:
        deployed = (self._run.path / DEPLOYMENT).exists()
        partition = Partition.load(self._run.path / PARTITION, dataset, deployed=deployed)
        if not any(map(len, partition.clients)):
            return partition.evaluation_split(dataset), {}
        shares = partition.evaluation_shares(dataset, settings.seed)
        names = dataset.client_names or [f"client-{k}" for k in range(len(shares))]
        return partition.evaluation_split(dataset), dict(zip(names, shares, strict=True))

    def _other_data(
        self, settings: Settings, changes: dict[str, object]
    ) -> tuple[Split, dict[str, Indices]]:
        layout = settings.layout if changes.get("layout") else "auto"
        dataset = load_dataset(
            settings.dataset,
            settings.data_dir,
            layout=layout,
            resize=settings.resize,
            shape=self._shape,
        )
        split = self._renumbered(settings.dataset, dataset)
        if split.images.shape[1:] != self._shape:  # a named set of another size
            each = (Image.fromarray(x.transpose(1, 2, 0).squeeze()) for x in split.images)
            fitted = [images.fit(x, self._shape, settings.resize) for x in each]
            split = Split(np.stack(fitted), split.labels)
        owned = enumerate(dataset.client_names)
        return split, {name: np.flatnonzero(split.owners == k) for k, name in owned}

    def _renumbered(self, spec: str, dataset: Dataset) -> Split:
        """Return the test split with the run's class numbers, matching classes by name."""
        if strange := [name for name in dataset.classes if name not in self.classes]:
            known = ", ".join(self.classes[:20])
            raise setting_error(
                "dataset", spec, f"the model has no class {strange[0]!r}; it knows {known}."
            )
        numbers = np.array([self.classes.index(name) for name in dataset.classes])
        return dataclasses.replace(dataset.test, labels=numbers[dataset.test.labels])
