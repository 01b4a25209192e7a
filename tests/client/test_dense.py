from pathlib import Path

import numpy as np
import pytest

from fedflower.client.trainer import ClientTrainer, Task
from tests.helpers import tiny_experiment


def trainer_and_task(**changes):
    trainer = ClientTrainer(tiny_experiment(method="supervised", model="mlp,hidden=9", **changes))
    return trainer, Task(0, 2, trainer.learner.weights(), {}, {})


@pytest.mark.parametrize(
    "changes",
    [{}, {"momentum": 0, "clip_norm": 0, "local_steps": 3}],
)
def test_a_prepared_client_trains_as_any_other_whoever_comes_between(changes, monkeypatch):
    trainer, task = trainer_and_task(**changes)
    _, expected = trainer.train(task, 2)
    usual = trainer.learner.weights()
    monkeypatch.setattr(ClientTrainer, "train", None)
    prepared = trainer.prepare(task, 2)
    trainer.prepare(task._replace(client_id=1), 2)()
    weights, result = prepared()
    assert result == expected
    np.testing.assert_equal(weights, usual)
    assert not np.array_equal(weights["output.bias"], task.weights["output.bias"])


def test_only_clients_with_the_same_weights_and_turn_share_a_stack():
    trainer, task = trainer_and_task(edge_rounds=2, lr_schedule="cosine")
    halved = {name: array / 2 for name, array in task.weights.items()}
    jobs = [(task, 1), (task._replace(weights=halved), 1), (task, 2)]
    jobs += [(task._replace(server_round=1), 1), (task._replace(client_id=1), 1)]
    prepared = [trainer.prepare(*job) for job in jobs]
    together = [each() for each in prepared]
    np.testing.assert_equal(together, [trainer.prepare(*job)() for job in jobs])


def test_a_proximal_term_is_not_left_out():
    trainer, task = trainer_and_task()
    assert trainer.prepare(task, 1, 5.0)()[1] == trainer.train(task, 1, 5.0)[1]


def test_a_plugin_optimizers_hooks_act_on_a_workers_first_client_too():
    Path("hooked.py").write_text(
        "import torch\n"
        "def signs(parameters, lr):\n"
        "    for each in parameters:\n"
        "        each.register_hook(torch.sign)\n"
        "    return torch.optim.SGD(parameters, lr)\n"
    )
    trainer, task = trainer_and_task(optimizer="hooked.py:signs")
    first, second = (trainer.prepare(task, 1)()[1] for _ in range(2))
    assert first == second


def test_weights_of_another_shape_are_refused_and_not_broadcast():
    trainer, task = trainer_and_task()
    task.weights["output.bias"] = np.zeros(1, np.float32)
    with pytest.raises(RuntimeError, match="size mismatch"):
        trainer.prepare(task, 1)()
