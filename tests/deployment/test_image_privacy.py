import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, MessageType
from PIL import Image

import fedflower
from fedflower import InputError
from fedflower.client.deployed import deployed_client
from fedflower.client.epsilon_ledger import EpsilonLedger
from fedflower.client.run_spec import training_spec_of
from fedflower.client.state import DeployedClientState
from fedflower.client.trainer import Task
from fedflower.config.resolution import resolve
from fedflower.data.files.each_alone import load_each_alone
from fedflower.data.files.reader import Reader
from fedflower.data.files.reading import Reading
from fedflower.deployment.client_host import ClientHost
from fedflower.engines.grpc.node import Refusal
from fedflower.runs.deployment import Deployment
from tests.deployment.test_runs import answer, photos, told
from tests.deployment.threads import deployed
from tests.helpers import TINY, model_bytes, tiny_run

PRIVATE = {"model": "mlp,hidden=32", "trainable": "head", "method": "gaussian-mixture"}
PRIVATE |= {"privacy": "image,epsilon=8,delta=1e-5", "server_steps": 0, "edge_rounds": 1}
PRIVATE |= {"fraction_train": 1, "num_labels": 20, "rounds": 3}
REPEATABLE = PRIVATE | {"privacy": PRIVATE["privacy"] + ",repeatable=yes"}


@pytest.fixture(autouse=True)
def _own_ledgers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_a_deployment_equals_its_simulation_under_repeatable_noise():
    simulated = tiny_run(**REPEATABLE, clients=4, edge_assignment="blocks")
    run = deployed([0, 0, 1, 1], **REPEATABLE)
    assert model_bytes(run.path) == model_bytes(simulated.path)
    assert run.summary["epsilon"] is None


def test_only_noisy_sums_leave_and_a_parent_gets_no_more_by_asking(monkeypatch):
    seen, answer = [], ClientHost.answer

    def recording(host, message):
        seen.append((host, message, reply := answer(host, message)))
        if message.metadata.message_type == MessageType.TRAIN:
            # A simulation's records would have a client return its pseudo-labels.
            assert list(reply.content) == ["metrics", "arrays", "statistics"]
        return reply

    monkeypatch.setattr(ClientHost, "answer", recording)
    run = deployed([None, None], [{"max-epsilon": 9}, {}], **PRIVATE)
    assert run.summary["epsilon"] == pytest.approx(8, abs=1e-4)
    trained = [each for each in seen if each[1].metadata.message_type == MessageType.TRAIN]
    assert len(trained) == 6
    for _, message, reply in trained:
        assert dict(reply.content["metrics"]) == {"num-examples": 1}
        assert reply.content["arrays"] == message.content["arrays"]
    assert [client.size for client in Deployment.load(run.path).present] == [None, None]

    host, message, reply = trained[-1]
    kept = DeployedClientState(SimpleNamespace(state=host._state), 4, 1).arrays
    assert list(kept) == ["counts"]  # for its class shares, which must not rest on exact counts
    assert np.array_equal(kept["counts"], reply.content["statistics"]["counts"].numpy())
    with pytest.raises(fedflower.RunError, match="has spent this run's epsilon"):
        answer(host, message)
    message.content["broadcast"] = ArrayRecord()
    with pytest.raises(fedflower.RunError, match=r"^it cannot make its sums; only its own log"):
        answer(host, message)
    message.metadata.message_type = MessageType.EVALUATE
    with pytest.raises(fedflower.RunError, match="evaluates no model"):
        answer(host, message)

    host, message, _ = next(each for each in trained if "max-epsilon" in each[0]._node_config)
    spec = json.loads(message.content["fedflower-run"]["json"])
    message.content["fedflower-run"] = ConfigRecord({"json": json.dumps(spec | {"run_id": 5})})
    with pytest.raises(Refusal, match=r"has spent epsilon 8\.00 over its runs"):
        answer(host, message)


@pytest.mark.parametrize(
    ("privacy", "words"),
    [
        ("none", "no image privacy"),
        ("gaussian,clip=1,noise=9,delta=1e-5", "no image privacy"),
        (REPEATABLE["privacy"], "repeatable noise"),
        ("image,epsilon=8.1,delta=1e-5", "has epsilon 8.1"),
        ("image,epsilon=8,delta=1e-3", "at delta 1e-05"),
    ],
)
def test_a_client_with_a_limit_refuses_a_run_that_gives_less(privacy, words):
    ledger = EpsilonLedger.of({"max-epsilon": 8})
    ledger.require_private(resolve(TINY | PRIVATE))
    with pytest.raises(InputError, match=words):
        ledger.require_private(resolve(TINY | PRIVATE | {"privacy": privacy}))


@pytest.mark.parametrize(
    "added", ["train/dark/x.png", "site/Dark/x.png", "test/red/x.png", "x.png"]
)
@pytest.mark.parametrize("kind", ["copy", "deep", "damaged"])
def test_one_file_changes_how_no_other_is_read_and_causes_no_refusal(added, kind):
    root, reading = (
        Path(photos("a", 3, dark=0, red=220)),
        Reading(classes=("dark",), shape=(3, 8, 8)),
    )
    before = load_each_alone(root, reading, 0).train
    (file := root / added).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(before.paths[0].read_bytes()[: 20 if kind == "damaged" else None])
    if kind == "deep":
        Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(file)
    after = load_each_alone(root, reading, 0).train
    assert len(after) - len(before) == (kind == "deep" and "test" not in added)
    others = after.images[:][(after.paths != file) | (kind == "copy")]
    assert sorted(map(bytes, others)) == sorted(map(bytes, before.images[:]))


