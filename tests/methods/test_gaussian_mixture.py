from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fedflower import InputError
from fedflower.methods.gaussian_mixture import GaussianMixture, fit, responsibilities, sums_of
from tests.helpers import tiny_run

FROZEN = {"model": "mlp", "trainable": "head", "method": "gaussian-mixture", "server_steps": 0}
FROZEN |= {"pretrain_steps": 0, "edge_rounds": 1, "fraction_train": 1, "num_labels": 20}


def fitted(x, labels, classes, shrinkage):
    sums = sums_of(torch.tensor(x), torch.eye(classes)[labels])
    return fit(**sums, shrinkage=shrinkage)


def test_the_fit_is_scikit_learns_discriminant_analysis():
    labels = np.arange(300) % 3
    x = np.random.default_rng(0).normal(size=(300, 4)) + labels[:, None] * [1, 0, -1, 2] + 5
    weight, bias = fitted(x, labels, 3, 1e-12)
    theirs = LinearDiscriminantAnalysis(solver="lsqr").fit(x, labels).predict_proba(x)
    assert np.allclose((torch.tensor(x) @ weight.T + bias).softmax(1), theirs, atol=1e-6)


def test_shrinkage_and_a_class_that_nobody_has():
    # The means are 0 and 4, the variance within them 1 and in all 5: S = 1 + 0.2 * 5.
    weight, bias = fitted(np.array([[-1.0], [1], [3], [5]]), [0, 0, 1, 1], 3, 0.2)
    assert (weight[1] - weight[0]).item() == pytest.approx(4 / 2)
    assert (bias[1] - bias[0]).item() == pytest.approx(-4)
    assert bias[2] < -1000


def test_a_clients_class_shares_settle_its_doubtful_images():
    q = responsibilities(torch.tensor([[9.0, 0]] * 20 + [[0, 0.5]]))
    assert q[-1, 0] > 0.9


@pytest.mark.parametrize("labels_at", ["server", "clients"])
def test_unlabelled_digits_improve_the_head(labels_at):
    run = tiny_run(**FROZEN, labels_at=labels_at, rounds=5, partition="dirichlet,alpha=0.3")
    alone = {"method": "discriminant", "rounds": 1}
    assert run.accuracy > tiny_run(**FROZEN | alone).accuracy + 0.03
    assert run.metrics[-1]["pseudo_label_accuracy"] > 0.7


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"trainable": "all"}, "trainable = 'head'"),
        ({"model": "net.py:build"}, "with a bias"),
        ({"edge_rule": "net.py:private"}, "would pass the privacy wrapper"),
        ({"strategy": "grouped", "cloud_momentum": 0}, "use hierarchical"),
        ({"method": "gaussian-mixture,shrinkage=0"}, "from 1e-12"),
    ],
)
def test_what_it_cannot_do_is_refused(changes, words):
    Path("net.py").write_text(
        "from torch.nn import *\n"
        "from flwr.serverapp import strategy as s\n"
        "private = s.DifferentialPrivacyServerSideFixedClipping(s.FedAvg(), 1, 1, 3)\n"
        "build = lambda: Sequential(Flatten(), Linear(256, 9), Linear(9, 10, bias=False))"
    )
    with pytest.raises(InputError, match=words):
        tiny_run(**FROZEN | changes)


def test_a_robust_rule_is_warned_of(capsys):
    tiny_run(**FROZEN, rounds=1, edge_rule="median")
    assert "trims this method's class sums" in capsys.readouterr().err


@pytest.mark.parametrize("labels_at", ["server", "clients"])
def test_the_baseline_is_the_same_fit_without_the_unlabelled_images(labels_at):
    settings = FROZEN | {"labels_at": labels_at, "rounds": 2}
    alone = tiny_run(**settings | {"method": GaussianMixture(shrinkage=0.2).baseline})
    drowned = tiny_run(**settings | {"method": "gaussian-mixture,shrinkage=0.2,label-weight=1e6"})
    assert alone.summary["loss"] == pytest.approx(drowned.summary["loss"], rel=0.01)


@pytest.mark.parametrize("attack", ["sign-flip", "gaussian", "inner-product", "backdoor"])
def test_an_attack_reaches_the_head_through_the_sums(attack):
    honest, attacked = (tiny_run(**FROZEN, rounds=2, attack=each) for each in ("none", attack))
    assert attacked.summary["loss"] != honest.summary["loss"]
