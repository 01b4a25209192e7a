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
    help="Renew the certificate of a node, such as client-3, or of 'all'. Only a revoked node "
    "that is named gets a new key.",
)
@click.option(
    "--revoke", multiple=True, metavar="NODE", help="Shut out a node, such as client-3; repeatable."
)
def certs(
    folder: str,
    edges: int,
    clients: int,
    hosts: Sequence[str],
    days: int,
    renew: Sequence[str],
    revoke: Sequence[str],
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
        if (renew or revoke) and not (path / CA_KEY).exists():
            raise InputError(f"{path} has no {CA_KEY}. Do this where the certificates were made.")
        files.make_folder(path)
        with files.locked(path):
            files.remove_partials(path)
            authority = Authority(path)
            present = authority.nodes()
            revoked, renewed = _to_revoke(revoke, present), _chosen(renew, present)
            lists = authority.revoke(revoked) if revoked else []
            out = {node for node in present if authority.is_revoked(node)}
            renewed = [node for node in renewed if node not in out or str(node) in renew]
            added = sorted(set(wanted) - set(present), key=lambda node: node.node_id)
            for node in renewed:
                authority.renew(node, hosts, days)
            for node in added:
                authority.add(node, hosts, days)
            expiring = [node for node in authority.expiring() if node not in out]
    except OSError as error:
        raise InputError(f"Cannot write certificates to {path}: {error.strerror}.") from None
    if authority.is_new:
        click.echo(f"Made a CA. Keep {plain(path / CA_KEY)} to yourself: it can sign for any node.")
    if added:
        click.echo(f"Added {_listed(added)} to {plain(path)}. Give each node only its own folder.")
    if revoked:
        click.echo(
            f"Revoked {_listed(revoked)} in {plain(lists[0])}. Copy that file into the cloud's "
            f"folder, if that is not {plain(path / 'cloud')}: the running cloud takes it up."
        )
    if same_key := [node for node in renewed if node not in out]:
        click.echo(f"Renewed {_listed(same_key)}. Give each its new node.crt, and restart it.")
    if new_key := [node for node in renewed if node in out]:
        click.echo(f"Gave {_listed(new_key)} a new key. Give each its whole folder again.")
    if still_out := [node for node in present if node in out and node not in renewed]:
        click.echo(f"Shut out: {_listed(still_out)}. --renew {still_out[0]} gives it a new key.")
    if kept := sorted(set(present) - set(renewed) - out, key=lambda node: node.node_id):
        unchanged = " --host applies to them only with --renew." if hosts else ""
        click.echo(f"Kept {_listed(kept)}.{unchanged}")
    if expiring:
        click.echo(f"Warning: expired or expiring soon: {_listed(expiring)}. Use --renew.")


def _to_revoke(names: Sequence[str], present: list[Identity]) -> list[Identity]:
    others = [node for node in present if node.role != "cloud"]
    if "cloud" in names:
        raise setting_error("revoke", "cloud", "nodes cannot check that; make a new CA instead.")
    if unknown := set(names) - set(map(str, others)):
        raise setting_error("revoke", min(unknown), f"give one of {_listed(others)}.")
    return [node for node in others if str(node) in names]


def _chosen(names: Sequence[str], present: list[Identity]) -> list[Identity]:
    if unknown := set(names) - {"all", *map(str, present)}:
        raise setting_error("renew", min(unknown), f"give 'all' or one of {_listed(present)}.")
    return [node for node in present if "all" in names or str(node) in names]


def _listed(nodes: Sequence[Identity]) -> str:
    if len(nodes) <= MOST_NAMED:
        return ", ".join(map(str, nodes))
    return f"{len(nodes):,} nodes ({nodes[0]}, {nodes[1]}, ..., {nodes[-1]})"
