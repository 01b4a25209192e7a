import unicodedata
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import fedflower
from fedflower import InputError
from fedflower.config.resolution import resolve
from fedflower.data.files import arrays, cache
from fedflower.data.files.images import ImageReader
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import load_user_data
from fedflower.experiment.allocation import allocate
from tests.data.samples import noise, write_tree


def contents(dataset, split):
    return Counter(dataset.classes[k] if k >= 0 else None for k in split.labels)


def assert_labels_match_colours(dataset):
    for split in (dataset.train, dataset.test):
        for image, label in zip(split.images, split.labels, strict=True):
            name = dataset.classes[label] if label >= 0 else None
            assert image.mean(axis=(1, 2)).argmax() == {"apple": 0, "pear": 1}.get(name, 2)


def test_two_small_untidy_folders_train_with_no_code(tmp_path, capsys):
    root = write_tree(tmp_path / "fruit", "apple", "pear", count=5)
    Image.new("RGB", (70, 31), "red").save(root / "apple/Große Äpfel.JPG")
    Image.new("L", (9, 40), 90).save(root / "pear/grey.png")
    (root / "apple/notes.txt").write_text("not an image")
    (root / ".DS_Store").write_bytes(b"\0")
    (root / "apple/._0.png").write_bytes(b"\0")
    write_tree(root, "__MACOSX/apple", ".ipynb_checkpoints")
    run = fedflower.run(
        dataset="fruit", engine="in-process", rounds=1, local_steps=2, pretrain_steps=5
    )
    assert run.summary["classes"] == ["apple", "pear"]
    assert run.summary["input"]["shape"] == [3, 32, 32]
    assert 0 < np.sum(run.summary["confusion"]) < 6
    assert "left out 1 file(s) of no known image type" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("folders", "train", "test", "unlabelled"),
    [
        (["apple", "pear"], 3, 0, 0),
        (["apple", "pear", "unlabeled"], 3, 0, 3),
        (["apple", "pear", "Unlabelled/x", "Unlabelled/y"], 3, 0, 6),
        (["zip/zip/apple", "zip/zip/pear"], 3, 0, 0),
        (["apple", "apple/more", "pear", "pear/more"], 6, 0, 0),
        (["train/apple", "train/pear"], 3, 0, 0),
        (["train/apple", "train/pear", "test/apple", "test/pear", "unlabeled"], 3, 3, 3),
        (["Train/apple", "Train/pear", "Train/unlabeled", "val/apple", "val/pear"], 3, 3, 3),
        (["train/apple", "train/pear", "val/apple", "test/apple", "test/pear", "extra"], 3, 3, 0),
        (["train/apple", "train/pear", "test"], 3, 0, 0),
        (["apple", "pear", "_unlabeled_images"], 3, 0, 3),
        (["training_set/apple", "training_set/pear", "test_set/apple", "test_set/pear"], 3, 3, 0),
        (["train/train/apple", "train/train/pear", "test/test/apple", "test/test/pear"], 3, 3, 0),
        (["labeled/apple", "labeled/pear", "unlabeled", "test/apple", "test/pear"], 3, 3, 3),
        (["apple/images", "pear/images"], 3, 0, 0),
        (["apple/train", "apple/test", "pear/train", "pear/test"], 3, 3, 0),
    ],
)
def test_class_folders_as_people_arrange_them(tmp_path, folders, train, test, unlabelled):
    dataset = load_user_data(write_tree(tmp_path / "d", *folders), Reading(fraction_test=0))
    assert (dataset.classes, dataset.client_names) == (("apple", "pear"), ())
    expected = Counter({"apple": train, "pear": train, None: unlabelled})
    assert contents(dataset, dataset.train) == expected
    assert contents(dataset, dataset.test) == Counter(apple=test, pear=test)
    assert_labels_match_colours(dataset)


def test_a_class_may_be_called_train_and_accents_have_one_form(tmp_path):
    assert load_user_data(write_tree(tmp_path / "a", "bus", "train")).classes == ("bus", "train")
    names = ("test tube", "train", "train station")
    assert (
        load_user_data(write_tree(tmp_path / "c", *names, *(f"test/{n}" for n in names))).classes
        == names
    )
    apart = unicodedata.normalize("NFD", "café")
    root = write_tree(tmp_path / "b", "train/café", "train/train", f"test/{apart}", "test/train")
    assert load_user_data(root).classes == ("café", "train")


