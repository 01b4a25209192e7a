"""Deciding whether a run must keep its plug-in model's graph."""

from pathlib import Path

import torch

from fedflower.core.import_paths import is_plugin
from fedflower.experiment.components import Experiment
from fedflower.runs.graph import GRAPH, write_graph


def save_graph(experiment: Experiment, folder: Path) -> str | None:
    """Save the graph of a plug-in that loads weights, or return why that is not possible."""
    if not is_plugin(experiment.settings.model) or (folder / GRAPH).exists():
        return None
    model, other = (
        experiment.new_model(purpose=each, fresh=True).cpu() for each in ("model", "another model")
    )
    pairs = zip(model.named_parameters(), other.parameters(), strict=False)
    # Weights that come out the same under two seeds are loaded from somewhere.
    if not any(
        p.ndim > 1 and p.min() < p.max() and "lora_" not in name and torch.equal(p, q)
        for (name, p), q in pairs
    ):
        return None
    return write_graph(model, experiment.dataset.shape, folder)
