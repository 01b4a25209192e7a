"""The noisy mean at an edge, what else may leave it, and where noise comes from."""

import numpy as np
import pytest
from flwr.app import MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from scipy import stats

from fedflower.engines.in_process import InProcessGrid
from fedflower.server.aggregation import LIMITS
from strategies import HierarchicalStrategy, tier
from strategies.tier.privacy import gaussian
from tests.strategies.nodes import RealEdges, f32, final, fixed, grid_of, record

SHARES = tier.MethodRequest(statistics=tier.Statistics({"s": tier.Range((2,), 0, 1)}, norm=1))


def private(edges=1, clip=1.0, noise=1e-9, repeatable=False, **options):
    strategy = HierarchicalStrategy(edges, **options)
    strategy.edge_privacy = tier.Privacy(clip=clip, noise=noise, repeatable=repeatable)
    return strategy


def one_round(grid, arrays, request=None, **options):
    start = tier.RoundState(0, arrays)
    state, report = private(**options).train_round(grid, start, None, 10, request=request)
    return state.arrays, report


def test_updates_are_clipped_and_unweighted_and_a_silent_client_counts_as_zero():
    grid = fixed(([3e30, 4e30], 1000), ([0.1, 0], 1), ([9, 9], 0), ([np.nan, 0], 1))
    model, _ = one_round(grid, {"w": f32(0, 0)})
    assert model["w"] == pytest.approx([0.7 / 4, 0.8 / 4])


@pytest.mark.parametrize("count", [1, 0])
def test_the_noise_has_its_deviation_even_if_everybody_abstains(count):
    zeros = np.zeros(10**5, np.float32)
    grid = grid_of(4, lambda *_: ({"w": zeros}, count))
    model, _ = one_round(grid, {"w": zeros}, clip=0.5, noise=3, fraction_train=0.5)
    assert (model["w"].mean(), model["w"].std()) == pytest.approx((0, 3 * 0.5 / 2), abs=0.015)


def test_the_sampler_is_standard_normal_and_finite_at_both_ends_of_its_bytes():
    values = gaussian(200_001, np.random.default_rng(0).bytes)
    assert stats.kstest(values, "norm").pvalue > 0.01
    for byte in (b"\x00", b"\xff"):
        assert np.isfinite(gaussian(3, lambda count, byte=byte: byte * count)).all()


@pytest.mark.parametrize("repeatable", [False, True])
def test_each_edge_and_each_edge_round_draws_noise_of_its_own(repeatable):
    grid, options = grid_of(4, lambda k, arrays, _: (arrays, 1)), {"repeatable": repeatable}
    model, _ = one_round(grid, {"w": np.zeros(10**5)}, noise=1, edges=4, edge_rounds=9, **options)
    assert model["w"].std() == pytest.approx((9 / 4) ** 0.5, rel=0.015)


def with_shares(k, arrays, config):
    content = {"arrays": record(**arrays), "statistics": record(s=f32(0.25, 0.75))}
    return RecordDict({**content, "metrics": MetricRecord({"num-examples": 1})})


def test_statistics_get_noise_in_proportion_to_their_norm_and_stay_within_their_bounds():
    def released(noise):
        options = {"edges": {"a": range(2, 10)}, "clip": 9, "noise": noise}
        _, report = one_round(grid_of(8, with_shares), {"w": f32(0)}, SHARES, **options)
        return report.statistics["s"]

    assert released(1e-9) == pytest.approx([2, 6])
    assert np.std([released(0.1) - [2, 6] for _ in range(100)]) == pytest.approx(0.1, rel=0.3)
    assert all(0 <= value <= 8 for _ in range(10) for value in released(100))


def test_a_real_edge_sends_the_same_bytes_whatever_its_clients_reply_but_for_their_changes():
    def talkative(k, arrays, config):
        metrics = {"num-examples": 10 + k, "accuracy": 7.0, "loss": [1.0] * 10**4}
        sent = arrays | {"seen": np.array([k + 5]), "running_mean": f32(k + 5)}
        content = {"arrays": record(**sent), "statistics": record(s=f32(0, 0))}
        return RecordDict({**content, "metrics": MetricRecord(metrics), "more": record(x=f32(k))})

    def silent(k, arrays, config):
        return (arrays, 0) if k else ({}, 1)

    def sent_up(train):
        strategy = private(noise=1, repeatable=True, edge_rounds=2)
        strategy.limits = LIMITS
        edges = RealEdges(strategy, [grid_of(3, train)], sizes=[5, 6, 7])
        start = {"w": f32(0), "seen": np.array([0]), "running_mean": f32(0)}
        state = tier.RoundState(0, start, edges.topology)
        state, _ = strategy.train_round(edges, state, None, 10, request=SHARES)
        assert (state.arrays["seen"], state.arrays["running_mean"]) == ([0], [0])
        [(reply, report)] = edges.answers
        return {name: dict(each) for name, each in reply.content.items()}, report.warnings()

    (busy, _), (idle, logged) = sent_up(talkative), sent_up(silent)
    assert busy == idle
    assert busy["metrics"] == {"num-examples": 3}
    assert ["dropped client-0" in warning for warning in logged] == [True, True]


def test_a_private_edge_passes_on_no_evaluation():
    edges = RealEdges(strategy := private(), [fixed(([1], 1), ([1], 1))])
    state, _ = strategy.train_round(
        edges, tier.RoundState(0, {"w": f32(0)}, edges.topology), None, 9
    )
    report = strategy.evaluate_round(edges, state, None, 9)
    assert (report.results, "no evaluation" in report.failures[0].reason) == ([], True)


def test_the_sample_is_the_one_that_the_cloud_counted_whoever_is_busy():
    class Busy(InProcessGrid):
        def unavailable(self, node_ids):
            return {node for node in node_ids if node % 2}

    asked = []
    grid = grid_of(8, lambda k, arrays, _: asked.append(k) or (arrays, 1), Busy)
    _, report = one_round(grid, {"w": f32(0)}, fraction_train=0.5)
    counted = tier.edge_sample(tier.Topology.in_blocks(range(2, 10), 1).clients, 4, 0, tier.Step(1))
    assert set(asked) == {client.id for client in counted if client.id % 2 == 0}
    assert len(asked) < report.aggregations[0].updates == 4


def differ(build):
    first, second = (final(build(), fixed(([1, 1], 1), ([2, 2], 1)), f32(0, 0)) for _ in range(2))
    return not np.array_equal(first, second)


@pytest.mark.parametrize("repeatable", [False, True])
def test_noise_follows_the_seed_only_when_asked(repeatable):
    assert differ(lambda: private(noise=1, repeatable=repeatable)) != repeatable


@pytest.mark.parametrize(
    "rule",
    [
        flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 2),
        flower.DifferentialPrivacyServerSideAdaptiveClipping(
            flower.FedAvg(), 1, 2, clipped_count_stddev=1
        ),
    ],
)
def test_the_noise_of_flowers_wrappers_never_follows_the_seed(rule):
    assert differ(lambda: HierarchicalStrategy(1, edge_rule=rule, fraction_evaluate=0))
