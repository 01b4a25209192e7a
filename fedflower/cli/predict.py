"""``fedflower predict``."""

from pathlib import Path

import click

from fedflower.cli.options import model_flags
from fedflower.errors import InputError, plain


@click.command()
@click.argument("folder", metavar="RUN")
@click.argument("paths", metavar="IMAGE...", nargs=-1, required=True, type=Path)
@model_flags
def predict(folder: str, paths: tuple[Path, ...], server_round: int | None, device: str) -> None:
    """Classify images, or all those in a folder.

    Prints a line for each image: path, class and confidence, separated by tabs.
    """
    from fedflower.data.files.folders import image_files
    from fedflower.experiment.inference import Trained  # torch would slow down --help

    files = []
    for path in paths:
        found, notes = image_files(path) if path.is_dir() else ([path], [])
        files += found
        for note in notes:
            click.echo(f"Warning: {plain(note)}", err=True)
    faults = []
    for result in Trained(folder, server_round, device).predict(files):
        if isinstance(result, InputError):
            faults.append(str(result))
        else:
            click.echo(f"{plain(result[0])}\t{plain(result[1])}\t{result[2]:.4f}")
    if faults:
        raise InputError("\n".join(faults))
