"""``deployment.json``: where a deployed run listens, and its registered clients."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fedflower.core import files
from fedflower.errors import InputError

DEPLOYMENT = "deployment.json"
UNNAMED = ("?",)  # a client's other classes, where their names may not leave it
ACCOMPLICES = (
    "Clients pick their edge, so bad ones can gather at one, or fill one that has no others. "
    "A stated tolerance holds for the edges' present sizes, and changes with them."
)


class Registration(NamedTuple):
    """A deployed client: its id, its edge and its sample count, where known.

    It has labels of the ``other_classes``, which the run lacks.
    """

    id: Any
    edge: Any
    size: int | None
    other_classes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Deployment:
    """``listen`` is ``None`` on a SuperLink, and ``certs`` is ``None`` for plain text.

    ``members`` are all the clients that have ever joined, as last seen. Those ``away`` have left.
    Clients keep their state for as long as ``run_id`` stays the same.
    """

    members: list[Registration]
    real_edges: bool
    listen: str | None = None
    certs: str | None = None
    away: list[int] = field(default_factory=list)
    run_id: int = 1

    @property
    def present(self) -> list[Registration]:
        """The members that take part just now."""
        away = set(self.away)
        return [each for each in self.members if each.id not in away]

    def save(self, folder: Path) -> None:
        """Write the file."""
        record = asdict(self) | {"members": [each._asdict() for each in self.members]}
        files.replace(folder / DEPLOYMENT, files.to_json(record))

    @classmethod
    def load(cls, folder: Path) -> "Deployment | None":
        """Return a run's deployment, or ``None`` if it was simulated."""
        if not (path := folder / DEPLOYMENT).exists():
            return None
        try:
            record = json.loads(path.read_bytes())
            return cls(**record | {"members": [Registration(**each) for each in record["members"]]})
        except (OSError, ValueError, TypeError, KeyError):
            raise InputError(f"{path} is damaged; restore it from a copy.") from None
