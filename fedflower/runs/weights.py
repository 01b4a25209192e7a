"""Reading a run's weights, and noticing when they are damaged."""

import contextlib

import safetensors.numpy

from fedflower.errors import InputError, setting_error
from fedflower.runs.checkpoints import Arrays, Checkpoints, checksum
from fedflower.runs.contents import CHECKPOINTS, MODEL, Contents

CHECKSUM = "model_sha256"  # in the summary of a completed run


def model_checksum(weights: Arrays) -> str:
    """Return a digest of a model's arrays."""
    return checksum(dict(sorted(weights.items())))


def read_weights(run: Contents, server_round: int | None = None) -> Arrays:
    """Return ``model.safetensors``, or the model in one round's checkpoint."""
    checkpoints, path = Checkpoints(run.path / CHECKPOINTS), run.path / MODEL
    if server_round is not None:
        if server_round not in (kept := checkpoints.rounds()):
            advice = f"the run keeps the checkpoints of rounds {kept}."
            raise setting_error("round", server_round, advice)
        return checkpoints.load(server_round).model
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        weights = safetensors.numpy.load(content := path.read_bytes())
        if stated := run.summary.get(CHECKSUM):
            is_sound = stated == model_checksum(weights)
        else:  # a run that is going on may replace the file meanwhile
            is_sound = _agrees(weights, checkpoints, run) or content != path.read_bytes()
        if is_sound:
            return weights
    raise InputError(f"{path} is absent or damaged; a resume writes it anew.")


def _agrees(weights: Arrays, checkpoints: Checkpoints, run: Contents) -> bool:
    """Tell whether a checkpoint holds these weights, or none is left to compare them with."""
    trained = [line["round"] for line in run.metrics if not line.get("lost")]
    rounds = checkpoints.rounds()
    if not rounds or rounds[-1] < max(trained, default=0):
        return True
    for server_round in reversed(rounds):
        try:
            model = checkpoints.load(server_round).model
        except InputError:
            return True
        if model.keys() == weights.keys() and all(
            model[name].tobytes() == weights[name].tobytes() for name in model
        ):
            return True
    return False
