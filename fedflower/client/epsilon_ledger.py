"""``client --max-epsilon``: what a client has spent over all its runs, whatever its parent says."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedflower.config.privacy import Image, image_privacy_of
from fedflower.config.settings import Settings
from fedflower.core import files
from fedflower.errors import InputError, setting_error
from fedflower.runs.figures import shown_epsilon

KEY, DELTA = "max-epsilon", 1e-5  # the client's own delta, since a parent could state a large one


@dataclass(frozen=True)
class EpsilonLedger:
    """A file with a line for the cost of each round, which is written before the round is sent."""

    limit: Image
    path: Path

    @classmethod
    def of(cls, node_config: Mapping[str, object]) -> "EpsilonLedger | None":
        """Return the ledger of a client that has a limit."""
        if KEY not in node_config:
            return None
        try:
            limit = Image(epsilon=float(str(node_config[KEY])), delta=DELTA)
        except ValueError as error:
            raise setting_error(KEY, node_config[KEY], str(error)) from None
        name = f"client-{node_config.get('partition-id', 0)}.txt"
        return cls(limit, files.state_dir() / "epsilon" / name)

    def require_private(self, settings: Settings) -> None:
        """Refuse a run without image privacy, or with more epsilon than the limit."""
        run, start = image_privacy_of(settings), f"this client has --{KEY} {self.limit.epsilon:g}"
        if run is None or run.repeatable == "yes":
            found = "repeatable noise, which the cloud can subtract" if run else "no image privacy"
            raise InputError(f"{start}, and the run has {found}.")
        if not self.limit.affords(run.budget):
            epsilon = shown_epsilon(self.limit.epsilon_of(run.budget))
            raise InputError(f"{start}, and the run has epsilon {epsilon} at delta {DELTA:g}.")

    def spend(self, cost: float) -> None:
        """Count a round, or raise ``InputError`` if that would pass the limit."""
        try:
            files.make_folder(self.path.parent)
            with files.locked(self.path.parent):
                if not self.limit.affords((spent := self._spent()) + cost):
                    epsilon = shown_epsilon(self.limit.epsilon_of(spent))
                    raise InputError(
                        f"this client has spent epsilon {epsilon} over its runs, and this round "
                        f"would pass its --{KEY} of {self.limit.epsilon:g}."
                    )
                files.append(self.path, f"{cost!r}\n".encode())
        except OSError as error:
            advice = "Set XDG_STATE_HOME to a folder that lasts."
            raise InputError(
                f"cannot keep its ledger of epsilon: {error.strerror}. {advice}"
            ) from None

    def _spent(self) -> float:
        try:
            costs = list(map(float, self.path.read_bytes().split())) if self.path.exists() else []
        except ValueError:
            costs = [math.nan]
        if not all(0 < cost < math.inf for cost in costs):
            raise InputError(f"its ledger of epsilon, {self.path.name}, is damaged. Restore it.")
        return math.fsum(costs)
