import csv
import html
import json
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Message
from safetensors.numpy import load_file

import fedflower
from fedflower import InputError, RunError
from fedflower.callbacks.console import Console
from fedflower.cli.main import main
from fedflower.client import closing
from fedflower.deployment.client_host import ClientHost
from fedflower.runs.model import SavedModel
from fedflower.runs.report.pages import page_for
from fedflower.server import loop
from tests.deployment import threads
from tests.deployment.test_runs import photos
from tests.deployment.threads import deployed
from tests.ports import free_port

UNLABELLED = {"method": "consistency", "labels_at": "server"}
SUPERVISED = {"method": "supervised", "fraction_train": 1, "local_steps": 10, "edge_rounds": 1}


def table(path):
    with Path(path).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def sites_of(run):
    return json.loads((run.path / "sites.json").read_text())


def shown_by_status(run, capsys):
    capsys.readouterr()
    main(["status", str(run.path)])
    return capsys.readouterr().out


def text_of(run):
    return re.sub("<[^>]*>", " ", page_for([run]).decode())


def two_sites(behind=(0, 1), **settings):
    configs = [{"data": photos(name, 10, dark=0, red=220), "out": f"out-{name}"} for name in "ab"]
    cloud = photos("cloud", dark=3, red=210)
    return deployed(list(behind), configs, dataset=cloud, **SUPERVISED | settings)


def test_each_site_gets_the_model_and_its_predictions_and_says_how_it_does(capsys):
    run = two_sites()
    ours, theirs = load_file(run.path / "model.safetensors"), load_file("out-b/model.safetensors")
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
    assert not main(["predict", "out-a", str(Path("a").absolute()), "--out", "again.csv"])
    kept = table("out-a/predictions.csv")
    assert len(kept) == 20
    assert kept == sorted(table("again.csv"), key=lambda row: Path(row["path"]))
    assert fedflower.Run.load("out-a").predict("a") == run.predict("a")
    assert sites_of(run)["figures"]["client-1"] == {
        **{"predicted": [10, 10], "labelled": 20, "novel": None},
        **{"correct": 20, "examples": 20, "is_held_out": False},
    }
    log = capsys.readouterr().out
    assert "20 with a label (10 dark, 10 red), and 0 without" in log
    assert log.count("Round 2 of 2: took 10 training steps") == 2
    assert "100% on 20 trained labels, which flatters it" in log
    for shown in (shown_by_status(run, capsys), text_of(run)):
        assert "100% on 20 trained labels" in shown
        assert "dark 50%, red 50%" in shown
        assert "flatters the model" in shown


def test_a_site_is_told_which_of_its_labels_the_model_disagrees_with(capsys):
    configs = [{"data": photos(name, 10, dark=0, red=220)} for name in "ab"]
    wrong = next(Path("a/red").iterdir()).rename("a/dark/wrong.png")
    cloud = photos("cloud", dark=3, red=210)
    deployed([None, None], configs, dataset=cloud, **SUPERVISED | {"rounds": 4})
    [line] = [x for x in capsys.readouterr().err.splitlines() if "is labelled" in x]
    assert line.endswith(f"{wrong.absolute()} is labelled dark, and looks like red")


@pytest.mark.parametrize("unseen", [{"fraction_evaluate": 1}, UNLABELLED], ids=["test", "unused"])
def test_a_site_is_judged_on_labels_that_were_not_trained_on_if_it_has_any(unseen):
    run = two_sites((None, None), rounds=1, **unseen)
    figures = sites_of(run)["figures"]["client-0"]
    tested = run.metrics[-1].get("client_evaluation", {"num-examples": 40})["num-examples"] / 2
    assert (figures["is_held_out"], figures["examples"], figures["labelled"]) == (True, tested, 20)
    assert len(table("out-a/predictions.csv")) == 20


