"""The checkout as a Flower app, on a SuperLink that the test starts and stops."""

import json
from pathlib import Path

import pytest
import tomli_w
from flwr.app import Context, RecordDict

from fedflower import InputError, client_app, server_app
from fedflower.engines.in_process import InProcessGrid
from tests.helpers import ROOT, TINY, model_bytes, tiny_run


@pytest.mark.slow
@pytest.mark.each_flower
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
