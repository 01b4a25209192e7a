"""The checkout as a Flower app, on a SuperLink that the test starts and stops."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
import tomli_w
from flwr.app import Context, RecordDict

from fedflower import InputError, client_app, server_app
from fedflower.engines.in_process import InProcessGrid
from tests.helpers import BIN, ROOT, TINY, model_bytes, tiny_run, wait_for


@pytest.fixture
def flwr(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    connections = {"default": "test", "test": {"address": f"127.0.0.1:{port}", "insecure": True}}
    (tmp_path / "config.toml").write_text(tomli_w.dumps({"superlink": connections}))
    env = os.environ | {
        "FLWR_HOME": str(tmp_path),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    }

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def call(*arguments):
        command = [BIN / "flwr", *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

    command = ["--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([BIN / "flower-superlink", *command], env=env) as link:
        try:
            wait_for(listening, link)
            yield call
        finally:
            link.terminate()


@pytest.mark.slow
def test_flwr_run_gives_the_in_process_model(flwr, tmp_path):
    settings = {key.replace("_", "-"): value for key, value in TINY.items()}
    Path("run.toml").write_text(tomli_w.dumps(settings | {"out": str(tmp_path / "a")}))
    nodes = "num-supernodes=6 client-resources-num-cpus=1 init-args-num-cpus=1"
    shown = flwr("run", ROOT, "--stream", "-c", "run.toml", "--federation-config", nodes)
    assert "Test accuracy" in shown
    assert json.loads(Path("a/summary.json").read_text())["status"] == "completed"
    assert model_bytes("a") == model_bytes(tiny_run().path)


def test_too_few_supernodes_stop_with_the_flag_to_use(monkeypatch, capsys):
    monkeypatch.setattr(server_app, "NODE_SECONDS", 0.1)
    context = Context(1, 1, {}, RecordDict(), {"clients": 7, "rounds": "", "out": "a"})
    with pytest.raises(InputError, match="has 2 SuperNodes"):
        server_app.app(InProcessGrid(client_app.app, 2), context)
    assert '--federation-config "num-supernodes=7 ' in capsys.readouterr().err
    assert not Path("a").exists()
