"""Printing aligned columns of plain text."""

from collections.abc import Sequence

import click
from rich.cells import cell_len

from fedflower.errors import plain


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], *, to_the_left: bool = False
) -> None:
    """Print columns that are never wrapped or cut, so that they can be piped on."""
    cells = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    click.echo()
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = (c + gaps[k] if to_the_left or not k else gaps[k] + c for k, c in enumerate(row))
        click.echo("  ".join(padded).rstrip())
