"""``fedflower run``."""

import click

from fedflower import api
from fedflower.cli.options import (
    PASS_UNKNOWN,
    output_flags,
    setting_flags,
    source_flags,
    with_unknown,
)
from fedflower.config.settings import FIELDS


@click.command(context_settings=PASS_UNKNOWN)
@source_flags
@output_flags
@setting_flags(FIELDS)
@click.pass_context
def run(context: click.Context, /, **flags: object) -> None:
    """Train a model. With no flags, run the digits demo.

    Later wins: defaults, --preset, --config, flags. A rule, model, method or partition is
    written NAME[,key=value...], as in trimmed-mean,count=2.
    """
    api.run(**with_unknown(flags, context.args))
