"""The callback that measures a simulated backdoor."""

import functools

from fedflower.core.files import Record
from fedflower.faults.backdoor import Backdoor, patched
from fedflower.learning.evaluation import logits_of
from fedflower.learning.samples import Samples
from fedflower.runs.result import Run
from fedflower.server.callback import Callback
from fedflower.server.setup import Server


class BackdoorSuccess(Callback):
    """Adds to each line the share of other classes' patched images that get the target label."""

    def __init__(self, server: Server, backdoor: Backdoor) -> None:
        self._server, self._target = server, backdoor.target

    def on_round_end(self, run: Run, metrics: Record) -> None:
        metrics["backdoor_success"] = None
        if self._patched is not None:
            learner = self._server.trainer.learner
            learner.load(self._server.state.arrays)
            route = learner.evaluation
            hits = (
                logits_of(route.model, self._patched, route.views.plain).argmax(1) == self._target
            )
            metrics["backdoor_success"] = int(hits.sum()) / len(hits)

    @functools.cached_property
    def _patched(self) -> Samples | None:
        split = self._server.experiment.evaluation_split
        if not len(others := (split.labels != self._target).nonzero()[0]):
            return None
        return self._server.trainer.learner.evaluation.samples(patched(split.images[others]))


def backdoor_callbacks(server: Server) -> list[Callback]:
    """Return the callback, if the run's attack has a backdoor."""
    backdoor = server.experiment.backdoor
    return [BackdoorSuccess(server, backdoor)] if backdoor else []
