import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from strategies import (
    Clip,
    GeometricMedian,
    HierarchicalStrategy,
    Krum,
    Mean,
    Median,
    NearestNeighbourMixing,
    RoundError,
    TrimmedMean,
)
from strategies.rules import selection
from strategies.state import RoundState
from tests.strategies.nodes import f32, final, fixed

ROBUST = [
    Krum(f=1),
    Krum(f=1, keep=None),
    GeometricMedian(),
    Clip() + Mean(),
    NearestNeighbourMixing(f=1) + Median(),
    Clip(radius=5) + NearestNeighbourMixing(f=1) + TrimmedMean(count=1),
]


def points(*values):
    return [np.atleast_1d(np.float64(value)) for value in values]


def shares(rule, *values):
    strategy, grid = HierarchicalStrategy(1, edge_rule=rule), fixed(*((v, 1) for v in values))
    start = RoundState(0, {"w": np.zeros(len(values[0]), np.float32)})
    return list(
        strategy.train_round(grid, start, None, 1)[1].aggregations[0].trimmed_share.values()
    )


def test_krum_scores_by_the_n_minus_f_minus_2_nearest():
    # Two neighbours: 0 scores 1 + 4, 1 scores 1 + 1, 2 scores 1 + 4. Three would pick 2.
    updates = points(0, 1, 2, 4, 100)
    assert Krum(f=1)(updates, [1] * 5) == 1
    assert Krum(f=1, keep=3)(updates, [1] * 5) == pytest.approx(1)
    assert Krum(f=1, keep=None)(updates, [1] * 5) == 1.75
    grid = fixed(*(([x], 1) for x in (0, 1, 2, 4, 100)))
    assert final(HierarchicalStrategy(1, edge_rule=Krum(f=1)), grid, f32(0)) == 1


def test_an_impossible_f_is_refused_with_the_numbers():
    with pytest.raises(ValueError, match="at least 7 updates, not 5"):
        Krum(f=2)(points(0, 1, 2, 3, 4), [1] * 5)
    with pytest.raises(ValueError, match="at least 5 updates, not 4"):
        NearestNeighbourMixing(f=2)(points(0, 1, 2, 3), [1] * 4)


@pytest.mark.parametrize("seed", range(4))
def test_the_geometric_median_has_the_least_summed_distance(seed):
    table = np.random.default_rng(seed).standard_cauchy((5 + seed, 3))
    best = minimize(lambda z: np.linalg.norm(table - z, axis=1).sum(), table.mean(0), tol=1e-10).x
    np.testing.assert_allclose(GeometricMedian()(list(table), [1] * len(table)), best, atol=1e-4)


def test_the_geometric_median_leaves_a_point_that_is_only_the_coordinate_median():
    # The angle at the origin is below 120 degrees, so the Fermat point lies inside.
    corners = [np.array(x, float) for x in ([0, 0], [1, 0], [0, 1])]
    np.testing.assert_allclose(GeometricMedian()(corners, [1] * 3), (3 - 3**0.5) / 6, atol=1e-6)


@pytest.mark.parametrize("rule", ROBUST, ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_huge_update_with_a_forged_count_does_little(rule, dtype):
    honest = list(np.random.default_rng(0).normal(1, 0.01, (5, 4)).astype(dtype))
    updates = [np.full(4, np.finfo(dtype).max / 4), *honest]
    result = rule(updates, [10**9, 1, 1, 1, 1, 1])
    np.testing.assert_array_equal(result, rule(updates, [1] * 6))
    np.testing.assert_allclose(result, 1, atol=0.05)
    assert result.dtype == dtype


@pytest.mark.parametrize("rule", ROBUST, ids=repr)
def test_equal_updates_come_back_and_nan_is_refused(rule):
    np.testing.assert_allclose(rule(points(*[2] * 5), [1] * 5), 2)
    with pytest.raises(ValueError, match="finite"):
        rule(points(1, 2, np.nan, 3, 4), [1] * 5)


def test_a_filter_without_a_rule_or_with_the_wrong_output_is_named():
    with pytest.raises(TypeError, match=r"Clip\(radius=3\) \+ Mean\(\)"):
        HierarchicalStrategy(edge_rule=Clip(radius=3))

    def halve(updates, counts):
        return updates[:1]

    strategy = HierarchicalStrategy(1, edge_rule=Clip() + halve + Mean())
    with pytest.raises(RoundError, match="the filter halve must return 2 updates"):
        final(strategy, fixed(([1], 1), ([2], 1)), f32(0))


def test_each_round_records_how_much_of_each_update_was_trimmed():
    assert shares(TrimmedMean(count=1), [0, 5], [1, 1], [2, 2], [9, 9]) == [0.5, 0.5, 0, 1]
    # Two equal colluders share the one place that is cut.
    assert shares(TrimmedMean(count=1), [0], [1], [9], [9]) == [1, 0, 0.5, 0.5]
    assert shares(Krum(f=1), [0], [1], [2], [4], [100]) == [1, 0, 1, 1, 1]
    assert shares(Clip(radius=2) + Mean(), [1], [8]) == [0, 0.75]
    assert shares(NearestNeighbourMixing(f=1) + Median(), [0], [1], [2], [99]) == [0.25, 0, 0, 0.75]


@given(st.integers(1, 160), st.integers(0, 79), st.integers(0, 2**32))
def test_the_network_and_the_sort_select_what_a_plain_sort_does(count, cut, seed):
    cut = min(cut, (count - 1) // 2)
    table = np.random.default_rng(seed).integers(-9, 9, (count, 300)).astype(np.float32)
    plain = np.sort(table, axis=0)[cut : count - cut].mean(axis=0, dtype=np.float64)
    np.testing.assert_array_equal(TrimmedMean(count=cut)(list(table), [1] * count), f32(*plain))


@pytest.mark.parametrize("count", [1, 2, 9, 130])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused_wherever_it_is(count, bad):
    for place in range(count):
        with pytest.raises(ValueError, match="finite"):
            Median()(points(*(bad if k == place else k for k in range(count))), [1] * count)


@pytest.mark.parametrize("count", [7, 130])
def test_blocks_and_threads_change_nothing(monkeypatch, count):
    updates = list(np.random.default_rng(0).normal(size=(count, 1001)).astype(np.float32))
    whole = TrimmedMean(count=2)(updates, [1] * count)
    for name in ("NETWORK_COLUMNS", "SORTED_VALUES", "VALUES_FOR_A_THREAD"):
        monkeypatch.setattr(selection, name, 128)
    np.testing.assert_array_equal(TrimmedMean(count=2)(updates, [1] * count), whole)
