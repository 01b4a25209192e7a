"""A sweep reuses a run only while its data and files are the same."""

import shutil
from pathlib import Path

import pytest
import tomli_w

from tests.data.samples import write_tree
from tests.helpers import tiny_run
from tests.sweeps.test_sweep import LIGHT, cells_of

OUT, BRIEF = Path("out"), LIGHT | {"rounds": 1, "pretrain_steps": 1}
SITES = ["site1/apple", "site1/pear", "site2/apple", "site2/pear", "test/apple", "test/pear"]


def finished(**given):
    settings = {key: value for key, value in (BRIEF | given).items() if value is not None}
    [cell] = cells_of(tomli_w.dumps(settings))
    return cell, tiny_run(**BRIEF | given, out=cell.folder(OUT)).path


def rename_class():
    for folder in list(Path("d").glob("*/pear")):
        folder.rename(folder.with_name("quince"))


@pytest.mark.parametrize(
    "change",
    [
        lambda: Path("d/site1/apple/0.png").unlink(),
        lambda: Path("d/site1/apple/0.png").rename("d/site1/pear/9.png"),
        lambda: Path("d/site1/pear/2.png").rename("d/site2/pear/9.png"),
        lambda: shutil.copy(write_tree(Path("e"), *"abcdefg") / "g/0.png", "d/site1/apple/0.png"),
        lambda: Path("d/site2").rename("d/site3"),
        lambda: shutil.move(write_tree(Path("e"), *"abcdefg", "apple") / "apple", "d/site3/apple"),
        rename_class,
        lambda: shutil.rmtree("d"),
    ],
    ids=["deleted", "relabelled", "moved", "edited", "site", "new site", "class", "gone"],
)
def test_changed_data_gets_a_new_run_and_the_old_one_stays(change):
    write_tree(Path("d"), *SITES)
    cell, old = finished(dataset="./d", clients=None)
    Path("d/site1/apple/0.png").touch()
    assert cell.folder(OUT).absolute() == old
    change()
    assert not cell.folder(OUT).exists()
    assert (old / "summary.json").exists()


def test_a_corrected_table_gets_a_new_run_and_the_old_table_finds_its_own():
    names = [f"{kind}/{k}.png,{kind}" for kind in ("apple", "pear") for k in range(9)]
    write_tree(Path("d"), "apple", "pear", count=9)
    table = "\n".join(["file,label", *names])
    Path("l.csv").write_text(table)
    cell, old = finished(dataset="./d", labels="l.csv")
    Path("l.csv").write_text(table.replace("0.png,apple", "0.png,pear"))
    new = finished(dataset="./d", labels="l.csv")[1]
    assert cell.folder(OUT).absolute() == new != old
    Path("l.csv").write_text(table)
    assert cell.folder(OUT).absolute() == old


@pytest.mark.parametrize(
    ("key", "value", "file"),
    [
        ("init", "first", "first/model.safetensors"),
        ("init", "first", "first/checkpoints/round-000001.safetensors"),
        ("init", "w.safetensors", "w.safetensors"),
        ("model", "timm,name=resnet18,weights=w.safetensors", "w.safetensors"),
        ("partition", "./p.npz", "p.npz"),
        ("model", "mine.py:net", "layers.py"),
        ("dataset", "pack/mine.py:load", "pack/inner.py"),
    ],
)
def test_a_changed_file_gets_a_new_run(key, value, file):
    for name in ("first", "first/checkpoints", "pack"):
        Path(name).mkdir()
    Path("mine.py").write_text("import torch, layers")
    Path("pack/__init__.py").touch()
    Path("pack/mine.py").write_text("from . import inner")
    [cell] = cells_of(tomli_w.dumps({key: value}))
    folders = []
    for content in "112":
        Path(file).write_text(content)
        folders.append(cell.folder(OUT))
    assert folders[0] == folders[1] != folders[2]
