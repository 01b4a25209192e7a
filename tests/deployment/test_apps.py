"""Somebody's own Flower app, on real edges."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAdam

from fedflower import InputError
from fedflower.cli.main import main
from fedflower.config.resolution import resolve
from fedflower.deployment import edge_options
from fedflower.deployment.app_cloud import serve_app
from fedflower.deployment.app_grid import AppGrid
from fedflower.deployment.flower_app import FlowerApp, node_config_of
from fedflower.engines.in_process import InProcessGrid
from fedflower.runs.overview import overview
from fedflower.server.aggregation import FILTERS, RULES, build_rule
from fedflower.strategies import Clip, HierarchicalStrategy, Krum, Sparsify
from tests.deployment import threads
from tests.deployment.fleet import Fleet
from tests.engines.grpc.peers import in_thread
from tests.helpers import ROOT, commands_in, shell
from tests.ports import free_port

APP = """
import json, numpy as np
from flwr.app import *
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import *
from fedflower.strategies import *

def midrange(updates, counts):
    return (np.min(updates, axis=0) + np.max(updates, axis=0)) / 2

def worst(records, key):
    return MetricRecord({"worst": max(each["metrics"]["k"] for each in records)})

class Counting(HierarchicalStrategy):
    def aggregate_train(self, server_round, replies):
        assert len(replies) == 4
        return super().aggregate_train(server_round, replies)

client, server = ClientApp(), ServerApp()

@client.train()
def train(message, context):
    k, [w] = context.node_config["partition-id"], message.content["arrays"].to_numpy_ndarrays()
    w = w + message.content["config"]["lr"] * (k**2 / context.node_config["num-partitions"] - w)
    metrics = MetricRecord({"num-examples": k + 1, "rows": k + 1, "k": k})
    return Message(RecordDict({"arrays": ArrayRecord([w]), "metrics": metrics}), reply_to=message)

@client.evaluate()
def evaluate(message, context):
    k = context.node_config["partition-id"]
    return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1, "rows": 1, "k": k})}), reply_to=message)

@client.query("table")
def table(message, context):
    if context.node_config["partition-id"] == 1:
        raise KeyError("no table")
    return Message(RecordDict({"table": ArrayRecord([np.ones(10**6)])}), reply_to=message)

@server.main()
def main(grid, context):
    config = ConfigRecord({"lr": 0.5})
    result = eval(context.run_config["strategy"]).start(grid, ArrayRecord([np.zeros(3)]), 2, train_config=config)
    asked = [Message(RecordDict(), node, "query.table") for node in grid.get_node_ids()]
    tables = [x.error.reason if x.has_error() else x.content["table"]["0"].shape for x in grid.send_and_receive(asked)]
    found = [result.arrays.to_numpy_ndarrays()[0].round(9).tolist(), dict(result.evaluate_metrics_clientapp[2]), tables]
    json.dump(found, open(context.run_config["out"], "w"), sort_keys=True)
"""
PROJECT = """
project.name = "mine"
[tool.flwr.app]
components = {serverapp = "own_app:server", clientapp = "own_app:client"}
config = {strategy = "", out = "", nested = {size = 1}}
"""


@pytest.fixture
def app():
    Path("mine").mkdir()
    Path("mine/own_app.py").write_text(APP)
    Path("mine/pyproject.toml").write_text(PROJECT)
    yield FlowerApp.find("mine")
    sys.modules.pop("own_app", None)


def hosted(app, strategy, behind=(0, 0, 1, 1), rule=None, min_group=1):
    port, ports, said = free_port(), {edge: free_port() for edge in set(behind) - {None}}, []
    nodes = [threads.edge(edge, port, ports[edge], rule, min_group) for edge in ports]
    nodes += [threads.client(k, ports.get(e, port), "mine") for k, e in enumerate(behind)]
    config = [f'strategy="{strategy}"', "out='real.json'"]
    settings = resolve({"clients": len(behind), "deadline": 30})
    return in_thread(serve_app, app, config, settings, str(port), None, said.append), nodes, said


@pytest.mark.parametrize(
    ("strategy", "rule", "says"),
    [
        (
            "HierarchicalStrategy(2, 2, edge_rule=Clip(radius=1) + Median(), weighted_by_key='rows', "
            "edge_compression=Sparsify(keep=0.7), evaluate_metrics_aggr_fn=worst)",
            None,
            "at the real edges",
        ),
        ("HierarchicalStrategy(2, fraction_train=0.1, min_train_nodes=3)", None, "at the real"),
        ("HierarchicalStrategy(2, edge_rule=midrange)", "mine/own_app.py:midrange", "at the real"),
        ("Counting(2, 2)", None, "the cloud aggregates for them"),
        ("FedAvg()", None, "has finished"),
        ("GroupedStrategy(2)", None, "has finished"),
    ],
    ids=["options", "sampling", "own rule", "subclass", "flower's", "grouped"],
)
def test_an_app_gives_what_it_gives_in_a_simulation(app, strategy, rule, says):
    config = {"strategy": strategy, "out": "simulated.json"}
    grid = InProcessGrid(app.load(ClientApp), 4, config)
    app.load(ServerApp)(grid, Context(1, 1, {}, RecordDict(), config))
    cloud, nodes, said = hosted(app, strategy, rule=rule)
    cloud.result(60)
    assert [node.result(30) for node in nodes] == [None] * 6
    assert Path("real.json").read_text() == Path("simulated.json").read_text()
    assert any(says in line for line in said)


OLDER = """
import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

