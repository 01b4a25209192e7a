import copy
import pickle

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedflower.client import dense
from fedflower.engines import launch
from fedflower.engines.in_process import InProcessGrid, StagedGrid
from fedflower.engines.internals.flower_messages import copy_of
from strategies.messaging import Exchange, from_record, to_local_record, to_record
from tests.helpers import model_bytes, tiny_run


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (
            lambda m: Message(Error(0, "keys differ"), reply_to=Message(m.content, reply_to=m)),
            "keys differ",
        ),
        (lambda m: m, "reply_to=message"),
        (lambda m: None, "returned NoneType"),
    ],
)
def test_a_reply_that_does_not_answer_its_message_fails_at_once(answer, reason):
    app = ClientApp()
    app.train()(lambda message, context: answer(message))
    grid = InProcessGrid(app, 1)
    [reply] = Exchange(grid, [Message(RecordDict(), 2, "train")], window=1, timeout=5)
    assert reason in reply.error.reason


def test_workers_are_said_to_have_no_effect(capsys):
    tiny_run(rounds=1, workers=1)
    assert "workers" not in capsys.readouterr().err
    tiny_run(rounds=1, workers=2)
    assert "workers = 2 has no effect" in capsys.readouterr().err


def test_a_copied_message_shares_nothing_that_can_change():
    InProcessGrid(ClientApp(), 1)  # which lets this process build messages
    arrays = to_record({"w": np.ones(2)})
    assert vars(arrays["w"]).items() <= vars(Array(np.ones(2))).items()
    content = RecordDict({"arrays": arrays, "config": ConfigRecord({"steps": [1, 2]})})
    message, before = Message(content, 2, "train"), copy.deepcopy(content)
    changed = copy_of(message)
    assert changed.content == before
    changed.content["config"]["steps"].append(3)
    changed.content["arrays"]["w"].data = b""
    changed.content["arrays"]["other"] = arrays["w"]
    del changed.content["config"]
    changed.metadata.ttl = 1
    assert message.content == before
    assert message.metadata.ttl != 1


def test_open_messages_take_each_stage_together_and_fail_alone():
    seen = []

    def in_stages(message, context):
        for stage in "ab":
            seen.append(f"{stage}{context.node_config['partition-id']}")
            if seen[-1] == "a1":
                raise ValueError("no data")
            yield
        return Message(RecordDict(), reply_to=message)

    grid = StagedGrid(ClientApp(), in_stages, 4, {})
    ids = grid.push_messages(Message(RecordDict(), node, "train") for node in grid.get_node_ids())
    grid.abandon(ids[3])
    first, second, third = grid.pull_messages(iter(ids))
    assert seen == ["a0", "a1", "a2", "b0", "b2"]
    assert (first.has_error(), third.has_error()) == (False, False)
    assert second.error.reason == "ValueError: no data"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"method": "supervised", "model": "mlp,hidden=9"},
        {"method": "supervised", "model": "logistic", "client_compression": "sparsify"},
    ],
)
def test_stages_give_the_model_that_the_app_gives_one_message_at_a_time(changes, monkeypatch):
    staged = tiny_run(rounds=1, pretrain_steps=2, **changes)
    assert staged.metrics[0]["aggregations"]
    monkeypatch.setattr(launch, "StagedGrid", lambda app, _, *rest: InProcessGrid(app, *rest))
    alone = tiny_run(rounds=1, pretrain_steps=2, **changes)
    assert model_bytes(alone.path) == model_bytes(staged.path)


DENSE = {"method": "supervised", "model": "mlp,hidden=9", "clients": 20, "fraction_train": 1}


@pytest.fixture
def stacks(monkeypatch):
    """The size of each stack that trains, and of the group that it is part of."""
    sizes, train = [], dense.DenseTrainer._train

    def noting(self, group, members):
        sizes.append((len(members), len(group.members)))
        return train(self, group, members)

    monkeypatch.setattr(dense.DenseTrainer, "_train", noting)
    return sizes


@pytest.mark.parametrize(
    "changes",
    [
        {"edges": 2, "edge_rounds": 2},
        {"momentum": 0, "clip_norm": 0, "augment": "none", "local_steps": 1},
        {"local_steps": None, "local_epochs": 1, "batch_size": 32},
        {"schedule": "buffered,size=3", "client_speeds": "lognormal", "edge_rounds": 3},
    ],
)
def test_stacked_clients_get_the_bits_that_they_get_alone(changes, stacks, monkeypatch):
    together = tiny_run(rounds=1, **DENSE | changes)
    assert max(group for _, group in stacks) > 1
    stacks.clear()
    monkeypatch.setattr(dense, "stacks_exactly", lambda *_: False)
    alone = tiny_run(rounds=1, **DENSE | changes)
    assert {stack for stack, _ in stacks} == {1}
    assert model_bytes(alone.path) == model_bytes(together.path)
    assert alone.metrics[0]["participants"] == together.metrics[0]["participants"]


def test_a_held_array_serves_wherever_flowers_does():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    plain, writable = Array(values), values.copy()
    values.flags.writeable = False

    def held():
        return to_local_record({"w": values})

    assert from_record(held())["w"] is values
    assert held()["w"] == plain == held()["w"] == held()["w"]
    assert held().count_bytes() == len(plain.data) + 1
    for record in (held(), copy.deepcopy(held()), pickle.loads(pickle.dumps(held()))):
        np.testing.assert_array_equal(record.to_numpy_ndarrays(), [values])
    changed = held()
    changed["w"].data = Array(values + 1).data
    np.testing.assert_array_equal(from_record(changed)["w"], values + 1)
    copied = to_local_record({"w": writable})
    writable += 1
    assert copied["w"] == plain
