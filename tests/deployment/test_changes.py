"""Changes of membership and untrusted replies, with a thread for each node."""

import json
import shutil
from pathlib import Path

import pytest

import fedflower
from fedflower import InputError, RunError
from fedflower.client.deployed import deployed_client
from fedflower.client.run_spec import public_value, training_spec_of
from fedflower.data.files.images import ImageReader
from fedflower.deployment import membership
from fedflower.deployment.discovery import Unavailable
from fedflower.deployment.membership import Membership, Presence
from fedflower.runs.deployment import Registration
from fedflower.runs.status import Status
from fedflower.strategies import tier
from tests.deployment import threads
from tests.deployment.test_runs import answer, photos, told
from tests.deployment.threads import deployed
from tests.ports import free_port

APP = """
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
app = ClientApp()
@app.train()
def train(message, context):
    own, calls = context.node_config, context.state.get("calls", {"calls": 0})["calls"] + 1
    context.state = RecordDict({"calls": MetricRecord({"calls": calls})})
    arrays = {n: Array(a.numpy() + own.get("adds", 0)) for n, a in message.content["arrays"].items()}
    epochs = len(range(context.run_config.get("local-epochs", 0)))
    metrics = {"num-examples": 1, "calls": calls, "epochs": epochs, **own.get("says", {})}
    return Message(RecordDict({"arrays": ArrayRecord(arrays), "metrics": MetricRecord(metrics)}), reply_to=message)
@app.evaluate()
def evaluate(message, context):
    metrics = {"num-examples": 1, "accuracy": 0.5, **context.node_config.get("says", {})}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
"""
THEIRS = {"app": "theirs.py:app"}


@pytest.fixture(autouse=True)
def _warm(monkeypatch):
    Path("theirs.py").write_text(APP)
    monkeypatch.setattr(membership, "SETTLE_SECONDS", 0.5)


def test_three_of_four_start_whichever_is_missing_and_else_the_advice_says_how():
    port = free_port()
    nodes = [threads.client(k, port, **THEIRS) for k in (0, 2, 3)]
    with pytest.raises(RunError, match=r"client-1 did not join.*Set min-clients = 3"):
        threads.cloud(port, deadline=4, out="a").result(60)
    run = threads.cloud(port, min_clients=3, out="a", fraction_train=1).result(60)
    assert [node.result(30) for node in nodes] == [None] * 3
    took_part = {each["party"] for each in run.metrics[0]["participants"] if each["edge_round"]}
    assert (took_part, run.metrics[0]["dropped"]) == ({"client-0", "client-2", "client-3"}, [])


@pytest.mark.parametrize("behind", [[0, 0, 1], [0, 1]])
def test_the_cloud_stops_at_once_when_all_have_come_and_an_edge_is_too_small(behind, monkeypatch):
    monkeypatch.setattr(membership, "STUCK_SECONDS", 0.5)
    words = "cannot begin.* edge-1 has --min-group 2, .* or start it with --min-group 1"
    with pytest.raises(InputError, match=words):
        deployed(behind, [THEIRS] * len(behind), min_group=2, deadline=3600)


def test_a_run_that_is_under_way_waits_for_an_edge_that_has_become_too_small(monkeypatch):
    class Nodes:
        real_edges, topology = False, list
        presence = Presence([Registration(0, 0, 5)], {})

        def list_clients(self):
            return self.presence

    monkeypatch.setattr(membership, "STUCK_SECONDS", 0)
    members = Membership(Nodes(), (1, 1), 0.5, print, Status())
    members.next_round(lambda _: None)
    Nodes.presence = Presence([], {"client-0": Unavailable(state="alone", reason="too small")})
    with pytest.raises(RunError, match=r"After deadline = 0\.5 s, no client is ready\. too small"):
        members.next_round(lambda _: None)


