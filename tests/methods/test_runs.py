"""Methods, strategies, presets and diagnostics in whole runs."""

import numpy as np
import pytest
import safetensors.numpy

import fedflower
from fedflower.config.resolution import preset_names
from fedflower.methods import METHODS
from fedflower.server.trainer import ServerTrainer
from tests.data.samples import write_cifar10, write_emnist, write_svhn
from tests.helpers import model_bytes, tiny_run, write_mnist

GROUPED = {"strategy": "grouped", "cloud_momentum": 0}
ALL_DIAGNOSTICS = "diversity+gradient-diversity+divergence+edge-accuracy+snapshots"


@pytest.mark.parametrize("labels_at", ["server", "clients"])
@pytest.mark.parametrize("strategy", [{}, GROUPED], ids=["hierarchical", "grouped"])
@pytest.mark.parametrize(
    "method", [name for name in METHODS if not METHODS[name]().works_on_features]
)
def test_every_method_runs_under_both_strategies(method, strategy, labels_at):
    built = METHODS[method]()
    spec = method + ",threshold=0.1" * hasattr(built, "threshold")
    run = tiny_run(method=spec, labels_at=labels_at, num_labels=30, rounds=1, **strategy)
    [line] = run.metrics
    clients = [each for each in line["participants"] if each["party"].startswith("client")]
    assert len(clients) == (0 if (method, labels_at) == ("labels-only", "server") else 8)
    assert all(each["metrics"]["loss"] > 0 for each in clients)
    assert all(("accepted" in c["metrics"]) == built.uses_unlabelled for c in clients)
    assert (line["pseudo_label_accuracy"] is not None) == built.uses_unlabelled
    assert not line["dropped"]


@pytest.mark.parametrize("preset", preset_names())
def test_each_preset_runs(preset, tmp_path):
    write_mnist(tmp_path, train=200)
    write_cifar10(tmp_path)
    write_svhn(tmp_path, [*range(1, 11)] * 2)
    write_emnist(tmp_path, "balanced", [*range(47)] * 2)
    short = {"rounds": 1, "warmup_rounds": 0.5, "edge_rounds": 1, "local_steps": 1, "batch_size": 2}
    few = {"clients": 2, "edges": 1, "fraction_train": 1, "pretrain_steps": 1}
    if preset == "robust":  # which must allow for one bad client
        few["clients"] = 3
    few |= {
        "num_labels": 47 if "emnist" in preset else 10,
        "server_steps": 1,
        "server_batch_size": 2,
    }
    if preset in ("photos", "eurosat"):  # the same layers, in a model that needs no download
        few |= {"dataset": "digits", "model": "timm,name=test_vit,weights=none,blocks=2"}
        few["image_size"] = 32
    run = fedflower.run(preset=preset, data_dir=".", engine="in-process", quiet=True, **short | few)
    assert (run.summary["status"], run.metrics[0]["dropped"]) == ("completed", [])
    assert len(run.metrics[0]["participants"]) + len(run.metrics[0]["abstained"]) >= 2


@pytest.mark.parametrize(
    "changes",
    [
        GROUPED | {"method": "consistency,threshold=0.1", "model": "cnn,norm=static-batch"},
        GROUPED | {"labels_at": "clients", "num_labels": 30, "client_compression": "sparsify"},
        {"client_compression": "stochastic-rounding", "edge_compression": "sparsify,keep=0.5"},
    ],
    ids=["grouped", "labels at clients", "compressed"],
)
def test_a_resume_replays_the_schedule_and_the_model(changes):
    changes = changes | {"lr_schedule": "exponential"}
    straight, broken = tiny_run(**changes), tiny_run(**changes, rounds=2)
    resumed = fedflower.resume(broken.path, rounds=4, quiet=True)
    assert model_bytes(resumed.path) == model_bytes(straight.path)
    for ours, theirs in zip(resumed.metrics, straight.metrics, strict=True):
        assert ours["participants"] == theirs["participants"]


