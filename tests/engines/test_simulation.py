"""Real runs on Flower's engine, with Ray."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fedflower
from fedflower.engines.resources import gpu_share
from fedflower.engines.simulation import simulation
from strategies import HierarchicalStrategy
from tests.helpers import ROOT, TINY, flags, model_bytes, start, tiny_run, wait_for
from tests.strategies.nodes import f32, final, grid_of


def test_one_worker_gives_the_in_process_model_without_chatter_or_a_trace_in_home(tmp_path):
    Path("strategies.py").write_text("raise SystemExit('a file of the user')")
    home = tmp_path / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    done = subprocess.run(
        [sys.executable, ROOT / "run_sim.py", *flags(**TINY, workers=1, out="a")],
        capture_output=True,
        text=True,
        env=os.environ | {"HOME": str(home)},
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "edge-1: 3 clients" in done.stdout
    assert "round 4/4: accuracy" in done.stdout
    assert len(done.stdout.splitlines()) == 10
    assert [file.name for file in home.iterdir()] == ["ray_bootstrap_config.yaml"]
    assert model_bytes("a") == model_bytes(tiny_run().path)


def test_two_workers_killed_and_resumed_give_the_in_process_model():
    process = start("run", *flags(**TINY, workers=2, out="a"))
    wait_for(Path("a/checkpoints/round-000002.safetensors").exists, process)
    process.kill()
    process.communicate(timeout=60)  # returns once Ray's processes have let go of the pipes
    assert len(fedflower.Run.load("a").metrics) < 4
    run = fedflower.resume("a", quiet=True)
    assert [line["round"] for line in run.metrics] == [1, 2, 3, 4]
    assert model_bytes("a") == model_bytes(tiny_run().path)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_busy_client_exits_130_and_prints_the_resume_command(stop):
    on_ray = stop == signal.SIGINT
    slow = {"method": "supervised", "local_steps": 10**6, "workers": 1, "out": "a b"}
    process = start("run", *flags(**TINY | slow, engine="simulation" if on_ray else "in-process"))
    wait_for(Path("a b/checkpoints").exists, process)
    time.sleep(8 if on_ray else 0)  # for Ray to start and hand the client its message
    os.killpg(process.pid, stop)
    _, errors = process.communicate(timeout=60)  # returns once no process holds the pipes
    assert process.returncode == 130
    assert f"fedflower resume '{Path('a b').absolute()}'" in errors
    assert "Traceback" not in errors
    assert fedflower.Run.load("a b").summary["status"] == "interrupted"


def test_an_ordinary_client_app_runs_and_its_error_is_one_line(caplog):
    def train(k, arrays, config):
        if k == 3:
            raise ValueError("no data here")
        return {"w": arrays["w"] + np.float32(1)}, 1

    app = grid_of(4, train, grid=lambda app, _: app)
    with simulation(app, 4, {}, workers=1) as grid:
        assert final(HierarchicalStrategy(2, 2), grid, f32(0), rounds=1) == 2
    drops = [line for line in caplog.messages if "dropped node" in line]
    assert len(drops) == 2
    assert drops[0].endswith(": no data here")


@pytest.mark.parametrize(
    ("workers", "gpus", "share"), [(4, 0, 0), (1, 1, 1), (3, 1, 0.3333), (3, 2, 0.5), (2, 4, 1)]
)
def test_workers_share_the_gpus(workers, gpus, share):
    assert gpu_share(workers, gpus) == share