@pytest.mark.parametrize(
    ("folders", "clients"),
    [
        (["client-2/apple", "client-10/pear"], ("client-2", "client-10")),
        (["clients/a/apple", "clients/b/pear", "test/apple", "test/pear"], ("a", "b")),
        (["site_a/train/apple", "site_a/test/apple", "site_b/train/pear"], ("site_a", "site_b")),
        (["server/apple", "server/pear", "ann", "bo"], ("ann", "bo")),
        (["server/apple", "server/pear", "client0", "client1/unlabeled"], ("client0", "client1")),
    ],
)
def test_a_folder_for_each_client_fixes_who_holds_what(tmp_path, folders, clients):
    settings, dataset, partition = allocate(
        resolve({"dataset": write_tree(tmp_path / "d", *folders), "fraction-test": 0})
    )
    assert (dataset.classes, dataset.client_names) == (("apple", "pear"), clients)
    assert settings.clients == 2
    for k, held in enumerate(partition.clients):
        assert set(dataset.train.owners[held]) == {k}
    assert len(partition.server) == (6 if "server/apple" in folders else 0)
    assert_labels_match_colours(dataset)
    with pytest.raises(InputError, match="clients = 5: the folders make it 2"):
        allocate(resolve({"dataset": tmp_path / "d", "clients": 5}))


def test_an_unclear_layout_is_asked_about(tmp_path):
    root = write_tree(tmp_path / "d", "apple/monday", "pear/friday")
    with pytest.raises(InputError, match="Set --layout classes or --layout clients"):
        load_user_data(root)
    assert load_user_data(root, Reading(layout="classes")).classes == ("apple", "pear")
    assert load_user_data(root, Reading(layout="clients")).classes == ("friday", "monday")


@pytest.mark.parametrize(
    ("folders", "layout", "classes"),
    [
        (["cat/day", "cat/night", "dog/day", "dog/night"], "classes", ("cat", "dog")),
        (["ann/apple", "ann/pear", "bo/apple", "bo/pear"], "clients", ("apple", "pear")),
        (["A", "a", "b"], "classes", ("A", "a", "b")),
        (["site1/pear", "site2/pear "], "clients", ("pear", "pear ")),
    ],
)
def test_names_that_recur_or_nearly_match_are_asked_about(tmp_path, folders, layout, classes):
    root = write_tree(tmp_path / "d", *folders)
    with pytest.raises(InputError, match=f"--layout {layout}"):
        load_user_data(root)
    assert load_user_data(root, Reading(layout=layout)).classes == classes
    assert len(load_user_data(root, Reading(data_reader=2)).classes) > 1  # as a released run had it


def test_a_loose_image_never_turns_clients_into_classes(tmp_path):
    root = write_tree(tmp_path / "d", "ann", "ann/apple", "ann/pear", "bo/apple", "bo/pear")
    with pytest.raises(InputError, match="Set --layout"):
        load_user_data(root)
    given = {"dataset": root, "layout": "clients", "fraction-test": 0}
    settings, _, partition = allocate(resolve(given))
    assert (settings.labels_at, len(partition.server), len(partition.labelled)) == (
        "clients",
        0,
        12,
    )


@pytest.mark.parametrize(
    ("folders", "settings", "words"),
    [
        (["site1/apple", "site2/pear"], {"partition": "dirichlet"}, "is not used"),
        (["apple", "pear", "unlabeled"], {"partition": "dirichlet"}, "split IID"),
        (["server/apple", "site1/apple", "site1/pear"], {"labels-at": "server"}, "'pear' is kept"),
        (["server/pear", "site1/apple", "site1/pear"], {"labels-at": "clients"}, "of the server"),
    ],
)
def test_what_may_not_be_meant_is_noted(tmp_path, folders, settings, words):
    _, dataset, _ = allocate(resolve({"dataset": write_tree(tmp_path / "d", *folders)} | settings))
    [note] = dataset.notes
    assert words in note


