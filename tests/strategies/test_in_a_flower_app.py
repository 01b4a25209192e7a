"""The strategies in somebody's own Flower app, beside Flower's wrappers, mods and FedAvg."""

import copy
import inspect
import logging

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, fixedclipping_mod
from flwr.serverapp import strategy as flower

from fedflower.engines.in_process import InProcessGrid
from strategies import (
    GroupedStrategy,
    HierarchicalStrategy,
    Median,
    RoundError,
    Sparsify,
    compression_mod,
)
from strategies.messaging.metrics import mean_metrics
from strategies.tier import RoundState
from tests.strategies.nodes import edges_of, f32, final, fixed, grid_of, record

both_kinds = pytest.mark.parametrize("kind", [HierarchicalStrategy, GroupedStrategy])


def adding_one():
    return grid_of(4, lambda k, arrays, _: ({"w": arrays["w"] + 1}, 10))


def without_noise(strategy):
    return flower.DifferentialPrivacyServerSideFixedClipping(strategy, 0.0, 100.0, 4)


def replying(values, metrics):
    return RecordDict({"arrays": record(w=values), "metrics": MetricRecord(metrics)})


@both_kinds
@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_a_wrapper_around_several_edge_rounds_says_what_to_write_instead(kind, rounds):
    with pytest.raises(RoundError, match=r"after 1 of its 3 edge rounds.*edge_rule=Differential"):
        final(without_noise(kind(2, 3, fraction_evaluate=0)), adding_one(), f32(0), rounds)


def test_what_that_error_advises_works():
    rule = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0.0, 100.0, 2)
    assert final(HierarchicalStrategy(2, 3, edge_rule=rule), adding_one(), f32(0), 2) == 6


@pytest.mark.parametrize(
    "build", [lambda: HierarchicalStrategy(2, cloud_momentum=0.5), lambda: GroupedStrategy(2)]
)
def test_a_wrapper_around_one_edge_round_gives_the_unwrapped_result(build):
    alone, wrapped = (
        each.start(adding_one(), record(w=f32(0)), 3) for each in (build(), without_noise(build()))
    )
    assert wrapped.arrays["w"].numpy() == alone.arrays["w"].numpy() > 2
    assert wrapped.evaluate_metrics_clientapp == alone.evaluate_metrics_clientapp


def test_a_loop_of_ones_own_calls_the_hooks_once_for_each_edge_round(caplog):
    grid = grid_of(5, lambda k, arrays, _: ({"w": arrays["w"] + (np.nan if k == 4 else 1)}, 1))
    strategy, arrays = HierarchicalStrategy(2, 3), record(w=f32(0))

    def edge_round(server_round):
        messages = strategy.configure_train(server_round, arrays, ConfigRecord(), grid)
        return strategy.aggregate_train(server_round, grid.send_and_receive(messages))[0]

    for server_round in (1, 1, 1, 2, 2, 2, 3):
        arrays = edge_round(server_round) or arrays
    assert arrays["w"].numpy() == 6
    assert "Round 2, edge-1, edge round 3: dropped node 6" in caplog.text
    with pytest.raises(RoundError, match="moved on after 1 of its 3"):
        edge_round(4)


OVERSHOOTING = {
    "momentum": lambda: {"cloud_momentum": 0.9},
    "cloud FedAvgM": lambda: {"cloud_rule": flower.FedAvgM(server_learning_rate=3.0)},
    "edge FedAvgM": lambda: {"edge_rule": flower.FedAvgM(server_learning_rate=3.0)},
    "compression": lambda: {"edge_compression": Sparsify(keep=0.25)},
}


def variance_after(name, **options):
    grid = grid_of(2, lambda k, arrays, _: ({"w": arrays["w"] + 1, name: np.full(4, 0.01)}, 1))
    start = record(**{"w": np.ones(1), name: np.ones(4)})
    return HierarchicalStrategy(1, **options).start(grid, start, 2).arrays[name].numpy()


