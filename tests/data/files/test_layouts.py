"""Folders are read as they are meant, or refused with the flag that settles it."""

import pytest

from fedflower import InputError
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import load_for_evaluation, load_share, load_user_data
from tests.data.samples import write_tree

DATES = [f"{site}/2026-0{month}-05" for site in ("north", "south") for month in (1, 2)]


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["train_images", "test_images"], "look like splits"),
        (["train", "test1"], "look like splits"),
        (["train/train", "test1/test1"], "look like splits"),
        (["train", "valid", "test"], "look like splits"),
        (["train/images", "valid/images"], "look like splits"),
        (["ISIC_2019_Training_Input", "ISIC_2019_Test_Input"], "look like splits"),
        (["trainImages", "testImages"], "look like splits"),
        (["train", "public_test", "private_test"], "look like splits"),
        (["train", "predict"], "look like splits"),
        (["client-1/car", "client-1/train/x", "client-2/car"], "a class or a split"),
        (DATES, "could be classes or clients"),
        ([f"site-{k}/2026-0{m}-05" for k in (1, 2) for m in (1, 2)], "look like dates"),
        (["20260105", "20260106"], "look like dates"),
        (["cam/January", "cam/February"], "look like dates"),
        (["site-1", "site-2"], "look like clients"),
        (["site-1/train", "site-1/test", "site-2/train", "site-2/test"], "look like clients"),
        (["HAM10000_images_part_1", "HAM10000_images_part_2"], "batches of files"),
        (["images_001/images", "images_002/images"], "batches of files"),
        (["covid/images", "covid/masks", "normal/images", "normal/masks"], "classes or clients"),
        (["images", "masks"], "seldom one"),
        (["valid", "invalid"], "a class or a split"),
        (["apple", "pear", "test"], "a class or a split"),
        (["images", "text", "video"], "seldom one"),
    ],
)
def test_folders_that_may_be_no_classes_are_refused_with_the_flag(tmp_path, folders, words):
    with pytest.raises(InputError, match=f"{words}.*--layout"):
        load_user_data(write_tree(tmp_path / "d", *folders))


@pytest.mark.parametrize(
    "folders",
    [
        ["invalid", "valid"],
        ["control", "test"],
        ["test", "train"],
        ["images", "text"],
        ["data", "images"],
        ["cat/jan", "valid/jan"],
        ["cat/jan", "images/jan"],
        ["2025", "2026"],
    ],
)
def test_layout_classes_always_wins(tmp_path, folders):
    dataset = load_user_data(write_tree(tmp_path / "d", *folders), Reading(layout="classes"))
    assert dataset.classes == tuple(folder.split("/")[0] for folder in folders)
    assert len(dataset.train) + len(dataset.test) == 6


@pytest.mark.parametrize("name", ["valid", "test", "train", "images"])
def test_such_a_class_is_kept_within_splits_and_clients(tmp_path, name):
    classes = sorted([name, "other"])
    inside = {
        "classes": [f"{top}/{each}" for top in ("train", "test") for each in classes],
        "clients": [f"{top}/{each}" for top in ("ann", "bo") for each in classes],
    }
    for layout, folders in inside.items():
        dataset = load_user_data(write_tree(tmp_path / layout, *folders), Reading(layout=layout))
        assert (list(dataset.classes), len(dataset.train) + len(dataset.test)) == (classes, 12)


def test_kaggles_doubled_splits_beside_a_folder_to_predict(tmp_path):
    folders = [f"seg_{s}/seg_{s}/{c}" for s in ("train", "test") for c in ("apple", "pear")]
    dataset = load_user_data(write_tree(tmp_path / "d", *folders, "seg_pred/seg_pred"))
    assert (dataset.classes, len(dataset.train), len(dataset.test)) == (("apple", "pear"), 6, 6)


@pytest.mark.parametrize(
    "folders",
    [
        ["x/train/a", "x/train/b", "x/test/a", "x/test/b", "x/x/train/a", "x/x/test/b"],
        ["cells/a", "cells/b", "cells/cells/a", "cells/cells/b"],
        ["data/train/a", "data/train/b", "data/test/a", "data/test/b", "figures"],
    ],
)
def test_nested_copies_and_a_data_folder_beside_others_add_no_class(tmp_path, folders):
    assert load_user_data(write_tree(tmp_path / "d", *folders)).classes == ("a", "b")


def test_a_class_without_an_image_is_named(tmp_path):
    root = write_tree(tmp_path / "d", "apple", "pear")
    (root / "plum").mkdir()
    (root / "kiwi").mkdir()
    (root / "kiwi/scan.dcm").touch()
    assert f"2 folder(s) hold no image, and are left out: {root / 'kiwi'}, {root / 'plum'}" in (
        load_user_data(root).notes
    )


