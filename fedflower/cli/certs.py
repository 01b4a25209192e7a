"""``fedflower certs``."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from fedflower.core import files
from fedflower.engines.grpc.identity import NUMBERS, Identity
from fedflower.errors import InputError, plain, setting_error

if TYPE_CHECKING:
    from fedflower.engines.grpc.signing_requests import SigningRequest

COUNT = click.IntRange(0, NUMBERS)
MOST_DAYS, MOST_NAMED = 3650, 6


@click.command()
@click.argument("folder", metavar="DIR")
@click.option(
    "--request",
    metavar="NODE",
    help="At a node, such as client-3: make its key and a signing request in DIR.",
)
@click.option(
    "--sign", multiple=True, metavar="FILE", help="At the CA: sign a node's request; repeatable."
)
@click.option("--edges", type=COUNT, default=0, metavar="N", help="Edges to make keys for here.")
@click.option(
    "--clients", type=COUNT, default=0, metavar="N", help="Clients to make keys for here."
)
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
    "that is named, and whose key was made here, gets a new key.",
)
@click.option(
    "--revoke", multiple=True, metavar="NODE", help="Shut out a node, such as client-3; repeatable."
)
def certs(
    folder: str,
    request: str | None,
    sign: Sequence[str],
    edges: int,
    clients: int,
    hosts: Sequence[str],
    days: int,
    renew: Sequence[str],
    revoke: Sequence[str],
) -> None:
    """Make certificates for a cloud, its edges and its clients.

    DIR gets a CA, and a folder for the cloud. Each other node makes its key with --request, and
    the CA certifies it with --sign. For a trial, --edges and --clients make all keys in DIR.
    Ids count from 0.
    """
    from fedflower.engines.grpc.authority import CA_KEY, Authority, checked_hosts
    from fedflower.engines.grpc.signing_requests import SigningRequest

    path, hosts = files.absolute(folder), checked_hosts(hosts)
    if request is not None:
        _request(path, request)
        return
    if sign and (edges or clients or renew or revoke):
        raise InputError("--sign goes with --host and --days alone. Use a second command.")
    requests = [SigningRequest.read(files.absolute(file)) for file in sign]
    wanted = [] if sign else [Identity("cloud")]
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
            for node in filter(authority.makes_own_key, renewed):
                if str(node) in renew and (node in revoked or authority.is_revoked(node)):
                    raise setting_error("renew", str(node), f"its key is revoked. {_anew(node)}")
            if requests:
                authority.require_signable(requests)
            for each in requests:
                authority.sign(each, hosts, days)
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
    for each in requests:
        click.echo(_signed(each, path, hosts))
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
        first = still_out[0]
        remedy = f"--renew {first} gives it a new key."
        remedy = _anew(first) if authority.makes_own_key(first) else remedy
        click.echo(f"Shut out: {_listed(still_out)}. {remedy}")
    kept = sorted(set(present) - set(renewed) - out, key=lambda node: node.node_id)
    if kept and not sign:
        unchanged = " --host applies to them only with --renew." if hosts else ""
        click.echo(f"Kept {_listed(kept)}.{unchanged}")
    if expiring:
        click.echo(f"Warning: expired or expiring soon: {_listed(expiring)}. Use --renew.")


def _request(folder: Path, name: str) -> None:
    from fedflower.engines.grpc.signing_requests import SigningRequest, make_request

    context = click.get_current_context()
    for key in context.params.keys() - {"folder", "request"}:
        if context.get_parameter_source(key) != ParameterSource.DEFAULT:
            raise InputError("--request goes with no other flag: the CA decides the rest.")
    if (node := Identity.named(name)) is None:
        raise setting_error("request", name, "name this node, as client-3, edge-0 or cloud.")
    try:
        path = make_request(folder, node)
    except OSError as error:
        raise InputError(f"Cannot write a key to {folder}: {error.strerror}.") from None
    click.echo(
        f"The key of {node} is in {plain(folder)}, and stays on this machine.\n"
        f"Its fingerprint: {SigningRequest.read(path).fingerprint}\n"
        f"Send only {plain(path)} to the CA, for: fedflower certs DIR --sign {path.name}"
    )


def _signed(request: "SigningRequest", folder: Path, hosts: Sequence[str]) -> str:
    node, at = request.node, f", at {', '.join(hosts)}" if hosts else ""
    rights = {
        "client": "a client, which can be nobody's parent",
        "edge": f"an edge, which clients will trust as their parent{at}",
        "cloud": f"the cloud, which all nodes will trust as their parent{at}",
    }
    return (
        f"Signed {node}: {rights[node.role]}.\nIts fingerprint: {request.fingerprint}\n"
        f"If its operator confirms that, send them node.crt and ca.crt from "
        f"{plain(folder / str(node))}, to put beside their key."
    )


def _anew(node: Identity) -> str:
    return f"To come back, {node} makes a new --request, in a new folder."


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
