"""Check CUDA against the CPU, and time whole client calls beside a plain PyTorch loop.

gpu.py runs these. They need neither Flower nor Ray, and download nothing: the images are the
bundled digits, enlarged and tinted to CIFAR's shape.
"""

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import plain_loop
import torch
from torch import nn

from fedflower.core import registry
from fedflower.data.builtin.digits import digits
from fedflower.data.dataset import Split
from fedflower.learning.augment.views import RandomViews
from fedflower.learning.devices import Precision, Weights, load_weights, to_device, weights_of
from fedflower.learning.evaluation import evaluate, logits_of
from fedflower.learning.models import MODELS, build_model, norms
from fedflower.learning.training import Recipe, train
from fedflower.methods import METHODS
from fedflower.methods.base import LocalData

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
SHAPE, CLASSES = (3, 32, 32), 10
VIEWS = RandomViews((0.2,) * 3, (0.25,) * 3, mirror=True)
NETWORKS = ("resnet18", "wrn28")
LR, MOMENTUM, DECAY = 0.01, 0.9, 5e-4
MESSAGES = ((16, 64), (100, 32))  # steps and batch size
LOADER_WORKERS = 8
# The distance between the two updates, as a share of the CPU's update. Rounding flips
# ReLUs, so torch's own bfloat16 on a CPU is already 0.25 away with WRN-28-2.
TOLERANCES: dict[Precision, float] = {"float32": 0.05, "bfloat16": 0.35}


@functools.cache
def splits() -> tuple[Split, Split]:
    """Return images to train on and to evaluate on."""

    def enlarged(split: Split) -> Split:
        tints = np.random.default_rng(0).uniform(0.4, 1, (len(split), 3, 1, 1))
        return Split(
            (split.images[:].repeat(2, 2).repeat(2, 3) * tints).astype(np.uint8), split.labels
        )

    data = digits(Path())
    return enlarged(data.train), enlarged(data.test)


def as_received(model: nn.Module) -> Weights:
    """Return the weights in ordinary memory, as a message delivers them."""
    return {name: array.copy() for name, array in weights_of(model).items()}


class Client:
    """A worker as fedflower runs one: it keeps a model and its data, and serves messages."""

    def __init__(self, network: str, method: str, device: torch.device = CUDA) -> None:
        torch.manual_seed(0)
        self.model = build_model(network, SHAPE, CLASSES, device)
        self.first = as_received(self.model)
        self._method = registry.build("method", method, METHODS)
        x, y = (to_device(each, device) for each in (splits()[0].images[:], splits()[0].labels))
        unlabelled = self._method.uses_unlabelled
        self._data = LocalData(x, x[:0], y[:0]) if unlabelled else LocalData(x[:0], x, y)

    def serve(self, steps: int, size: int, precision: Precision = "auto") -> Weights:
        """Load the weights, train at a falling rate, and return the new weights."""
        rng = np.random.default_rng(0)
        recipe = Recipe(
            steps=steps,
            batch_size=size,
            lr=LR,
            momentum=MOMENTUM,
            weight_decay=DECAY,
            precision=precision,
        )
        load_weights(self.model, self.first)
        objective = self._method.objective(self.model, self._data, VIEWS, rng)
        train(self.model, objective, recipe, rng, lambda done: 1 - done)
        return weights_of(self.model)


def baseline(
    network: str, method: str, steps: int, size: int, workers: int
) -> Callable[[], object]:
    """Return the plain loop's call for the same message."""
    model = registry.build("model", network, MODELS, SHAPE, CLASSES).to(CUDA)
    weak, strong = plain_loop.weak_and_strong(SHAPE[1], VIEWS.mean, VIEWS.std)
    views = (weak,) if method == "supervised" else (weak, strong)
    partition = plain_loop.Partition(splits()[0].images[:], splits()[0].labels, *views)
    batches, first = plain_loop.loader(partition, steps, size, workers), as_received(model)
    sgd = {"lr": LR, "momentum": MOMENTUM, "nesterov": True, "weight_decay": DECAY}
    return lambda: plain_loop.train(model, first, batches, threshold=0.95, **sgd)


