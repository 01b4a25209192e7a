"""A method's broadcast and statistics, through every kind of tier."""

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedMedian

from fedflower.engines.in_process import InProcessGrid
from strategies import (
    Clip,
    GeometricMedian,
    GroupedStrategy,
    HierarchicalStrategy,
    Krum,
    Mean,
    Median,
    Sparsify,
    TrimmedMean,
    WeightedMean,
    compression_mod,
    tier,
)
from tests.strategies.nodes import RealEdges, f32, grid_of, record

RANGES = {"s": tier.Range((1,), 0, 100)}


def one_round(strategy, statistics, models=None, faults=None, **declared):
    def train(k, arrays, config):
        arrays = record(w=f32(models[k] if models else 1))
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": k + 1})})
        if statistics[k] is not None:
            content["statistics"] = record(**statistics[k])
        return content

    start = tier.RoundState(0, {"w": f32(0)})
    request = tier.MethodRequest(record(c=f32(7)), tier.Statistics(RANGES, **declared))
    grid = grid_of(len(statistics), train)
    return strategy.train_round(grid, start, None, 9, faults=faults, request=request)


@pytest.mark.parametrize("liar", [[1, 0, 0], [0, 0, 1], [1, 1, 1]])
def test_a_robust_rule_keeps_the_share_of_a_class_that_one_client_holds(liar):
    honest = [[1 / 2, 1 / 2, 0]] * 4 + [[0, 0, 1]]
    declared = tier.Statistics({"s": tier.Range((3,), 0, 1)}, reduce="shares")

    def train(k, arrays, config):
        metrics, shares = MetricRecord({"num-examples": 1}), record(s=f32(*[*honest, liar][k]))
        return RecordDict({"arrays": record(w=f32(1)), "metrics": metrics, "statistics": shares})

    strategy = HierarchicalStrategy(1, 1, edge_rule=TrimmedMean(count=1), min_available_nodes=6)
    start, request = tier.RoundState(0, {"w": f32(0)}), tier.MethodRequest(statistics=declared)
    total = strategy.train_round(grid_of(6, train), start, None, 9, request=request)[1].statistics
    assert 1 <= total["s"][2] <= 2
    assert total["s"][0] <= 2 + liar[0] + 1e-6  # the other classes gain nothing by its loss


def each(*values):
    return [{"s": f32(value)} for value in values]


@pytest.mark.parametrize(
    "strategy",
    [
        HierarchicalStrategy(2, 2, min_available_nodes=4),
        HierarchicalStrategy(2, 2, edge_compression=Sparsify()),
        GroupedStrategy(2, 2, min_available_nodes=4),
    ],
)
def test_the_cloud_gets_the_sum_over_clients_and_edge_rounds(strategy):
    _, report = one_round(strategy, [*each(90, 100, 3), None])
    assert report.statistics["s"].tolist() == [2 * 193]
    assert not report.failures


@pytest.mark.parametrize(
    ("rule", "total"),
    [
        (WeightedMean(), 110),
        (FedAdam(), 110),
        (TrimmedMean(count=1), 5 * (1 + 2 + 7) / 3),
        (Krum(f=1), 5 * (1 + 2 + 7) / 3),
        (Median(), 10),
        (FedMedian(), 10),
        (GeometricMedian(), 10),
        (Clip() + Mean(), 10),
    ],
)
def test_a_robust_rule_trims_the_statistics_too(rule, total):
    for reduce, expected in (("trimmed", total), ("sum", 110)):
        strategy = HierarchicalStrategy(1, edge_rule=rule)
        _, report = one_round(strategy, each(0, 1, 2, 7, 100), reduce=reduce)
        assert report.statistics["s"] == pytest.approx(expected)


def test_the_trim_of_statistics_follows_the_number_sampled():
    strategy = HierarchicalStrategy(1, edge_rule=TrimmedMean(fraction=0.2))
    _, report = one_round(strategy, each(1, 2, 4, 100, np.nan))
    assert report.statistics["s"] == 4 * 3


