"""A node's role and id, and which roles may be its parent."""

import re
from dataclasses import dataclass
from typing import Literal

from fedflower.errors import InputError

Role = Literal["cloud", "edge", "client"]

NUMBERS = 10**6
# The cloud has the id that Flower gives a server. The others can be read off a log.
FIRST_ID: dict[Role, int] = {"cloud": 1, "edge": NUMBERS, "client": 2 * NUMBERS}
PARENTS: dict[Role, tuple[Role, ...]] = {
    "cloud": (),
    "edge": ("cloud",),
    "client": ("edge", "cloud"),
}


@dataclass(frozen=True)
class Identity:
    """The cloud, or an edge or a client with its number."""

    role: Role
    number: int = 0

    def __post_init__(self) -> None:
        if self.role not in FIRST_ID:
            raise InputError(f"{self.role!r} is no role; choose from {', '.join(FIRST_ID)}.")
        last = 0 if self.role == "cloud" else NUMBERS - 1
        if not 0 <= self.number <= last:
            raise InputError(f"The {self.role}'s id must be from 0 to {last}, not {self.number}.")

    def __str__(self) -> str:
        return "cloud" if self.role == "cloud" else f"{self.role}-{self.number}"

    @property
    def node_id(self) -> int:
        """Its Flower node id, the same in every run. Within a role, ids follow the numbers."""
        return FIRST_ID[self.role] + self.number

    @classmethod
    def of_node(cls, node_id: int) -> "Identity":
        """Return the identity that has this ``node_id``."""
        if node_id == FIRST_ID["cloud"]:
            return cls("cloud")
        for role in ("edge", "client"):
            if 0 <= node_id - FIRST_ID[role] < NUMBERS:
                return cls(role, node_id - FIRST_ID[role])
        raise InputError(f"{node_id} is not the node id of a cloud, an edge or a client.")

    @classmethod
    def named(cls, name: str) -> "Identity | None":
        """Return the identity that ``str`` turns into ``name``, if there is one."""
        if match := re.fullmatch(r"(edge|client)-(0|[1-9][0-9]{0,5})", name):
            return cls("edge" if match[1] == "edge" else "client", int(match[2]))
        return cls("cloud") if name == "cloud" else None
