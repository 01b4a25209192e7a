import dataclasses
import itertools
from collections import Counter

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp.strategy import FedAvg, FedTrimmedAvg, Result, Strategy

from strategies import HierarchicalStrategy, Mean, Median, TrimmedMean, WeightedMean
from strategies.state import RoundState
from strategies.topology import Client, Topology
from tests.strategies.nodes import Disorderly, edges_of, f32, final, fixed, grid_of, record

ZERO = f32(0)


def towards_targets(k, arrays, config):
    """Each client moves part of the way to its own target, so each round builds on the last."""
    target = np.random.default_rng(k).normal(size=arrays["w"].shape).astype(np.float32)
    return {"w": arrays["w"] + (target - arrays["w"]) / (k + 2)}, 10 * k + 3


def add_one(k, arrays, config):
    return {name: array + 1 for name, array in arrays.items()}, 1


@pytest.mark.parametrize(("cloud_rule", "expected"), [(WeightedMean(), 7.0), (Mean(), 6.25)])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_two_tiers_by_hand_in_any_order_of_replies(cloud_rule, expected, order):
    # Edge a: (1*10 + 3*30) / 40 = 2.5. Cloud: (2.5*40 + 10*60) / 100 = 7, or (2.5 + 10) / 2.
    grid = fixed(([1], 10), ([3], 30), ([10], 60), grid=Disorderly)
    strategy = HierarchicalStrategy(edges_of(a=[0, 1], b=[2]), cloud_rule=cloud_rule)
    assert final(strategy, grid, ZERO) == expected

    grid = fixed(([1], 10), ([3], 30), ([10], 60))
    messages = strategy.configure_train(1, record(w=ZERO), ConfigRecord(), grid)
    replies = grid.send_and_receive(messages)
    arrays, _ = strategy.aggregate_train(1, (replies[k] for k in order))
    assert arrays["w"].numpy() == expected


def test_one_edge_round_with_sample_weights_is_flowers_fedavg():
    start = np.ones((3, 4), np.float32)
    ours = final(HierarchicalStrategy(edges=3), grid_of(7, towards_targets), start, 3)
    np.testing.assert_allclose(
        ours, final(FedAvg(), grid_of(7, towards_targets), start, 3), atol=1e-6
    )


def test_one_edge_with_two_edge_rounds_is_two_rounds_of_fedavg():
    ours = final(HierarchicalStrategy(1, 2), grid_of(5, towards_targets), f32(1, 2), 2)
    theirs = final(FedAvg(), grid_of(5, towards_targets), f32(1, 2), 4)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("beta", [0.1, 0.2, 0.4])
def test_one_edge_with_a_trim_is_flowers_fedtrimmedavg(beta):
    start = np.ones((3, 4), np.float32)
    strategy = HierarchicalStrategy(edges=1, edge_rule=TrimmedMean(fraction=beta))
    ours = final(strategy, grid_of(11, towards_targets), start, 2)
    theirs = final(FedTrimmedAvg(beta=beta), grid_of(11, towards_targets), start, 2)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_edges_go_on_from_their_own_model_and_meet_at_the_cloud():
    seen = []

    def train(k, arrays, config):
        seen.append((config["server-round"], config["edge-round"], k, arrays["w"].item()))
        return {"w": arrays["w"] + (1, 5)[k]}, 1

    assert final(HierarchicalStrategy(2, 2), grid_of(2, train), ZERO, 2) == 12
    assert seen == [
        *((1, 1, 0, 0), (1, 1, 1, 0), (1, 2, 0, 1), (1, 2, 1, 5)),
        *((2, 1, 0, 6), (2, 1, 1, 6), (2, 2, 0, 7), (2, 2, 1, 11)),
    ]


