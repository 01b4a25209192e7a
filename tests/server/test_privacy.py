"""A private run's accounting, what it refuses and withholds, and its noise in a deployment."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest

import fedflower
from fedflower import InputError, Run, client_app
from fedflower.config.privacy import Gaussian
from fedflower.runs.report.pages import page_for
from fedflower.server.privacy import epsilon_of
from tests.deployment import threads
from tests.helpers import model_bytes, tiny_run
from tests.ports import free_port

pytest.importorskip("dp_accounting", reason="it needs the privacy extra")

PRIVACY = "gaussian,clip=1,noise=10,delta=1e-5"
PRIVATE = {"method": "supervised", "model": "logistic", "privacy": PRIVACY, "fraction_train": 1}
PRIVATE |= {"edge_rounds": 1, "lr_schedule": "constant"}
WRAPPER = (
    "from flwr.serverapp import strategy as s\n"
    "rule = s.DifferentialPrivacyServerSideFixedClipping(s.FedAvg(), 1, 1, 2)\n"
)


def epsilon(releases):
    return epsilon_of(Gaussian(clip=1, noise=10, delta=1e-5), releases)


def private_run(**changes):
    return tiny_run(**PRIVATE | changes)


@pytest.mark.parametrize(("over_sensitivity", "rounds", "known"), [(1, 1, 4.729), (5, 5, 1.914)])
def test_epsilon_is_the_gaussian_mechanisms_at_twice_the_clip(over_sensitivity, rounds, known):
    run = private_run(
        privacy=f"gaussian,clip=3,noise={2 * over_sensitivity},delta=1e-5", rounds=rounds
    )
    assert run.summary["epsilon"] == run.metrics[-1]["epsilon"] == pytest.approx(known, abs=5e-4)


def test_epsilon_is_shown_and_a_simulations_noise_is_secret(capsys):
    run = private_run(rounds=5, quiet=False)
    shown = capsys.readouterr().out
    assert "at most 1.92 for each client" in shown
    assert ", epsilon 1.92" in shown
    assert "Privacy spent: epsilon 1.92 at delta 1e-05" in shown
    assert b"<b>1.92</b>epsilon, at delta 1e-05" in page_for([run])
    assert model_bytes(run.path) != model_bytes(private_run(rounds=5).path)
    assert tiny_run(rounds=1, model="logistic").summary["epsilon"] is None


def test_repeatable_noise_survives_a_resume_and_claims_no_epsilon(capsys):
    given = {"privacy": f"{PRIVACY},repeatable=yes"}
    whole = private_run(**given, rounds=3, quiet=False)
    assert "none is claimed" in (shown := capsys.readouterr().out)
    assert "epsilon" not in shown
    assert {whole.summary["epsilon"], *(line["epsilon"] for line in whole.metrics)} == {None}
    assert b"epsilon" not in page_for([whole]).lower().replace(b"max-epsilon", b"")
    resumed = fedflower.resume(private_run(**given, rounds=1).path, rounds=3, quiet=True)
    assert model_bytes(resumed.path) == model_bytes(whole.path)


def test_statistics_are_a_second_release_and_no_pseudo_label_is_checked():
    Path("bounded.py").write_text(
        "from fedflower.methods.label_shift import LabelShift\n"
        "class Bounded(LabelShift):\n    statistics_norm = 1.0\n"
    )
    run = private_run(method="bounded.py:Bounded", rounds=2)
    assert run.summary["epsilon"] == epsilon(4)
    assert [line["pseudo_label_accuracy"] for line in run.metrics] == [None, None]


def test_with_sampling_epsilon_is_that_of_the_client_that_trained_most(monkeypatch):
    trained, task = Counter(), client_app.Task
    monkeypatch.setattr(client_app, "Task", lambda k, *rest: trained.update([k]) or task(k, *rest))
    run = private_run(clients=20, fraction_train=0.2, edge_rounds=2, rounds=5)
    counted = json.loads((run.path / "privacy.json").read_text())["releases"]
    assert counted == {f"client-{k}": times for k, times in trained.items()}
    assert run.summary["epsilon"] == epsilon(max(trained.values())) < epsilon(10)


def test_a_resume_keeps_the_budget_and_a_repeated_round_spends_again():
    path = private_run(rounds=2).path
    assert fedflower.resume(path, rounds=3, quiet=True).summary["epsilon"] == epsilon(3)
    max((path / "checkpoints").glob("round-*")).unlink()
    resumed = fedflower.resume(path, rounds=4, quiet=True)
    assert [line["epsilon"] for line in resumed.metrics] == list(map(epsilon, (1, 2, 4, 5)))
    (path / "privacy.json").unlink()
    with pytest.raises(InputError, match="has spent is unknown"):
        fedflower.resume(path, rounds=5, quiet=True)


def test_counts_from_an_earlier_round_are_refused():
    ledger = private_run(rounds=1).path / "privacy.json"
    earlier = ledger.read_bytes()
    fedflower.resume(ledger.parent, rounds=2, quiet=True)
    ledger.write_bytes(earlier)
    with pytest.raises(InputError, match="older than the run"):
        fedflower.resume(ledger.parent, rounds=3, quiet=True)


def test_a_round_that_is_cut_short_is_paid_for(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("strategies.tier.privacy.PrivateAggregator.finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            private_run(rounds=1, out="cut")
    assert Run.load("cut").summary["epsilon"] == epsilon(1)
    ledger = Path("cut/privacy.json").rename("aside.json")
    with pytest.raises(InputError, match="has spent is unknown"):
        fedflower.resume("cut", quiet=True)
    ledger.rename("cut/privacy.json")
    assert fedflower.resume("cut", quiet=True).summary["epsilon"] == epsilon(2)


def test_while_clients_train_no_file_states_less_than_is_spent(monkeypatch):
    path, task, seen = private_run(rounds=1, report="yes").path, client_app.Task, set()

    def look(client, server_round, *rest):
        stated = json.loads((path / "summary.json").read_text())["epsilon"]
        seen.add((server_round, stated, (path / "report.html").exists()))
        return task(client, server_round, *rest)

    assert (path / "report.html").exists()
    monkeypatch.setattr(client_app, "Task", look)
    fedflower.resume(path, rounds=3, quiet=True)
    assert seen == {(2, epsilon(2), False), (3, epsilon(3), False)}


def test_max_epsilon_ends_the_run_in_good_order_and_no_resume_passes_it(capsys):
    run = private_run(privacy=f"{PRIVACY},max-epsilon=2", rounds=9, quiet=False)
    assert "one more round could pass max-epsilon" in capsys.readouterr().out
    for summary in (run.summary, fedflower.resume(run.path, rounds=20, quiet=True).summary):
        assert (summary["status"], summary["round"]) == ("completed", 5)
        assert summary["epsilon"] == epsilon(5) < 2 < epsilon(6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"edge_rule": "median"}, "clipped mean alone"),
        ({"preset": "robust"}, "clipped mean alone"),
        ({"strategy": "grouped"}, "only its edges"),
        ({"edge_quorum": 2}, "how many clients replied"),
        ({"fraction_evaluate": 0.5}, "clients' accuracies"),
        ({"diagnostics": "diversity"}, "without noise"),
        (
            {"method": "gaussian-mixture", "model": "mlp,hidden=8", "trainable": "head"},
            "declares no statistics_norm",
        ),
        ({"method": "label-shift"}, "label-shift,align=0"),
        ({"model": "cnn,norm=batch"}, "BatchNorm's statistics"),
        ({"method": "alternate", "labels_at": "clients", "baseline": "yes"}, "second budget"),
        ({"privacy": f"{PRIVACY},max-epsilon=0.1"}, "one cloud round costs"),
        ({"privacy": "gaussian,clip=1,noise=0,delta=1e-5"}, "noise must be from"),
        ({"privacy": "gaussian,clip=1,noise=1,delta=1"}, "delta must be"),
        ({"privacy": "gaussian,clip=1,noise=1,delta=0.5"}, "exposed outright"),
        ({"model": "mlp,hidden=8", "trainable": "head", "send_frozen": "yes"}, "would get noise"),
        ({"privacy": "gaussian,clip=1,noise=1"}, "needs the option delta"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        private_run(**settings)
    assert not Path("runs").exists()


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    epsilon_of.cache_clear()
    with pytest.raises(InputError, match=r"fedflower\[privacy\]"):
        private_run()


def test_a_robust_cloud_an_adaptive_attack_and_the_servers_own_statistics_go_with_privacy():
    given = {"method": "alternate,threshold=0", "model": "cnn,width=4,norm=static-batch"}
    run = private_run(**given, cloud_rule="median", attack="optimal-alie", baseline="yes", rounds=1)
    assert (run.summary["epsilon"], run.summary["baseline_accuracy"] > 0) == (epsilon(1), True)


def test_a_wrapper_is_told_of_its_buffers(capsys):
    Path("dp.py").write_text(WRAPPER)
    tiny_run(edge_rule="dp.py:rule", model="cnn,width=4,norm=batch", rounds=1)
    warned = capsys.readouterr().err
    assert "neither clips the model's buffers" in warned


@pytest.mark.parametrize("behind", [[0, 0], [None, None]], ids=["real edge", "no real edge"])
def test_two_deployments_with_one_seed_get_different_noise_and_see_no_client(behind):
    first, second = (threads.deployed(behind, **PRIVATE, edges=1, rounds=1) for _ in range(2))
    assert model_bytes(first.path) != model_bytes(second.path)
    assert first.summary["epsilon"] == epsilon(1)
    [line] = first.metrics
    assert [
        (each["party"], each["examples"], each["metrics"]) for each in line["participants"]
    ] == [("edge-0", 2, {})]
    members = fedflower.runs.deployment.Deployment.load(first.path).members
    assert [member.size for member in members] == [None, None]


def test_an_unfit_clients_file_names_stay_at_its_edge(capsys):
    port, below = free_port(), free_port()
    threads.edge(0, port, below)
    threads.client(0, below)
    threads.client(1, below, data="a-patients-name")
    run = threads.cloud(port, **PRIVATE, clients=2, min_clients=1, edges=1, rounds=30).result(120)
    assert "client-1 cannot take part" in (log := "".join(capsys.readouterr()))
    assert "a-patients-name" in log
    assert "only its edge's log says why" in (run.path / "status.json").read_text()
    assert not any("patients" in file.read_text() for file in run.path.glob("*.json*"))


def test_two_deployments_with_one_seed_get_different_noise_from_a_wrapper():
    Path("dp.py").write_text(WRAPPER)
    given = PRIVATE | {"privacy": "none", "edge_rule": "dp.py:rule", "edges": 1, "rounds": 1}
    first, second = (threads.deployed([0, 0], rule="dp.py:rule", **given) for _ in range(2))
    assert model_bytes(first.path) != model_bytes(second.path)
