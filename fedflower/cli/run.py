"""``fedflower run`` and ``fedflower resume``."""

import click

from fedflower import api
from fedflower.cli.options import (
    PASS_UNKNOWN,
    output_flags,
    setting_flags,
    source_flags,
    with_unknown,
)
from fedflower.config.settings import FIELDS, Tag, tagged
from fedflower.errors import InputError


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


@click.command(context_settings=PASS_UNKNOWN, options_metavar="[OPTIONS] RUN")
@output_flags
@setting_flags(tagged(Tag.RESUMABLE), defaults=False)
@click.pass_context
def resume(context: click.Context, /, **flags: object) -> None:
    """Continue the run in the folder RUN from its latest checkpoint."""
    # Not a click argument, which would take an unknown flag for the folder.
    folders: list[str] = []
    changes = with_unknown(flags, context.args, folders)
    if len(folders) != 1:
        raise InputError("name one run folder: fedflower resume RUN")
    api.resume(folders[0], **changes)
