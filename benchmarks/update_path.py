"""Trace one client's update from its ClientApp to the cloud's model, in a real run.

    python benchmarks/update_path.py

It prints each file with a function that is given the update or returns it, as a reply, as an
``Update`` or as arrays, and the depth of the stack at which the client trains.
"""

import sys
import tempfile
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict

import fedflower

ROOT = Path(fedflower.__file__).resolve().parent.parent
OURS = tuple(f"{ROOT / package}/" for package in ("fedflower", "strategies"))
RUN: dict[str, Any] = {"method": "supervised", "model": "logistic", "engine": "in-process"}
RUN |= {"clients": 4, "rounds": 1, "edge_rounds": 1, "local_steps": 1, "report": "no"}


class Trace:
    """Follows the values of the first client's update, and then those of its edge's."""

    def __init__(self) -> None:
        self.files: list[str] = []
        self.stack: list[str] = []
        self._followed: list[bytes] = []
        self._is_done = False

    def __call__(self, frame: FrameType, event: str, returned: Any) -> None:
        """Take one of ``sys.setprofile``'s events."""
        file = frame.f_code.co_filename
        if self._is_done or event not in ("call", "return") or not file.startswith(OURS):
            return
        name = str(Path(file).relative_to(ROOT))
        if name.endswith("learning/training.py") and not self.stack:
            stack = _files_on_stack(frame)
            self.stack = stack if "fedflower/client_app.py" in stack else []
        if not self.stack:
            return
        if event == "return" and not self._followed and name.endswith("client_app.py"):
            self._followed += _values(returned)[:1] if isinstance(returned, Message) else []
        elif event == "return" and getattr(returned, "sender", "") == "edge-0":
            self._followed += _values(returned)[:1]
        code = frame.f_code
        given = [frame.f_locals.get(each) for each in code.co_varnames[: code.co_argcount]]
        seen = _values(returned if event == "return" else given)
        if name not in self.files and any(each in self._followed for each in seen):
            self.files.append(name)
        self._is_done = event == "return" and code.co_name == "train_round"


def _values(value: Any) -> list[bytes]:
    """Return the bytes of each float array in a message, an update or a container of them."""
    if isinstance(value, Message):
        return _values(value.content) if value.has_content() else []
    if isinstance(value, ArrayRecord):
        return _values(value.to_numpy_ndarrays())
    if isinstance(value, dict | RecordDict):
        return _values(list(value.values()))
    if isinstance(value, list | tuple):
        return [found for each in value for found in _values(each)]
    return [value.tobytes()] if isinstance(value, np.ndarray) and value.dtype.kind == "f" else []


def _files_on_stack(frame: FrameType | None) -> list[str]:
    """Return the file of each of our frames, outermost first."""
    files = []
    while frame:
        if frame.f_code.co_filename.startswith(OURS):
            files.append(str(Path(frame.f_code.co_filename).relative_to(ROOT)))
        frame = frame.f_back
    return files[::-1]


def traced() -> Trace:
    """Return the trace of a small run."""
    trace = Trace()
    with tempfile.TemporaryDirectory() as folder:
        fedflower.run(**RUN, quiet=True, out=f"{folder}/first")  # imports are not traced
        sys.setprofile(trace)
        try:
            fedflower.run(**RUN, quiet=True, out=f"{folder}/second")
        finally:
            sys.setprofile(None)
    return trace


if __name__ == "__main__":
    result = traced()
    print(f"{len(result.files)} files handle the update:", *result.files, sep="\n  ")
    depth = f"{len(result.stack)} frames in {len(set(result.stack))} files"
    print(f"A client trains under {depth}:", *result.stack, sep="\n  ")