def test_an_edge_samples_its_min_group_so_that_no_round_is_withheld_by_chance():
    given = {"edges": 1, "fraction_train": 0.2, "edge_rounds": 2, "rounds": 6}
    run = deployed([0, 0, 0], [THEIRS] * 3, min_group=2, **given)
    for line in run.metrics:
        assert (len(line["participants"]), line["dropped"]) == (2 * 2 + 1, [])


def test_a_lone_client_sits_out_where_the_run_may_begin_without_it(capsys):
    run = deployed([0, 0, 1], [THEIRS] * 3, min_group=2, min_clients=2, fraction_train=1)
    parties = {each["party"] for line in run.metrics for each in line["participants"]}
    assert parties == {"client-0", "client-1", "edge-0"}
    assert "edge-1 has --min-group 2" in capsys.readouterr().err


def test_under_privacy_the_cloud_does_not_learn_who_missed_a_deadline():
    port, below = free_port(), free_port()
    nodes = [threads.edge(0, port, below), threads.client(0, below, **THEIRS)]
    hanging, release = threads.hanging_client(1, below)
    given = {"clients": 2, "edges": 1, "edge_rounds": 1, "fraction_train": 1, "deadline": 3}
    privacy = "gaussian,clip=1,noise=0.01,delta=1e-5"
    run = threads.cloud(port, **given, rounds=3, privacy=privacy).result(60)
    release.set()
    assert not any(node.result(30) for node in (*nodes, hanging))
    assert "client-" not in json.dumps(run.metrics)
    first, second = (Status.load(run.path).nodes[f"client-{k}"] for k in (0, 1))
    assert first == second
    assert json.loads((run.path / "deployment.json").read_text())["away"] == []


def test_a_cloud_without_data_takes_privacy_with_no_other_flag():
    configs = [{"data": photos(name, dark=0, red=220)} for name in "ab"]
    given = {"dataset": "none", "classes": "red,dark", "method": "supervised", "edges": 1}
    privacy = "gaussian,clip=1,noise=1,delta=1e-5"
    run = deployed([0, 0], configs, min_group=2, **given, fraction_train=1, privacy=privacy)
    assert (run.summary["status"], run.accuracy) == ("completed", None)
    assert run.summary["epsilon"] > 0


def test_an_edge_says_once_that_repeatable_noise_hides_nothing(capsys):
    privacy = "gaussian,clip=1,noise=0.01,delta=1e-5,repeatable=yes"
    deployed([0, 0], [THEIRS] * 2, edges=1, fraction_train=1, privacy=privacy)
    assert capsys.readouterr().out.count("repeatable noise, which it can subtract") == 1


def test_a_resume_may_add_a_site():
    configs = [{"data": photos(name, dark=0, red=220)} for name in "abc"]
    given = {"dataset": "none", "classes": "red,dark", "method": "supervised", "fraction_train": 1}
    run = deployed([None, None], configs, **given, rounds=1)
    port = json.loads((run.path / "deployment.json").read_text())["listen"]
    nodes = [threads.client(k, port, **configs[k % 3]) for k in (5, 0, 1)]
    run = fedflower.resume(run.path, rounds=3, max_clients=6, min_clients=3, quiet=True)
    assert [node.result(30) for node in nodes] == [None] * 3
    assert [line["membership"]["clients"] for line in run.metrics] == [2, 3, 3]


