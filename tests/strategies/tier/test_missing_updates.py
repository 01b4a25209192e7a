"""A rule's allowance follows the number of children sampled, not of those who delivered."""

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp import strategy as flower

from fedflower.engines.in_process import InProcessGrid
from strategies import (
    CAF,
    AdaptiveRobustClipping,
    Bucketing,
    GeometricMedian,
    GroupedStrategy,
    HierarchicalStrategy,
    Krum,
    Mean,
    Median,
    NearestNeighbourMixing,
    TrimmedMean,
)
from tests.strategies.nodes import f32, final, fixed, record

HONEST, ATTACKER = ([1], 1), ([-1000], 1)
MISSING = {"fails": ([np.nan], 1), "abstains": ([1], 0)}
FRACTIONS = [
    TrimmedMean(fraction=0.1),
    CAF(fraction=0.1),
    CAF(fraction=0.1, opposed="drop"),
    Krum(fraction=0.1, keep=None),
    NearestNeighbourMixing(fraction=0.1) + Median(),
    AdaptiveRobustClipping(fraction=0.1) + Mean(),
]
TIERS = {
    "edge": lambda rule: HierarchicalStrategy(1, edge_rule=rule),
    "cloud": lambda rule: HierarchicalStrategy(10, cloud_rule=rule),
    "group": lambda rule: GroupedStrategy(1, group_rule=rule),
}


@pytest.mark.parametrize("missing", MISSING)
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("rule", FRACTIONS, ids=repr)
def test_one_attacker_in_ten_is_withstood_when_an_honest_client_is_missing(rule, tier, missing):
    grid = fixed(*[HONEST] * 8, ATTACKER, MISSING[missing])
    assert 0.7 < final(TIERS[tier](rule), grid, f32(0)) <= 1


def test_buckets_are_counted_from_the_number_sampled():
    rule = Bucketing(size=2) + TrimmedMean(fraction=0.2)
    grid = fixed(*[HONEST] * 7, ATTACKER, *MISSING.values())
    assert final(HierarchicalStrategy(1, edge_rule=rule), grid, f32(0)) == 1


@pytest.mark.parametrize(
    "rule",
    [Median(), GeometricMedian(), flower.FedMedian(), flower.FedTrimmedAvg(beta=0.4), CAF(f=1)],
    ids=lambda rule: type(rule).__name__,
)
def test_a_rule_that_is_left_with_no_allowance_does_not_become_a_mean(rule, caplog):
    strategy = HierarchicalStrategy(1, edge_rule=rule, fraction_evaluate=0)
    assert final(strategy, fixed(HONEST, ATTACKER, MISSING["fails"]), f32(0)) == 0
    assert "too few updates for the rule (2 of 3)" in caplog.text


def test_a_reply_that_never_comes_counts_in_a_loop_of_ones_own():
    strategy, grid = TIERS["edge"](TrimmedMean(fraction=0.2)), fixed(*[HONEST] * 4, ATTACKER)
    messages = strategy.configure_train(1, record(w=f32(0)), ConfigRecord(), grid)
    arrays, _ = strategy.aggregate_train(
        1, [r for r in grid.send_and_receive(messages) if r.metadata.src_node_id != 2]
    )
    assert arrays["w"].numpy() == 1


@pytest.mark.parametrize(("sampled", "allowed"), [(3, 1), (9, 1), (10, 2), (50, 10)])
def test_f_beside_a_fraction_is_the_least_allowance(sampled, allowed):
    assert CAF(fraction=0.2, f=1).allowed(sampled) == allowed


@pytest.mark.parametrize("clients", [3, 4, 5])
def test_the_default_trim_withstands_one_attacker_wherever_three_are_sampled(clients):
    grid = fixed(*[HONEST] * (clients - 1), ATTACKER)
    assert final(TIERS["edge"](TrimmedMean()), grid, f32(0)) == 1


def test_a_client_that_is_too_busy_to_be_sampled_counts():
    class Busy(InProcessGrid):
        def unavailable(self, node_ids):
            return {2} & set(node_ids)

    grid = fixed(*[HONEST] * 9, ATTACKER, grid=Busy)
    assert final(TIERS["edge"](TrimmedMean(fraction=0.1)), grid, f32(0)) == 1


def test_a_reply_that_a_subclass_throws_away_counts_and_a_message_that_it_holds_back_does_not():
    class Tidy(HierarchicalStrategy):
        def configure_train(self, *arguments):
            return [m for m in super().configure_train(*arguments) if m.metadata.dst_node_id < 7]

        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies[1:])

    grid = fixed(*[HONEST] * 4, ATTACKER, *[HONEST] * 10)
    strategy = Tidy(1, edge_rule=TrimmedMean(fraction=0.2))
    assert final(strategy, grid, f32(0)) == 1
    messages = strategy.configure_train(1, record(w=f32(0)), ConfigRecord(), grid)
    replies = sorted(grid.send_and_receive(messages), key=lambda reply: reply.metadata.src_node_id)
    assert strategy.aggregate_train(1, replies)[0]["w"].numpy() == 1


def test_flowers_trimmed_mean_keeps_its_trim_too():
    grid = fixed(*[HONEST] * 17, ATTACKER, ATTACKER, MISSING["fails"])
    assert final(TIERS["edge"](flower.FedTrimmedAvg(beta=0.1)), grid, f32(0)) == 1
