"""Semi-supervised EM on frozen features (Nigam et al. 2000): the method ``gaussian-mixture``.

Each class is a Gaussian over the backbone's features x, with its own mean and one covariance S
for all. That makes the classifier linear, so it is the model's head:

    logit(c) = mean(c)' inverse(S) (x - mean(c) / 2)

Nobody takes a gradient step. Round 1 is a survey, which finds the features' principal components;
the mixture lives in those. Each later round is a step of EM. A client estimates its own class
shares (Saerens et al. 2002), so non-IID data sharpens its pseudo-labels:

    q = softmax(logits / temperature + log(shares)),    shares = mean(q)

It sends sums by class, which every tier checks (``strategies/checks``). The server adds its own,
with each label counting as ``label_weight`` images, and refits. The head assumes no class shares,
so a rare class is not crowded out.
"""

import logging
from dataclasses import dataclass, replace
from typing import Literal

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.errors import NoLabelsError
from fedflower.learning.augment.views import Views
from fedflower.learning.objectives import Objective
from fedflower.methods.base import LocalData, Method, Ranges, Tensors, Values
from fedflower.methods.mixture import calibration, em, survey
from fedflower.methods.mixture.blurring import with_neighbours, without_lone_images
from fedflower.methods.mixture.heads import NoSteps, features_of, head_in, write_head
from fedflower.methods.mixture.model import Mixture
from fedflower.methods.pseudo_labels import responsibilities

