"""No class's sum may leave a client if it would show one image's features."""

import torch
from torch import Tensor


def without_lone_images(weights: Tensor, least: int) -> Tensor:
    """Return images' weights in the classes, less each class where one has over 1 / ``least``."""
    if not len(weights):
        return weights
    return weights * (least * weights.amax(dim=0) <= weights.sum(dim=0) * (1 + 1e-9))


def with_neighbours(of_labels: Tensor, features: Tensor, least: int) -> Tensor:
    """Spread a class's few labels evenly over ``least`` images: them, and their nearest others.

    The others have no label, and each serves one class. Without enough, the class is left out.
    """
    spread, is_free = of_labels.clone(), of_labels.sum(dim=1) == 0
    for k, count in enumerate(of_labels.sum(dim=0).round().long().tolist()):
        if not 0 < count < least <= count + int(is_free.sum()):
            continue
        is_labelled = of_labels[:, k] > 0
        distances = (features - features[is_labelled].mean(dim=0)).norm(dim=1)
        nearest = distances.where(is_free, torch.inf).topk(least - count, largest=False).indices
        spread[is_labelled, k] = spread[nearest, k] = count / least
        is_free[nearest] = False
    return without_lone_images(spread, least)
