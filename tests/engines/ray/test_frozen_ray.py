"""A Ray that stops answering, or dies, as the run ends."""

import os
import signal
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import fedflower
from fedflower.engines.ray import host, session
from fedflower.engines.ray.process import private_ray
from tests.engines.ray.processes import PrivateRay, psutil
from tests.helpers import TINY, flags, start, wait_for

# Holds the run after its last round, until the test has dealt with Ray.
PAUSE = """
import pathlib, time

class Pause:
    def on_round_end(self, run, metrics):
        pathlib.Path("trained").touch()
        while not pathlib.Path("go on").exists():
            time.sleep(0.01)
"""


def trained_run(**changes):
    Path("pause.py").write_text(PAUSE)
    short = {"rounds": 1, "model": "logistic", "workers": 1, "callbacks": "pause.py:Pause"}
    # Ray takes the raylet for dead then, as it does where the run's parent is process 1.
    env = os.environ | {"RAY_RAYLET_PID": str(2**30)}
    process = start("run", *flags(**TINY | short | changes, out="a"), env=env)
    wait_for(Path("trained").exists, process)
    return process


def child(parent, name):
    return next(p for p in psutil.Process(parent).children(recursive=True) if p.name() == name)


def ending(process, stop=None):
    Path("go on").touch()
    if stop:
        time.sleep(2)
        process.send_signal(stop)
    try:
        errors = process.communicate(timeout=30)[1]
    except subprocess.TimeoutExpired:
        process.kill()
        raise
    return process.returncode, errors, fedflower.Run.load("a").summary["status"]


@pytest.mark.parametrize(
    ("names", "fault"),
    [(["raylet", "gcs_server"], signal.SIGSTOP), (["raylet"], signal.SIGKILL)],
    ids=["suspended", "killed"],
)
@pytest.mark.slow
def test_the_run_ends_completed_and_leaves_no_process(names, fault):
    process = trained_run()
    ray = PrivateRay(process)
    for name in names:
        child(process.pid, name).send_signal(fault)
    assert ending(process) == (0, "", "completed")
    assert ray.is_gone()


def test_a_private_ray_that_does_not_answer_even_when_woken_is_killed(monkeypatch):
    killed = threading.Event()
    monkeypatch.setattr("ray.init", lambda *_, **__: None)
    monkeypatch.setattr("ray.shutdown", lambda: killed.wait(60))
    monkeypatch.setattr(session, "SHUTDOWN_SECONDS", 0.1)
    with session.connection(lambda: "unused", False, killed.set) as connected:
        connected.result()
        assert not killed.is_set()
    assert killed.is_set()


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_a_frozen_cluster_which_stays_as_it_is(monkeypatch):
    with private_ray(1, 0, False, lambda _: None) as started:
        for name, value in started.authentication.items():  # as the user of a cluster would
            monkeypatch.setenv(name, value)
        process = trained_run(ray_address=started.address())
        raylet = child(os.getpid(), "raylet")
        raylet.suspend()
        assert ending(process, signal.SIGTERM) == (130, "\n", "completed")
        assert raylet.status() == "stopped"


def test_a_raylet_that_stays_suspended_is_reported(monkeypatch):
    monkeypatch.setattr(host, "FROZEN_SECONDS", 0.1)
    monkeypatch.setattr(host, "WATCH_SECONDS", 0.01)
    with subprocess.Popen(["sleep", "60"]) as raylet:
        node = SimpleNamespace(raylet_pid=lambda: raylet.pid, dead_process=lambda: None)
        raylet.send_signal(signal.SIGSTOP)
        try:
            assert host._await_failure(node) == "its raylet process has been suspended for 0.1 s"
        finally:
            raylet.kill()
