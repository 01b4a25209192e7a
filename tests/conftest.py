import gc
import os
import socket
import subprocess

import pytest
import tomli_w
from hypothesis import settings

from fedflower.engines.internals import telemetry
from tests import ports
from tests.helpers import BIN, wait_for

telemetry.switch_off_reporting()

# Property tests draw the same examples on every run.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Flower's Bulyan collects garbage for each array, which is slow with torch's objects about."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    """Keep each test out of the checkout and the user's cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("tests download nothing")

    monkeypatch.setattr("urllib.request.urlopen", refuse)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "no-models")


@pytest.fixture(autouse=True)
def _release_ports():
    with ports.held:
        yield


@pytest.fixture
def flwr(tmp_path):
    """Flower's command, on a SuperLink that simulates."""
    port = ports.free_port()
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
