"""The command's entry point, and its exit codes."""

import atexit
import errno
import gc
import signal
import sys
from collections.abc import Sequence

import click

from fedflower.cli.certs import certs
from fedflower.cli.client import client
from fedflower.cli.cloud import cloud
from fedflower.cli.edge import edge
from fedflower.cli.evaluate import evaluate
from fedflower.cli.export import export
from fedflower.cli.options import refuse_repeats
from fedflower.cli.partition import partition
from fedflower.cli.predict import predict
from fedflower.cli.report import report
from fedflower.cli.run import resume, run
from fedflower.cli.status import status
from fedflower.cli.sweep import sweep
from fedflower.core.version import __version__
from fedflower.errors import FedflowerError, InputError, plain, shortened

FAILED, WRONG_INPUT, INTERRUPTED = 1, 2, 130
OF_A_WRONG_PATH = (errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTDIR, errno.EACCES)


class _Commands(click.Group):
    """Checks the flags of every command alike."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, found, words = super().resolve_command(ctx, args)
        if found:
            refuse_repeats(found, words)
        return name, found, words


@click.group(
    cls=_Commands,
    commands=[
        *(run, resume, status, report, partition, sweep),
        *(evaluate, predict, export),
        *(certs, cloud, edge, client),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def command() -> None:
    """Hierarchical semi-supervised federated learning on Flower."""


def program() -> None:
    """Be the ``fedflower`` command, which has its process to itself."""
    # Python would spend most of a second on collecting torch's modules as it exits. The collection
    # runs first, and closes any file that a plug-in has left open.
    atexit.register(gc.freeze)
    atexit.register(gc.collect)
    main()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. An expected failure ends in one message and no traceback."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as on Ctrl-C
    try:
        command.main(arguments, prog_name="fedflower", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except FedflowerError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(WRONG_INPUT if isinstance(error, InputError) else FAILED)
    except OSError as error:
        if error.filename is None:
            raise
        click.echo(f"Error: {shortened(plain(error.filename))}: {error.strerror}.", err=True)
        sys.exit(WRONG_INPUT if error.errno in OF_A_WRONG_PATH else FAILED)
    except click.Abort:
        sys.exit(INTERRUPTED)
    finally:
        signal.signal(signal.SIGTERM, previous)
