"""Printing to the terminal. Text from users and clients is never read as markup."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fedflower.errors import plain, timed


class Terminal:
    """Events, warnings, errors and a progress bar. ``quiet`` shows warnings; ``silent`` nothing.

    In a log, each event and warning begins with the time.
    """

    def __init__(self, *, quiet: bool = False, silent: bool = False, is_log: bool = False) -> None:
        self.is_log, self._line = is_log, timed if is_log else plain
        quiet, self.began = quiet or silent, time.monotonic()
        self.out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)
        self.err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
        self.err.quiet = silent
        self.bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[detail]}"),
            console=self.out,
            disable=quiet or not (self.out.is_terminal or self.out.is_jupyter),
        )

    def say(self, text: str) -> None:
        """Show an event of a deployment, such as a node that joins."""
        self.out.print(self._line(text))

    def warn(self, text: str) -> None:
        """Show a warning, above the bar if there is one."""
        console = self.out if self.bar.live.is_started else self.err
        console.print(self._line(f"Warning: {text}"), style="yellow")

    def error(self, text: str) -> None:
        """Show why a run cannot start or go on."""
        self.err.print(f"Error: {text}", style="red")
