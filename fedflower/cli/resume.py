"""``fedflower resume``."""

import click

from fedflower import api
from fedflower.cli.options import PASS_UNKNOWN, output_flags, setting_flags, with_unknown


@click.command(context_settings=PASS_UNKNOWN)
@click.argument("folder", metavar="RUN")
@output_flags
@setting_flags(api.RESUMABLE, defaults=False)
@click.pass_context
def resume(context: click.Context, /, folder: str, **flags: object) -> None:
    """Continue a run from its latest checkpoint."""
    api.resume(folder, **with_unknown(flags, context.args))