def milliseconds(call: Callable[[], object], repeats: int = 5) -> tuple[float, float]:
    """Return the time of the first call and the median of the next. Each waits for its result."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - began))
    return times[0], statistics.median(times[1:])


def row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    click.echo(f"| {' | '.join(map(str, cells))} |")


def check() -> None:
    """Compare a step with the CPU's, and the accuracy that each precision trains to."""

    def update(client: Client, precision: Precision) -> torch.Tensor:
        client.serve(1, 32, precision)  # so that the next step comes from a graph
        after = client.serve(1, 32, precision)
        return torch.cat([torch.tensor(after[k] - w).flatten() for k, w in client.first.items()])

    def accuracy(client: Client, precision: Precision) -> str:
        client.serve(600, 64, precision)
        x, y = (to_device(each, CUDA) for each in (splits()[1].images[:], splits()[1].labels))
        return f"{evaluate(logits_of(client.model, x, VIEWS.plain), y).accuracy:.1%}"

    row("Model", "Method", *TOLERANCES, "bfloat16 with torch's GroupNorm")
    agree = True
    for network in NETWORKS:
        for method in ("supervised", "consistency,threshold=0", "alternate,threshold=0,balance=0"):
            wanted = update(Client(network, method, CPU), "float32")
            ours, stock = Client(network, method), Client(network, method)
            _with_torchs_norm(stock.model)
            updates = [*(update(ours, each) for each in TOLERANCES), update(stock, "bfloat16")]
            errors = [float((each - wanted).norm() / wanted.norm()) for each in updates]
            agree &= all(map(float.__le__, errors, TOLERANCES.values()))
            row(network, method, *(f"{error:.3f}" for error in errors))
        client = Client(network, "supervised")
        row(network, "accuracy after 600 steps", *(accuracy(client, p) for p in TOLERANCES), "")
    if not agree:
        raise click.ClickException(f"CUDA is further from the CPU than {TOLERANCES} allows.")


def speed() -> None:
    """Time a message beside the plain loop, without and with loader processes."""
    row(
        "Model",
        "Method",
        "Steps x batch",
        "fedflower",
        "Plain loop",
        f"With {LOADER_WORKERS} loaders",
    )
    for network in NETWORKS:
        for method in ("supervised", "consistency"):
            for steps, size in MESSAGES:
                ours = milliseconds(functools.partial(Client(network, method).serve, steps, size))[
                    1
                ]
                theirs = [
                    milliseconds(baseline(network, method, steps, size, workers), repeats=3)[1]
                    for workers in (0, LOADER_WORKERS)
                ]
                cells = (f"{each:.0f} ms ({each / ours:.1f}x)" for each in theirs)
                row(network, method, f"{steps} x {size}", f"{ours:.0f} ms", *cells)


def _without_graphs(model: nn.Module) -> None:
    vars(model)["replayable"] = False


def _with_torchs_norm(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, norms.GroupNorm):
            layer.__class__ = nn.GroupNorm  # type: ignore[assignment]


def _compiled(model: nn.Module) -> None:
    _with_torchs_norm(model)
    model.compile()


Variant = tuple[Callable[[nn.Module], None], Precision]
PARTS: dict[str, Variant] = {
    "all parts": (lambda _: None, "auto"),
    "no CUDA graphs": (_without_graphs, "auto"),
    "torch's GroupNorm": (_with_torchs_norm, "auto"),
    "float32": (lambda _: None, "float32"),
    "float32, no CUDA graphs": (_without_graphs, "float32"),
}
COMPILE: dict[str, Variant] = {"torch.compile for our GroupNorm": (_compiled, "auto")}


def variants(named: dict[str, Variant]) -> None:
    """Time a supervised message with one optimisation changed at a time."""
    row("Variant", *NETWORKS)
    for name, (change, precision) in named.items():
        cells = []
        for network in NETWORKS:
            client = Client(network, "supervised")
            change(client.model)
            first, later = milliseconds(functools.partial(client.serve, *MESSAGES[0], precision))
            cells.append(f"{later:.0f} ms (first: {first / 1000:.1f} s)")
        row(name, *cells)


SECTIONS: dict[str, Callable[[], None]] = {
    "check": check,
    "speed": speed,
    "parts": functools.partial(variants, PARTS),
    "compile": functools.partial(variants, COMPILE),
}


def run(section: str, threads: int) -> None:
    """Print one section's table. The check may use ``threads``; a worker has one by default."""
    if not torch.cuda.is_available():
        raise click.ClickException(f"{section} needs a CUDA GPU, and torch finds none here.")
    torch.set_num_threads(threads if section == "check" else 1)
    torch.backends.cudnn.allow_tf32 = section != "check"  # on is torch's default
    SECTIONS[section]()
