import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_to_proto  # private; used here only

from fedflower.engines.in_process import InProcessGrid
from fedflower.learning.devices import weights_of
from fedflower.learning.models.small import lenet
from strategies import HierarchicalStrategy, Sparsify, StochasticRounding, compression_mod
from strategies.compression import STYPE
from strategies.messaging import ModelSpec, from_record
from strategies.state import RoundState
from tests.strategies.nodes import f32, grid_of, record

BOTH = [Sparsify(keep=0.1), StochasticRounding(bits=4)]


def through(compressor, update, seed=0):
    base = {"w": np.zeros_like(update)}
    packed, error = compressor.pack(
        base, {"w": update}, ModelSpec(base), np.random.default_rng(seed)
    )
    return compressor.unpack(base, packed, ModelSpec(base))["w"], error


def compressing(clients, train, sizes=None, spoil=lambda reply: None):
    def measure(message, context, call_next):
        reply = call_next(message, context)
        spoil(reply)
        if sizes is not None:
            sizes.append(message_to_proto(reply).ByteSize())
        return reply

    app = ClientApp(mods=[measure, compression_mod])

    @app.train()
    def _train(message, context):
        arrays = train(context.node_config["partition-id"], from_record(message.content["arrays"]))
        content = {"arrays": record(**arrays), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    return InProcessGrid(app, clients)


def one_round(grid, start, **options):
    strategy = HierarchicalStrategy(1, **options)
    return strategy.train_round(grid, RoundState(0, start), None, 10)


@pytest.mark.parametrize(
    "compressor", [*BOTH, Sparsify(keep=0.5), StochasticRounding(bits=1)], ids=repr
)
def test_compression_is_unbiased_even_on_a_small_array(compressor):
    update = f32(3, -1, 0.25, 0, -2, 0.5, 1)
    draws = np.array([through(compressor, update, seed)[0] for seed in range(1500)])
    standard_error = draws.std(axis=0) / np.sqrt(len(draws))
    assert (np.abs(draws.mean(axis=0) - update) <= 4 * standard_error).all()
    assert standard_error.max() > 0


def test_sparsification_by_hand():
    # 2 of 8 ones become 4, so the error is (2 * 3² + 6 * 1²) / 8 = 1 / keep - 1.
    result, error = through(Sparsify(keep=0.25), np.ones(8, np.float32))
    assert (sorted(result), error) == ([0] * 6 + [4] * 2, 3)


def test_rounding_by_hand():
    # The norm is 5, so the 4 levels are 1.25 apart; 3 lies between 2.5 and 3.75.
    draws = np.array([through(StochasticRounding(bits=2), f32(3, -4), s)[0] for s in range(50)])
    assert (set(draws[:, 0]), set(draws[:, 1])) == ({2.5, 3.75}, {-3.75, -5})
    assert through(StochasticRounding(), f32(0, 0))[0].tolist() == [0, 0]
    assert through(StochasticRounding(), f32(0, -7))[0].tolist() == [0, -7]


@pytest.mark.parametrize("compressor", BOTH, ids=repr)
def test_the_serialised_message_is_at_least_four_times_smaller(compressor):
    start, sizes = weights_of(lenet((1, 28, 28), 10)), []
    grid = compressing(1, lambda _, arrays: {name: 2 * a for name, a in arrays.items()}, sizes)
    _, plain = one_round(grid, start)
    _, small = one_round(grid, start, client_compression=compressor, edge_compression=compressor)
    assert sizes[0] >= 4 * sizes[1]
    for link in ("client_to_edge", "edge_to_cloud"):
        assert plain.traffic[link] >= 4 * small.traffic[link]
    assert plain.traffic["edge_to_client"] == small.traffic["edge_to_client"]
    assert all(answer.metrics["compression-error"] > 0 for answer in small.results)


@pytest.mark.parametrize("compressor", BOTH, ids=repr)
def test_buffers_and_counters_travel_exactly(compressor):
    start = {"w": np.zeros(30, np.float16), "mean": f32(0, 0), "n": np.array(0), "s": f32(1)[0]}
    grid = compressing(3, lambda k, a: a | {"mean": f32(0.1, k), "n": np.array((3, 4, 8)[k])})
    options = {"client_compression": compressor, "edge_compression": compressor}
    state, _ = one_round(grid, start, buffers=["mean"], **options)
    for name, expected in (start | {"mean": f32(0.1, 1), "n": np.array(4)}).items():
        np.testing.assert_array_equal(state.arrays[name], expected, strict=True)


def test_each_tier_has_its_own_strength_and_an_ordinary_client_may_decline():
    grid = grid_of(1, lambda k, arrays, _: ({"w": arrays["w"] + 1}, 1))
    options = {"client_compression": Sparsify(keep=0.1), "edge_compression": Sparsify(keep=0.5)}
    state, _ = one_round(grid, {"w": np.zeros(10, np.float32)}, **options)
    assert sorted(state.arrays["w"]) == [0] * 5 + [2] * 5


@pytest.mark.parametrize("compressor", BOTH, ids=repr)
@pytest.mark.parametrize("fault", [lambda b: b[:-1], lambda b: b | 255, lambda b: b.astype(int)])
def test_a_spoilt_compressed_reply_is_dropped(compressor, fault):
    def spoil(reply):
        reply.content["arrays"] = record(w=fault(from_record(reply.content["arrays"])["w"]))
        reply.content["arrays"]["w"].stype = STYPE

    grid = compressing(1, lambda _, arrays: arrays, spoil=spoil)
    _, report = one_round(grid, {"w": np.ones(40, np.float32)}, client_compression=compressor)
    assert report.failures[0].party == "node 2"


@pytest.mark.parametrize("compressor", BOTH, ids=repr)
def test_compression_never_hides_a_nan(compressor):
    grid = compressing(1, lambda _, arrays: {"w": np.append(arrays["w"][1:], f32(np.nan))})
    _, report = one_round(grid, {"w": np.ones(99, np.float32)}, client_compression=compressor)
    assert "non-finite" in report.failures[0].reason
