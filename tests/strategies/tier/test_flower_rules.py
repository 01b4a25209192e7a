"""Flower's own strategies, as the rule of a tier and as the only tier."""

import numpy as np
import pytest
from flwr.serverapp import strategy as flower

from strategies import Clip, GroupedStrategy, HierarchicalStrategy, RoundError
from strategies.flat import FlatStrategy
from strategies.state import RoundState
from strategies.tier import flower_rule as adapter
from tests.strategies.nodes import edges_of, f32, final, fixed, grid_of, record

STOCK = {
    "FedAvg": {},
    "FedProx": {"proximal_mu": 0.1},
    "FedAvgM": {"server_momentum": 0.5},
    "FedAdam": {},
    "FedYogi": {},
    "FedMedian": {},
    "FedTrimmedAvg": {},
    "Krum": {"num_malicious_nodes": 1},
    "Bulyan": {"num_malicious_nodes": 1},
}
TARGETS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
each_stock = pytest.mark.parametrize("name", STOCK)


def stock(name):
    return getattr(flower, name)(fraction_evaluate=0, **STOCK[name])


def descending(clients=range(8)):
    def train(k, arrays, config):
        return {"w": (arrays["w"] + TARGETS[clients[k]]) / 2}, clients[k] + 1

    return grid_of(len(clients), train)


def flat(inner, sub_rounds=1):
    return FlatStrategy(inner, sub_rounds, fraction_evaluate=0, buffers=())


@each_stock
def test_at_an_edge_or_alone_it_gives_what_it_gives_in_flower(name):
    start = f32(1, 2, 3)
    expected = final(stock(name), descending(), start, rounds=4)
    at_edge = HierarchicalStrategy(1, 2, edge_rule=stock(name))
    for strategy in (at_edge, flat(stock(name), 2)):
        result = final(strategy, descending(), start, rounds=2)
        np.testing.assert_allclose(result, expected, atol=1e-5)
        assert result.dtype == np.float32


@each_stock
def test_at_the_cloud_it_gives_what_it_gives_in_flower(name):
    expected = final(stock(name), descending(), f32(1, 2, 3), rounds=3)
    result = final(HierarchicalStrategy(8, cloud_rule=stock(name)), descending(), f32(1, 2, 3), 3)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_each_edge_has_its_own_instance():
    start, halves = f32(1, 2, 3), (range(4), range(4, 8))
    alone = [final(stock("FedAdam"), descending(half), start, rounds=3) for half in halves]
    strategy = HierarchicalStrategy(2, 3, edge_rule=stock("FedAdam"))
    expected = np.average(alone, axis=0, weights=[10, 26])
    np.testing.assert_allclose(final(strategy, descending(), start), expected, atol=1e-5)


def test_fedavgm_at_an_edge_starts_from_the_clouds_model():
    # Edges reach 2 and 6 and the cloud 4. Then their momenta are -2/2 + 2 and -6/2 - 2.
    strategy = HierarchicalStrategy(edges_of(a=[0], b=[1]), edge_rule=stock("FedAvgM"))
    assert final(strategy, fixed(([2], 1), ([6], 1)), f32(0), rounds=2) == (3 + 9) / 2


@pytest.mark.parametrize("kind", [HierarchicalStrategy, GroupedStrategy])
@pytest.mark.parametrize("tier", [0, 1])
def test_fedprox_tells_the_clients_its_mu_from_either_tier(kind, tier):
    key = ("edge_rule" if kind is HierarchicalStrategy else "group_rule", "cloud_rule")[tier]
    grid = grid_of(4, lambda k, arrays, config: ({"w": f32(config["proximal-mu"])}, 1))
    assert final(kind(2, **{key: stock("FedProx")}), grid, f32(0)) == np.float32(0.1)


@pytest.mark.parametrize("name", ["FedAvgM", "FedYogi"])
def test_a_new_strategy_goes_on_from_the_state_of_a_round(name):
    def build():
        return HierarchicalStrategy(2, 2, edge_rule=stock(name), cloud_rule=stock(name))

    first, grid = build(), descending()
    middle, _ = first.train_round(grid, RoundState(0, {"w": f32(1, 2, 3)}), None, 1)
    ends = [each.train_round(grid, middle, None, 1)[0] for each in (first, build(), first)]
    assert len({end.arrays["w"].tobytes() for end in ends}) == 1


def test_a_server_optimiser_gets_no_buffers_integers_or_bad_replies():
    def train(k, arrays, config):
        return {"w": f32((5, 5, np.nan)[k]), "var": f32(2 + 2 * k), "n": np.int64(3 + k)}, 1

    strategy = HierarchicalStrategy(1, edge_rule=stock("FedAdam"), buffers=["var"])
    start = record(w=f32(0), var=f32(1), n=np.int64(0))
    w, var, n = strategy.start(grid_of(3, train), start, 1).arrays.to_numpy_ndarrays()
    assert (0 < w < 0.2, var, n, n.dtype) == (True, 3, 3, np.int64)


def test_a_filter_chains_in_front_of_one():
    strategy = HierarchicalStrategy(1, edge_rule=Clip(radius=2) + stock("FedAvg"))
    assert final(strategy, fixed(([1], 1), ([100], 1)), f32(0)) == 1.5


def test_one_that_returns_the_wrong_shape_or_waits_for_ever_is_named(monkeypatch):
    class Short(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            return record(w=f32(1)), None

    with pytest.raises(RoundError, match=r"strategy Short gave .* has shape \(1,\), not \(3,\)"):
        final(flat(Short()), descending(), f32(1, 2, 3))
    monkeypatch.setattr(adapter, "PATIENCE", 0)
    with pytest.raises(RoundError, match="waits for more nodes than the 8 there are"):
        final(flat(flower.FedAvg(min_available_nodes=9)), descending(), f32(1, 2, 3))
