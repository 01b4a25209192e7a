"""The checkout on a stock SuperLink and SuperNodes, as the example script runs it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fedflower import Run
from tests.helpers import ROOT, commands_in


@pytest.mark.slow
@pytest.mark.each_flower
@pytest.mark.timeout(600)
def test_supernodes_train_on_their_own_files_or_their_share():
    Path("own").mkdir()
    for k, pixels in enumerate(np.random.default_rng(0).integers(256, size=(7, 8, 8))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"own/{k}.png")
    Path("run.toml").write_text(
        "rounds = 1\nedge-rounds = 1\nlocal-steps = 2\npretrain-steps = 2\nserver-steps = 2\n"
        'method = "consistency"\ndevice = "cpu"\nout = "a"\n'
    )
    [script] = [x.split()[1] for x in commands_in("docs/deployment.md") if "superlink/" in x]
    command = [
        sys.executable,
        ROOT / script,
        "--nodes",
        "2",
        "--data",
        "own",
        "--config",
        "run.toml",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            shown = process.communicate()[0].decode()
        finally:
            process.terminate()  # not a kill, so that it stops what it started
    assert process.returncode == 0, shown
    run = Run.load("a")
    assert run.summary["status"] == "completed"
    sizes = {each["party"]: each["examples"] for each in run.metrics[0]["participants"]}
    assert sizes["client-0"] == sizes["edge-0"] == 7
    assert sizes["client-1"] == sizes["edge-1"] > 600  # half of the digits
