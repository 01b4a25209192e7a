import json
import shutil
from pathlib import Path

import pytest

from fedflower.cli.main import main
from fedflower.server import records
from strategies.report import Suspect
from tests.helpers import ROOT, tiny_run

WATCH = """
import json, time
from fedflower.runs.overview import overview
class Watch:
    def on_round_end(self, run, metrics):
        while (seen := overview(run.path))["round"] != metrics["round"] or not seen["asked"] == seen["answered"] == 8:
            time.sleep(0.05)
        json.dump(seen, open("seen.json", "w"))
"""


def status(capsys, *arguments):
    capsys.readouterr()
    main(["status", *arguments])
    return capsys.readouterr().out


def test_a_simulation_shows_its_round_and_its_nodes_while_it_runs():
    Path("watch.py").write_text(WATCH)
    tiny_run(rounds=1, callbacks="watch.py:Watch")
    seen = json.loads(Path("seen.json").read_text())
    assert (seen["state"], seen["round"], seen["rounds"]) == ("running", 1, 1)
    clients = [node for name, node in seen["nodes"].items() if name.startswith("client")]
    assert [node["edge"] for node in clients] == ["edge-0"] * 3 + ["edge-1"] * 3
    assert sum(node["last_reply"] is not None for node in clients) >= 4


def test_it_names_the_last_error_and_notices_a_run_that_was_killed(capsys):
    run = tiny_run(out="a", fraction_dropouts=0.3)
    line = next(line for line in reversed(run.metrics) if line["dropped"])
    shown = status(capsys, "a")
    assert shown.startswith(f"Completed, round 4 of 4, accuracy {run.accuracy:.1%} (95% CI")
    assert f"round {line['round']}: {line['dropped'][-1]['reason']}" in shown
    left = json.loads(Path("a/status.json").read_text()) | {"state": "running", "updated": 0}
    Path("a/status.json").write_text(json.dumps(left))
    assert "it was killed" in status(capsys, "a")


def test_a_running_runs_accuracy_has_its_count(capsys):
    run = tiny_run(out="a", rounds=1)
    Path("a/summary.json").write_text(
        json.dumps(run.summary | {"status": "running", "examples": None})
    )
    assert f"n={run.metrics[-1]['examples']})" in status(capsys, "a")


def test_a_released_run_has_a_status_too_and_another_folder_none(capsys):
    shutil.copytree(ROOT / "tests/runs/format-1", "old")
    found = json.loads(status(capsys, "old", "--json"))
    assert (found["round"], found["nodes"]["client-0"]["edge"]) == (2, "edge-0")
    with pytest.raises(SystemExit):
        main(["status", "."])
    assert "not a run folder" in capsys.readouterr().err


def test_a_suspect_and_its_reason_show_everywhere_as_text(monkeypatch, capsys):
    line, reason = records.line, "its <b>rust\x1b[31m looks like moss"

    def with_a_suspect(server, evaluation, trained, evaluated):
        if server.state.round > 1:
            trained.suspects.append(Suspect(trained.results[0].place, "client-2", reason))
        return line(server, evaluation, trained, evaluated)

    monkeypatch.setattr(records, "line", with_a_suspect)
    run = tiny_run(model="logistic", rounds=3, out="a", report="yes", quiet=False)
    terminal, found = capsys.readouterr(), {"client-2": f"{reason} (in 2 of 3 rounds)"}
    assert terminal.err.count("client-2 is a suspect: its <b>rust") == 1
    assert run.summary["suspects"] == json.loads(status(capsys, "a", "--json"))["suspects"] == found
    for shown in (terminal.out, status(capsys, "a")):
        assert "Suspect client-2: its <b>rust" in shown
        assert "\x1b[31m" not in shown + terminal.err
    assert "<b>client-2</b>: its &lt;b&gt;rust" in Path("a/report.html").read_text()
