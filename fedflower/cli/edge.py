"""``fedflower edge``."""

import click

from fedflower.cli import nodes


@click.command()
@nodes.parent_flags
@nodes.listen_flag
@click.option("--edge-id", type=int, metavar="N", help="This edge's id, from 0.")
@nodes.security_flags
@click.option("--edge-rule", metavar="TEXT", help="The edge-rule plug-in, if the cloud uses one.")
def edge(
    parents: tuple[str, ...],
    patience: float,
    listen: str,
    edge_id: int | None,
    certs: str | None,
    insecure: bool,
    edge_rule: str | None,
) -> None:
    """Run an edge server: aggregate its clients' updates, and send the cloud one a round."""
    identity, credentials = nodes.identify("edge", edge_id, certs, insecure)
    from fedflower.deployment.edge import (
        serve_edge,
    )  # Flower takes a second, which --help should not

    serve_edge(parents, listen, identity, credentials, edge_rule, nodes.say, patience)
