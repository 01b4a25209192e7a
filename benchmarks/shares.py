"""Where the processor time of a round goes.

    python benchmarks/shares.py --preset mnist --data-dir DIR --rounds 6

It takes the flags of a run. The run is made in-process, with a clock around each part, and then
on Flower's engine, where the time of all its processes is added up. The parts do the same
arithmetic there, so what it takes beyond them is the engine's. Both begin with nothing cached.
"""

import contextlib
import functools
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import psutil

import fedflower
from fedflower.callbacks.run_files import RunFiles
from fedflower.client.trainer import ClientTrainer
from fedflower.learning import training
from fedflower.learning.features import FrozenFeatures
from fedflower.methods.gaussian_mixture import GaussianMixture
from fedflower.server.loop import RoundLoop
from fedflower.server.trainer import ServerTrainer

LEARNING = "training and labelling"
PARTS: dict[str, list[tuple[Any, str]]] = {
    LEARNING: [
        (training, "train"),
        (training, "summed_loss"),
        (ClientTrainer, "_receive"),  # which makes the pseudo-labels, and any features
        (GaussianMixture, "on_train_end"),
        (GaussianMixture, "update_server_state"),
        (FrozenFeatures, "__call__"),
    ],
    "evaluation": [(ServerTrainer, "evaluate")],
    "checkpoints": [(RunFiles, "_save")],
}


class Clocks:
    """Processor seconds by part, for the first round and for the later ones."""

    def __init__(self) -> None:
        self.seconds = {"round 1": Counter[str](), "later rounds": Counter[str]()}
        self._now: Any = None
        self._is_inside = False

    def part(self, name: str, work: Callable[..., Any]) -> Callable[..., Any]:
        """Return ``work``, with its time counted under ``name`` unless a part has called it."""

        def clocked(*arguments: Any, **options: Any) -> Any:
            if self._is_inside or self._now is None:
                return work(*arguments, **options)
            self._is_inside, began = True, time.process_time()
            try:
                return work(*arguments, **options)
            finally:
                self._is_inside = False
                self._now[name] += time.process_time() - began

        return clocked

    def rounds(self, loop: RoundLoop, grid: Any, run: Callable[..., None]) -> None:
        """Run the loop's rounds, and note the time of all processes after each."""
        end_round, last = loop.callback.on_round_end, _of_all_processes()

        def ended(*arguments: Any) -> Any:
            nonlocal last
            stop, before = end_round(*arguments), last
            self._now["all"] += (last := _of_all_processes()) - before
            self._now = self.seconds["later rounds"]
            return stop

        self._now = self.seconds["round 1"]
        with mock.patch.object(loop.callback, "on_round_end", ended):
            run(loop, grid)
        self._now = None


def _of_all_processes() -> float:
    total = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total


def measured(settings: dict[str, Any], engine: str) -> dict[str, Counter[str]]:
    """Make the run, and return its clocks."""
    clocks = Clocks()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        models = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
        stack.enter_context(mock.patch.dict(os.environ, XDG_CACHE_HOME=folder, HF_HOME=models))
        for name, places in PARTS.items() if engine == "in-process" else ():
            for owner, key in places:
                clocked = clocks.part(name, getattr(owner, key))
                stack.enter_context(mock.patch.object(owner, key, clocked))
        rounds = functools.partial(clocks.rounds, run=RoundLoop._rounds)
        stack.enter_context(mock.patch.object(RoundLoop, "_rounds", lambda *a: rounds(*a)))
        quick: dict[str, Any] = {"baseline": "no", "report": "no", "out": f"{folder}/run"}
        fedflower.run(**settings | quick, engine=engine, quiet=True)
    return clocks.seconds


if __name__ == "__main__":
    given = dict(zip((key[2:] for key in sys.argv[1::2]), sys.argv[2::2], strict=True))
    alone, on_ray = (measured(given, engine) for engine in ("in-process", "simulation"))
    for when, own in alone.items():
        shares = ", ".join(f"{name} {own[name] / own['all']:.0%}" for name in PARTS)
        print(f"{when}, in-process: {own['all']:.1f} s; {shares}")
        total = on_ray[when]["all"]
        print(f"{when}, Flower's engine: {total:.1f} s; {LEARNING} {own[LEARNING] / total:.0%}")
