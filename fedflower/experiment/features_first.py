"""Computing the features of a whole simulation at once, while its engine starts.

Client by client, each one's last batch would be part empty, and cores would wait for each other.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from fedflower.config.settings import Settings
from fedflower.core.import_paths import is_plugin
from fedflower.data.files.parallel import cores
from fedflower.experiment.components import Experiment
from fedflower.experiment.learner import MOST_BATCHES, Learner
from fedflower.learning.devices import out_of_memory_advice

T = TypeVar("T")
IMAGES_AT_ONCE = 2**14  # whose features are in memory
WASTED_SHARE = 0.05
# Summing the features of so many takes about as long as a worker needs to start.
CLIENTS_PER_WORKER, IMAGES_PER_WORKER = 100, 50_000


class FeaturesFirst:
    """Does nothing unless nearly all clients will be drawn, and can read this machine's cache."""

    def __init__(self, experiment: Experiment, learner: Learner) -> None:
        self._experiment, settings = experiment, experiment.settings
        never_drawn = (1 - settings.fraction_sampled) ** (settings.rounds * settings.edge_rounds)
        is_needed = never_drawn <= WASTED_SHARE and not settings.cluster_address
        self._features = learner.shared_features if is_needed else None

    def engine_settings(self) -> Settings:
        """Return the run's settings, with fewer default workers if clients only add up features."""
        settings, method = self._experiment.settings, self._experiment.method
        only_sums = self._features and method.works_on_features and not is_plugin(settings.method)
        if not only_sums or settings.workers or settings.engine != "simulation":
            return settings
        images = len(self._experiment.dataset.train)
        needed = math.ceil(max(settings.clients / CLIENTS_PER_WORKER, images / IMAGES_PER_WORKER))
        return settings.changed({"workers": min(needed, settings.num_workers)})

    @contextlib.contextmanager
    def while_starting(self, engine: contextlib.AbstractContextManager[T]) -> Iterator[T]:
        """Enter an engine that starts in the background, and fill the cache meanwhile."""
        with engine as grid:
            self._fill_cache()
            yield grid

    @out_of_memory_advice()
    def _fill_cache(self) -> None:
        experiment, settings = self._experiment, self._experiment.settings
        if not (self._features and self._features.is_cache_usable()):
            return
        threads = min(math.ceil(cores() / settings.threads), MOST_BATCHES * settings.num_workers)
        rows = np.concatenate([experiment.partition.server, *experiment.partition.clients])
        for start in range(0, len(rows), IMAGES_AT_ONCE):
            part = experiment.dataset.train.take(rows[start : start + IMAGES_AT_ONCE])
            self._features(part.images, threads)