@pytest.mark.parametrize("strategy", [{}, GROUPED], ids=["hierarchical", "grouped"])
def test_diagnostics_agree_with_the_snapshots_and_change_no_result(strategy):
    changes = strategy | {"model": "cnn,norm=batch", "rounds": 3}
    run = tiny_run(**changes, diagnostics=ALL_DIAGNOSTICS, diagnose_every=2)
    assert model_bytes(run.path) == model_bytes(tiny_run(**changes).path)
    assert [bool(line["diagnostics"]) for line in run.metrics] == [False, True, True]
    line = run.metrics[1]
    measured = line["diagnostics"]
    for kind in ("update", "gradient"):
        variants = measured[f"{kind}_diversity"]
        assert [len(variants[who]) for who in ("clients", "with_server")] == [4, 4]
        assert variants["clients"]["l2_squared"] >= 1 / 4
    assert len(measured["edge_accuracy"]) == 4
    assert list(measured["layer_diversity"]) == ["conv1", "conv2", "hidden", "output"]

    def snapshot(name):
        return safetensors.numpy.load_file(run.path / f"snapshots/round-000002/{name}.safetensors")

    last = {each["party"]: each["tier"] for each in line["participants"] if each["edge_round"] == 2}
    assert measured["divergence"]["clients"] == list(last)
    moved = [
        np.linalg.norm(
            snapshot(party)["output.weight"] - snapshot(f"{tier}-start")["output.weight"]
        )
        for party, tier in last.items()
    ]
    assert measured["divergence"]["absolute"]["output.weight"] == pytest.approx(moved, rel=1e-4)
    assert snapshot("cloud-end").keys() == snapshot("server").keys()

    for who, names in (("clients", [*last]), ("with_server", [*last, "server"])):
        gradients = [snapshot(f"{name}-gradient") for name in names]
        keys = [key for key in gradients[0] if key.split(".")[0] in measured["layer_diversity"]]
        flat = np.array(
            [np.concatenate([g[key].ravel() for key in keys]) for g in gradients], float
        )
        diversity = np.square(flat).sum() / np.square(flat.sum(axis=0)).sum()
        assert measured["gradient_diversity"][who]["l2_squared"] == pytest.approx(
            diversity, rel=1e-4
        )


def test_one_edges_accuracy_is_the_clouds():
    run = tiny_run(method="supervised", edges=1, cloud_momentum=0, diagnostics="edge-accuracy")
    edge = run.metrics[-1]["diagnostics"]["edge_accuracy"][-1]
    assert edge["accuracy"] == edge["members_accuracy"] == run.accuracy


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, 3 * 2 * 2 + 2 * 33 + 330), (GROUPED | {"cloud_delay": 100}, 2 * (3 * 2 + 33 + 100))],
)
def test_simulated_time_by_hand(changes, expected):
    run = tiny_run(method="supervised", local_steps=3, rounds=2, **changes)
    assert run.metrics[0]["simulated_time"] == expected
    assert run.summary["simulated_time"] == 2 * expected


def test_an_edge_is_scored_with_fresh_static_statistics():
    flat = {"edges": 1, "cloud_momentum": 0, "server_steps": 0, "num_labels": 50, "rounds": 1}
    run = tiny_run(
        **flat, model="cnn,norm=static-batch", method="supervised", diagnostics="edge-accuracy"
    )
    assert run.metrics[0]["diagnostics"]["edge_accuracy"][-1]["accuracy"] == run.accuracy


def test_static_statistics_come_from_the_servers_images():
    run = tiny_run(model="cnn,norm=static-batch", server_steps=None, server_epochs=2, rounds=1)
    model = safetensors.numpy.load_file(run.path / "model.safetensors")
    assert model["norm1.num_batches_tracked"] == 1
    assert run.metrics[0]["server"]["steps"] == 3  # two passes over 10 labels, in batches of 8
    with pytest.raises(fedflower.InputError, match="server's images"):
        tiny_run(model="cnn,norm=static-batch", method="supervised")


def test_a_model_that_predicts_one_class_is_warned_of_in_that_round(monkeypatch, capsys):
    train = ServerTrainer.train

    def collapse(self, weights, number, *turn):
        trained, metrics = train(self, weights, number, *turn)
        trained["output.bias"][7] += 100 * (number == 2)
        return trained, metrics

    monkeypatch.setattr(ServerTrainer, "train", collapse)
    first, second = tiny_run(rounds=2, model="cnn").metrics
    assert not first["notes"]
    assert "predicts one class, '7'" in second["notes"][0]
    assert "round 2, the model predicts one class" in (shown := capsys.readouterr().err)
    assert "pseudo-labels" in shown
