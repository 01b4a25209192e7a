import base64
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import fedflower
from fedflower import InputError, Run, RunError
from fedflower.cli.main import main
from fedflower.core.class_metrics import class_metrics
from fedflower.runs.preview import Preview
from fedflower.runs.report import charts
from fedflower.runs.report.pages import page_for
from fedflower.runs.report.settings import in_effect, settings_of
from tests.helpers import model_bytes, tiny_run

NAME = "<script>window.hacked=1</script>$x^$ &'\""
LIGHT = {"model": "logistic", "rounds": 2}


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """A run with every panel, whose classes have hostile names."""
    home = tmp_path_factory.mktemp("report")
    images = np.random.default_rng(0).integers(256, size=(200, 8, 8, 3), dtype=np.uint8)
    np.savez(home / "own.npz", x=images, y=np.array([NAME, "猫"])[np.arange(200) % 2])
    faults = {"attack": "gaussian", "edge_rule": "trimmed-mean,count=1", "fraction_dropouts": 0.1}
    shown = {"baseline": True, "report": "images", "diagnostics": "diversity"}
    shown["out"] = home / "<b>a"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home))
        own = {"dataset": home / "own.npz", "clients": 12, "fraction_train": 1, "num_labels": 16}
        return tiny_run(**LIGHT, **faults, **shown, **own)


def headings(page):
    return re.findall("<h2>(.*?)</h2>", page)


def chart_texts(page):
    charts = map(base64.b64decode, re.findall(r"svg\+xml;base64,([^\"]+)", page))
    return {each.text for chart in charts for each in ElementTree.fromstring(chart).iter()}


def test_in_a_browser_it_needs_no_network_shows_every_panel_and_runs_no_name(full):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, asked, address = (
            playwright.chromium.launch(executable_path=chromium).new_page(),
            [],
            (full.path / "report.html").as_uri(),
        )
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: asked.append(message.text))
        page.goto(address)
        assert [url for url in asked if not url.startswith("data:")] == [address]
        assert page.inner_text("h1") == "<b>a"
        assert f"{full.accuracy:.0%}" in page.inner_text(".figure")
        assert page.locator("h2").all_inner_texts()[:6] == [
            "Suspects",
            "Topology",
            "Accuracy and loss",
            "Classes",
            "What the clients learn from",
            "Dropped and trimmed",
        ]
        marked = page.locator("tr.suspect td:first-child").all_inner_texts()
        assert sorted(marked) == sorted(full.summary["attackers"])
        assert page.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 11 + 36
        assert page.evaluate("window.hacked") is None
        for width in (1280, 380):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_names_stay_text_in_the_page_and_in_its_charts(full):
    page = (full.path / "report.html").read_text()
    assert "<script" not in page
    assert {NAME[:17] + "…", "猫", "update diversity"} <= chart_texts(page)


def test_the_users_images_stay_out_of_a_report_unless_asked_for(full):
    data = settings_of(full)["dataset"]
    own, named = tiny_run(**LIGHT, dataset=data), tiny_run(**LIGHT)
    assert Preview.load(own.path).views.size == 0
    shown = ["Views" in headings(page_for([run]).decode()) for run in (own, named, full)]
    assert shown == [False, True, True]


@pytest.mark.parametrize(
    ("values", "percent", "ends"),
    [
        ([1.0, 1.0], True, None),
        ([0.0, 0.0], True, (0, 1)),
        ([0.1, 1.0], True, None),
        ([0, 0], False, (0, 1)),
        ([6, 5], False, None),
        ([0.0, 3.5], False, None),
    ],
)
def test_an_axis_shows_only_values_that_can_be(values, percent, ends):
    [axes] = charts.lines({"": charts.Curve([1, 2], values)}, "x", "y", percent=percent).axes
    low, high = axes.get_ylim()
    assert 0 <= low <= min(values) <= max(values) <= high <= (1 if percent else 9)
    assert ends in (None, (low, high))
    if isinstance(values[0], int):
        assert all(tick.is_integer() for tick in axes.get_yticks())


@pytest.mark.parametrize(
    ("given", "idle"),
    [
        (
            {"model": "mlp,hidden=8", "trainable": "head", "method": "gaussian-mixture"},
            {"lr": 0.3, "local_steps": 7, "batch_size": 3, "optimizer": "adamw", "augment": "none"},
        ),
        ({"method": "labels-only"}, {"local_steps": 7, "edge_rule": "mean", "edge_rounds": 3}),
        ({"optimizer": "adamw"}, {"momentum": 0.1, "diagnose_every": 2, "workers": 3}),
    ],
    ids=["no steps", "no clients", "adamw"],
)
def test_the_settings_that_a_report_leaves_out_change_nothing(given, idle):
    given = LIGHT | {"rounds": 1, "server_steps": 0} | given
    first, second = tiny_run(**given), tiny_run(**given | idle)
    assert model_bytes(first.path) == model_bytes(second.path)
    assert in_effect(first) == in_effect(second)
    assert {"method", "seed", "rounds"} < in_effect(first).keys()