def test_a_rule_is_called_once_a_step_on_whole_updates():
    calls = Counter()

    def counting(tier):
        def rule(updates, counts):
            calls[tier, len(updates), updates[0].shape] += 1
            return np.mean(updates, axis=0)

        return rule

    strategy = HierarchicalStrategy(2, 2, edge_rule=counting("edge"), cloud_rule=counting("cloud"))
    strategy.start(grid_of(6, add_one), record(a=f32(1, 2), b=f32(3), n=np.int64(0)), 2)
    assert calls == {("edge", 3, (3,)): 2 * 4, ("cloud", 2, (3,)): 2}


def test_payload_bytes_of_each_tier():
    state = RoundState(0, {"w": np.zeros(1000, np.float32)})
    _, report = HierarchicalStrategy(2, 3).train_round(grid_of(4, add_one), state, None, 10)
    assert report.traffic["client_to_edge"] == report.traffic["edge_to_client"] == 48_000
    assert report.traffic["edge_to_cloud"] == report.traffic["cloud_to_edge"] == 8_000


@pytest.mark.parametrize("rule", [WeightedMean(), Mean(), Median(), TrimmedMean(count=1)], ids=repr)
@pytest.mark.parametrize("edges", [1, 3])
def test_arrays_keep_name_shape_and_dtype_and_counters_take_the_lower_median(rule, edges):
    start = {"half": np.ones((2, 2), np.float16), "n": np.array(0), "x": np.array(1.0)}
    grid = grid_of(3, lambda k, arrays, _: (arrays | {"n": np.array((3, 4, 8)[k])}, k + 1))
    tier = "edge_rule" if edges == 1 else "cloud_rule"
    strategy = HierarchicalStrategy(edges, cloud_momentum=0.9, **{tier: rule})
    result = strategy.start(grid, record(**start), 2).arrays
    assert list(result) == list(start)
    for name, expected in (start | {"n": np.array(4)}).items():
        np.testing.assert_array_equal(result[name].numpy(), expected, strict=True)


def test_cloud_momentum_by_hand_passes_over_buffers():
    # Each update is 1, so the steps are 1, 1.5 and 1.75.
    strategy = HierarchicalStrategy(2, cloud_momentum=0.5, buffers=["mean"])
    for _ in range(2):  # a second start does not inherit the first one's momentum
        result = strategy.start(grid_of(2, add_one), record(w=ZERO, mean=ZERO), 3).arrays
        assert (result["w"].numpy(), result["mean"].numpy()) == (4.25, 3)


def drawn_by(seed):
    drawn = {}

    def train(k, arrays, config):
        drawn.setdefault((config["server-round"], config["edge-round"]), []).append(k)
        return arrays, 1

    edges = edges_of(a=range(10), b=range(10, 13))
    final(
        HierarchicalStrategy(edges, 2, fraction_train=0.3, seed=seed), grid_of(13, train), ZERO, 3
    )
    return list(drawn.values())


def test_each_edge_samples_its_share_afresh_from_the_seed():
    drawn = drawn_by(seed=1)
    assert all(len(set(each)) == 4 and each[2] < 10 <= each[3] for each in drawn)
    assert len({tuple(each) for each in drawn}) == 6
    assert drawn == drawn_by(seed=1) != drawn_by(seed=2)


def test_an_edge_weighs_all_its_clients_whether_sampled_or_not():
    sizes = [("a", 10), ("a", 20), ("b", 10)]
    topology = Topology(
        Client(k, k + 2, f"c{k}", edge, size) for k, (edge, size) in enumerate(sizes)
    )
    grid = fixed(([4], 1), ([4], 1), ([8], 1))
    strategy = HierarchicalStrategy(fraction_train=0.5)
    state, _ = strategy.train_round(grid, RoundState(0, {"w": ZERO}, topology=topology), None, 10)
    assert state.arrays["w"] == (120 + 80) / 40


def test_the_topology_can_change_between_rounds():
    def topology(*edges):
        return Topology(Client(k, k + 2, f"c{k}", edge) for k, edge in enumerate(edges))

    grid, strategy = fixed(([0], 1), ([6], 1), ([12], 1)), HierarchicalStrategy(cloud_rule=Mean())
    state, models = RoundState(0, {"w": ZERO}), []
    for edges in ("aab", "abb", "aa"):
        state = dataclasses.replace(state, topology=topology(*edges))
        state, _ = strategy.train_round(grid, state, None, 10)
        models.append(state.arrays["w"].item())
    assert models == [(3 + 12) / 2, (0 + 9) / 2, 3]


