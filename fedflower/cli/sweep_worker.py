"""The process that runs a sweep's cells, one after another. ``sweeps/worker.py`` talks to it."""

import contextlib
import gc
import json
import os
import sys

from fedflower.cli.main import WRONG_INPUT, main
from fedflower.core import files
from fedflower.core.memo import remembering


def serve() -> None:
    """For each line of input, run a command with its output in a log, and reply its exit code."""
    with os.fdopen(os.dup(0)) as requests, os.fdopen(os.dup(1), "wb", 0) as replies, remembering():
        _redirect(os.devnull, os.O_RDONLY, 0)
        for line in requests:
            log, arguments = json.loads(line)
            _redirect(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 1, 2)
            replies.write(b"%d\n" % _exit_code(arguments))
            gc.collect()
            if not gc.get_freeze_count():  # the imports' objects would slow every collection
                gc.freeze()


def _exit_code(arguments: list[str]) -> int:
    """Run a command. Any failure but a refusal ends the process, whose state is then unknown."""
    try:
        main(arguments)
    except SystemExit as stop:
        if stop.code != WRONG_INPUT:
            raise
        return WRONG_INPUT
    finally:
        sys.stdout.flush()
    return 0


def _redirect(path: str, flags: int, *descriptors: int) -> None:
    opened = files.open_private(path, flags)
    for descriptor in descriptors:
        os.dup2(opened, descriptor)
    os.close(opened)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):  # the sweep has ended
        serve()
