import io

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict

from fedflower.engines.in_process import InProcessGrid
from strategies import HierarchicalStrategy, Mean, Median, RoundError, TrimmedMean, WeightedMean
from strategies.state import RoundState
from tests.strategies.nodes import edges_of, f32, final, fixed, grid_of, record

RULES = [WeightedMean(), Mean(), Median(), TrimmedMean(fraction=0.4)]
LIMIT = np.finfo(np.float32).max


def one_round(strategy, grid, start, timeout=10):
    state, report = strategy.train_round(grid, RoundState(0, {"w": start}), None, timeout)
    return state.arrays["w"].tolist(), report


def raw(data, shape=(2,), dtype="float32"):
    arrays = ArrayRecord({"w": Array(dtype, shape, "numpy.ndarray", data)})
    return RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})


def under_header(shape, descr="<f4"):
    file = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + bytes(8)


GOOD = {"w": f32(9, 9)}
BAD_REPLIES = {
    "nan": (({"w": f32(np.nan, 0)}, 1), "non-finite"),
    "inf": (({"w": f32(np.inf, 0)}, 1), "non-finite"),
    "beyond float32": (({"w": np.array([1e300, 0])}, 1), "non-finite"),
    "would broadcast": (({"w": f32(9)}, 1), "shape (1,), not (2,)"),
    "missing array": (({}, 1), "'w' is missing"),
    "extra array": ((GOOD | {"x": f32(1)}, 1), "'x' is not in the model"),
    "text": (({"w": np.array(["a", "b"])}, 1), "dtype"),
    "negative count": ((GOOD, -5), "-5"),
    "nan count": ((GOOD, float("nan")), "nan"),
    "huge count": ((GOOD, 1e308), "num-examples"),
    "list count": ((GOOD, [1]), "num-examples"),
    "no count": (RecordDict({"arrays": record(**GOOD)}), "no 'num-examples'"),
    "no arrays": (RecordDict({"m": MetricRecord({"num-examples": 1})}), "0 array records"),
    "garbage": (raw(b"\x80\x04garbage"), "not a valid"),
    "truncated": (raw(Array(f32(9, 9)).data[:-1]), "not a valid"),
    "lying header": (raw(under_header((10**12,))), "not a valid"),
    "negative length": (raw(under_header((-1,)), (-1,)), "not a valid"),
    "subarrays": (raw(under_header((2,), "(2,)<f4"), (2,), "('<f4', (2,))"), "not a valid"),
    "lying shape": (raw(Array(f32(9, 9)).data, (7,)), "declares"),
}


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("fault", BAD_REPLIES)
def test_a_bad_reply_is_dropped_by_name(rule, fault):
    reply, words = BAD_REPLIES[fault]
    replies = [({"w": f32(1, 1)}, 1), ({"w": f32(3, 3)}, 1), reply, ({"w": f32(2, 2)}, 1)]
    strategy = HierarchicalStrategy(edges_of(a=range(4)), edge_rule=rule)
    model, report = one_round(strategy, grid_of(4, lambda k, *_: replies[k]), f32(0, 0))
    assert model == [2, 2]
    [drop] = report.failures
    assert drop.party == "node 4"
    assert words in drop.reason


def test_a_client_that_raises_is_logged_by_name(caplog):
    grid = grid_of(2, lambda k, *_: ({"w": f32(6 / k)}, 1))
    assert final(HierarchicalStrategy(1), grid, f32(0)) == 6
    assert "dropped node 2: ZeroDivisionError" in caplog.text


def test_other_record_names_and_float_widths_are_accepted():
    metrics = MetricRecord({"num-examples": 2, "loss": float("nan")})
    content = RecordDict({"weights": record(w=np.array([1.5])), "stats": metrics})
    result = HierarchicalStrategy(1).start(grid_of(1, lambda *_: content), record(w=f32(0)), 1)
    np.testing.assert_array_equal(result.arrays["w"].numpy(), f32(1.5), strict=True)
    assert dict(result.train_metrics_clientapp[1]) == {"num-examples": 2}


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("start", [0, -LIMIT])
def test_values_at_the_float32_limit_do_not_overflow(rule, start):
    strategy = HierarchicalStrategy(2, edge_rule=rule, cloud_rule=rule, cloud_momentum=0.9)
    assert final(strategy, fixed(*[([LIMIT], 10**9)] * 4), f32(start), 2) == LIMIT


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_when_all_abstain_the_model_stays_and_the_round_says_why(rule):
    strategy = HierarchicalStrategy(1, edge_rule=rule)
    grid = fixed(([1, 2], 0), ([3, 4], 0))
    model, report = one_round(strategy, grid, f32(7, 7))
    assert model == [7, 7]
    assert "2 abstained" in report.notes[0]
    assert not report.failures
    assert final(strategy, grid, f32(7, 7), rounds=5).tolist() == [7, 7]


@pytest.mark.parametrize("rule", [Mean(), Median(), TrimmedMean(count=1)], ids=repr)
def test_an_abstention_enters_no_rule(rule):
    grid = fixed(([1], 5), ([2], 5), ([3], 5), ([100], 0), ([100], 0))
    assert final(HierarchicalStrategy(1, edge_rule=rule), grid, f32(0)) == 2


def test_abstaining_in_the_last_edge_round_keeps_the_first_one():
    grid = grid_of(1, lambda k, arrays, config: ({"w": f32(4)}, 2 - config["edge-round"]))
    assert final(HierarchicalStrategy(1, 2), grid, f32(0)) == 4


