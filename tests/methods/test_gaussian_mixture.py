from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fedflower import InputError, RunError
from fedflower.faults.attacks import ATTACKS
from fedflower.learning.novelty import Novelty
from fedflower.methods import build_method
from fedflower.methods.base import LocalData
from fedflower.methods.gaussian_mixture import GaussianMixture
from fedflower.methods.mixture import survey
from fedflower.methods.mixture.blurring import with_neighbours
from fedflower.methods.pseudo_labels import responsibilities
from tests.helpers import tiny_run
from tests.methods.features import SIZE, Federation, site

FROZEN = {"model": "mlp", "trainable": "head", "method": "gaussian-mixture", "server_steps": 0}
FROZEN |= {"pretrain_steps": 0, "edge_rounds": 1, "fraction_train": 1, "num_labels": 20}


def fitted(x, labels, classes, shrinkage):
    sums = survey.sums(torch.tensor(x), torch.eye(classes).double()[labels])
    return survey.discriminant(survey.moments(sums, {}), shrinkage)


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


def test_a_robust_rule_costs_nothing_and_products_are_sent_once():
    settings = FROZEN | {"partition": "dirichlet,alpha=0.1", "rounds": 3}
    plain, robust = (tiny_run(**settings, edge_rule=rule) for rule in ("weighted-mean", "median"))
    assert robust.summary["loss"] == plain.summary["loss"]
    first, *later = (line["bytes"]["client_to_edge"] for line in plain.metrics)
    assert max(later) < first / 3


def trained(seed=0, images=300, **options):
    rng = np.random.default_rng(seed)
    return Federation(GaussianMixture(**options), [site(rng, images) for _ in range(3)]).run()


def test_images_of_another_kind_are_novel_counted_and_left_out():
    run = trained()
    novelty, foreign = Novelty.of(run.state), 3 * torch.randn(30, SIZE) + 5
    assert 0.002 < (novelty(run.test) > 1).float().mean() < 0.05
    assert (novelty(foreign) > 1).all()
    data = run.sites[0]
    before, novel = run.sums_of(data), run.objective.metrics()["novel"]
    after = run.sums_of(
        LocalData(torch.cat([data.unlabelled, foreign]), data.labelled, data.labels)
    )
    assert run.objective.metrics()["novel"] == novel + 30
    assert np.allclose(before["residuals"], after["residuals"], atol=1e-3)


def test_images_of_another_kind_stay_out_though_the_survey_has_seen_them():
    rng = np.random.default_rng(0)
    data = site(rng, 300)
    foreign = torch.tensor(rng.normal(size=(30, SIZE)) + 5 + 2 * rng.normal(size=SIZE)).float()
    mixed = LocalData(torch.cat([data.unlabelled, foreign]), data.labelled, data.labels)
    run = Federation(GaussianMixture(), [mixed, site(rng, 300)]).run(8)
    run.sums_of(mixed)
    assert run.objective.pseudo_labels()[0].max() < 300


def test_with_many_labels_confidence_matches_accuracy():
    rng = np.random.default_rng(0)
    members = [site(rng, labels=np.arange(100) % 4) for _ in range(3)]
    run = Federation(GaussianMixture(), members).run()
    confidence = run.head(run.test).softmax(dim=1).amax(dim=1).mean().item()
    assert confidence == pytest.approx(run.accuracy(), abs=0.04)


def test_no_sum_is_of_one_image():
    run, rng = trained(), np.random.default_rng(1)
    most, lone = site(rng, 40, classes=[0]), run.test[1:2]
    sums = run.sums_of(LocalData(torch.cat([most.unlabelled, lone]), most.labelled, most.labels))
    assert sums["counts"][0] > 30
    assert not sums["residuals"][1].any()
    run.sums_of(site(rng, 2))
    assert run.objective.size == 0


def test_a_lone_label_is_spread_over_its_neighbours_or_left_out():
    features = torch.tensor([[0.0], [1], [2], [9], [10]])
    given = torch.zeros(5, 2).index_put((torch.tensor([0, 4]), torch.arange(2)), torch.ones(2))
    spread = with_neighbours(given, features, 3)
    assert spread[:, 0].tolist() == pytest.approx([1 / 3] * 3 + [0] * 2)
    assert not spread[:, 1].any()
    assert torch.equal(with_neighbours(given, features, 1), given)


def test_a_run_in_which_no_label_may_leave_says_so():
    members = [site(np.random.default_rng(k), 0, labels=[0, 1, 2, 3]) for k in range(3)]
    with pytest.raises(RunError, match="min-images=1"):
        Federation(GaussianMixture(), members, labels=[]).run(1)


def test_the_baseline_loses_nothing_by_where_its_labels_are():
    rng, method = np.random.default_rng(0), GaussianMixture().baseline
    data = site(rng, labels=[0, 1, 2, 3, 3])
    parts = [LocalData(data.unlabelled, data.labelled[[k]], data.labels[[k]]) for k in range(5)]
    run = Federation(build_method(method), [], labels=[])
    sent = list(map(run.sums_of, parts))
    total = {name: torch.tensor(sum(each[name] for each in sent)) for name in sent[0]}
    run.method.update_server_state({}, total, 5)
    weight, _ = fitted(data.labelled.double().numpy(), data.labels, 4, 0.5)
    assert torch.allclose(run.head.weight.double(), weight, atol=1e-3)


@pytest.mark.parametrize("attack", sorted(ATTACKS.keys() - {"none"}))
def test_every_attack_reaches_the_sums(attack):
    settings = FROZEN | {"model": "mlp,hidden=16", "method": "gaussian-mixture,checks=no"}
    honest, attacked = (tiny_run(**settings, rounds=2, attack=each) for each in ("none", attack))
    assert attacked.summary["loss"] != honest.summary["loss"]


def test_suspects_reach_the_summary_from_an_edge_of_three():
    run = tiny_run(**FROZEN, rounds=2, attack="inflate-count")
    assert len(run.summary["suspects"]) == 1
    assert "times the median number of images" in str(run.summary["suspects"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"attack": "swap-labels,first=1"}, "two classes"),
        ({"attack": "swap-labels,second=10"}, "from 0 to 9"),
        ({"attack": "optimal-statistics", "method": "supervised"}, "sends no statistics"),
    ],
)
def test_an_attack_that_could_do_nothing_is_refused(changes, words):
    with pytest.raises(InputError, match=words):
        tiny_run(**FROZEN | changes)
