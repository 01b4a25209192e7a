"""Printing aligned columns of plain text."""

from collections.abc import Sequence

import click
from rich.cells import cell_len

from fedflower.errors import plain


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print columns that are never wrapped or cut, so that they can be piped on."""
    cells = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    click.echo()
    for first, *rest in cells:
        padded = (
            " " * (w - cell_len(cell)) + cell for cell, w in zip(rest, widths[1:], strict=True)
        )
        click.echo("  ".join([first + " " * (widths[0] - cell_len(first)), *padded]))
