"""How far an image's features lie from the nearest class (Lee et al. 2018, arXiv 1807.03888)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

PREFIX = "novelty."


class Novelty(nn.Module):
    """The least squared Mahalanobis distance, over ``threshold``: above 1, no class fits.

    The classes have their ``means`` and a covariance within an orthonormal ``basis``, whose
    coordinates ``whitening`` maps to unit variance. Outside it, each direction has the ``rest``.
    """

    centre: Tensor
    basis: Tensor
    whitening: Tensor
    means: Tensor
    rest: Tensor
    threshold: Tensor

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Novelty | None":
        """Return the score among a method's arrays, if it has one."""
        if PREFIX + "threshold" not in arrays:
            return None
        novelty = cls()
        for name in cls.__annotations__:
            array = arrays[PREFIX + name]
            tensor = array if isinstance(array, Tensor) else torch.tensor(array)
            novelty.register_buffer(name, tensor.float())
        return novelty

    def forward(self, features: Tensor) -> Tensor:
        """Return a score for each row."""
        centred = features.float() - self.centre
        inside = centred @ self.basis
        outside = centred.square().sum(dim=1) - inside.square().sum(dim=1)
        points = inside @ self.whitening
        nearest = (self.means.square().sum(dim=1) - 2 * points @ self.means.T).amin(dim=1)
        distance = points.square().sum(dim=1) + nearest + outside / self.rest
        return distance.clamp(min=0) / self.threshold
