"""Methods with state: SCAFFOLD by hand, and the same bits on every engine and after a resume."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict
from safetensors.numpy import load_file
from torch import nn

import fedflower
from fedflower import InputError, RunError
from fedflower.client.state import DeployedClientState
from fedflower.data.dataset import Split
from fedflower.experiment.components import Experiment
from fedflower.learning.augment.views import Views
from fedflower.learning.training import Recipe
from fedflower.methods import build_method
from fedflower.methods.base import LocalData
from fedflower.methods.hooks import ClientHooks, LocalResult, ServerHooks
from fedflower.runs.checkpoints import Checkpoints
from fedflower.runs.report.pages import page_for
from tests.deployment import threads
from tests.helpers import ROOT, model_bytes, tiny_run

SCAFFOLD = f"{ROOT}/examples/scaffold.py:Scaffold"
METHODS = {
    "scaffold": {"method": SCAFFOLD, "momentum": 0},
    "adaptive": {"method": "adaptive"},
    "label-shift": {"method": "label-shift"},
    "fl2": {"method": "fl2,threshold=0", "model": "lenet", "trainable": "lora,rank=2"},
    # Its statistics are many times the size of its model.
    "mixture": {"method": "gaussian-mixture", "model": "mlp,hidden=800", "trainable": "head"},
}
COUNTING = """
import torch
from torch.nn.functional import cross_entropy

class Counting:
    supervised = True
    def __init__(self):
        self.calls = 0
    def __call__(self, model, weak, strong, labels):
        self.calls += 1
        return cross_entropy(model(weak), labels) / self.calls

class Saved(Counting):
    def state_dict(self):
        return {"calls": self.calls}
    def load_state_dict(self, state):
        self.calls = int(state["calls"])

class Nested(Saved):
    def state_dict(self):
        return {"calls": {"so far": self.calls}}

class WithHistory(Saved):
    def __init__(self):
        self.calls, self.kept = 0, 2 * torch.ones(1, requires_grad=True)

class Declaring(Saved):
    statistics_norm, statistics_reducer, compresses_statistics = 1.5, "sum", True
    def __init__(self, size=1.0):
        self.calls, self.size = 0, size
    def statistic_ranges(self, model):
        return {"pair": ((2,), 0, 9)}
    def on_train_end(self, model):
        return {"pair": torch.full((2,), self.size)}

class Unasked(Counting):
    def on_train_end(self, model):
        return {"calls": self.calls}