class Adder(NumPyClient):
    def __init__(self, k):
        self.k = k
    def get_parameters(self, config):
        return [np.zeros(2)]
    def fit(self, parameters, config):
        return [parameters[0] + self.k], 1, {}

def server_fn(context):
    strategy = FedAvg(min_fit_clients=4, min_available_clients=4, fraction_evaluate=0, evaluate_fn=lambda _, arrays, __: np.save("older.npy", arrays[0]))
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=2))

client = ClientApp(client_fn=lambda context: Adder(context.node_config["partition-id"]).to_client())
server = ServerApp(server_fn=server_fn)
"""
TROUBLE = """
import time
@client.train("mine")
def mine(message, context):
    return Message(RecordDict(), reply_to=message)

server = ServerApp()

@server.main()
def _(grid, context):
    nodes = grid.get_node_ids()
    strategy = HierarchicalStrategy(2, min_available_nodes=4, fraction_evaluate=0)
    result = strategy.start(grid, ArrayRecord([np.zeros(3)]), 3, 1, ConfigRecord({"lr": 0.5}))
    time.sleep(0.6)
    replies = grid.send_and_receive(Message(RecordDict(), node, "train.mine") for node in nodes)
    counts = [each["num-examples"] for each in result.train_metrics_clientapp.values()]
    json.dump([counts, [each.has_error() for each in replies]], open("real.json", "w"))
"""


def test_an_app_of_flowers_older_kind_runs_too(app):
    Path("mine/own_app.py").write_text(OLDER)
    cloud, nodes, _ = hosted(app, "")
    cloud.result(60)
    assert [node.result(30) for node in nodes] == [None] * 6
    assert np.load("older.npy").tolist() == [3, 3]


def test_a_client_that_hangs_costs_an_app_only_its_own_updates(app):
    Path("mine/own_app.py").write_text(APP + TROUBLE)
    port, ports = free_port(), [free_port(), free_port()]
    nodes = [threads.edge(k, port, ports[k]) for k in (0, 1)]
    nodes += [threads.client(k, ports[k // 2], "mine") for k in (0, 2, 3)]
    hanging, release = threads.hanging_client(1, ports[0])
    folder = in_thread(serve_app, app, [], resolve({"clients": 4}), str(port), None, print).result(
        60
    )
    release.set()
    assert [node.result(30) for node in (*nodes, hanging)] == [None] * 6
    assert json.loads(Path("real.json").read_text()) == [[8, 8, 8], [False, True, False, False]]
    seen = overview(folder)["nodes"]
    assert (seen["client-1"]["last_error"], seen["client-0"]["last_reply_round"]) == (
        "no reply within 1 s",
        3,
    )


@pytest.mark.parametrize("strategy", ["FedAvg()", "Counting(2, 2)", "GroupedStrategy(2)"])
def test_by_default_an_edge_relays_no_update_and_the_cloud_says_so_at_once(app, strategy):
    cloud, _, _ = hosted(app, strategy, min_group=2)
    with pytest.raises(InputError, match="Start each edge with --min-group 1"):
        cloud.result(60)


def test_an_app_stops_at_once_if_its_edges_have_one_client_each(app, monkeypatch):
    monkeypatch.setattr("fedflower.deployment.membership.STUCK_SECONDS", 0.5)
    cloud, _, _ = hosted(app, "HierarchicalStrategy(2)", (0, 1), min_group=2)
    with pytest.raises(InputError, match=r"cannot begin.* start it with --min-group 1"):
        cloud.result(25)


CONVENTIONS = """
import time
@client.query("about")
def about(message, context):
    time.sleep(message.content["config"]["nap"])
    m = message.metadata
    said = {"runs": [str(context.run_id), str(m.run_id)], "ttl": m.ttl, "group": m.group_id, "at": m.created_at}
    large = {"bytes": bytes(30 * 2**20), "text": "x" * 30 * 2**20}
    return Message(RecordDict({"said": ConfigRecord(said), "large": ConfigRecord(large)}), reply_to=message)

