"""The weekly loop, as real processes with TLS, none of which but the cloud starts twice."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedflower import Run
from fedflower.cli.main import main
from tests.deployment.fleet import Fleet

BACKBONE = """
from torch.nn import AdaptiveAvgPool2d, Flatten, Linear, Sequential, Tanh
def Net(classes):
    return Sequential(AdaptiveAvgPool2d(2), Flatten(), Linear(12, 16), Tanh(), Linear(16, classes))
"""
RUN = """
dataset = "./office"
fraction-test = 0
model = "backbone.py:Net"
trainable = "head"
method = "gaussian-mixture"
server-steps = 0
clients = 2
edges = 1
edge-rounds = 1
rounds = 3
suggest = 8
deadline = 90
"""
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


def label(site, week):
    """Fill in a site's table, save it beside any earlier one, and return its rows."""
    filled = [row | {"label": class_of(row)} for row in rows(f"{site}/out/to-label.csv")]
    with Path(f"{site}/labels/week-{week}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["file", "label", "guess", "client"])
        writer.writeheader()
        writer.writerows(filled)
    return filled


def week(fleet, number, flags=""):
    fleet.start("cloud", f"cloud --listen {fleet.port} --config run.toml --out {number} {flags}")
    assert fleet.running["cloud"].wait(180) == 0, {name: fleet.log(name) for name in fleet.running}
    del fleet.running["cloud"]
    return Run.load(str(number))


@pytest.mark.slow
def test_sites_that_stay_learn_a_new_class_in_the_second_week():
    Path("backbone.py").write_text(BACKBONE)
    Path("run.toml").write_text(RUN)
    for name in ("rust", "crack"):
        photograph(f"office/{name}", 0, **{name: 5})
    photograph("leeds/photos", 1, rust=20, crack=20)
    photograph("york/photos", 1, rust=15, crack=15, moss=15)
    with Fleet(edges=1, clients=0) as fleet:
        fleet.edge(0, "--stay")
        for k, site in enumerate(("leeds", "york")):
            keys = Path(f"keys/client-{k}")
            main(["certs", str(keys), "--request", keys.name])
            main(["certs", "certs", "--sign", f"{keys}/{keys.name}.csr"])
            for name in ("node.crt", "ca.crt"):
                shutil.copy(Path("certs", keys.name, name), keys)
            Path(site, "labels").mkdir()
            own = f"--data {site}/photos --labels {site}/labels --out {site}/out"
            fleet.client(k, [0], f"{own} --model backbone.py:Net --stay")

        first = week(fleet, 1)
        assert first.summary["classes"] == ["crack", "rust"]
        assert len(rows("york/out/predictions.csv")) == 45
        labelled = {site: label(site, 1) for site in ("leeds", "york")}
        assert sum(map(len, labelled.values())) == 8
        assert "moss" in map(class_of, labelled["york"])

        photograph("leeds/photos", 2, rust=5, moss=10)
        second = week(fleet, 2, "--classes moss --secure-aggregation yes")
        assert second.summary["classes"] == ["crack", "moss", "rust"]
        assert not any(line["dropped"] or line["lost"] for line in second.metrics)
        for site, images in (("leeds", 55), ("york", 45)):
            predicted = rows(f"{site}/out/predictions.csv")
            assert [row["class"] for row in predicted] == list(map(class_of, predicted))
            assert len(predicted) == images
            asked = {row["file"] for row in rows(f"{site}/out/to-label.csv")}
            assert asked
            assert not asked & {row["file"] for row in labelled[site]}
        assert {name: x.poll() for name, x in fleet.running.items()} == dict.fromkeys(
            ("edge-0", "client-0", "client-1")
        )

    photograph("new", 3, moss=1)
    main(["predict", "leeds/out", "new", "--out", "new.csv"])
    assert [row["class"] for row in rows("new.csv")] == ["moss"]
