from pathlib import Path

import numpy as np
import pytest

import fedflower
from fedflower import InputError
from fedflower.faults.speeds import lognormal
from tests.helpers import model_bytes, tiny_run

UNEQUAL = {"model": "logistic", "fraction_train": 1, "client_speeds": "lognormal,sigma=1"}
MIXTURE = {
    "model": "timm,name=test_vit,weights=none",
    "image_size": 32,
    "trainable": "head",
    "method": "gaussian-mixture",
}
WRAPPER = "wrapper.py:rule"
CODE = """
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
rule = DifferentialPrivacyServerSideFixedClipping(FedAvg(), 1, 1, 3)
"""


def test_speeds_change_a_synchronous_runs_time_and_not_its_model():
    settings = UNEQUAL | {"rounds": 1, "method": "supervised"}
    slow, equal = tiny_run(**settings), tiny_run(**settings | {"client_speeds": "equal"})
    assert model_bytes(slow.path) == model_bytes(equal.path)
    slowest = lognormal(6, 0, sigma=1).max()
    assert slow.summary["simulated_time"] == pytest.approx(2 * slowest * (2 * 2 + 33) + 330)
    assert np.log(lognormal(10**4, 0, sigma=0.6)).std() == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"schedule": "over-select", "method": "label-shift", "fraction_dropouts": 0.2},
        {"schedule": "buffered,size=1", "client_compression": "sparsify"},
        {"schedule": "buffered,size=2", "fraction_stragglers": 0.1, "deadline": 200},
        {"schedule": "buffered,size=2", "attack": "alie", "edge_rule": "centred-clipping"},
    ],
    ids=["statistics", "compressed", "stragglers", "attacked"],
)
def test_a_resume_repeats_a_run_whose_clients_are_still_at_work(settings):
    settings = UNEQUAL | settings | {"lr_schedule": "constant", "cloud_delay": 1}
    straight = tiny_run(**settings)
    tiny_run(**settings, rounds=2, out="a")
    resumed = fedflower.resume("a", rounds=4, quiet=True)
    assert model_bytes("a") == model_bytes(straight.path)
    for ours, theirs in zip(resumed.metrics[2:], straight.metrics[2:], strict=True):
        assert ours | {"seconds": 0} == theirs | {"seconds": 0}
    if "buffered" in settings["schedule"]:
        first = [x for x in resumed.metrics[2]["participants"] if x["edge_round"]]
        assert any(x["metrics"]["staleness"] >= x["edge_round"] for x in first)


def test_the_last_round_names_the_clients_that_were_always_too_slow():
    run = tiny_run(**UNEQUAL, schedule="over-select", rounds=2)
    first, second = lognormal(6, 0, sigma=1).reshape(2, 3).argmax(axis=1)
    assert run.metrics[0]["notes"] == []
    assert f"nothing from client-{first}, client-{3 + second}," in run.metrics[1]["notes"][0]


def test_a_client_whose_replies_fail_is_not_said_to_be_slow():
    run = tiny_run(
        **UNEQUAL, schedule="over-select", rounds=1, attack="nan", fraction_attackers=0.2
    )
    [bad] = {each["party"] for each in run.metrics[0]["dropped"]}
    [note] = [note for note in run.metrics[0]["notes"] if bad in note]
    assert note.startswith(f"the model has learnt nothing from {bad}, whose training failed")


def test_a_run_that_stops_early_names_them_too(capsys):
    settings = {"method": "supervised", "rounds": 30, "early_stop": 1, "fraction_validation": 0.2}
    run = tiny_run(**UNEQUAL, **settings, schedule="over-select")
    assert run.summary["stopped_early"]
    assert "learnt nothing from client-" in run.metrics[-1]["notes"][0]
    assert capsys.readouterr().err.count("learnt nothing from client-") == 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"privacy": "gaussian,clip=1,noise=1,delta=1e-5"}, "who answers first depends on"),
        ({"secure_aggregation": "yes"}, "could choose their group"),
        ({"strategy": "grouped"}, "only the edges of hierarchical"),
        ({"method": "label-shift"}, "answer one round's broadcast"),
        (MIXTURE | {"schedule": "over-select"}, "would lack the slow clients' labels"),
        ({"edge_rule": WRAPPER}, "wrapper's epsilon does not cover"),
        ({"privacy": "image,epsilon=8,delta=1e-5"} | MIXTURE, "who answers first depends on"),
        ({"edge_rule": "trimmed-mean"}, "Use size=3 or more"),
        ({"schedule": "buffered,size=4"}, "Use size=3 or less"),
        ({"schedule": "buffered"}, "needs the option size"),
        ({"schedule": "buffered,size=0"}, "size"),
        ({"schedule": "over-select,extra=0"}, "extra must be from"),
        ({"client_speeds": "lognormal,sigma=-1"}, "sigma must be from"),
    ],
)
def test_refusals(settings, reason):
    Path("wrapper.py").write_text(CODE)
    with pytest.raises(InputError, match=reason):
        tiny_run(**UNEQUAL | {"schedule": "buffered,size=2"} | settings)
