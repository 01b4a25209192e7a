"""What ``init`` names: another run's model, or a file of weights; and a run's own copy of that."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from fedflower.config.paths import run_folder_of
from fedflower.config.resolution import OF_A_MODEL
from fedflower.core import files
from fedflower.errors import InputError, setting_error
from fedflower.runs.checkpoints import Arrays
from fedflower.runs.contents import CHECKPOINTS, INIT, SUMMARY, Contents
from fedflower.runs.settings import run_settings
from fedflower.runs.weights import read_weights

KEY = "fedflower"  # in the metadata of a run's own copy


@dataclass(frozen=True)
class Start:
    """What is known of a model to start from. Of a bare file of weights, that is nothing.

    ``input`` is as in a summary. ``taken`` is what a run's own copy took from the original.
    """

    classes: list[str] | None = None
    input: files.Record | None = None
    settings: files.Record = field(default_factory=dict)
    taken: files.Record | None = None

    @classmethod
    def read(cls, init: str) -> "Start":
        """Return what is known, without reading the weights."""
        if folder := run_folder_of(init):
            summary, values = Contents.load(folder).summary, run_settings(folder, {}).as_config()
            if "input" not in summary:
                raise setting_error("init", init, f"its {SUMMARY} is absent or damaged.")
            return cls(summary["classes"], summary["input"], {k: values[k] for k in OF_A_MODEL})
        if not Path(init).is_file():
            raise setting_error("init", init, "there is no run folder or .safetensors file there.")
        try:
            with safetensors.safe_open(init, "numpy") as file:
                return cls(**json.loads((file.metadata() or {}).get(KEY, "{}")))
        except (OSError, ValueError, TypeError, safetensors.SafetensorError):
            advice = "it is damaged, or no .safetensors file; give one, or a run folder."
            raise setting_error("init", init, advice) from None

    def save(self, weights: Arrays, folder: Path) -> None:
        """Write a run's own copy."""
        about = {KEY: json.dumps(asdict(self))}
        files.replace(folder / INIT, safetensors.numpy.save(weights, about))


def start_weights(init: str) -> Arrays:
    """Return the weights that ``init`` names, in types that NumPy has."""
    path, folder = Path(init), run_folder_of(init)
    try:
        if folder:
            number = path.stem.rpartition("-")[2] if path.parent.name == CHECKPOINTS else None
            return read_weights(Contents.load(folder), int(number) if number else None)
        from safetensors.torch import load_file  # late, since it imports torch

        tensors: dict[str, Any] = load_file(path)
    except (InputError, OSError, ValueError, safetensors.SafetensorError) as error:
        raise setting_error("init", init, str(error)) from None
    return {
        name: (each.float() if "bfloat" in str(each.dtype) else each).numpy()
        for name, each in tensors.items()
    }
