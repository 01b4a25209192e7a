"""What the tiers of one cloud round share, and two ways in from outside: to observe and to harm."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..messaging import Arrays, ManagedGrid, ModelSpec
from ..report import Place, RoundReport
from ..rules import Vector
from ..rules.traits import AnyRule
from ..state import RoundState
from ..topology import Client
from .checked import payload_of
from .options import Options
from .payloads import ModelPayload, Payload
from .rule import Rules, TierRule
from .statistics import STATISTICS, MethodRequest
from .update import MODEL, Update

Claim = tuple[Vector, float]  # a payload's change, and its sender's sample count
# What a tier would make of a payload, with the changes of the named senders replaced.
Trial = Callable[[Mapping[str, Vector]], Vector]


class Observer:
    """Sees the models that pass through the tiers, and must not change them."""

    def on_client_update(self, place: Place, update: Update) -> None:
        """See a client's checked update."""

    def on_aggregation(self, place: Place, start: Arrays, end: Arrays) -> None:
        """See an edge's, a group's or the cloud's model before and after its step."""


class FaultInjector:
    """Decides who fails and who attacks. This base class leaves everybody alone."""

    def absence(self, server_round: int, edge_round: int, client: Client) -> str | None:
        """Return why a sampled client will not reply, if it will not."""
        return None

    def is_attacker(self, name: str) -> bool:
        """Tell whether this client or edge changes its updates."""
        return False

    def attack(
        self,
        server_round: int,
        place: Place,
        payload: str,
        claims: Mapping[str, Claim],
        trial: Trial,
    ) -> dict[str, Claim]:
        """Return what one tier's attackers send as a payload, having seen what everybody would."""
        return {}


@dataclass(frozen=True)
class RoundContext:
    """The collaborators of one cloud round. Tiers write to ``state`` and ``report``.

    Attributes
    ----------
    spec
        The model's arrays.
    unavailable
        Returns the nodes among the given ones that should not be sampled.
    timeout
        The seconds that a client has to reply.
    grid
        For the short steps of a secure sum, which no hook sees. Other messages go by a ``Batch``.
    """

    options: Options
    spec: ModelSpec
    state: RoundState
    rules: Rules
    request: MethodRequest = field(default_factory=MethodRequest)
    observers: Sequence[Observer] = ()
    faults: FaultInjector = field(default_factory=FaultInjector)
    unavailable: Callable[[Iterable[int]], set[int]] = lambda node_ids: set()
    timeout: float = 3600.0  # Flower's default
    report: RoundReport = field(default_factory=RoundReport)
    grid: ManagedGrid | None = None

    def rule(self, tier: str, rule: AnyRule, *, samples: bool = False) -> TierRule:
        """Return a tier's own instance of a rule."""
        return self.rules.of(tier, rule, self.state, self.options.seed, samples=samples)

    def payloads(self, replies: int = 1) -> dict[str, Payload]:
        """Return what an update may carry if it stands for so many replies of clients."""
        payloads: dict[str, Payload] = {MODEL: ModelPayload(self.spec)}
        if statistics := payload_of(self.request, replies):
            payloads[STATISTICS] = statistics
        return payloads
