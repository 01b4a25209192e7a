import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fedflower
from fedflower import InputError, RunError
from fedflower.core.specs import steps_of
from fedflower.runs.checkpoints import Checkpoints
from tests.helpers import ROOT, model_bytes, python, tiny_run

FLOWER = "flwr.serverapp.strategy"
LIGHT = {"model": "logistic", "rounds": 2, "lr_schedule": "constant", "cloud_momentum": 0}
EVERYTHING = {
    "dataset": "mine.py:stripes,count=80",
    "partition": "mine.py:in_turn",
    "model": "mine:Net,width=3",
    "method": "mine.py:agree,weight=2",
    "strategy": "mine.py:Louder,mu=0.1",
    "edge_rule": "mine.py:shrink+mine.py:Saved",
    "cloud_rule": f"clip+{FLOWER}:FedAdam,eta=0.01",
    "attack": "mine.py:lazy",
}


@pytest.fixture(autouse=True)
def _in_an_awkward_folder(tmp_path, _own_folders):
    (tmp_path / "c++, 2").mkdir()
    os.chdir(tmp_path / "c++, 2")
    shutil.copy(Path(__file__).with_name("mine.py"), ".")


def light(**changes):
    return tiny_run(**LIGHT | changes)


def resumed(**changes):
    run = light(**changes | {"rounds": 1})
    os.chdir("/")
    return fedflower.resume(run.path, rounds=2, quiet=True)


def test_all_kinds_at_once_on_both_engines_and_after_a_resume_elsewhere():
    whole, half = light(**EVERYTHING), light(**EVERYTHING, rounds=1)
    assert whole.summary["classes"] == ["0", "1"]
    assert not whole.metrics[-1]["dropped"]
    code = f"import fedflower; fedflower.resume({str(half.path)!r}, rounds=2, engine='simulation')"
    python(code, cwd="/")
    assert model_bytes(half.path) == model_bytes(whole.path)


@pytest.mark.parametrize(
    "settings",
    [
        {"edge_rule": "mine.py:Saved"},
        {"strategy": "mine.py:private"},
        {"edge_rule": f"{FLOWER}:FedAvgM,server-momentum=0.9"},
        {"strategy": f"{FLOWER}:FedYogi", "fraction_evaluate": 0.5},
        {"strategy": f"{ROOT}/examples/custom_strategy.py:Smoothed,keep=0.3"},
        {"edge_rule": f"{ROOT}/examples/custom_rule.py:drop_longest,count=1"},
    ],
    ids=str,
)
def test_state_that_is_offered_survives_a_resume(settings):
    whole = model_bytes(light(**settings).path)
    assert whole != model_bytes(light().path)
    assert model_bytes(resumed(**settings).path) == whole


@pytest.mark.parametrize("name", ["Heavy", "Slotted", "Torchy", "heavy"])
def test_each_edge_has_its_own_state(name):
    plain, offered = (light(edge_rule=f"mine.py:{each}") for each in (name, "Saved"))
    assert model_bytes(plain.path) == model_bytes(offered.path)


def test_what_our_clients_would_not_do_is_refused_or_announced():
    with pytest.raises(InputError, match="clients do not clip"):
        light(strategy="mine.py:private,side=Client")
    with pytest.raises(InputError, match="cannot be flipped"):
        light(method="mine.py:agree", attack="label-flip")
    with pytest.raises(InputError, match="needs 11 updates and gets 4"):
        light(strategy=f"{FLOWER}:Bulyan,num-malicious-nodes=2")
    notes = [line["notes"] for line in light(strategy="mine.py:Tutorial").metrics]
    assert notes == [["fedflower's own clients ignore these config keys: lr"], []]


def test_a_checkpoint_that_marks_unsaved_state_resumes():
    whole, half = (light(edge_rule="mine.py:Saved", rounds=each) for each in (2, 1))
    checkpoints = Checkpoints(half.path / "checkpoints")
    marked = checkpoints.load(1)
    marked.memory["unsaved/cloud-rule mine.py:Heavy"] = np.frombuffer(b"velocity", np.uint8)
    checkpoints.save(marked, keep=0)
    fedflower.resume(half.path, rounds=2, quiet=True)
    assert model_bytes(half.path) == model_bytes(whole.path)


@pytest.mark.parametrize(
    "name", ["FedAvg", "FedAvgM", "FedAdam", "FedMedian", "FedTrimmedAvg", "Krum", "Bulyan"]
)
def test_flowers_strategies_are_whole_strategies_that_keep_batchnorm_counters(name):
    run = light(strategy=f"{FLOWER}:{name}", model="cnn,width=2,norm=batch", rounds=1)
    assert [step["updates"] for step in run.metrics[0]["aggregations"]] == [4, 4]
    weights = safetensors.numpy.load_file(run.path / "model.safetensors")
    assert weights["norm1.num_batches_tracked"].dtype == np.int64


