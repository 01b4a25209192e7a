"""Dividing clients into the groups whose inputs are summed."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from .messages import Keys

T = TypeVar("T")


def count_of(clients: int, size: int) -> int:
    """Return how many groups of at least ``size`` these clients make, or 1 if they are fewer."""
    return max(1, clients // size)


def cut(clients: Sequence[T], size: int) -> list[list[T]]:
    """Cut the clients, in this order, into groups whose sizes differ by at most one.

    Groups are not random: from the sums of changing groups, a server could solve for the inputs.
    """
    count = count_of(len(clients), size)
    groups: list[list[T]] = [[] for _ in range(count)]
    for k, client in enumerate(clients):
        groups[k * count // len(clients)].append(client)
    return groups


def agreed(offers: Mapping[T, Keys], least: int) -> tuple[dict[T, str], int]:
    """Return why each client whose conditions cannot be met is left out, and the sum's minimum."""
    left_out = _outside_a_repeated_sum(offers)
    while True:  # each client that is left out may break the conditions of another
        members = {client: keys for client, keys in offers.items() if client not in left_out}
        names = sorted(keys.name for keys in members.values())
        reasons = {client: _why_unmet(keys, names, least) for client, keys in members.items()}
        if not any(reasons.values()):
            needs = (max(keys.min_group, len(keys.only_with or ())) for keys in members.values())
            return left_out, max([least, *needs])
        left_out |= {client: reason for client, reason in reasons.items() if reason}


def _outside_a_repeated_sum(offers: Mapping[T, Keys]) -> dict[T, str]:
    """If all the members of an earlier sum repeat their inputs, return the other clients."""
    reason = (
        "the others repeat a sum that it was not in, so the difference would show it. It "
        "can join once they have new data, or delete their ledgers of secure sums"
    )
    for wanted in (keys.only_with for keys in offers.values() if keys.only_with):
        if wanted == sorted(keys.name for keys in offers.values() if keys.only_with == wanted):
            return {client: reason for client, keys in offers.items() if keys.only_with != wanted}
    return {}


def _why_unmet(keys: Keys, names: list[str], least: int) -> str | None:
    if keys.only_with and keys.only_with != names:
        return (
            f"it has sent this same update in a sum of {', '.join(keys.only_with)}, and the "
            "difference would show a client. It needs just those, new data, or its ledger of "
            "secure sums deleted"
        )
    if keys.min_group > max(len(names), least):
        return f"it needs a sum of {keys.min_group}, and there are {len(names)}"
    return None