@pytest.mark.parametrize("how", OVERSHOOTING)
@pytest.mark.parametrize("name", ["bn.running_var", "bn/moving_variance:0", "batch_stats/bn/var"])
def test_a_variance_with_a_usual_name_is_only_averaged(name, how):
    assert variance_after(name, **OVERSHOOTING[how]()) == pytest.approx([0.01] * 4)


@pytest.mark.parametrize("how", OVERSHOOTING)
def test_a_variance_with_another_name_does_not_turn_negative_in_silence(how, caplog):
    variance_after("3", buffers=(), **OVERSHOOTING[how]())
    assert variance_after("3", buffers=["3"], **OVERSHOOTING[how]()) == pytest.approx([0.01] * 4)
    assert "buffers" not in caplog.text
    variance_after("3", **OVERSHOOTING[how]())
    assert "array '3' was positive and now is not" in caplog.text


def test_start_logs_the_metrics_that_fedavg_logs(caplog):
    grid = grid_of(2, lambda *_: replying(f32(1), {"num-examples": 1, "train_loss": 0.125}))
    with caplog.at_level(logging.INFO, "flwr"):
        final(HierarchicalStrategy(), grid, f32(0), evaluate_fn=lambda n, _: MetricRecord({"n": n}))
    during = caplog.text.partition("Final results")[0]
    for text in ("'train_loss': 0.125", "'score': 0.666", "{'n': 0}", "{'n': 1}"):
        assert text in during


@both_kinds
def test_every_argument_of_fedavg_is_taken_and_is_an_attribute(kind):
    theirs = {
        name: each.default for name, each in inspect.signature(flower.FedAvg).parameters.items()
    }
    strategy = kind(**theirs)
    assert {name: getattr(strategy, name) for name in theirs} == theirs
    assert final(strategy, adding_one(), f32(0), 2) == 2


@pytest.mark.parametrize("compression", [None, Sparsify(keep=1)])
def test_an_app_with_its_own_keys_and_metric_functions_gets_fedavgs_result(compression):
    app = ClientApp(mods=[compression_mod])

    @app.train()
    @app.evaluate()
    def answer(message, context):
        k = context.node_config["partition-id"]
        values = message.content["model"]["w"].numpy() + k * message.content["setup"]["step"]
        content = {"model": record(w=values), "stats": MetricRecord({"rows": k + 1, "worst": k})}
        if message.metadata.message_type == "evaluate":
            del content["model"]
        return Message(RecordDict(content), reply_to=message)

    def worst(contents, key):
        return MetricRecord({key: 0, "worst": max(each["stats"]["worst"] for each in contents)})

    options = {"weighted_by_key": "rows", "arrayrecord_key": "model", "configrecord_key": "setup"}
    options |= {"train_metrics_aggr_fn": worst, "evaluate_metrics_aggr_fn": worst}
    tiers = HierarchicalStrategy(
        **options, client_compression=compression, edge_compression=compression
    )
    config = ConfigRecord({"step": 2})
    ours, theirs = (
        each.start(InProcessGrid(app, 4), record(w=f32(0)), 2, 60, config, config)
        for each in (tiers, flower.FedAvg(**options))
    )
    assert ours.arrays["w"].numpy() == theirs.arrays["w"].numpy() == 8
    assert ours.train_metrics_clientapp == theirs.train_metrics_clientapp
    assert dict(ours.evaluate_metrics_clientapp[2]) == {"rows": 0, "worst": 3}


@both_kinds
def test_the_minimum_numbers_of_nodes_are_sampled_and_waited_for(kind):
    few = {"fraction_train": 0.1, "fraction_evaluate": 0.1}
    strategy, grid = (
        kind(2, **few, min_train_nodes=5, min_evaluate_nodes=10),
        fixed(*[([1], 1)] * 10),
    )
    result = strategy.start(grid, record(w=f32(0)), 1)
    assert result.train_metrics_clientapp[1]["num-examples"] == 5
    assert result.evaluate_metrics_clientapp[1]["num-examples"] == sum(range(1, 11))
    with pytest.raises(RoundError, match=r"10 nodes connected in 0\.2 s; 11 are needed"):
        final(kind(2, min_train_nodes=11), grid, f32(0), timeout=0.2)


