"""Checkpoints: one safetensors file for each cloud round, with a checksum."""

import hashlib
import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fedflower.core import files
from fedflower.errors import InputError
from fedflower.runs import migrate

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Checkpoint:
    """The model and the strategy's memory after a round, and what they were trained on.

    ``data`` is the data's fingerprint, and ``settings`` are as in ``config.toml``. ``frozen``
    is the checksum of the tensors that ``model`` leaves out, if any. With early stopping, ``best``
    is the round whose model the run keeps.
    """

    round: int
    model: Arrays
    memory: Arrays
    data: str
    settings: files.Record
    frozen: str = ""
    best: int = 0


class Checkpoints:
    """The ``checkpoints/`` folder of a run."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def rounds(self) -> list[int]:
        """Return the rounds that have a checkpoint, oldest first."""
        names = (re.fullmatch(r"round-(\d+)\.safetensors", f.name) for f in self._path.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, checkpoint: Checkpoint, *, keep: int, spared: Collection[object] = ()) -> None:
        """Write a checkpoint, and only then delete all but the last ``keep`` and the ``spared``.

        A ``keep`` of 0 keeps all.
        """
        arrays = {f"model/{name}": array for name, array in checkpoint.model.items()}
        arrays |= {f"memory/{name}": array for name, array in checkpoint.memory.items()}
        about = {
            "format": str(migrate.FORMAT),
            "round": str(checkpoint.round),
            "data": checkpoint.data,
            "frozen": checkpoint.frozen,
            "best": str(checkpoint.best),
            "settings": json.dumps(checkpoint.settings),
            "order": json.dumps(list(arrays)),  # safetensors sorts, and memory follows the model
            "sha256": checksum(arrays),
        }
        files.make_folder(self._path)
        files.replace(self._file(checkpoint.round), safetensors.numpy.save(arrays, about))
        rounds = [each for each in self.rounds() if each <= checkpoint.round]
        for server_round in rounds[:-keep]:  # none with a keep of 0
            if server_round not in spared:
                self._file(server_round).unlink()

    def load(self, server_round: int) -> Checkpoint:
        """Return one round's checkpoint, or raise ``InputError`` that names the file."""
        path = self._file(server_round)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                about = file.metadata() or {}
                settings = json.loads(about.get("settings", "{}"))
                frozen, best = about.get("frozen", ""), int(about.get("best", 0))
                order = json.loads(about.get("order", "[]"))
                arrays = {name: file.get_tensor(name) for name in order}
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} is truncated or damaged ({error})") from None
        if about.get("sha256") != checksum(arrays) or about.get("round") != str(server_round):
            raise InputError(f"{path} is damaged (its checksum or round does not match)")
        model, memory = (
            {name.removeprefix(kind): a for name, a in arrays.items() if name.startswith(kind)}
            for kind in ("model/", "memory/")
        )
        settings = migrate.settings(settings, migrate.format_of(about, path), self._path.parent)
        data = about.get("data", "")
        return Checkpoint(server_round, model, memory, data, settings, frozen, best)

    def latest(self, warn: Callable[[str], None], *, expected: bool) -> Checkpoint | None:
        """Return the newest valid checkpoint, or ``None`` if there is none and none is expected."""
        rounds = self.rounds()
        for server_round in reversed(rounds):
            try:
                return self.load(server_round)
            except InputError as error:
                warn(f"{error}; trying the one before it.")
        if rounds or expected:
            raise InputError(
                f"{self._path} has no valid checkpoint. To repeat the run from its start: "
                f"fedflower run --config {self._path.parent / 'config.toml'}"
            )
        return None

    def _file(self, server_round: int) -> Path:
        return self._path / f"round-{server_round:06d}.safetensors"


def model_checksum(weights: Arrays) -> str:
    """Return a digest of a model's arrays, whatever their order."""
    return checksum(dict(sorted(weights.items())))


def checksum(arrays: Arrays) -> str:
    """Return a digest of arrays with their names, in their order."""
    digest = hashlib.sha256()
    for name in arrays:
        digest.update(f"{name}{arrays[name].shape}{arrays[name].dtype}".encode())
        digest.update(np.ascontiguousarray(arrays[name]).data)
    return digest.hexdigest()
