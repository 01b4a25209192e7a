"""``fedflower partition``."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedflower.cli.options import PASS_UNKNOWN, setting_flags, source_flags, with_unknown
from fedflower.cli.outputs import warn, write_output
from fedflower.config.resolution import resolve
from fedflower.config.settings import Tag, tagged
from fedflower.core import files
from fedflower.core.tables import print_table
from fedflower.errors import plain, setting_error
from fedflower.runs.contents import PARTITION

if TYPE_CHECKING:
    from fedflower.data.dataset import Dataset
    from fedflower.data.partition.indices import Partition

CLASSES_IN_COLUMNS, LARGEST_SHOWN, CLIENTS_SHOWN = 12, 4, 1000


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
        warn(note)
    how = "their folders" if dataset.client_names else settings.partition
    click.echo(
        f"{plain(settings.dataset)}: {len(dataset.train):,} training and {len(dataset.test):,} "
        f"test images in {len(dataset.classes)} classes, partitioned by {plain(how)}"
    )
    _show(dataset, partition, all_labelled=all_labelled(settings))
    clients = partition.class_counts(dataset)
    edges = np.zeros((settings.edges, clients.shape[1]), np.int64)
    np.add.at(edges, partition.edge, clients)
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

    held = (partition.server, *partition.clients[:CLIENTS_SHOWN])
    names = ["server", *(f"client-{k}" for k in range(len(held) - 1))]
    for k, folder in enumerate(dataset.client_names[: len(held) - 1], 1):
        names[k] += "" if folder == names[k] else f" ({folder})"
    has_label = np.zeros(len(dataset.train), bool)
    has_label[np.append(partition.server, partition.labelled)] = True
    few, rows = len(dataset.classes) <= CLASSES_IN_COLUMNS, []
    for place, counts in enumerate(class_counts(held, dataset)):
        labelled = counts.sum() if all_labelled else has_label[held[place]].sum()
        largest = [k for k in np.argsort(-counts, kind="stable")[:LARGEST_SHOWN] if counts[k]]
        in_short = [
            np.count_nonzero(counts),
            ", ".join(f"{dataset.classes[k]}: {counts[k]}" for k in largest),
        ]
        edge = partition.edge[place - 1] if place else "-"
        rows.append(
            [names[place], edge, len(held[place]), labelled, *(counts if few else in_short)]
        )
    classes = dataset.classes if few else ("classes", "largest")
    print_table(["holder", "edge", "images", "labelled", *classes], rows)
    if len(partition.clients) > CLIENTS_SHOWN:
        click.echo(f"and {len(partition.clients) - CLIENTS_SHOWN:,} more clients; --out saves all")
