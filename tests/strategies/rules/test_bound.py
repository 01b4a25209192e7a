import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies import Clip, HierarchicalStrategy, Krum, Mean, Median, TrimmedMean, WeightedMean
from strategies.rules.bound import two_tier_bound
from tests.strategies.nodes import edges_of, f32, final, fixed

FIVE_OF_TEN = [10] * 5
HONEST = st.floats(-100, 100, width=32)
ANYTHING = st.floats(width=32, allow_nan=False, allow_infinity=False)


@st.composite
def systems(draw):
    """Unequal edges, and a trim or a median at each tier."""
    sizes = draw(st.lists(st.integers(1, 7), min_size=1, max_size=5))

    def rule(updates):
        counts = st.integers(0, (updates - 1) // 2).map(lambda b: TrimmedMean(count=b))
        shares = st.floats(0, 0.49).map(lambda share: TrimmedMean(fraction=share))
        return draw(st.just(Median()) | counts | shares)

    members = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    edges = {f"e{k}": each.tolist() for k, each in enumerate(members)}
    rules = {"edge_rule": rule(min(sizes)), "cloud_rule": rule(len(sizes))}
    return HierarchicalStrategy(edges_of(**edges), **rules), list(edges.values())


def bound_of(strategy):
    return strategy.bad_client_bound(strategy._given_topology or strategy._last_round.topology)


def worst_first(strategy, members):
    """Order the clients so that each one does the most harm: b + 1 on each cheapest edge."""
    spoiling = [each[: strategy.edge_rule.trimmed(len(each)) + 1] for each in members]
    return [client for each in sorted(spoiling, key=len) for client in each]


@given(systems(), st.data())
def test_within_the_bound_every_coordinate_stays_in_the_honest_range(system, data):
    strategy, members = system
    clients = sum(map(len, members))
    order = data.draw(st.permutations(range(clients)) | st.just(worst_first(strategy, members)))
    bad = order[: bound_of(strategy).clients]
    values = [data.draw(st.tuples(*[ANYTHING if k in bad else HONEST] * 2)) for k in range(clients)]
    counts = [data.draw(st.integers(1, 10**9)) for _ in range(clients)]
    start = f32(*data.draw(st.tuples(HONEST, HONEST)))
    result = final(strategy, fixed(*zip(values, counts, strict=True)), start)
    honest = np.array([values[k] for k in range(clients) if k not in bad])
    assert (honest.min(axis=0) - 1e-4 <= result).all()
    assert (result <= honest.max(axis=0) + 1e-4).all()


@given(systems(), st.sampled_from(["skip", "mean"]), st.integers(1, 3), st.data())
def test_within_the_lower_bound_bad_clients_may_also_send_nan(system, too_few, quorum, data):
    strategy, members = system
    strategy.too_few, strategy.edge_quorum = too_few, min(quorum, *map(len, members))
    clients = sum(map(len, members))
    bad = data.draw(st.permutations(range(clients)))[: bound_of(strategy).always]
    lies = {k: data.draw(st.sampled_from([1e9, np.nan])) for k in bad}
    assert final(strategy, fixed(*(([lies.get(k, 0)], 1) for k in range(clients))), f32(0)) == 0


@pytest.mark.parametrize(
    ("cloud_rule", "result", "bound"), [(Median(), 500, (8, 6)), (TrimmedMean(count=2), 0, (8, 8))]
)
def test_one_nan_that_silences_a_small_edge_lowers_the_bound_of_a_median(cloud_rule, result, bound):
    values = [np.nan, *[0] * 4, *[1000, 1000, 1000, 0, 0] * 2, *[0] * 10]
    strategy = HierarchicalStrategy(5, edge_rule=TrimmedMean(count=2), cloud_rule=cloud_rule)
    assert final(strategy, fixed(*(([value], 1) for value in values)), f32(0)) == result
    assert bound_of(strategy)[:2] == bound


def test_a_subclass_that_computes_something_else_has_no_bound_and_keeps_its_names():
    class Soft(TrimmedMean):
        def __call__(self, updates, counts):
            return np.mean(updates, axis=0)

    strategy = HierarchicalStrategy(1, edge_rule=Soft(count=1))
    strategy.bound = 3.0
    assert final(strategy, fixed(([0], 1), ([0], 1), ([9], 1)), f32(0)) == 3
    assert bound_of(strategy).clients is None


@given(systems())
def test_one_more_in_the_worst_places_breaks_it(system):
    strategy, members = system
    bad = worst_first(strategy, members)[: bound_of(strategy).clients + 1]
    replies = [([1e9 * (k in bad)], 1) for k in range(sum(map(len, members)))]
    assert final(strategy, fixed(*replies), f32(0)) > 1e6


@pytest.mark.parametrize(
    ("edge", "cloud", "hostile", "tolerated"),
    [
        (TrimmedMean(), TrimmedMean(), 0, 5),
        (Median(), Median(), 0, 14),
        (TrimmedMean(count=2), WeightedMean(), 0, 2),
        (Mean(), Median(), 0, 2),
        (Median(), Median(), 1, 9),
        (Median(), Mean(), 1, None),
        (Krum(), Median(), 0, None),
        (Clip() + Median(), Median(), 0, None),
    ],
)
def test_fifty_clients_on_five_edges(edge, cloud, hostile, tolerated):
    assert two_tier_bound(edge, FIVE_OF_TEN, cloud, hostile).clients == tolerated


def test_a_strategy_logs_its_bound_and_a_trim_of_nothing(caplog):
    grid = fixed(*[([1], 1)] * 6)
    final(HierarchicalStrategy(2, edge_rule=Median(), cloud_rule=TrimmedMean()), grid, f32(0))
    assert "Sure to tolerate 1 bad client," in caplog.text
    assert "trims none of 2 updates" in caplog.text
    final(HierarchicalStrategy(1, edge_rule=Krum()), grid, f32(0))
    assert "Krum(f=1, keep=1) has no such bound" in caplog.text
