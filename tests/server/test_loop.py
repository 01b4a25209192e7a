import dataclasses
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from flwr.serverapp.strategy import FedAvg

import fedflower
from fedflower import client_app
from fedflower.client.trainer import ClientTrainer
from fedflower.engines.in_process import InProcessGrid
from fedflower.experiment import allocation
from fedflower.learning.devices import weights_of
from fedflower.learning.optimizers import LocalSGD
from fedflower.server.trainer import ServerTrainer
from strategies.messaging import to_record
from tests.helpers import model_bytes, tiny_experiment, tiny_run


@pytest.mark.slow
def test_unlabelled_clients_improve_on_the_labels_alone():
    # At the demo's full length: after a few rounds, a CPU's rounding can hide the gain.
    demo = {"engine": "in-process", "fraction_validation": 0.2, "quiet": True}
    together, alone = fedflower.run(**demo), fedflower.run(**demo, method="labels-only")
    assert alone.accuracy > 0.6
    assert together.accuracy > alone.accuracy + 0.02


def test_supervised_clients_learn_without_server_labels():
    run = tiny_run(method="supervised", model="cnn", local_steps=15, batch_size=32)
    assert run.accuracy > 0.6
    assert len(np.load(run.path / "partition.npz")["server"]) == 0


def test_steps_and_aggregations_are_counted_exactly(monkeypatch):
    steps, step = [], LocalSGD.step
    monkeypatch.setattr(LocalSGD, "step", lambda *given: steps.append(1) or step(*given))
    run = tiny_run(method="supervised", clients=4, fraction_train=1, local_steps=3, rounds=2)
    by_client, by_tier = Counter(), Counter()
    for line in run.metrics:
        by_tier.update(each["tier"] for each in line["aggregations"])
        for each in line["participants"]:
            by_client[each["party"]] += each["metrics"]["steps"] if each["edge_round"] else 0
    assert +by_client == {f"client-{k}": 12 for k in range(4)}
    assert len(steps) == 4 * 12
    assert by_tier == {"edge-0": 4, "edge-1": 4, "cloud": 2}


def test_labels_only_takes_the_same_server_steps_as_a_run_whose_clients_abstain():
    abstaining = tiny_run(method="alternate,threshold=1")
    assert all(len(line["abstained"]) == 8 for line in abstaining.metrics)
    assert "abstained" in abstaining.metrics[0]["notes"][0]
    assert model_bytes(abstaining.path) == model_bytes(tiny_run(method="labels-only").path)
    assert model_bytes(abstaining.path) != model_bytes(tiny_run().path)


def test_hidden_labels_are_never_read(monkeypatch):
    honest, make_partition = tiny_run(), allocation.make_partition
    changed = []

    def share_out_and_shuffle(dataset, plan):
        partition = make_partition(dataset, plan)
        hidden, labels = np.concatenate(partition.clients), dataset.train.labels
        shuffled = np.random.default_rng(0).permutation(labels[hidden])
        changed.append((labels[hidden] != shuffled).mean())
        labels[hidden] = shuffled
        return partition

    monkeypatch.setattr(allocation, "make_partition", share_out_and_shuffle)
    # Each node needs its own data set, or the second would share out shuffled labels.
    monkeypatch.setattr(allocation, "remembered", lambda _kind, _key, compute: compute())
    assert model_bytes(tiny_run().path) == model_bytes(honest.path)
    assert len(changed) == 2  # for the server, and for the clients
    assert min(changed) > 0.8
    assert len(ClientTrainer(tiny_experiment()).local_data(0).labels) == 0


def test_tuning_on_validation_data_never_touches_the_test_split(monkeypatch):
    load = allocation.load_dataset

    def without_test_data(*arguments, **options):
        dataset = load(*arguments, **options)
        return dataclasses.replace(dataset, test=dataset.test.take(np.arange(0)))

    monkeypatch.setattr(allocation, "load_dataset", without_test_data)
    run = tiny_run(fraction_validation=0.2, fraction_evaluate=1, rounds=1)
    assert run.summary["split"] == "validation"
    assert np.sum(run.summary["confusion"]) == len(
        np.load(run.path / "partition.npz")["validation"]
    )


