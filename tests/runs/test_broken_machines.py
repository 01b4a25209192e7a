import errno
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

import fedflower
from fedflower import Run, RunError
from fedflower.core import files
from tests.helpers import model_bytes, tiny_run

# Every kind of state at once. The model is small, so that much of a round is writing files.
STATEFUL = {
    "model": "logistic",
    "rounds": 60,
    "edge_rule": "flwr.serverapp.strategy:FedAvgM,server-momentum=0.5",
    "attack": "gaussian,std=0.01",
    "fraction_dropouts": 0.1,
}


def start_or_resume(folder):
    if (folder / "config.toml").exists():
        return fedflower.resume(folder, quiet=True)
    return tiny_run(**STATEFUL, out=folder)


def inode(path):
    return path.stat().st_ino if path.exists() else None


def rounds_in(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_twenty_sigkills_at_random_moments_change_nothing():
    whole = tiny_run(**STATEFUL)
    a_round = whole.summary["seconds"] / 60
    folder, moments, reached = Path("killed").absolute(), random.Random(0), set()
    for life in range(20):
        before = inode(folder / "config.toml")
        # Forked, so that no life is spent importing torch.
        child = multiprocessing.get_context("fork").Process(target=start_or_resume, args=(folder,))
        child.start()
        while child.is_alive() and inode(folder / "config.toml") == before:
            time.sleep(0.001)
        # The machine's load changes, so the clock alone could let a life reach the run's end.
        done, end = rounds_in(folder), time.monotonic() + moments.uniform(0, 3 * a_round)
        while child.is_alive() and rounds_in(folder) < done + (1 if life == 10 else 0):
            time.sleep(0.001)
        while time.monotonic() < end and rounds_in(folder) < done + 2:
            time.sleep(0.001)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        reached.add(len(Run.load(folder).metrics))
    assert len(reached) > 1
    run = start_or_resume(folder)
    assert rounds_in(folder) == 60
    assert [line["round"] for line in run.metrics] == list(range(1, 61))
    assert model_bytes(folder) == model_bytes(whole.path)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=600k", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_disk_that_really_fills_up_is_named_and_damages_nothing(small_disk, capsys):
    (small_disk / "other").write_bytes(bytes(400_000))
    settings = {"model": "logistic", "rounds": 8, "keep_checkpoints": 0}
    with pytest.raises(RunError, match=r"cannot write .*disk/a/.*No space left on device"):
        tiny_run(**settings, out=small_disk / "a")
    assert "fedflower resume" in capsys.readouterr().err
    assert 0 < len(Run.load(small_disk / "a").metrics) < 8
    (small_disk / "other").unlink()
    run = fedflower.resume(small_disk / "a", quiet=True)
    assert model_bytes(run.path) == model_bytes(tiny_run(**settings).path)


def test_a_write_that_is_cut_short_leaves_the_old_file():
    files.replace(Path("a"), b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            files.replace(Path("a"), bytes(2**24 + 1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in Path().iterdir()] == [b"old"]