"""


def memory(run):
    checkpoints = Checkpoints(run.path / "checkpoints")
    return checkpoints.load(checkpoints.rounds()[-1]).memory


def test_a_step_of_scaffold_by_hand():
    method, rng = build_method(SCAFFOLD), np.random.default_rng(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 2, bias=False))
    nn.init.zeros_(model[1].weight)
    white = torch.full((1, 1, 1, 1), 255)
    broadcast = {"c": np.float32([0.3, 0.1]), "round": np.array(2)}
    kept = {"c_i": np.float32([0.1, 0.2]), "round": np.array(1)}
    hooks = ClientHooks(method, model, broadcast, kept)
    data = LocalData(white[:0], white, torch.tensor([0]))
    objective = hooks.objective(data, Views((0,), (1,), False), rng)
    result = hooks.train(objective, Recipe(steps=1, batch_size=1, lr=0.1), rng)

    # g = (-0.5, 0.5), and the step is -lr * (g + c - c_i).
    assert model[1].weight.flatten().tolist() == pytest.approx([0.03, -0.04])
    sent = result.statistics
    assert sent["change"] == pytest.approx([-0.6, 0.3])
    assert result.state["c_i"] == pytest.approx([-0.5, 0.5])
    after = ServerHooks(method, None).next_state(broadcast, sent, 3)
    assert after["c"] == pytest.approx([0.1, 0.2])


def test_scaffolds_c_stays_the_mean_of_the_clients_under_sampling_and_dropouts():
    kept = memory(tiny_run(**METHODS["scaffold"], fraction_dropouts=0.2))
    mean = sum(kept.get(f"client/{k}/c_i", 0) for k in range(6)) / 6
    assert np.abs(mean).max() > 1e-3
    assert np.allclose(kept["method/c"], mean, atol=1e-6)


@pytest.mark.parametrize("name", METHODS)
def test_a_resume_gives_the_same_bits(name):
    straight = tiny_run(**METHODS[name], rounds=3, out="a")
    shutil.copytree("a", "b")
    Path("b/checkpoints/round-000003.safetensors").unlink()
    assert fedflower.resume("b", quiet=True).metrics[-1]["loss"] == straight.metrics[-1]["loss"]
    assert model_bytes("a") == model_bytes("b")


def test_scaffold_corrects_nothing_in_any_edge_round_while_c_is_zero():
    plain = {"momentum": 0, "rounds": 1, "edge_rounds": 3, "augment": "none", "model": "logistic"}
    ours, fedavg = (tiny_run(**plain, method=each) for each in (SCAFFOLD, "supervised"))
    expected = load_file(fedavg.path / "model.safetensors")  # without autograd, it rounds otherwise
    for name, array in load_file(ours.path / "model.safetensors").items():
        np.testing.assert_allclose(array, expected[name], atol=1e-6)


def test_a_method_that_cannot_be_copied_is_built_again():
    Path("mine.py").write_text(COUNTING)
    assert not tiny_run(method="mine.py:WithHistory", rounds=1).metrics[0]["dropped"]


@pytest.mark.parametrize("name", ["scaffold", "mixture"])
@pytest.mark.slow
def test_flowers_engine_gives_the_same_bits(name):
    settings = METHODS[name] | {"rounds": 2}
    ours, flowers = tiny_run(**settings), tiny_run(**settings, engine="simulation", workers=2)
    assert model_bytes(ours.path) == model_bytes(flowers.path)


@pytest.mark.parametrize("name", METHODS)
def test_real_edges_give_the_same_bits_and_resume(name, monkeypatch):
    settings = METHODS[name] | {"rounds": 3}
    own = [{"method": SCAFFOLD} if name == "scaffold" else {}] * 4
    hosts = {}  # the clients outlive the cloud, as they do when it crashes
    made = threads.ClientHost
    monkeypatch.setattr(
        threads, "ClientHost", lambda who, *a, **k: hosts.setdefault(who, made(who, *a, **k))
    )
    real = threads.deployed([0, 0, 1, 1], own, **settings, out="a")
    simulated = tiny_run(**threads.LIGHT | settings)
    assert model_bytes("a") == model_bytes(simulated.path)
    assert real.metrics[-1]["bytes"] == simulated.metrics[-1]["bytes"]
    assert real.metrics[-1]["pseudo_label_accuracy"] is None

    Path("a/checkpoints/round-000003.safetensors").unlink()
    lines = Path("a/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("a/metrics.jsonl").write_text("".join(lines[:2]))
    assert len(threads.deployed([0, 0, 1, 1], own, **settings, out="a").metrics) == 3
    assert model_bytes("a") == model_bytes(simulated.path)


def test_a_deployed_client_keeps_only_its_last_few_states():
    context = Context(1, 2, {}, RecordDict(), {})
    for position in np.ndindex(9, 3):
        state = {"at": np.array(position)}
        DeployedClientState(context, *position).keep(LocalResult({}, {}, state, None), RecordDict())
    assert len(context.state) == 4
    assert DeployedClientState(context, 7, 0).arrays["at"].tolist() == [6, 2]


def test_each_client_has_its_own_instance_of_a_class():
    Path("mine.py").write_text(COUNTING)
    run = tiny_run(method="mine.py:Saved", fraction_train=1, rounds=2)
    assert [int(memory(run)[f"client/{k}/calls"]) for k in range(6)] == [2 * 2 * 2] * 6
    assert not run.metrics[0]["notes"]


def test_state_that_is_not_offered_lasts_one_message():
    Path("mine.py").write_text(COUNTING)
    settings = {"method": "mine.py:Counting", "lr_schedule": "constant"}
    tiny_run(**settings, rounds=1, out="a")
    fedflower.resume("a", rounds=2, quiet=True)
    assert model_bytes("a") == model_bytes(tiny_run(**settings, rounds=2).path)


def test_a_plugin_can_be_a_built_in_method_with_hooks_of_its_own():
    Path("mine.py").write_text(
        "from fedflower.methods.semifl import SemiFL\n"
        "class Counted(SemiFL):\n"
        "    def statistic_ranges(self, model): return {'clients': ((), 0, 1)}\n"
        "    def on_train_end(self, model): return {'clients': 1.0}\n"
        "    def update_server_state(self, state, sums, clients): return sums\n"
    )
    settings = {"rounds": 1, "fraction_train": 1}
    counted = tiny_run(method="mine.py:Counted,threshold=0", **settings)
    assert memory(counted)["method/clients"] == 6 * 2
    built_in = tiny_run(method="alternate,threshold=0", **settings)
    assert model_bytes(counted.path) == model_bytes(built_in.path)


def test_what_a_plugin_declares_of_its_statistics_is_heeded():
    Path("mine.py").write_text(COUNTING)
    method = build_method(f"{Path('mine.py').absolute()}:Declaring")
    assert (method.statistics_reducer, method.compresses_statistics) == ("sum", True)
    assert not tiny_run(method="mine.py:Declaring,size=1", rounds=1).metrics[0]["dropped"]
    with pytest.raises(RunError, match="norm"):
        tiny_run(method="mine.py:Declaring,size=2", rounds=1)


def test_hooks_that_do_not_fit_are_named():
    Path("mine.py").write_text(COUNTING)
    with pytest.raises(InputError, match="both on_train_end and statistic_ranges"):
        tiny_run(method="mine.py:Unasked")
    with pytest.raises(RunError, match="has 'calls', which is no tensor or number"):
        tiny_run(method="mine.py:Nested")


@pytest.mark.parametrize("method", ["alternate", "consistency"])
def test_pseudo_label_accuracy_follows_the_hidden_labels_and_training_does_not(method, monkeypatch):
    settings = {"method": f"{method},threshold=0.9", "model": "logistic", "rounds": 1}
    settings |= {"num_labels": 300, "pretrain_steps": 300, "augment": "none"}
    honest = tiny_run(**settings)
    assert honest.metrics[0]["pseudo_label_accuracy"] > 0.8
    assert b"pseudo-label accuracy" in page_for([honest])
    assert "pseudo" not in str(honest.metrics[0]["participants"])

    build = Experiment.__init__

    def with_wrong_labels(self, *arguments, **options):
        build(self, *arguments, **options)
        labels = self.dataset.train.labels.copy()
        held = np.concatenate(self.partition.clients)
        labels[held] = (labels[held] + 1) % 10
        object.__setattr__(self.dataset, "train", Split(self.dataset.train.images, labels))

    monkeypatch.setattr(Experiment, "__init__", with_wrong_labels)
    misled = tiny_run(**settings)
    assert misled.metrics[0]["pseudo_label_accuracy"] < 0.1
    assert model_bytes(misled.path) == model_bytes(honest.path)
