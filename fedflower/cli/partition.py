"""``fedflower partition``."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedflower.cli.options import PASS_UNKNOWN, setting_flags, source_flags, with_unknown
from fedflower.cli.outputs import write_output
from fedflower.cli.tables import print_table
from fedflower.config.resolution import resolve
from fedflower.config.settings import Tag, tagged
from fedflower.core import files
from fedflower.errors import plain, setting_error
from fedflower.runs.result import PARTITION

if TYPE_CHECKING:
    from fedflower.data.dataset import Dataset
    from fedflower.data.partition.indices import Partition

CLASSES_IN_COLUMNS, LARGEST_SHOWN = 12, 4


@click.command(context_settings=PASS_UNKNOWN)
@source_flags
@setting_flags([*tagged(Tag.PARTITION), "data-dir", "labels", "damaged"])
@click.option("--out", metavar="FILE.npz", help="Save the partition, for run --partition.")
@click.pass_context
def partition(
    context: click.Context, /, config: str | None, out: str | None, **flags: object
) -> None:
    """Show how the data is partitioned (IID or non-IID), without training."""
    import numpy as np

    from fedflower.data.partition.indices import measured_skew
    from fedflower.experiment.allocation import all_labelled, allocate

    target = _target(out) if out else None
    settings, dataset, partition = allocate(resolve(with_unknown(flags, context.args), config))
    for note in dataset.notes:
        click.echo(f"Warning: {plain(note)}", err=True)
    how = "their folders" if dataset.client_names else settings.partition
    click.echo(
        f"{plain(settings.dataset)}: {len(dataset.train):,} training and {len(dataset.test):,} "
        f"test images in {len(dataset.classes)} classes, partitioned by {plain(how)}"
    )
    _show(dataset, partition, all_labelled=all_labelled(settings))
    clients = partition.class_counts(dataset)
    edges = np.stack(
        [clients[partition.edge == edge].sum(axis=0) for edge in range(settings.edges)]
    )
    for name, counts in (("clients", clients), ("edges", edges)):
        if (skew := measured_skew(counts)) is not None:
            click.echo(f"Measured skew between {name}: R = {skew:.3f}")
    if target:
        write_output(target, partition.to_npz(dataset))
        click.echo(f"Saved to {plain(target)}")


def _target(out: str) -> Path:
    path = files.absolute(out)
    path = path if path.suffix.lower() == ".npz" else path / PARTITION
    if path.exists():
        raise setting_error("out", str(path), "this file exists; choose another name.")
    return path


def _show(dataset: "Dataset", partition: "Partition", *, all_labelled: bool) -> None:
    import numpy as np

    from fedflower.data.partition.indices import class_counts

    held = (partition.server, *partition.clients)
    names = ["server", *(f"client-{k}" for k in range(len(partition.clients)))]
    for k, folder in enumerate(dataset.client_names[: len(partition.clients)], 1):
        names[k] += "" if folder == names[k] else f" ({folder})"
    few = len(dataset.classes) <= CLASSES_IN_COLUMNS
    rows = []
    for place, counts in enumerate(class_counts(held, dataset)):
        own = held[place]
        labelled = (
            counts.sum() if all_labelled or not place else np.isin(own, partition.labelled).sum()
        )
        largest = [k for k in np.argsort(-counts, kind="stable")[:LARGEST_SHOWN] if counts[k]]
        in_short = [
            np.count_nonzero(counts),
            ", ".join(f"{dataset.classes[k]}: {counts[k]}" for k in largest),
        ]
        edge = partition.edge[place - 1] if place else "-"
        rows.append([names[place], edge, len(own), labelled, *(counts if few else in_short)])
    classes = dataset.classes if few else ("classes", "largest")
    print_table(["holder", "edge", "images", "labelled", *classes], rows)
