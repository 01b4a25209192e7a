import json
import zlib

import numpy as np
import pytest
from flwr.app import ConfigRecord

from strategies.errors import BadReplyError
from strategies.report import ClientResult, Place, RoundReport
from strategies.tier import edge_report
from strategies.topology import Client

MEMBERS = [Client(0, 2, "client-0", "edge-0")]


def merged(text):
    report = RoundReport()
    record = ConfigRecord({"json": zlib.compress(text.encode())})
    edge_report.merge(record, report, "edge-0", MEMBERS)
    return report


def account(answers=(), notes=(), **more):
    results = [
        dict(zip(("edge_round", "party", "examples", "metrics"), answer, strict=True))
        for answer in answers
    ]
    empty = {"failures": [], "aggregations": [], "traffic": {}, "fault": None}
    return json.dumps({"results": results, "notes": notes} | empty | more)


@pytest.mark.parametrize(
    "text",
    [
        account([[1, "client-9", 1, {}]]),
        account([[1, "client-0", -1, {}]]),
        account([[1, "client-0", 1, {"loss": "low"}]]),
        account([[1, "client-0", 1, {"loss": float("nan")}]]),
        account([[1, "client-0", 1, {}]] * 2),
        account(traffic={"edge_to_cloud": 5}),
        "[" * 10**5,
        " " * (edge_report.MAX_BYTES + 1) + account(),
    ],
    ids=["stranger", "count", "text", "nan", "twice", "another link", "deep", "huge"],
)
def test_a_report_that_is_not_valid_is_refused(text):
    with pytest.raises(BadReplyError, match="cannot be read"):
        merged(text)


def test_bulky_metrics_are_left_out_so_that_the_report_fits():
    bulky = {"losses": np.random.default_rng(0).random(10**5).tolist()}
    sent = [
        ClientResult(Place("edge-0", k), "client-0", 3, metrics)
        for k, metrics in enumerate((bulky, {"loss": 1.0}), 1)
    ]
    record, report = edge_report.pack(RoundReport(sent)), RoundReport()
    assert len(record["json"]) < 1000
    edge_report.merge(record, report, "edge-0", MEMBERS)
    assert [answer.metrics for answer in report.results] == [{}, {"loss": 1.0}]
    assert "left out the metrics" in report.notes[0]


def test_an_edge_speaks_only_for_its_own_tier():
    report = merged(account([[1, "client-0", 3, {}]], ["cloud: all is lost\x1b"]))
    assert report.results[0].place == ("edge-0", 1)
    assert report.notes == ["edge-0: cloud: all is lost"]
