"""Run folders that a release wrote. Never regenerate one; add another for a new format."""

import json
import shutil
from pathlib import Path

import pytest

import fedflower
from fedflower.cli.main import main


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def old(request):
    return fedflower.Run.load(shutil.copytree(request.param, "old"))


def test_it_evaluates_to_what_it_recorded(old, capsys):
    main(["evaluate", "old", "--json", "--device", "cpu"])
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(old.accuracy, abs=0.005)


def test_it_has_a_report(old):
    main(["report", "old"])
    page = Path("old/report.html").read_text()
    assert f"{old.accuracy:.1%}" in page
    assert "edge-1" in page
    assert "Confusion matrix" in page


def test_it_resumes_to_what_its_config_gives_from_the_start(old):
    run = fedflower.resume("old", rounds=3, report=False, quiet=True)
    assert run.metrics[:2] == old.metrics
    fresh = fedflower.run(config="old/config.toml", quiet=True)
    # Another CPU or torch than the one that wrote the folder rounds differently.
    assert run.metrics[2]["loss"] == pytest.approx(fresh.metrics[2]["loss"], rel=0.01)