@pytest.mark.parametrize(
    ("behind", "protection"),
    [
        ((0, 1), {"privacy": "gaussian,clip=1,noise=1,delta=1e-5"}),
        ((None, None), {"secure_aggregation": "yes", "edges": 1}),
    ],
    ids=["privacy", "secure sums"],
)
def test_with_privacy_a_site_keeps_its_figures_and_its_errors(
    behind, protection, monkeypatch, capsys
):
    sent, answer = [], ClientHost.answer

    def recorded(host, message):
        reply = answer(host, message)
        sent.extend([dict(reply.content)] * closing.is_closing(message))
        return reply

    monkeypatch.setattr(ClientHost, "answer", recorded)
    Path("out-b").touch()
    run = two_sites(behind, rounds=1, **protection)
    assert sent == [{}, {}]
    assert sites_of(run) == {"round": 1, "figures": {}, "missed": {}}
    assert len(table("out-a/predictions.csv")) == 20
    out, err = capsys.readouterr()
    assert "These figures stay here, because of" in out
    assert "the final model is not kept: out = " in err
    for shown in (shown_by_status(run, capsys), text_of(run)):
        assert "are withheld" in shown
        assert "20 images" not in shown


@pytest.mark.parametrize(
    "behind",
    [[0, 0, 0, 1], pytest.param([None] * 4, marks=pytest.mark.slow)],
    ids=["edges", "direct"],
)
def test_sites_that_hang_fail_or_lie_at_the_end_cost_the_run_nothing(behind, monkeypatch, capsys):
    answer, release = ClientHost.answer, threading.Event()

    def faulty(host, message):
        if not closing.is_closing(message):
            return answer(host, message)
        number = message.content["config"]["party-id"]
        if number == 3:
            threads._one_at_a_time.release()
            release.wait(30)
            threads._one_at_a_time.acquire()
        if number == 1:
            raise RunError("<b>full\x1b[2J")
        if number == 2:
            return Message(closing.with_figures('{"predicted": [1e400]}'), reply_to=message)
        return answer(host, message)

    monkeypatch.setattr(ClientHost, "answer", faulty)
    monkeypatch.setattr(loop, "CLOSING_SECONDS", 1.0)
    monkeypatch.setattr(loop, "CLOSING_ROUNDS", 0)
    monkeypatch.setattr(Console, "on_run_end", lambda *_: release.set())
    run = deployed(behind, rounds=1)
    sites = sites_of(run)
    assert (run.summary["status"], list(sites["figures"])) == ("completed", ["client-0"])
    assert sites["missed"]["client-3"] == "no reply within 1 s"
    assert "client-2 sent impossible figures" in capsys.readouterr().err
    shown, page = shown_by_status(run, capsys), page_for([run]).decode()
    assert "client-1 may not have the final model: <b>full" in shown
    assert "&lt;b&gt;full" in page
    assert "\x1b" not in shown + page


def test_a_refused_site_and_a_class_that_the_run_lacks_are_shown_with_the_result(capsys):
    port, given = free_port(), {"dataset": photos("cloud", dark=3, red=210), "clients": 1}
    cloud = threads.cloud(port, **given, **SUPERVISED, edges=1, rounds=1, report="yes")
    with pytest.raises(InputError):
        threads.client(7, port).result(30)
    threads.client(0, port, data=photos("a", dark=0, **{"<moss>": 99}))
    run = cloud.result(60)
    for shown in (shown_by_status(run, capsys), html.unescape(text_of(run))):
        assert re.search(r"client-7 +was refused: the run has max-clients = 1", shown)
        assert "has labels of classes that the run lacks: <moss>" in shown
    page = (run.path / "report.html").read_text()
    assert "was refused" in page
    assert not re.search("(partition|workers|attack) = ", page)


def test_a_cloud_that_stops_after_its_last_round_sends_the_model_when_resumed(monkeypatch, capsys):
    port = free_port()
    nodes = [threads.client(k, port, out=f"out-{k}") for k in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(closing, "send", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            threads.cloud(port, clients=2, rounds=1, out="run").result(60)
    assert not Path("out-0").exists()
    run = fedflower.resume("run", quiet=True)
    assert [node.result(30) for node in nodes] == [None, None]
    assert sum(each["predicted"] != [] for each in sites_of(run)["figures"].values()) == 2
    assert SavedModel("out-1", None, "cpu").classes == run.summary["classes"]
    for command in ("status", "report", "resume", "evaluate"):
        with pytest.raises(SystemExit):
            main([command, "out-1"])
        assert "is a site's folder" in capsys.readouterr().err
