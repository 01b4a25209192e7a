"""Secure sums under an honest edge: what it gets, what it sees, and what dropouts do."""

import json

import numpy as np
import pytest
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import Strategy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from strategies import (
    HierarchicalStrategy,
    Mean,
    Median,
    SecureAggregation,
    Sparsify,
    TrimmedMean,
    secure_aggregation_mod,
)
from strategies.secure import RECORD, fixed_point
from strategies.secure.fixed_point import Part
from strategies.secure.messages import WORDS
from strategies.tier import Range, SimulatedSums, Statistics, Topology
from tests.strategies.nodes import RealEdges, f32, fixed, grid_of, record
from tests.strategies.secure.parties import STEPS, Clients, failures, one_round, whole_numbers

LOOSE = Statistics({"sums": Range((300,), -1e20, 1e20)}, reduce="sum")


def with_mod(grid):
    inner, grid._app = grid._app, ClientApp(mods=[secure_aggregation_mod])
    grid._app.train()(lambda message, context: inner(message, context))
    return grid


def test_an_edge_sees_only_uniform_words_that_are_unrelated_to_the_updates():
    rng, size = np.random.default_rng(0), 20_000
    changes = [rng.normal(0, 0.01, size).astype(np.float32) for _ in range(4)]
    changes[3][:] = 0.5  # as far from uniform as can be
    sums = {k: {"sums": rng.uniform(0, 1e9, 300).astype(np.float32)} for k in range(4)}
    grid = Clients(changes, [1234567, 2, 3, 4], sums)
    _, report = one_round(grid, statistics=LOOSE)
    assert len(grid.seen) == 4 * 5
    for step, k, _, reply in grid.seen:
        assert list(reply.content) == [WORDS if step == "masked input" else RECORD]
        if step != "masked input":
            text = reply.content[RECORD]["json"].decode()
            assert list(reply.content[RECORD]) == ["json"]
            assert ":1234567" not in text
            assert changes[k][:2].tobytes().hex() not in text
            assert ("exponents" in json.loads(text)) == (step == "unmasking")  # then the group's
    assert len({len(each[RECORD]["json"]) for each in grid.replies("share keys").values()}) == 1
    inputs = grid.replies("masked input")
    narrow = {k: each[WORDS]["narrow"].numpy() for k, each in inputs.items()}
    # The masks are secret, and so unseeded. Each bound fails by chance less than once in 10⁹.
    for words in (*narrow.values(), narrow[0] - narrow[1], sum(narrow.values())):
        assert stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-10
        for change in changes[:3]:
            assert abs(np.corrcoef(words.view(np.int32), change)[0, 1]) < 6.5 / size**0.5
    for k, each in inputs.items():
        wide = each[WORDS]["wide"].numpy()
        assert stats.kstest(wide / 2**64, "uniform").pvalue > 1e-10
        assert abs(np.corrcoef(wide[2:].view(np.int64), sums[k]["sums"])[0, 1]) < 6.5 / 300**0.5
    of_clients = [(each.examples, each.metrics) for each in report.results if each.place.edge_round]
    assert of_clients == [(1234576 / 4, {})] * 4


@pytest.mark.parametrize("step", STEPS)
def test_a_client_that_dies_at_any_step_leaves_the_survivors_exact_sum(step):
    changes = whole_numbers(5)
    change, report = one_round(Clients(changes, dies_at={1: step}))
    counts = STEPS.index(step) > 2  # its input has come
    survivors = [each for k, each in enumerate(changes) if k != 1 or counts]
    assert np.array_equal(change, (np.sum(survivors, 0, float) / len(survivors)).astype(np.float32))
    assert list(failures(report)) == ([] if counts else [1])
    assert any("node 3 is in the sum, but left" in note for note in report.notes) == counts


@pytest.mark.parametrize("step", STEPS[1:])
def test_below_the_threshold_the_round_is_skipped_by_name_and_nothing_is_unmasked(step):
    grid = Clients(whole_numbers(5), dies_at={1: step, 2: step})
    change, report = one_round(grid)
    assert report.lost
    assert not change.any()
    assert step in failures(report)[1]
    assert "only 3 stayed to the end, of the 4 needed" in failures(report)[0]
    assert len(grid.replies("unmasking")) < 4


MAGNITUDES = st.sampled_from([0.0, 1e-45, 1e-30, 1e-3, 1.0, 16.0, 1e10, 3e38])


