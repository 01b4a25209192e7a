"""``fedflower cloud``."""

from typing import Any

import click

from fedflower import api
from fedflower.cli import nodes
from fedflower.cli.options import PASS_UNKNOWN, setting_flags, source_flags, with_unknown
from fedflower.config.resolution import resolve
from fedflower.config.settings import FIELDS, Settings, Tag, tagged
from fedflower.engines.internals import telemetry
from fedflower.errors import InputError, setting_error

FOR_AN_APP = ("clients", "min-clients", "max-clients", "edges", "deadline", "out")


@click.command(context_settings=PASS_UNKNOWN)
@nodes.listen_flag
@nodes.security_flags
@click.option("--app", metavar="APP", help="A Flower app's folder, or a ServerApp as MODULE:NAME.")
@click.option(
    "--run-config", multiple=True, metavar="KEY=VALUE", help="For --app, as flwr run takes it."
)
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
    app: str | None,
    run_config: tuple[str, ...],
    config: str | None,
    quiet: bool,
    **flags: Any,
) -> None:
    """Run the cloud server of a deployment, to which edges or clients connect.

    Training begins when --min-clients have joined. A deployed run in --out is resumed. With
    --app, it runs that app's ServerApp, and takes only the settings for who may join.
    """
    folder = nodes.certs_folder(certs, insecure)
    given = with_unknown(flags, context.args)
    if app:
        _serve_app(app, run_config, resolve(given, config), listen, folder, quiet)
    elif run_config:
        raise InputError("--run-config is for --app. Give fedflower's own settings as flags.")
    else:
        api.deploy(given, config, listen, folder, quiet=quiet)


def _serve_app(
    app: str,
    run_config: tuple[str, ...],
    settings: Settings,
    listen: str,
    certs: str | None,
    quiet: bool,
) -> None:
    stated = settings.given
    for key in sorted(stated.keys() - set(FOR_AN_APP)):
        advice = f"an app has its own --run-config; of ours it takes {', '.join(FOR_AN_APP)}."
        raise setting_error(key, stated[key], advice)
    telemetry.switch_off_reporting()
    from fedflower.deployment.app_cloud import serve_app  # Flower takes a second
    from fedflower.deployment.flower_app import FlowerApp

    def say(text: str) -> None:
        if not quiet or text.startswith("Warning"):
            nodes.say(text)

    serve_app(FlowerApp.find(app), run_config, settings, listen, certs, say)