def test_an_edge_without_a_usable_reply_skips_the_round():
    grid = fixed(([np.nan], 50), ([3], 1))
    model, report = one_round(HierarchicalStrategy(edges_of(a=[0], b=[1])), grid, f32(0))
    assert model == [3]
    assert [drop.party for drop in report.failures] == ["node 2", "a"]
    assert not report.lost


def test_three_lost_rounds_in_a_row_end_the_run_with_the_last_good_model():
    asked = []

    def train(k, arrays, config):
        asked.append(config["server-round"])
        return {"w": arrays["w"] + (1 if asked[-1] in (1, 4) else np.nan)}, 1

    with pytest.raises(RoundError, match=r"3 cloud rounds in a row.*node 2") as raised:
        final(HierarchicalStrategy(1), grid_of(1, train), f32(0), rounds=20)
    assert asked == [1, 2, 3, 4, 5, 6, 7]
    assert raised.value.result.arrays["w"].numpy() == 2


@pytest.mark.parametrize(
    ("too_few", "expected", "words"), [("skip", 0, "unchanged"), ("mean", 2, "plain mean")]
)
def test_too_few_updates_are_announced(too_few, expected, words):
    strategy = HierarchicalStrategy(1, edge_rule=TrimmedMean(count=1), too_few=too_few)
    model, report = one_round(strategy, fixed(([1], 1), ([3], 9), ([np.nan], 1)), f32(0))
    assert model == [expected]
    assert "(2 of 3)" in report.notes[0]
    assert words in report.notes[0]


def test_abstention_is_no_fault_where_the_mean_would_have_served():
    strategy = HierarchicalStrategy(1, edge_rule=TrimmedMean(count=1), too_few="mean")
    assert final(strategy, fixed(([1], 0), ([1], 0)), f32(7), rounds=4) == 7


def test_a_float64_reply_that_would_overflow_the_sum_is_named():
    grid = grid_of(3, lambda k, *_: ({"w": np.array([(1.0, 1e308, 3.0)[k]])}, 10))
    model, report = one_round(HierarchicalStrategy(1), grid, np.zeros(1))
    assert (model, report.failures[0].party) == ([2], "node 3")


def test_too_few_updates_can_be_an_error():
    strategy = HierarchicalStrategy(1, edge_rule=TrimmedMean(count=1), too_few="error")
    with pytest.raises(RoundError, match="2 of 3"):
        final(strategy, fixed(([1], 1), ([3], 1), ([np.nan], 1)), f32(0))


def test_a_rule_that_could_never_run_is_refused_at_the_start():
    with pytest.raises(ValueError, match=r"cloud_rule .* needs 3 updates"):
        final(
            HierarchicalStrategy(2, cloud_rule=TrimmedMean(count=1)), fixed(*[([1], 1)] * 2), f32(0)
        )


def test_a_rules_output_is_checked():
    def scalar(updates, counts):
        return np.float32(1)

    with pytest.raises(RoundError, match=r"scalar returned float32 of shape \(\)"):
        final(HierarchicalStrategy(1, edge_rule=scalar), fixed(([1, 1], 1)), f32(0, 0))
    strategy = HierarchicalStrategy(1, cloud_rule=lambda updates, _: updates[0] * np.nan)
    model, report = one_round(strategy, fixed(([1], 1)), f32(5))
    assert model == [5]
    assert report.lost


class Slow(InProcessGrid):
    """Holds back the first message's reply, then offers it with every later one."""

    is_late = False

    def pull_messages(self, message_ids):
        return super().pull_messages(
            {*message_ids, "1"} if self.is_late else {*message_ids} - {"1"}
        )


def test_a_late_reply_is_dropped_and_never_enters_the_next_round():
    grid = grid_of(2, lambda k, _, config: ({"w": f32(100 * config["server-round"] + k)}, 1), Slow)
    strategy = HierarchicalStrategy(1)
    state, report = strategy.train_round(grid, RoundState(0, {"w": f32(0)}), None, 0.05)
    assert state.arrays["w"] == 101
    assert report.failures[0][1:] == ("node 2", "no reply within 0.05 s")
    grid.is_late = True
    assert strategy.train_round(grid, state, None, 0.05)[0].arrays["w"] == 200.5


def test_a_node_that_flower_reports_lost_under_its_own_id_is_named():
    class Losing(InProcessGrid):
        def _answer(self, message):
            if message.metadata.dst_node_id == 2:
                return super()._answer(message)
            reply = Message(Error(5, "Node unavailable"), reply_to=message)
            reply.metadata.__dict__["_src_node_id"] = 1
            return reply

    _, report = one_round(HierarchicalStrategy(1), fixed(([1], 1), ([1], 1), grid=Losing), f32(0))
    assert report.failures[0][1:] == ("node 3", "Node unavailable")


def test_no_wait_for_nodes_is_unbounded():
    with pytest.raises(RoundError, match=r"1 nodes connected in 0\.2 s; 2 are needed"):
        final(HierarchicalStrategy(2), fixed(([1], 1)), f32(0), timeout=0.2)
    strategy = HierarchicalStrategy(edges_of(a=[0, 1]))
    _, report = one_round(strategy, fixed(([1], 1)), f32(0), timeout=0.2)
    assert report.failures[0][1:] == ("node 3", "the node is not connected")
