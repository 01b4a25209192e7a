"""A class that only a site has labels of, and the record of the sites that are refused."""

import json
from pathlib import Path

import pytest

import fedflower
from fedflower import InputError
from fedflower.config.resolution import resolve
from fedflower.data.dataset import UNLABELLED
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import load_share
from fedflower.deployment import registrar
from fedflower.deployment.cloud_data import allocate_at_cloud
from fedflower.deployment.discovery import ClientList
from fedflower.deployment.notices import Notices
from fedflower.experiment.allocation import allocate
from fedflower.experiment.components import Experiment
from fedflower.runs.deployment import Deployment, Registration
from fedflower.runs.model import SavedModel
from fedflower.runs.status import Status
from fedflower.server.trainer import ServerTrainer
from tests.data.samples import write_tree
from tests.deployment import threads
from tests.deployment.test_runs import answer, told
from tests.engines.grpc.peers import until
from tests.ports import free_port

GIVEN = {"fraction_test": 0, "fraction_train": 1, "edges": 1, "rounds": 1, "edge_rounds": 1}
PRIVATE = {"privacy": "gaussian,clip=1,noise=1,delta=1e-5"}


def files(name, *folders):
    return str(write_tree(Path(name), *folders, count=5, seed=1000 * len(name)).absolute())


def test_a_site_takes_part_without_its_own_class_and_both_are_told(capsys):
    sites = [{"data": files("a", "apple", "moss")}, {"data": files("bb", "moss")}]
    office = files("office", "apple", "pear")
    run = threads.deployed([0, 0], sites, **GIVEN, dataset=office, method="supervised")
    assert run.summary["classes"] == ["apple", "pear"]
    [line] = run.metrics
    assert (line["participants"][0]["examples"], line["dropped"]) == (5, [])
    assert [each["party"] for each in line["abstained"]] == ["client-1"]
    assert [list(x.other_classes) for x in Deployment.load(run.path).members] == [["moss"]] * 2
    log = "".join(capsys.readouterr())
    assert log.count("client-0 takes part without its labels of 'moss'") == 1
    assert "the run has no class 'moss' (5)" in log


def test_a_class_that_the_operator_names_is_learnt_also_after_a_resume():
    port, sites = free_port(), [files("a", "apple", "pear"), files("bb", "apple", "moss")]
    given = GIVEN | {"dataset": files("office", "apple", "pear"), "classes": "moss", "clients": 2}
    nodes = [threads.client(k, port, data=data) for k, data in enumerate(sites)]
    run = threads.cloud(port, **given, lr_schedule="constant", local_steps=10).result(60)
    assert not any(node.result(30) for node in nodes)
    nodes = [threads.client(k, port, data=data) for k, data in enumerate(sites)]
    run = fedflower.resume(run.path, rounds=2, quiet=True)
    assert not any(node.result(30) for node in nodes)
    assert run.summary["classes"] == ["apple", "moss", "pear"]
    assert not any(each.other_classes for each in Deployment.load(run.path).members)
    new = files("new", "apple", "moss", "pear")
    images = [Path(new, name, "0.png") for name in run.summary["classes"]]
    predicted = SavedModel(run.path, None, "cpu").predict(images)
    assert [each[1] for each in predicted] == run.summary["classes"]


def test_named_classes_join_the_clouds_own_and_a_simulation_needs_their_labels():
    given = {"dataset": files("office", "apple"), "classes": 'apple, "moss, wet"'}
    assert allocate_at_cloud(resolve(given))[1].classes == ("apple", "moss, wet")
    with pytest.raises(InputError, match="'Apple' looks like another spelling of 'apple'"):
        allocate_at_cloud(resolve(given | {"classes": "Apple"}))
    with pytest.raises(InputError, match="no image has the class 'moss, wet'"):
        allocate(resolve(given))
    files("office", "unlabeled", "moss, wet")
    assert allocate(resolve(given))[1].classes == ("apple", "moss, wet")


def test_the_servers_steps_leave_a_class_alone_that_only_clients_have():
    given = {"dataset": files("office", "apple", "pear"), "classes": "moss", "model": "logistic"}
    trainer = ServerTrainer(Experiment(resolve(given | {"weight-decay": 0}), allocate_at_cloud))
    before, after = trainer.weights(), trainer.first_model()
    [name] = [name for name in before if name.endswith("weight")]
    assert (before[name] != after[name]).any(axis=1).tolist() == [True, False, True]


def test_a_held_out_image_of_another_class_is_not_trained_on():
    data = files("a", "train/apple", "train/moss", "test/apple", "test/moss")
    share = load_share(Path(data), Reading(classes=("apple", "pear")), 0)
    assert (len(share.train), len(share.test)) == (10, 5)
    assert share.train.labels[share.other_classes["moss"]].tolist() == [UNLABELLED] * 5


@pytest.mark.parametrize(
    ("given", "said"), [(PRIVATE, ()), ({"secure_aggregation": "yes"}, ("?",))]
)
def test_with_privacy_or_secure_sums_no_name_leaves_a_site(given, said, capsys):
    given = GIVEN | given | {"dataset": files("office", "apple", "pear")}
    reply = answer(told(**given), data=files("a", "apple", "moss"))
    assert ClientList.of(reply).registrations == [Registration(0, None, None, said)]
    assert "moss" not in str(reply.content)
    Path("a/moss/secret.png").write_text("damaged")
    Path("a/moss/0.png").unlink()
    with pytest.raises(fedflower.RunError, match=r"only its own log says why\.$"):
        answer(told(**given), data=str(Path("a").absolute()))
    assert "secret.png" in "".join(capsys.readouterr())


def test_a_late_joiners_classes_are_told_once_as_text():
    said, listed = [], ClientList(ready=[{"id": 3, "other_classes": ["\x1b[2J$(x)", "a,b"] * 50}])
    notices, [late] = Notices(Status(), said.append), listed.registrations
    for found in ({}, {3: late}, {3: late}):
        notices.update(found, {}, begun=True)
    [line] = said
    assert (len(late.other_classes), "\x1b" in line) == (20, False)
    assert """ '\\x1b[2J$(x),"a,b",""" in line


def test_every_refusal_stays_in_the_clouds_record(monkeypatch):
    monkeypatch.setattr(registrar, "RETRY_SECONDS", 0)  # as if each round were long
    port, below = free_port(), free_port()
    cloud = threads.cloud(port, **GIVEN, clients=2, out="a")
    threads.edge(0, port, below)
    unfit = [
        threads.edge(1, port, free_port()),
        threads.client(0, below, model="cnn"),
        threads.client(1, below, model="cnn"),
        threads.client(2, below),
    ]

    def refused():
        nodes = json.loads(Path("a/status.json").read_text())["nodes"]
        return {name: (x["state"], x["refused"]) for name, x in nodes.items() if x["refused"]}

    assert all(isinstance(node.exception(30), InputError) for node in unfit)
    until(lambda: Path("a/status.json").exists() and len(refused()) == 4)
    assert refused()["client-0"] == ("unfit", "model = 'cnn', but the cloud's is logistic.")
    for k in range(2):
        threads.client(k, below)
    cloud.result(60)
    assert refused() == {
        "edge-1": ("unfit", "the run has edges = 1, so ids end at 0"),
        "client-2": ("unfit", "the run has max-clients = 2, so ids end at 1"),
    }