def test_new_images_count_from_the_next_round_and_a_bad_one_costs_nothing(monkeypatch, capsys):
    Path("camera.py").write_text("""
from PIL import Image
class Camera:
    def on_round_end(self, run, metrics):
        Image.new("RGB", (9, 9), (metrics["round"], 9, 9)).save(f"a/dark/new-{metrics['round']}.png")
        if metrics["round"] == 2:
            open("a/dark/half.jpg", "w").close()
""")
    decoded, read = [], ImageReader.read
    monkeypatch.setattr(ImageReader, "read", lambda *a, **k: decoded.append(a[1]) or read(*a, **k))
    given = {"dataset": photos("cloud", dark=0, red=220), "method": "supervised", "rounds": 3}
    run = deployed(
        [0], [{"data": photos("a", dark=0)}], **given, edges=1, callbacks="camera.py:Camera"
    )
    assert [line["participants"][-1]["examples"] for line in run.metrics] == [6, 7, 7]
    assert decoded.count(Path("a/dark/0.png").absolute()) == 1
    assert "training goes on without them" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "size"),
    [
        (lambda: Path("a/0/1.png").unlink(), 5),
        (lambda: shutil.rmtree("a"), None),
        (lambda: Path("a").rename("elsewhere"), None),
        (lambda: shutil.rmtree("a/0"), None),
        (lambda: Path("a/0/1.png").write_bytes(b""), None),
        (lambda: (Path("a/0/1.png").unlink(), Path("a/0/half.jpg").touch()), None),
    ],
    ids=["an image", "the folder", "moved", "emptied", "wiped", "beside a bad file"],
)
def test_a_client_never_trains_on_a_deleted_image_even_within_a_round(change, size):
    config, spec = {"data": photos("a", **{"0": 0})}, training_spec_of(told())
    assert deployed_client(spec, 0, config).size == 6
    change()
    if size:
        assert deployed_client(spec, 0, config).size == size
        return
    for kind in ("train", "evaluate", "query"):
        with pytest.raises(RunError, match="cannot load the changed files"):
            answer(told(kind), **config)
    shutil.rmtree("a", ignore_errors=True)
    photos("a", 3, **{"0": 9})
    assert deployed_client(spec, 0, config).size == 3


def test_a_run_goes_on_without_a_client_whose_folder_is_deleted():
    Path("eraser.py").write_text("""
import shutil
class Eraser:
    def on_round_end(self, run, metrics):
        shutil.rmtree("b", ignore_errors=True)
""")
    given = {"dataset": photos("cloud", dark=0, red=220), "method": "supervised", "rounds": 3}
    configs = [{"data": photos(name, dark=0)} for name in "ab"]
    run = deployed([None] * 2, configs, **given, fraction_train=1, callbacks="eraser.py:Eraser")
    trained = ["client-1" in {x["party"] for x in line["participants"]} for line in run.metrics]
    assert trained == [True, False, False]


def test_the_cloud_tells_clients_that_are_absent_from_those_that_are_not_ready():
    class Nodes:
        real_edges = False

        def list_clients(self):
            others = {
                "client-1": Unavailable(state="loading"),
                "client-2": Unavailable(state="unfit"),
            }
            return Presence([Registration(0, 0, 5)], others)

    def reason(clients):
        with pytest.raises(RunError) as error:
            Membership(Nodes(), (clients, clients), 0.1, print, Status()).wait_for_start(
                lambda _: None, Path()
            )
        return str(error.value)

    assert reason(2) == (
        "After deadline = 0.1 s, 1 of 2 clients are ready; client-1 still loading data; "
        "client-2 cannot take part. Set min-clients = 1 to begin without the others."
    )
    assert "client-2 cannot take part; client-3 did not join (start them)" in reason(4)


def test_a_client_that_hangs_costs_one_deadline():
    port, ports = free_port(), [free_port()]
    nodes = [threads.edge(0, port, ports[0]), threads.client(0, ports[0], **THEIRS)]
    hanging, release = threads.hanging_client(1, ports[0])
    run = threads.cloud(port, clients=2, edges=1, rounds=4, deadline=3, fraction_train=1).result(60)
    release.set()
    assert [node.result(30) for node in (*nodes, hanging)] == [None] * 3
    drops = [(drop["party"], drop["reason"]) for line in run.metrics for drop in line["dropped"]]
    assert drops == [("client-1", "no reply within 3 s")]
    assert [line["membership"]["left"] for line in run.metrics] == [[], ["client-1"], [], []]


