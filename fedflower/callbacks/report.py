"""The callback that writes ``report.html``, and the preview of the data that a report needs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fedflower.core import files
from fedflower.core.seeds import stream
from fedflower.experiment.components import Experiment
from fedflower.runs.contents import REPORT
from fedflower.runs.folder import RunFolder
from fedflower.runs.preview import Preview
from fedflower.runs.result import Run
from fedflower.server.callback import Callback

IMAGES, LARGEST_SIDE = 12, 128


@dataclass
class Report(Callback):
    """Reports on a run that has completed or failed. An interrupted one must end at once."""

    experiment: Experiment
    warn: Callable[[str], None]

    def on_run_start(self, run: Run) -> None:
        preview_of(self.experiment).save(run.path)  # always, since a report may be asked for later

    def on_run_end(self, run: Run) -> None:
        is_wanted = self.experiment.settings.report != "no" and RunFolder(run.path).has_begun()
        if not is_wanted or run.summary["status"] == "interrupted":
            return
        try:
            from fedflower.runs.report.pages import page_for  # matplotlib takes a second

            files.replace(run.path / REPORT, page_for([run]))
        except Exception as error:  # the run's result stands without its picture
            self.warn(f"no report was written ({error}); fedflower report tries again")


def preview_of(experiment: Experiment) -> Preview:
    """Return each client's class counts, and some training images with their two views."""
    data, views = experiment.dataset, experiment.views
    rng = stream(experiment.settings.seed, "preview")
    chosen = rng.choice(len(data.train), min(IMAGES, len(data.train)), replace=False)
    shown = np.empty(0, np.uint8)
    if len(chosen) and experiment.settings.shows_images and experiment.settings.augment != "none":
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
