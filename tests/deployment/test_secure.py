"""Secure aggregation in deployments, and a site's own --min-group."""

import json
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedflower.cli.main import main
from fedflower.client.run_spec import AppSpec, NodeSpec
from fedflower.deployment import discovery
from fedflower.deployment.client_host import ClientHost
from fedflower.deployment.flower_app import FlowerApp
from fedflower.deployment.secure_site import CertifiedSigner, FileLedger, SecureSite
from fedflower.engines.grpc import certificates
from fedflower.engines.grpc.authority import Authority
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import Refusal
from fedflower.errors import InputError
from strategies.secure import RECORD, ProtocolError, messages
from tests.deployment import threads
from tests.deployment.fleet import Fleet
from tests.deployment.test_image_privacy import REPEATABLE
from tests.helpers import flags, model_bytes, tiny_run
from tests.strategies.secure.cheat import Parent
from tests.strategies.secure.parties import STEPS


@pytest.mark.parametrize(
    ("behind", "settings"),
    [
        ([0, 0, 1, 1], {"secure_aggregation": "yes", "method": "label-shift"}),
        ([None] * 4, {"secure_aggregation": "yes,group=2", "edges": 1, "fraction_train": 1}),
    ],
    ids=["real edges", "clients dial the cloud"],
)
def test_a_deployment_with_masks_gives_the_simulations_model(behind, settings):
    real = threads.deployed(behind, min_group=2, **settings)
    simulated = tiny_run(**threads.LIGHT | settings)
    assert model_bytes(real.path) == model_bytes(simulated.path)
    clients = [each for each in real.metrics[-1]["participants"] if each["edge_round"]]
    assert len(clients) == 8
    assert not any(each["metrics"] for each in clients)
    members = json.loads((real.path / "deployment.json").read_text())["members"]
    assert "null" in json.dumps(members)  # no size


def test_noised_sums_go_through_masks_unchanged():
    settings = REPEATABLE | {"secure_aggregation": "yes,group=2", "rounds": 2}
    real = threads.deployed([0, 0, 1, 1], min_group=2, **settings)
    simulated = tiny_run(**settings, clients=4, edge_assignment="blocks")
    assert model_bytes(real.path) == model_bytes(simulated.path)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"privacy": "gaussian,clip=1,noise=1,delta=1e-5"}, "cannot clip one"),
        ({"strategy": "grouped"}, "only its edges run the protocol"),
        ({"client_compression": "sparsify"}, "cannot be compressed"),
        ({"fraction_evaluate": 1}, "accuracy would reach the cloud"),
        ({"diagnostics": "diversity"}, "single clients' updates"),
        ({"edge_rule": "median"}, "secure-aggregation = 'yes'.*Add group=2"),
        ({"secure_aggregation": "yes,group=4"}, "a sum needs 4 clients, and edge-0 has 3"),
        ({"secure_aggregation": "yes,group=1"}, "from 2 to 50"),
    ],
)
def test_settings_that_need_single_updates_are_refused_with_the_reason(settings, words):
    with pytest.raises(InputError, match=words):
        tiny_run(**{"secure_aggregation": "yes"} | settings)


class Site:
    """A client with --min-group 3, whose app tells all that it knows."""

    def __init__(self):
        if not Path("certs").exists():
            main(["certs", "certs", "--edges=0", "--clients=1"])
        Path("talker.py").write_text("from flwr.clientapp import ClientApp\napp = ClientApp()")
        self.log, self.fault, self.parent, app = [], None, Parent(1), ClientApp()
        for register in (app.train(), app.train("more"), app.evaluate(), app.query("model")):
            register(self._tell)
        who, credentials = Identity("client", 0), load_credentials("certs", "client", 0)
        secure = SecureSite(who, credentials, 3, self.log.append)
        self.host = ClientHost(who, app, {}, FlowerApp.find("talker:app"), secure=secure)

    def _tell(self, message, context):
        self.log.append("the app was called")
        if isinstance(self.fault, Exception):
            raise self.fault
        content = {"metrics": MetricRecord({"num-examples": 77}), "note": ConfigRecord({"a": "b"})}
        content |= message.content.array_records
        return Message(self.fault or RecordDict(content), reply_to=message)

    def ask(self, kind, content=None):
        app = AppSpec(name=None, run_config={})
        spec = NodeSpec(run_id=1, max_clients=None, deadline=1, app=app)
        return self.host.answer(Message(RecordDict({**(content or {}), **spec.records()}), 2, kind))


def test_a_site_with_a_minimum_lets_nothing_out_but_in_a_sum():
    site = Site()
    for kind in ("train", "train.more"):
        with pytest.raises(Refusal, match="--min-group 3, and the run has no secure aggregation"):
            site.ask(kind)
    request = site.parent.request(0)
    in_pairs = messages.read(messages.Begin, request).model_copy(update={"group": 2})
    with pytest.raises(Refusal, match="the run has groups of 2"):
        site.ask("train", {**request, **in_pairs.content()})
    assert not site.log
    for kind in ("evaluate", "query.model"):
        assert not site.ask(kind).content
        assert site.log.pop() == "the app was called"
    for kind in ("train", "evaluate"):
        reply = site.ask(kind, request).content
        assert list(reply) == [RECORD]
        assert messages.read(messages.Advertised, reply).signed.keys.min_group == 3
    listed = discovery.ClientList.of(site.ask("query", discovery.query(2).content))
    assert listed.ready == [discovery.ListedClient(id=0)]