@settings(max_examples=25)
@given(
    clients=st.lists(
        st.tuples(
            MAGNITUDES,
            st.sampled_from([0, 1, 7, 0.5, 2**53]),
            st.sampled_from([None] * 12 + list(STEPS)),
        ),
        min_size=2,
        max_size=9,
    ),
    size=st.sampled_from([1, 3, 2**14 + 1]),
    group=st.sampled_from([None, None, 2]),
    seed=st.integers(0, 99),
)
def test_any_round_gives_the_mean_of_those_that_it_names_or_is_skipped(clients, size, group, seed):
    rng, (magnitudes, weights, deaths) = np.random.default_rng(seed), zip(*clients, strict=True)
    changes = [(m * rng.choice([-1, 1, rng.random()], size)).astype(np.float32) for m in magnitudes]
    grid = Clients(changes, list(weights), dies_at=dict(enumerate(deaths)))
    change, report = one_round(grid, SecureAggregation(group=group))
    results = {int(r.party[5:]) - 2: r.examples for r in report.results if r.place.edge_round}
    assert sorted([*results, *failures(report)]) == list(range(len(clients)))
    summed = [k for k, examples in results.items() if examples]
    assert len(summed) != 1
    if not any(deaths):
        simulated, _ = one_round(Clients(changes, list(weights)), SimulatedSums(group=group))
        assert change.tobytes() == simulated.tobytes()
        assert group or len(summed) == sum(map(bool, weights)) or sum(map(bool, weights)) == 1
    if not summed:
        assert not change.any()
        return
    total = sum(weights[k] for k in summed)
    exact = sum(weights[k] * changes[k].astype(float) for k in summed) / total
    # A dropout's values may have set the scale.
    largest = max(w * float(np.abs(c).max()) for w, c in zip(weights, changes, strict=True))
    assert np.abs(change - exact).max() <= 2**-19 * largest / total + 3e-45


@pytest.mark.parametrize("members", [2, 3, 7, 8, 99])
@pytest.mark.parametrize("bits", [32, 64])
def test_the_largest_values_of_a_full_group_do_not_overflow(members, bits):
    for value in (np.nextafter(2.0**16, 0), -np.nextafter(2.0**16, 0), 2.0**16, 5e-324, 1e300):
        [total] = fixed_point.unmasked_sum([Part(1, bits)], [[np.array([value])]] * members, 2)
        assert total[0] == pytest.approx(members * value, rel=1e-6, abs=0)


def test_statistics_keep_float32s_precision_whatever_their_declared_range():
    rng = np.random.default_rng(0)
    values = [(10 ** rng.uniform(3, 10, 300)).astype(np.float32) for _ in range(3)]
    sums = {k: {"sums": each} for k, each in enumerate(values)}
    _, report = one_round(Clients(whole_numbers(3), statistics=sums), statistics=LOOSE)
    assert np.array_equal(report.statistics["sums"], np.sum(values, 0, float).astype(np.float32))


def test_statistics_that_one_client_alone_has_are_not_summed():
    grid = Clients(whole_numbers(3), statistics={0: {"sums": np.ones(300, np.float32)}})
    change, report = one_round(grid, statistics=LOOSE)
    assert change.any()
    assert not report.statistics
    assert "had statistics for a sum to hide them" in report.notes[0]


def test_abstainers_hide_nobody():
    grid = Clients(whole_numbers(4), [0, 5, 0, 0])
    change, report = one_round(grid)
    assert not change.any()
    assert not report.lost
    assert {step for step, *_ in grid.seen} == {"advertise keys"}
    assert "node 3 abstained with its group" in report.notes[0]


def test_a_client_whose_update_is_not_finite_leaves_by_name():
    changes = whole_numbers(3)
    changes[2][0] = np.nan
    change, report = one_round(Clients(changes))
    assert np.array_equal(change, (changes[0] + changes[1]) / 2)
    assert failures(report) == {2: "its update cannot be used; its own log says why"}


def test_an_honest_edge_meets_a_clients_minimum_or_leaves_it_out():
    changes = whole_numbers(4)
    change, report = one_round(Clients(changes, min_groups={0: 4}))
    assert np.array_equal(change, sum(changes) / 4)
    change, report = one_round(Clients(changes, [1, 1, 1, 0], min_groups={0: 4}))
    assert np.array_equal(change, (changes[1] + changes[2]) / 2)
    assert failures(report) == {0: "it needs a sum of 4, and there are 3"}


def test_the_rule_acts_on_the_groups_sums_and_the_tolerance_follows():
    changes = [f32(x) for x in (1, 3, 4, 6, 7, 9, 1e6, 0, -5, -7)]
    rule, pairs = TrimmedMean(count=1), SecureAggregation(group=2)
    change, report = one_round(Clients(changes), pairs, edge_rule=rule)
    assert change == [5]
    left_out = [party for party, share in report.aggregations[0].trimmed_share.items() if share]
    assert left_out == ["node 8", "node 9", "node 10", "node 11"]
    topology = Topology.in_blocks(range(10), 1)
    bounds = [
        HierarchicalStrategy(1, edge_rule=Median(), secure_aggregation=secure)
        .bad_client_bound(topology)
        .clients
        for secure in (False, pairs, SecureAggregation(group=3), SecureAggregation(group=5))
    ]
    assert bounds == [4, 2, 1, 0]


