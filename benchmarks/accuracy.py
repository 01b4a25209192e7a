"""Run the MNIST experiments behind docs/results.md, and print their tables.

    python benchmarks/accuracy.py mnist --data-dir DIR

Each run is the real command, timed from start to exit. Finished runs under --out are read, not
repeated. The engine does not change a result, so --jobs runs several in-process at once.
"""

import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import click

from fedflower import Run


class Suite(NamedTuple):
    """Flags for all rows, each row's own flags, and the seeds."""

    shared: str
    rows: dict[str, str]
    seeds: range


WITH_AND_WITHOUT = {"alternate": "", "labels-only": "--method labels-only"}
SUITES = {
    "mnist": Suite("--preset mnist", WITH_AND_WITHOUT, range(3)),
    "hierfavg": Suite(
        "--preset hierfavg-mnist --partition classes,per-client=1 --rounds 20",
        {
            f"{edges}-{steps}x{60 // steps}": (
                f"--edge-assignment {edges} --local-steps {steps} --edge-rounds {60 // steps}"
            )
            for edges in ("edge-iid", "edge-non-iid")
            for steps in (60, 15, 6)
        },
        range(1),
    ),
    "ssfl": Suite(
        "--preset ssfl-emnist --dataset mnist --num-labels 100 --clients 10 --batch-size 32 "
        "--rounds 10 --edge-rounds 4 --diagnostics diversity",
        {
            f"{norm}-{name}": f"--model cnn,depth=3,norm={norm} {flags}"
            for norm in ("batch", "group")
            for name, flags in (
                ("fedavg", "--edges 1"),
                ("grouping", "--edges 2"),
                ("labels-only", "--method labels-only"),
            )
        },
        range(1),
    ),
}


def run_once(flags: list[str], folder: Path) -> tuple[Run, float | None]:
    """Return the finished run in a folder, and its seconds if it was run whole just now."""
    began, fresh = time.monotonic(), not folder.exists()
    if fresh or Run.load(folder).summary.get("status") != "completed":
        arguments = ["run", *flags, "--out", str(folder)] if fresh else ["resume", str(folder)]
        subprocess.run([sys.executable, "-m", "fedflower", *arguments, "--quiet"], check=True)
    return Run.load(folder), time.monotonic() - began if fresh else None


def describe(results: list[tuple[Run, float | None]]) -> str:
    """Return a row's figures: accuracy, its course, gradient diversity and the longest time."""
    runs = [run for run, _ in results]
    last = [100 * (run.accuracy or 0) for run in runs]
    text = f"{statistics.mean(last):.2f}% ({', '.join(f'{each:.2f}' for each in last)})"
    rounds = len(runs[0].metrics)
    for number in (rounds // 4, rounds // 2):
        accuracy = statistics.mean(run.metrics[number - 1]["accuracy"] for run in runs)
        text += f"; round {number}: {accuracy:.2%}"
    measured = [line["diagnostics"].get("update_diversity") for r in runs for line in r.metrics]
    if diversity := [each["clients"]["l2_squared"] for each in measured if each]:
        text += f"; diversity {statistics.median(filter(None, diversity)):.3f}"
    if seconds := [each for _, each in results if each]:
        text += f"; {min(seconds):.0f} to {max(seconds):.0f} s"
    return text


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(list(SUITES)))
@click.option("--data-dir", default="", help="Where MNIST lies.")
@click.option("--out", default="runs/benchmarks", type=Path)
@click.option("--jobs", type=click.IntRange(1), help="Runs at once, on the in-process engine.")
def main(name: str, data_dir: str, out: Path, jobs: int | None) -> None:
    """Run one suite."""
    suite = SUITES[name]
    extra = ["--data-dir", data_dir, *(["--engine", "in-process"] if jobs else [])]
    with ThreadPoolExecutor(jobs or 1) as pool:
        pending = {
            row: [
                pool.submit(
                    run_once,
                    [*suite.shared.split(), *flags.split(), *extra, "--seed", str(seed)],
                    out / name / f"{row}-seed-{seed}",
                )
                for seed in suite.seeds
            ]
            for row, flags in suite.rows.items()
        }
        for row, futures in pending.items():
            click.echo(f"{row}: {describe([future.result() for future in futures])}")


if __name__ == "__main__":
    main()
