"""Weights under which no class's sum shows the features of a single image."""

import torch
from torch import Tensor


def without_lone_images(weights: Tensor, min_images: int) -> Tensor:
    """Zero the weights of each class where one image has a share above 1 / ``min_images``."""
    if not len(weights):
        return weights
    return weights * (min_images * weights.amax(dim=0) <= weights.sum(dim=0) * (1 + 1e-9))


def with_neighbours(by_label: Tensor, features: Tensor, min_images: int) -> Tensor:
    """Spread a class's few labels evenly over ``min_images`` images: the labelled and the nearest.

    Each neighbour is unlabelled, and serves one class. A class with too few is left out.
    """
    spread, is_free = by_label.clone(), by_label.sum(dim=1) == 0
    for k, count in enumerate(by_label.sum(dim=0).round().long().tolist()):
        if not 0 < count < min_images <= count + int(is_free.sum()):
            continue
        is_labelled = by_label[:, k] > 0
        distances = (features - features[is_labelled].mean(dim=0)).norm(dim=1)
        _, nearest = distances.where(is_free, torch.inf).topk(min_images - count, largest=False)
        spread[is_labelled, k] = spread[nearest, k] = count / min_images
        is_free[nearest] = False
    return without_lone_images(spread, min_images)
