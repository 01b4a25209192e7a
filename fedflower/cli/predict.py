"""``fedflower predict``."""

from pathlib import Path

import click

from fedflower.cli.options import model_flags, setting_flags
from fedflower.cli.outputs import output_path, warn, write_output
from fedflower.errors import InputError, first_few, plain
from fedflower.runs.predictions import as_csv


@click.command()
@click.argument("folder", metavar="RUN")
@click.argument("paths", metavar="IMAGE...", nargs=-1, required=True, type=Path)
@model_flags
@setting_flags(["pixel-range"], defaults=False)
@click.option("--out", metavar="FILE.csv", help="Write a table with probabilities and novelty.")
def predict(
    folder: str,
    paths: tuple[Path, ...],
    server_round: int | None,
    device: str,
    pixel_range: str | None,
    out: str | None,
) -> None:
    """Classify images, or all those in a folder.

    Without --out, prints a line for each image: path, class and confidence, separated by tabs.
    """
    target = output_path(out, ".csv") if out else None
    from fedflower.data.files.walk import images_at
    from fedflower.runs.model import SavedModel  # torch would slow down --help

    files, notes = images_at(paths)
    for note in notes:
        warn(note)
    saved, results, faults, novel = SavedModel(folder, server_round, device), [], [], []
    for result in saved.predict(files, pixel_range):
        if isinstance(result, InputError):
            faults.append(plain(result))
            continue
        if (result.novelty or 0) > 1:
            novel.append(result.path)
        if target:
            results.append(result)
        else:
            click.echo(f"{plain(result.path)}\t{plain(result.label)}\t{result.confidence:.4f}")
    if target and results:
        write_output(target, as_csv(saved.classes, results))
        click.echo(f"Wrote {len(results):,} prediction(s) to {plain(target)}")
    if novel:
        warn(
            f"{len(novel):,} image(s) fit no class, whatever the confidence: {first_few(novel, 3)}"
        )
    if faults:
        raise InputError("\n".join(faults))
