"""What the status says of an edge that does not list its clients, whenever it fails."""

from unittest.mock import Mock

import pytest
from flwr.app import Error, Message, RecordDict

from fedflower.client.run_spec import NodeSpec
from fedflower.deployment import grpc_nodes, membership
from fedflower.deployment.discovery import ClientList
from fedflower.deployment.grpc_nodes import Admission, GrpcNodes
from fedflower.engines.base_grid import BaseGrid
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.listener import REVOKED
from fedflower.engines.internals import flower_messages as flower
from fedflower.runs.status import Status

EDGE = Identity("edge", 0)
LOST = Error(flower.NODE_UNAVAILABLE, "the connection was lost")
RAISED = Error(flower.CLIENT_APP_RAISED, "it has no such rule")


class OneEdge(BaseGrid):
    """The edge has one client. Once ``fails``, it does ``then`` as it is asked."""

    def __init__(self, answer, then):
        self.ids, self.refusals, self.fails = [EDGE.node_id], {}, False
        self._answer, self._then, self._replies = answer, then, []
        self.at_work, self.dismiss_revoked = set, lambda: None

    def get_node_ids(self):
        return self.ids

    def push_messages(self, messages):
        [message] = messages
        flower.set_message_id(message, "1")
        if not self.fails:
            self._replies = [ClientList(ready=[{"id": 0, "size": 5}]).reply_to(message)]
            return ["1"]
        if self._answer is not None:
            self._replies = [Message(self._answer, reply_to=message)]
        self.ids = self.ids if self._then == "stays" else []
        self.refusals = {EDGE: REVOKED} if self._then == "is revoked" else {}
        return ["1"]

    def pull_messages(self, _):
        replies, self._replies = self._replies, []
        return replies

    def take_refusals(self):
        refusals, self.refusals = self.refusals, {}
        return refusals


@pytest.mark.parametrize(
    ("answer", "then", "at_once", "once_gone"),
    [
        (LOST, "leaves", "away", "away"),
        (LOST, "stays", "busy", "away"),
        (None, "stays", "busy", "away"),
        (None, "leaves", "away", "away"),
        (LOST, "is revoked", "revoked", "revoked"),
        (RAISED, "leaves", "unfit", "unfit"),
        (RecordDict(), "stays", "unfit", "unfit"),
    ],
)
def test_only_its_own_answer_makes_an_edge_unfit(answer, then, at_once, once_gone, monkeypatch):
    monkeypatch.setattr(grpc_nodes, "EDGE_SECONDS", 0.01)
    monkeypatch.setattr(membership, "MOVE_SECONDS", 0)
    flower.assume_identity(1)
    links, status = OneEdge(answer, then), Status()
    spec = NodeSpec(run_id=1, max_clients=1, deadline=1, training=None)
    admission = Admission(1, 1, real_edges=True)
    nodes = GrpcNodes(links, spec, admission, Mock(pem=b""), print, status, lambda _: None)
    members = membership.Membership(nodes, (1, 1), 1, print, status)

    def state():
        members.refresh()
        return status.nodes["edge-0"].state

    assert state() == "idle"
    links.fails = True
    assert state() == at_once
    links.ids = []
    assert (state(), state()) == (once_gone, once_gone)
    assert (status.nodes["edge-0"].refused is None) == (once_gone == "away")
    links.ids, links.fails = [EDGE.node_id], False
    assert (state(), status.nodes["edge-0"].refused) == ("idle", None)
