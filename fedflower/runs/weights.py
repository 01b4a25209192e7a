"""Reading a run's weights, and noticing when they are damaged."""

import contextlib
from pathlib import Path

import safetensors.numpy

from fedflower.errors import InputError, setting_error
from fedflower.runs.checkpoints import Arrays, Checkpoints, model_checksum
from fedflower.runs.contents import CHECKPOINTS, FROZEN, MODEL, Contents
from fedflower.runs.frozen import whole_model

CHECKSUM = "model_sha256"  # in the summary of a completed run


def read_weights(run: Contents, server_round: int | None = None) -> Arrays:
    """Return the run's whole model, or that of one round's checkpoint."""
    checkpoints, path = Checkpoints(run.path / CHECKPOINTS), run.path / MODEL
    if server_round is not None:
        if server_round not in (kept := checkpoints.rounds()):
            advice = f"the run keeps the checkpoints of rounds {kept}."
            raise setting_error("round", server_round, advice)
        return whole_model(run.path, checkpoints.load(server_round))
    content = None
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        weights = safetensors.numpy.load(content := path.read_bytes())
        if stated := run.summary.get(CHECKSUM):
            is_sound = stated == model_checksum(weights)
        else:  # a run that is going on may replace the file meanwhile
            is_sound = _agrees(weights, checkpoints, run) or content != path.read_bytes()
        if is_sound:
            return weights
    if content is None and (run.path / FROZEN).exists():
        return _from_checkpoints(run.path)
    raise InputError(f"{path} is absent or damaged; a resume writes it anew.")


def weights_to_resume(folder: Path) -> Arrays | None:
    """Return a whole model of any round, which spares a resume the source of the frozen part."""
    checkpoints = Checkpoints(folder / CHECKPOINTS)
    if (folder / FROZEN).exists():
        with contextlib.suppress(InputError):
            return _from_checkpoints(folder)
        for server_round in checkpoints.rounds():
            with contextlib.suppress(InputError):
                return whole_model(folder, checkpoints.load(server_round))
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        return safetensors.numpy.load_file(folder / MODEL)
    return None


def _from_checkpoints(folder: Path) -> Arrays:
    """Return what ``model.safetensors`` would hold if the run ended now."""
    checkpoints = Checkpoints(folder / CHECKPOINTS)
    while rounds := checkpoints.rounds():
        try:
            latest = checkpoints.load(rounds[-1])
            return whole_model(folder, checkpoints.load(latest.best) if latest.best else latest)
        except InputError:
            if rounds == checkpoints.rounds():  # or else a run that is going on has deleted it
                raise
    raise InputError(f"{folder} has no checkpoint yet, and so no model; a resume trains it.")


def _agrees(weights: Arrays, checkpoints: Checkpoints, run: Contents) -> bool:
    """Tell whether a checkpoint holds these weights, or none is left to compare them with."""
    trained = [line["round"] for line in run.metrics if not line.get("lost")]
    rounds = checkpoints.rounds()
    if not rounds or rounds[-1] < max(trained, default=0):
        return True
    for server_round in reversed(rounds):
        try:
            model = whole_model(run.path, checkpoints.load(server_round))
        except InputError:
            return True
        if model.keys() == weights.keys() and all(
            model[name].tobytes() == weights[name].tobytes() for name in model
        ):
            return True
    return False
