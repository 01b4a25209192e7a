import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from PIL import Image

import fedflower
from fedflower import InputError, RunError, api, client_app, launch, server_app
from fedflower.callbacks.terminal import Terminal
from fedflower.client import run_spec
from fedflower.config.resolution import resolve
from fedflower.deployment.client_host import ClientHost
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.in_process import InProcessGrid
from fedflower.experiment.evaluation import evaluate
from fedflower.runs.model import SavedModel
from fedflower.runs.report.pages import page_for
from fedflower.strategies import messaging
from tests.deployment import threads
from tests.deployment.threads import LIGHT, deployed
from tests.helpers import ROOT, model_bytes, tiny_run
from tests.ports import free_port

FLOWER = "flwr.serverapp.strategy"
ACCOUNT = ("participants", "abstained", "dropped", "aggregations", "bytes", "accuracy")


def account(run):
    def unordered(value):
        return sorted(map(json.dumps, value)) if isinstance(value, list) else value

    return [{key: unordered(line[key]) for key in ACCOUNT} for line in run.metrics]


def photos(folder, count=6, **classes):
    for name, level in classes.items():
        Path(folder, name).mkdir(parents=True)
        for k in range(count):
            Image.new("RGB", (9 + k, 9), (level + k, 0, 0)).save(Path(folder, name, f"{k}.png"))
    return str(Path(folder).absolute())


def told(message_type="query", change=dict, **settings):
    """Return the first message of a cloud with these settings."""
    cloud = launch.cloud(resolve(LIGHT | settings), None, Terminal(quiet=True))
    InProcessGrid(client_app.app, 0)
    training = cloud.spec.training
    training = training.model_copy(update={"settings": change(training.settings)})
    records = cloud.spec.model_copy(update={"training": training}).records()
    return Message(RecordDict({"config": ConfigRecord(), **records}), 2, message_type)


def answer(message, **config):
    return ClientHost(Identity("client", 0), client_app.app, config).answer(message)


@pytest.mark.parametrize(
    "settings",
    [
        {"fraction_evaluate": 0.5, "edge_rule": "clip+median", "fraction_train": 1},
        {"client_compression": "sparsify", "edge_compression": "stochastic-rounding"},
        {"optimizer": "adamw,beta1=0.5", "lr": 0.01},
        {"edge_rule": f"{FLOWER}:FedYogi", "cloud_rule": f"{FLOWER}:FedProx,proximal-mu=1"},
        {"cloud_rule": f"{FLOWER}:QFedAvg,client-learning-rate=0.1"},
    ],
    ids=["robust", "compressed", "adamw", "stateful", "pooled loss"],
)
def test_real_edges_give_the_simulations_model_and_report(settings):
    rule = settings.get("edge_rule") if "cloud_rule" in settings else None
    real, simulated = deployed([0, 0, 1, 1], rule=rule, **settings), tiny_run(**LIGHT | settings)
    assert model_bytes(real.path) == model_bytes(simulated.path)
    assert account(real) == account(simulated)
    scores = [run.metrics[-1].get("client_evaluation") for run in (real, simulated)]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("strategy", ["hierarchical", "grouped", f"{FLOWER}:FedAdam"])
def test_clients_may_dial_the_cloud_itself(strategy):
    settings = {"strategy": strategy, "cloud_momentum": 0}
    real = deployed([None] * 4, **settings)
    assert model_bytes(real.path) == model_bytes(tiny_run(**LIGHT | settings).path)


def test_seven_clients_on_three_edges_of_which_one_starts_late():
    behind, port, ports = [2, 0, 1, 0, 2, 1, 0], free_port(), [free_port() for _ in range(3)]
    nodes = [threads.client(k, ports[edge]) for k, edge in enumerate(behind)]
    nodes += [threads.edge(edge, port, ports[edge]) for edge in (0, 1)]
    cloud = threads.cloud(port, clients=7, edges=3, rounds=1, fraction_train=1, method="supervised")
    with pytest.raises(TimeoutError):
        cloud.result(2)
    nodes.append(threads.edge(2, port, ports[2]))
    run = cloud.result(60)
    took_part = {(p["party"], p["tier"]) for p in run.metrics[0]["participants"] if p["edge_round"]}
    assert took_part == {(f"client-{k}", f"edge-{edge}") for k, edge in enumerate(behind)}
    assert np.load(run.path / "partition.npz")["edge"].tolist() == behind
    assert [node.result(30) for node in nodes] == [None] * 10


