"""``fedflower certs``."""

from collections.abc import Sequence

import click

from fedflower.core import files
from fedflower.engines.grpc.identity import NUMBERS, Identity
from fedflower.errors import InputError, plain, setting_error

COUNT = click.IntRange(0, NUMBERS)
MOST_DAYS, MOST_NAMED = 3650, 6


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--edges", type=COUNT, default=0, metavar="N", help="Number of edges to certify.")
@click.option("--clients", type=COUNT, default=0, metavar="N", help="Number of clients to certify.")
@click.option(
    "--host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="A host name or IP address at which the cloud and the edges may be dialled, besides "
    "loopback; repeatable. Unset: any host.",
)
@click.option(
    "--days",
    type=click.IntRange(1, MOST_DAYS),
    default=365,
    show_default=True,
    metavar="N",
    help="Days for which new and renewed certificates are valid.",
)
@click.option(
    "--renew",
    multiple=True,
    metavar="NODE",
    help="Renew the certificate of a node, such as client-3, or of 'all'. Keys are kept.",
)
def certs(
    folder: str, edges: int, clients: int, hosts: Sequence[str], days: int, renew: Sequence[str]
) -> None:
    """Make certificates for a cloud, its edges and its clients.

    DIR gets a CA, and a folder for each node to take to its machine. Ids count from 0. Repeat
    the command to add nodes under the same CA.
    """
    from fedflower.engines.grpc.authority import CA_KEY, Authority, checked_hosts

    path, hosts = files.absolute(folder), checked_hosts(hosts)
    wanted = [Identity("cloud")]
    wanted += [Identity("edge", number) for number in range(edges)]
    wanted += [Identity("client", number) for number in range(clients)]
    try:
        if renew and not (path / CA_KEY).exists():
            raise InputError(f"{path} has no {CA_KEY}. Renew where the certificates were made.")
        authority = Authority(path)
        present = authority.nodes()
        renewed = _chosen(renew, present)
        added = sorted(set(wanted) - set(present), key=lambda node: node.node_id)
        for node in renewed:
            authority.renew(node, hosts, days)
        for node in added:
            authority.add(node, hosts, days)
    except OSError as error:
        raise InputError(f"Cannot write certificates to {path}: {error.strerror}.") from None
    if authority.is_new:
        click.echo(f"Made a CA. Keep {plain(path / CA_KEY)} to yourself: it can sign for any node.")
    if added:
        click.echo(f"Added {_listed(added)} to {plain(path)}. Give each node only its own folder.")
    if renewed:
        click.echo(f"Renewed {_listed(renewed)}. Give each its new node.crt, and restart it.")
    if kept := sorted(set(present) - set(renewed), key=lambda node: node.node_id):
        unchanged = " --host applies to them only with --renew." if hosts else ""
        click.echo(f"Kept {_listed(kept)}.{unchanged}")


def _chosen(names: Sequence[str], present: list[Identity]) -> list[Identity]:
    if unknown := set(names) - {"all", *map(str, present)}:
        raise setting_error("renew", min(unknown), f"give 'all' or one of {_listed(present)}.")
    return [node for node in present if "all" in names or str(node) in names]


def _listed(nodes: Sequence[Identity]) -> str:
    if len(nodes) <= MOST_NAMED:
        return ", ".join(map(str, nodes))
    return f"{len(nodes):,} nodes ({nodes[0]}, {nodes[1]}, ..., {nodes[-1]})"
