import json
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedflower
from tests.helpers import model_bytes, tiny_run

OWN = """
import json, fedflower

class Diary:
    def __init__(self, stop_at=0, fail_in=""):
        self.stop_at, self.fail_in = stop_at, fail_in

    def note(self, hook, run, *more):
        assert isinstance(run, fedflower.Run)
        with open("diary.jsonl", "a") as file:
            print(json.dumps([hook, run.summary["status"], len(run.metrics), *more]), file=file)
        if hook == self.fail_in:
            raise OSError("the ink ran out")

    def on_run_start(self, run):
        self.note("start", run)
        return True

    def on_round_end(self, run, metrics):
        assert metrics == run.metrics[-1] == fedflower.Run.load(run.path).metrics[-1]
        assert run.accuracy == metrics["accuracy"]
        self.note("round", run, metrics["round"])
        metrics["seconds"] = run.summary["status"] = None  # copies of its own
        return metrics["round"] == self.stop_at

    def on_run_end(self, run):
        assert run.summary == fedflower.Run.load(run.path).summary
        self.note("end", run)

class Stop:
    def on_round_end(self, run, metrics):
        return True

class Misspelt(Stop):
    def on_run_ends(self, run): ...

class Narrow:
    def on_round_end(self, metrics): ...

class Async:
    async def on_round_end(self, run, metrics): ...

class Early(Diary):
    def on_round_start(self, run): ...

def alone(r, m): ...

def factory():
    return Stop()

instance, number = Stop(), 3
"""


@pytest.fixture(autouse=True)
def _own_callbacks():
    Path("own.py").write_text(OWN)


def diary():
    return [json.loads(line) for line in Path("diary.jsonl").read_text().splitlines()]


def test_a_callback_sees_the_run_as_it_is_written_and_changes_no_result():
    run = tiny_run(callbacks="own.py:Diary", rounds=2)
    rounds = [["round", "running", k, k] for k in (1, 2)]
    assert diary() == [["start", "running", 0], *rounds, ["end", "completed", 2]]
    assert model_bytes(run.path) == model_bytes(tiny_run(rounds=2).path)


def test_a_true_result_completes_the_run_and_a_resume_goes_on():
    run = tiny_run(callbacks="own.py:Diary,stop-at=2", report="yes", out="a")
    assert (run.summary["status"], run.summary["round"], len(run.metrics)) == ("completed", 2, 2)
    assert run.summary["confusion"]
    assert (run.path / "report.html").exists()
    fedflower.resume("a", callbacks="own.py:Diary", quiet=True)
    assert diary()[4] == ["start", "running", 2]
    assert model_bytes("a") == model_bytes(tiny_run().path)


@pytest.mark.parametrize("name", ["Stop", "factory", "instance"])
def test_each_hook_is_optional_and_later_callbacks_see_the_last_round(name):
    assert len(tiny_run(callbacks=f"own.py:{name}+own.py:Diary").metrics) == 1
    assert [entry[0] for entry in diary()] == ["start", "round", "end"]


@pytest.mark.parametrize(
    ("hook", "status", "rounds"),
    [("start", "failed", 0), ("round", "failed", 1), ("end", "completed", 4)],
)
def test_a_callback_that_raises_is_named_and_loses_nothing(hook, status, rounds):
    with pytest.raises(fedflower.RunError, match=r"own.py:Diary raised OSError.*own.py, line 13"):
        tiny_run(callbacks=f"own.py:Diary,fail-in={hook}", out="a")
    run = fedflower.Run.load("a")
    assert (run.summary["status"], len(run.metrics)) == (status, rounds)
    assert diary()[-1][0] == ("start" if hook == "start" else "end")
    fedflower.resume("a", callbacks="none", quiet=True)
    assert model_bytes("a") == model_bytes(tiny_run().path)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("tensorbord", "Did you mean 'tensorboard'"),
        ("own.py:Misspelt", "on_run_ends would never be called. Did you mean 'on_run_end'"),
        ("own.py:Narrow", r"on_round_end must take \(run, metrics\)"),
        ("own.py:Async", "without async"),
        ("own.py:Early", "on_round_start would never be called"),
        ("own.py:alone", "single function; name a class"),
        ("own.py:number", "it must be a class with any of"),
        ("own.py:instance,k=1", "takes no"),
        ([object()], r"join several by \+"),
        (object(), "name it as FILE.py:NAME"),
    ],
)
def test_a_wrong_callback_is_refused_before_anything_is_written(spec, words):
    with pytest.raises(fedflower.InputError, match=words):
        tiny_run(callbacks=spec, out="a")
    assert not Path("a").exists()


def test_tensorboard_shows_each_round_once_even_after_a_resume_that_goes_back():
    tiny_run(callbacks="tensorboard", rounds=3, out="a")
    Path("a/checkpoints/round-000003.safetensors").unlink()
    run = fedflower.resume("a", rounds=4, quiet=True)
    events = EventAccumulator("a/tensorboard").Reload()
    assert [each.step for each in events.Scalars("accuracy")] == [1, 2, 3, 4]
    shown = [each.value for each in events.Scalars("accuracy")]
    assert shown == pytest.approx([line["accuracy"] for line in run.metrics])
    assert {"loss", "clients/accepted", "per_class_accuracy/7"} <= set(events.Tags()["scalars"])


def test_a_missing_tensorboard_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(fedflower.InputError, match="pip install tensorboard"):
        tiny_run(callbacks="tensorboard", out="a")
    assert not Path("a").exists()
