"""Run the sweeps of rule against attack, and print each as a table.

    python benchmarks/robustness.py converged semi-supervised --dataset mnist --data-dir DIR

The settings are in sweeps/attacks-NAME.toml. All runs share this process, since each takes less
time than a start. Finished runs under --out are read, not repeated. A cell is the last round's
test accuracy, as a mean over the seeds; under a backdoor, its success follows in brackets.
"""

import shutil
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import click

import fedflower
from fedflower import Run
from fedflower.sweeps.grid import CASE, Cell, read_sweep

# The setting of a table's rows, and that of its columns.
AXES = {
    "supervised": ("edge-rule", "attack"),
    "converged": ("edge-rule", "attack"),
    "semi-supervised": ("edge-rule", "attack"),
    "packed": ("cloud-rule", CASE),
}


def run_of(cell: Cell, out: Path) -> Run:
    """Return a cell's run. One that ends in an error counts with its last round."""
    folder = cell.folder(out)
    if not ((folder / "summary.json").exists() and _has_ended(Run.load(folder))):
        shutil.rmtree(folder, ignore_errors=True)
        try:
            fedflower.run(out=folder, quiet=True, **{"baseline": "no"} | cell.given)  # type: ignore[arg-type]
        except fedflower.RunError as error:
            click.echo(f"{cell.label}: {error}", err=True)
    return Run.load(folder)


def _has_ended(run: Run) -> bool:
    return run.summary["status"] in ("completed", "failed")


def accuracy(runs: list[Run]) -> float:
    """Return the mean accuracy in percent."""
    return 100 * fmean(run.accuracy or 0 for run in runs)


def text_of(runs: list[Run]) -> str:
    """Return what a table shows for the seeds of one cell."""
    hits = [x["backdoor_success"] for r in runs for x in r.metrics[-1:] if "backdoor_success" in x]
    return f"{accuracy(runs):.1f}" + (f" ({100 * fmean(hits):.0f})" if hits else "")


@click.command(help=__doc__)
@click.argument("names", nargs=-1, required=True, type=click.Choice(list(AXES)))
@click.option("--dataset", default="mnist", type=click.Choice(["mnist", "fashion-mnist"]))
@click.option("--data-dir", default="", help="Where the data set lies.")
@click.option("--out", default="runs", type=Path)
def main(names: tuple[str, ...], dataset: str, data_dir: str, out: Path) -> None:
    """Run the tables."""
    for name in names:
        file = Path(__file__).parent / "sweeps" / f"attacks-{name}.toml"
        flags = {"dataset": dataset, "data-dir": data_dir, "engine": "in-process"}
        table: defaultdict[str, defaultdict[str, list[Run]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for cell in read_sweep(file, flags)[0]:
            values = {"attack": "none"} | cell.given | cell.row
            row, column = (str(values.get(key, values[CASE])) for key in AXES[name])
            table[row][column].append(run_of(cell, out.absolute() / file.stem))
        columns = list(dict.fromkeys(column for own in table.values() for column in own))
        click.echo(f"\n| {name} | {' | '.join(columns)} | worst |\n{'|---' * (len(columns) + 2)}|")
        for row, own in table.items():
            texts = (text_of(own[column]) if column in own else "" for column in columns)
            worst = min(accuracy(runs) for key, runs in own.items() if "backdoor" not in key)
            click.echo(f"| `{row}` | {' | '.join(texts)} | {worst:.1f} |")


if __name__ == "__main__":
    main()
