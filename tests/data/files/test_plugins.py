"""A plug-in's data set, in the forms that torch's users have: one result, or a remedy."""

from pathlib import Path

import numpy as np
import pytest

from fedflower import InputError
from fedflower.core.version import READER
from fedflower.data.files.reading import Reading
from fedflower.data.loading import load_dataset

SOURCE = """
import itertools, numpy as np, torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

X = np.random.default_rng(0).integers(256, size=(16, 8, 8), dtype="uint8")
Y = np.arange(16) % 2
TRAIN, TEST = range(12), range(12, 16)

class Rows(Dataset):
    def __init__(self, rows, sample=lambda k: (X[k], Y[k]), classes=None):
        self.rows, self.sample, self.classes = rows, sample, classes
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, k):
        return self.sample(self.rows[k])

class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows
    def __iter__(self):
        return ((X[k], Y[k]) for k in self.rows)

def both(sample):
    return Rows(TRAIN, sample), Rows(TEST, sample)

def with_palette(k):
    image = Image.fromarray(255 - X[k])
    image.putpalette([255 - value for value in range(256) for _ in "rgb"])
    return image, Y[k]

def load():
    return RESULT
"""


def loaded(result, data_reader=READER):
    file = Path(f"rows{abs(hash(result))}.py").absolute()
    file.write_text(SOURCE.replace("RESULT", result))
    return load_dataset(f"{file}:load", reading=Reading(data_reader=data_reader))


@pytest.mark.parametrize(
    "result",
    [
        "both(lambda k: {'image': X[k], 'label': Y[k], 'path': 'a.png'})",
        "both(lambda k: {'img': Image.fromarray(X[k]), 'target': str(Y[k])})",
        "both(lambda k: (torch.tensor(X[k] / 255, requires_grad=True)[None], torch.tensor(Y[k])))",
        "{'train': Rows(TRAIN), 'test': Rows(TEST)}",
        "{'train': (X[:12], Y[:12]), 'test': (list(X[12:]), Y[12:].tolist())}",
        "Stream(TRAIN), Stream(TEST)",
        "zip(X[:12], Y[:12]), list(zip(X[12:], Y[12:]))",
        "both(with_palette)",
    ],
)
def test_each_form_gives_the_same_data(result):
    data, plain = loaded(result), loaded("(X[:12], Y[:12]), (X[12:], Y[12:])")
    assert data.classes == plain.classes == ("0", "1")
    for ours, theirs in ((data.train, plain.train), (data.test, plain.test)):
        np.testing.assert_array_equal(ours.images[:][:, :1], theirs.images[:])
        np.testing.assert_array_equal(ours.labels, theirs.labels)


@pytest.mark.parametrize("result", ["list(X), Y.tolist()", "Rows(range(16)), None", "(X, Y), []"])
def test_training_data_alone_is_split(result):
    assert loaded(result).fingerprint == loaded("X, Y").fingerprint


def test_a_sample_without_a_label_is_unlabelled():
    data = loaded("Rows(TRAIN, lambda k: (X[k], Y[k] if k < 4 else None)), Rows(TEST)")
    assert sorted(data.train.labels) == [-1] * 8 + [0, 0, 1, 1]


def test_splits_that_number_their_classes_apart_are_matched_by_name():
    result = "Rows(TRAIN, classes=['cat', 'dog']), Rows(TEST, lambda k: (X[k], 0), ['dog'])"
    data = loaded(result)
    assert [data.classes[k] for k in data.test.labels] == ["dog"] * 4
    assert [data.classes[k] for k in data.train.labels] == ["cat", "dog"] * 6


def test_a_run_of_format_1_keeps_the_pixels_that_it_had():
    assert loaded("both(with_palette)", data_reader=2).shape == (1, 8, 8)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ("both(lambda k: {'scan': X[k], 'grade': Y[k]})", r"dict of scan, grade.*\(image, label"),
        ("both(lambda k: {'image': X[k], 'label': 0, 'target': 1})", "just those keys"),
        ("both(lambda k: (k, X[k], Y[k]))", "a sample is 3 values"),
        ("both(lambda k: X[k])", "a sample is one ndarray"),
        ("both(lambda k: (X[k, k % 2 :], Y[k]))", r"shapes \(8, 8\) and \(7, 8\).*one size"),
        ("DataLoader(Rows(TRAIN)), DataLoader(Rows(TEST))", "a DataLoader. Return the Dataset"),
        ("Rows(TRAIN), Rows(TEST), Rows(TEST)", "three things. Name them"),
        ("Rows(range(10**9))", "limit of 2,000,000 images"),
        ("Rows(range(10**5), lambda k: (np.zeros((999, 999)), 0))", "or 4 GiB"),
    ],
)
def test_what_cannot_be_read_is_refused_with_a_remedy(result, words):
    with pytest.raises(InputError, match=words):
        loaded(result)


def test_a_test_split_that_repeats_the_training_data_gives_way_to_a_held_out_one():
    data = loaded("Rows(range(16)), Rows(range(16))")
    assert data.fingerprint == loaded("X, Y").fingerprint
    assert "training data as its test split too" in data.notes[-1]
