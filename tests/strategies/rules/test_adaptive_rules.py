"""ARC, bucketing, centred clipping and CAF, and f as a fraction."""

import inspect
import itertools

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st

from fedflower.server.sampling_risk import chance_of_excess
from strategies import (
    CAF,
    AdaptiveRobustClipping,
    Bucketing,
    CentredClipping,
    HierarchicalStrategy,
    Krum,
    Mean,
    Median,
    NearestNeighbourMixing,
    TrimmedMean,
    WeightedMean,
)
from strategies.rules import min_updates
from strategies.rules.traits import allowed, trimmed
from strategies.tier import RoundState
from tests.strategies.nodes import f32, final, fixed

SEEDS = st.integers(0, 2**32 - 1)
ONES = [1] * 10


def scalars(*values):
    return [np.array([float(value)]) for value in values]


def cloud_of(seed, far=0.0):
    """Ten updates, of which the last two are bad if they are ``far``."""
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(10, 6)) * rng.uniform(0.5, 2, (10, 1))
    table[8:] += far * rng.normal(size=(2, 6))
    return list(table)


def plain_caf(table, f):
    """CAF from the whole covariance matrix."""
    weights, least = np.ones(len(table)), np.inf
    while weights.sum() > len(table) - 2 * f:
        mean = np.average(table, axis=0, weights=weights)
        values, vectors = np.linalg.eigh(np.cov(table.T, aweights=weights, bias=True))
        if values[-1] < least:
            least, best = values[-1], mean
        squares = ((table - mean) @ vectors[:, -1]) ** 2
        weights = weights * (1 - squares / squares[weights > 0].max())
    return best


def test_arc_by_hand():
    clipped, cut = AdaptiveRobustClipping(f=2).aggregate_with_stats(
        scalars(*range(1, 10), -10), ONES
    )
    assert np.ravel(clipped) == pytest.approx([1, 2, 3, 4, 5, 6, 7, 7, 7, -7])
    assert cut == pytest.approx([0] * 7 + [1 / 8, 2 / 9, 3 / 10])


@given(SEEDS)
def test_arc_keeps_directions_and_no_update_stays_longer_than_the_honest_ones(seed):
    before = np.array(cloud_of(seed, far=1e20))
    after = np.array(AdaptiveRobustClipping(f=2)(list(before), ONES))
    old, new = (np.linalg.norm(each, axis=1, keepdims=True) for each in (before, after))
    assert after / new == pytest.approx(before / old)
    assert new.max() <= old[:8].max()
    assert (new < old).sum() == 3


def test_bucketing_by_hand():
    rule, counts = Bucketing(size=2), [1, 10, 100, 1000, 10000]
    summed = rule.counts_after(counts)
    means = np.ravel(rule(scalars(*counts), counts))
    assert means * [2, 2, 1] == pytest.approx(summed)
    assert sum(summed) == 11111
    assert [f"{total:.0f}".count("1") for total in summed] == [2, 2, 1]


