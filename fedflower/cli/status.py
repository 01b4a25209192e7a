"""``fedflower status``."""

import time
from datetime import timedelta

import click

from fedflower.core.class_metrics import shown_accuracy
from fedflower.core.files import Record, absolute, to_json
from fedflower.core.tables import print_table
from fedflower.errors import plain
from fedflower.runs.figures import shown_suspects

MOST_ROWS = 200


@click.command()
@click.argument("folder", metavar="RUN")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every node.")
def status(folder: str, as_json: bool) -> None:
    """Show a run's round, each node's state and last error, sites' figures and suspects.

    It reads the run folder, and opens no port.
    """
    from fedflower.runs.overview import overview

    found = overview(absolute(folder))
    sites = found.pop("sites")
    if as_json:
        found |= sites.as_json() if sites else {}
        click.echo(to_json(found, indent=2).decode(), nl=False)
        return
    click.echo(plain(_headline(found)))
    nodes = list(found["nodes"].items())
    if len(nodes) > MOST_ROWS:  # those in trouble first
        nodes.sort(key=lambda pair: (pair[1]["state"] == "idle", not pair[1]["last_error"]))
    rows = [
        [name, node["edge"] or "-", node["state"], *_last(node)] for name, node in nodes[:MOST_ROWS]
    ]
    if rows:
        print_table(["node", "edge", "state", "last reply", "last error"], rows, to_the_left=True)
    if len(nodes) > MOST_ROWS:
        click.echo(f"And {len(nodes) - MOST_ROWS:,} more; --json lists them all.")
    if sites:
        sites.show(MOST_ROWS)
    for line in shown_suspects(found["suspects"], MOST_ROWS):
        click.echo(line)


def _headline(found: Record) -> str:
    parts = [found["state"].capitalize()]
    if found["round"]:
        planned = f" of {found['rounds']}" if found["rounds"] else ""
        parts.append(f"round {found['round']}{planned}")
    if found["state"] == "running" and found["round_began"]:
        so_far = (
            f"{found['answered']:,} of the {found['asked']:,} messages sent so far are answered"
        )
        parts.append(f"which began {_since(found['round_began'])} ago; {so_far}")
    if found["accuracy"] is not None:
        parts.append(f"accuracy {shown_accuracy(found['accuracy'], found['examples'])}")
    return ", ".join(parts) + (f": {found['detail']}" if found["detail"] else "")


def _last(node: Record) -> tuple[str, str]:
    parts = [f"round {node['last_reply_round']}"] if node["last_reply_round"] else []
    parts += [f"{_since(node['last_reply'])} ago"] if node["last_reply"] else []
    error = f"round {node['last_error_round']}: " if node["last_error_round"] else ""
    return ", ".join(parts) or "-", error + node["last_error"] if node["last_error"] else "-"


def _since(moment: float) -> timedelta:
    return timedelta(seconds=max(0, round(time.time() - moment)))
