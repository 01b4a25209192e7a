"""Memory follows a batch, not the number of images."""

import pytest
import torch

from fedflower.data import stored
from fedflower.learning import samples
from fedflower.learning.evaluation import logits_of
from tests.data.samples import write_tree
from tests.helpers import model_bytes, tiny_run


@pytest.mark.parametrize(
    "changes",
    [
        {
            "method": "alternate,threshold=0.1,mix=0.75",
            "model": "cnn,norm=static-batch",
            "num_labels": 32,
        },
        {"method": "fixmatch,threshold=0.1", "labels_at": "clients", "num_labels": 32},
        {"method": "fl2", "num_labels": 32},
    ],
)
def test_images_that_stay_in_their_file_train_the_same_model(tmp_path, monkeypatch, changes):
    root = write_tree(tmp_path / "d", "apple", "pear", count=200)
    settings = {"dataset": root, "clients": 2, "rounds": 1, "fraction_evaluate": 1} | changes
    whole, sizes = tiny_run(**settings), []
    monkeypatch.setattr(samples, "MOST_BYTES", 0)
    monkeypatch.setattr(stored, "CHUNK_BYTES", 1)
    monkeypatch.setattr(samples.StoredSamples, "__len__", lambda s: sizes.append(1) or s.shape[0])
    assert model_bytes(tiny_run(**settings).path) == model_bytes(whole.path)
    assert sizes


@pytest.mark.parametrize(
    ("side", "view", "passed"), [(32, 256, 256), (224, 256, 20), (1024, 12, 2)]
)
def test_large_images_are_evaluated_a_few_at_a_time(side, view, passed):
    model, views, passes = torch.nn.Flatten(), [], []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    images = torch.zeros(1, 1, 1, 1).expand(300, 3, side, side)
    logits = logits_of(model, images, lambda batch: views.append(len(batch)) or batch[:, :, 0, 0])
    assert (len(logits), max(views), max(passes)) == (300, view, passed)
