"""Making a run's preview from its data."""

import numpy as np
import torch

from fedflower.core.seeds import stream
from fedflower.experiment.components import Experiment
from fedflower.runs.preview import Preview

IMAGES, LARGEST_SIDE = 12, 128


def preview_of(experiment: Experiment) -> Preview:
    """Return each client's class counts, and some training images with their two views."""
    data, views = experiment.dataset, experiment.views
    rng = stream(experiment.settings.seed, "preview")
    chosen = rng.choice(len(data.train), min(IMAGES, len(data.train)), replace=False)
    shown = np.empty(0, np.uint8)
    if len(chosen) and experiment.settings.augment != "none":
        images = torch.from_numpy(data.train.images[chosen])
        each = torch.stack(
            [views.plain(images), views.weak(images, rng), views.strong(images, rng)]
        )
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (data.mean, data.std))
        step = -(-max(data.shape[1:]) // LARGEST_SIDE)
        pixels = each.numpy()[..., ::step, ::step] * std + mean
        shown = (255 * pixels).round().clip(0, 255).astype(np.uint8)
    sizes = np.array([size or 0 for size in experiment.sizes])
    counts = experiment.partition.class_counts(data)
    # A deployed client with its own files does not hold what the partition planned for it.
    planned = sizes == [len(held) for held in experiment.partition.clients]
    return Preview(sizes, counts * planned[:, None], shown)
