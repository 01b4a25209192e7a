"""Who is summed with whom."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from .messages import Keys

T = TypeVar("T")


def count_of(clients: int, size: int) -> int:
    """Return how many groups of at least ``size`` these clients make, or 1 if they are fewer."""
    return max(1, clients // size)


def cut(clients: Sequence[T], size: int) -> list[list[T]]:
    """Cut the clients, in this order, into groups whose sizes differ by at most one.

    Nothing is drawn at random: sums of ever new groups would solve for inputs that change little.
    """
    count = count_of(len(clients), size)
    groups: list[list[T]] = [[] for _ in range(count)]
    for k, client in enumerate(clients):
        groups[k * count // len(clients)].append(client)
    return groups


def agreed(offers: Mapping[T, Keys], least: int) -> tuple[dict[T, str], int]:
    """Return why each client whose conditions cannot be met is left out, and the sum's minimum."""
    left_out: dict[T, str] = {}
    for wanted in (keys.only_with for keys in offers.values() if keys.only_with):
        if wanted == sorted(keys.name for keys in offers.values() if keys.only_with == wanted):
            reason = (
                "the others repeat a sum that it was not in, so the difference would show it. It "
                "can join once they have new data, or delete their ledgers of secure sums"
            )
            left_out = {c: reason for c, keys in offers.items() if keys.only_with != wanted}
            break
    while True:
        members = {client: keys for client, keys in offers.items() if client not in left_out}
        names, before = sorted(keys.name for keys in members.values()), len(left_out)
        for client, keys in members.items():
            if keys.only_with and keys.only_with != names:
                left_out[client] = (
                    f"it has sent this same update in a sum of {', '.join(keys.only_with)}, and "
                    "the difference would show a client. It needs just those, new data, or its "
                    "ledger of secure sums deleted"
                )
            elif keys.min_group > max(len(names), least):
                left_out[client] = f"it needs a sum of {keys.min_group}, and there are {len(names)}"
        if len(left_out) == before:
            needs = (len(keys.only_with or ()) for keys in members.values())
            return left_out, max(least, *needs, *(k.min_group for k in members.values()), 0)