@pytest.mark.parametrize("key", ["strategy", "edge_rule", "cloud_rule"])
def test_fedprox_holds_clients_near_the_model(key):
    def moved(mu):
        steps = {"rounds": 1, "local_steps": 20, "keep_checkpoints": 0, "method": "supervised"}
        run = light(**{key: f"{FLOWER}:FedProx,proximal-mu={mu}"}, **steps)
        files = sorted(run.path.glob("checkpoints/*"))
        first, last = (safetensors.numpy.load_file(f)["model/output.weight"] for f in files)
        return np.linalg.norm(last - first)

    assert moved(5) < moved(0) / 2


def test_a_supervised_method_and_torch_datasets():
    run = light(method="mine.py:smooth", dataset="mine.py:tensors", local_steps=10)
    assert run.accuracy == 1
    assert run.metrics[0]["server"]["steps"] == 0


@pytest.mark.parametrize("marker", ["__init__.py", "README"])
def test_a_package_may_be_called_strategies_and_import_its_neighbours(marker):
    Path("strategies").mkdir()
    Path("strategies", marker).write_text("")
    Path("strategies/tools.py").write_text("from numpy import mean")
    Path("strategies/own.py").write_text("from .tools import mean\nrule = lambda u, c: mean(u, 0)")
    assert resumed(edge_rule="strategies.own:rule").summary["status"] == "completed"


@pytest.mark.parametrize(
    ("key", "code", "error", "words"),
    [
        ("edge_rule", "import absent", InputError, r"No module named 'absent' \(bad.py, line 1"),
        ("edge_rule", "def f(:", InputError, "SyntaxError"),
        ("edge_rule", "g = 1", InputError, "has no 'f'"),
        ("edge_rule", "f = 1", InputError, "must be a function"),
        ("edge_rule", "def f(u): ...", InputError, r"must take \(updates, counts\)"),
        ("edge_rule", "def f(u, c): return u", RunError, r"rule bad.py:f returned .* shape \(2, "),
        ("strategy", "def f(): ...", InputError, "gave a NoneType"),
        ("model", "from torch.nn import Flatten as f", InputError, r"returned \(2, 256\)"),
        ("model", "def f(shape, classes): return 1", InputError, "not a torch.nn.Module"),
        ("method", "def f(m, w, s, y): return m(w)", RunError, r"returned shape \(8, 10\)"),
        ("dataset", "def f(): return 3", InputError, "must be a dict with x_train"),
        ("dataset", "def f(): return {'x_train': [1], 'y_train': [1, 2]}", InputError, "2 labels"),
        ("partition", "def f(y, n, rng): return [[0]] * n", InputError, "a sample twice"),
        ("partition", "def f(y, n, rng): return [[0]]", InputError, "1 lists .* for 6 clients"),
        ("attack", "def f(u, h, rng): return u[1:]", RunError, "attack bad.py:f returned"),
    ],
)
def test_a_broken_plugin_is_named(key, code, error, words):
    Path("bad.py").write_text(code)
    with pytest.raises(error, match=words) as raised:
        light(**{key: "bad.py:f"}, fraction_train=0.99 if key != "attack" else 1, rounds=1)
    assert "bad.py:f" in str(raised.value)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("gone.py:f", "there is no file"),
        ("mine.py", "FILE.py:NAME"),
        ("mine.py:scaled,bye=2", "Did you mean 'by'"),
        ("mine.py:scaled,by=much", "must be a number"),
        (np.mean, "name it as FILE.py:NAME"),
    ],
)
def test_a_misspelt_plugin_is_refused(spec, words):
    with pytest.raises(InputError, match=words):
        light(edge_rule=spec)


def test_a_plus_joins_specs_except_in_a_number_or_a_folder():
    specs = "clip,radius=1e+3+/c++/a.py:f,x=1 + median"
    assert steps_of(specs) == ["clip,radius=1e+3", "/c++/a.py:f,x=1", "median"]


def test_the_plain_flower_app_finds_its_line_without_torch():
    code = f"""
import runpy, sys
sys.modules["torch"] = None
from fedflower.engines.in_process import InProcessGrid
app = runpy.run_path({str(ROOT / "examples/plain_flower_app.py")!r})
app["main"](InProcessGrid(app["client"], 6), None)
"""
    assert python(code) == "y = 3.0 x -1.0\n"


def test_a_rule_that_raises_is_named_with_its_line():
    Path("slip.py").write_text("def f(updates, counts):\n    return updates[99]\n")
    with pytest.raises(RunError, match=r"slip.py:f raised IndexError.* \(slip.py, line 2\)$"):
        tiny_run(edge_rule="slip.py:f")


@pytest.mark.parametrize("key", ["strategy", "edge_rule", "cloud_rule"])
def test_qfedavg_gets_the_clients_loss_at_any_tier_and_resumes(key):
    spec = f"{FLOWER}:QFedAvg,client_learning_rate=0.1"
    run = tiny_run(**{key: spec}, method="supervised", cloud_momentum=0, rounds=1, out="a")
    assert all(each["metrics"]["train_loss"] > 0 for each in run.metrics[0]["participants"])
    assert run.metrics[0]["aggregations"][-1]["tier"] == "cloud"
    assert len(fedflower.resume("a", rounds=2, quiet=True).metrics) == 2