@pytest.mark.parametrize("edge", [0, None], ids=["behind an edge", "at the cloud"])
def test_metrics_out_of_bounds_are_dropped_by_name(edge):
    says = [{}, {"accuracy": 50}, {"loss": 1e308}, {"list": [0.5] * 9000}]
    configs = [THEIRS | {"says": each} for each in says]
    run = deployed(
        [edge] * 4, configs, edges=1, fraction_train=1, fraction_evaluate=1, report="yes"
    )
    line = run.metrics[-1]
    assert line["client_evaluation"]["accuracy"] == 0.5
    assert [(x["party"], x["tier"]) for x in line["dropped"]] == [("client-1", "evaluation")]
    for k, name in enumerate(["accuracy", "loss", "list"], 1):
        assert any(f"client-{k}: its metric '{name}'" in note for note in line["notes"])
    assert (run.path / "metrics.jsonl").stat().st_size < 20_000
    assert (run.path / "report.html").exists()


def test_a_finite_update_that_would_end_the_run_is_dropped_by_name():
    run = deployed([0, 0], [THEIRS, THEIRS | {"adds": 3e38}], edges=1, fraction_train=1)
    assert {(x["party"], x["reason"][:25]) for x in run.metrics[0]["dropped"]} == {
        ("client-1", "it has values up to 3e+38")
    }
    assert run.accuracy > 0.3


def test_a_large_update_that_overflows_the_server_is_named_in_the_error():
    given = {"edges": 1, "fraction_train": 1, "edge_rounds": 1, "model": "deep.py:net"}
    Path("deep.py").write_text("""
from torch import nn
def net(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 10), *(nn.Linear(10, 10) for _ in range(9)))
""")
    port = free_port()
    threads.client(0, port, **THEIRS, adds=1e5)
    with pytest.raises(RunError, match=r"--init .* client-0 sent values up to 1e\+05"):
        threads.cloud(port, clients=1, **given).result(60)


def test_a_hosted_app_keeps_a_state_that_it_replaces_and_counts_its_epochs():
    settings = {key: value for key, value in threads.LIGHT.items() if key != "local_steps"}
    port = free_port()
    node = threads.client(0, port, **THEIRS)
    run = fedflower.api.deploy(
        settings | {"clients": 1, "edges": 1, "local_epochs": 3}, None, str(port), None, quiet=True
    )
    assert (run.metrics[-1]["participants"][1]["metrics"], node.result(30)) == (
        {"calls": 4, "epochs": 3},
        None,
    )


def test_a_windows_cloud_names_a_plug_in_as_any_other_does():
    assert public_value("model", r"C:\Users\ann\mine.py:Net,width=4") == "user's mine:Net,width=4"
    assert public_value("model", "/home/ann/mine.py:Net,width=4") == "user's mine:Net,width=4"


def test_an_edge_cannot_take_a_client_that_is_still_at_another():
    class Nodes:
        real_edges = True

        def list_clients(self):
            return Presence(self.ready, {})

        def topology(self, present):
            return tier.Topology(())

    said = []
    members = Membership(nodes := Nodes(), (1, 2), 5, said.append, Status())
    for claims, edge in (([1], 1), ([0, 1], 1), ([0, 1], 1), ([0], 0)):
        nodes.ready = [Registration(0, each, 5) for each in claims] + [Registration(7, 0, 5)]
        members.next_round(lambda _: None)
        assert members.present == {0: Registration(0, edge, 5)}
    assert said[1:] == [
        "client-0 is at edge-0 and edge-1; it counts at edge-1",
        "client-0 has moved from edge-1 to edge-0",
    ]


def test_under_privacy_an_edge_says_nothing_even_of_a_bad_metric():
    configs = [THEIRS | {"says": {"accuracy": 50}}, THEIRS]
    run = deployed(
        [0, 0], configs, edges=1, fraction_train=1, privacy="gaussian,clip=1,noise=0.01,delta=1e-5"
    )
    assert "client-" not in json.dumps([line | {"membership": None} for line in run.metrics])
