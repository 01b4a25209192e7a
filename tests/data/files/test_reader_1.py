"""A run whose config.toml names no reader still gets the data that it was trained on."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedflower
from fedflower.callbacks.terminal import Terminal
from fedflower.cli.main import main
from fedflower.config.resolution import resolve
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import load_user_data
from fedflower.launch import Launcher
from tests.data.samples import noise, write_tree
from tests.helpers import TINY


def deep(root):
    """Images of their own scales, each twice and on its side, and a class of AVIF files."""
    exif = Image.Exif()
    exif[0x0112] = 6
    for name, top in (("dim", 300), ("bright", 340), ("phone", 1)):
        (root / name).mkdir(parents=True)
        for k in range(8):
            image = Image.fromarray(noise(12, 20, seed=k // 2) * np.float32(top / 255))
            if name == "phone":
                image.convert("L").save(root / name / f"{k}.avif")
            elif k < 2:
                image.convert("L").save(root / name / f"{k}.tif", exif=exif)
            else:
                image.save(root / name / f"{k}.tif", exif=exif)
    return root


def series(root):
    x, y = noise(12, 9, 40) / 255, (np.arange(12) % 2).astype(str)
    np.savez(root, x=x, y=y, x_test=x * 200, y_test=y, classes=["b", "a"])
    return root.with_suffix(".npz")


def splits(root):
    return write_tree(root, "train_images", "test_images", "valid", "images", count=6)


# The fingerprints that release 0.1.0 gives these files.
@pytest.mark.parametrize(
    ("write", "fingerprint"),
    [(deep, "8c4bc3048378f8ef"), (series, "24762f2c9106b247"), (splits, "1d7b5addcb590b0d")],
)
def test_a_released_run_resumes_evaluates_and_predicts(tmp_path, write, fingerprint, capsys):
    path = write(tmp_path / "d")
    assert load_user_data(path, Reading(data_reader=1)).fingerprint[:16] == fingerprint
    given = {"dataset": path, "data_reader": 1, "method": "supervised", "clients": 2}
    settings = resolve(TINY | given | {"model": "logistic", "engine": "in-process"})
    launcher = Launcher(settings, Terminal(quiet=True), "in-process", None)
    run = launcher.run(launcher.engine())
    config = run.path / "config.toml"
    config.write_text(re.sub(r"(format = 2|data-reader = 1)\n", "", config.read_text()))
    main(["evaluate", str(run.path)])
    assert f"accuracy {run.accuracy:.0%}" in capsys.readouterr().out
    assert fedflower.resume(run.path, rounds=5, quiet=True).summary["data"] == run.summary["data"]
    assert "data-reader = 1" in config.read_text()
    Image.new("F", (9, 9), 320).save("new.tif")
    assert run.predict(Path("new.tif"))[0].label in run.summary["classes"]
