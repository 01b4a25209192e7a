import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from strategies import GroupedStrategy, RoundError, TrimmedMean
from strategies.state import RoundState
from tests.strategies.nodes import Disorderly, f32, final, fixed, grid_of, record


def server_adds(step):
    return lambda number, period, arrays: record(w=arrays["w"].numpy() + np.float32(step))


def groups_of(report):
    groups = {}
    for answer in report.results:
        groups.setdefault(answer.place.tier, []).append(int(answer.party.split()[1]) - 2)
    return list(groups.values())


def rounds_of(strategy, grid, rounds):
    state = RoundState(0, {"w": f32(0)})
    for _ in range(rounds):
        state, report = strategy.train_round(grid, state, None, 10)
        yield state.arrays["w"].item(), groups_of(report)


def test_one_group_is_fedavg_with_the_server_as_a_client():
    strategy = GroupedStrategy(1, server_train=server_adds(12))
    assert final(strategy, fixed(([1], 10), ([2], 99)), f32(0)) == (12 + 1 + 2) / 3


def test_equal_groups_raise_the_servers_share():
    grid = fixed(([1], 1), ([2], 1), ([3], 1), ([6], 1))
    result = final(GroupedStrategy(2, server_train=server_adds(12)), grid, f32(0))
    assert result == pytest.approx((2 * 12 + 12) / (4 + 2))


def test_clients_go_on_from_their_new_groups_model_and_the_server_from_the_mean():
    steps, starts = [1, 2, 4, 8, 16], {}

    def train(k, arrays, config):
        starts[k] = arrays["w"].item()
        return {"w": arrays["w"] + steps[k]}, 1

    strategy = GroupedStrategy(2, server_train=server_adds(30))
    models, mean, memberships = [0.0, 0.0], 0.0, set()
    for result, groups in rounds_of(strategy, grid_of(5, train, Disorderly), 5):
        for number, members in enumerate(groups):
            assert [starts[k] for k in members] == pytest.approx([models[number]] * len(members))
            trained = sum(models[number] + steps[k] for k in members)
            models[number] = (mean + 30 + trained) / (len(members) + 1)
        mean = sum(models) / 2
        assert result == pytest.approx(mean)
        memberships.add(frozenset(groups[0]))
    assert len(memberships) > 1


def test_without_a_server_one_client_of_each_group_goes_on_from_the_mean():
    starts = {}

    def train(k, arrays, config):
        starts[k] = arrays["w"].item()
        return {"w": f32(10**k)}, 1

    rounds = rounds_of(GroupedStrategy(2), grid_of(4, train), 2)
    mean, before = next(rounds)
    _, after = next(rounds)
    assert mean == 1111 / 4
    for old, new in zip(before, after, strict=True):
        assert sorted(starts[k] for k in new) == sorted([mean, sum(10**k for k in old) / 2])


def test_one_group_without_a_server_is_flowers_fedavg_with_equal_counts():
    def grid():
        return grid_of(3, lambda k, arrays, _: ({"w": arrays["w"] / 2 + k}, 5))

    ours = final(GroupedStrategy(1, periods=2), grid(), f32(8), 2)
    assert ours == pytest.approx(final(FedAvg(), grid(), f32(8), 4))


@pytest.mark.parametrize(("groups", "sizes"), [(1, [10]), (3, [3, 3, 4]), (10, [1] * 10)])
def test_c_of_k_clients_fill_any_number_of_groups_as_the_seed_says(groups, sizes):
    def schedule(seed):
        strategy = GroupedStrategy(groups, fraction_train=10 / 47, seed=seed)
        return [each for _, each in rounds_of(strategy, fixed(*[([1], 1)] * 47), 2)]

    first, second = schedule(0)
    assert sorted(map(len, first)) == sizes
    assert first != second
    assert [first, second] == schedule(0)


def test_the_servers_model_stays_out_of_the_trim():
    strategy = GroupedStrategy(1, server_train=server_adds(100), group_rule=TrimmedMean(count=1))
    result = final(strategy, fixed(([-1e9], 1), ([4], 1), ([1e9], 1)), f32(0))
    assert result == (100 + 3 * 4) / 4


def test_when_clients_abstain_the_server_goes_on_and_when_they_fail_the_run_ends():
    strategy = GroupedStrategy(2, server_train=server_adds(1))
    assert final(strategy, fixed(([9], 0), ([9], 0)), f32(0), 4) == 4
    with pytest.raises(RoundError, match="3 cloud rounds") as raised:
        final(strategy, fixed(([np.nan], 1), ([np.nan], 1)), f32(0), 4)
    assert raised.value.result.arrays["w"].numpy() == 0


def test_more_groups_than_clients_sampled_are_refused():
    with pytest.raises(ValueError, match="only 2 clients are sampled"):
        final(GroupedStrategy(3, fraction_train=0.5), fixed(*[([1], 1)] * 4), f32(0))
