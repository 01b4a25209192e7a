"""The callback seam. The round loop knows no output: it only calls these hooks."""

import contextlib
import functools
from collections.abc import Sequence

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedflower.client import closing
from fedflower.core.files import Record
from fedflower.learning.devices import Weights
from fedflower.runs.result import Run
from fedflower.strategies import tier


class Callback:
    """Does nothing in each hook. The first three are public, and all that a plug-in gets."""

    def on_run_start(self, run: Run) -> None:
        """Begin, before any training. A resumed ``run`` has the earlier rounds' metrics."""

    def on_round_end(self, run: Run, metrics: Record) -> bool | None:
        """See a round's line of metrics. A true result ends the run as completed."""
        return None

    def on_run_end(self, run: Run) -> None:
        """End, whatever ``run.summary["status"]`` is: completed, failed or interrupted."""

    def observers(self) -> list[tier.Observer]:
        """Return the observers of each update and each tier's model in the coming round."""
        return []

    def watching(self, grid: Grid) -> Grid:
        """Return the Grid for the rounds, wrapped by a callback that follows its messages."""
        return grid

    def on_round_start(self, state: tier.RoundState, config: ConfigRecord) -> None:
        """See the state that a round begins from, and add to the config that clients get."""

    def on_privacy_spent(self, run: Run) -> None:
        """See the run with the epsilon of the round that is about to begin."""

    def on_server_update(self, start: Weights, end: Weights) -> None:
        """See the model before and after the server's last training of a round."""

    def closing_records(self, grid: Grid) -> closing.Records:
        """Return records for the closing message. A simulation sends it only if there are some."""
        return {}

    def on_closing_replies(self, replies: closing.Replies) -> None:
        """See each client's reply to that message, or why there is none."""


class CallbackList(Callback):
    """Calls several callbacks in order."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks

    def on_run_start(self, run: Run) -> None:
        self._each("on_run_start", run)

    def on_round_end(self, run: Run, metrics: Record) -> bool:
        return any(self._each("on_round_end", run, metrics))

    def on_run_end(self, run: Run) -> None:
        with contextlib.ExitStack() as stack:  # so that each is called, even if one raises
            for callback in reversed(self._callbacks):
                stack.callback(callback.on_run_end, run)

    def watching(self, grid: Grid) -> Grid:
        return functools.reduce(lambda inner, each: each.watching(inner), self._callbacks, grid)

    def on_round_start(self, state: tier.RoundState, config: ConfigRecord) -> None:
        self._each("on_round_start", state, config)

    def on_privacy_spent(self, run: Run) -> None:
        self._each("on_privacy_spent", run)

    def on_server_update(self, start: Weights, end: Weights) -> None:
        self._each("on_server_update", start, end)

    def closing_records(self, grid: Grid) -> closing.Records:
        each = [callback.closing_records(grid) for callback in self._callbacks]
        return {name: record for records in each for name, record in records.items()}

    def on_closing_replies(self, replies: closing.Replies) -> None:
        self._each("on_closing_replies", replies)

    def observers(self) -> list[tier.Observer]:
        return [observer for callback in self._callbacks for observer in callback.observers()]

    def _each(self, hook: str, *arguments: object) -> list[object]:
        return [getattr(callback, hook)(*arguments) for callback in self._callbacks]
