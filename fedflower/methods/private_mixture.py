"""``gaussian-mixture`` under image privacy: sums that one image can move only by a known bound.

Each sum is of one term for each image, which depends on that image and on the message alone, and
which is shortened to the bound. So a pseudo-label is the likeliest class, and the client takes its
class shares from the noisy counts that it has already sent. ``client/image_privacy.py`` adds the
noise.

The server starts from the fit to its labels, and moves from there as a Kalman filter does: the
noisier the sums, the less. Where the noise drowns them, it keeps that fit.
"""

import dataclasses
import math
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.learning.augment.views import Views
from fedflower.learning.objectives import Objective
from fedflower.methods.base import LocalData, Ranges, Release, Tensors, Values
from fedflower.methods.gaussian_mixture import MAX_SUM, GaussianMixture
from fedflower.methods.mixture import survey
from fedflower.methods.mixture.heads import NoSteps, features_of, head_in, write_head
from fedflower.methods.mixture.model import Mixture, shortened, symmetric, upper_half

SURVEY_SHARE = 0.55  # of the budget; the steps of EM have equal parts of the rest
SURVEY_PARTS = {"images": 0.01, "products": 0.99}
STEP_PARTS = {"counts": 0.05, "residuals": 0.65, "scatter": 0.3}
RESIDUAL_BOUND = 1.1  # times the root of the number of components
# The filter's error variances: of a fit to one label, and those that each step of EM adds.
MEAN_ERROR, MEAN_DRIFT, COVARIANCE_ERROR, COVARIANCE_DRIFT = 2.0, 0.08, 0.5, 0.1
# Images go through the mixture in full blocks of this size. A matrix product's rounding follows its
# shape, so one more image could otherwise change the classes of others, where a parent makes ties.
BLOCK = 192
FENCE = 1.6
SOFTENING = 4.0  # divides the logits, so that the class shares count for more
# The labels chose the basis, so they cannot calibrate. A fit that rests on them overrates the gaps
# between classes, so the temperature grows with the squared gap.
MIN_TEMPERATURE, TEMPERATURE_PER_GAP = 2.0, 0.1


