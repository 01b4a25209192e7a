"""Memory grows with neither the clients that exist nor the rounds that have passed."""

import gc
import tracemalloc
import weakref
from pathlib import Path

import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict

from fedflower.runs.folder import RunFolder
from strategies.messaging.exchange import Exchange
from tests.engines.ray.processes import psutil
from tests.helpers import tiny_run, write_mnist
from tests.strategies.nodes import f32, fixed, record

IMAGES = 8000
DATA_BYTES = IMAGES * 28 * 28


def held_here():
    """Resident size would hide a leak among torch's libraries, so count what is allocated."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    dense = (each.untyped_storage() for each in tensors if each.layout == torch.strided)
    storages = {each.data_ptr(): each.nbytes() for each in dense if each.device.type == "cpu"}
    return tracemalloc.get_traced_memory()[0] + sum(storages.values())


def held_by_workers():
    children = psutil.Process().children(recursive=True)
    return sum(each.memory_info().rss for each in children if "ClientAppActor" in each.name())


def measured_run(monkeypatch, clients, engine):
    """Return the bytes held here and by the workers, after round 5 and after round 20."""
    found, append = {}, RunFolder.append_metrics

    def measuring(folder, line):
        if line["round"] in (5, 20):
            found[line["round"]] = held_here() - before, held_by_workers()
        append(folder, line)

    settings = {"dataset": "mnist", "data_dir": "data", "method": "supervised", "augment": "none"}
    settings |= {"partition": "iid", "fraction_train": 4 / clients, "edge_rounds": 1, "rounds": 20}
    before = held_here()
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "append_metrics", measuring)
        tracemalloc.start()
        try:
            tiny_run(**settings, local_steps=1, clients=clients, engine=engine, workers=1)
        finally:
            tracemalloc.stop()
    return found[5], found[20]


@pytest.mark.slow
def test_memory_is_flat_in_rounds_and_holds_no_data_for_each_client(monkeypatch):
    write_mnist(Path("data/mnist"), train=IMAGES)
    tiny_run(rounds=1)  # whatever is imported on first use
    (few_early, _), (few, _) = measured_run(monkeypatch, 20, "in-process")
    (many_early, _), (many, _) = measured_run(monkeypatch, 200, "in-process")
    assert DATA_BYTES < few < 1.1 * few_early
    assert many < 1.1 * many_early
    assert many - few < DATA_BYTES / 4

    (server_early, worker_early), (server, worker) = measured_run(monkeypatch, 200, "simulation")
    assert server < 1.1 * server_early
    assert 0 < worker < 1.1 * worker_early


def test_a_reply_is_freed_after_its_turn_without_waiting_for_the_garbage_collector():
    grid, alive = fixed(*[([1], 1)] * 5), []
    content = RecordDict({"arrays": record(w=f32(0)), "config": ConfigRecord()})
    messages = [Message(content, node, "train") for node in grid.get_node_ids()]
    gc.disable()
    try:
        for reply in Exchange(grid, messages, window=1, timeout=60):
            alive.append(weakref.ref(reply.content.array_records["arrays"]))
            assert [each() for each in alive[:-1]] == [None] * (len(alive) - 1)
    finally:
        gc.enable()
    assert len(alive) == 5
