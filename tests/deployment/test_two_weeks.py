"""The walkthrough, as real processes with TLS, none of which but the cloud starts twice."""

import csv
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedflower.cli.main import main
from tests.deployment.fleet import Fleet
from tests.helpers import BIN, commands_in

PAGE = "docs/walkthrough.md"
BACKBONE = """
from torch.nn import AdaptiveAvgPool2d, Flatten, Linear, Sequential, Tanh
def Net(classes):
    return Sequential(AdaptiveAvgPool2d(2), Flatten(), Linear(12, 16), Tanh(), Linear(16, classes))
"""
# A smaller firm, and a backbone that needs no download.
MORE = {"client": "--model backbone.py:Net", "edge": ""}
MORE["cloud"] = "--model backbone.py:Net --image-size 16 --clients 3 --edges 1 --deadline 90"
SITES = ("leeds", "york", "hull")
COLOURS = {"rust": (190, 60, 40), "crack": (60, 60, 70), "moss": (50, 190, 60)}


def photograph(folder, week, **counts):
    """Write images whose names begin with their class."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng([week, *folder.encode()])
    for name, count in counts.items():
        for k in range(count):
            pixels = rng.normal(COLOURS[name] + rng.normal(0, 6, 3), 20, (16, 16, 3))
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(Path(folder, f"{name}-{week}-{k}.png"))


def rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def class_of(row):
    return Path(row.get("file") or row["path"]).name.partition("-")[0]


def label(site):
    """Fill in a site's table, save it beside any earlier one, and return its rows."""
    results = Path(site, "results")
    filled = [row | {"label": class_of(row)} for row in rows(results / "to-label.csv")]
    with (results / f"labels-{len(list(results.glob('labels-*')))}.csv").open("w") as file:
        writer = csv.DictWriter(file, ["file", "label", "guess", "client"])
        writer.writeheader()
        writer.writerows(filled)
    return [row | {"site": site} for row in filled]


def start(fleet, name, command, folder="."):
    """Start one of the page's nodes, on the loopback."""
    ports = {"9100": fleet.port, "9101": fleet.ports[0]}
    command = re.sub(r"\S+:(910[01])", lambda found: str(ports[found[1]]), command)
    command = re.sub(r"certs/\S+", str(Path("certs", name).absolute()), command)
    words = shlex.split(f"{command} {MORE[command.split()[0]]}")
    Path(folder, "backbone.py").write_text(BACKBONE)
    with Path(f"{name}.log").open("w") as log:
        process = subprocess.Popen([BIN / "fedflower", *words], cwd=folder, stdout=log, stderr=log)
    fleet.running[name] = process


def run(fleet, command):
    """Run the cloud, have each site label its batch, and return all those rows."""
    start(fleet, "cloud", command)
    assert fleet.running["cloud"].wait(180) == 0, {name: fleet.log(name) for name in fleet.running}
    del fleet.running["cloud"]
    return [row for site in SITES for row in label(site)]


def require_right_predictions(site, images):
    predicted = rows(f"{site}/results/predictions.csv")
    assert [row["class"] for row in predicted] == list(map(class_of, predicted))
    assert len(predicted) == images


@pytest.mark.slow
def test_the_walkthrough_learns_a_new_class_at_sites_that_stay(monkeypatch, capsys):
    lines = "".join(commands_in(PAGE)).replace("fedflower ", "").splitlines()
    certs, edge, client, first, week_1, status, predict, week_2, with_moss, export = lines
    Path("run.toml").write_text(commands_in(PAGE, "toml")[0])
    main(certs.split())
    for site in SITES:
        photograph(f"{site}/photos/2026-05-04", 1, rust=30, crack=30)
    with Fleet(edges=1, clients=0) as fleet:
        start(fleet, "edge-0", edge)
        for k, site in enumerate(SITES):
            start(fleet, f"client-{k}", client, site)

        labelled = run(fleet, first)
        assert (len(labelled), set(map(class_of, labelled))) == (24, {"rust", "crack"})

        labelled += run(fleet, week_1)
        assert "Warning" not in fleet.log()
        require_right_predictions("york", 60)
        main(status.split())
        assert capsys.readouterr().out.count("trained labels  ") == 3

        photograph("york/photos/2026-05-11", 2, rust=5, moss=15)
        labelled += run(fleet, week_2)
        assert "moss" in map(class_of, labelled)

        photograph("leeds/photos/2026-05-12", 2, rust=5, moss=10)
        labelled += run(fleet, f"{with_moss} --secure-aggregation yes")
        require_right_predictions("leeds", 75)
        require_right_predictions("york", 80)
        assert len({(row["site"], row["file"]) for row in labelled}) == 4 * 24
        assert [process.poll() for process in fleet.running.values()] == [None] * 4

    monkeypatch.chdir("hull")  # which has never seen moss
    photograph("today", 3, moss=1)
    main(predict.split())
    assert capsys.readouterr().out.split("\t")[1] == "moss"
    main(export.split())
    assert Path("model.onnx").exists()
