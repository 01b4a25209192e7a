"""Over real gRPC, a client that takes 20 times as long as the others does not set the pace."""

import threading
from collections import Counter

import pytest

from fedflower import InputError
from fedflower.deployment.client_host import ClientHost
from tests.deployment import threads
from tests.ports import free_port

EDGE_ROUNDS, ROUNDS, SLOWER = 6, 4, 20


@pytest.fixture
def answered(monkeypatch):
    """Client 2 ends one training for every 20 of client 0, until the run nears its end."""
    counts, progress, answer = Counter(), threading.Condition(), ClientHost.answer

    def slowly(host, message):
        reply, kind = answer(host, message), message.metadata.message_type
        number = message.content["config"].get("party-id")
        with progress:
            counts[number, kind] += 1
            progress.notify_all()
        if (number, kind) == (2, "train"):
            end = min(SLOWER * counts[2, "train"], EDGE_ROUNDS * ROUNDS - 1)
            threads._one_at_a_time.release()
            with progress:
                is_overtaken = progress.wait_for(lambda: counts[0, "train"] >= end, 30)
                counts["was waited for"] += not is_overtaken
            threads._one_at_a_time.acquire()
        return reply

    monkeypatch.setattr(ClientHost, "answer", slowly)
    # A parent that waited for the slow client to state its size would run into this.
    monkeypatch.setattr("fedflower.deployment.registrar.GRACE_SECONDS", 60)
    return counts


@pytest.mark.parametrize("edge", [0, None], ids=["real edge", "at the cloud"])
@pytest.mark.parametrize("schedule", ["over-select", "buffered,size=2"])
def test_the_others_go_on_and_the_slow_client_stays_a_member(answered, schedule, edge):
    settings = {"rounds": ROUNDS, "edge_rounds": EDGE_ROUNDS, "edges": 1, "fraction_train": 1}
    settings |= {"schedule": schedule, "method": "supervised", "fraction_evaluate": 1}
    run = threads.deployed([edge] * 3, min_group=2, **settings)
    steps = [x for line in run.metrics for x in line["aggregations"] if x["edge_round"]]
    assert [step["updates"] for step in steps] == [2] * EDGE_ROUNDS * ROUNDS
    assert answered[2, "train"] <= 5
    assert not answered["was waited for"]
    assert [line["membership"]["clients"] for line in run.metrics] == [3] * ROUNDS
    assert not any(line["dropped"] for line in run.metrics)
    evaluated = [len(line["client_evaluation"]["clients"]) for line in run.metrics]
    assert (evaluated[0], evaluated[-1], answered[2, "query.close"]) == (2, 3, 1)
    if "buffered" in schedule:
        slow = [x for x in run.metrics[-1]["participants"] if x["party"] == "client-2"]
        assert slow[0]["metrics"]["staleness"] >= SLOWER - 2


def test_simulated_speeds_have_no_place_in_a_deployment():
    with pytest.raises(InputError, match="this is for simulation"):
        threads.cloud(free_port(), client_speeds="lognormal").result(30)
