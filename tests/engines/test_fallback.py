"""Runs, resumes and sweeps where Ray is not installed."""

import os
import sys
from pathlib import Path

import pytest
import tomli_w

import fedflower
from fedflower.cli.main import main
from tests.helpers import TINY, model_bytes, tiny_run

LIGHT = TINY | {"model": "logistic", "rounds": 2, "lr_schedule": "constant"}


@pytest.fixture(autouse=True)
def _without_ray(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


def test_the_default_run_takes_the_in_process_engine_and_says_so(capsys):
    run = fedflower.run(**LIGHT)
    shown = capsys.readouterr()
    assert "on cpu, in-process" in shown.out
    assert shown.err.count("Ray is not installed") == 1
    assert model_bytes(run.path) == model_bytes(tiny_run(**LIGHT).path)


def test_a_run_from_a_machine_with_ray_resumes():
    config = tiny_run(**LIGHT | {"rounds": 1}, out="a").path / "config.toml"
    text = config.read_text().replace('"in-process"', '"simulation"')
    config.write_text(text.replace('ray-address = ""', 'ray-address = "127.0.0.1:1"'))
    with pytest.raises(fedflower.InputError, match=r"Ray is not installed.*use 'local'"):
        fedflower.resume("a", rounds=2)
    with pytest.raises(fedflower.InputError, match="engine = 'simulation': Ray is not installed"):
        fedflower.resume("a", rounds=2, ray_address="local", engine="simulation")
    fedflower.resume("a", rounds=2, ray_address="local", quiet=True)
    assert model_bytes("a") == model_bytes(tiny_run(**LIGHT).path)


@pytest.mark.parametrize("command", [["run"], ["sweep", "s.toml"]])
@pytest.mark.parametrize("flag", ["--engine=simulation", "--ray-address=127.0.0.1:1"])
def test_asking_for_ray_is_refused_before_any_folder_is_made(command, flag, capsys):
    Path("s.toml").write_text("seeds = [0, 1]")
    with pytest.raises(SystemExit) as stop:
        main([*command, flag])
    assert stop.value.code == 2
    assert "Ray is not installed" in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_sweep_runs_and_says_so(capsys):
    Path("s.toml").write_text(tomli_w.dumps(LIGHT))
    main(["sweep", "s.toml"])
    assert capsys.readouterr().err.count("Ray is not installed") == 1
    [folder] = Path("runs/s").glob("seed-*")
    assert model_bytes(folder) == model_bytes(tiny_run(**LIGHT).path)
