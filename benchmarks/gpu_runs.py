"""Whole runs of the real command on both engines, for gpu.py."""

import contextlib
import itertools
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import click
import numpy as np
from gpu_steps import row
from timing import Timing, fedflower_run, timed

from fedflower.core.periodic import repeated

ENGINES, PRESETS = ("simulation", "in-process"), ("semifl-cifar10", "ssfl-cifar10")
SHORT = {"clients": 4, "num_labels": 20, "edge_rounds": 1, "local_steps": 1, "server_steps": 1}
SHORT |= {"clients_per_round": 2, "batch_size": 4, "server_batch_size": 4}
UTILISATION = (
    "nvidia-smi",
    "--query-gpu=utilization.gpu",
    "--format=csv,noheader,nounits",
    "--id=0",
)


@dataclass
class Bench:
    """Runs into ``folder``."""

    folder: Path
    has_gpu: bool
    is_short: bool

    def demo(self) -> None:
        """Time the demo under each choice of device and engine, and resume it."""
        choices: list[dict[str, object]] = [{"engine": engine} for engine in ENGINES]
        if self.has_gpu:
            choices += [{"engine": "simulation", "workers": count} for count in (1, 2)]
            choices += [{"engine": engine, "device": "cpu"} for engine in ENGINES]
        rounds = 2 if self.is_short else 25
        row("The demo with", "Whole run", "A round", "Accuracy", "A resume gives the same model")
        seconds = {}
        for number, choice in enumerate(choices):
            label, out = (
                " ".join(f"--{k} {v}" for k, v in choice.items()),
                self.folder / str(number),
            )
            timing = timed(fedflower_run(**choice, rounds=rounds, baseline="no", out=out))
            seconds[label], is_same = timing.total, _resumes_alike(out)
            times = f"{timing.total:.0f} s", f"{timing.round:.2f} s"
            row(label, *times, f"{timing.accuracy:.1%}", "yes" if is_same else "NO")
        click.echo(
            f"The first is the default. The fastest: {min(seconds, key=seconds.__getitem__)}"
        )

    def presets(self, dataset: str | None) -> None:
        """Time three rounds of the papers' presets, and see how much of that the GPU is idle."""
        settings: dict[str, object] = {"rounds": 3, "warmup_rounds": 0, "report": "no"}
        if self.is_short:
            settings |= SHORT | {"dataset": dataset or self._random_images()}
        elif dataset:
            settings["dataset"] = dataset
        row("Preset", "Engine", "Start-up", "A round", "GPU 0 is idle")
        for preset, engine in itertools.product(PRESETS, ENGINES):
            out = self.folder / f"{preset}-{engine}"
            with _utilisation() as samples:
                timing = timed(fedflower_run(preset=preset, engine=engine, out=out, **settings))
            times = f"{timing.start_up:.0f} s", f"{timing.round:.2f} s"
            row(preset, engine, *times, _idle_share(samples, timing))

    def _random_images(self) -> Path:
        images = np.random.default_rng(0).integers(256, size=(120, 3, 32, 32), dtype=np.uint8)
        labels, file = np.arange(120) % 10, self.folder / "images.npz"
        np.savez(
            file, x_train=images[20:], y_train=labels[20:], x_test=images[:20], y_test=labels[:20]
        )
        return file


def _resumes_alike(out: Path) -> bool:
    """Take a run's last checkpoint away, and tell whether a resume comes to the same model."""
    model = (out / "model.safetensors").read_bytes()
    max((out / "checkpoints").glob("round-*")).unlink()
    timed([sys.executable, "-m", "fedflower", "resume", str(out)])
    return model == (out / "model.safetensors").read_bytes()


@contextlib.contextmanager
def _utilisation() -> Iterator[list[tuple[float, float]]]:
    """Yield a list that gains the seconds so far, and the percentage in which a kernel ran."""
    samples: list[tuple[float, float]] = []
    began = time.monotonic()

    def sample() -> float:
        answer = subprocess.run(UTILISATION, capture_output=True, text=True).stdout.strip()
        if answer.isdigit():  # a partitioned card does not say
            samples.append((time.monotonic() - began, float(answer)))
        return 0.2

    with repeated(sample, "gpu") if shutil.which(UTILISATION[0]) else contextlib.nullcontext():
        yield samples


def _idle_share(samples: list[tuple[float, float]], timing: Timing) -> str:
    busy = [each for at, each in samples if timing.round_ends[0] <= at <= timing.round_ends[-1]]
    return f"{100 - fmean(busy):.0f}%" if busy else "not measured"