@given(SEEDS, st.integers(1, 11))
def test_each_update_is_in_one_bucket_and_the_shuffle_follows_seed_tier_and_step(seed, size):
    def twice(tier, seed):
        rule = Bucketing(size=size).for_tier(tier, seed)
        return [np.array(rule(list(np.eye(30)), [1] * 30)) > 0 for _ in range(2)]

    first, second = twice("a", seed)
    assert first.sum(axis=0).tolist() == [1] * 30
    assert first.sum(axis=1).tolist()[:-1] == [size] * (-(-30 // size) - 1)
    assert (twice("a", seed)[0] == first).all()
    assert all((x != first).any() for x in (second, twice("b", seed)[0], twice("a", seed + 1)[0]))


def test_bucketing_refuses_what_is_not_finite():
    with pytest.raises(ValueError, match="finite"):
        Bucketing()([f32(1), f32(np.inf)], [1, 1])


def test_a_chain_counts_the_buckets():
    chain = Bucketing(size=2) + TrimmedMean(count=2)
    assert (min_updates(chain), allowed(chain, 10)) == (9, 2)
    assert trimmed(Bucketing(size=2) + Median(), 10) == 2
    assert (Bucketing(size=5) + WeightedMean())(scalars(1, 2, 6), [1, 1, 9]) == [3]


@pytest.mark.parametrize("last", [Mean(), FedAvg()])
def test_bucketing_works_before_any_rule_at_a_tier(last):
    grid = fixed(([1], 1), ([2], 1), ([3], 1), ([10], 1))
    strategy = HierarchicalStrategy(1, edge_rule=Bucketing(size=2) + last, fraction_evaluate=0)
    assert final(strategy, grid, f32(0)) == [4]


def test_centred_clipping_by_hand():
    updates = scalars(1, 2, 99)
    result, cut = CentredClipping(radius=3).aggregate_with_stats(updates, ONES[:3])
    assert (result, list(cut)) == ([2], [0, 0, pytest.approx(96 / 99)])
    assert CentredClipping(radius=3, iterations=2)(updates, ONES[:3]) == pytest.approx([2 + 2 / 3])
    assert CentredClipping()(updates, ONES[:3]) == pytest.approx([5 / 3])  # the radius is 2


@given(SEEDS)
def test_centred_clipping_moves_at_most_its_radius_from_its_last_result(seed):
    rule, last = CentredClipping(radius=0.5), 0
    for step in range(3):
        result = rule(cloud_of(seed + step, far=1e20), ONES)
        assert np.linalg.norm(result - last) <= 0.5 + 1e-9
        last = result
    updates = cloud_of(seed)
    assert CentredClipping(radius=1e6)(updates, ONES) == pytest.approx(np.mean(updates, axis=0))


def test_centred_clipping_refuses_another_models_updates():
    rule = CentredClipping()
    rule(scalars(1), [1])
    with pytest.raises(ValueError, match="of its own"):
        rule([np.ones(2)], [1])


def test_caf_by_hand():
    # The mean is 3, so the squares are 9, 4, 1 and 36, and the weights 27, 32, 35 and 0 in 36.
    result, cut = CAF(f=1).aggregate_with_stats(scalars(0, 1, 2, 9), ONES[:4])
    assert result == pytest.approx([(32 + 2 * 35) / 94])
    assert cut == pytest.approx([8 / 35, 3 / 35, 0, 1])
    assert CAF(f=0)(scalars(0, 1, 2, 9), ONES[:4]) == [3]
    assert CAF(f=1)(scalars(5, 5, 5), ONES[:3]) == [5]


@given(SEEDS, st.sampled_from([0, 3, 100]))
def test_caf_agrees_with_the_whole_covariance_matrix(seed, far):
    updates = cloud_of(seed, far)
    assert CAF(f=2)(updates, ONES) == pytest.approx(plain_caf(np.array(updates), 2), abs=1e-7)


@given(SEEDS, st.sampled_from([1, 10, 1e4, 1e30, 1e200]), st.booleans())
def test_caf_stays_within_the_honest_spread(seed, far, colluding):
    updates = cloud_of(seed, far)
    updates[9] = updates[8 if colluding else 9]
    honest = np.array(updates[:8])
    spread = np.linalg.eigvalsh(np.cov(honest.T, bias=True))[-1]
    assert np.sum((CAF(f=2)(updates, ONES) - honest.mean(axis=0)) ** 2) <= 4 * spread


@pytest.mark.parametrize("kind", [AdaptiveRobustClipping, NearestNeighbourMixing, CAF, Krum])
def test_a_fraction_is_the_f_of_each_size(kind):
    for n, f in ((10, 2), (9, 1), (4, 0)):
        updates = cloud_of(n, far=9)[-n:]
        assert np.array_equal(kind(fraction=0.2)(updates, ONES), kind(f=f)(updates, ONES))
    assert kind().f == 1
    with pytest.raises(ValueError, match=r"below 0\.5"):
        kind(fraction=0.5)


RULES = [
    AdaptiveRobustClipping(fraction=0.2) + Mean(),
    Bucketing(size=2) + Median(),
    CentredClipping(iterations=2),
    CAF(fraction=0.2),
    CAF(fraction=0.2, opposed="drop"),
]


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_a_rule_is_rebuilt_from_the_attributes_of_its_options(rule):
    step = getattr(rule, "steps", [rule])[0]
    options = {name: getattr(step, name) for name in inspect.signature(type(step)).parameters}
    assert type(step)(**options) == step


@pytest.mark.parametrize("tier", ["edge_rule", "cloud_rule"])
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_each_rule_holds_at_either_tier_and_its_state_is_in_the_rounds_memory(rule, tier):
    def after(state, rounds):
        strategy = HierarchicalStrategy(1 if tier == "edge_rule" else 6, **{tier: rule})
        for _ in range(rounds):
            state, report = strategy.train_round(grid, state, None, 10)
        return state, report

    grid, start = fixed(*(([x], 1) for x in (1, 2, 3, 5, 8, 1e9))), RoundState(0, {"w": f32(0)})
    whole, report = after(start, 4)
    assert 1 <= whole.arrays["w"] <= 8
    assert after(after(start, 2)[0], 2)[0].arrays["w"] == whole.arrays["w"]
    marked = [
        list(step.trimmed_share.values()) for step in report.aggregations if step.trimmed_share
    ]
    assert [shares[-1] for shares in marked] == ([] if "Bucketing" in repr(rule) else [1])


@pytest.mark.parametrize("draws", [[(4, 1)], [(3, 1), (3, 0)], [(4, 2), (4, 1)], [(2, 2)]])
@pytest.mark.parametrize("bad", range(9))
def test_the_chance_of_an_excess_is_that_of_counting_every_placement(draws, bad):
    ends = np.cumsum([0, *(size for size, _ in draws)])
    exceeds = [
        (np.diff(np.searchsorted(placed, ends)) > [most for _, most in draws]).any()
        for placed in itertools.combinations(range(8), bad)
    ]
    assert chance_of_excess(8, bad, draws) == pytest.approx(np.mean(exceeds), abs=1e-8)


def test_caf_drops_an_opposed_update_that_hides_in_the_honest_variance():
    # The honest ones agree on the first coordinate, and spread widely in the others.
    honest = [np.array([1.0, *row]) for row in np.vstack([9 * np.eye(4), -9 * np.eye(4)])]
    updates, counts = [*honest, np.array([-3.0, 0, 0, 0, 0])], [1] * 9
    assert CAF(f=0, opposed="drop")(updates, counts)[0] == pytest.approx(5 / 9)
    _, cut = CAF(f=1).aggregate_with_stats(updates, counts)
    result, dropped = CAF(f=1, opposed="drop").aggregate_with_stats(updates, counts)
    assert (cut[-1], dropped[-1]) == (0, 1)
    assert result[0] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(20))
def test_caf_drops_at_most_f_updates_and_only_opposed_ones(seed):
    table = np.random.default_rng(seed).normal(0.2, size=(10, 3))
    plain, cut = CAF(f=2).aggregate_with_stats(list(table), [1] * 10)
    along = np.where(cut < 1, table @ plain, np.inf)
    weights = 1 - cut
    weights[[k for k in np.argsort(along)[:2] if along[k] < 0]] = 0
    expected = weights @ table / weights.sum()
    assert CAF(f=2, opposed="drop")(list(table), [1] * 10) == pytest.approx(expected)


def test_caf_refuses_an_unknown_choice_and_survives_updates_of_zero():
    with pytest.raises(ValueError, match="'keep' or 'drop'"):
        CAF(opposed="yes")
    assert CAF(f=1, opposed="drop")(scalars(0, 0, 0), ONES[:3]) == [0]
