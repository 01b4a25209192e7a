"""Print tables of rule against attack on MNIST, with 50 clients on 5 edges.

    python benchmarks/robustness.py supervised alternate labels-only packed --data-dir DIR

Finished runs under --out are read, not repeated. A cell is the last round's test accuracy, or
"stopped" where the run ended in an error.
"""

import contextlib
import io
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click

import fedflower

Settings = dict[str, Any]


class Table(NamedTuple):
    """Settings for all cells, and those of each row and each column."""

    shared: Settings
    rows: dict[str, Settings]
    columns: dict[str, Settings]


SHARED = {"dataset": "mnist", "clients": 50, "edges": 5, "edge_rounds": 1, "engine": "in-process"}
SUPERVISED = SHARED | {
    "method": "supervised",
    "partition": "iid",
    "model": "cnn,width=8",
    "augment": "none",
    "rounds": 10,
    "local_steps": 10,
    "batch_size": 16,
    "lr_schedule": "constant",
}
ALTERNATE = SHARED | {
    "partition": "skew,r=0.4",
    "model": "cnn,width=8,depth=3",
    "augment": "standard,chance=1,cutout=0.4",
    "num_labels": 100,
    "pretrain_steps": 400,
    "rounds": 4,
    "local_steps": 25,
    "lr": 0.05,
    "batch_size": 16,
}
RULES = (
    *("weighted-mean", "trimmed-mean,count=2", "median", "krum,f=2", "multi-krum,f=2"),
    *("geometric-median", "clip+mean", "nnm,f=2+trimmed-mean,count=2"),
)
ATTACKS = (
    *("none", "sign-flip,scale=10", "gaussian", "nan", "sign-flip+inflate-count", "alie"),
    *("inner-product,scale=10", "label-flip"),
)
BY_RULE = {rule: {"edge_rule": rule} for rule in RULES}
BY_ATTACK = {attack: {"attack": attack} for attack in ATTACKS}


def _packed(attackers: int, placement: str) -> Settings:
    return {"fraction_attackers": attackers / 50, "attacker_placement": placement}


TABLES = {
    "supervised": Table(SUPERVISED, BY_RULE, BY_ATTACK),
    "alternate": Table(ALTERNATE, BY_RULE, BY_ATTACK),
    "labels-only": Table(ALTERNATE, {"labels-only": {"method": "labels-only"}}, {"none": {}}),
    "packed": Table(
        SUPERVISED | {"edge_rule": "trimmed-mean,count=2", "attack": "sign-flip,scale=100"},
        {rule: {"cloud_rule": rule} for rule in ("weighted-mean", "trimmed-mean,count=1")},
        {
            "2": _packed(2, "packed"),
            "3": _packed(3, "packed"),
            "3 + 2": _packed(5, "packed,per-edge=3"),
            "3 + 3": _packed(6, "packed,per-edge=3"),
            "10": _packed(10, "packed"),
            "a hostile edge": {"hostile_edges": 1},
        },
    ),
}


def cell(settings: Settings, folder: Path) -> str:
    """Run one cell, unless it has ended already, and return its text."""
    status = fedflower.Run.load(folder).summary.get("status") if folder.exists() else None
    if status not in ("completed", "failed"):
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(fedflower.RunError), contextlib.redirect_stderr(io.StringIO()):
            fedflower.run(**settings, out=folder, quiet=True, report="no")
    run = fedflower.Run.load(folder)
    return f"{100 * (run.accuracy or 0):.1f}" if run.summary["status"] == "completed" else "stopped"


@click.command(help=__doc__)
@click.argument("names", nargs=-1, required=True, type=click.Choice(list(TABLES)))
@click.option("--data-dir", default="", help="Where MNIST lies.")
@click.option("--out", default="runs/benchmarks/robustness", type=Path)
@click.option("--jobs", default=2, type=click.IntRange(1), help="Runs at once.")
def main(names: tuple[str, ...], data_dir: str, out: Path, jobs: int) -> None:
    """Run the tables."""
    with ProcessPoolExecutor(jobs) as pool:
        for name in names:
            shared, rows, columns = TABLES[name]
            cells = {
                (row, column): pool.submit(
                    cell,
                    shared | rows[row] | columns[column] | {"data_dir": data_dir},
                    out / name / re.sub(r"[^\w.]+", "-", f"{row} under {column}"),
                )
                for column in columns
                for row in rows
            }
            click.echo(f"\n| {name} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
            for row in rows:
                texts = (cells[row, column].result() for column in columns)
                click.echo(f"| `{row}` | {' | '.join(texts)} |")


if __name__ == "__main__":
    main()