@pytest.mark.parametrize("fault", [ValueError("x.png"), Error(2, "x.png"), InputError("x.png")])
@pytest.mark.parametrize("kind", ["train", "evaluate"])
def test_its_errors_stay_in_its_own_log(kind, fault):
    site = Site()
    site.fault = fault
    try:
        told = site.ask(kind, site.parent.request(0) if kind == "train" else None).error.reason
    except Refusal as refusal:
        told = str(refusal)
    assert told == "it has --min-group, so only its own log says what went wrong"
    assert "x.png" in site.log[-1]


def test_a_site_with_an_rsa_key_takes_part_in_all_but_secure_sums():
    authority, who = Authority(Path("certs")), Identity("client", 0)
    authority.add(who, [], 1)
    key = rsa.generate_private_key(65537, 2048)
    certificates.write_key(Path("certs/client-0/node.key"), key)
    Path("certs/client-0/node.crt").write_bytes(authority._sign(who, key.public_key(), [], 1))
    signer = CertifiedSigner(load_credentials("certs", "client", 0), print)
    with pytest.raises(ProtocolError, match="needs an elliptic-curve key"):
        signer.sign(b"keys")
    with pytest.raises(ProtocolError, match="client-0 has no elliptic-curve key"):
        signer.verify("client-0", signer.certificate, b"keys", b"")


def test_a_minimum_needs_certificates(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["client", "--parent=1", "--client-id=0", "--insecure", "--min-group=2"])
    assert "it needs --certs" in capsys.readouterr().err


def test_the_ledger_outlasts_its_process_and_a_torn_line():
    path = Path("folder/ledger.txt")
    FileLedger(path)["a"] = "client-0,client-1"
    path.write_text(path.read_text() + "\nb client-0")
    FileLedger(path)["c"] = "client-2,client-3"
    assert list(map(FileLedger(path).get, "abc")) == [
        "client-0,client-1",
        None,
        "client-2,client-3",
    ]


PYPROJECT = """
[project]
name = "sums"
[tool.flwr.app.components]
serverapp = "sums:server"
clientapp = "sums:client"
"""
# Client k adds 2^k times the round's number. In round r, client 4 is killed at step r; in round 6
# it waits at step 4, for the test to kill the edge.
APP = f"""
import json, os, pathlib, signal, time
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from fedflower.strategies import HierarchicalStrategy, secure_aggregation_mod
from strategies.secure.member import Member

client, server, now = ClientApp(mods=[secure_aggregation_mod]), ServerApp(), {{}}

def reach(step):
    if now["k"] == 4 and now["round"] == {STEPS}.index(step) + 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if now["k"] == 4 and now["round"] == 6 and step == "consistency":
        pathlib.Path("waiting").touch()
        while pathlib.Path("waiting").exists():
            time.sleep(0.01)

answer = Member.answer
Member.answer = lambda self, request: reach(request.step) or answer(self, request)

@client.train()
def train(message, context):
    now.update(k=context.node_config["partition-id"], round=message.content["config"]["round"])
    reach("advertise keys")
    w = message.content["arrays"]["w"].numpy() + 2 ** now["k"] * now["round"]
    content = {{"arrays": ArrayRecord({{"w": Array(w)}}), "metrics": MetricRecord({{"num-examples": 1}})}}
    return Message(RecordDict(content), reply_to=message)

@server.main()
def main(grid, context):
    means, start = [], ArrayRecord({{"w": Array(np.zeros(500_000, np.float32))}})
    for number in range(1, 8):
        while len(grid.get_node_ids()) < 5:
            time.sleep(0.2)
        strategy = HierarchicalStrategy(1, secure_aggregation=True)
        arrays = strategy.start(grid, start, 1, 60, ConfigRecord({{"round": number}})).arrays or start
        means.append(np.unique(arrays["w"].numpy()).tolist())
    pathlib.Path("means.json").write_text(json.dumps(means))
"""


@pytest.mark.slow
def test_real_processes_that_are_killed_at_each_step_leave_an_exact_sum_or_a_named_skip():
    Path("app").mkdir()
    Path("app/pyproject.toml").write_text(PYPROJECT)
    Path("app/sums.py").write_text(APP)
    with Fleet(1, 5) as fleet:
        fleet.cloud("--app app --clients 5")
        fleet.edge(0, "")
        for k in range(5):
            fleet.client(k, [0], "--app app --min-group 4")
        for _ in STEPS:
            assert fleet.exit_code("client-4") == -9
            fleet.start("client-4")
        fleet.until(Path("waiting").exists)
        fleet.kill("edge-0")
        Path("waiting").unlink()
        fleet.start("edge-0")
        fleet.require_a_good_end()
        log = fleet.log()
    four, five = 15 / 4, 31 / 5
    expected = [four, 2 * four, 3 * four, 4 * five, 5 * five, 0, 7 * five]
    assert json.loads(Path("means.json").read_text()) == [[np.float32(x)] for x in expected]
    assert log.count("dropped client-4") == 3
    assert log.count("client-4 is in the sum, but left") == 2
    assert "dropped edge-0" in log


@pytest.mark.slow
def test_with_tls_the_model_is_the_simulations_and_a_site_that_needs_more_exits_with_2():
    settings = threads.LIGHT | {"secure_aggregation": "yes,group=2", "clients": 2, "edges": 1}
    with Fleet(1, 2) as fleet:
        fleet.cloud(" ".join(flags(**settings)))
        fleet.edge(0, "")
        fleet.client(0, [0], "--min-group 2")
        fleet.client(1, [0], "--min-group 3")
        assert fleet.exit_code("client-1") == 2
        assert "--min-group 3, and the run has groups of 2" in fleet.log("client-1")
        fleet.client(1, [0])
        fleet.require_a_good_end()
        assert "who sign with their certificates" in fleet.log()
        assert "in a secure sum of client-0, client-1" in fleet.log("client-0")
    assert model_bytes("a") == model_bytes(tiny_run(**settings).path)
