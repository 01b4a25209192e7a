"""The privacy budget of a run: which releases each client has entered, and what they cost.

Sampling follows the seed, which the cloud knows, so no amplification by sampling is claimed. A
client pays in full for each payload in each edge round that samples it, and nothing for the
others. Epsilon is that of the client sampled most often.
"""

import contextlib
import functools
import json
from collections import Counter
from pathlib import Path

from fedflower.config.privacy import Gaussian, mechanism_of
from fedflower.core import files
from fedflower.errors import InputError, setting_error
from fedflower.experiment.components import Experiment
from fedflower.runs.contents import SUMMARY
from fedflower.strategies import tier

LEDGER = "privacy.json"
SENSITIVITY = 2  # in clipping norms: one client's data is replaced by any other
ACCOUNTING_SLACK = 1e-6  # by which another machine's accountant may round differently


@functools.cache
def epsilon_of(mechanism: Gaussian, releases: int) -> float:
    """Return the epsilon of a client that has entered so many releases, by Rényi accounting."""
    import dp_accounting  # an optional extra

    accountant = dp_accounting.rdp.RdpAccountant(
        neighboring_relation=dp_accounting.NeighboringRelation.REPLACE_ONE
    )
    if releases:
        accountant.compose(dp_accounting.GaussianDpEvent(mechanism.noise / SENSITIVITY), releases)
    return float(accountant.get_epsilon(mechanism.delta))


class PrivacyBudget:
    """Counts each round before it runs, in a file that no resume winds back."""

    def __init__(self, mechanism: Gaussian, edge_rounds: int, payloads: int) -> None:
        self.mechanism, self._edge_rounds, self._payloads = mechanism, edge_rounds, payloads
        self._releases: Counter[str] = Counter()  # by client
        self._round = 0  # the highest that was counted

    @property
    def epsilon(self) -> float:
        """What has been spent so far."""
        return self.epsilon_after(0)

    @property
    def claimed_epsilon(self) -> float | None:
        """The epsilon that the run may state: none if anybody can subtract its noise."""
        return None if self.mechanism.repeatable == "yes" else self.epsilon

    @property
    def is_spent(self) -> bool:
        """Whether another cloud round could pass ``max-epsilon``, whomever it samples."""
        limit = self.mechanism.max_epsilon
        return limit is not None and self.epsilon_after(1) > limit

    def epsilon_after(self, rounds: int) -> float:
        """Return the most that can have been spent after so many more cloud rounds."""
        most = max(self._releases.values(), default=0)
        return epsilon_of(self.mechanism, most + rounds * self._edge_rounds * self._payloads)

    def open(self, folder: Path, *, trained: int) -> None:
        """Go on from a run folder's counts, which must cover all that it is known to have spent.

        That is the rounds that it has ``trained``, and its summary's epsilon, which includes a
        round that never ended.
        """
        self._path, stated = folder / LEDGER, 0.0
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stated = float(json.loads((folder / SUMMARY).read_bytes())["epsilon"])
        if not (trained or stated or self._path.exists()):
            return
        try:
            ledger = json.loads(self._path.read_bytes())
            counts, self._round = ledger["releases"], ledger["round"]
            if not counts or not all(type(n) is int and n > 0 for n in counts.values()):
                raise ValueError(counts)
            self._releases = Counter(counts)
            if self._round < trained or self.epsilon < stated * (1 - ACCOUNTING_SLACK):
                raise ValueError(self._round)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{self._path} is missing, damaged or older than the run, so the privacy that "
                "this run has spent is unknown. Restore its latest copy."
            ) from None

    def spend(self, options: tier.Options, state: tier.RoundState) -> None:
        """Count the round after ``state``, whether or not it then ends well."""
        assert state.topology is not None
        sizes = tier.edge_sample_sizes(options, state.topology)
        for step in tier.Step(state.round + 1).split(self._edge_rounds):
            for edge, pool in state.topology.edges.items():
                for client in tier.edge_sample(pool, sizes[edge], options.seed, step):
                    self._releases[client.name] += self._payloads
        self._round = max(self._round, state.round + 1)
        ledger = {"round": self._round, "releases": dict(self._releases)}
        files.replace(self._path, files.to_json(ledger))


def budget_for(experiment: Experiment, payloads: int) -> PrivacyBudget | None:
    """Return the budget that the setting asks for, if clients train at all."""
    settings = experiment.settings
    if not ((mechanism := mechanism_of(settings)) and experiment.clients_train):
        return None
    if mechanism.delta * (clients := settings.client_limits[1]) >= 1:
        advice = f"with this delta, one of {clients} clients could be exposed outright; take it far"
        raise setting_error("privacy", settings.privacy, f"{advice} below {1 / clients:.2g}.")
    budget = PrivacyBudget(mechanism, settings.edge_rounds, payloads)
    try:
        first = budget.epsilon_after(1)
    except ImportError as error:
        advice = f"its accounting needs dp-accounting ({error}): pip install 'fedflower[privacy]'."
        raise setting_error("privacy", settings.privacy, advice) from None
    if budget.is_spent:
        advice = f"one cloud round costs epsilon {first:.3g}; raise noise or max-epsilon."
        raise setting_error("privacy", settings.privacy, advice)
    return budget
