"""What a client makes of a run's final model: its predictions, its figures and its folder."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedflower.client.site_log import log
from fedflower.client.trainer import ClientTrainer
from fedflower.data.dataset import UNLABELLED, Split
from fedflower.learning.devices import Weights, out_of_memory_advice
from fedflower.learning.evaluation import logits_of
from fedflower.learning.novelty import Novelty
from fedflower.runs.contents import MODEL, Prediction
from fedflower.runs.novelty_file import NOVELTY, novelty_file
from fedflower.runs.predictions import as_csv
from fedflower.runs.site_folder import PREDICTIONS, SiteFolder, model_file
from fedflower.runs.sites import Figures

SURE = 0.8


@dataclass(frozen=True)
class Classified:
    """Some of a client's images, with the labels that it is meant to have, and the model's view."""

    split: Split
    paths: list[Path]
    probabilities: NDArray[np.float32]
    novelty: NDArray[np.float32] | None

    @property
    def hits(self) -> NDArray[np.bool_]:
        """For each labelled image, whether the model gives it that label."""
        hits = self.probabilities.argmax(axis=1) == self.split.labels
        return np.asarray(hits[self.split.labels != UNLABELLED])


class Site:
    """A client with the final model, which is that of ``server_round``."""

    def __init__(
        self,
        trainer: ClientTrainer,
        client_id: int,
        server_round: int,
        weights: Weights,
        novelty: Weights,
    ) -> None:
        self.trainer, self.client_id, self.experiment = trainer, client_id, trainer.experiment
        self._round, self._weights, self._novelty = server_round, weights, novelty

    @functools.cached_property
    def training(self) -> Classified:
        """The images that the client trains on: first the unlabelled ones."""
        unlabelled, labelled = self.experiment.samples_of(self.client_id)
        rows = np.concatenate([unlabelled, labelled])
        split = self.experiment.dataset.train.take(rows)
        split.labels[: len(unlabelled)] = UNLABELLED  # a named set has hidden ones
        return self._classified(split, "train", rows)

    @functools.cached_property
    def held_out(self) -> Classified:
        """Its labelled images that nobody trains on."""
        rows = self.experiment.evaluation_shares[self.client_id]
        return self._classified(self.experiment.evaluation_split.take(rows), "test", rows)

    @functools.cached_property
    def everything(self) -> list[Classified]:
        """All its images, with those left out for being related to a held-out one."""
        parts, unused = [self.training, self.held_out], self.experiment.dataset.unused
        return [*parts, self._classified(unused, "", np.arange(len(unused)))] if unused else parts

    def figures(self) -> Figures:
        """Return the site's counts."""
        classes = len(self.experiment.dataset.classes)
        predicted = np.concatenate([each.probabilities.argmax(axis=1) for each in self.everything])
        scores = [each.novelty for each in self.everything if each.novelty is not None]
        unseen = np.append(self.held_out.hits, self._unused_labels().hits)
        hits = unseen if len(unseen) else self.training.hits
        return Figures(
            predicted=np.bincount(predicted, minlength=classes).tolist(),
            labelled=len(unseen) + len(self.training.hits),
            novel=sum(int((each > 1).sum()) for each in scores) if scores else None,
            correct=int(hits.sum()),
            examples=len(hits),
            is_held_out=len(unseen) > 0,
        )

    def disagreements(self) -> list[tuple[Path, str, str]]:
        """Return each image that the model surely gives another class, its label and that class."""
        classes, found = self.experiment.dataset.classes, []
        for part in (self.training, self._unused_labels(), self.held_out):
            labels, predicted = part.split.labels, part.probabilities.argmax(axis=1)
            is_sure = part.probabilities.max(axis=1) > SURE
            for k in np.flatnonzero(is_sure & (labels != UNLABELLED) & (labels != predicted)):
                found.append((part.paths[k], classes[labels[k]], classes[predicted[k]]))
        return sorted(found)

    def keep(self, folder: SiteFolder, tables: Mapping[str, bytes]) -> None:
        """Put the model, the predictions and any other tables in place of the last run's."""
        data, settings = self.experiment.dataset, self.experiment.settings
        given = {"shape": data.shape, "mean": data.mean, "std": data.std, "range": data.pixel_range}
        summary = {"round": self._round, "classes": data.classes, "input": given}
        model = {
            MODEL: model_file(self.trainer.learner.whole(self._weights), summary, settings),
            NOVELTY: novelty_file(self._novelty, self._weights),
        }
        predictions = as_csv(data.classes, sorted(self._predictions(), key=lambda each: each.path))
        paths = folder.replace(model, {PREDICTIONS: predictions, **tables})
        names = ", ".join(path.name for path in paths.values())
        log.info(f"Wrote the model and {names} to {folder.path}")
        for name, path in paths.items():
            if path.name != name:
                log.info(f"{name} has been edited, so it is kept; the new one is {path.name}")
        if (folder.path / "model.onnx").exists():
            log.warning(f"model.onnx is an earlier model; renew it: fedflower export {folder.path}")

    def _unused_labels(self) -> Classified:
        """Return the training images with only those of the user's labels that the run ignores."""
        unlabelled, _ = self.experiment.samples_of(self.client_id)
        split, labels = self.training.split, np.full(len(self.training.split), UNLABELLED)
        if split.paths is not None:
            labels[: len(unlabelled)] = self.experiment.dataset.train.labels[unlabelled]
        return dataclasses.replace(self.training, split=dataclasses.replace(split, labels=labels))

    def _predictions(self) -> Iterator[Prediction]:
        classes = self.experiment.dataset.classes
        for part in self.everything:
            scores = [None] * len(part.paths) if part.novelty is None else part.novelty.tolist()
            for path, row, score in zip(part.paths, part.probabilities, scores, strict=True):
                yield Prediction.of(path, classes, row.tolist(), score)

    @out_of_memory_advice()
    def _classified(self, split: Split, side: str, rows: NDArray[np.int64]) -> Classified:
        """Classify images. A named set's have no files, and go by their side and their row."""
        if not len(split):
            classes = len(self.experiment.dataset.classes)
            return Classified(split, [], np.empty((0, classes), np.float32), None)
        paths = [Path(side, str(k)) for k in rows] if split.paths is None else list(split.paths)
        self.trainer.learner.load(self._weights)
        pipeline = self.trainer.learner.evaluation
        samples = pipeline.samples(split.images)
        logits = logits_of(pipeline.model, samples, pipeline.views.plain)
        scores = None
        if novelty := Novelty.of(self._novelty):  # then the samples are the head's features
            scores = novelty.to(logits.device)(samples).detach().cpu().numpy()
        return Classified(split, paths, logits.float().softmax(dim=1).cpu().numpy(), scores)