@dataclass(kw_only=True)
class PrivateMixture(GaussianMixture):
    """The method, whose rounds together equal one release with noise multiplier ``deviation``."""

    deviation: float
    rounds: int

    def releases(self, broadcast: Tensors) -> dict[str, Release]:
        """Return the bound and the noise of each sum in a round."""
        if (mixture := Mixture.of(broadcast)) is None:
            share, parts, bounds = SURVEY_SHARE, SURVEY_PARTS, [1, 1 / math.sqrt(2)]
        else:
            share, parts = (1 - SURVEY_SHARE) / max(self.rounds - 1, 1), STEP_PARTS
            bounds = [1, _residual_bound(mixture), _residual_bound(mixture) ** 2 / math.sqrt(2)]
        return {
            name: Release(bound, bound * self.deviation / math.sqrt(share * part))
            for (name, part), bound in zip(parts.items(), bounds, strict=True)
        }

    # At a client.

    _counts = None  # the noisy counts that the client sent in its last round

    def load_state_dict(self, state: Tensors) -> None:
        """Take the noisy counts, from which the class shares come."""
        self._counts = state["counts"].cpu().double() if "counts" in state else None

    def on_train_start(self, model: nn.Module, broadcast: Tensors) -> None:
        """Check the shapes, since broadcasting a wrong one could test the number of images."""
        super().on_train_start(model, broadcast)
        classes, features = head_in(model).weight.shape
        if self._mixture:
            self._mixture.require_shapes(classes, features)
        else:
            self._centre = broadcast["centre"].cpu().double().reshape(features)
            self._scale = broadcast["scale"].cpu().double().reshape(())

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Make the sums. No label enters them, as a few would drown in the noise."""
        features = features_of(data)
        if (mixture := self._mixture) is None:
            rows = _clipped((features - self._centre) / self._scale, 1)
            self._sums = {"images": rows.new_tensor([len(rows)]), "products": _products(rows)}
            return NoSteps(1)
        blocks = torch.split(functional.pad(features, (0, 0, 0, -len(features) % BLOCK)), BLOCK)
        terms = zip(*(self._terms(model, mixture, data, block) for block in blocks), strict=True)
        fits, classes, residuals = (torch.cat(each)[: len(features)] for each in terms)
        classes, rows = classes[fits], _clipped(residuals[fits], _residual_bound(mixture))
        self._sums = {
            "counts": classes.bincount(minlength=len(mixture.means)).double(),
            "residuals": torch.zeros_like(mixture.means).index_add(0, classes, rows),
            "scatter": _products(rows),
        }
        return NoSteps(1)

    def _terms(
        self, model: nn.Module, mixture: Mixture, data: LocalData, features: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return for each image whether it fits any class, its pseudo-label and its residual."""
        weight, bias = (each.detach().cpu().double() for each in head_in(model).parameters())
        logits = (features @ weight.T + bias) * mixture.temperature
        logits /= SOFTENING * self.temperature
        if self._counts is not None:
            floor = 1 + self.releases(mixture.arrays())["counts"].noise / 2
            logits += (self._counts.reshape(len(weight)).clamp(min=0) + floor).log()
        classes = data.relabelled(logits.argmax(dim=1))
        residuals = mixture.points(features) - mixture.means[classes]
        return mixture.novelty(features) <= 1, classes, residuals

    def on_train_end(self, model: nn.Module) -> Values:
        """Return the sums, which still lack their noise."""
        return self._sums

    # At the server.

    def statistic_ranges(self, model: nn.Module) -> Ranges:
        """Declare the sums. With noise, even a count may be negative."""
        ranges, released = super().statistic_ranges(model), self.releases(self.context.state)
        noisy = {name: (ranges[name][0], -MAX_SUM, MAX_SUM) for name in released}
        return {"senders": ranges["senders"], **noisy}

    def initial_server_state(self, model: nn.Module) -> Values:
        """Fit the head to the server's labels, which also say where features lie."""
        server = survey.moments(self._survey_of_server(), {})
        self._fit_labels(server)
        return {"centre": server.centre, "scale": (server.variance * len(server.centre)).sqrt()}

    def update_server_state(self, state: Tensors, sums: Tensors, clients: int) -> Values:
        """Move the mixture as far as the noise allows."""
        sums = {name: each.double() for name, each in sums.items()}
        senders = float(sums["senders"].clamp(min=1))
        noise = {
            name: each.noise * math.sqrt(senders) for name, each in self.releases(state).items()
        }
        features = self._labelled()[0]
        if mixture := Mixture.of(state):
            mixture, errors = _kalman_step(mixture, state["errors"], sums, noise, len(features))
        else:
            server = survey.moments(self._survey_of_server(), {})
            mixture = self._first_mixture(server, state["scale"], sums, noise)
            labels_per_class = server.labels[server.labels > 0].median()
            errors = torch.stack([MEAN_ERROR / labels_per_class, COVARIANCE_ERROR / server.images])
        # The labels lie much nearer to their class means than other images do. Their distance from
        # the centre errs on the wide side, which keeps no image out of EM.
        spread = mixture.points(features).square().sum(dim=1).mean()
        mixture = dataclasses.replace(
            mixture,
            typical=mixture.outside + spread,
            fence=spread.new_tensor(FENCE),
            temperature=MIN_TEMPERATURE + TEMPERATURE_PER_GAP * _squared_gap(mixture),
        )
        write_head(self.context, mixture.head(), mixture.is_known)
        return mixture.arrays() | {"errors": errors}

    def _first_mixture(
        self, server: survey.Moments, scale: Tensor, sums: Tensors, noise: dict[str, float]
    ) -> Mixture:
        """Return the labels' fit, in its discriminants and the components above the noise."""
        size = len(server.centre)
        values, vectors = torch.linalg.eigh(symmetric(sums["products"], size))
        edge = 2 * noise["products"] * math.sqrt(size)  # of the noise's eigenvalues, by Wigner
        # Senders that copy or magnify noise add more than they state, which the quartiles show.
        edge = min(max(edge, float(values.quantile(0.75) - values.quantile(0.25)) / 0.82), 2 * edge)
        count = min(survey.COMPONENTS, int((values > 1.02 * edge).sum()))
        values, vectors = values[size - count :], vectors[:, size - count :]
        images = sums["images"].clamp(min=noise["images"]).maximum(values.sum())
        variances = (values + (values.square() - edge**2).sqrt()) / 2 / images
        rest = (1 - variances.sum()) / max(size - count, 1)
        shares = vectors * (variances - rest) @ vectors.T + rest * torch.eye(size)
        basis = survey.widened(vectors, survey.discriminant(server, self.shrinkage)[0])
        pooled = server._replace(covariance=scale**2 * shares)
        mixture = survey.in_basis(pooled, basis, self.shrinkage, label_weight=1)
        return mixture.refitted(mixture.means, basis.T @ server.within @ basis)