def test_with_an_unlabeled_folder_the_server_gets_the_labels_and_clients_the_rest(tmp_path):
    root = write_tree(tmp_path / "d", "apple", "pear", "unlabeled", count=10)
    settings, dataset, partition = allocate(resolve({"dataset": root, "clients": 3}))
    assert settings.num_labels == len(partition.server) == 20 - len(dataset.test)
    assert dataset.train.labels[np.concatenate(partition.clients)].tolist() == [-1] * 10
    assert sum(map(len, partition.evaluation_shares(dataset, 0))) == len(dataset.test) > 0


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["apple"], "only the class 'apple'"),
        (["."], "no labelled image"),
        (["train/apple", "train/pear", "test/plum"], "'plum' has test images but none"),
    ],
)
def test_folders_that_cannot_train_say_why(tmp_path, folders, words):
    with pytest.raises(InputError, match=words):
        load_user_data(write_tree(tmp_path / "d", *folders))


@pytest.mark.parametrize("keep", [0, 100])
def test_corrupt_images_are_reported_by_path(tmp_path, keep):
    root = write_tree(tmp_path / "d", "apple", "pear")
    spoilt = [root / "apple/1.png", root / "pear/2.png"]
    for file in spoilt:
        file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(InputError, match="2 image") as raised:
        load_user_data(root)
    assert all(str(file) in str(raised.value) for file in spoilt)


def test_sizes_past_the_limits_are_refused_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageReader, "read", None)
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    monkeypatch.setattr(arrays, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="Lower image-size"):
        load_user_data(write_tree(tmp_path / "d", "apple", "pear"))
    np.savez_compressed("a.npz", x=np.zeros((9, 99, 99)), y=np.zeros(9))
    with pytest.raises(InputError, match=r"a\.npz .*the limit is 1,000"):
        load_user_data(tmp_path / "a.npz")


X, Y = noise(10, 8, 8, 3), np.arange(10) % 2


@pytest.mark.parametrize(
    ("saved", "classes"),
    [
        ({"x_train": X[:6], "y_train": Y[:6], "x_test": X[6:], "y_test": Y[6:]}, "01"),
        ({"X": X[:6] / 255, "y": Y[:6] + 7.0, "X_test": X[6:], "y_test": Y[6:] + 7}, "78"),
        ({"train_images": X, "train_labels": Y[:, None]}, "01"),
        ({"x": X.transpose(0, 3, 1, 2), "y": np.eye(2)[Y]}, "01"),
        ({"trainX": X[:6] / 254.99, "trainY": Y[:6], "x_val": X[6:], "y_val": Y[6:]}, "01"),
        ({"images": X * np.uint16(257), "labels": np.array(["a", "b"])[Y]}, "ab"),
        ({"x": X.astype(float), "y": Y, "classes": np.array(["a", "b"])}, "ab"),
    ],
)
def test_an_npz_as_people_save_it(tmp_path, saved, classes):
    np.savez("a.npz", **saved)
    dataset = load_user_data(tmp_path / "a.npz")
    assert dataset.classes == tuple(classes)
    found = {
        image.transpose(1, 2, 0).tobytes(): label
        for split in (dataset.train, dataset.test)
        for image, label in zip(split.images, split.labels, strict=True)
    }
    assert found == {image.tobytes(): label for image, label in zip(X, Y, strict=True)}


def test_an_npz_may_hold_unlabelled_images(tmp_path):
    np.savez("a.npz", x=X[..., 0], y=[-1, -1, *Y[2:]], x_unlabeled=X[:3, :, :, 1], ids=Y)
    dataset = load_user_data(tmp_path / "a.npz")
    assert dataset.notes == ("left out these arrays of a.npz: ids",)
    assert (dataset.shape, contents(dataset, dataset.train)[None]) == ((1, 8, 8), 5)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ({"arr_0": X, "arr_1": Y}, "no x_train among its arrays"),
        ({"x": X, "y": Y[:9]}, "9 labels for 10 images"),
        ({"x": X, "y": Y / 3}, "whole numbers"),
        ({"x": X, "y": Y.astype(object)}, "Python objects"),
        ({"x": X / 99 - 1, "y": Y}, "without normalising"),
        ({"x": X[:, 0, 0], "y": Y}, "shape"),
    ],
)
def test_a_wrong_npz_says_why(tmp_path, saved, words):
    np.savez("a.npz", **saved)
    with pytest.raises(InputError, match=rf"a\.npz cannot be used: .*{words}"):
        load_user_data(tmp_path / "a.npz")