def test_statistics_beyond_their_declared_norm_are_dropped():
    _, report = one_round(HierarchicalStrategy(1), each(3, 11), norm=10)
    assert report.statistics["s"] == 3
    assert "a norm of 11, over 10" in report.failures[0].reason


class Attacker(tier.FaultInjector):
    def __init__(self, name, factor, claimed=1):
        self.name, self.factor, self.claimed = name, factor, claimed

    def is_attacker(self, name):
        return name == self.name

    def attack(self, server_round, place, payload, claims, trial):
        change, count = claims[self.name]
        return {self.name: (self.factor * change, self.claimed * count)}


@pytest.mark.parametrize(
    ("attacker", "model", "total"),
    [
        (Attacker("node 2", 3), (3 + 2) / 3, 30 + 20),
        (Attacker("node 2", -1), (-1 + 2) / 3, 0 + 20),  # it stays within the range
        (Attacker("node 2", 1, claimed=5), 1, 50 + 20),
        (Attacker("edge-0", 2), 2, 60),
    ],
)
def test_an_attack_reaches_the_model_and_the_statistics(attacker, model, total):
    state, report = one_round(HierarchicalStrategy(1), each(10, 20), faults=attacker)
    assert (state.arrays["w"], report.statistics["s"]) == pytest.approx((model, total))


@pytest.mark.parametrize("link", ["client", "edge"])
@pytest.mark.parametrize("compress", [False, True])
def test_compression_reaches_the_statistics_that_allow_it(link, compress):
    app = ClientApp(mods=[compression_mod])

    @app.train()
    def train(message, context):
        content = {"arrays": record(w=f32(1)), "statistics": record(s=np.ones(64))}
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({**content, "metrics": metrics}), reply_to=message)

    declared = tier.Statistics({"s": tier.Range((64,), -np.inf, np.inf)}, compress=compress)
    request = tier.MethodRequest(statistics=declared)
    strategy = HierarchicalStrategy(1, **{f"{link}_compression": Sparsify(keep=0.25)})
    edges = RealEdges(strategy, [InProcessGrid(app, 1)])
    for grid, topology in ((InProcessGrid(app, 1), None), (edges, edges.topology)):
        start = tier.RoundState(0, {"w": f32(0)}, topology)
        _, report = strategy.train_round(grid, start, None, 9, request=request)
        assert sorted(report.statistics["s"]) == ([0] * 48 + [4] * 16 if compress else [1] * 64)
        assert (
            min(report.traffic["client_to_edge"], report.traffic["edge_to_cloud"]) < 99
        ) == compress


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"s": f32(101)}, "its statistic 's' is not from 0 to 100"),
        ({"s": f32(-1e-9)}, "is not from 0 to 100"),
        ({"s": f32(np.nan)}, "in its statistics, array 's' has non-finite"),
        ({"s": f32(1, 1)}, "has shape (2,), not (1,)"),
        ({"s": f32(1), "t": f32(1)}, "'t' is not asked for"),
    ],
)
def test_a_reply_with_bad_statistics_is_dropped_whole(bad, words):
    state, report = one_round(HierarchicalStrategy(1), [*each(5), bad], models=[1, 9])
    assert words in report.failures[0].reason
    assert (state.arrays["w"].tolist(), report.statistics["s"].tolist()) == ([1], [5])


def test_statistics_enter_no_distance_and_count_as_traffic():
    strategy = HierarchicalStrategy(1, edge_rule=Krum(f=1))
    state, report = one_round(strategy, each(0, 100, 0, 0, 0), models=[0, 1, 2, 30, 60])
    assert state.arrays["w"].tolist() == [1]
    assert report.traffic["client_to_edge"] == report.traffic["edge_to_client"] == 5 * (4 + 4)
