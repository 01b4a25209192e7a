"""``model.pt2``: a plug-in model's graph, for when the files that it loads have gone."""

import contextlib
import io
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fedflower.core import files
from fedflower.data.dataset import Shape
from fedflower.errors import InputError
from fedflower.learning.devices import Weights, load_weights
from fedflower.learning.heads import as_logits

GRAPH = "model.pt2"


def traced(model: nn.Module, shape: Shape) -> torch.export.ExportedProgram:
    """Return a model's graph, for any number of images."""
    images, any_batch = (torch.zeros(2, *shape),), ({0: torch.export.Dim.DYNAMIC},)
    try:
        program = torch.export.export(model, images, dynamic_shapes=any_batch)
    except Exception:  # the slower, strict way also follows a batch's size through len()
        program = torch.export.export(model, images, dynamic_shapes=any_batch, strict=True)
    # A bare squeeze() would drop the batch's axis for one image, so give it its axes.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.squeeze.default):
        sizes = node.args[0].meta["val"].shape
        axes = [axis for axis, size in enumerate(sizes) if isinstance(size, int) and size == 1]
        node.target, node.args = torch.ops.aten.squeeze.dims, (node.args[0], axes)
        if not axes:
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
    program.graph_module.recompile()
    return program


def write_graph(model: nn.Module, shape: Shape, folder: Path) -> str | None:
    """Save a model's graph, or return why that is not possible."""
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            torch.export.save(traced(_Logits(model).eval(), shape), file)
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
        named = {f"model.{name}": array for name, array in weights.items()}
        load_weights(graph, {name: named[name] for name in graph.state_dict()})  # the used ones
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
    """A graph has no modes."""

    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self.graph = graph

    def train(self, mode: bool = True) -> "_Exported":
        self.training = mode
        return self

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.graph(images.contiguous())
        return logits
