"""A federation that changes while it runs, as real processes with TLS."""

import re
import shutil
from pathlib import Path

import pytest

from fedflower import Run
from fedflower.cli.main import main
from tests.deployment.fleet import Fleet

APP = """
import time
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
app = ClientApp()
@app.train()
def train(message, context):
    time.sleep(0.05)
    metrics = MetricRecord({"num-examples": 10 + context.node_config["partition-id"]})
    return Message(RecordDict({"arrays": message.content["arrays"], "metrics": metrics}), reply_to=message)
"""
STOP = """
import os
class Stop:
    def on_round_end(self, run, metrics):
        return os.path.exists("stop")
"""
CLOUD = (
    "--rounds 9999 --edge-rounds 1 --model logistic --method supervised --callbacks stop.py:Stop"
)
LIGHT = "--app light:app"


@pytest.fixture
def fleet():
    Path("light.py").write_text(APP)
    Path("stop.py").write_text(STOP)
    with Fleet(edges=2, clients=6) as made:
        yield made


def placed():
    """Return the edge of each client in the last round."""
    lines = Run.load("a").metrics if Path("a/config.toml").exists() else []
    took_part = lines[-1]["participants"] if lines else []
    return {int(p["party"][7:]): int(p["tier"][5:]) for p in took_part if p["edge_round"]}


def finish(fleet):
    Path("stop").touch()
    fleet.require_a_good_end()
    lines = Run.load("a").metrics
    assert [line["round"] for line in lines] == [*range(1, len(lines) + 1)]
    for line in lines:
        names = [each["party"] for each in line["participants"]]
        assert len(names) == len(set(names))
    return lines


@pytest.mark.slow
def test_a_late_start_a_newcomer_failover_and_a_resume(fleet):
    fleet.cloud(f"{CLOUD} --min-clients 2 --max-clients 6 --cloud-rule median")
    fleet.edge(0), fleet.edge(1)
    fleet.hears("is listening", "edge-0")  # or the client would rightly take its second parent
    fleet.client(1, [0, 1], LIGHT)
    fleet.until(lambda: "Set min-clients = 1" in (fleet.status().get("detail") or ""))
    fleet.shows("client-1", edge="edge-0")
    fleet.client(3, [1, 0], LIGHT)
    fleet.until(lambda: placed() == {1: 0, 3: 1})

    fleet.client(5, [0, 1], LIGHT)
    fleet.until(lambda: placed() == {1: 0, 3: 1, 5: 0})
    assert re.search(r"^[-\d]{10} [:\d]{8} client-5 joins at edge-0$", fleet.log(), re.M)
    weights = {
        each["party"]: each["examples"] for each in Run.load("a").metrics[-1]["participants"]
    }
    assert (weights["edge-0"], weights["edge-1"]) == (11 + 15, 13)

    fleet.kill("edge-0")
    fleet.until(lambda: placed() == {1: 1, 3: 1, 5: 1})
    fleet.shows("edge-0", state="away")
    fleet.shows("client-5", edge="edge-1")
    fleet.start("edge-0")
    fleet.until(lambda: placed() == {1: 0, 3: 1, 5: 0})

    fleet.kill("client-1")
    fleet.hears("client-1 has left the run")
    fleet.kill("cloud")
    done = len(Run.load("a").metrics)
    fleet.start("cloud")
    fleet.until(lambda: len(Run.load("a").metrics) > done + 3)
    assert placed() == {3: 1, 5: 0}
    lines = finish(fleet)
    assert sum(drop["party"] == "client-1" for line in lines for drop in line["dropped"]) <= 1
    assert ["client-5"] in [line["membership"]["joined"] for line in lines]
    assert lines[-1]["membership"] == {
        "clients": 2,
        "joined": [],
        "left": [],
        "moved": [],
        "tolerated": 0,
    }
    assert re.findall(r'title="(client-\d)[^"]*, away"', Path("a/report.html").read_text()) == [
        "client-1"
    ]


@pytest.mark.slow
def test_a_revoked_node_is_cut_off_and_stays_out_until_it_has_a_new_key(fleet):
    fleet.cloud(f"{CLOUD} --clients 3 --min-clients 1 --report no")
    fleet.edge(0), fleet.edge(1)
    for k in range(3):
        fleet.client(k, [0] if k < 2 else [1, 0], LIGHT)
    fleet.until(lambda: placed() == {0: 0, 1: 0, 2: 1})
    main(["certs", "certs", "--revoke", "client-1"])
    assert fleet.exit_code("client-1") == 2
    assert "its certificate has been revoked" in fleet.log("client-1")
    shutil.copy("certs/revoked.crl", "older.crl")
    main(["certs", "certs", "--revoke", "edge-1"])
    assert fleet.exit_code("edge-1") == 2
    fleet.until(lambda: placed() == {0: 0, 2: 0})
    fleet.shows("client-1", state="revoked")

    shutil.copy("older.crl", "certs/cloud/revoked.crl")
    fleet.hears("no newer than 2. The last good one stays")
    fleet.kill("cloud"), fleet.kill("edge-0")
    fleet.start("edge-0"), fleet.start("client-1")
    assert fleet.exit_code("client-1") == 2  # with no cloud to tell the edge
    fleet.start("cloud"), fleet.start("edge-1")
    assert fleet.exit_code("edge-1") == 2

    main(["certs", "certs", "--renew", "client-1"])
    fleet.start("client-1")
    fleet.until(lambda: placed() == {0: 0, 1: 0, 2: 0})
    finish(fleet)
