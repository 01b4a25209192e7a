"""Who holds the labels, and what a run is compared with."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedflower
from fedflower import InputError
from fedflower.config.resolution import resolve
from fedflower.deployment.cloud_data import allocate_at_cloud
from fedflower.experiment.allocation import allocate
from fedflower.experiment.baseline import baseline_settings, with_baseline
from fedflower.experiment.components import Experiment
from tests.data.samples import write_tree
from tests.deployment.threads import deployed
from tests.helpers import model_bytes, tiny_experiment, tiny_run
from tests.methods.test_gaussian_mixture import FROZEN

CLASSES = ["train/apple", "train/pear"]
SITES = ["site1/apple", "site1/pear", "site2/apple", "site2/pear"]
SERVER = ["server/apple", "server/pear"]
LOOSE = ["site1/unlabeled", "site2/unlabeled"]
# Like a timm model, it does not depend on whose images gave the normalisation.
BACKBONE = """
from torch.nn import Flatten, InstanceNorm2d, Linear, Sequential, Tanh
def Net(classes):
    return Sequential(InstanceNorm2d(3), Flatten(), Linear(768, 4), Tanh(), Linear(4, classes))
"""


def folder(*folders):
    return write_tree(Path("d"), *folders, "test/apple", "test/pear", count=10).absolute()


@pytest.mark.parametrize(
    ("folders", "given", "expected"),
    [
        (CLASSES, {}, ("clients", 0, 20)),
        (CLASSES, {"method": "labels-only"}, ("clients", 0, 20)),
        (CLASSES, {"labels-at": "both"}, ("both", 10, 10)),
        (CLASSES, {"num-labels": 4}, ("server", 4, 0)),
        ([*CLASSES, "unlabeled"], {}, ("server", 20, 0)),
        ([*CLASSES, "unlabeled"], {"labels-at": "clients"}, ("clients", 0, 20)),
        (SITES, {}, ("clients", 0, 40)),
        (SITES, {"num-labels": 4}, ("server", 4, 0)),
        (SITES + LOOSE, {}, ("clients", 0, 40)),
        (SERVER + SITES, {}, ("both", 20, 40)),
        (SERVER + SITES + LOOSE, {}, ("both", 20, 40)),
        (SERVER + SITES, {"method": "supervised"}, ("both", 20, 40)),
        (SERVER + SITES, {"num-labels": 4}, ("server", 4, 0)),
        (SERVER + SITES, {"labels-at": "clients"}, ("clients", 0, 40)),
        (SERVER + LOOSE, {}, ("server", 20, 0)),
    ],
)
def test_every_label_is_used_unless_an_experiment_is_asked_for(folders, given, expected):
    settings, dataset, partition = allocate(resolve({"dataset": folder(*folders)} | given))
    assert (settings.labels_at, len(partition.server), len(partition.labelled)) == expected
    assert min(map(len, partition.clients)) > 0
    # Workers and a resume derive the partition again, from the settings that were written.
    again = allocate(resolve(settings.as_config()))[2]
    assert again.to_npz(dataset) == partition.to_npz(dataset)


def test_a_server_with_few_of_the_labels_takes_few_steps():
    given = {"dataset": folder(*SERVER, *SITES)}
    settings = allocate(resolve(given))[0]
    assert settings.server_steps == allocate(settings)[0].server_steps == round(20 * 20 / 60)
    assert allocate(resolve(given | {"server-steps": 20}))[0].server_steps == 20
    assert allocate_at_cloud(resolve(given | {"method": "supervised"}))[0].server_steps == 1


def test_a_named_set_keeps_its_experiment_and_can_have_labels_at_both():
    assert len(allocate(resolve({}))[2].server) == 10
    _, dataset, partition = allocate(resolve({"labels-at": "both"}))
    for held in (partition.server, partition.labelled):
        assert sorted(dataset.train.labels[held]) == [*range(10)]


def test_partition_splits_a_fully_labelled_folder():
    given = {"dataset": folder(*CLASSES), "clients": 2, "partition": "classes,per-client=1"}
    _, dataset, partition = allocate(resolve(given))
    assert sorted(partition.class_counts(dataset).tolist()) == [[0, 10], [10, 0]]
    with pytest.raises(InputError, match="or labels-at = 'clients'"):
        allocate(resolve(given | {"labels-at": "server"}))


@pytest.mark.parametrize("method", ["alternate", "supervised"])
def test_a_cloud_uses_every_label_of_its_own(method):
    settings, _, partition = allocate_at_cloud(
        resolve({"dataset": folder(*CLASSES), "method": method})
    )
    assert (settings.labels_at, len(partition.server)) == ("both", 20)


def test_the_server_and_the_clients_both_learn_and_so_does_the_baseline(capsys):
    given = {"dataset": folder(*SERVER, *SITES, *LOOSE), "model": "logistic", "rounds": 1}
    given |= {"clients": 2, "fraction_train": 1}
    run = tiny_run(**given, baseline="auto", quiet=False)
    alone = fedflower.Run.load(run.path / "labels-only")
    replies = [each for each in alone.metrics[0]["participants"] if each["edge_round"]]
    assert [each["examples"] for each in replies] == [20] * 4
    assert alone.metrics[0]["server"]["steps"] == 2
    assert model_bytes(alone.path) == model_bytes(tiny_run(**given, method="labels-only").path)
    shown = capsys.readouterr().out
    assert "Test accuracy 100% (95% CI 84-100%, n=20)" in shown
    assert "alone reach 100% (95% CI 84-100%, n=20) by labels-only" in shown
    assert "+0.0 points, which is within that interval" in " ".join(shown.split())
    assert "unused" not in shown
    tiny_run(**given, num_labels=4, quiet=False)
    assert "leave 56 labels unused" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "is_deployed", "expected"),
    [
        ({}, False, "yes"),
        ({"rounds": 7, "labels_at": "both"}, False, "yes"),
        ({}, True, "yes"),
        ({"labels_at": "both"}, True, "no"),
        ({"method": "supervised"}, False, "no"),
        ({"labels_at": "clients", "strategy": "flwr.serverapp.strategy:FedAvg"}, False, "no"),
        ({"labels_at": "clients", "num_labels": 1347}, False, "no"),
        ({"labels_at": "both", "privacy": "gaussian,clip=1,noise=1,delta=1e-5"}, False, "no"),
    ],
)
def test_there_is_a_baseline_wherever_one_can_be_had(given, is_deployed, expected):
    experiment = tiny_experiment(baseline="auto", **given)
    assert with_baseline(experiment, deployed=is_deployed).baseline == expected


def test_a_deployed_baseline_has_the_clouds_labels_and_no_clients():
    cloud = Experiment(resolve({"dataset": folder(*CLASSES)}), allocate_at_cloud)
    alone = Experiment(baseline_settings(cloud, Path("a"), deployed=True), allocate_at_cloud)
    assert np.array_equal(alone.partition.server, cloud.partition.server)
    assert not alone.clients_train


def test_the_baseline_of_em_is_the_same_fit_on_the_labels():
    given = FROZEN | {"rounds": 1}
    run = tiny_run(**given | {"method": "gaussian-mixture,shrinkage=0.3", "baseline": "auto"})
    assert run.summary["baseline_method"] == "discriminant,shrinkage=0.3,min-images=1,checks=no"
    alone = tiny_run(**given | {"method": "discriminant,shrinkage=0.3"})
    assert run.summary["baseline_accuracy"] == alone.accuracy


def test_without_a_test_split_there_is_no_accuracy_and_no_baseline(capsys):
    data = write_tree(Path("d"), "apple", "pear", "unlabeled", count=10)
    given = {"dataset": data, "model": "logistic", "rounds": 1, "fraction_test": 0}
    run = tiny_run(**given, baseline="auto", report="yes", quiet=False)
    assert (run.accuracy, run.summary["accuracy_interval"]) == (None, None)
    assert not (run.path / "labels-only").exists()
    assert "unknown" in (run.path / "report.html").read_text()
    assert "No accuracy" in capsys.readouterr().out


def test_a_deployment_says_that_its_baseline_lacks_the_clients_labels():
    site = write_tree(Path("site"), "apple", "pear", "unlabeled", seed=1).absolute()
    given = {"dataset": folder(*CLASSES), "edges": 1, "baseline": "auto", "report": "yes"}
    run = deployed([None], [{"data": str(site)}], **given)
    assert (run.summary["baseline_method"], run.summary["examples"]) == ("labels-only", 20)
    assert fedflower.Run.load(run.path / "labels-only").metrics[0]["participants"] == []
    page = " ".join((run.path / "report.html").read_text().split())
    assert "with the cloud&#39;s labels alone" in page
    assert "with the clients' images and labels" in page


def test_without_a_test_split_early_stopping_works_and_what_needs_one_is_refused():
    data = write_tree(Path("d"), "apple", "pear", "unlabeled", count=10)
    given = {"dataset": data, "model": "logistic", "rounds": 1, "fraction_test": 0}
    summary = tiny_run(**given, early_stop=1, fraction_validation=0.3).summary
    assert (summary["split"], summary["best_round"], summary["test"]) == ("validation", 1, None)
    for key, value in (("baseline", "yes"), ("diagnostics", "edge-accuracy"), ("early_stop", 1)):
        with pytest.raises(InputError, match=rf"{key.replace('_', '-')} = .* validation"):
            tiny_run(**given | {key: value})


@pytest.mark.parametrize(("labels_at", "at_a_site"), [("both", 10), ("server", 0)])
def test_a_deployment_trains_on_the_labels_that_its_simulation_does(labels_at, at_a_site):
    data = write_tree(Path("d"), *SERVER, *SITES, *LOOSE, count=5).absolute()
    given = FROZEN | {"model": "backbone.py:Net", "rounds": 1, "num_labels": None, "edges": 1}
    given |= {"fraction_test": 0, "labels_at": labels_at, "cloud_momentum": 0}
    Path("backbone.py").write_text(BACKBONE)
    sites = [{"data": str(data / f"site{k}"), "model": given["model"]} for k in (1, 2)]
    real = deployed([0, 0], sites, **given, dataset=data / "server")
    simulated = tiny_run(**given, dataset=data, clients=2)
    held = np.load(simulated.path / "partition.npz")
    assert (len(held["server"]), len(held.get("labelled", ()))) == (10, 2 * at_a_site)
    ours, theirs = (load_file(run.path / "model.safetensors") for run in (real, simulated))
    assert all(np.allclose(ours[name], theirs[name], rtol=1e-3, atol=1e-4) for name in ours)
