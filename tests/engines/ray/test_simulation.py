"""Real runs on Flower's engine, with Ray."""

import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

import fedflower
from fedflower.engines.internals import telemetry
from fedflower.engines.internals.ray_node import PROBE
from fedflower.engines.ray.process import private_ray
from fedflower.engines.ray.resources import gpu_share
from tests.engines.ray.processes import PrivateRay, psutil
from tests.helpers import ROOT, TINY, flags, model_bytes, start, tiny_run, wait_for


def test_one_worker_gives_the_in_process_model_without_chatter_or_a_trace_in_home(tmp_path):
    Path("strategies.py").write_text("raise SystemExit('a file of the user')")
    home, settings = tmp_path / "home", TINY | {"pretrain_steps": 200}  # or it warns of one class
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    done = subprocess.run(
        [sys.executable, ROOT / "run_sim.py", *flags(**settings, workers=1, out="a")],
        capture_output=True,
        text=True,
        env=os.environ | {"HOME": str(home)},
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "edge-1: 3 clients" in done.stdout
    assert "round 4/4: accuracy" in done.stdout
    assert len(done.stdout.splitlines()) == 11
    assert [file.name for file in home.iterdir()] == ["ray_bootstrap_config.yaml"]
    assert model_bytes("a") == model_bytes(tiny_run(**settings).path)


def test_a_private_ray_needs_its_token_and_has_a_private_folder():
    with private_ray(1, 0, False, lambda _: None) as ray:
        with grpc.insecure_channel(ray.address(), [("grpc.enable_http_proxy", 0)]) as channel:
            ask, token = channel.unary_unary(PROBE), ray.authentication["RAY_AUTH_TOKEN"]
            assert ask(b"", metadata=[("authorization", f"Bearer {token}")], timeout=30)
            with pytest.raises(grpc.RpcError) as refusal:
                ask(b"", timeout=30)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        folder = Path(json.loads(psutil.Process(ray.group).cmdline()[-1])["folder"])
        assert list(folder.glob("*/session_*"))
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert not any(
            token in " ".join(each.cmdline()) for each in psutil.Process().children(True)
        )


@pytest.mark.slow
def test_two_workers_killed_and_resumed_give_the_in_process_model():
    process = start("run", *flags(**TINY, workers=2, out="a"))
    ray = PrivateRay(process)
    wait_for(Path("a/checkpoints/round-000002.safetensors").exists, process)
    process.kill()
    process.communicate(timeout=60)
    assert ray.is_gone()
    assert len(fedflower.Run.load("a").metrics) < 4
    run = fedflower.resume("a", quiet=True)
    assert [line["round"] for line in run.metrics] == [1, 2, 3, 4]
    assert model_bytes("a") == model_bytes(tiny_run().path)


@pytest.mark.parametrize(
    ("engine", "moment", "send", "stop"),
    [
        ("simulation", "busy", os.killpg, signal.SIGINT),
        ("simulation", "starting", os.kill, signal.SIGTERM),
        ("in-process", "busy", os.killpg, signal.SIGTERM),
    ],
)
@pytest.mark.slow
def test_a_signal_exits_130_prints_the_resume_command_and_leaves_nothing(
    engine, moment, send, stop
):
    slow = {"method": "supervised", "local_steps": 10**6, "workers": 1, "out": "a b"}
    process = start("run", *flags(**TINY | slow, engine=engine))
    wait_for(Path("a b/checkpoints").exists, process)
    if engine == "simulation":
        ray = PrivateRay(process)
        wait_for(lambda: ray.runs("ClientAppActor.run" if moment == "busy" else "gcs_"), process)
    send(process.pid, stop)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert f"fedflower resume '{Path('a b').absolute()}'" in errors
    assert "Traceback" not in errors
    assert "Warning" not in errors
    assert fedflower.Run.load("a b").summary["status"] == "interrupted"
    assert engine == "in-process" or ray.is_gone()


@pytest.mark.parametrize(
    ("workers", "gpus", "share"), [(4, 0, 0), (1, 1, 1), (3, 1, 0.3333), (3, 2, 0.5), (2, 4, 1)]
)
def test_workers_share_the_gpus(workers, gpus, share):
    assert gpu_share(workers, gpus) == share


def test_runs_share_one_scratch_home_unless_others_can_write_to_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    home = telemetry.scratch_home()
    assert (home.parent, telemetry.scratch_home()) == (tmp_path, home)
    home.chmod(0o777)
    assert telemetry.scratch_home() != home
    assert (telemetry.scratch_home() / "ray_bootstrap_config.yaml").read_text() == "{}\n"
