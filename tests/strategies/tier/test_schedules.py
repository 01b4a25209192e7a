"""Schedules by hand. Client k adds its own number to the model, and takes its own time."""

import numpy as np
import pytest
from fedflower.strategies.messaging import FlowerGrid
from fedflower.strategies.tier import WAIT_FOR_ALL, Buffered, FaultInjector, OverSelect, RoundState

from fedflower.engines.in_process import InProcessGrid
from fedflower.faults.speeds import SimulatedClock
from fedflower.strategies import HierarchicalStrategy, Median, TrimmedMean
from tests.strategies.nodes import RealEdges, f32, grid_of


class Times:
    def __init__(self, times):
        self.times = times

    def of_reply(self, client, metrics):
        return self.times[int(client.removeprefix("node ")) - 2]

    def of_failure(self, reason):
        return 0


class Late(InProcessGrid):
    """Holds back the replies of the nodes in ``slow``."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.slow, self.sent = set(), []

    def push_messages(self, messages):
        ids = super().push_messages(messages)
        self.sent += [each.metadata for each in messages]
        return ids

    def pull_messages(self, message_ids):
        held = {each.message_id for each in self.sent if each.dst_node_id in self.slow}
        return super().pull_messages([each for each in message_ids if each not in held])


def adding(*changes, grid=InProcessGrid):
    """With ``None`` a client abstains."""

    def train(k, arrays, config):
        return {name: a + (changes[k] or 0) for name, a in arrays.items()}, int(bool(changes[k]))

    return grid_of(len(changes), train, grid)


def scheduled(schedule, times=None, attackers=(), **options):
    strategy = HierarchicalStrategy(1, **options)
    strategy.schedule = schedule
    if times:
        strategy.clock = SimulatedClock(Times(times), attackers)
    return strategy


def one_round(strategy, grid, state=None, timeout=60):
    state = state or RoundState(0, {"w": f32(0)})
    return strategy.train_round(grid, state, None, timeout)


def senders(report):
    """Return the clients of each edge round, in the order in which they were taken."""
    steps = {}
    for each in (each for each in report.results if each.place.edge_round):
        steps.setdefault(each.place.edge_round, []).append(int(each.party.split()[-1]) - 2)
    return list(steps.values())


def test_over_selection_takes_the_first_and_ends_with_the_last_of_them():
    strategy = scheduled(OverSelect(), [3, 50, 1, 2], edge_rounds=2)
    state, report = one_round(strategy, adding(1, 100, 2, 6))
    assert (state.arrays["w"], senders(report)) == (6, [[2, 3, 0]] * 2)
    assert (report.warnings(), strategy.clock.end_round(10)) == ([], 16)


def test_a_client_whose_job_was_dropped_first_finishes_it():
    strategy = scheduled(OverSelect(), [1, 5])
    one_round(strategy, adding(1, 1))
    assert strategy.clock.end_round(1) == 2
    assert senders(one_round(strategy, adding(np.nan, 1))[1]) == [[1]]
    assert strategy.clock.end_round(0) == 3 + 5


def test_a_client_that_is_finishing_a_dropped_job_is_not_drawn():
    options = {"edge_rounds": 30, "fraction_train": 0.2}  # 2 of 6 are drawn, and 1 is taken
    strategy = scheduled(OverSelect(), [1, 1, 1, 1, 1, 999], **options)
    late = adding(*[1] * 6, grid=Late)
    one_round(strategy, late)
    assert [each.dst_node_id for each in late.sent].count(7) == 1


def test_a_real_client_that_is_finishing_a_dropped_job_takes_no_place():
    late = adding(*[1] * 6, grid=Late)
    late.slow = {7}
    one_round(scheduled(OverSelect(), edge_rounds=30, fraction_train=0.2), FlowerGrid(late))
    assert len(late.sent) == 2 * 30


class Watching(FaultInjector):
    """Node 2 attacks, and changes nothing. It notes the result that it expects of each step."""

    def __init__(self):
        self.expected = []

    def is_attacker(self, name):
        return name == "node 2"

    def attack(self, server_round, place, payload, claims, trial):
        self.expected.append(trial({}).item())
        return {}


@pytest.mark.parametrize("schedule", [OverSelect(), Buffered(size=3)])
def test_attackers_aim_at_the_updates_that_are_taken(schedule):
    strategy, faults = scheduled(schedule, [0, 9, 2, 3, 4], ["node 2"], edge_rounds=4), Watching()
    start, grid = RoundState(0, {"w": f32(0)}), adding(1, 1000, 100, 10, 5)
    state, _ = strategy.train_round(grid, start, None, 60, faults=faults)
    assert sum(faults.expected) == pytest.approx(state.arrays["w"])


def test_a_buffer_scales_a_stale_change_and_takes_each_client_once():
    strategy = scheduled(Buffered(size=2), [1, 2, 5], edge_rounds=3, buffers=["variance"])
    start = RoundState(0, {"w": f32(0), "variance": f32(0)})
    state, report = one_round(strategy, adding(1, 3, 12), start)
    assert senders(report) == [[0, 1], [0, 1], [2, 0]]
    assert [each.metrics["staleness"] for each in report.results[4:6]] == [2, 0]
    assert state.arrays["w"] == pytest.approx(2 + 2 + (12 / 3**0.5 + 1) / 2)
    assert state.arrays["variance"] == (12 + 5) / 2
    assert strategy.clock.end_round(0) == 5


@pytest.mark.parametrize("schedule", [OverSelect(extra=1), Buffered(size=5)])
def test_attackers_answer_first_and_the_trim_is_a_share_of_all_who_were_drawn(schedule):
    rule, attackers = TrimmedMean(fraction=0.2), ["node 10", "node 11"]
    strategy = scheduled(schedule, range(1, 11), attackers, edge_rule=rule)
    state, report = one_round(strategy, adding(*[1] * 8, 999, 999))
    assert set(senders(report)[0][:2]) == {8, 9}
    assert (report.aggregations[0][1:3], state.arrays["w"]) == ((5, 2), 1)
    assert strategy.bad_client_bound(state.topology).always == 2


def test_a_median_is_only_said_to_withstand_a_minority_of_those_that_it_gets():
    strategy = scheduled(Buffered(size=3), range(1, 10), edge_rule=Median())
    state, _ = one_round(strategy, adding(*[1] * 9))
    assert strategy.bad_client_bound(state.topology).clients == 1


@pytest.mark.parametrize(
    ("changes", "taken"),
    [((np.nan, 1, 1, 1), [1, 2]), ((None, 1, 1, 1), [0, 1]), ((None, None, 1, 1), [0, 1, 2])],
    ids=["a failure fills no place", "an abstention does", "but a step needs an update"],
)
def test_what_fills_a_buffer(changes, taken):
    state, report = one_round(scheduled(Buffered(size=2), [1, 2, 3, 4]), adding(*changes))
    assert (senders(report), state.arrays["w"]) == ([taken], 1)


@pytest.mark.parametrize("schedule", [OverSelect(), Buffered(size=2)])
def test_a_real_slow_client_has_one_message_at_a_time(schedule):
    late, strategy = adding(1, 1, 9, grid=Late), scheduled(schedule, edge_rounds=3)
    late.slow, grid = {4}, FlowerGrid(late)
    state, report = one_round(strategy, grid)
    assert (state.arrays["w"], report.warnings()) == (3, [])
    assert [each.dst_node_id for each in late.sent].count(4) == 1
    assert len(strategy.evaluate_round(grid, state, None, 60).results) == 2
    late.slow, strategy.edge_rounds = {3}, 1
    state, report = one_round(strategy, grid, state.copy(round=3))
    assert sorted(senders(report)[0]) == [0, 2]
    scale = 1 / 2 if schedule.uses_late_updates else 1  # or it has trained on the new model
    assert state.arrays["w"] == 3 + (1 + 9 * scale) / 2


def test_a_real_client_that_hangs_meets_the_deadline_and_gets_no_more():
    late, strategy = adding(1, 3, 9, grid=Late), scheduled(Buffered(size=2), edge_rounds=2)
    late.slow = {3, 4}
    state, report = one_round(strategy, FlowerGrid(late), timeout=0.05)
    assert [each.reason for each in report.failures] == ["no reply within 0.05 s"] * 2
    assert (state.arrays["w"], len(late.sent)) == (2, 4)


def test_a_real_edge_waits_for_its_min_group_and_forgets_a_round_that_is_asked_again():
    late, strategy = adding(1, 3, 90, grid=Late), scheduled(Buffered(size=1))
    late.slow, edges = {4}, RealEdges(strategy, [late], min_group=2)
    start = RoundState(0, {"w": f32(0)}, edges.topology)
    assert one_round(strategy, edges, start)[0].arrays["w"] == 2
    late.slow = {3}
    state, _ = one_round(strategy, edges, start.copy(arrays={"w": f32(7)}))
    assert state.arrays["w"] == 7 + (1 + 90) / 2


def test_a_real_edge_asks_everybody_if_the_cloud_says_so():
    edges = RealEdges(scheduled(Buffered(size=1)), [adding(1, 2, 6)])
    start, config = RoundState(0, {"w": f32(0)}, edges.topology), {WAIT_FOR_ALL: True}
    assert HierarchicalStrategy(1).train_round(edges, start, config, 60)[0].arrays["w"] == 3
