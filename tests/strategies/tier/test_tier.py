"""Trees of tiers, built by hand and behind real edges."""

import functools
import gc
import weakref

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvgM

from fedflower.core import seeds
from strategies import HierarchicalStrategy, Mean, Median, Sparsify, WeightedMean, sampling, tier
from strategies.messaging import Exchange, ModelSpec
from strategies.tier.aggregators import RuleAggregator
from strategies.tier.children import Clients, Running, Tiers
from strategies.tier.context import RoundContext
from strategies.tier.rule import Rules
from strategies.tier.tier import Tier
from tests.strategies.nodes import RealEdges, f32, fixed, grid_of


def test_three_levels_by_hand():
    # Client k adds STEPS[k] to the model that it gets, and has COUNTS[k] samples.
    steps, counts = [1, 5, 8, 0, 2, 100], [3, 1, 4, 1, 1, 1]
    grid = grid_of(6, lambda k, arrays, _: ({"w": arrays["w"] + steps[k]}, counts[k]))
    model = {"w": f32(10)}
    context = RoundContext(tier.Options(), ModelSpec(model), tier.RoundState(1, {}), Rules())

    def build(name, number, kind, children, rule, rounds):
        if kind is Clients:
            children = [tier.Client(k, k + 2, f"client-{k}", name) for k in children]
            below = Clients(context, name, {client.node_id: client for client in children})
        else:
            below = Tiers(context, name, None)
        own = functools.partial(context.rule, name, rule)
        aggregator = functools.partial(RuleAggregator, below, own, 1)
        return Tier(name, number, below, lambda step: children, aggregator, rounds)

    # An edge round moves a by (3*1 + 1*5) / 4 = 2, b by 8, and c by the median, 2.
    a = build("a", 0, Clients, [0, 1], WeightedMean(), 2)
    b = build("b", 1, Clients, [2], WeightedMean(), 2)
    c = build("c", 2, Clients, [3, 4, 5], Median(), 3)
    # A regional round moves north by (4*4 + 4*16) / 8 = 10, and south by 6.
    north = build("north", 0, Tiers, [a, b], WeightedMean(), 3)
    south = build("south", 1, Tiers, [c], WeightedMean(), 1)
    cloud = build("cloud", 0, Tiers, [north, south], Mean(), 2)

    running, sent = Running(cloud.run(model, tier.Step(1), {})), []
    while not running.result:
        messages = [message for batch in running.batches() for message in batch.messages({})]
        sent.append(len(messages))
        running.deliver(Exchange(grid, messages, window=6, timeout=9))
    assert running.result.payloads["model"]["w"] == 10 + 2 * (3 * 10 + 6) / 2
    assert sent == [6, 6, 6, 3, 3, 3] * 2  # siblings train side by side for as long as both can
    assert running.result.weight == 8 + 3


def towards(first):
    def train(k, arrays, config):
        target = np.random.default_rng(first + k).normal(size=50).astype(np.float32)
        return {"w": (arrays["w"] + target) / 2}, 3 + first + k

    return train


@pytest.mark.parametrize(
    "options",
    [{}, {"edge_rule": Median(), "fraction_train": 0.75}, {"edge_compression": Sparsify()}],
    ids=str,
)
def test_real_edges_give_the_bits_of_local_ones(options):
    def trained(strategy, grid, topology):
        state = tier.RoundState(0, {"w": np.zeros(50, np.float32)}, topology)
        for _ in range(3):
            state, _ = strategy.train_round(grid, state, None, 9)
        return state.arrays["w"].tobytes()

    local, remote = (HierarchicalStrategy(2, 2, cloud_momentum=0.5, **options) for _ in range(2))
    edges = RealEdges(remote, [grid_of(4, towards(0)), grid_of(4, towards(4))])
    assert trained(remote, edges, edges.topology) == trained(local, grid_of(8, towards(0)), None)


@pytest.mark.parametrize(
    ("second", "model", "words"),
    [
        (([5], 1), 3, None),
        (([np.nan], 1), 0, "dropped edge-0: it withheld the model of 1 client(s)"),
        (([5], 0), 0, "edge-0: withheld the model of 1 client(s), since it has --min-group 2"),
    ],
    ids=["two", "one fails", "one abstains"],
)
def test_a_real_edge_sends_up_no_model_of_fewer_clients_than_its_min_group(second, model, words):
    strategy = HierarchicalStrategy(1, 2)
    edges = RealEdges(strategy, [fixed(([1], 1), second)], min_group=2)
    state, report = strategy.train_round(
        edges, tier.RoundState(0, {"w": f32(0)}, edges.topology), None, 9
    )
    assert state.arrays["w"] == model
    assert bool(edges.answers[0][0].content.array_records) == (words is None)
    assert words is None or any(words in warning for warning in report.warnings())
    assert report.lost == np.isnan(second[0][0])


def test_a_real_edge_samples_no_fewer_clients_than_its_min_group():
    strategy = HierarchicalStrategy(1, fraction_train=0.2)
    edges = RealEdges(strategy, [fixed(([3], 1), ([3], 1), ([3], 1))], min_group=2)
    clients, nodes = edges.topology.clients, edges.topology.edge_nodes
    topology = tier.Topology(clients, nodes, min_groups={"edge-0": 2})
    state, report = strategy.train_round(
        edges, tier.RoundState(0, {"w": f32(0)}, topology), None, 9
    )
    assert (state.arrays["w"], report.aggregations[0].updates) == (3, 2)


@pytest.mark.parametrize(("room", "timeouts"), [(12, 4), (11, 8)])
def test_the_cloud_allows_for_replies_that_reach_an_edge_in_turn(room, timeouts, monkeypatch):
    monkeypatch.setattr("strategies.messaging.PREFETCH_BYTES", room)
    strategy = HierarchicalStrategy(1, 2)
    topology, model = RealEdges(strategy, [fixed(*[([1], 1)] * 3)]).topology, {"w": f32(0)}
    state = tier.RoundState(0, model, topology)
    context = RoundContext(strategy, ModelSpec(model), state, Rules(), timeout=10)
    assert strategy._reply_deadline(context) == 10 * timeouts


def test_a_withheld_update_does_not_go_up_later_in_a_rules_momentum():
    def train(k, arrays, config):
        is_first = config["server-round"] == 1
        return {"w": arrays["w"] + (8 if is_first else 0)}, int(not (is_first and k))

    strategy = HierarchicalStrategy(1, edge_rule=FedAvgM(server_momentum=0.5))
    edges = RealEdges(strategy, [grid_of(2, train)], min_group=2)
    state = tier.RoundState(0, {"w": f32(0)}, edges.topology)
    for _ in range(2):
        state, report = strategy.train_round(edges, state, None, 9)
    assert (state.arrays["w"], report.results[-1].party) == (0, "edge-0")


def test_under_a_mean_no_earlier_update_is_held_while_a_client_trains():
    class Watching(tier.Observer):
        def on_client_update(self, place, update):
            seen.append(weakref.ref(update.payloads["model"]["w"]))

    def train(k, arrays, config):
        gc.collect()
        held.append(sum(each() is not None for each in seen))
        return {"w": arrays["w"] + 1}, 1

    seen, held, start = [], [], tier.RoundState(0, {"w": f32(0)})
    HierarchicalStrategy(2, window=1).train_round(grid_of(6, train), start, None, 9, [Watching()])
    assert (len(seen), held) == (6, [0] * 6)


def test_the_two_packages_derive_the_same_streams():
    assert sampling.stream(3, "train", 1, 2).random() == seeds.stream(3, "train", 1, 2).random()
