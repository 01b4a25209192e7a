"""A run's model as an ONNX file, which is checked against torch before it is handed out."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fedflower.core.plugins import described
from fedflower.core.seeds import stream
from fedflower.core.version import __version__
from fedflower.data.files.images import DRAFT_FACTOR
from fedflower.data.files.released import READERS
from fedflower.errors import InputError, RunError
from fedflower.runs.graph import traced
from fedflower.runs.model import SavedModel

PACKAGES = ("onnx", "onnxscript", "onnxruntime")
INPUT, OUTPUTS, OPSET, TOLERANCE = "images", ("probabilities", "novelty"), 18, 1e-3
RESIZING = {
    "stretch": "resize to the width and height, whatever the aspect ratio",
    "crop": "cut the largest centred part with that aspect ratio, and resize it",
    "pad": "resize to fit inside, and centre on black",
}


def require_packages() -> None:
    """Say how to install what an export needs."""
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(
            f"an export needs {', '.join(missing)}. Install the onnx extra, or run: "
            f"pip install {' '.join(PACKAGES)}"
        )


def to_onnx(saved: SavedModel) -> bytes:
    """Return one file that takes any number of images, and says how to prepare them."""
    model, draw = saved.classifier(with_novelty=True), stream(0, "export").random
    try:
        with _quiet():
            program: Any = torch.onnx.export(
                traced(model, saved.shape),
                input_names=[INPUT],
                output_names=OUTPUTS[: 1 + saved.has_novelty],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        program.model.metadata_props.update(metadata(saved))
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        content: bytes = program.model_proto.SerializeToString()
        error = max(_error(content, model, draw((n, *saved.shape), np.float32)) for n in (1, 3))
    except Exception as cause:
        why = described(cause.__cause__ or cause)[:300]
        raise RunError(
            f"{saved.settings.model} cannot be exported: {why}. "
            "Its steps must not depend on the pixels' values or on the batch size. Run.model() "
            "gives it as a torch module."
        ) from cause
    if not error <= TOLERANCE:
        raise RunError(
            f"the exported model differs from the run's by {error:.2g}, so it is not kept."
        )
    return content


def metadata(saved: SavedModel) -> dict[str, str]:
    """Return the classes in the output's order, and how an image file becomes the input."""
    (channels, height, width), resize = saved.shape, saved.settings.resize
    colour = "grey" if channels == 1 else "rgb"
    draft = DRAFT_FACTOR * max(height, width)
    applies_profiles = READERS[saved.settings.data_reader].applies_profiles
    profile = "Convert from any embedded colour profile to sRGB. " if applies_profiles else ""
    return {
        "classes": json.dumps(saved.classes, ensure_ascii=False),
        "height": str(height),
        "width": str(width),
        "colour": colour,
        "resize": resize,
        "interpolation": "bilinear",
        "jpeg_draft": str(draft),
        "colour_profiles": "srgb" if applies_profiles else "ignored",
        "pixel_range": json.dumps(saved.pixel_range),
        "preprocessing": (
            f"Decode a JPEG as Pillow's draft(None, ({draft}, {draft})) does: at the smallest of "
            "1/8, 1/4, 1/2 and its full size that keeps both sides that long. Turn the image "
            "upright by its EXIF tag. If it has over 8 bits, map pixel_range, or else the range of "
            f"its bit depth, to 0 to 255, and clip. {profile}Put any transparency on white, and "
            f"convert to {colour}. With an antialiased bilinear filter, {RESIZING[resize]}. Divide "
            "by 255, and put the channels first. The model normalises by itself."
        ),
        "fedflower": __version__,
    }


def _error(content: bytes, model: torch.nn.Module, images: np.typing.NDArray[Any]) -> float:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        outputs = model(torch.from_numpy(images))
    wanted = np.column_stack(outputs if isinstance(outputs, tuple) else [outputs])
    given = np.column_stack(session.run(None, {INPUT: images}))
    return float((np.abs(given - wanted) / np.maximum(np.abs(wanted), 1)).max())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's notes on its own insides."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
