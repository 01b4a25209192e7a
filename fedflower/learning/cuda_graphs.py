"""Training steps as CUDA graphs, which a model keeps from one message to the next.

A step on small images is hundreds of kernels that each take longer to launch than to run.
A graph launches them all at once. It runs no Python, and works on fixed addresses: the
model's tensors, the optimiser's, and a static copy of the batch and the learning rate.

``torch.compile`` is not used, since every worker would compile before its first message.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from fedflower.learning.devices import Precision, autocast, tensors_of, to_device
from fedflower.learning.layers import TORCH_LAYERS, is_unaltered
from fedflower.learning.objectives import Batch, LossFunction, Outcome
from fedflower.learning.optimizers import LocalSGD, StepOptions

MOST_GRAPHS = 8  # for one model; a client's data gives rise to two or three
_graph_safe = {*TORCH_LAYERS, nn.modules.linear.NonDynamicallyQuantizableLinear}  # in attention

Step = Callable[[Batch], Outcome]
Layer = TypeVar("Layer", bound=type[nn.Module])


def graph_safe(layer: Layer) -> Layer:
    """Mark a class of ours, but not its subclasses, as launching the same kernels in each step."""
    _graph_safe.add(layer)
    return layer


def can_replay(model: nn.Module, device: torch.device) -> bool:
    """Tell whether the model is on CUDA, and sure to launch the same kernels in each step.

    Other code may count steps or draw with NumPy, which a graph would silently freeze. So
    every layer must be torch's or ours and have no hook, unless the model says ``replayable``.
    """
    if device.type != "cuda":
        return False
    if hasattr(model, "replayable"):
        return bool(model.replayable)
    return all(type(layer) in _graph_safe and is_unaltered(layer) for layer in model.modules())


class Replays:
    """One model's optimiser, and a graph for each loss and shape of batch that it has met."""

    def __init__(self, model: nn.Module, options: StepOptions, precision: Precision) -> None:
        self.optimizer, self._precision = LocalSGD(model, options), precision
        self._graphs: dict[Hashable, Step | None] = {}
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # An outcome is used before the next step starts, so the graphs can share scratch memory.
        self._pool = torch.cuda.graph_pool_handle()

    def step(
        self, model: nn.Module, loss_function: LossFunction, batch: Batch, lr: float
    ) -> Outcome:
        """Take a step. The next one may overwrite the outcome."""
        device = batch[0].device
        inputs = (to_device(np.array([lr], np.float32), device), *batch)
        key = (loss_function, *((each.shape, each.dtype) for each in inputs))
        if replay := self._graphs.get(key):
            return replay(inputs)

        def run(inputs: Batch) -> Outcome:
            with autocast(self._precision, device):
                loss, labels = loss_function(model, inputs[1:])
            return self.optimizer.step(loss, inputs[0][0]), labels

        if key in self._graphs or len(self._graphs) >= MOST_GRAPHS:
            return run(inputs)
        # The first step runs as it is, so that libraries set themselves up. A capture computes
        # nothing, and so a message's result does not depend on whether it was the first.
        static = tuple(each.clone() for each in inputs)
        with _on(self._stream):
            outcome = run(static)
            model.zero_grad()
            self._graphs[key] = self._capture(run, static)
            model.train().zero_grad()
        return outcome

    def _capture(self, run: Step, static: Batch) -> Step | None:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()  # the graph's pool cannot borrow what the first step has freed
        with _capture_guard():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outcome = run(static)
            except RuntimeError:  # it has just run, so only the capture can be at fault
                self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
                return None
            finally:
                graph.capture_end()

        def replay(inputs: Batch) -> Outcome:
            for target, source in zip(static, inputs, strict=True):
                target.copy_(source)
            graph.replay()
            return outcome

        return replay


_kept: WeakKeyDictionary[nn.Module, tuple[Hashable, Replays]] = WeakKeyDictionary()


def restart(model: nn.Module, options: StepOptions, precision: Precision) -> Replays:
    """Return the model's graphs with a fresh optimiser; new ones if they no longer fit."""
    places = tuple((t.data_ptr(), t.requires_grad) for t in tensors_of(model).values())
    fit = (options, precision, places)
    if model not in _kept or _kept[model][0] != fit:
        _kept[model] = fit, Replays(model, options, precision)
    replays = _kept[model][1]
    replays.optimizer.restart()
    return replays


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    """Do some work in turn on another stream, since the default one cannot be captured."""
    usual = torch.cuda.current_stream()
    stream.wait_stream(usual)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        usual.wait_stream(stream)


@contextmanager
def _capture_guard() -> Iterator[None]:
    """Block the two things that would corrupt a capture beyond recovery.

    They are reading a value back, which torch can refuse before CUDA does, and the garbage
    collector's freeing of another model's graph.
    """
    mode, collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    with warnings.catch_warnings(action="ignore"):  # torch calls the refusal a prototype
        torch.cuda.set_sync_debug_mode("error")
        gc.disable()
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            if collecting:
                gc.enable()
