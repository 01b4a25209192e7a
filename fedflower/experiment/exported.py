"""A plug-in model's graph, for using a run after the files that the plug-in loads have gone."""

import contextlib
import io
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fedflower.core import files
from fedflower.core.import_paths import is_plugin
from fedflower.errors import InputError
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import Weights, load_weights
from fedflower.learning.logits import as_logits

GRAPH = "model.pt2"


def save_graph(experiment: Experiment, folder: Path) -> str | None:
    """Save the graph of a plug-in that loads weights, or return why that is not possible."""
    if not is_plugin(experiment.settings.model) or (folder / GRAPH).exists():
        return None
    model, other = (experiment.new_model(purpose=each).cpu() for each in ("model", "another model"))
    pairs = zip(model.named_parameters(), other.parameters(), strict=False)
    # Weights that come out the same under two seeds are loaded from somewhere.
    if not any(
        p.ndim > 1 and p.min() < p.max() and "lora_" not in name and torch.equal(p, q)
        for (name, p), q in pairs
    ):
        return None
    file, images = io.BytesIO(), torch.zeros(2, *experiment.dataset.shape)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            any_batch = ({0: torch.export.Dim.DYNAMIC},)
            graph = torch.export.export(_Logits(model).eval(), (images,), dynamic_shapes=any_batch)
            torch.export.save(graph, file)
    except Exception as error:
        return (
            f"torch cannot export the model ({type(error).__name__}), so predict and evaluate "
            "will need whatever it loads its weights from"
        )
    files.replace(folder / GRAPH, file.getvalue())
    return None


def load_graph(folder: Path, weights: Weights) -> nn.Module:
    """Return the saved graph on the CPU, with these weights."""
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = torch.export.load(folder / GRAPH).module()
        load_weights(graph, {f"model.{name}": array for name, array in weights.items()})
    except Exception as error:
        raise InputError(
            f"the model's plug-in cannot be built, and this torch cannot read {folder / GRAPH} "
            f"({type(error).__name__}). Restore the plug-in and the files that it loads."
        ) from error
    return _Exported(graph)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return as_logits(self.model(images))


class _Exported(nn.Module):
    """A graph has no modes, and was traced for batches of two or more."""

    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self._run = graph.forward

    def forward(self, images: Tensor) -> Tensor:
        batch = torch.cat([images, images]) if len(images) == 1 else images
        logits: Tensor = self._run(batch.contiguous())
        return logits[: len(images)]
