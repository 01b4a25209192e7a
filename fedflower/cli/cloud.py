"""``fedflower cloud``."""

from typing import Any

import click

from fedflower import api
from fedflower.cli import nodes
from fedflower.cli.options import PASS_UNKNOWN, setting_flags, source_flags, with_unknown
from fedflower.config.settings import FIELDS, tagged
from fedflower.config.tags import Tag


@click.command(context_settings=PASS_UNKNOWN)
@nodes.listen_flag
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
    """Run the cloud server of a deployment, to which edges or clients connect.

    Training begins when all --clients have joined. A deployed run in --out is resumed.
    """
    folder = nodes.certs_folder(certs, insecure)
    api.deploy(with_unknown(flags, context.args), config, listen, folder, quiet=quiet)
