"""The noisy mean at an edge, and where the noise of Flower's wrappers comes from."""

import numpy as np
import pytest
from flwr.app import MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedflower.engines.in_process import InProcessGrid
from fedflower.server.aggregation import LIMITS
from strategies import HierarchicalStrategy
from strategies.messaging.stragglers import Stragglers
from strategies.tier import Options, PrivateMean, RoundState, Topology, edge_report, edge_samples
from tests.strategies.nodes import f32, final, fixed, grid_of, record


class RealNodes(InProcessGrid):
    """To a strategy, a Grid that is not known to be a simulation."""


def one_round(grid, arrays, clip=1.0, noise=1e-9, edges=1, **options):
    strategy = HierarchicalStrategy(edges, edge_rule=PrivateMean(clip=clip, noise=noise), **options)
    state, report = strategy.train_round(grid, RoundState(0, arrays), None, 10)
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
    assert (model["w"].mean(), model["w"].std()) == pytest.approx((0, 3 * 0.5 / 2), abs=0.008)
    assert PrivateMean(clip=0.5, noise=3)([zeros] * 2, [1, 1]).std() == pytest.approx(0.75, 0.02)


def test_each_edge_and_each_edge_round_draws_noise_of_its_own():
    grid = grid_of(4, lambda k, arrays, _: (arrays, 1))
    model, _ = one_round(grid, {"w": np.zeros(10**5)}, noise=1, edges=4, edge_rounds=9)
    assert model["w"].std() == pytest.approx((9 / 4) ** 0.5, rel=0.01)


def test_nothing_but_the_noisy_mean_depends_on_the_replies():
    def trained(k, arrays, config):
        return {"w": f32(k), "seen": np.array([k + 5]), "running_mean": f32(k + 5)}, 10 + k

    def silent(k, arrays, config):
        return (arrays, 0) if k else ({}, 1)

    start = {"w": f32(0), "seen": np.array([0]), "running_mean": f32(0)}
    (model, busy), (_, idle) = (
        one_round(grid_of(4, train), start, noise=1, edges=2) for train in (trained, silent)
    )
    assert (model["seen"], model["running_mean"]) == ([0], [0])
    assert edge_report.pack(busy) == edge_report.pack(idle)
    assert (busy.traffic, busy.metrics) == (idle.traffic, idle.metrics)
    assert ["dropped node 2" in warning for warning in idle.warnings()] == [True]


def test_the_sample_is_the_one_that_the_cloud_counted_whoever_is_busy(monkeypatch):
    free = {1, 2, 3, 4, 7}
    monkeypatch.setattr(Stragglers, "is_available", lambda _, grid, node: node - 2 in free)
    asked = []
    grid = grid_of(8, lambda k, arrays, _: asked.append(k) or (arrays, 1))
    one_round(grid, {"w": f32(0)}, fraction_train=0.5)
    [counted] = edge_samples(
        Options(fraction_train=0.5), Topology.in_blocks(range(2, 10), 1), 1, 1
    ).values()
    assert set(asked) == free & {client.id for client in counted} == {4}


def test_no_note_tells_of_a_clients_metrics():
    metrics = MetricRecord({"num-examples": 1, "accuracy": 7.0, "loss": [1.0] * 10**5})
    grid = grid_of(
        2, lambda k, arrays, _: RecordDict({"arrays": record(**arrays), "metrics": metrics})
    )
    for rule, is_noted in ((None, True), (PrivateMean(clip=1, noise=1), False)):
        strategy = HierarchicalStrategy(1, edge_rule=rule)
        strategy.limits = LIMITS
        _, report = strategy.train_round(grid, RoundState(0, {"w": f32(0)}), None, 10)
        assert any("left out a metric" in note for note in report.notes) == is_noted


@pytest.mark.parametrize(
    "rule",
    [
        PrivateMean(clip=1, noise=1),
        flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 1, 2),
        flower.DifferentialPrivacyServerSideAdaptiveClipping(
            flower.FedAvg(), 1, 2, clipped_count_stddev=1
        ),
    ],
)
@pytest.mark.parametrize("kind", [InProcessGrid, RealNodes])
def test_noise_follows_the_seed_in_a_simulation_alone(rule, kind):
    def model():
        grid = fixed(([1, 1], 1), ([2, 2], 1), grid=kind)
        return final(HierarchicalStrategy(1, edge_rule=rule, fraction_evaluate=0), grid, f32(0, 0))

    assert np.array_equal(model(), model()) == (kind is InProcessGrid)
