"""The errors that fedflower raises on purpose, and the wording that they share."""

import difflib
import time
from collections.abc import Iterable, Sequence

LONGEST_QUOTE = 400


class FedflowerError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(FedflowerError, ValueError):
    """A setting or a file is wrong. The command exits with 2."""


class RunError(FedflowerError, RuntimeError):
    """A run that had started could not go on. The command exits with 1."""


class NoLabelsError(RunError):
    """The first round has shown that nobody has a label to learn from."""


def setting_error(key: str, value: object, advice: str) -> InputError:
    """Return the error for one setting: its key, its value and what would do."""
    return InputError(f"{shortened(key)} = {shortened(repr(value))}: {advice}")


def shortened(text: str) -> str:
    """Return text without its middle, if it is too long for a message."""
    half = LONGEST_QUOTE // 2
    return text if len(text) <= LONGEST_QUOTE else f"{text[:half]}...{text[-half:]}"


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name closest to a typo, or nothing."""
    close = difflib.get_close_matches(name.lower(), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def choose_from(name: str, known: Iterable[str]) -> str:
    """Return advice that lists the names that would do."""
    names = list(known)
    return f"choose from {', '.join(names)}.{nearest(name, names)}"


def plain(value: object) -> str:
    """Return text in which no tab, newline or terminal escape acts as one."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def listed(faults: Sequence[str], most: int = 5) -> str:
    """Return the first few faults on lines of their own, and how many more there are."""
    more = [f"and {len(faults) - most:,} more"] if len(faults) > most else []
    return "".join(f"\n  {plain(fault)}" for fault in [*faults[:most], *more])


def first_few(items: Sequence[object], most: int) -> str:
    """Return the first items joined by commas, and dots in place of any others."""
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown}, ..."


def timed(text: object) -> str:
    """Return a line of a long-running command's log."""
    line = " ".join(part.strip() for part in str(text).split("\n"))
    return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {plain(line)}"
