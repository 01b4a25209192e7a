"""Run the sweeps of rule against attack on MNIST, and print each as a table.

    python benchmarks/robustness.py supervised alternate packed --data-dir DIR

The settings are in sweeps/attacks-NAME.toml. Finished runs under --out are read, not repeated.
A cell is the last round's test accuracy, or "stopped" where the run ended in an error.
"""

from collections import defaultdict
from pathlib import Path

import click

from fedflower.sweeps.grid import CASE, read_sweep
from fedflower.sweeps.running import run_cells

# The axis of a table's rows, and that of its columns.
AXES = {
    "supervised": ("edge-rule", "attack"),
    "alternate": ("edge-rule", "attack"),
    "packed": ("cloud-rule", CASE),
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, required=True, type=click.Choice(list(AXES)))
@click.option("--data-dir", default="", help="Where MNIST lies.")
@click.option("--out", default="runs", type=Path)
@click.option("--jobs", default=2, type=click.IntRange(1), help="Runs at once.")
def main(names: tuple[str, ...], data_dir: str, out: Path, jobs: int) -> None:
    """Run the tables."""
    for name in names:
        file = Path(__file__).parent / "sweeps" / f"attacks-{name}.toml"
        cells, _ = read_sweep(file, {"data-dir": data_dir, "engine": "in-process"})
        folder = out.absolute() / file.stem
        folder.mkdir(parents=True, exist_ok=True)
        down, across = AXES[name]
        table: defaultdict[object, dict[str, str]] = defaultdict(dict)
        for cell, run, _ in run_cells(cells, folder, jobs, lambda text: click.echo(text, err=True)):
            row, column = cell.row.get(down) or cell.row[CASE], cell.row.get(across, "none")
            table[row][str(column)] = f"{100 * (run.accuracy or 0):.1f}" if run else "stopped"
        columns = list(next(iter(table.values())))
        click.echo(f"\n| {name} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for row, texts in table.items():
            click.echo(f"| `{row}` | {' | '.join(texts.get(each, '') for each in columns)} |")


if __name__ == "__main__":
    main()
