"""Running a command to its end, and noting when its rounds ended and how much memory it took."""

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

ROUND = re.compile(r"round \d+/\d+: accuracy ([\d.]+)%")
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Timing:
    """Seconds since the command began, its own peak of resident bytes, and its last accuracy."""

    round_ends: list[float]
    total: float
    peak: int
    accuracy: float

    @property
    def round(self) -> float:
        """The mean time of a round after the first, which also waits for the workers."""
        later = [end - before for before, end in pairwise(self.round_ends)]
        return statistics.mean(later) if later else float("nan")

    @property
    def start_up(self) -> float:
        """The time to the end of round 1, less that of an ordinary round."""
        return self.round_ends[0] - self.round


def timed(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Timing:
    """Run a command that prints ``round N/M: accuracy P%`` as each round ends."""
    began, ends, accuracy, output = time.monotonic(), [], float("nan"), []
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env={**os.environ, **(environment or {}), "PYTHONUNBUFFERED": "1"},
    ) as process:
        for line in process.stdout or ():
            output.append(line)
            if found := ROUND.search(line):
                ends.append(time.monotonic() - began)
                accuracy = float(found[1]) / 100
        _, status, usage = os.wait4(process.pid, 0)
    if status or not ends:
        raise SystemExit(f"{' '.join(command)} failed:\n{''.join(output[-30:])}")
    return Timing(ends, time.monotonic() - began, usage.ru_maxrss * RSS_UNIT, accuracy)


def fedflower_run(**settings: object) -> list[str]:
    """Return the command for these settings, which are given in snake case."""
    flags = [
        f"--{key.replace('_', '-')}={value}"
        for key, value in ({"baseline": "no"} | settings).items()
    ]
    return [sys.executable, "-m", "fedflower", "run", *flags]
