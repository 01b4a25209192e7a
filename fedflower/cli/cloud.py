"""``fedflower cloud``."""

from typing import Any

import click

from fedflower import api
from fedflower.cli import nodes
from fedflower.cli.options import PASS_UNKNOWN, setting_flags, source_flags, with_unknown
from fedflower.config.settings import FIELDS, tagged
from fedflower.config.tags import Tag


@click.command(context_settings=PASS_UNKNOWN)
@click.option("--listen", required=True, metavar="HOST:PORT", help="A port alone is on loopback.")
@nodes.security_flags
@source_flags
@click.option("--quiet", is_flag=True, help="Print warnings only.")
@setting_flags([key for key in FIELDS if key not in tagged(Tag.SIMULATION)])
@click.pass_context
def cloud(
    context: click.Context,
    /,
    listen: str,
    certs: str | None,
    insecure: bool,
    config: str | None,
    quiet: bool,
    **flags: Any,
) -> None:
    """Be the cloud of a deployment, for edges or clients that dial it.

    It begins when all --clients have joined. If --out holds a deployed run, it resumes that.
    """
    folder = nodes.certs_folder(certs, insecure)
    api.deploy(with_unknown(flags, context.args), config, listen, folder, quiet=quiet)