def test_the_window_bounds_messages_in_flight_and_changes_nothing():
    narrow = grid_of(12, towards_targets, Disorderly)
    result = final(HierarchicalStrategy(3, 2, window=3), narrow, f32(1, 2), 2)
    assert narrow.peak == 3
    wide = final(HierarchicalStrategy(3, 2), grid_of(12, towards_targets), f32(1, 2), 2)
    assert result.tobytes() == wide.tobytes()


def test_a_subclass_can_override_the_hooks():
    calls = []

    class Doubling(HierarchicalStrategy):
        def configure_train(self, server_round, arrays, config, grid):
            calls.append(server_round)
            config["step"] = 3
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            assert sum(reply.has_content() for reply in replies) == 4
            arrays, metrics = super().aggregate_train(server_round, replies)
            return arrays and record(w=2 * arrays["w"].numpy()), metrics

    grid = grid_of(4, lambda k, arrays, config: ({"w": arrays["w"] + config["step"]}, 1))
    assert final(Doubling(2, 2), grid, ZERO, 2) == ((0 + 6) * 2 + 6) * 2
    assert calls == [1, 1, 2, 2]


def test_a_subclass_can_choose_the_edge_rounds_and_the_clients_of_each_round():
    class Adaptive(HierarchicalStrategy):
        def configure_train(self, server_round, arrays, config, grid):
            self.edge_rounds = server_round
            messages = super().configure_train(server_round, arrays, config, grid)
            return [each for each in messages if each.metadata.dst_node_id != 2]

    grid = grid_of(4, lambda k, arrays, _: ({"w": arrays["w"] + (1 if k else 99)}, 1))
    assert final(Adaptive(2), grid, ZERO, 3) == 1 + 2 + 3


def test_a_subclass_that_defines_no_hook_is_not_handed_all_replies_at_once():
    class Named(HierarchicalStrategy):
        def summary(self):
            pass

    class Logging:
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    class Mixed(Logging, Named):
        pass

    assert (Named().overrides_hooks, Mixed().overrides_hooks) == (False, True)


def test_the_result_is_flowers():
    strategy, config = HierarchicalStrategy(), ConfigRecord({"lr": 0.1})
    result = strategy.start(
        grid_of(3, add_one),
        record(w=ZERO),
        num_rounds=2,
        train_config=config,
        evaluate_fn=lambda _, arrays: MetricRecord({"w": arrays["w"].numpy().item()}),
    )
    assert isinstance(strategy, Strategy)
    assert isinstance(result, Result)
    assert {n: m["w"] for n, m in result.evaluate_metrics_serverapp.items()} == {0: 0, 1: 1, 2: 2}
    assert result.train_metrics_clientapp[2]["num-examples"] == 3
    assert result.evaluate_metrics_clientapp[2]["score"] == pytest.approx((0 + 2 + 6) / 6)
    assert dict(config) == {"lr": 0.1}


def test_a_node_that_connects_late_joins_the_smallest_edge():
    topology = Topology.in_blocks([10, 20, 30], 2).with_newcomers([5, 10])
    edges = {edge: [p.node_id for p in members] for edge, members in topology.edges.items()}
    assert edges == {"edge-0": [10, 20], "edge-1": [30, 5]}


@pytest.mark.parametrize(
    "options",
    [
        {"edges": 0},
        {"edges": {"a": []}},
        {"edge_rounds": 1.5},
        {"fraction_train": 0},
        {"cloud_momentum": 1},
        {"too_few": "median"},
        {"edge_rule": Median},
        {"cloud_rule": "median"},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        HierarchicalStrategy(**options)


def test_a_node_has_one_edge():
    with pytest.raises(ValueError, match="node 2 is listed twice"):
        HierarchicalStrategy({"a": [2], "b": [2]})