def with_losses(*clients):
    """Clients that reply with a fixed (value, count, loss)."""
    replies = [replying(f32(w), {"num-examples": n, "train_loss": x}) for w, n, x in clients]
    return grid_of(len(clients), lambda k, *_: replies[k])


def test_qfedavg_at_the_cloud_sees_each_edge_as_one_client_with_the_pooled_loss():
    def qfedavg():
        return flower.QFedAvg(client_learning_rate=0.5, q=2.0, fraction_evaluate=0)

    strategy = HierarchicalStrategy(edges_of(a=[0, 1], b=[2]), cloud_rule=qfedavg())
    ours = final(strategy, with_losses((1, 1, 1.0), (5, 3, 3.0), (-2, 2, 0.5)), f32(0))
    theirs = final(qfedavg(), with_losses((4, 4, 2.5), (-2, 2, 0.5)), f32(0))
    assert ours == pytest.approx(theirs)
    grouped = GroupedStrategy(2, cloud_rule=qfedavg())
    assert final(grouped, with_losses((4, 4, 2.5), (-2, 2, 0.5)), f32(0)) == pytest.approx(theirs)


def test_a_clients_bulky_metrics_do_not_go_up_with_its_edge():
    usual = {"num-examples": 1, "loss": 2.0}
    bulky = {f"m{k}": 1.0 for k in range(1000)} | {"list": [1.0] * 9, "x" * 200: 1} | usual
    grid = grid_of(2, lambda k, *_: replying(f32(1), (bulky, usual)[k]))
    _, report = HierarchicalStrategy(1).train_round(grid, RoundState(0, {"w": f32(0)}), None, 10)
    pooled = report.results[-1].metrics
    assert (pooled["loss"], len(pooled), "list" in pooled) == (2, 64, False)


@pytest.mark.parametrize("compression_first", [True, False])
@pytest.mark.parametrize("clipping", [LocalDpMod(1.0, 1e-9, 1e9, 0.5), fixedclipping_mod])
def test_flowers_clipping_mods_work_on_either_side_of_compression(
    clipping, compression_first, caplog
):
    mods = [compression_mod, clipping]
    app = ClientApp(mods=mods if compression_first else mods[::-1])

    @app.train()
    def train(message, context):
        return Message(replying(f32(3, 4), {"num-examples": 1}), reply_to=message)

    strategy = HierarchicalStrategy(1, client_compression=Sparsify(keep=1), fraction_evaluate=0)
    config = ConfigRecord({"clipping_norm": 1.0})
    result = strategy.start(InProcessGrid(app, 2), record(w=f32(0, 0)), 1, 5, config)
    assert result.arrays["w"].numpy() == pytest.approx([0.6, 0.8])
    assert ("compression-error" in result.train_metrics_clientapp[1]) == compression_first
    assert ("put compression_mod first" in caplog.text) != compression_first


@pytest.mark.parametrize("tier", ["edge_rule", "cloud_rule"])
def test_a_privacy_wrapper_as_a_rule_clips_batchnorms_statistics_too(tier):
    rule = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0.0, 1e-3, 2)
    assert variance_after("bn.running_var", **{tier: rule}) == pytest.approx([1] * 4, abs=0.01)


def test_a_loop_of_ones_own_may_evaluate_after_each_period():
    strategy, grid, arrays = GroupedStrategy(2, 2), adding_one(), record(w=f32(0))
    for server_round in (1, 1, 2, 2):
        messages = strategy.configure_train(server_round, arrays, ConfigRecord(), grid)
        arrays, _ = strategy.aggregate_train(server_round, grid.send_and_receive(messages))
        assert len(strategy.configure_evaluate(server_round, arrays, ConfigRecord(), grid)) == 4
    assert arrays["w"].numpy() == 4


