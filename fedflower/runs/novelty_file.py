"""``novelty.safetensors``: the arrays of a model's novelty score, if its method has one.

Programs load ``model.safetensors`` as a ``state_dict``, so they cannot lie there. This file has a
checksum of the head that it was fitted with, and never serves another.
"""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

import safetensors
import safetensors.numpy

from fedflower.errors import InputError
from fedflower.runs.checkpoints import Arrays, Checkpoints, model_checksum
from fedflower.runs.contents import CHECKPOINTS, FROZEN, MODEL, Contents

NOVELTY, PREFIX = "novelty.safetensors", "novelty."


def novelty_in(method_state: Arrays) -> Arrays:
    """Return the score's arrays among those of a method's state."""
    return {name: array for name, array in method_state.items() if name.startswith(PREFIX)}


def novelty_file(arrays: Arrays, head: Arrays) -> bytes | None:
    """Return the file's content, or ``None`` for a model without a score."""
    about = {"names": list(arrays), "own": model_checksum(arrays)}
    about |= {"head": list(head), "of_head": model_checksum(head)}
    return safetensors.numpy.save(arrays, {"about": json.dumps(about)}) if arrays else None


def read_novelty(run: Contents, weights: Arrays, server_round: int | None) -> Arrays:
    """Return the arrays that go with these weights: the run's last, or those of one round."""
    if server_round is not None or not (run.path / MODEL).exists():
        wanted = run.summary["best_round"] if server_round is None else server_round
        return _from_checkpoints(run.path, weights, wanted) if (run.path / FROZEN).exists() else {}
    try:
        with safetensors.safe_open(path := run.path / NOVELTY, "numpy") as file:
            about = json.loads((file.metadata() or {})["about"])
            arrays = {name: file.get_tensor(name) for name in about["names"]}
        if about["own"] == model_checksum(arrays):
            return arrays if about["of_head"] == _checksum(weights, about["head"]) else {}
    except FileNotFoundError:
        return {}
    except (OSError, KeyError, ValueError, safetensors.SafetensorError):
        pass
    raise InputError(f"{path} is damaged. Resume the run, or delete it to do without novelty.")


def _from_checkpoints(folder: Path, weights: Arrays, wanted: int | None) -> Arrays:
    checkpoints = Checkpoints(folder / CHECKPOINTS)
    for server_round in sorted(checkpoints.rounds(), key=lambda k: (k != wanted, -k)):
        with contextlib.suppress(InputError):  # a run that is going on may have deleted it
            saved = checkpoints.load(server_round)
            if model_checksum(saved.model) == _checksum(weights, saved.model):
                return novelty_in({k.removeprefix("method/"): x for k, x in saved.memory.items()})
    return {}


def _checksum(weights: Arrays, names: Iterable[str]) -> str:
    return model_checksum({name: weights[name] for name in names if name in weights})
