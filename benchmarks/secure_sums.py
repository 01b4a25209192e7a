"""Measure what secure aggregation adds to one edge round, in processor time and in bytes.

    python benchmarks/secure_sums.py [--clients 10 --clients 50] [--parameters 1000000]

Clients are hosted as by fedflower client, with certificates and a ledger, and their training takes
no time. Every message is framed and read again as for gRPC; TLS is left out on both sides.
"""

import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedflower.client.run_spec import NodeSpec
from fedflower.deployment.secure_site import SecureSite
from fedflower.engines.grpc.authority import Authority
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.codec import Assembly, Packet
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.in_process import InProcessGrid
from strategies import HierarchicalStrategy
from strategies.messaging import from_record, to_record
from strategies.tier import RoundState

ARRAYS, FRAME_BYTES = 20, 2**20
SPEC = NodeSpec(run_id=1, max_clients=None, deadline=3600)


def carried(message: Message) -> int:
    """Frame a message and read it again, and return its bytes."""
    frames = list(Packet.of(message).frames(1, lambda: FRAME_BYTES))
    assembly = Assembly(frames[0])
    for frame in frames:
        assembly.add(frame)
    return sum(map(len, frames))


def measure(certs: Path, clients: int, parameters: int, rounds: int, secure: bool) -> Counter[str]:
    """Return the totals of some rounds: seconds of the clients and the edge, and bytes."""
    totals: Counter[str] = Counter()
    shape, rng = parameters // ARRAYS, np.random.default_rng(0)
    change = rng.normal(0, 0.01, shape).astype(np.float32)
    credentials = [load_credentials(certs, "client", k) for k in range(clients)]
    sites = [SecureSite(each.identity, each, say=lambda line: None) for each in credentials]

    def train(message: Message, context: Context) -> Message:
        arrays = from_record(message.content.array_records["arrays"])
        trained = to_record({name: array + change for name, array in arrays.items()})
        content = RecordDict({"arrays": trained, "metrics": MetricRecord({"num-examples": 100})})
        return Message(content, reply_to=message)

    app = ClientApp()

    @app.train()
    def answer(message: Message, context: Context) -> Message:
        began = time.process_time_ns()
        totals["down"] += carried(message)
        reply = sites[int(context.node_config["partition-id"])].answer(
            message, SPEC, context, train
        )
        totals["up"] += carried(reply)
        totals["clients"] += time.process_time_ns() - began
        return reply

    grid = InProcessGrid(app, clients)
    strategy = HierarchicalStrategy({"edge": grid.get_node_ids()}, secure_aggregation=secure)
    model = {str(k): rng.normal(0, 0.1, shape).astype(np.float32) for k in range(ARRAYS)}
    state, began = RoundState(0, model), time.process_time_ns()
    for _ in range(rounds):
        state, report = strategy.train_round(grid, state, None, 3600)
        assert not report.warnings(), report.warnings()
    totals["edge"] = time.process_time_ns() - began - totals["clients"]
    assert np.allclose(state.arrays["0"], model["0"] + rounds * change, atol=1e-6)
    return totals


@click.command()
@click.option("--clients", "sizes", type=int, multiple=True, default=(10, 50))
@click.option("--parameters", default=10**6)
@click.option("--rounds", default=2)
def main(sizes: tuple[int, ...], parameters: int, rounds: int) -> None:
    """Print a table of one round, without and with secure aggregation."""
    print("| Clients | Secure | A client's seconds | Bytes up | Bytes down | The edge's seconds |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        authority = Authority(Path(folder) / "certs")
        for k in range(max(sizes)):
            authority.add(Identity("client", k), [], 1)
        for clients in sizes:
            for secure in (False, True):
                totals = measure(authority.folder, clients, parameters, rounds, secure)
                each = {key: total / rounds / clients for key, total in totals.items()}
                print(
                    f"| {clients} | {'yes' if secure else 'no'} | {each['clients'] / 1e9:.3f} "
                    f"| {each['up']:,.0f} | {each['down']:,.0f} "
                    f"| {totals['edge'] / rounds / 1e9:.2f} |"
                )


if __name__ == "__main__":
    main()
