"""A sweep's tables."""

import html
import json
import re
from pathlib import Path

import pytest
import tomli_w
from markdown_it import MarkdownIt

from fedflower import Run
from fedflower.cli.main import main
from fedflower.sweeps.markdown import as_markdown
from fedflower.sweeps.results import Row, table
from tests.helpers import tiny_run
from tests.sweeps.test_sweep import LIGHT, cells_of


def row(*accuracies, failed=0, **values):
    return Row(values, {k: Run(Path(), a, {}, []) for k, a in enumerate(accuracies)}, failed)


def rendered(page):
    """Return each table's lines, with the HTML of each cell."""
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(page.decode())
    return [
        [re.findall(r"<t[hd][^>]*>(.*)</t[hd]>", line) for line in table.split("<tr>")[1:]]
        for table in page.split("<table>")[1:]
    ]


def test_all_three_measures_reach_the_terminal_and_both_files(capsys):
    edits = [
        {"macro_f1": 0.25, "balanced_accuracy": 0.5},
        {"macro_f1": 0.75, "balanced_accuracy": None},
        {},
    ]
    for cell in cells_of(tomli_w.dumps(LIGHT | {"rounds": 1, "seeds": [0, 1, 2]})):
        seed = cell.given["seed"]
        run = tiny_run(**LIGHT | {"rounds": 1}, seed=seed, out=cell.folder(Path("out")))
        older = {key: value for key, value in run.summary.items() if key not in edits[0]}
        del older["balanced_accuracy_interval"]
        (run.path / "summary.json").write_text(json.dumps(older | edits[seed]))
    main(["sweep", "s.toml", "--out", "out"])

    shown = capsys.readouterr().out
    assert re.search(r"accuracy % +macro F1 % +balanced accuracy % +calibration error %", shown)
    assert re.search(r"n=450\) +50\.00 ± 35\.36 \(2 of 3 runs\) +50\.00 \(1 of 3 runs\) +\d", shown)
    header, line = Path("out/results.csv").read_text().splitlines()
    assert header == (
        "mean,std,runs,failed,seed-0,seed-1,seed-2,macro-f1-mean,macro-f1-std,macro-f1-runs,"
        "balanced-accuracy-mean,balanced-accuracy-std,balanced-accuracy-runs,examples,ci-low,ci-high,"
        "baseline-accuracy-mean,baseline-accuracy-std,baseline-accuracy-runs,calibration-error-mean,"
        "calibration-error-std,calibration-error-runs,epsilon-mean,epsilon-std,epsilon-runs"
    )
    assert line.split(",")[7:14] == ["0.5", str(0.125**0.5), "2", "0.5", "", "1", "450"]
    mean, low, high = (float(line.split(",")[k]) for k in (0, 14, 15))
    assert mean - 0.05 < low < mean < high < mean + 0.05
    assert rendered(Path("out/results.md").read_bytes())[1:3] == [
        [["macro F1 %"], ["50.00 ± 35.36 (2 of 3 runs)"]],
        [["balanced accuracy %"], ["50.00 (1 of 3 runs)"]],
    ]
    main(["report", *map(str, Path("out").glob("[!.]*"))])  # as a shell gives out/*
    assert Path("comparison.html").exists()


def test_the_baseline_and_epsilon_show_where_a_run_has_them():
    private = Run(Path(), 0.5, {"baseline_accuracy": 0.25, "epsilon": 7.5}, [])
    header, lines = table([Row({"a": 1}, {0: private}), row(0.5, a=2)])
    assert header[4:] == ["labels alone %", "epsilon", "runs", "failed"]
    assert [line[4:6] for line in lines] == [["25.00", "7.50"], ["-", "-"]]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            [row(0.5, 0.7, lr=1), row(0.5, failed=1, lr=2), row(failed=2, lr=3)],
            "lr|accuracy %/1|60.00 ± 14.14/2|50.00 (1 of 2 runs) (1 failed)/3|- (2 failed)",
        ),
        (
            [row(a / 10 + b / 100, a=a, b=b) for a in (1, 2) for b in (3, 4)],
            "a|b = 3|b = 4/1|13.00|14.00/2|23.00|24.00",
        ),
        (
            [row(a / 10 + c / 100, a=a, b=0, c=c) for a in (1, 2) for c in (3, 4)],
            "a|b|c = 3|c = 4/1|0|13.00|14.00/2|0|23.00|24.00",
        ),
        (
            [row(0.1, case="x", a=1), row(0.2, case="y", a=2, b=3)],
            "case|b|a = 1|a = 2/x||10.00|/y|3||20.00",
        ),
        (
            [row(0.1, case="x", a=1), row(0.2, case="x", a=2), row(0.3, case="y")],
            "case|a|accuracy %/x|1|10.00/x|2|20.00/y||30.00",
        ),
    ],
    ids=["one axis", "two", "three", "cases that share an axis", "cases that share none"],
)
def test_axes_become_rows_and_columns(rows, expected):
    accuracy, *others = rendered(as_markdown(rows))
    assert "/".join(map("|".join, accuracy)) == expected
    assert len(others) == 2


@pytest.mark.parametrize(
    "text", ["a|b", r"a\|b", "<img src=x>", "[a](b) ![c](d)", "*a* _b_ `c` ~~d~~", "&amp;", "a\nb"]
)
def test_users_text_stays_text(text):
    header, line = rendered(as_markdown([row(0.5, case=text, model=text)]))[0]
    shown = html.escape(text.replace("\n", r"\n"))
    assert (header, line) == (["case", f"model = {shown}"], [shown, "50.00"])