def test_clients_hold_their_own_folders_labelled_or_not():
    labelled = photos("a", dark=10)
    loose = photos("b", 5, images=200)
    np.savez("c.npz", x=np.zeros((7, 12, 12), np.uint8))
    configs = [{"data": data} for data in (labelled, loose, str(Path("c.npz").absolute()))]
    settings = {"dataset": photos("cloud", dark=0, red=220), "fraction_train": 1}
    run = deployed([0, 0, 1], configs, **settings, method="consistency")
    sizes = {p["party"]: p["examples"] for p in run.metrics[0]["participants"]}
    assert sizes == {"client-0": 6, "client-1": 5, "client-2": 7, "edge-0": 11, "edge-1": 7}
    assert len(np.load(run.path / "partition.npz")["server"]) == 12 - run.summary["examples"]
    assert evaluate(SavedModel(run.path, None, "cpu"), {})["accuracy"] == run.accuracy == 1


def test_the_report_of_a_deployment_does_not_call_it_a_simulation():
    page = page_for([deployed([0, 0, 1, 1])]).decode()
    assert "engine = <b>deployed</b>" in page.partition("<details>")[0]
    assert "simulation" not in page


def test_a_cloud_without_data_reports_the_clients_evaluation():
    configs = [{"data": photos(name, 10, dark=0, red=220)} for name in "ab"]
    given = {"dataset": "none", "classes": "red, dark", "method": "supervised", "local_steps": 10}
    run = deployed([0, 1], configs, **given)
    assert (run.summary["split"], run.accuracy) == ("clients", 1)
    assert run.metrics[-1]["client_evaluation"]["num-examples"] == 10
    [(_, name, *_)] = SavedModel(run.path, None, "cpu").predict([Path("a/red/0.png")])
    assert name == "red"
    assert evaluate(SavedModel(run.path, None, "cpu"), {"dataset": "./a"})["examples"] == 20
    with pytest.raises(InputError, match="only a deployed cloud"):
        tiny_run(**given)


def test_a_run_without_any_test_image_or_data_at_the_cloud_reads_as_normal(capsys):
    data = photos("a", 2, dark=0, red=220)
    given = {"dataset": "none", "classes": "red,dark", "method": "supervised", "fraction_test": 0}
    port, edge_port = free_port(), free_port()
    nodes = [threads.edge(0, port, edge_port), threads.client(0, edge_port, data=data)]
    settings = LIGHT | given | {"clients": 1, "edges": 1}
    run = api.deploy(settings, None, str(port), None, quiet=False)
    assert [node.result(30) for node in nodes] == [None, None]
    assert run.accuracy is None
    said = "".join(capsys.readouterr())
    assert "The clients' images: supervised" in said
    assert "0 training" not in said
    assert "abstained" not in said


@pytest.mark.parametrize(("first", "is_sent"), [("all", "yes"), ("head", "no")])
def test_a_cloud_starts_from_a_run_and_its_clients_read_tables_of_labels(first, is_sent):
    given = {"model": "lenet", "method": "supervised", "image_size": 16}
    old = tiny_run(**given, dataset=photos("old", dark=0, red=220), trainable=first, resize="pad")
    configs = [{"data": photos(name, 10, x=0, y=120), "labels": f"{name}.csv"} for name in "ab"]
    for name in "ab":
        rows = (f"x/{k}.png,dark\ny/{k}.png,dim" for k in range(6))
        Path(f"{name}.csv").write_text("\n".join(["file,label", *rows]))
    given |= {"dataset": "none", "classes": "dim,dark", "trainable": "head", "fraction_train": 1}
    run = deployed([0, 1], configs, **given, init=old.path)
    assert (run.summary["input"], run.summary["init"]["classes"]) == (
        old.summary["input"],
        ["dark"],
    )
    assert [each["examples"] for each in run.metrics[0]["participants"][:2]] == [9, 9]
    assert f'send-frozen = "{is_sent}"' in (run.path / "config.toml").read_text()


