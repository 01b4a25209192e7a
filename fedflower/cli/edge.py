"""``fedflower edge``."""

import functools

import click

from fedflower.cli import nodes


@click.command()
@nodes.parent_flags
@click.option("--listen", required=True, metavar="HOST:PORT", help="A port alone is on loopback.")
@click.option("--edge-id", type=int, metavar="N", help="From 0.")
@nodes.security_flags
@click.option("--edge-rule", metavar="TEXT", help="The cloud's edge-rule, if that is a plug-in.")
def edge(
    parent: str,
    patience: float,
    listen: str,
    edge_id: int | None,
    certs: str | None,
    insecure: bool,
    edge_rule: str | None,
) -> None:
    """Be an edge: aggregate the clients that dial it, and send the cloud one update a round."""
    identity, credentials = nodes.identify("edge", edge_id, certs, insecure)
    from fedflower.deployment.edge import Edge  # Flower takes a second, which --help should not
    from fedflower.engines.grpc import grid, node

    worker = Edge(identity, edge_rule, nodes.say)
    with grid.listen(listen, identity, credentials, say=nodes.say) as clients:
        nodes.say(f"{identity} is listening on port {clients.port}")
        answer = functools.partial(worker.answer, clients)
        node.serve(parent, identity, credentials, answer, say=nodes.say, patience=patience)
        worker.linger(clients)