def test_the_baseline_is_the_labels_only_run(capsys):
    run, alone = (
        tiny_run(**LIGHT, baseline=True, quiet=False),
        tiny_run(**LIGHT, method="labels-only"),
    )
    assert model_bytes(run.path / "labels-only") == model_bytes(alone.path)
    assert run.summary["baseline_accuracy"] == alone.accuracy
    assert f"The labels alone reach {alone.accuracy:.1%} (95% CI " in capsys.readouterr().out
    assert model_bytes(run.path) == model_bytes(tiny_run(**LIGHT).path)
    longer = fedflower.resume(run.path, rounds=3, quiet=True)
    assert len(Run.load(longer.path / "labels-only").metrics) == 3
    with pytest.raises(InputError, match="uses no unlabelled images"):
        tiny_run(method="supervised", baseline=True)


@pytest.mark.parametrize(("too_few", "words"), [("skip", "trained nothing"), ("error", "failed")])
def test_a_baseline_that_cannot_train_is_withheld_and_the_run_stands(too_few, words, capsys):
    few = {"clients": 22, "labels_at": "clients", "edge_rule": "trimmed-mean,count=5"}
    brief = {"fraction_train": 1, "edge_rounds": 1, "method": "consistency", "too_few": too_few}
    run = tiny_run(**LIGHT, **few, **brief, baseline=True)
    assert (run.summary["status"], run.summary["baseline_accuracy"]) == ("completed", None)
    assert words in capsys.readouterr().err


def test_a_failed_run_has_its_cause_and_no_panel_without_data():
    Path("bad.py").write_text("def f(updates, counts): raise OSError('<i>')")
    with pytest.raises(RunError):
        tiny_run(**LIGHT, report=True, edge_rule="bad.py:f", augment="none", out="a")
    page = Path("a/report.html").read_text()
    assert "OSError(&#39;&lt;i&gt;&#39;) (bad.py, line 1)" in page
    assert headings(page) == ["Topology", "Classes"]


def test_a_run_in_progress_with_ten_thousand_clients_and_a_hundred_classes_stays_small(full):
    folder = Path(shutil.copytree(full.path, "a"))
    rng, clients = np.random.default_rng(0), 10**4
    np.savez(folder / "partition.npz", edge=np.arange(clients) // 100, server=np.arange(5))
    Preview(np.full(clients, 6), rng.poisson(0.06, (clients, 100)), np.empty(0)).save(folder)
    summary = full.summary | {"classes": list(map(str, range(100))), "status": "running"}
    summary |= class_metrics(np.eye(100, dtype=int)) | {"confusion": np.eye(100).tolist()}
    (folder / "summary.json").write_text(json.dumps(summary))
    shares = {f"client-{k}": 0.9 if k == 7777 else 0.1 for k in range(clients)}
    line = full.metrics[0] | {"aggregations": [{"trimmed_share": shares}]}
    (folder / "metrics.jsonl").write_text(json.dumps(line) + '\n{"round": 2, "accur')
    main(["report", "a"])
    page = (folder / "report.html").read_text()
    assert len(page) < 2**20
    assert "And 88 more edges" in page
    assert re.search(r'class="suspect"\s+title="client-7777', page)


def test_runs_are_compared_by_the_settings_that_differ():
    runs = [tiny_run(**LIGHT, lr=lr, out=f"sweep/<{lr}>") for lr in (0.01, 0.1)]
    main(["report", "sweep"])
    page = Path("comparison.html").read_text()
    assert re.findall(r"</span>(\w+ = [^<]*)</span>", page)[:2] == ["lr = 0.01", "lr = 0.1"]
    assert all(f"{run.accuracy:.1%}" in page for run in runs)
    assert "&lt;0.01&gt;" in page
    assert "model = <b>" in page.partition("<details>")[0]


def test_what_is_no_run_or_is_damaged_is_named(full, capsys):
    with pytest.raises(SystemExit):
        main(["report", "."])
    assert "is not a run folder" in capsys.readouterr().err
    with pytest.raises(InputError, match="are damaged"):
        page_for([Run(full.path, None, full.summary, [{"round": 1}])])
