"""A frozen ViT's quicker blocks give the model's own features."""

import numpy as np
import pytest
import timm
import torch

from fedflower.learning.features import FrozenFeatures
from fedflower.learning.models.folded_vit import fold_blocks

IMAGES = np.random.default_rng(0).integers(256, size=(16, 3, 32, 32), dtype=np.uint8)


def view(images):
    return images / 128 - 1


@pytest.mark.parametrize(
    ("options", "last"),
    [
        ({}, "_ClassTokenBlock"),
        ({"init_values": 0.5, "reg_tokens": 2}, "_ClassTokenBlock"),
        ({"global_pool": "avg", "class_token": False}, "_FoldedBlock"),
        ({"qk_norm": True}, "Block"),
        ({"norm_layer": "rmsnorm"}, "Block"),
        ({"act_layer": "gelu_tanh"}, "Block"),
    ],
)
def test_features_are_the_models_wherever_an_image_stands(options, last):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=32, num_classes=3, depth=2, **options).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)  # timm's biases begin at 0
    wanted = model.forward_head(model.forward_features(view(torch.tensor(IMAGES))), pre_logits=True)
    features = FrozenFeatures(model, "head", view, IMAGES.shape[1:], lambda m: fold_blocks(m, ()))
    assert type(features._backbone.blocks[-1]).__name__ == last
    assert type(model.blocks[-1]).__name__ == "Block"
    found = features._computed(IMAGES)
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    np.testing.assert_equal(features._computed(IMAGES[:4:-1].copy()), found[:4:-1])


@pytest.mark.parametrize("read", [1, -1])
def test_a_last_block_that_the_head_reads_keeps_its_tokens(read):
    model = timm.create_model("test_vit", img_size=32, depth=2).requires_grad_(False)
    fold_blocks(model, [read])
    assert model.forward_features(torch.ones(1, 3, 32, 32)).shape[1] == 5
