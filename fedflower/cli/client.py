"""``fedflower client``."""

from typing import TYPE_CHECKING

import click

from fedflower.cli import nodes
from fedflower.cli.options import setting_flags
from fedflower.config.resolution import resolve
from fedflower.config.secure import MAX_GROUP
from fedflower.core.files import absolute
from fedflower.errors import setting_error

if TYPE_CHECKING:
    from fedflower.engines.grpc.certificates import Credentials


@click.command()
@nodes.parent_flags
@click.option("--client-id", type=int, metavar="N", help="This client's id, from 0.")
@nodes.security_flags
@click.option("--data", metavar="PATH", help="Local folder or .npz; unset: a named data set.")
@click.option("--out", metavar="DIR", help="Keep each run's model and predictions here.")
@setting_flags(["labels", "damaged", "data-dir", "device", "threads"], defaults=False)
@click.option("--model", metavar="TEXT", help="The cloud's plug-in, or timm model with a file.")
@click.option("--method", metavar="TEXT", help="The method plug-in, if the cloud uses one.")
@click.option("--optimizer", metavar="TEXT", help="The optimizer plug-in, if the cloud uses one.")
@click.option("--augment", metavar="TEXT", help="The augment plug-in, if the cloud uses one.")
@click.option("--lr-schedule", metavar="TEXT", help="The schedule plug-in, if the cloud uses one.")
@click.option(
    "--min-group",
    type=click.IntRange(2, MAX_GROUP),
    metavar="N",
    help="Send nothing but inside secure sums of N or more clients.",
)
@click.option(
    "--max-epsilon",
    type=click.FloatRange(1e-3, 1e3),
    metavar="E",
    help="Take part only under image privacy, up to E over all runs.",
)
@click.option("--app", metavar="APP", help="A Flower app's folder, or a ClientApp as MODULE:NAME.")
@click.option("--node-config", multiple=True, metavar="KEY=VALUE", help="As a SuperNode takes it.")
def client(
    parents: tuple[str, ...],
    stay: bool,
    patience: float | None,
    client_id: int | None,
    certs: str | None,
    insecure: bool,
    data: str | None,
    out: str | None,
    min_group: int | None,
    max_epsilon: float | None,
    app: str | None,
    node_config: tuple[str, ...],
    **flags: str | None,
) -> None:
    """Run a client: train on local data, with the settings that its parent sends."""
    identity, credentials = nodes.identify("client", client_id, certs, insecure)
    patience = nodes.patience_of(patience, stay)
    if min_group and insecure:
        advice = "it needs --certs, or a parent could pose as all the other members of a group."
        raise setting_error("min-group", min_group, advice)
    config = resolve(flags).as_config()
    config = {key: config[key] for key in config if flags.get(key.replace("-", "_"))}
    if flags["labels"] and not data:
        raise setting_error("labels", flags["labels"], "name the images' folder with --data.")
    if data:
        if not absolute(data).exists():
            raise setting_error("data", data, "there is no such folder or file.")
        config["data"] = str(absolute(data))
    if max_epsilon:
        if app:
            raise setting_error(
                "max-epsilon", max_epsilon, "an app adds no noise; leave out --app."
            )
        config["max-epsilon"] = max_epsilon
    if out:
        if app:
            raise setting_error("out", out, "an app keeps its own results; leave out one of them.")
        from fedflower.runs.site_folder import SiteFolder

        held = SiteFolder(absolute(out)).held()
        config["out"] = str(click.get_current_context().with_resource(held))
    from flwr.clientapp import ClientApp  # Flower takes a second

    from fedflower.deployment import discovery
    from fedflower.deployment.client_host import ClientHost
    from fedflower.deployment.flower_app import FlowerApp, node_config_of
    from fedflower.deployment.secure_site import SecureSite
    from fedflower.engines.grpc.node import serve

    found = FlowerApp.find(app or "fedflower.client_app:app")  # only ours needs torch
    config |= node_config_of(node_config)
    loaded = found.load(ClientApp)

    def forget_files() -> None:
        if not app:
            from fedflower.client.deployed import forget

            forget(identity.number)

    def take_part(credentials: "Credentials | None") -> None:
        secure = SecureSite(identity, credentials, min_group, nodes.say)
        host = ClientHost(
            identity, loaded, config, found if app else None, forget=forget_files, secure=secure
        )
        try:
            serve(
                parents,
                identity,
                credentials,
                host.answer,
                say=nodes.say,
                patience=patience,
                is_between_rounds=discovery.is_query,
            )
        finally:
            forget_files()  # a waiting client holds no images

    nodes.run_node(take_part, credentials, stay)
