"""Two ways into a round from outside: to observe its models, and to inject faults."""

from collections.abc import Callable, Mapping

from ..messaging import Arrays, Update
from ..rules import Vector
from .state import Place
from .topology import Client

Claim = tuple[Vector, float]  # an update and its sample count
# What a tier's rule would make of the updates, with those of the named senders replaced.
Trial = Callable[[Mapping[str, Vector]], Vector]


class FaultInjector:
    """Decides who fails and who attacks. This base class leaves everybody alone."""

    def absence(self, server_round: int, sub_round: int, client: Client) -> str | None:
        """Return why a sampled client will not reply, if it will not."""
        return None

    def is_attacker(self, name: str) -> bool:
        """Tell whether this client or edge changes its updates."""
        return False

    def attack(
        self, server_round: int, place: Place, claims: Mapping[str, Claim], trial: Trial
    ) -> dict[str, Claim]:
        """Return what the attackers of one tier send, having seen what everybody would."""
        return {}


class Observer:
    """Sees the models that pass through the tiers, and must not change them."""

    def on_client_update(self, place: Place, update: Update) -> None:
        """See a client's checked update."""

    def on_aggregation(self, place: Place, start: Arrays, end: Arrays) -> None:
        """See an edge's, a group's or the cloud's model before and after its step."""