def test_any_client_app_is_hosted_with_its_context():
    Path("theirs.py").write_text("""
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
app = ClientApp()
@app.train()
def train(message, context):
    calls = context.state.setdefault("calls", MetricRecord({"calls": 0}))
    calls["calls"] += 1
    seen = {"lr": context.run_config["lr"], "k": context.node_config["partition-id"]}
    seen["steps"] = 1e308
    metrics = MetricRecord({"num-examples": context.node_config["n"], **calls, **seen})
    content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
    return Message(content, reply_to=message)
""")
    run = deployed([0, 1], [{"app": "theirs:app", "n": n} for n in (5, 8)])
    last = {each["party"]: each for each in run.metrics[-1]["participants"]}
    assert last["client-1"]["metrics"] == {"calls": 4, "lr": 0.1, "k": 1}
    assert last["edge-1"]["examples"] == 8


def test_a_finished_run_resumes_for_more_rounds_where_it_listened():
    run = deployed([None, None], lr_schedule="constant", rounds=1)
    port = json.loads((run.path / "deployment.json").read_text())["listen"]
    nodes = [threads.client(k, port) for k in range(2)]
    fedflower.resume(run.path, rounds=2, quiet=True)
    assert [node.result(30) for node in nodes] == [None, None]
    simulated = tiny_run(**LIGHT | {"clients": 2, "lr_schedule": "constant"})
    assert model_bytes(run.path) == model_bytes(simulated.path)
    with pytest.raises(InputError, match=r"lr = 0.5: .* holds a run with 0.1"):
        threads.cloud(port, out=run.path, clients=2, lr=0.5, lr_schedule="constant").result(30)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "supervised"},
        {"baseline": "no", "method": "alternate"},
        {"strategy": "grouped", "cloud_momentum": 0, "fraction_train": 1},
        {"min_clients": 2, "max_clients": 3},
        {"clients_per_round": 1, "edges": 1, "fraction_train": None},
    ],
    ids=str,
)
def test_a_resume_and_a_repeated_command_keep_a_deployed_runs_settings(settings):
    def saved():
        return tomllib.loads(Path("a/config.toml").read_text()) | {"rounds": None}

    port = free_port()
    given = {"clients": 2, "out": "a"} | settings
    clients = range(settings.get("max_clients", 2))
    nodes = [threads.client(k, port) for k in clients]
    threads.cloud(port, **given, rounds=1).result(60)
    first = saved()
    for rounds, go_on in (
        (2, lambda: fedflower.resume("a", rounds=2, quiet=True)),
        (3, lambda: threads.cloud(port, **given, rounds=3).result(60)),
    ):
        assert not any(node.result(30) for node in nodes)
        nodes = [threads.client(k, port) for k in clients]
        assert (len(go_on().metrics), saved()) == (rounds, first)


def test_a_stray_edge_does_not_drive_out_the_clients_at_the_cloud():
    port = free_port()
    cloud, stray = threads.cloud(port, clients=2), threads.edge(0, port, free_port())
    first = threads.client(0, port)
    with pytest.raises(TimeoutError):
        first.result(2)
    nodes = [first, threads.client(1, port)]
    with pytest.raises(InputError, match="no use for an edge"):
        stray.result(30)
    run = cloud.result(30)
    assert [node.result(30) for node in nodes] == [None, None]
    again = [threads.client(k, port) for k in range(2)]  # a finished run only says goodbye
    assert threads.cloud(port, clients=2, out=run.path).result(30).accuracy == run.accuracy
    assert [node.result(30) for node in again] == [None, None]


