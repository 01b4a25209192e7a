import numpy as np
import pytest
import safetensors.numpy

from fedflower import InputError
from fedflower.config.resolution import resolve
from fedflower.faults.injector import DROPPED_OUT, STRAGGLED, SimulatedFaults
from fedflower.faults.placement import attackers
from strategies import HierarchicalStrategy, Median, Sparsify, compression_mod
from strategies.tier import Client, RoundState, Topology
from tests.helpers import model_bytes, tiny_run
from tests.strategies.nodes import f32, fixed

EDGE = np.repeat(np.arange(5), 10)


def attacked(attack, grid=None, bad=(2,), edges=1, **options):
    """From 10, clients move by 1, 3 and 5. Client 2 attacks."""
    settings = resolve({"attack": attack, "edges": edges, "hostile-edges": int(not bad)})
    strategy = HierarchicalStrategy(edges, fraction_evaluate=0, **options)
    clients = (Client(k, k + 2, f"client-{k}", f"edge-{k % edges}") for k in range(3))
    state = RoundState(0, {"w": f32(10)}, topology=Topology(clients))
    grid, faults = grid or fixed(([11], 1), ([13], 1), ([15], 1)), SimulatedFaults(settings, bad)
    return strategy.train_round(grid, state, None, 10, faults=faults)[0].arrays["w"][0] - 10


@pytest.mark.parametrize(
    ("attack", "mean"),
    [
        ("none", 3),
        ("sign-flip,scale=2", (1 + 3 - 10) / 3),
        ("nan", 2),
        ("inflate-count,factor=8", (1 + 3 + 40) / 10),
        ("sign-flip+inflate-count,factor=8", (1 + 3 - 40) / 10),
        ("alie,z=3", (1 + 3 - 1) / 3),  # the honest mean is 2, and their deviation 1
        ("inner-product,scale=5", (1 + 3 - 10) / 3),
    ],
)
def test_each_attack_by_hand(attack, mean):
    assert attacked(attack) == pytest.approx(mean, abs=1e-6)


def test_gaussian_noise_has_its_size_and_follows_the_seed():
    [attack] = SimulatedFaults(resolve({"attack": "gaussian,std=3"}), ()).attacks
    noisy = attack(np.ones(10**4), [], np.random.default_rng(0))
    assert (noisy.mean(), noisy.std()) == pytest.approx((1, 3), abs=0.1)
    assert attacked("gaussian") == attacked("gaussian") != 3


def test_an_attack_reaches_compressed_replies():
    grid = fixed(([11], 1), ([13], 1), ([15], 1))
    honest = grid._app
    grid._app = lambda message, context: compression_mod(message, context, honest)
    assert attacked("sign-flip,scale=2", grid, client_compression=Sparsify(keep=1)) == -2


def test_a_hostile_edge_moves_a_mean_but_not_a_median():
    assert attacked("sign-flip,scale=8", bad=(), edges=3) == -12
    assert attacked("sign-flip,scale=8", bad=(), edges=3, cloud_rule=Median()) == 1


@pytest.mark.parametrize(
    ("placement", "counts"),
    [("spread", [2] * 5), ("packed", [10, 0, 0, 0, 0]), ("packed,per-edge=3", [3, 3, 3, 1, 0])],
)
def test_placements(placement, counts):
    chosen = attackers(resolve({"attack": "nan", "attacker-placement": placement}), EDGE)
    assert np.bincount(EDGE[chosen], minlength=5).tolist() == counts


def test_a_random_placement_follows_the_seed():
    given = {"attack": "nan", "attacker-placement": "random"}
    first, again, other = (attackers(resolve(given | {"seed": s}), EDGE) for s in (1, 1, 2))
    assert first == again != other
    assert len(first) == 10


def test_a_run_states_its_bound_and_its_suspects_are_the_attackers(capsys):
    rules = {"edge_rule": "trimmed-mean,count=1", "attack": "gaussian", "model": "logistic"}
    run = tiny_run(**rules, clients=10, fraction_train=1, rounds=1, quiet=False)
    assert sorted(run.summary["suspects"]) == sorted(run.summary["attackers"])
    assert (len(run.summary["attackers"]), run.summary["tolerated"]) == (2, 1)
    shown = capsys.readouterr().out
    assert "Sure to tolerate 1 bad client," in shown
    assert "Suspect client-" in shown


@pytest.mark.parametrize("method", ["supervised", "alternate,threshold=0"])
def test_clients_that_all_flip_labels_teach_the_mirrored_classes(method):
    steps = {"rounds": 1, "local_steps": 40, "edge_rounds": 1, "server_steps": 0}
    plain = {"method": method, "model": "logistic", "augment": "none", "partition": "iid"}
    run = tiny_run(**steps, **plain, attack="label-flip", fraction_attackers=1)
    confusion = np.array(run.summary["confusion"])
    assert np.fliplr(confusion).trace() > 0.4 * confusion.sum() > 4 * confusion.trace()


def test_dropouts_and_stragglers_are_named_repeatable_and_only_stragglers_cost_time():
    light = {"model": "logistic", "fraction_train": 1, "rounds": 2}
    both = [tiny_run(**light, fraction_dropouts=0.2, fraction_stragglers=0.2) for _ in range(2)]
    reasons = {drop["reason"] for line in both[0].metrics for drop in line["dropped"]}
    assert reasons >= {DROPPED_OUT, STRAGGLED}
    assert model_bytes(both[0].path) == model_bytes(both[1].path)
    dropouts = tiny_run(**light, fraction_dropouts=0.4)
    assert dropouts.summary["simulated_time"] < 3600 < both[0].summary["simulated_time"]


@pytest.mark.parametrize("strategy", ["hierarchical", "grouped", "flwr.serverapp.strategy:FedAvg"])
def test_nan_attackers_are_dropped_by_name_under_any_strategy(strategy):
    light = {"model": "logistic", "fraction_train": 1, "rounds": 1, "cloud_momentum": 0}
    run = tiny_run(**light, strategy=strategy, attack="nan")
    assert {drop["party"] for drop in run.metrics[0]["dropped"]} == set(run.summary["attackers"])
    weights = safetensors.numpy.load_file(run.path / "model.safetensors")
    assert all(np.isfinite(array).all() for array in weights.values())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"fraction_attackers": 0.2}, "say what they do"),
        ({"attack": "nan", "fraction_attackers": 0.1}, "none of 6 clients"),
        ({"attack": "sign-flop"}, "Did you mean 'sign-flip'"),
        ({"attack": "nan", "hostile_edges": 3}, "there are 2 edges"),
        ({"attack": "label-flip", "hostile_edges": 1}, "an edge has no labels"),
        ({"edge_rule": "clip,radius=1e+3"}, "needs a rule after it"),
        ({"edge_rule": "median+mean"}, "must come last"),
        ({"edge_rule": "krum"}, "needs 5 updates and gets 2"),
        ({"edge_quorum": 3}, "only 2 replies"),
    ],
)
def test_what_cannot_work_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        tiny_run(**settings)
