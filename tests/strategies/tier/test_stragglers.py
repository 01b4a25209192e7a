"""A node that has missed a deadline gets no more messages while it is busy."""

import math

import pytest
from fedflower.strategies.messaging import FlowerGrid
from fedflower.strategies.tier import RoundState

from fedflower.engines.in_process import InProcessGrid
from fedflower.strategies import HierarchicalStrategy
from tests.strategies.nodes import f32, fixed


class Stalling(InProcessGrid):
    """Node 2 answers nothing while ``is_stalled``."""

    is_stalled = True

    def push_messages(self, messages):
        self.sent = [*getattr(self, "sent", []), *(each.metadata for each in messages)]
        return super().push_messages(messages)

    def pull_messages(self, message_ids):
        own = {each.message_id for each in self.sent if each.dst_node_id == 2 and self.is_stalled}
        return super().pull_messages(set(message_ids) - own)


def test_it_is_not_sampled_until_its_late_reply_has_come():
    grid, strategy = (
        fixed(([1], 1), ([3], 1), grid=Stalling),
        HierarchicalStrategy(1, edge_rounds=3),
    )
    flowers = FlowerGrid(grid)
    state, report = strategy.train_round(flowers, RoundState(0, {"w": f32(0)}), None, 0.05)
    assert [each.dst_node_id for each in grid.sent] == [2, 3, 3, 3]
    assert (len(report.failures), state.arrays["w"]) == (1, 3)
    grid.is_stalled = False
    assert strategy.train_round(flowers, state, None, 0.05)[0].arrays["w"] == 2


@pytest.mark.parametrize("timeout", [60, 10**5, math.inf])
def test_a_message_lives_as_long_as_its_deadline_needs(timeout):
    grid = fixed(([1], 1), grid=Stalling)
    grid.is_stalled = False
    HierarchicalStrategy(1).train_round(grid, RoundState(0, {"w": f32(0)}), None, timeout)
    assert min(timeout, 1e8) < grid.sent[0].ttl < 3 * timeout