server = ServerApp()

@server.main()
def _(grid, context):
    [node] = grid.get_node_ids()
    def message(kind, ttl, nap=0):
        return Message(RecordDict({"config": ConfigRecord({"nap": nap})}), node, kind, ttl=ttl, group_id="g")
    [reply] = grid.send_and_receive([sent := message("query.about", 77)])
    assert dict(reply.content["said"]) == {"runs": [str(context.run_id)] * 2, "ttl": 77, "group": "g", "at": sent.metadata.created_at}
    assert [len(each) for each in reply.content["large"].values()] == [30 * 2**20] * 2
    assert grid.run.run_id == context.run_id
    [late] = grid.send_and_receive([message("query.about", 0.3, nap=1.5)])
    json.dump([context.run_id, late.error.code], open("real.json", "w"))
"""


def test_an_app_sees_flowers_run_id_ttl_and_large_records_with_and_without_an_edge(app):
    Path("mine/own_app.py").write_text(APP + CONVENTIONS)
    seen = []
    for behind in ([0], [None]):
        cloud, nodes, _ = hosted(app, "", behind, min_group=2)
        cloud.result(60)
        assert not any(node.result(30) for node in nodes)
        seen.append(json.loads(Path("real.json").read_text()))
    (first, code), (second, same_code) = seen
    assert first != second
    assert code == same_code == 3  # Flower's, for a message that has expired


def test_an_edge_refuses_to_relay_training_whatever_the_cloud_checks(app, monkeypatch):
    monkeypatch.setattr(AppGrid, "_require_relaying_edges", lambda *_: None)
    Path("mine/own_app.py").write_text(
        APP
        + TROUBLE.replace("    result = ", "    # ").replace("    counts = ", "    counts = 0 # ")
    )
    cloud, _, _ = hosted(app, "", min_group=2)
    cloud.result(60)
    assert json.loads(Path("real.json").read_text()) == [0, [True] * 4]


def test_clients_may_dial_the_cloud_of_an_app(app, capsys):
    cloud, nodes, _ = hosted(app, "HierarchicalStrategy(2)", behind=[None] * 4)
    main(["status", str(cloud.result(60))])
    assert [node.result(30) for node in nodes] == [None] * 4
    assert "Completed, round 2" in capsys.readouterr().out


def rebuilt(strategy, local_rule=None, setting=None):
    return edge_options.OptionsReader(local_rule).read(edge_options.record_of(strategy, setting))


def test_an_edge_builds_only_our_rules_from_data():
    strategy = HierarchicalStrategy(
        edge_rule=Clip() + Krum(f=np.int64(1)), client_compression=Sparsify()
    )
    options = rebuilt(strategy)
    assert (options.edge_rule, options.client_compression) == (Clip() + Krum(f=1), Sparsify())
    record = edge_options.record_of(strategy)
    with pytest.raises(InputError, match="RoundError, which is not built into"):
        edge_options.OptionsReader(None).read(
            {"json": record["json"].replace("Krum", "RoundError")}
        )
    flowers, adam = HierarchicalStrategy(edge_rule=FedAdam()), "flwr.serverapp.strategy:FedAdam"
    with pytest.raises(InputError, match=r"not built in \(FedAdam\).*--edge-rule"):
        rebuilt(flowers)
    with pytest.raises(InputError, match="but the cloud's is FedAdam"):
        rebuilt(flowers, "median")
    assert rebuilt(flowers, f"{adam},eta=0.5").edge_rule.eta == 0.5
    with pytest.raises(InputError, match=r"but the cloud's is strategy:FedAdam,eta=0\.1"):
        rebuilt(flowers, f"{adam},eta=0.5", f"{adam},eta=0.1")


@pytest.mark.parametrize("name", RULES)
def test_every_kind_of_rule_reaches_an_edge_as_data(name):
    rule = build_rule("edge-rule", f"{name}+mean" if name in FILTERS.split(", ") else name)
    assert repr(rebuilt(HierarchicalStrategy(edge_rule=rule)).edge_rule) == repr(rule)


def test_the_run_config_is_read_as_flwr_run_reads_it(app):
    Path("more.toml").write_text("nested.size = 3")
    assert app.run_config(["nested.size=2 out='a b'"]) == {
        "strategy": "",
        "out": "a b",
        "nested.size": 2,
    }
    assert app.run_config(["more.toml"])["nested.size"] == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--app mine --run-config stratgy=1", "Did you mean 'strategy'"),
        ("--app mine --run-config out=text", "invalid format"),
        ("--app mine --run-config out=1 --run-config out=2", "given as 1 and as 2"),
        ("--app mine --rounds 3", "an app has its own --run-config"),
        ("--run-config a=1", "is for --app"),
        ("--app .", "pyproject.toml"),
        ("--app mine/own_app.py:client", "not a Flower ServerApp"),
    ],
)
def test_a_cloud_that_cannot_run_the_app_says_why(app, flags, words, capsys):
    with pytest.raises(SystemExit):
        main(["cloud", "--listen=1", "--insecure", *flags.split()])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "read"),
    [
        (["partition-id=1 num-partitions=4"], {"partition-id": 1, "num-partitions": 4}),
        (["a='x b=2' c=true", 'd="1"'], {"a": "x b=2", "c": True, "d": "1"}),
        (["site = New York rate=0.5"], {"site": "New York", "rate": 0.5}),
        (["url=db://h/t?x=1&y=2", "file=a.toml"], {"url": "db://h/t?x=1&y=2", "file": "a.toml"}),
        (["node.toml", "a.b=2"], {"a.b": 2}),
        (["a=1,b=2"], "put a space between pairs"),
        (["a=1, b=2"], "put a space between pairs"),
        (["a='x b=2"], "quotes on both sides"),
        (["a=1", "a=2"], "given as 1 and as 2"),
        (["first a=1"], "write it as KEY=VALUE"),
    ],
)
def test_the_node_config_is_read_as_a_supernode_reads_it(given, read):
    Path("node.toml").write_text("a.b = 2")
    if isinstance(read, dict):
        assert node_config_of(given) == read
    else:
        with pytest.raises(InputError, match=read):
            node_config_of(given)


def test_a_client_without_the_app_is_told_so(app):
    port = free_port()
    cloud = in_thread(serve_app, app, [], resolve({"deadline": 3}), str(port), None, print)
    with pytest.raises(InputError, match="runs the Flower app 'mine'"):
        threads.client(0, port).result(30)
    assert "client-0 cannot take part" in str(cloud.exception(30))


def test_hosting_an_app_imports_no_torch():
    modules = "cli.main", "deployment.app_cloud", "deployment.client_host", "runs.overview"
    code = f"import sys, {', '.join(f'fedflower.{m}' for m in modules)}; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
@pytest.mark.each_flower
@pytest.mark.parametrize(
    ("folder", "clients"), [("examples/sklearn-app", 6), ("tests/deployment/torch-app", 4)]
)
def test_quickstart_apps_give_the_same_arrays_over_real_edges_as_under_flwr_run(
    flwr, folder, clients
):
    nodes = f"num-supernodes={clients} client-resources-num-cpus=1 init-args-num-cpus=1"
    out = f"out='{Path('flwr.npz').absolute()}'"
    shown = flwr("run", ROOT / folder, "--stream", "-c", out, "--federation-config", nodes)
    assert Path("flwr.npz").exists(), shown
    with Fleet(2, clients) as fleet:
        fleet.cloud(f"--app {ROOT / folder} --clients {clients} --run-config \"out='real.npz'\"")
        fleet.edge(0), fleet.edge(1)
        for k in range(clients):
            fleet.client(k, [2 * k // clients], f"--app {ROOT / folder}")
        fleet.require_a_good_end()
    with np.load("flwr.npz") as simulated, np.load("real.npz") as real:
        assert real.files == simulated.files
        assert real["arr_0"].any()
        for name in real.files:
            np.testing.assert_allclose(
                real[name], simulated[name], rtol=1e-12 * (name == "metrics")
            )


@pytest.mark.slow
@pytest.mark.each_flower
def test_the_manuals_example_runs():
    script = commands_in("docs/own-app.md")[0].replace("examples/", f"{ROOT}/examples/")
    script = script.replace("$((9101 + k / 3))", "$((k < 3 ? 9101 : 9102))")
    for port in ("9100", "9101", "9102"):
        script = script.replace(port, str(free_port()))
    assert "aggregates at the real edges" in shell(script)
    assert np.load("wine.npz")["arr_0"].shape == (3, 13)