def sites_that_differ_by_one_image():
    """Return folders: three images without labels, and those with each kind of image added."""

    def site(name, write=None, file="dark/x.png"):
        root = Path(photos(name, 3, unlabeled=100))
        if write:
            (root / file).parent.mkdir(exist_ok=True)
            write(root / file)
        return root

    usual = Image.new("RGB", (9, 9), "white").save
    sites = [
        site("without"),
        site("labelled", usual),
        site("of another class", usual, "secret/x.png"),
        site("damaged", lambda file: file.write_bytes(b"\x89PNG")),
        site("deep", Image.fromarray(np.full((9, 9), 1e30, "f4")).save, "dark/x.tif"),
        site("large", Image.new("1", (9000, 9000)).save),
        site("thin", Image.new("RGB", (60_000, 1), "white").save),
        site("copied", usual),
        site("linked", usual),
    ]
    for k in range(3):
        usual(sites[-2] / "unlabeled" / f"copy-{k}.bmp")
        (sites[-1] / f"link-{k}").symlink_to("dark")
    return sites


def private_cloud(**changes):
    settings = {key: value for key, value in PRIVATE.items() if key != "num_labels"}
    dataset = photos("cloud", dark=3, red=210)
    return told(change=lambda stated: stated | changes, dataset=dataset, **settings)


@pytest.mark.parametrize("changes", [{"resize": "pad"}, {"method": "supervised"}])
def test_no_image_shows_in_a_sites_answer_or_refusal(changes):
    message, answers = private_cloud(**changes), set()
    for site in sites_that_differ_by_one_image():
        try:
            answers.add(repr(answer(message, data=str(site)).content))
        except Refusal as refusal:
            answers.add(str(refusal))
    assert len(answers) == 1


def test_an_image_with_all_its_copies_moves_a_sites_sums_by_one_bound():
    spec, sums = training_spec_of(private_cloud()), []
    broadcast = {"centre": np.zeros(32), "scale": np.array(1e-3)}
    for site in sites_that_differ_by_one_image():
        trainer = deployed_client(spec, 0, {"data": str(site)}).trainer
        task = Task(0, 1, trainer.learner.weights(), broadcast, {})
        sums.append(trainer.train(task, edge_round=1)[1].statistics)
    assert [each["images"][0] for each in sums] == [3, 4, 4, 3, 4, 3, 4, 4, 4]
    moves = [np.linalg.norm(each["products"] - sums[0]["products"]) for each in sums]
    assert max(moves) == pytest.approx(0.5**0.5)


def test_copies_keep_their_label_and_no_fault_in_labels_stops_a_site(monkeypatch):
    root = Path(photos("a", 1, **{"0 unlabeled": 9, "dark": 9}))
    reading = Reading(classes=("dark",), shape=(3, 8, 8))
    dataset = load_each_alone(root, reading, 0)
    assert (list(dataset.train.labels), len(dataset.unused)) == ([0], 1)
    monkeypatch.setattr(Reader, "list_folder", lambda *_: {}["a fault that no message foresees"])
    assert list(load_each_alone(root, reading, 0).train.labels) == [-1]


def test_a_site_with_its_own_files_is_judged_on_labels_that_stay_unused(capsys):
    configs = [{"data": photos(name, 10, dark=0, red=220), "out": f"out-{name}"} for name in "ab"]
    settings = {key: value for key, value in PRIVATE.items() if key != "num_labels"}
    deployed([None, None], configs, dataset=photos("cloud", dark=3, red=210), **settings)
    shown = capsys.readouterr()
    assert "the cloud has image privacy, so no label here is trained on" in shown.err
    assert "n=20) on held-out labels" in shown.out
    assert Path("out-a/predictions.csv").read_text().count(".png") == 20


@pytest.mark.parametrize("damage", [b"-1\n", b"nan\n", b"\xff\0"])
def test_a_damaged_ledger_is_not_taken_for_an_empty_one(damage):
    (ledger := EpsilonLedger.of({"max-epsilon": 8})).spend(0.1)
    ledger.path.write_bytes(damage)
    with pytest.raises(InputError, match="damaged"):
        ledger.spend(0.1)


def test_more_rounds_on_a_resume_spend_nothing_more(capsys):
    run = tiny_run(**PRIVATE)
    resumed = fedflower.resume(run.path, rounds=9)
    assert len(resumed.metrics) == 3
    assert resumed.summary["epsilon"] <= 8
    assert "one more round could pass its epsilon" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"method": "alternate"}, "offers privacy for whole clients"),
        ({"labels_at": "clients"}, "the server needs a few labels"),
        ({"rounds": 1}, "use 2 or more"),
        ({"edge_rounds": 2}, "the same sums"),
        ({"fraction_evaluate": 1}, "without noise"),
        ({"privacy": "image,epsilon=0,delta=1e-5"}, "epsilon must be"),
        ({"privacy": "image,epsilon=1,delta=0.1"}, "delta must be"),
        ({"privacy": "image,epsilon=1,delta=1e-20"}, "delta must be"),
        ({"privacy": "gaussian,clip=1,noise=1,delta=1e-5"}, "offers privacy = 'image"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(changes, words):
    with pytest.raises(InputError, match=words):
        tiny_run(**PRIVATE | changes)
    assert not Path("runs").exists()
