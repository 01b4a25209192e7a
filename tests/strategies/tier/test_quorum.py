import time

import pytest

from fedflower.engines.in_process import InProcessGrid
from strategies import GroupedStrategy, HierarchicalStrategy, RoundError, TrimmedMean
from strategies.messaging import FlowerGrid
from tests.strategies.nodes import edges_of, f32, final, fixed, grid_of


class Slow(InProcessGrid):
    """Client 3's reply is there only once a later message has gone to it."""

    late = None

    def push_messages(self, messages):
        ids = super().push_messages(messages)
        if messages[0].metadata.dst_node_id == 3 + 2:
            self.late = ids[0]
        return ids

    def pull_messages(self, message_ids):
        return super().pull_messages([each for each in message_ids if each != self.late])


def four_clients():
    def train(k, arrays, config):
        if k == 2:
            raise OSError("disk on fire")
        return {"w": arrays["w"] + f32((1, 3, 0, 1000)[k])}, 1

    return FlowerGrid(grid_of(4, train, Slow))


def test_a_quorum_of_two_uses_the_others_names_both_and_takes_no_late_reply(caplog):
    strategy = HierarchicalStrategy(1, edge_quorum=2, fraction_evaluate=0)
    assert final(strategy, four_clients(), f32(0), rounds=2, timeout=0.05) == 4
    assert caplog.text.count("dropped node 4: OSError: disk on fire") == 2
    assert caplog.text.count("dropped node 5: no reply within 0.05 s") == 1  # then it is left alone


def test_a_quorum_of_three_fails_in_bounded_time(caplog):
    strategy, began = HierarchicalStrategy(1, edge_quorum=3, fraction_evaluate=0), time.monotonic()
    with pytest.raises(RoundError, match="3 cloud rounds in a row were lost") as raised:
        final(strategy, four_clients(), f32(7), rounds=10**6, timeout=0.05)
    assert time.monotonic() - began < 30
    assert raised.value.result.arrays["w"].numpy() == 7
    assert "below its quorum (2 of 3 replies)" in caplog.text


def test_a_trim_that_the_losses_make_impossible_is_no_silent_mean(caplog):
    strategy = HierarchicalStrategy(1, edge_rule=TrimmedMean(count=1), edge_quorum=2)
    assert final(strategy, four_clients(), f32(0), timeout=0.05) == 0
    assert "too few updates for the rule (2 of 3)" in caplog.text


@pytest.mark.parametrize(("cloud_quorum", "result"), [(1, 2), (2, 0)])
def test_an_edge_below_quorum_skips_the_round_and_the_others_go_on(cloud_quorum, result):
    grid = fixed(([1], 1), ([3], 1), ([50], 1), ([float("nan")], 1))
    edges = edges_of(a=[0, 1], b=[2, 3])
    strategy = HierarchicalStrategy(edges, edge_quorum=2, cloud_quorum=cloud_quorum)
    assert final(strategy, grid, f32(0)) == result


def test_an_abstention_counts_towards_a_quorum():
    assert final(HierarchicalStrategy(1, edge_quorum=2), fixed(([5], 1), ([9], 0)), f32(0)) == 5


@pytest.mark.parametrize(("cloud_quorum", "result"), [(1, 2), (2, 0)])
def test_groups_have_quorums_too(cloud_quorum, result):
    grid = fixed(([4], 1), ([4], 1), ([4], 1), ([float("nan")], 1))
    strategy = GroupedStrategy(2, edge_quorum=2, cloud_quorum=cloud_quorum)
    assert final(strategy, grid, f32(0)) == result


def test_a_quorum_that_can_never_be_met_is_refused():
    with pytest.raises(
        ValueError, match=r"edge_quorum = 3: there can be only 2 replies.* at edge-0"
    ):
        final(HierarchicalStrategy(1, edge_quorum=3), fixed(([1], 1), ([1], 1)), f32(0))