def test_a_subclass_can_aggregate_each_sites_evaluation_by_itself():
    class BySite(HierarchicalStrategy):
        def aggregate_evaluate(self, server_round, replies):
            pool = super().aggregate_evaluate
            counts = [
                pool(server_round, each)["num-examples"] for each in (replies[:2], replies[2:])
            ]
            return MetricRecord({"counts": counts})

    result = BySite().start(adding_one(), record(w=f32(0)), 1)
    assert result.evaluate_metrics_clientapp[1]["counts"] == [1 + 2, 3 + 4]


def test_a_node_that_connects_during_training_evaluates_that_round_and_trains_in_the_next():
    class Growing(InProcessGrid):
        visible = 4

        def get_node_ids(self):
            return super().get_node_ids()[: self.visible]

        def push_messages(self, messages):
            self.visible = 6
            return super().push_messages(messages)

    result = HierarchicalStrategy().start(fixed(*[([1], 1)] * 6, grid=Growing), record(w=f32(0)), 2)
    assert [each["num-examples"] for each in result.train_metrics_clientapp.values()] == [4, 6]
    assert result.evaluate_metrics_clientapp[1]["num-examples"] == sum(range(1, 7))


def test_more_nodes_than_the_edges_list_cannot_be_asked_for():
    with pytest.raises(ValueError, match="min_train_nodes = 5: there are 2"):
        final(HierarchicalStrategy(edges_of(a=[0, 1]), min_train_nodes=5), adding_one(), f32(0))


def test_a_hook_may_change_the_options_for_the_edge_round_at_hand_and_copy_the_strategy():
    class Wary(HierarchicalStrategy):
        def configure_train(self, *arguments):
            self.fraction_train = (1, 0.6)[len(sizes) % 2]
            return super().configure_train(*arguments)

        def aggregate_train(self, server_round, replies):
            sizes.append(len(replies))
            self.edge_rule = copy.deepcopy(self).robust
            return super().aggregate_train(server_round, replies)

    sizes, strategy = [], Wary(1, 2)
    strategy.robust = Median()
    assert final(strategy, fixed(*[([1], 1)] * 4, ([1e4], 1)), f32(0), 2) == 1
    assert sizes == [5, 3, 5, 3]


def test_groups_go_on_from_a_model_that_the_loop_changes_between_periods():
    strategy, grid = GroupedStrategy(1, 2), grid_of(1, lambda k, a, _: ({"w": a["w"] + 1}, 1))
    arrays = record(w=f32(0))
    for _ in range(2):
        messages = strategy.configure_train(1, arrays, ConfigRecord(), grid)
        trained, _ = strategy.aggregate_train(1, grid.send_and_receive(messages))
        arrays = record(w=trained["w"].numpy() + 100)
    assert arrays["w"].numpy() == 202


def test_a_round_can_be_tried_again_after_a_rule_has_failed():
    def flaky(updates, counts):
        calls.append(len(updates))
        return updates[0] / (len(calls) != 2 or None)

    calls, grid = [], adding_one()
    strategy = HierarchicalStrategy(1, 2, edge_rule=flaky)

    def edge_round():
        messages = strategy.configure_train(1, record(w=f32(0)), ConfigRecord(), grid)
        return strategy.aggregate_train(1, grid.send_and_receive(messages))[0]

    edge_round()
    with pytest.raises(RoundError, match="flaky raised"):
        edge_round()
    assert [edge_round(), edge_round()["w"].numpy()] == [None, 2]


def test_a_pooled_metric_stays_within_the_range_of_the_clients():
    for seed in range(20):
        counts = np.random.default_rng(seed).integers(1, 5000, 10).tolist()
        assert mean_metrics((count, {"accepted": 1.0}) for count in counts) == {"accepted": 1.0}