def test_a_methods_checks_judge_each_groups_sum_and_name_all_its_members():
    honest = {"senders": f32(1), "images": f32(10), "features": f32(0, 0)}
    honest |= {"products": f32(10, 0, 10), "label-counts": f32(0), "label-features": f32([0, 0])}
    ranges = {name: Range(each.shape, -1e9, 1e9) for name, each in honest.items()}
    sums = dict.fromkeys(range(6), honest) | {
        0: honest | {"products": f32(-5, 0, 10)},  # no images give it, but its partner's hide that
        3: honest | {"products": f32(-50, 0, 10)},
    }
    grid, checked = Clients(whole_numbers(6), statistics=sums), Statistics(ranges, reduce="checked")
    _, report = one_round(grid, SecureAggregation(group=2), checked)
    reason = "in the sum of node 4, node 5, its sums are not those of any images"
    assert [each[1:] for each in report.suspects] == [("node 4", reason), ("node 5", reason)]
    assert report.statistics["images"] == 40


def test_a_plain_mean_ignores_the_weights_and_a_quorum_counts_clients():
    changes = whole_numbers(4)
    change, _ = one_round(Clients(changes, [1, 9, 9, 9]), edge_rule=Mean(), edge_quorum=4)
    assert np.array_equal(change, sum(changes) / 4)
    _, report = one_round(Clients(changes, dies_at={0: STEPS[0]}), edge_quorum=4)
    assert "below its quorum (3 of 4 replies)" in report.notes[0]


def test_a_repeated_round_is_summed_with_the_same_clients_or_not_at_all():
    changes = whole_numbers(5)
    grid = Clients(changes, dies_at={4: "masked input"})
    first, _ = one_round(grid)
    grid.dies_at, grid.dead = {}, set()
    again, report = one_round(grid)  # with the fifth client, the difference would be its update
    assert np.array_equal(first, again)
    assert list(failures(report)) == [4]
    grid.dead, grid.seen = {3}, []
    change, report = one_round(grid)
    assert not change.any()
    assert "the difference would show" in failures(report)[0]
    assert not grid.replies("masked input")


def test_a_large_statistic_that_repeats_is_held_to_its_first_sum_too():
    sums = {k: {"sums": np.full(300, k + 1, np.float32)} for k in range(3)}
    grid = Clients(whole_numbers(3), statistics=sums)
    one_round(grid, statistics=LOOSE)
    grid.changes, grid.dead = [each + 1 for each in grid.changes], {2}
    assert one_round(grid, statistics=LOOSE, number=2)[1].lost
    assert not one_round(grid, number=3)[1].lost


def test_an_ordinary_app_needs_one_argument_and_one_mod_in_any_loop_and_behind_real_edges():
    def train(k, arrays, config):
        step = np.float32(k + config["server-round"])
        return {
            "w": arrays["w"] + step,
            "wide": arrays["wide"] + k / 3,
            "n": arrays["n"] + 2,
        }, k + 1

    def run(strategy, grid, start=HierarchicalStrategy.start):
        first = record(w=f32(0, 1), wide=np.zeros(2), n=np.array(5))
        return {name: a.numpy() for name, a in start(strategy, grid, first, 2).arrays.items()}

    def strategy(secure=True):
        return HierarchicalStrategy({"a": [2, 3], "b": [4, 5, 6]}, secure_aggregation=secure)

    plain = run(strategy(False), with_mod(grid_of(5, train)))
    secure = run(strategy(), with_mod(grid_of(5, train)))
    flowers_loop = Strategy.start
    assert secure["n"] == 9
    assert secure["w"] == pytest.approx(plain["w"], rel=1e-6)
    assert secure["wide"] == pytest.approx(plain["wide"], rel=1e-12)
    looped = run(strategy(), with_mod(grid_of(5, train)), flowers_loop)
    assert all(np.array_equal(looped[name], secure[name]) for name in secure)
    remote = strategy()
    later = with_mod(grid_of(3, lambda k, *rest: train(k + 2, *rest)))
    cloud = RealEdges(remote, [with_mod(grid_of(2, train)), later], min_group=2)
    remote._given_topology = cloud.topology
    assert all(np.array_equal(a, secure[name]) for name, a in run(remote, cloud).items())


def test_an_app_without_the_mod_sends_nothing_and_is_told_what_it_lacks():
    grid = fixed(([1.0], 1), ([2.0], 1))
    grid.changes = [f32(0)]
    _, report = one_round(grid)
    assert "needs mods=[secure_aggregation_mod]" in failures(report)[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fraction_evaluate": 0.5}, "fraction_evaluate needs each client's own reply"),
        ({"client_compression": Sparsify()}, "client_compression needs"),
        ({"edge_rule": Median()}, "would get one sum"),
        ({"secure": SecureAggregation(group=5)}, "a sum needs 5 clients, and edge-0 has 4"),
        (
            {"secure": SecureAggregation(group=2), "edge_rule": TrimmedMean(count=1)},
            "only each group's sum",
        ),
    ],
)
def test_what_cannot_work_on_sums_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        one_round(Clients(whole_numbers(4)), **options)
