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
from dataclasses import dataclass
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
from fedflower.methods.mixture.heads import NoSteps, head_in, write_head
from fedflower.methods.mixture.model import Mixture
from fedflower.methods.pseudo_labels import responsibilities

MOST_IMAGES, LARGEST_SUM = 1e12, 1e20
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
        features = torch.cat([data.unlabelled[:], data.labelled[:]]).cpu().double()
        classes, unlabelled = head_in(model).out_features, len(data.unlabelled)
        given = functional.one_hot(data.targets.cpu(), classes).double()
        given = functional.pad(given, (0, 0, unlabelled, 0))
        of_labels = with_neighbours(given, features, self.min_images)
        if lost := int(given.sum() - of_labels.sum().round()):
            log.warning(
                f"{lost} label(s) are not used, since a class's sum needs {self.min_images} images"
            )
        if self._mixture is None:
            return self._survey(features, of_labels)

        mixture, novelty = self._mixture, self._mixture.novelty(features)
        fitting = (mixture.admits(novelty) & (given + of_labels == 0).all(dim=1)).nonzero()[:, 0]
        with torch.no_grad():
            logits = model(data.unlabelled[:]).cpu().double()[fitting] * mixture.temperature
        q = responsibilities(logits / self.temperature)
        if data.relabel is not None:
            q = torch.zeros_like(q).index_add(1, data.relabel.cpu(), q)
        guessed = torch.zeros_like(given)
        guessed[fitting] = without_lone_images(q, self.min_images)
        points, is_label = mixture.points(features), given.any(dim=1)
        labels = data.targets.cpu()
        self._sums = em.sums(mixture, points, guessed, of_labels) | {
            "distances": em.histogram(mixture, novelty),
            "label-losses": calibration.losses(mixture, points[is_label], labels),
        }
        size = len(features) if len(features) >= self.min_images else 0
        novel = {"novel": float((novelty > 1).sum())}
        return NoSteps(size, (fitting, q.argmax(dim=1)), novel)

    def _survey(self, features: Tensor, of_labels: Tensor) -> Objective:
        is_used = of_labels.any(dim=1) | self.uses_unlabelled
        self._sums = survey.sums(features[is_used], of_labels[is_used])
        return NoSteps(size if (size := int(is_used.sum())) >= self.min_images else 0)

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
            low, high = (0, MOST_IMAGES) if name in NEVER_NEGATIVE else (-LARGEST_SUM, LARGEST_SUM)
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
            pooled = survey.moments(self._survey_of_server(), sums)
            if not pooled.labels.any() and sums["senders"] >= clients:
                raise NoLabelsError(
                    f"no label can be used: no client has one, and {self.min_images} images for "
                    "its sum. With the method's option min-images=1, single images are sent."
                )
            if not (self.uses_unlabelled and pooled.labels.any()):
                self._fit_labels(pooled)
                return {}
            own = survey.moments(self._survey_of_server(), {})
            mixture = survey.first_mixture(pooled, own, self.shrinkage, self.label_weight)
        write_head(self.context, mixture.head(), mixture.is_known)
        return mixture.arrays()

    def _em_step(self, mixture: Mixture, sums: Tensors) -> Mixture:
        features, labels = self._labelled()
        points, of_labels = mixture.points(features), self._one_hot(labels)
        of_server = em.sums(mixture, points, torch.zeros_like(of_labels), of_labels) | {
            "distances": em.histogram(mixture, mixture.novelty(features)),
            "label-losses": torch.zeros(()),
        }
        total = {name: each + sums[name] for name, each in of_server.items()}
        if not self.context.earlier:  # no honest client guesses a class that the head lacks
            total["counts"] *= mixture.is_known
            total["residuals"] *= mixture.is_known[:, None]
        mixture = em.step(mixture, total)
        losses = calibration.losses(mixture, mixture.points(features), labels)
        return em.calibrated(mixture, losses + total["label-losses"])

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
