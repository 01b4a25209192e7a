"""SCAFFOLD (Karimireddy et al. 2020, arXiv 1910.06378) as a method with state.

    fedflower run --method examples/scaffold.py:Scaffold --momentum 0

Each step is corrected by c - c_i: the federation's mean gradient less the client's own. The
server's c changes once in a cloud round, so all its edge rounds use the c_i that it began with.
"""

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]


def trained(model: nn.Module) -> list[Tensor]:
    """Return the parameters that are not frozen."""
    return [p for p in model.parameters() if p.requires_grad]


class Scaffold:
    """The server keeps the control variate c, and each client its own c_i, as flat vectors."""

    supervised = True

    def __init__(self) -> None:
        self.state = {"c_i": torch.tensor(0.0), "used": torch.tensor(0.0), "round": torch.tensor(0)}

    def initial_server_state(self, model: nn.Module) -> Tensors:
        """Start c at zero. The state is broadcast with the model."""
        return {"c": torch.zeros(sum(p.numel() for p in trained(model))), "round": torch.tensor(1)}

    def statistic_ranges(self, model: nn.Module) -> dict[str, tuple[torch.Size, float, float]]:
        """Ask for each client's change of c_i."""
        return {"change": (self.initial_server_state(model)["c"].shape, -1e3, 1e3)}

    def update_server_state(self, state: Tensors, sums: Tensors, clients: int) -> Tensors:
        """Keep c at the mean of all c_i."""
        return {"c": state["c"] + sums["change"] / clients, "round": state["round"] + 1}

    def on_train_start(self, model: nn.Module, broadcast: Tensors) -> None:
        """Work out the correction."""
        if self.state["round"] != broadcast["round"]:
            self.state |= {"used": self.state["c_i"], "round": broadcast["round"]}
        correction = broadcast["c"] - self.state["used"]
        self.corrections = torch.split(correction, [p.numel() for p in trained(model)])
        self.gradients, self.steps = torch.zeros_like(correction), 0

    def __call__(self, model: nn.Module, weak: Tensor, strong: Tensor, labels: Tensor) -> Tensor:
        """Return the loss."""
        return nn.functional.cross_entropy(model(weak), labels)

    def on_step_end(self, model: nn.Module, lr: float) -> None:
        """Correct the step."""
        gradients = [(0 * p if p.grad is None else p.grad).flatten() for p in trained(model)]
        self.gradients, self.steps = self.gradients + torch.cat(gradients), self.steps + 1
        for p, correction in zip(trained(model), self.corrections, strict=True):
            p -= lr * correction.view(p.shape)

    def on_train_end(self, model: nn.Module) -> Tensors:
        """Take the mean gradient as c_i, which is the paper's option II, and send its change."""
        before, self.state["c_i"] = self.state["c_i"], self.gradients / self.steps
        return {"change": self.state["c_i"] - before}

    def state_dict(self) -> Tensors:
        """Return what the client keeps."""
        return self.state

    def load_state_dict(self, state: Tensors) -> None:
        """Take it back."""
        self.state = state
