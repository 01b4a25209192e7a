"""Semi-supervised EM on frozen features (Nigam et al. 2000): the method ``gaussian-mixture``.

Each class is a Gaussian over the backbone's features x, with its own mean and one covariance S
for all. That makes the classifier linear, so it is the model's head:

    logit(c) = mean(c)' inverse(S) (x - mean(c) / 2)

A cloud round is one step of EM, and nobody takes a gradient step. A client estimates its own
class shares (Saerens et al. 2002), so non-IID data sharpens its pseudo-labels:

    q = softmax(logits / temperature + log(shares)),    shares = mean(q)

It sends the sums of q, of q x and of x x'. The server adds its labels' sums, each label counting
as ``label_weight`` images, and fits the head. S gains ``shrinkage`` times the features' mean
variance on its diagonal. The head assumes no class shares, so a rare class is not crowded out.
"""

from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from fedflower.learning.augment.views import Views
from fedflower.learning.objectives import Batch, Objective, PseudoLabels
from fedflower.methods.base import EarlierModel, LocalData, Method, Ranges, Tensors, Values
from fedflower.methods.pseudo_labels import responsibilities

MOST_IMAGES, LARGEST_SUM = 1e12, 1e20
FITTED = "fitted"  # broadcast once the head has been fitted to any labels


@dataclass(kw_only=True)
class GaussianMixture(Method):
    """The method."""

    uses_unlabelled = True
    works_on_features = True

    temperature: float = 0.5
    shrinkage: float = 0.5
    label_weight: float = 16.0

    def __post_init__(self) -> None:
        if not all(
            1e-12 <= x <= 1e6 for x in (self.temperature, self.shrinkage, self.label_weight)
        ):
            raise ValueError("each option must be from 1e-12 to 1e6.")

    @property
    def baseline(self) -> str:
        """The same fit to the labels alone."""
        return f"discriminant,shrinkage={self.shrinkage!r}"

    def on_train_start(self, model: nn.Module, broadcast: Tensors) -> None:
        """Learn whether the received head can pseudo-label yet."""
        self._is_fitted = FITTED in broadcast

    def objective(
        self, model: nn.Module, data: LocalData, views: Views, rng: Generator
    ) -> Objective:
        """Weigh each sample in each class. Until the head is fitted, only labels count."""
        classes, positions = _head(model).out_features, torch.arange(0)
        features, weights = data.labelled[:], self._of_labels(data.targets, classes)
        labels = data.labels[:0]
        if self.uses_unlabelled and len(data.unlabelled) and self._is_fitted:
            with torch.no_grad():
                q = responsibilities(model(data.unlabelled[:]) / self.temperature)
            if data.relabel is not None:
                q = torch.zeros_like(q).index_add(1, data.relabel, q)
            features, weights = torch.cat([features, data.unlabelled[:]]), torch.cat([weights, q])
            positions, labels = torch.arange(len(q)), q.argmax(dim=1)
        self._features, self._weights = features, weights
        return _NoSteps(features, (positions, labels))

    def on_train_end(self, model: nn.Module) -> Values:
        """Return the client's sums."""
        return sums_of(self._features, self._weights)

    def statistic_ranges(self, model: nn.Module) -> Ranges:
        """Declare the three sums. The products are symmetric, so only their upper half is sent."""
        classes, size = _head(model).weight.shape
        return {
            "counts": ((classes,), 0, MOST_IMAGES),
            "features": ((classes, size), -LARGEST_SUM, LARGEST_SUM),
            "products": ((size * (size + 1) // 2,), -LARGEST_SUM, LARGEST_SUM),
        }

    def initial_server_state(self, model: nn.Module) -> Values:
        """Fit the head to the server's labels, if it has any."""
        return self.update_server_state({}, {}, 0)

    def update_server_state(self, state: Tensors, sums: Tensors, clients: int) -> Values:
        """Fit the head to the clients' sums and the server's."""
        head, (features, labels) = _head(self.context.model), self.context.labelled()
        of_server = sums_of(features[:], self._of_labels(labels, head.out_features))
        total = {name: each + sums.get(name, 0) for name, each in of_server.items()}
        if not total["counts"].sum():
            return state
        with torch.no_grad():
            weight, bias = fit(**total, shrinkage=self.shrinkage)
            if self.context.earlier:
                _carry_over(self.context.earlier, total["counts"] > 1e-6, weight, bias)
            head.weight.copy_(weight)
            head.bias.copy_(bias)
        return {FITTED: torch.ones(1)}

    def _of_labels(self, labels: Tensor, classes: int) -> Tensor:
        return self.label_weight * functional.one_hot(labels, classes).float()


@dataclass(kw_only=True)
class Discriminant(GaussianMixture):
    """Linear discriminant analysis: the same classifier, fitted to the labels alone."""

    uses_unlabelled = False


def sums_of(features: Tensor, weights: Tensor) -> Tensors:
    """Return the sufficient statistics of features that have a weight in each class."""
    x, q = features.cpu().double(), weights.cpu().double()
    products = (x * q.sum(dim=1, keepdim=True)).T @ x
    upper = products[torch.ones_like(products, dtype=torch.bool).triu()]
    return {"counts": q.sum(dim=0), "features": q.T @ x, "products": upper}


def fit(
    counts: Tensor, features: Tensor, products: Tensor, shrinkage: float
) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of linear discriminant analysis, from the three sums."""
    size, total = features.shape[1], counts.sum()
    second = products.new_zeros(size, size)
    second[torch.ones_like(second, dtype=torch.bool).triu()] = products / total
    second = second + second.triu(1).T
    means, centre = features / counts.clamp(min=1e-6)[:, None], features.sum(dim=0) / total
    variance = ((second.trace() - centre.square().sum()) / size).clamp(min=1e-12)
    # Trimmed sums need not be those of any images, so a variance may come out below 0.
    values, vectors = torch.linalg.eigh(second - means.T @ features / total)
    weight = (means - centre) @ vectors / (values.clamp(min=0) + shrinkage * variance) @ vectors.T
    bias = -(weight * (means + centre)).sum(dim=1) / 2
    seen = counts > 1e-6  # a class that nobody has is never predicted
    return weight * seen[:, None], bias.where(seen, -1e4)


def _carry_over(earlier: EarlierModel, seen: Tensor, weight: Tensor, bias: Tensor) -> None:
    """Give a class without images the margins that it had over the classes of both models."""
    anchors = [k for k in earlier.shared if seen[k]]
    lacking = [*earlier.kept, *(k for k in earlier.shared if not seen[k])]
    if anchors and earlier.head:
        for new, old in zip((weight, bias), earlier.head, strict=True):
            new[lacking] = old[lacking] + (new[anchors] - old[anchors]).mean(dim=0)


def _head(model: nn.Module) -> nn.Linear:
    return next(layer for layer in model.modules() if isinstance(layer, nn.Linear))


class _NoSteps(Objective):
    """No sample to take a step on, though all count in the client's weight."""

    def __init__(self, features: Tensor, pseudo_labels: PseudoLabels) -> None:
        self.images, self._size, self._pseudo_labels = features[:0], len(features), pseudo_labels

    @property
    def size(self) -> int:
        return self._size

    def inputs(self, index: Tensor, rng: Generator) -> Batch:
        return (self.images[index],)

    def pseudo_labels(self) -> PseudoLabels:
        return self._pseudo_labels
