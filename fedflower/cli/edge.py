"""``fedflower edge``."""

import functools

import click

from fedflower.cli import nodes
from fedflower.engines.grpc.identity import NUMBERS


@click.command()
@nodes.parent_flags
@nodes.listen_flag
@click.option("--edge-id", type=int, metavar="N", help="This edge's id, from 0.")
@nodes.security_flags
@click.option("--edge-rule", metavar="TEXT", help="The edge-rule plug-in, if the cloud uses one.")
@click.option(
    "--min-group",
    type=click.IntRange(1, NUMBERS),
    default=2,
    show_default=True,
    metavar="N",
    help="Send the cloud no update that rests on fewer clients, and sample no fewer. Give 1 "
    "for an edge with one client, or for an --app whose strategy must see each update.",
)
def edge(
    parents: tuple[str, ...],
    stay: bool,
    patience: float | None,
    listen: str,
    edge_id: int | None,
    certs: str | None,
    insecure: bool,
    edge_rule: str | None,
    min_group: int,
) -> None:
    """Run an edge server: aggregate its clients' updates, and send the cloud one a round."""
    identity, credentials = nodes.identify("edge", edge_id, certs, insecure)
    from fedflower.deployment.edge import serve_edge  # late, since Flower takes a second

    take_part = functools.partial(
        serve_edge,
        parents,
        listen,
        identity,
        rule=edge_rule,
        min_group=min_group,
        say=nodes.say,
        patience=nodes.patience_of(patience, stay),
    )
    nodes.run_node(take_part, credentials, stay)
