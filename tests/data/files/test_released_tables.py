"""Runs of folder format 1 read their tables as they did, even where today's reader differs."""

import pytest

from fedflower import InputError
from fedflower.data.files.reading import Reading
from fedflower.data.files.released.tables import list_labelled
from fedflower.data.files.walk import contents_of
from tests.data.samples import write_tree


def read(tmp_path, text, options=""):
    root = write_tree(tmp_path / "d", "north", "south", count=1)
    (tmp_path / "l.csv").write_text(text)
    reading = Reading(labels=f"{tmp_path}/l.csv{options}")
    return [each[1:4] for each in list_labelled(root, contents_of(root).images, reading).samples]


@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ("filepath,tags,truth\nnorth/0.png,train,a\nsouth/0.png,test,b", "", ["train", "test"]),
        ("Title\n\nid;label;partition\nnorth\\0;1.0;train\nsouth\\0;-1.0;test", "", ["1", "-1"]),
        ("file,label,patient\nnorth/0,a\xa0b,1\nsouth/0,['a'],1", "", ["a\xa0b", "['a']"]),
        ("id,Bild,oak,elm\n0,north/0.png,0,1\n1,/old/x/south/0.png,0,0", "", ["elm", None]),
        ("D\ta\tb\tage\n0.png\tx\t\t7", ",file=d,label=a/b,folder=south", [None, "a"]),
        ('image,choice\nnorth/0,"{""choices"": [""a""]}"\nsouth/0,-', "", ["a", None]),
    ],
)
def test_labels(tmp_path, text, options, labels):
    assert read(tmp_path, text, options) == [("train", label, None) for label in labels]


def test_clients_and_splits(tmp_path):
    text = "file,label,site,set\n0.png,a,north,Train\n0.png,b,south,dev"
    assert read(tmp_path, text) == [("train", "a", "north"), ("test", "b", "south")]
    assert read(tmp_path, text, ",only=north")[1] == ("train", None, None)


@pytest.mark.parametrize("text", ["", "file,label\nlost.png,a", "file,a,b\nnorth/0,1,1"])
def test_a_table_that_no_longer_fits_is_refused(tmp_path, text):
    with pytest.raises(InputError, match="no longer what the run was trained on"):
        read(tmp_path, text)
