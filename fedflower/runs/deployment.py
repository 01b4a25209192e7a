"""``deployment.json``: where a deployed run listens, and its registered clients."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fedflower.core import files
from fedflower.errors import InputError

DEPLOYMENT = "deployment.json"


class Registration(NamedTuple):
    """A deployed client: its id, its edge and its sample count, where known."""

    id: Any
    edge: Any
    size: int | None


@dataclass(frozen=True)
class Deployment:
    """``listen`` is ``None`` on a SuperLink, and ``certs`` is ``None`` for plain text."""

    members: list[Registration]
    real_edges: bool
    listen: str | None = None
    certs: str | None = None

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