def test_clients_evaluate_their_shares_of_the_test_split_and_change_nothing():
    run = tiny_run(fraction_evaluate=1)
    pooled = run.metrics[-1]["client_evaluation"]
    assert (pooled["num-examples"], len(pooled["clients"])) == (450, 6)
    assert pooled["accuracy"] == pytest.approx(run.accuracy)
    assert model_bytes(run.path) == model_bytes(tiny_run().path)


def test_the_client_app_works_under_flowers_fedavg():
    setup = tiny_experiment(method="supervised")
    grid = InProcessGrid(client_app.app, 6, setup.settings.as_config())
    result = FedAvg().start(grid, to_record(weights_of(setup.new_model())), num_rounds=1)
    assert result.train_metrics_clientapp[1]["steps"] == pytest.approx(2)
    assert 0 <= result.evaluate_metrics_clientapp[1]["accuracy"] <= 1


def test_the_run_folder_holds_the_result_and_repeats_the_run():
    run = tiny_run(out="a", edge_rule="median", local_epochs=0.05, local_steps=None)
    assert {file.name for file in run.path.glob("[!.]*")} == {
        *(
            "config.toml",
            "partition.npz",
            "split.npz",
            "metrics.jsonl",
            "preview.npz",
            "status.json",
        ),
        *("checkpoints", "model.safetensors", "summary.json"),
    }
    summary = json.loads((run.path / "summary.json").read_text())
    assert (summary["format"], summary["status"], summary["device"]) == (2, "completed", "cpu")
    assert summary["accuracy"] == run.accuracy == run.metrics[-1]["accuracy"]
    assert [line["round"] for line in run.metrics] == [1, 2, 3, 4]
    assert np.load(run.path / "partition.npz")["edge"].tolist() == [0, 0, 0, 1, 1, 1]

    setup = tiny_experiment()
    model = setup.new_model()
    model.load_state_dict(safetensors.torch.load_file(run.path / "model.safetensors"))
    assert ServerTrainer(setup).evaluate(weights_of(model)).accuracy == run.accuracy

    again = fedflower.run(config=run.path / "config.toml", quiet=True)
    assert model_bytes(again.path) == model_bytes(run.path) != model_bytes(tiny_run(seed=1).path)


def break_clients(monkeypatch, broken):
    train = ClientTrainer.train

    def faulty(self, task, *rest):
        weights, result = train(self, task, *rest)
        if broken(task.client_id, task.server_round):
            weights["output.bias"][0] = np.nan
        return weights, result

    monkeypatch.setattr(ClientTrainer, "train", faulty)


def test_a_bad_client_is_named_in_the_terminal_and_the_metrics(monkeypatch, capsys):
    break_clients(monkeypatch, lambda party, _: party == 4)
    run = tiny_run(fraction_train=1, rounds=1, edge_rounds=1)
    [drop] = run.metrics[0]["dropped"]
    assert (drop["party"], drop["tier"]) == ("client-4", "edge-1")
    assert "dropped client-4: array 'output.bias' has non-finite" in capsys.readouterr().err


def test_three_lost_rounds_stop_the_run_at_its_last_good_checkpoint(monkeypatch):
    with monkeypatch.context() as patch:
        break_clients(patch, lambda _, number: number > 1)
        with pytest.raises(fedflower.RunError, match="3 cloud rounds in a row"):
            tiny_run(rounds=6, keep_checkpoints=2, out="a")
    failed = fedflower.Run.load("a")
    assert failed.summary["status"] == "failed"
    assert [line["lost"] for line in failed.metrics] == [False, True, True, True]
    assert max(Path("a/checkpoints").iterdir()).name == "round-000001.safetensors"
    fedflower.resume("a", quiet=True)
    assert model_bytes("a") == model_bytes(tiny_run(rounds=6).path)


def test_a_short_run_that_loses_every_round_has_failed(monkeypatch):
    break_clients(monkeypatch, lambda *_: True)
    with pytest.raises(fedflower.RunError, match="lost to faults"):
        tiny_run(rounds=1)


def test_divergence_names_the_learning_rate():
    with pytest.raises(fedflower.RunError, match=r"diverged.*lr = "):
        tiny_run(lr=1e30, clip_norm=0)
