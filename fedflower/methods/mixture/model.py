"""The mixture: a Gaussian for each class, with one covariance, in a few principal components."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from fedflower.learning.novelty import PREFIX, Novelty
from fedflower.methods.base import Tensors

NEVER = -1e4  # the logit of a class that nobody has
SHARED_WITH_NOVELTY = ("centre", "basis", "whitening", "rest")

Head = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Mixture:
    """The server's state, which is also what it broadcasts.

    An image's *point* is (x - centre) @ basis @ whitening. There, each class has unit variance.

    Attributes
    ----------
    means
        Each class's mean point.
    counts
        The weight of the images behind each mean. A class with a count of 0 is not known yet.
    label_weight
        How many images a label counts as.
    ridge
        What shrinkage adds to the features' variance in every direction.
    rest
        The variance in each direction outside the basis, with the ridge.
    typical, fence
        The mean of the squared distance that ``Novelty`` measures, and the multiple of that beyond
        which an image fits no class.
    gate
        The multiple beyond which an image stays out of EM. It lies inside the fence, since a few
        images of another kind would widen their class, and so let the rest in.
    temperature
        What the head's logits are divided by, so that its confidence is calibrated.
    """

    centre: Tensor
    basis: Tensor
    whitening: Tensor
    means: Tensor
    counts: Tensor
    label_weight: Tensor
    ridge: Tensor
    rest: Tensor
    typical: Tensor
    fence: Tensor
    gate: Tensor
    temperature: Tensor

    @classmethod
    def of(cls, arrays: Tensors) -> "Mixture | None":
        """Return the mixture in a state or a broadcast. There is none before the survey."""
        if PREFIX + "basis" not in arrays:
            return None
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: arrays[_key(name)].cpu().double() for name in names})

    def arrays(self) -> Tensors:
        """Return the fields, under names by which ``Novelty.of`` finds those that it needs."""
        arrays = {_key(name): value for name, value in vars(self).items()}
        arrays[PREFIX + "means"] = self.means[self.is_known]
        arrays[PREFIX + "threshold"] = self.typical * self.fence
        return {name: value.float() for name, value in arrays.items()}

    @property
    def is_known(self) -> Tensor:
        """Whether each class has a mean."""
        return self.counts > 0

    @property
    def within(self) -> Tensor:
        """The points' covariance within a class, before shrinkage."""
        return torch.eye(len(self.whitening)) - self.ridge * self.whitening.T @ self.whitening

    @property
    def outside(self) -> Tensor:
        """The part of the typical distance that lies outside the basis."""
        features, components = self.basis.shape
        return (features - components) * (1 - self.ridge / self.rest)

    def require_shapes(self, classes: int, features: int) -> None:
        """Raise ``ValueError`` unless the arrays make a mixture of such classes and features."""
        size = len(self.whitening)
        shapes = {"centre": (features,), "basis": (features, size), "whitening": (size, size)}
        shapes |= {"means": (classes, size), "counts": (classes,)}
        is_whole = all(array.shape == shapes.get(name, ()) for name, array in vars(self).items())
        if not (is_whole and 0 < size <= features and self.is_known.any()):
            raise ValueError("the broadcast is no mixture of this model's classes and features")

    def points(self, features: Tensor) -> Tensor:
        """Return the images' points."""
        return (features - self.centre) @ self.basis @ self.whitening

    def novelty(self, features: Tensor) -> Tensor:
        """Return the images' scores: above 1, an image fits no class."""
        score = Novelty.of(self.arrays())
        assert score is not None
        scores: Tensor = score(features)
        return scores.double()

    def admits(self, novelty: Tensor) -> Tensor:
        """Tell which of the images with these scores enter EM."""
        return novelty <= (self.gate / self.fence).clamp(max=1)

    def logits(self, points: Tensor) -> Tensor:
        """Return the logits, before calibration."""
        logits = points @ self.means.T - self.means.square().sum(dim=1) / 2
        return logits.where(self.is_known, NEVER)

    def head(self) -> Head:
        """Return the calibrated linear classifier of the features."""
        weight = self.means @ (self.basis @ self.whitening).T / self.temperature
        bias = -self.means.square().sum(dim=1) / 2 / self.temperature - weight @ self.centre
        return weight * self.is_known[:, None], bias.where(self.is_known, NEVER)

    def refitted(self, means: Tensor, within: Tensor, **changes: Tensor) -> "Mixture":
        """Return the mixture with these means and this covariance, given in the present points."""
        within = positive_part(within)
        ridge = self.ridge * self.whitening.T @ self.whitening
        values, vectors = torch.linalg.eigh(within + ridge)
        change = vectors / values.clamp(min=1e-12).sqrt()
        typical = (self.outside + (change.T @ within @ change).trace()).clamp(min=1)
        return dataclasses.replace(
            self,
            whitening=self.whitening @ change,
            means=means @ change,
            typical=typical,
            **changes,
        )


def upper_half(matrix: Tensor) -> Tensor:
    """Return what is sent of a symmetric matrix."""
    return matrix[torch.ones_like(matrix, dtype=torch.bool).triu()]


def symmetric(half: Tensor, size: int) -> Tensor:
    """Undo ``upper_half``."""
    matrix = half.new_zeros(size, size)
    matrix[torch.ones_like(matrix, dtype=torch.bool).triu()] = half
    return matrix + matrix.triu(1).T


def positive_part(matrix: Tensor) -> Tensor:
    """Return the nearest covariance. Sums that are false or noisy need not give one."""
    values, vectors = torch.linalg.eigh(matrix)
    covariance: Tensor = vectors * values.clamp(min=0) @ vectors.T
    return covariance


def shortened(rows: Tensor, length: float) -> Tensor:
    """Return the rows, none longer than ``length``. One that is not finite becomes 0."""
    lengths: Tensor = rows.norm(dim=1, keepdim=True)
    return (rows * (length / lengths.clamp(min=length))).where(lengths.isfinite(), 0)


def _key(name: str) -> str:
    return PREFIX + name if name in SHARED_WITH_NOVELTY else name
