"""Try fedflower on this machine's GPU, and print the figures that docs/gpu.md lacks or holds.

    python benchmarks/gpu.py [tests] [runs] [presets] [check] [speed] [parts] [compile]

Without a word it runs the first three: the CUDA tests; the demo on both engines, with a resume;
and three rounds of the SemiFL and SSFL presets. Without a GPU these run shortened, on the CPU.
The last four time a client's training, and need a GPU but neither Flower nor Ray.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import click
import gpu_runs
import gpu_steps
import torch

WHOLE = ("tests", "runs", "presets")


def tests() -> None:
    """Run the tests that need CUDA. Without it, they are skipped."""
    words = [sys.executable, "-m", "pytest", "-q", "-rf", "--noconftest"]
    if subprocess.run(
        [*words, "tests/learning/test_cuda.py"], cwd=Path(__file__).parents[1]
    ).returncode:
        raise click.ClickException("the CUDA tests failed; they need the dev extra.")


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice([*WHOLE, *gpu_steps.SECTIONS]))
@click.option("--dataset", help="For the presets; else CIFAR-10, or shortened, random images.")
@click.option("--short", is_flag=True, help="Shorten the runs on a GPU too.")
def main(sections: tuple[str, ...], dataset: str | None, short: bool) -> None:
    """Print a table for each section."""
    has_gpu, threads = torch.cuda.is_available(), torch.get_num_threads()
    device = torch.cuda.get_device_name() if has_gpu else "No CUDA GPU, so the runs are shortened"
    click.echo(f"{device}; torch {torch.__version__}")
    for name in sections or WHOLE:
        click.echo()
        with tempfile.TemporaryDirectory() as folder:
            bench = gpu_runs.Bench(Path(folder), has_gpu, is_short=short or not has_gpu)
            if name == "tests":
                tests()
            elif name == "runs":
                bench.demo()
            elif name == "presets":
                bench.presets(dataset)
            else:
                gpu_steps.run(name, threads)


if __name__ == "__main__":
    main()
