"""The round loop. Whatever a run prints or writes is left to its callbacks."""

import contextlib
import dataclasses
import errno
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedflower.client import closing
from fedflower.core.files import Record, finite
from fedflower.core.plugins import place_of
from fedflower.errors import FedflowerError, NoLabelsError, RunError
from fedflower.runs.result import Run
from fedflower.server import records
from fedflower.server.callback import Callback
from fedflower.server.setup import Server
from fedflower.strategies import RoundError, messaging, tier

Engine = contextlib.AbstractContextManager[Grid]
# A site has this long to answer the closing message, or else so many times the longest round.
CLOSING_SECONDS, CLOSING_ROUNDS = 60.0, 3


@dataclasses.dataclass
class RoundLoop:
    """Takes a server from its state to the last round. ``lines`` are the rounds' metrics so far."""

    server: Server
    callback: Callback
    path: Path
    lines: list[Record]

    def run(self, engine: Engine, baseline: Callable[[], Record | None]) -> None:
        """Run the rounds, and then ``baseline``. ``engine`` is entered only if it is needed."""
        server, finished = self.server, None
        with _as_run_errors():
            try:
                self.callback.on_run_start(self._snapshot("running"))
                is_needed = server.needs_clients or server.owes_closing
                with engine if is_needed else contextlib.nullcontext() as grid:
                    if grid and not server.state.topology:
                        server.connect(sorted(grid.get_node_ids()))
                    if not server.state.arrays:  # the workers start meanwhile
                        server.state = server.driver.first_state(server.state)
                    watched = grid and self.callback.watching(messaging.managed(grid))
                    # A deployment may name its classes, and yet be asking for its first labels.
                    expected = [NoLabelsError] if server.settings.suggest else []
                    with contextlib.suppress(*expected):
                        self._rounds(watched if server.needs_clients else None)
                    if watched:
                        self._close(watched)
                    results = self._results()
                    if server.settings.baseline == "no":  # only the engine's shutdown is left
                        finished = self._snapshot("completed", **results)
                run = self._snapshot("completed", **results, baseline=baseline())
            except BaseException as error:
                status = "failed" if isinstance(error, Exception) else "interrupted"
                with contextlib.suppress(OSError, FedflowerError):  # none may hide the first error
                    self.callback.on_run_end(
                        finished or self._snapshot(status, error=_cause(error) or None)
                    )
                raise
            self.callback.on_run_end(run)

    def _rounds(self, grid: Grid | None) -> None:
        server, settings, driver = self.server, self.server.settings, self.server.driver
        stop: bool | None = False
        while not (server.is_finished or stop):
            self.callback.on_round_start(server.state, config := ConfigRecord())
            if driver.privacy and grid:
                driver.privacy.spend(driver.strategy, server.state)
                self.callback.on_privacy_spent(self._snapshot("running"))
            began = time.monotonic()
            server.state, trained = driver.run_round(grid, server.state, config, self.callback)
            evaluated = driver.evaluate_on_clients(grid, server.state)
            evaluation = server.trainer.evaluate(server.state.arrays)
            trained.notes += records.collapse_notes(evaluation, server.experiment)
            # Clients need not have test images, and the run's result says so if none has.
            has_news = evaluated.failures or any(each.examples for each in evaluated.results)
            server.warnings = trained.warnings() + (evaluated.warnings() if has_news else [])
            line = records.line(server, evaluation, trained, evaluated)
            self.lines.append(finite(line | {"seconds": round(time.monotonic() - began, 3)}))
            if server.early_stop:
                server.early_stop.observe(self.lines, server.state.arrays, server.state.method)
            if server.is_finished:
                notes = driver.timing.left_out(server.state, self.lines)
                self.lines[-1]["notes"] += notes
                server.warnings += notes
            stop = self.callback.on_round_end(self._snapshot("running"), self.lines[-1])
            tier.stop_if_lost(server.state, trained, min(tier.MAX_LOST_ROUNDS, settings.rounds))

    def _close(self, grid: Grid) -> None:
        """Send every client the final model. One that does not answer costs only a short wait."""
        server, settings = self.server, self.server.settings
        more, deployed = self.callback.closing_records(grid), server.experiment.deployment
        if not ((more or deployed) and (topology := server.state.topology)):
            return
        kept = server.early_stop and server.early_stop.round
        content: closing.Records = {
            "config": ConfigRecord({"server-round": kept or server.state.round}),
            "arrays": messaging.to_record(server.result),
            closing.NOVELTY: messaging.to_record(server.novelty),
            **more,
        }
        timeout, window = settings.deadline, 2 * settings.num_workers
        if deployed:
            longest = max((line["seconds"] for line in self.lines), default=timeout)
            if not server.driver.timing.schedule:  # or no round has shown the slowest's time
                timeout = min(timeout, max(CLOSING_SECONDS, CLOSING_ROUNDS * longest))
            window = len(topology.clients)
        replies = closing.send(grid, topology, content, window=window, timeout=timeout)
        self.callback.on_closing_replies(replies)

    def _results(self) -> dict[str, Any]:
        trainer, model = self.server.trainer, self.server.result
        # Choosing a round flatters its validation accuracy, so the test split is then used once.
        test = trainer.test(model) if self.server.early_stop else None
        return {"evaluation": trainer.evaluate(model), "test": test}

    def _snapshot(self, status: str, **outcome: Any) -> Run:
        summary = finite(records.summary(self.server, self.lines, status, **outcome))
        return Run(self.path, summary["accuracy"], summary, list(self.lines))


class NoRounds(RoundLoop):
    """A run that has nothing to learn from, and only proposes images to label."""

    def run(self, engine: Engine, baseline: Callable[[], Record | None]) -> None:
        """Send the closing message. Its model is untrained, and nobody keeps it."""
        self.server.state = self.server.state.copy(arrays=self.server.trainer.weights())
        super().run(engine, lambda: None)

    def _rounds(self, grid: Grid | None) -> None:
        pass

    def _results(self) -> dict[str, Any]:
        return {}

    def _snapshot(self, status: str, **outcome: Any) -> Run:
        return self.as_run(status, outcome.get("error"))

    def as_run(self, status: str, error: str | None = None) -> Run:
        """Return the run, which has no model and no figures."""
        return Run(self.path, None, {"status": status, "error": error, "round": 0}, [])


def _cause(error: BaseException) -> str:
    in_plugin = isinstance(error, RoundError | OSError) and error.__cause__
    return str(error) + (place_of(in_plugin) if in_plugin else "")


@contextlib.contextmanager
def _as_run_errors() -> Iterator[None]:
    try:
        yield
    except (RoundError, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "Free some space; what was saved before is whole."
            raise RunError(f"cannot write {error.filename}: {error.strerror}. {advice}") from error
        raise RunError(_cause(error)) from error
