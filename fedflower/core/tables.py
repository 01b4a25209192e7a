"""Tables in the terminal."""

from collections.abc import Sequence

import click

from fedflower.errors import plain

UNLIMITED_WIDTH = 10**6


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], *, to_the_left: bool = False
) -> None:
    """Print columns that are never wrapped or cut, so that they can be piped on."""
    from rich.console import Console  # here, so that --help need not wait for it
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for place, title in enumerate(header):
        table.add_column(
            Text(plain(title)), justify="left" if to_the_left or not place else "right"
        )
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    click.echo()
    console = Console(width=UNLIMITED_WIDTH)
    with console.capture() as printed:
        console.print(table)
    for line in printed.get().splitlines():  # or one long cell would make every row wrap
        click.echo(line.rstrip())
