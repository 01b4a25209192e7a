import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import trim_mean

from strategies import Mean, Median, TrimmedMean, WeightedMean

RULES = [Mean(), WeightedMean(), Median(), TrimmedMean(count=1), TrimmedMean(fraction=0.3)]
shapes = st.tuples(st.integers(3, 12), st.integers(1, 6))
tables = arrays(np.float32, shapes, elements=st.floats(-1e3, 1e3, width=32))
extreme = arrays(
    np.float32, shapes, elements=st.floats(width=32, allow_nan=False, allow_infinity=False)
)


def counts_for(table):
    return list(range(1, len(table) + 1))


@given(tables, st.floats(0, 0.499))
def test_trimmed_mean_agrees_with_scipy(table, fraction):
    result = TrimmedMean(fraction=fraction)(list(table), counts_for(table))
    np.testing.assert_allclose(result, trim_mean(table.astype(float), fraction), atol=1e-4)


@given(tables)
def test_the_others_agree_with_numpy(table):
    counts, exact = counts_for(table), table.astype(float)
    for rule, expected in (
        (Mean(), exact.mean(axis=0)),
        (WeightedMean(), np.average(exact, axis=0, weights=counts)),
        (Median(), np.median(exact, axis=0)),
    ):
        np.testing.assert_allclose(rule(list(table), counts), expected, atol=1e-4)


@pytest.mark.parametrize("rule", RULES, ids=repr)
@given(table=extreme)
def test_the_result_lies_among_the_updates_and_leaves_them_alone(rule, table):
    before = table.copy()
    result = rule(list(table), counts_for(table))
    assert result.dtype == np.float32
    assert (table.min(axis=0) <= result).all()
    assert (result <= table.max(axis=0)).all()
    np.testing.assert_array_equal(table, before)


@pytest.mark.parametrize("rule", RULES, ids=repr)
@given(table=tables, shift=st.integers(-100, 100))
def test_order_does_not_matter_and_a_shift_carries_through(rule, table, shift):
    counts = counts_for(table)
    moved = rule(list(table[::-1] + shift), counts[::-1])
    np.testing.assert_allclose(moved, rule(list(table), counts) + shift, atol=1e-3)


@given(tables, st.sampled_from([-3e38, 3e38]))
def test_as_many_liars_as_the_trim_cannot_leave_the_honest_range(honest, lie):
    liars = [np.full(honest.shape[1], lie, np.float32)] * 2
    for rule in (TrimmedMean(count=2), Median()):
        result = rule([*liars, *honest], [10**9, 10**9, *counts_for(honest)])
        assert (honest.min(axis=0) <= result).all()
        assert (result <= honest.max(axis=0)).all()


def test_a_vector_longer_than_one_block():
    table = np.random.default_rng(0).normal(size=(5, 40_001))
    np.testing.assert_allclose(Median()(list(table), [1] * 5), np.median(table, axis=0))


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize(
    ("updates", "words"),
    [
        ([], "at least one"),
        ([[1.0], [1.0, 2.0], [1.0]], "equally long"),
        ([[1.0], [np.nan], [1.0]], "finite"),
        ([[1.0], [-np.inf], [1.0]], "finite"),
    ],
)
def test_bad_updates_are_refused(rule, updates, words):
    with pytest.raises(ValueError, match=words):
        rule([np.array(update) for update in updates], [1] * len(updates))


def test_a_trim_that_leaves_nothing_is_never_a_mean():
    with pytest.raises(ValueError, match="cutting 2 from each end of 4 updates"):
        TrimmedMean(count=2)([np.zeros(1)] * 4, [1] * 4)


@pytest.mark.parametrize(
    "options", [{"count": -1}, {"count": 0.2}, {"fraction": 0.5}, {"count": 1, "fraction": 0.1}]
)
def test_an_impossible_trim_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        TrimmedMean(**options)


@pytest.mark.parametrize("counts", [[0, 0], [-1, 2], [1], [np.nan, 1]])
def test_bad_counts_are_refused(counts):
    with pytest.raises(ValueError, match="counts"):
        WeightedMean()([np.zeros(1)] * 2, counts)
