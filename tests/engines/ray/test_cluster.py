"""The setting ray-address, against a Ray that the test starts on loopback."""

import contextlib
import os
import socket
from pathlib import Path

import pytest
import ray
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from fedflower import InputError, resume
from fedflower.engines.internals.ray_node import authenticated
from fedflower.engines.ray.cluster import require_cluster
from fedflower.engines.ray.hosted import IN_PLACE_BYTES
from fedflower.engines.ray.process import private_ray
from fedflower.engines.ray.resources import Machine, Request, places
from fedflower.engines.ray.simulation import simulation
from tests.helpers import tiny_run


@pytest.mark.slow
def test_a_run_takes_the_room_that_is_free_and_leaves_the_cluster_as_it_was():
    app, warnings = ClientApp(), []

    @app.train()
    def echo(message, context):
        return Message(message.content, reply_to=message)

    class Bystander:
        def pid(self):
            return os.getpid()

    with private_ray(2, 0, False, lambda _: None) as started, contextlib.ExitStack() as stack:
        stack.enter_context(authenticated(started.authentication))
        stack.callback(ray.shutdown)
        address = started.address()
        ray.init(address)
        where = {"name": "bystander", "namespace": "theirs"}
        bystander = ray.remote(Bystander).options(**where, num_cpus=1, lifetime="detached").remote()
        pid = ray.get(bystander.pid.remote())
        ray.shutdown()

        require_cluster(address)
        large = Array("uint8", (1,), "raw", os.urandom(IN_PLACE_BYTES + 1))
        content = RecordDict({"arrays": ArrayRecord({"w": large})})
        with simulation(app, 3, {}, workers=3, on=Request(address), warn=warnings.append) as grid:
            sent = [Message(content, node, "train") for node in grid.get_node_ids()]
            replies = grid.send_and_receive(sent)
        assert [reply.content["arrays"]["w"] for reply in replies] == [large] * 3
        assert warnings == [
            f"the Ray cluster at {address} has 1 CPUs and 0 GPUs free, "
            "so the run has 1 of 3 workers"
        ]

        ray.init(address)
        assert ray.get(ray.get_actor(**where).pid.remote()) == pid
        assert ray.get(ray.remote(lambda: "a CPU is free again").remote(), timeout=60)


@pytest.mark.parametrize("address", ["auto", "127.0.0.1", "ray://127.0.0.1:1", "127.0.0.1:70000"])
def test_an_address_must_be_a_host_and_a_port(address):
    with pytest.raises(InputError, match=r"ray-address = .*: write HOST:PORT"):
        require_cluster(address)


def test_a_port_without_ray_and_the_in_process_engine_are_refused_before_anything_is_written():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(InputError, match="no Ray cluster answers there"):
            tiny_run(engine="simulation", ray_address=address, out="a")
        with pytest.raises(InputError, match="the in-process engine uses no Ray"):
            tiny_run(ray_address=address, out="a")
    assert not Path("a").exists()


def test_a_resume_can_leave_the_cluster_behind():
    config = tiny_run(rounds=1, out="a").path / "config.toml"
    config.write_text(config.read_text().replace('ray-address = ""', 'ray-address = "gone:6379"'))
    with pytest.raises(InputError, match="or 'local' here"):
        resume("a", rounds=2)
    assert len(resume("a", rounds=2, ray_address="local", quiet=True).metrics) == 2


@pytest.mark.parametrize(
    ("workers", "threads", "machines", "free", "on_gpus", "expected"),
    [
        (2, 1, [(8, 0), (8, 0)], (16, 0), False, (2, 0)),
        (8, 2, [(3, 0), (3, 0)], (6, 0), False, (2, 0)),  # no worker spans two machines
        (6, 1, [(8, 1), (8, 1)], (16, 2), True, (6, 0.3333)),
        (6, 1, [(8, 2)], (8, 1), True, (6, 0.1666)),  # another job has one of the GPUs
        (4, 1, [(16, 0), (2, 1)], (18, 1), True, (2, 0.25)),  # few CPUs beside the GPU
        (4, 1, [(8, 0)], (8, 0), True, (0, 0)),
    ],
)
def test_workers_fit_the_cluster(workers, threads, machines, free, on_gpus, expected):
    machines = [Machine(*each) for each in machines]
    assert places(workers, threads, machines, Machine(*free), on_gpus=on_gpus) == expected
