"""What the commands of a deployment share: flags, authentication and logging."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import click

from fedflower.core.files import absolute
from fedflower.engines.grpc.identity import Identity, Role
from fedflower.engines.internals import telemetry
from fedflower.errors import InputError, timed

if TYPE_CHECKING:
    from fedflower.deployment.staying import TakePart
    from fedflower.engines.grpc.certificates import Credentials

F = TypeVar("F", bound=Callable[..., object])
PATIENCE = 3600.0

listen_flag = click.option(
    "--listen", required=True, metavar="HOST:PORT", help="Where to listen; PORT alone: loopback."
)


def security_flags(command: F) -> F:
    """Add ``--certs`` and ``--insecure``."""
    certs = click.option(
        "--certs", metavar="DIR", help="This node's folder from fedflower certs; sets its id."
    )
    insecure = click.option("--insecure", is_flag=True, help="Use no TLS and no authentication.")
    return certs(insecure(command))


def parent_flags(command: F) -> F:
    """Add ``--parent``, ``--stay`` and ``--patience``."""
    parent = click.option(
        "--parent",
        "parents",
        required=True,
        multiple=True,
        metavar="HOST:PORT",
        help="Cloud or edge to join; repeat it for fallbacks, in order.",
    )
    patience = click.option(
        "--patience",
        type=click.FloatRange(0, min_open=True),
        metavar="SECONDS",
        help=f"How long to keep retrying an unreachable cloud or edge; unset: {PATIENCE:g}.",
    )
    stay = click.option(
        "--stay", is_flag=True, help="When a run ends or fails, wait for the next, for ever."
    )
    return parent(stay(patience(command)))


def patience_of(given: float | None, stay: bool) -> float:
    """Return the seconds for which a node goes on without a parent."""
    if given and stay:
        raise InputError("--stay waits for ever; leave out --patience.")
    return math.inf if stay else given or PATIENCE


def run_node(take_part: "TakePart", credentials: "Credentials | None", stay: bool) -> None:
    """Take part in one run, or with ``stay`` in each."""
    from fedflower.deployment import staying

    if stay:
        staying.stay(take_part, credentials, say)
    take_part(credentials)


def certs_folder(certs: str | None, insecure: bool) -> str | None:
    """Return the folder of certificates, or ``None`` where plain text was asked for."""
    if bool(certs) == insecure:
        raise InputError(
            "give either --certs DIR, with a folder made by fedflower certs, or --insecure for "
            "plain text without authentication."
        )
    return str(absolute(certs)) if certs else None


def identify(
    role: Role, number: int | None, certs: str | None, insecure: bool
) -> tuple[Identity, "Credentials | None"]:
    """Return this node's identity and credentials."""
    telemetry.switch_off_reporting()
    if folder := certs_folder(certs, insecure):
        from fedflower.engines.grpc.certificates import load_credentials

        credentials = load_credentials(folder, role, number)
        return credentials.identity, credentials
    if number is None:
        raise InputError(f"without a certificate, say which {role} this is with --{role}-id.")
    return Identity(role, number), None


def say(text: str) -> None:
    """Print one line of a node's log."""
    click.echo(timed(text))