MAX_IMAGES, MAX_SUM = 1e12, 1e20
NEVER_NEGATIVE = ("images", "counts", "label-counts", "distances", "label-losses")

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class GaussianMixture(Method):
    """The method."""

    uses_unlabelled = True
    works_on_features = True

    temperature: float = 1.0
    shrinkage: float = 0.5
    label_weight: float = 8.0
    min_images: int = 3
    checks: Literal["yes", "no"] = "yes"

    def __post_init__(self) -> None:
        options = self.temperature, self.shrinkage, self.label_weight
        if not (all(1e-12 <= x <= 1e6 for x in options) and self.min_images >= 1):
            raise ValueError("each option must be from 1e-12 to 1e6, and min-images from 1.")
        self.statistics_reducer = "checked" if self.checks == "yes" else "sum"

    @property
    def baseline(self) -> str:
        """The fit to the labels alone, with all of them as they are."""
        return f"discriminant,shrinkage={self.shrinkage!r},min-images=1,checks=no"

    # At a client.

    def on_train_start(self, model: nn.Module, broadcast: Tensors) -> None:
        """Take the mixture, if the survey has been made."""
        self._mixture = Mixture.of(broadcast)

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Weigh each image in each class, and make the sums."""
        features = features_of(data)
        given = functional.one_hot(data.targets.cpu(), head_in(model).out_features).double()
        given = functional.pad(given, (0, 0, len(data.unlabelled), 0))
        by_label = with_neighbours(given, features, self.min_images)
        if lost := int(given.sum() - by_label.sum().round()):
            log.warning(
                f"{lost} label(s) are not used, since a class's sum needs {self.min_images} images"
            )
        if (mixture := self._mixture) is None:
            is_used = by_label.any(dim=1) | self.uses_unlabelled
            self._sums = survey.sums(features[is_used], by_label[is_used])
            return NoSteps(self._size_or_abstention(int(is_used.sum())))

        novelty, is_free = mixture.novelty(features), (given + by_label == 0).all(dim=1)
        rows = (mixture.admits(novelty) & is_free).nonzero()[:, 0]
        q, by_guess = self._guesses(model, mixture, data, rows), torch.zeros_like(given)
        by_guess[rows] = without_lone_images(q, self.min_images)
        points = mixture.points(features)
        self._sums = em.sums(mixture, points, by_guess, by_label) | {
            "distances": em.histogram(mixture, novelty),
            "label-losses": calibration.losses(mixture, points[given.any(1)], data.targets.cpu()),
        }
        metrics = {"novel": float((novelty > 1).sum())}
        return NoSteps(self._size_or_abstention(len(features)), (rows, q.argmax(dim=1)), metrics)

    @torch.no_grad()
    def _guesses(self, model: nn.Module, mixture: Mixture, data: LocalData, rows: Tensor) -> Tensor:
        """Return the class probabilities of these unlabelled images."""
        logits = model(data.unlabelled[:]).cpu().double()[rows] * mixture.temperature
        q = responsibilities(logits / self.temperature)
        if data.relabel is None:
            return q
        return torch.zeros_like(q).index_add(1, data.relabel.cpu(), q)

    def _size_or_abstention(self, images: int) -> int:
        return images if images >= self.min_images else 0

    def on_train_end(self, model: nn.Module) -> Values:
        """Return the client's sums."""
        return {name: each.float() for name, each in self._sums.items()} | {"senders": [1.0]}

    # At the server.

    def statistic_ranges(self, model: nn.Module) -> Ranges:
        """Declare the sums of the survey, or of a step of EM."""
        mixture = Mixture.of(self.context.state)
        shapes = em.shapes(mixture) if mixture else survey.shapes(*head_in(model).weight.shape)
        ranges: dict[str, tuple[tuple[int, ...], float, float]] = {"senders": ((1,), 1, 1)}
        for name, shape in shapes.items():
            low, high = (0, MAX_IMAGES) if name in NEVER_NEGATIVE else (-MAX_SUM, MAX_SUM)
            is_allowed = self.context.clients_have_labels or not name.startswith("label-")
            ranges[name] = (shape, low, high) if is_allowed else (shape, 0, 0)
        return ranges

    def initial_server_state(self, model: nn.Module) -> Values:
        """Fit the head to the server's labels, if it has any."""
        self._fit_labels(survey.moments(self._survey_of_server(), {}))
        return {}

    def update_server_state(self, state: Tensors, sums: Tensors, clients: int) -> Values:
        """Fit the mixture to the clients' sums and the server's, and write it into the head."""
        sums = {name: each.double() for name, each in sums.items()}
        if mixture := Mixture.of(state):
            mixture = self._em_step(mixture, sums)
        else:
            server_sums = self._survey_of_server()
            pooled = survey.moments(server_sums, sums)
            if not pooled.labels.any() and sums["senders"] >= clients:
                raise NoLabelsError(
                    f"no label can be used: no client has one, and {self.min_images} images for "
                    "its sum. With the method's option min-images=1, single images are sent."
                )
            if not (self.uses_unlabelled and pooled.labels.any()):
                self._fit_labels(pooled)
                return {}
            server = survey.moments(server_sums, {})
            mixture = survey.first_mixture(pooled, server, self.shrinkage, self.label_weight)
        write_head(self.context, mixture.head(), mixture.is_known)
        return mixture.arrays()

    def _em_step(self, mixture: Mixture, sums: Tensors) -> Mixture:
        features, labels = self._labelled()
        points, by_label = mixture.points(features), self._one_hot(labels)
        of_server = em.sums(mixture, points, torch.zeros_like(by_label), by_label) | {
            "distances": em.histogram(mixture, mixture.novelty(features)),
            "label-losses": torch.zeros(()),
        }
        total = {name: each + sums[name] for name, each in of_server.items()}
        if not self.context.earlier:  # no honest client guesses a class that the head lacks
            total["counts"] *= mixture.is_known
            total["residuals"] *= mixture.is_known[:, None]
        mixture = em.step(mixture, total)
        losses = calibration.losses(mixture, mixture.points(features), labels)
        return replace(mixture, temperature=calibration.temperature(losses + total["label-losses"]))

    def _fit_labels(self, pooled: survey.Moments) -> None:
        if pooled.labels.any():
            write_head(self.context, survey.discriminant(pooled, self.shrinkage), pooled.labels > 0)

    def _survey_of_server(self) -> Tensors:
        features, labels = self._labelled()
        return survey.sums(features, self._one_hot(labels))

    def _labelled(self) -> tuple[Tensor, Tensor]:
        features, labels = self.context.labelled()
        return features[:].cpu().double(), labels.cpu()

    def _one_hot(self, labels: Tensor) -> Tensor:
        return functional.one_hot(labels, head_in(self.context.model).out_features).double()


@dataclass(kw_only=True)
class Discriminant(GaussianMixture):
    """Linear discriminant analysis of the labels alone, in all the features: only the survey."""

    uses_unlabelled = False
