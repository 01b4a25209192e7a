"""The attacks that adapt, the backdoor, and what a run says of its sampling."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvgM, FedMedian
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

import fedflower
from fedflower import InputError
from fedflower.faults.adaptive import Mimic, MinMax, OptimalAlie, OptimalInnerProduct
from fedflower.faults.backdoor import Backdoor, patched
from fedflower.runs.report.pages import page_for
from strategies import Bucketing, CentredClipping, Krum, Median, TrimmedMean
from tests.faults.test_attacks import attacked
from tests.helpers import model_bytes, tiny_run

SEEDS = st.integers(0, 2**32 - 1)
LIGHT = {"method": "supervised", "model": "logistic", "augment": "none", "cloud_momentum": 0}


def honest_updates(seed):
    return np.random.default_rng(seed).normal(0.3, 1, (8, 20))


def against(rule, honest):
    return lambda sent: rule([*honest, sent, sent], [1] * 10)


@pytest.mark.parametrize(
    ("attack", "mean"),
    [
        ("optimal-alie,limit=9", (1 + 3 - 7) / 3),  # the honest mean is 2, and their deviation 1
        ("optimal-inner-product,limit=5", (1 + 3 - 10) / 3),
        ("optimal-inner-product,limit=5+inflate-count,factor=2", (1 + 3 - 20) / 4),
        ("min-max", (1 + 3 + 1) / 3),  # 1 is as far from 3 as the honest ones are apart
    ],
)
def test_each_attack_by_hand_against_a_mean(attack, mean):
    assert attacked(attack) == pytest.approx(mean, abs=1e-6)


@pytest.mark.parametrize("rule", [Median(), FedMedian()])
def test_the_search_meets_the_real_rule_of_an_edge_or_of_the_cloud(rule):
    assert attacked("optimal-inner-product", edge_rule=rule) == 1
    assert attacked("optimal-inner-product", bad=(), edges=3, cloud_rule=rule) == 1


def test_the_search_stops_short_of_where_a_rule_rejects_the_update():
    def within_ten(updates, counts):
        return np.mean([update for update in updates if abs(update[0]) <= 10], axis=0)

    assert -2 <= attacked("optimal-inner-product", edge_rule=within_ten) < -1.7  # at best, -10


def test_optimal_alie_tries_both_signs():
    def upwards_only(updates, counts):
        return np.maximum(np.mean(updates, axis=0), 2)

    assert attacked("optimal-alie,limit=9", edge_rule=upwards_only) == (1 + 3 + 11) / 3


@pytest.mark.parametrize(
    "rule", [CentredClipping(radius=1), Bucketing() + Median(), FedAvgM(server_momentum=0.9)]
)
def test_the_search_leaves_a_rules_state_alone(rule):
    tiny = "limit=1e-9"  # whichever strength wins, the attacker sends about 0
    fixed = attacked("inner-product,scale=0", edge_rule=rule, edge_rounds=3)
    searched = attacked(f"optimal-inner-product,{tiny}", edge_rule=rule, edge_rounds=3)
    assert searched == pytest.approx(fixed, abs=1e-5)


@given(SEEDS, st.sampled_from([TrimmedMean(count=2), Krum(f=2, keep=None)]))
def test_an_optimal_attack_moves_the_rule_as_far_as_a_fixed_one(seed, rule):
    honest = honest_updates(seed)
    mean, outcome = honest.mean(axis=0), against(rule, honest)
    for attack, way in ((OptimalAlie(), honest.std(axis=0)), (OptimalInnerProduct(), None)):
        fixed = [-k * mean if way is None else mean - k * way for k in (0.5, 1, 2, 4)]
        found, *others = (
            np.linalg.norm(outcome(sent) - mean) for sent in (attack.craft(honest, outcome), *fixed)
        )
        assert found >= max(others)


@given(SEEDS)
def test_min_max_ends_one_honest_diameter_from_the_furthest_honest_update(seed):
    honest = honest_updates(seed)
    sent = MinMax().craft(honest, None)
    assert np.linalg.norm(honest - sent, axis=1).max() == pytest.approx(pdist(honest).max())
    assert (sent < honest.mean(axis=0)).all()
    assert (MinMax().craft(honest[:1], None) == honest[0]).all()


@given(SEEDS)
def test_mimic_copies_the_update_furthest_along_the_top_principal_direction(seed):
    offsets = (honest := honest_updates(seed)) - honest.mean(axis=0)
    furthest = np.abs(offsets @ np.linalg.svd(offsets)[2][0]).argmax()
    assert (Mimic().craft(honest, None) == honest[furthest]).all()


@pytest.mark.parametrize("strategy", ["grouped", "flwr.serverapp.strategy:FedMedian"])
def test_an_adaptive_attack_reaches_the_other_strategies(strategy):
    given = LIGHT | {"strategy": strategy, "rounds": 1, "fraction_train": 1}
    clean, hit = (tiny_run(**given, attack=attack) for attack in ("none", "optimal-alie"))
    assert hit.summary["loss"] > clean.summary["loss"]


def test_a_backdoor_patches_and_relabels_its_share():
    images, labels = np.zeros((10, 1, 28, 28), np.uint8), np.ones(10, np.int64)
    assert np.argwhere(patched(images)[0, 0])[[0, -1]].tolist() == [[22, 22], [25, 25]]
    attack = Backdoor(target=7, share=0.5, scale=3)
    held, targets = attack.poisoned(images, labels, images[:4], np.random.default_rng(0))
    assert (held.any(axis=(1, 2, 3)) == (targets == 7)).all()
    assert (len(held), (targets == 7).sum(), images.any(), labels.sum()) == (12, 7, False, 10)
    assert attack(np.ones(1), [], None) == [3]


@pytest.mark.parametrize("method", ["supervised", "alternate,threshold=0.1"])
def test_a_backdoors_success_is_in_the_metrics_the_terminal_and_the_report(method, capsys):
    given = LIGHT | {"method": method, "rounds": 2, "local_steps": 30, "server_steps": 0}
    given |= {"attack": "backdoor,target=3", "partition": "iid", "quiet": False}
    none, most = (tiny_run(**given, fraction_attackers=share) for share in (0, 0.7))
    success = most.metrics[-1]["backdoor_success"]
    assert none.metrics[-1]["backdoor_success"] < 0.2 < 0.7 < success
    assert f"The backdoor succeeds on {success:.1%}" in capsys.readouterr().out
    assert f"<b>{success:.1%}</b>backdoor success".encode() in page_for([most])


def test_the_robust_preset_withstands_what_ruins_the_mean_and_names_the_attackers():
    given = LIGHT | {"clients": 20, "fraction_train": 1, "attack": "optimal-inner-product"}
    mean, robust = tiny_run(**given), tiny_run(**given, preset="robust")
    assert robust.accuracy > 3 * mean.accuracy
    run = tiny_run(**given | {"attack": "sign-flip,scale=10"}, preset="robust")
    assert sorted(run.summary["suspects"]) == sorted(run.summary["attackers"])


@pytest.mark.parametrize(
    "faults", [{"fraction_dropouts": 0.1}, {"fraction_stragglers": 0.2}, {"clients": 6}], ids=str
)
def test_the_robust_preset_withstands_an_attacker_among_few_or_missing_clients(faults):
    given = LIGHT | {
        "preset": "robust",
        "clients": 10,
        "edges": 2,
        "fraction_train": 1,
        "rounds": 4,
    }
    attacked = tiny_run(**given | faults, attack="sign-flip,scale=100", fraction_attackers=0.17)
    assert attacked.accuracy > tiny_run(**given | faults).accuracy - 0.08 > 0.5


def test_the_robust_preset_is_refused_where_it_could_allow_for_nobody():
    with pytest.raises(InputError, match="needs 3 updates and gets 2"):
        tiny_run(**LIGHT, preset="robust", clients=4, edges=2, fraction_train=1)


def test_rules_with_state_resume_bit_for_bit():
    given = LIGHT | {"edge_rule": "bucketing+centred-clipping", "cloud_rule": "centred-clipping"}
    given |= {"attack": "optimal-alie", "lr_schedule": "constant", "fraction_train": 1}
    resumed = fedflower.resume(tiny_run(**given, rounds=2).path, rounds=4, quiet=True)
    assert model_bytes(resumed.path) == model_bytes(tiny_run(**given).path)


@pytest.mark.parametrize(
    ("given", "chance"),
    [
        ({}, "31.9%"),  # of draws of 10 from 100 with 20 bad, so many hold more than 2
        ({"edge_rounds": 2}, "53.6%"),
        ({"edges": 3, "clients": 300, "cloud_rule": "median"}, "24.0%"),
        ({"edge_rule": "nnm,fraction=0.2+median"}, "31.9%"),
        ({"strategy": "grouped"}, "31.9%"),
        ({"fraction_train": 1}, None),
        ({"edge_rule": "mean"}, None),
    ],
)
def test_a_run_that_samples_states_the_chance_of_too_many_bad_clients(given, chance, capsys):
    usual = {"clients": 100, "edges": 1, "fraction_train": 0.1, "edge_rule": "trimmed-mean"}
    tiny_run(**LIGHT | usual | {"rounds": 1, "edge_rounds": 1, "quiet": False} | given)
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("If 20% of")]
    assert [line.split()[-1] for line in said] == ([f"{chance}."] if chance else [])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"attack": "backdoor,target=10"}, "from 0 to 9"),
        ({"attack": "backdoor,share=0"}, "share must be above 0"),
        ({"attack": "backdoor+label-flip"}, "no other change of the labels"),
        ({"attack": "backdoor", "hostile_edges": 1}, "an edge has no labels"),
        ({"attack": "optimal-alie,limit=0"}, "limit must be above 0"),
        ({"edge_rule": "bucketing,size=0+mean"}, "size must be a whole number"),
        ({"edge_rule": "bucketing+trimmed-mean,count=1"}, "needs 5 updates and gets 2"),
        ({"edge_rule": "arc"}, "needs a rule after it"),
    ],
)
def test_what_cannot_work_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        tiny_run(**settings)
