"""Input far beyond what users bring is refused at once, in a short message."""

import json
from pathlib import Path

import numpy as np
import pytest

from fedflower import InputError
from fedflower.cli.main import main
from fedflower.config.resolution import resolve
from fedflower.config.settings import FIELDS
from fedflower.experiment.allocation import allocate
from fedflower.runs.report.pages import page_for
from tests.helpers import tiny_run


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    message = capsys.readouterr().err
    assert (stopped.value.code, len(message) < 1000) == (2, True)
    return message


def arrays(count, classes):
    images = np.random.default_rng(0).integers(256, size=(count, 4, 4), dtype=np.uint8)
    np.savez("a.npz", x=images, y=np.arange(count) % classes)
    return "a.npz"


@pytest.mark.parametrize(
    "key", [key for key, field in FIELDS.items() if field.annotation in (int, int | None)]
)
def test_every_count_has_a_limit(key):
    with pytest.raises(InputError, match=f"{key} = "):
        allocate(resolve({key: 10**30}))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"local-steps": 10**5, "batch-size": 1001}, "local-steps = 100000.*limit is 99,900"),
        ({"local-epochs": 10**6}, "local-epochs = .*samples in each"),
        ({"server-epochs": 10**6, "num-labels": 1000}, "limit is 100,000"),
        ({"deadline": 1e10}, "deadline = "),
        ({"method": "a" * 200_001}, "200,000 characters"),
        ({"attack": "nan+" * 256 + "nan"}, "256 parts"),
        ({"dataset": "a\0b"}, "NUL"),
    ],
)
def test_sizes_that_no_machine_could_hold(given, words):
    with pytest.raises(InputError, match=words):
        allocate(resolve(given))


def test_sizes_that_depend_on_the_data():
    with pytest.raises(InputError, match=r"batch-size = 1025: .* limit is 1,024"):
        allocate(resolve({"dataset": arrays(10, 2), "image-size": 1024, "batch-size": 1025}))
    with pytest.raises(InputError, match="with 200 classes, the limit is 100,000"):
        allocate(resolve({"dataset": arrays(1000, 200), "clients": 100_001}))


@pytest.mark.parametrize("command", ["run --config", "sweep"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rounds = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("rounds = " + "{a=" * 5000 + "1" + "}" * 5000, "nested too deeply"),
        ("a" + ".a" * 100_000 + " = 1", "nested too deeply"),
        ("[a" + ' . "a"' * 100_000 + "]", "nested too deeply"),
        ("rounds = [[1]]", "cannot hold lists"),
        ("rounds = " + "9" * 5000, "is not TOML"),
        ("rounds = 0x" + "f" * 5000, "far too large"),
        ("#" * 2**20 + "\n", "1 MiB"),
    ],
    ids=["lists", "tables", "key", "heading", "two lists", "digits", "hexadecimal", "size"],
)
def test_a_file_that_is_too_deep_or_too_large(command, text, words, capsys):
    Path("a.toml").write_text(text)
    assert words in refusal(capsys, *command.split(), "a.toml")


@pytest.mark.parametrize(
    "text",
    [
        f"seeds = {[*range(101)]}\nrounds = {[*range(1, 101)]}",
        f"seeds = {[*range(5001)]}\n[cases.a]\n[cases.b]",
    ],
    ids=["axes", "cases"],
)
def test_a_sweep_of_too_many_cells(text, capsys):
    Path("a.toml").write_text(text)
    assert "the limit is 10,000" in refusal(capsys, "sweep", "a.toml")


@pytest.mark.parametrize("command", ["report", "run --init", "partition --out"])
def test_a_path_that_is_too_long(command, capsys):
    assert "File name too long" in refusal(capsys, *command.split(), "a" * 5000)


def test_a_summary_grows_no_faster_than_the_classes():
    sizes = {}
    for classes in (101, 404):
        given = {"dataset": arrays(10 * classes, classes), "model": "logistic", "rounds": 1}
        run = tiny_run(**given, out=str(classes))
        sizes[classes] = len(json.dumps(run.summary))
    assert sizes[404] < 4 * sizes[101]
    assert run.summary["confusion"] is None
    assert sum(run.summary["per_class_examples"]) == run.summary["examples"]
    assert len(run.summary["most_confused"]) == 20
    assert "classes with a higher F1" in page_for([run]).decode()
