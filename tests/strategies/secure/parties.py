"""Clients with certificates and the mod, on a Grid that records all and can lose a client."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
from flwr.app import Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedflower.deployment.secure_site import CertifiedSigner
from fedflower.engines.grpc.authority import Authority
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.in_process import InProcessGrid
from strategies import HierarchicalStrategy, SecureAggregation
from strategies.secure import RECORD
from strategies.tier import STATISTICS, MethodRequest, RoundState, SecureMod
from tests.strategies.nodes import record

STEPS = ("advertise keys", "share keys", "masked input", "consistency", "unmasking")


@functools.cache
def authority(name="ours"):
    folder = tempfile.TemporaryDirectory()
    return Authority(Path(folder.name) / "certs"), folder


@functools.cache
def signer(number, role="client", ca="ours"):
    issuer, _ = authority(ca)
    issuer.add(Identity(role, number), [], 30)
    return CertifiedSigner(load_credentials(issuer.folder, role, number), print)


def step_of(message):
    return (
        json.loads(message.content[RECORD]["json"])["step"] if RECORD in message.content else None
    )


class Clients(InProcessGrid):
    """Client k adds ``changes[k]`` to ``w``. One in ``dies_at`` answers nothing from that step."""

    def __init__(self, changes, weights=None, statistics=None, dies_at=None, min_groups=None):
        self.changes, self.dies_at, self.seen, self.dead = changes, dies_at or {}, [], set()
        self.weights, self.statistics = weights or [1] * len(changes), statistics or {}

        def mod(message, context, call_next):
            k = context.node_config["partition-id"]
            least = (min_groups or {}).get(k, 2)
            secure = SecureMod(signer=signer(k), min_group=least, warn=lambda _: None)
            return secure(message, context, call_next)

        app = ClientApp(mods=[mod])
        app.train()(self._train)
        super().__init__(app, len(changes))

    def _train(self, message, context):
        k, start = context.node_config["partition-id"], message.content["arrays"]["w"].numpy()
        metrics = MetricRecord({"num-examples": self.weights[k], "loss": 0.25})
        content = {"arrays": record(w=start + self.changes[k]), "metrics": metrics}
        if k in self.statistics:
            content[STATISTICS] = record(**self.statistics[k])
        return Message(RecordDict(content), reply_to=message)

    def _answer(self, message):
        k, step = message.metadata.dst_node_id - 2, step_of(message)
        if k in self.dead or (step and self.dies_at.get(k) == step):
            self.dead.add(k)
            return Message(Error(0, "the node is not connected"), reply_to=message)
        reply = super()._answer(message)
        self.seen.append((step, k, message, reply))
        return reply

    def replies(self, step):
        return {k: r.content for at, k, _, r in self.seen if at == step and r.has_content()}


def one_round(grid, secure=None, statistics=None, start=None, number=1, **options):
    """Return the change of ``w`` and the report, with all clients behind one edge."""
    start = np.zeros_like(grid.changes[0]) if start is None else start
    secure = SecureAggregation() if secure is None else secure
    strategy = HierarchicalStrategy(
        {"edge-0": grid.get_node_ids()}, secure_aggregation=secure, **options
    )
    state, request = RoundState(number - 1, {"w": start}), MethodRequest(statistics=statistics)
    state, report = strategy.train_round(grid, state, None, 60, request=request)
    return state.arrays["w"] - start, report


def failures(report):
    """Return the reasons by the clients' numbers."""
    clients = (each for each in report.failures if each.party.startswith("node"))
    return {int(each.party.split()[1]) - 2: each.reason for each in clients}


def whole_numbers(clients, size=8):
    """Return changes whose sums are exact in any arithmetic, and tell who was in them."""
    return [np.arange(1, size + 1, dtype=np.float32) * 2**k for k in range(clients)]
