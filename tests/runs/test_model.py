"""A finished run's model: in Python, in a CSV of predictions, and in ONNX."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import fedflower
from fedflower import InputError
from fedflower.cli.main import main
from fedflower.data.files.images import ImageReader
from fedflower.runs.model import SavedModel
from fedflower.runs.onnx_export import metadata
from tests.data.samples import noise, write_tree
from tests.helpers import tiny_run

PLUG_IN = """
from torch import load, nn

class Net(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(shape[0], 4, 3), nn.BatchNorm2d(4), nn.Dropout())
        self.head = nn.Linear(4 * 14 * 14, classes)

    def forward(self, x):
        return {"logits": self.head(self.body(x).view(len(x), -1) / 50)}

class Loading(Net):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.body[0].weight.data = load("kernels.pt")

class Picky(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)
"""


def trained(**changes):
    Path("mine.py").write_text(PLUG_IN)
    write_tree(Path("d"), "apple", "pear", "=Größe", count=5)
    return tiny_run(dataset="d", method="supervised", clients=2, rounds=1, out="a", **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "cnn,norm=group"},
        {"model": "timm,name=test_vit,weights=none", "image_size": 32, "trainable": "lora"},
        {"model": "mine.py:Net"},
    ],
    ids=["built-in", "timm with lora", "plug-in"],
)
def test_onnx_runtime_and_the_torch_module_agree_with_predict(changes):
    run = trained(**changes)
    main(["export", "a", "--out", "out/m.onnx"])
    assert {file.name for file in Path("out").iterdir()} == {"m.onnx", ".m.onnx.sha256"}
    assert str(Path.cwd()).encode() not in Path("out/m.onnx").read_bytes()
    session = onnxruntime.InferenceSession("out/m.onnx")
    about, results = session.get_modelmeta().custom_metadata_map, run.predict("d")
    assert json.loads(about["classes"]) == run.summary["classes"] == [*results[0].probabilities]
    assert about["resize"] == ("crop" if "image_size" in changes else "stretch")
    size = int(about["width"]), int(about["height"])
    pixels = [Image.open(each.path).resize(size, Image.Resampling.BILINEAR) for each in results]
    images = np.stack(pixels).transpose(0, 3, 1, 2).astype(np.float32) / 255
    wanted = np.array([[*each.probabilities.values()] for each in results])
    assert np.ptp(wanted, axis=0).max() > 1e-3
    for count in (1, 15):
        [given] = session.run(["probabilities"], {"images": images[:count]})
        np.testing.assert_allclose(given, wanted[:count], atol=1e-4, rtol=0)
    state, model = torch.get_rng_state(), run.model()
    assert (model.training, torch.equal(state, torch.get_rng_state())) == (False, True)
    np.testing.assert_allclose(model(torch.from_numpy(images)).detach(), wanted, atol=1e-5)


def test_a_plug_in_exports_after_the_weights_that_it_loads_have_gone():
    torch.save(torch.rand(4, 3, 3, 3), "kernels.pt")
    before = trained(model="mine.py:Loading").predict("d")
    Path("kernels.pt").unlink()
    main(["export", "a"])
    images = np.asarray(Image.open(before[0].path), np.float32).transpose(2, 0, 1)[None] / 255
    [[given]] = onnxruntime.InferenceSession("a/model.onnx").run(None, {"images": images})
    assert given.tolist() == pytest.approx([*before[0].probabilities.values()], abs=1e-4)


def test_an_export_that_cannot_be_made_says_why(monkeypatch, capsys):
    trained(model="mine.py:Picky")
    with pytest.raises(SystemExit):
        main(["export", "a"])
    assert "must not depend on the pixels' values" in capsys.readouterr().err
    monkeypatch.setattr("fedflower.runs.onnx_export.PACKAGES", ("not_installed",))
    with pytest.raises(SystemExit):
        main(["export", "a"])
    assert "pip install not_installed" in capsys.readouterr().err
    assert not Path("a/model.onnx").exists()


def test_predictions_in_a_csv_stay_text_and_replace_no_other_table(capsys):
    run = trained()
    Path("d/pear/0.png").rename("@sum.png")
    for _ in range(2):
        main(["predict", "a", "@sum.png", "--out", "p.csv"])
    header, row = csv.reader(Path("p.csv").read_text("utf-8-sig").splitlines())
    assert header == ["path", "class", "confidence", "'=Größe", "apple", "pear"]
    [wanted] = run.predict(["@sum.png"])
    assert (row[0], row[1].lstrip("'")) == ("'@sum.png", wanted.label)
    numbers = [wanted.confidence, *wanted.probabilities.values()]
    assert [*map(float, row[2:])] == pytest.approx(numbers, abs=1e-6)
    Path("labels.csv").write_text("file,label")
    with pytest.raises(SystemExit):
        main(["predict", "a", "d", "--out", "labels.csv"])
    assert Path("labels.csv").read_text() == "file,label"
    with pytest.raises(InputError, match=r"(?s)cannot be read.*labels\.csv"):
        run.predict("labels.csv")


@pytest.mark.parametrize("has_checksum", [True, False])
def test_a_flipped_bit_in_the_model_is_noticed(has_checksum):
    run = trained()
    if not has_checksum:  # as in a run that was killed, or an earlier release's
        del run.summary["model_sha256"]
        Path("a/summary.json").write_text(json.dumps(run.summary))
    before, content = run.predict("d"), bytearray(Path("a/model.safetensors").read_bytes())
    content[-9] ^= 1
    Path("a/model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=r"model\.safetensors is absent or damaged"):
        run.predict("d")
    assert fedflower.resume("a", quiet=True).predict("d") == before


def test_a_resume_says_which_rounds_a_truncated_metrics_file_lacks(capsys):
    tiny_run(out="a")
    lines = Path("a/metrics.jsonl").read_bytes().splitlines(keepends=True)
    Path("a/metrics.jsonl").write_bytes(lines[0] + lines[1][:50])
    run = fedflower.resume("a", rounds=5, quiet=True)
    assert "lacks round(s) 2, 3, 4" in " ".join(capsys.readouterr().err.split())
    assert (run.summary["round"], run.summary["missing_rounds"]) == (5, [2, 3, 4])


def test_evaluate_the_summary_and_the_report_give_each_classs_metrics(capsys):
    run = tiny_run(out="a", report="yes")
    capsys.readouterr()
    main(["evaluate", "a", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (
        result["macro_f1"] == run.summary["macro_f1"] == run.metrics[-1]["macro_f1"] < run.accuracy
    )
    assert [each["f1"] for each in result["classes"].values()] == run.summary["per_class_f1"]
    page = Path("a/report.html").read_text()
    assert f"<b>{result['balanced_accuracy']:.1%}</b>balanced accuracy" in page
    assert f"<td>{result['classes']['3']['precision']:.1%}" in page
    main(["evaluate", "a"])
    assert "each row is a slice of the shared test split" in capsys.readouterr().out


def test_the_onnx_metadata_gives_the_pixels_of_a_large_jpeg(tmp_path):
    root = write_tree(tmp_path / "d", "apple", "pear")
    run = tiny_run(dataset=root, method="supervised", clients=2, rounds=1)
    about = metadata(SavedModel(run.path, None, "cpu"))
    Image.fromarray(noise(300, 400, 3)).save("large.jpg")
    with Image.open("large.jpg") as image:
        image.draft(None, (int(about["jpeg_draft"]),) * 2)
        followed = image.resize((16, 16), Image.Resampling.BILINEAR)
    pixels = ImageReader().read(Path("large.jpg"), (3, 16, 16)).pixels
    np.testing.assert_array_equal(pixels.transpose(1, 2, 0), followed)
    assert "draft(None, (32, 32))" in about["preprocessing"]


@pytest.mark.parametrize(("dark", "bright"), [(16, 257), (2, 16), (1, 16)])
def test_a_deep_file_is_not_read_by_the_range_of_its_neighbours(dark, bright):
    run, levels = trained(), np.arange(256, dtype=np.uint16).reshape(16, 16)
    for name, factor in (("dark", dark), ("bright", bright)):
        Image.fromarray(levels * factor).save(f"{name}.png")
    with pytest.raises(InputError, match="--pixel-range"):
        run.predict(["dark.png", "bright.png"])
    both = run.predict(["dark.png", "bright.png"], pixel_range="0/4095")
    [alone] = run.predict("dark.png", pixel_range="0/4095")
    assert both[0].probabilities == pytest.approx(alone.probabilities)