@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        (["cat/jan", "cat/feb"], [0] * 6),
        (["export/cat/jan"], [0] * 3),
        (["valid"], [1] * 3),
        (["images", "cat"], [0] * 3 + [2] * 3),
        (["photos"], None),
    ],
)
def test_a_client_and_an_evaluation_know_the_models_classes(tmp_path, folders, labels):
    root = write_tree(tmp_path / "d", *folders)
    reading = Reading(classes=("cat", "valid", "images"), shape=(3, 8, 8), fraction_test=0)
    if labels is None:
        [note] = load_share(root, reading, 0).notes
        assert note.startswith("the run has no class 'photos'")
        assert "--labels" in note
        return
    assert load_share(root, reading, 0).train.labels.tolist() == labels
    assert set(load_for_evaluation(root, reading).classes) == {reading.classes[k] for k in labels}


def test_a_table_that_contradicts_the_folders_stops_the_run(tmp_path):
    root = write_tree(tmp_path / "d", "north", "south")
    rows = [f"{site}/{k}.png,{'ab'[k % 2]}" for site in ("north", "south") for k in range(3)]
    (root / "labels.csv").write_text("\n".join(["file,label", *rows]))
    with pytest.raises(InputError, match=r"do not agree.*Try: --labels .*labels\.csv"):
        load_user_data(root)
    assert load_user_data(root, Reading(layout="classes")).classes == ("north", "south")
    (root / "labels.csv").write_text("file,label\n0.png,a\n1.png,b")
    with pytest.raises(InputError, match="do not agree"):
        load_user_data(root)
    (root / "labels.csv").write_text("\n".join(["file,fold", *rows]))
    assert "the classes are the folders" in load_user_data(root).notes[0]
    (root / "labels.csv").write_text("file,label\nnorth/0.png,0\nsouth/0.png,1")
    assert load_user_data(root).classes == ("north", "south")
    (root / "labels.csv").rename(root / "labels.xlsx")
    assert "the classes are the folders" in load_user_data(root).notes[0]


def test_roboflows_export_is_refused_with_the_flag_that_reads_it(tmp_path):
    root = write_tree(tmp_path / "d", "train", "valid", "test", count=4)
    for split in ("train", "valid", "test"):
        rows = "".join(f"{k}.png, {k % 2}, {1 - k % 2}, 0\n" for k in range(4))
        (root / split / "_classes.csv").write_text(f"filename, oak, elm, Unlabeled\n{rows}")
    with pytest.raises(InputError, match="Try: --labels ") as raised:
        load_user_data(root)
    labels = str(raised.value).rpartition("--labels ")[2]
    dataset = load_user_data(root, Reading(labels=labels, validation=True))
    assert (dataset.classes, dataset.test.labels.tolist()) == (("elm", "oak"), [0, 1, 0, 1])
    assert (len(dataset.train), len(dataset.validation)) == (8, 4)


@pytest.mark.parametrize("layout", ["auto", "clients"])
@pytest.mark.parametrize(
    "sites",
    [
        ["north/leeds", "north/york", "south/bath"],
        ["hospital-1/east", "hospital-2/west"],
        ["north/site-1", "north/site-2", "south/site-1"],
        ["train/north/leeds", "train/south/bath", "test/south/bath"],
        ["north/leeds/train", "south/bath/train"],
    ],
)
def test_sites_within_regions_are_not_taken_for_classes(tmp_path, sites, layout):
    root = write_tree(tmp_path / "d", *(f"{site}/{each}" for site in sites for each in "ab"))
    with pytest.raises(InputError, match=r"third level.*Give each site a top folder"):
        load_user_data(root, Reading(layout=layout))


@pytest.mark.parametrize(
    ("folders", "layout"),
    [
        (["north-leeds/a", "north-leeds/b", "south-bath/a"], "clients"),
        (["ann/a/day", "ann/b/day", "bo/a/day"], "clients"),
        (["ann/a/may", "bo/b/june"], "clients"),
        (["ann/a/day", "bo/b/day", "test/a", "test/b"], "auto"),
        (["a/pug/day", "b/manx/day"], "classes"),
        (["train/a/pug/day", "train/b/manx/day", "test/a", "test/b"], "auto"),
    ],
)
def test_other_deep_folders_keep_their_classes(tmp_path, folders, layout):
    root = write_tree(tmp_path / "d", *folders)
    assert load_user_data(root, Reading(layout=layout)).classes == ("a", "b")


@pytest.mark.parametrize("name", ["unsorted", "to label", "Not_Labelled", "TODO", "needs review"])
def test_a_folder_of_undecided_images_is_no_class(tmp_path, name):
    root = write_tree(tmp_path / "d", "a", "b", name)
    with pytest.raises(InputError, match=r"rename it unlabeled.*--layout classes"):
        load_user_data(root)
    assert name in load_user_data(root, Reading(layout="classes")).classes
    root = write_tree(tmp_path / "e", "ann/a", "bo/b", f"bo/{name}")
    with pytest.raises(InputError, match="rename it unlabeled"):
        load_user_data(root, Reading(layout="clients"))