def _kalman_step(
    mixture: Mixture, errors: Tensor, sums: Tensors, noise: dict[str, float], labels: int
) -> tuple[Mixture, Tensor]:
    """Take a Kalman step. ``errors`` are the error variances of the means and the covariance."""
    seen, is_known = sums["counts"].clamp(min=0), mixture.is_known
    counts, images = seen + noise["counts"], sums["counts"].sum().clamp(min=noise["counts"])
    fewest = (sums["counts"].sum() - 2 * noise["counts"] * math.sqrt(len(seen))).clamp(min=1e-6)
    sizes = torch.stack([fewest / is_known.sum(), fewest])  # behind a mean, and the covariance
    sum_errors = 1 / sizes + (sizes.new_tensor([noise["residuals"], noise["scatter"]]) / sizes) ** 2
    gains = errors / (errors + sum_errors)
    # All classes have one gain: a mean that moved alone would lose its images to the others.
    # A small count would magnify the noise, which can throw its class out of reach of any image.
    moves = sums["residuals"] / counts.clamp(min=counts[is_known].mean())[:, None]
    moves = shortened(moves, _residual_bound(mixture))
    moves *= gains[0] * is_known[:, None]
    scatter = symmetric(sums["scatter"], moves.shape[1]) - moves.T * counts @ moves
    within = mixture.within.lerp(scatter / images, gains[1])
    drifts = [MEAN_DRIFT, COVARIANCE_DRIFT * COVARIANCE_ERROR / labels]
    refitted = mixture.refitted(mixture.means + moves, within)
    refitted = dataclasses.replace(refitted, counts=counts * is_known)
    return refitted, errors.lerp(errors.new_tensor(drifts), gains)


def _squared_gap(mixture: Mixture) -> Tensor:
    """Return the mean squared distance from a class to the nearest other."""
    means = mixture.means[mixture.is_known]
    nearest_two = torch.cdist(means, means).sort(dim=1).values[:, :2]  # of which one is itself
    return nearest_two[:, -1].square().mean()


def _residual_bound(mixture: Mixture) -> float:
    return RESIDUAL_BOUND * math.sqrt(mixture.means.shape[1])


def _clipped(rows: Tensor, length: float) -> Tensor:
    """Clip rows x so that |x| <= ``length``, and |upper_half(x xᵀ)| <= ``length``² / √2."""
    rows = shortened(rows, length)
    twice_squared = rows.square().sum(dim=1).square() + rows.pow(4).sum(dim=1)
    return rows * (length / (twice_squared**0.25).clamp(min=length))[:, None]


def _products(rows: Tensor) -> Tensor:
    return upper_half(rows.T @ rows)
