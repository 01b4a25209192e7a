"""The privacy budget of a run: which releases each client has entered, and what they cost.

Sampling follows the seed, which the cloud knows, so no amplification by sampling is claimed. A
client pays in full for each payload in each edge round that samples it, and nothing for the
others. Epsilon is that of the client sampled most often. Under image privacy, every client is
counted in every round.
"""

import contextlib
import functools
import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path

from fedflower.config.privacy import Gaussian, Image, mechanism_of
from fedflower.core import files
from fedflower.errors import InputError, setting_error
from fedflower.experiment.components import Experiment
from fedflower.methods.base import Method, cost_of
from fedflower.methods.hooks import releases_of
from fedflower.runs.contents import SUMMARY
from fedflower.strategies import tier

LEDGER = "privacy.json"
SENSITIVITY = 2  # in clipping norms: one client's data is replaced by any other
ACCOUNTING_SLACK = 1e-6  # by which another machine's accountant may round differently
PARTS = 10**12  # of a budget of image privacy, so that its ledger has whole numbers too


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


class PrivacyBudget(ABC):
    """Counts each round before it runs, in a file that no resume winds back."""

    mechanism: Gaussian | Image

    def __init__(self) -> None:
        self._releases: Counter[str] = Counter()  # by client
        self._round = 0  # the highest that was counted

    @property
    @abstractmethod
    def epsilon(self) -> float:
        """What has been spent so far."""

    @property
    def claimed_epsilon(self) -> float | None:
        """The epsilon that the run may state: none if anybody can subtract its noise."""
        return None if self.mechanism.repeatable == "yes" else self.epsilon

    @abstractmethod
    def is_spent(self, state: tier.RoundState) -> bool:
        """Tell whether the round after ``state`` could pass the limit, whomever it samples."""

    @abstractmethod
    def most_after(self, rounds: int) -> float:
        """Return the most that can have been spent after so many more cloud rounds."""

    @abstractmethod
    def _releases_after(self, options: tier.Options, state: tier.RoundState) -> Counter[str]:
        """Return what the round after ``state`` adds to the ledger."""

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
        self._releases += self._releases_after(options, state)
        self._round = max(self._round, state.round + 1)
        ledger = {"round": self._round, "releases": dict(self._releases)}
        files.replace(self._path, files.to_json(ledger))


class ClientBudget(PrivacyBudget):
    """The budget of client-level privacy."""

    mechanism: Gaussian

    def __init__(self, mechanism: Gaussian, edge_rounds: int, payloads: int) -> None:
        super().__init__()
        self.mechanism, self._edge_rounds, self._payloads = mechanism, edge_rounds, payloads

    @property
    def epsilon(self) -> float:
        """What the client sampled most often has spent."""
        return self.epsilon_after(0)

    def is_spent(self, state: tier.RoundState) -> bool:
        """Tell whether another cloud round could pass ``max-epsilon``."""
        return self.epsilon_after(1) > (self.mechanism.max_epsilon or math.inf)

    def most_after(self, rounds: int) -> float:
        """Return the epsilon of a client that is always sampled, or the limit."""
        return min(self.epsilon_after(rounds), self.mechanism.max_epsilon or math.inf)

    def epsilon_after(self, rounds: int) -> float:
        """Return the epsilon after so many more cloud rounds, without the limit."""
        most = max(self._releases.values(), default=0)
        return epsilon_of(self.mechanism, most + rounds * self._edge_rounds * self._payloads)

    def _releases_after(self, options: tier.Options, state: tier.RoundState) -> Counter[str]:
        assert state.topology is not None
        sizes, releases = tier.edge_sample_sizes(options, state.topology), Counter[str]()
        for step in tier.Step(state.round + 1).split(self._edge_rounds):
            for edge, pool in state.topology.edges.items():
                for client in tier.edge_sample(pool, sizes[edge], options.seed, step):
                    releases[client.name] += self._payloads
        return releases


class ImageBudget(PrivacyBudget):
    """The budget of image privacy, which the method shares out over the rounds."""

    mechanism: Image

    def __init__(self, mechanism: Image, method: Method) -> None:
        super().__init__()
        self.mechanism, self._method = mechanism, method

    @property
    def epsilon(self) -> float:
        """What a client has spent that took part in every round."""
        return self.mechanism.epsilon_of(self._cost)

    def is_spent(self, state: tier.RoundState) -> bool:
        """Tell whether repeated rounds have used up what the next one needs."""
        return not self.mechanism.affords(self._cost + self._cost_after(state))

    def most_after(self, rounds: int) -> float:
        """Return the epsilon of the setting."""
        return self.mechanism.epsilon

    @property
    def _cost(self) -> float:
        return self._releases.total() / PARTS * self.mechanism.budget

    def _cost_after(self, state: tier.RoundState) -> float:
        return cost_of(releases_of(self._method, state.method))

    def _releases_after(self, options: tier.Options, state: tier.RoundState) -> Counter[str]:
        share = self._cost_after(state) / self.mechanism.budget
        return Counter({"every client": math.ceil(share * PARTS)})


def budget_for(experiment: Experiment, payloads: int) -> PrivacyBudget | None:
    """Return the budget that the setting asks for, if clients train at all."""
    settings = experiment.settings
    if not ((mechanism := mechanism_of(settings)) and experiment.clients_train):
        return None
    if isinstance(mechanism, Image):
        return ImageBudget(mechanism, experiment.method)
    if mechanism.delta * (clients := settings.client_limits[1]) >= 1:
        advice = f"with this delta, one of {clients} clients could be exposed outright; take it far"
        raise setting_error("privacy", settings.privacy, f"{advice} below {1 / clients:.2g}.")
    budget = ClientBudget(mechanism, settings.edge_rounds, payloads)
    try:
        first = budget.epsilon_after(1)
    except ImportError as error:
        advice = f"its accounting needs dp-accounting ({error}): pip install 'fedflower[privacy]'."
        raise setting_error("privacy", settings.privacy, advice) from None
    if first > (mechanism.max_epsilon or math.inf):
        advice = f"one cloud round costs epsilon {first:.3g}; raise noise or max-epsilon."
        raise setting_error("privacy", settings.privacy, advice)
    return budget
