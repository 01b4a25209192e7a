"""A method's broadcast and statistics, through every kind of tier."""

import numpy as np
import pytest
from flwr.app import MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAdam, FedMedian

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
    tier,
)
from strategies.tier.statistics import StatisticsSum
from tests.strategies.nodes import f32, grid_of, record

REQUEST = tier.MethodRequest(record(c=f32(7)), {"s": tier.Range((1,), 0, 100)})


def one_round(strategy, statistics, models=None):
    def train(k, arrays, config):
        arrays = record(w=f32(models[k] if models else 1))
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": k + 1})})
        if statistics[k] is not None:
            content["statistics"] = record(**statistics[k])
        return content

    start = tier.RoundState(0, {"w": f32(0)})
    return strategy.train_round(grid_of(len(statistics), train), start, None, 9, request=REQUEST)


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
    sums = StatisticsSum(rule)
    for statistics in each(0, 1, 2, 7, 100):
        sums.add(statistics)
    assert sums.total()["s"] == pytest.approx(total)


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