def test_nodes_that_have_no_place_are_told_why_and_the_missing_are_named():
    port = free_port()
    cloud = threads.cloud(port, strategy="grouped", cloud_momentum=0, deadline=4)
    with pytest.raises(InputError, match="max-clients = 4, so ids end at 3"):
        threads.client(4, port).result(30)
    with pytest.raises(InputError, match="clients dial the cloud itself"):
        threads.edge(0, port, free_port()).result(30)
    with pytest.raises(RunError, match="client-0, client-1, client-2, client-3 did not join"):
        cloud.result(30)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model", "trap.py:f"),
        ("method", "trap:f"),
        ("optimizer", "trap:f"),
        ("partition", "iid,x+trap.py:f"),
        ("label-partition", "trap.py:f"),
        ("dataset", "trap.py:f"),
        ("dataset", "photos"),
        ("partition", "saved.npz"),
        ("partition", "../run"),
    ],
)
def test_a_client_loads_no_code_or_path_because_a_message_says_so(key, value):
    Path("trap.py").write_text("open('sprung', 'w')")
    photos("photos", a=0, b=1)
    with pytest.raises(InputError, match="loads no code or path"):
        answer(told(change=lambda settings: settings | {key: value}))
    assert not Path("sprung").exists()


def test_settings_that_are_not_a_clients_business_are_ignored():
    extra = {"data-dir": "/nowhere", "strategy": "trap.py:f", "attack": "trap.py:f", "out": "x"}
    assert answer(told(change=lambda settings: settings | extra)).has_content()


def test_a_plugin_model_must_be_named_at_the_client_and_must_match():
    shutil.copy(ROOT / "tests/core/mine.py", ".")
    message = told(model="mine.py:Net")
    assert str(Path.cwd()) not in message.content[run_spec.RECORD]["json"]
    with pytest.raises(InputError, match=r"not built in \(mine:Net\).* with --model"):
        answer(message)
    with pytest.raises(InputError, match="but the cloud's is mine:Net"):
        answer(message, model="cnn")
    assert answer(message, model="mine.py:Net").has_content()
    Path("old").mkdir()
    Path("old/mine.py").write_text(Path("mine.py").read_text().replace("width=4", "width=2"))
    with pytest.raises(InputError, match="arrays here differ from the cloud's"):
        answer(message, model="old/mine.py:Net")


def test_missing_labels_and_a_damaged_spec_are_refused():
    with pytest.raises(InputError, match="none of its images has a label"):
        answer(told(method="supervised"), data=photos("b", unlabeled=0))
    message = told()
    message.content[run_spec.RECORD]["json"] = "{}"
    with pytest.raises(InputError, match="no settings that fedflower can read"):
        answer(message)


def test_attacks_are_refused_in_a_deployment():
    with pytest.raises(InputError, match="this is for simulation"):
        threads.cloud(free_port(), attack="nan", fraction_attackers=0.5).result(30)


class SuperNodes(messaging.GridWrapper):
    """Not a simulation, as far as the ServerApp can tell."""

    def __init__(self, *configs):
        super().__init__(InProcessGrid(client_app.app, len(configs)))
        for context, config in zip(self.grid._contexts.values(), configs, strict=True):
            context.node_config = config


def on_superlink(*configs):
    settings = {key.replace("_", "-"): value for key, value in LIGHT.items()}
    context = Context(1, 1, {}, RecordDict(), settings | {"out": "a"})
    server_app.app(SuperNodes(*configs), context)


def test_supernodes_state_their_id_and_edge_or_are_given_them():
    on_superlink(
        {"partition-id": 3, "edge": "edge-1"}, {}, {"partition-id": 0}, {}, {"partition-id": 4}
    )
    assert model_bytes("a") == model_bytes(tiny_run(**LIGHT).path)
    with pytest.raises(InputError, match="repeat its flwr run command"):
        fedflower.resume("a")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"partition-id": 1}, "both have partition-id=1"),
        ({"edge": 5}, "its edge is 5"),
        ({"edge": "north"}, "must be a whole number"),
        ({"data": "/absent"}, "no such folder"),
    ],
)
def test_supernodes_that_do_not_fit_are_refused(config, words):
    with pytest.raises(InputError, match=words):
        on_superlink(*[config] * 4)
