"""Clients that raise, crash and hang on Flower's engine. Ray is slow to start, so they share it."""

import inspect
import os
import signal
import time
from pathlib import Path

import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fedflower import RunError
from fedflower.engines.internals import flower_simulation
from fedflower.engines.ray.simulation import simulation
from strategies import HierarchicalStrategy
from tests.strategies.nodes import f32, final, grid_of, record

DEADLINE = 3


class RoundDriver:
    """Four clients on two workers. Client k adds 2**k, after the fault that it is told to have."""

    def __init__(self, grid, caplog, warnings):
        self.grid, self.caplog, self.warnings = grid, caplog, warnings
        self.nodes = sorted(grid.get_node_ids())

    @staticmethod
    def app(folder):
        def train(_, arrays, config):
            k = config["party-id"]
            fault = config.get(str(k)) if config["server-round"] == 1 else None
            if fault == "raise":
                raise ValueError("no data here")
            if fault == "sleep":
                time.sleep(600)
            if fault == "die" or (fault == "die once" and not (folder / "died").exists()):
                (folder / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "meet":
                (folder / f"met-{os.getpid()}").touch()
                time.sleep(0.05)
            return {"w": arrays["w"] + 2**k}, 1

        return grid_of(4, train, grid=lambda app, _: app)

    def train(self, faults, rounds=1, timeout=120, **options):
        """Return the model, and the clients that were dropped with the reasons."""
        self.caplog.clear()
        self.warnings.clear()
        config = ConfigRecord({str(k): fault for k, fault in faults.items()})
        strategy = HierarchicalStrategy(1, **options)
        model = final(strategy, self.grid, f32(0), rounds, train_config=config, timeout=timeout)
        drops = [line for line in self.caplog.messages if "dropped node" in line]
        return model, {
            k: line.rpartition(": ")[2]
            for line in drops
            for k, node in enumerate(self.nodes)
            if str(node) in line
        }

    def message(self, k, fault=""):
        config = ConfigRecord({"party-id": k, "server-round": 1, str(k): fault})
        content = RecordDict({"arrays": record(w=f32(0)), "config": config})
        return Message(content, self.nodes[k], "train")

    def await_both_workers(self):
        """Return once two processes have answered, which a thinned pool would never do."""
        for file in Path().glob("met-*"):
            file.unlink()
        end = time.monotonic() + 120
        while len(list(Path().glob("met-*"))) < 2:
            assert time.monotonic() < end
            self.grid.send_and_receive([self.message(0, "meet"), self.message(1, "meet")])


def a_message_has_no_start_time_while_workers_start(federation):
    [message_id] = federation.grid.push_messages([federation.message(0)])
    assert federation.grid.started_at(message_id) is None
    pushed = time.monotonic()
    federation.grid.wait_for_reply(message_id, 120)
    assert pushed < federation.grid.started_at(message_id) < time.monotonic()
    assert len(federation.grid.pull_messages([message_id])) == 1


def a_worker_that_is_killed_changes_no_result(federation):
    assert federation.train({1: "die once"}) == (15 / 4, {})
    assert federation.warnings == [
        "a Ray worker died while it served client-1; a new worker tries that again"
    ]


def a_client_that_kills_every_worker_is_dropped_alone(federation):
    model, dropped = federation.train({1: "die"})
    assert model == pytest.approx(13 / 3)
    assert dropped == {1: "its worker died twice; the client may crash, or need too much memory"}
    assert len(federation.warnings) == 2


def one_raises_and_one_sleeps_and_the_next_round_has_everyone(federation):
    federation.await_both_workers()
    model, dropped = federation.train({0: "sleep", 2: "raise"}, rounds=2, timeout=DEADLINE)
    assert model == (2 + 8) / 2 + 15 / 4
    assert dropped == {0: f"no reply within {DEADLINE} s", 2: "no data here"}
    federation.await_both_workers()
    assert federation.warnings == [
        "client-0 held its Ray worker past the deadline; a new worker takes its place"
    ]


def clients_queued_behind_hung_ones_keep_their_own_time(federation):
    grid, message = federation.grid, federation.message
    [forgotten] = grid.push_messages([message(0, "sleep")])
    [withdrawn] = grid.push_messages([message(1, "sleep")])
    [queued] = grid.push_messages([message(2, "die")])
    grid.abandon(queued)
    grid.abandon(withdrawn)
    replies = grid.send_and_receive([message(1, "sleep"), message(2), message(3)], timeout=2)
    assert [reply.content["arrays"]["w"].numpy() for reply in replies] == [4, 8]
    grid.wait_for_reply(forgotten, 120)
    [reply] = grid.pull_messages([forgotten])
    assert reply.error.reason == f"no reply within {DEADLINE} s"
    assert not any("died" in warning for warning in federation.warnings)


def nothing_stays_in_flowers_store(federation):
    [late] = federation.grid.push_messages([federation.message(0)])
    federation.grid.wait_for_reply(late, 120)
    store = federation.grid._grid.state
    assert (store.num_message_ins(), store.num_message_res()) == (1, 1)
    federation.grid.abandon(late)
    assert (store.num_message_ins(), store.num_message_res()) == (0, 0)


@pytest.mark.slow
def test_faults_cost_only_the_clients_that_have_them(tmp_path, caplog):
    warnings = []
    options = {"workers": 2, "deadline": DEADLINE, "warn": warnings.append}
    with simulation(RoundDriver.app(tmp_path), 4, {}, **options) as grid:
        federation = RoundDriver(grid, caplog, warnings)
        a_message_has_no_start_time_while_workers_start(federation)
        a_worker_that_is_killed_changes_no_result(federation)
        a_client_that_kills_every_worker_is_dropped_alone(federation)
        one_raises_and_one_sleeps_and_the_next_round_has_everyone(federation)
        clients_queued_behind_hung_ones_keep_their_own_time(federation)
        nothing_stays_in_flowers_store(federation)


def test_a_worker_that_cannot_load_its_data_stops_the_run_with_the_cause(tmp_path):
    def prepare(context):
        raise FileNotFoundError(context.run_config["data"])

    app = RoundDriver.app(tmp_path)
    with (
        simulation(app, 4, {"data": "/no/such"}, workers=1, prepare=prepare) as grid,
        pytest.raises(RunError, match=r"worker could not start: FileNotFoundError: /no/such$"),
    ):
        grid.send_and_receive([RoundDriver(grid, None, None).message(0)])


def test_the_functions_inside_flowers_engine_take_what_we_pass():
    def parameters(function):
        return " ".join(inspect.signature(function).parameters)

    assert parameters(flower_simulation.vce_api.run_api) == (
        "app_fn backend_fn nodes_mapping state_factory node_info_stores f_stop metrics"
    )
    assert parameters(flower_simulation.vce_api.worker) == (
        "messageins_queue messageres_queue node_info_store backend f_stop metrics"
    )
