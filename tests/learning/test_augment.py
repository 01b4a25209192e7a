import numpy as np
import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from fedflower.learning.augment.operations import OPERATIONS, distort
from fedflower.learning.augment.views import RandomViews, Views

STRENGTHS = np.array([0.1, -0.5, 0.9])


def images_of(channels, count=3, height=20, width=20):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(9, 230, (count, channels, height, width), generator=generator).byte()


def views_of(channels=1, mirror=False, **options):
    return RandomViews((0.0,) * channels, (1.0,) * channels, mirror, **options)


def distorted(name, images):
    distort(images, np.full(len(images), OPERATIONS.index(name)), STRENGTHS)
    return images


def affine(image, angle=0.0, translate=(0.0, 0.0), shear=(0.0, 0.0)):
    degrees = [float(np.degrees(np.arctan(slope))) for slope in shear]
    return tv.affine(image.float(), angle, list(translate), 1, degrees, InterpolationMode.BILINEAR)


TORCHVISION = {
    "identity": lambda x, u: x,
    "autocontrast": lambda x, u: tv.autocontrast(x),
    "equalize": lambda x, u: tv.equalize(x),
    "brightness": lambda x, u: tv.adjust_brightness(x, 0.05 + 0.9 * abs(u)),
    "colour": lambda x, u: tv.adjust_saturation(x, 0.05 + 0.9 * abs(u)),
    "contrast": lambda x, u: tv.adjust_contrast(x, 0.05 + 0.9 * abs(u)),
    "sharpness": lambda x, u: tv.adjust_sharpness(x, 0.05 + 0.9 * abs(u)),
    "posterize": lambda x, u: tv.posterize(x, 4 + int(4 * abs(u))),
    "solarize": lambda x, u: tv.solarize(x, 256 - int(256 * abs(u))),
    "rotate": lambda x, u: affine(x, angle=-30 * u),
    "shear-x": lambda x, u: affine(x, shear=(0.3 * u, 0)),
    "shear-y": lambda x, u: affine(x, shear=(0, 0.3 * u)),
    "translate-x": lambda x, u: affine(x, translate=(0.3 * u * x.shape[2], 0)),
    "translate-y": lambda x, u: affine(x, translate=(0, 0.3 * u * x.shape[1])),
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_agrees_with_torchvision(name, channels):
    images = images_of(channels, height=24, width=32)
    ours = distorted(name, images / 255) * 255
    theirs = [TORCHVISION[name](x, u) for x, u in zip(images, STRENGTHS.tolist(), strict=True)]
    # torchvision rounds down to 8 bits, twice where it takes a grey image first.
    torch.testing.assert_close(ours, torch.stack(theirs).float(), atol=2, rtol=0)


def test_in_a_mixed_batch_each_image_gets_its_own_operation():
    rng = np.random.default_rng(0)
    drawn, strengths = rng.permutation(42) % len(OPERATIONS), rng.choice(STRENGTHS, 42)
    images = images_of(3, count=42)
    ours = images / 255
    distort(ours, drawn, strengths)
    each = zip(images, drawn, strengths.tolist(), strict=True)
    theirs = [TORCHVISION[OPERATIONS[number]](x, u).float() for x, number, u in each]
    torch.testing.assert_close(ours * 255, torch.stack(theirs), atol=2, rtol=0)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_blank_image_stays_finite(name):
    assert distorted(name, torch.zeros(3, 1, 28, 28)).isfinite().all()


@pytest.mark.parametrize("mirror", [False, True])
def test_weak_views_are_all_the_reflected_crops_and_nothing_else(mirror):
    image = images_of(1, count=1, height=16, width=16)
    sources = [image, image.flip(3)] if mirror else [image]
    padded = [torch.nn.functional.pad(each / 255, (2, 2, 2, 2), "reflect") for each in sources]
    crops = {
        each[0, :, y : y + 16, x : x + 16].numpy().tobytes()
        for each in padded
        for y in range(5)
        for x in range(5)
    }
    views = views_of(mirror=mirror).weak(image.expand(999, -1, -1, -1), np.random.default_rng(0))
    assert {view.numpy().tobytes() for view in views} == crops


def test_strong_views_differ_for_each_image_and_repeat_with_the_seed():
    images = images_of(3, count=1).repeat(64, 1, 1, 1)
    before = images.clone()
    first, second = (views_of(3).strong(images, np.random.default_rng(1)) for _ in range(2))
    assert len({view.numpy().tobytes() for view in first}) == 64
    assert torch.equal(first, second)
    assert torch.equal(images, before)


def test_the_grey_square_has_half_the_side_and_is_clipped_at_the_border():
    blank = torch.zeros(500, 1, 20, 20, dtype=torch.uint8)
    views = views_of(operations=0, cutout=0.5).strong(blank, np.random.default_rng(0))
    areas = (views == 127 / 255).sum(dim=(1, 2, 3))
    assert areas.max() == 100
    assert 25 <= areas.min() < 50


def test_without_augmentation_every_view_is_the_normalised_image():
    views, images, rng = Views((0.5,), (0.25,), True), images_of(1), np.random.default_rng(0)
    for view in (views.plain(images), views.weak(images, rng), views.strong(images, rng)):
        torch.testing.assert_close(view, (images / 255 - 0.5) / 0.25)


@pytest.mark.parametrize(
    ("options", "width", "count"),
    [
        ({"turn": "yes"}, 4, 4),
        ({"turn": "yes"}, 6, 2),
        ({"flip_vertical": "yes"}, 4, 2),
        ({"turn": "yes", "flip": "yes"}, 4, 8),
    ],
)
def test_turns_and_flips_give_each_orientation_equally_often(options, width, count):
    image = np.arange(4 * width, dtype=np.uint8).reshape(4, width)  # too small to be shifted
    views = RandomViews((0.0,), (1 / 255,), mirror=False, **options)
    batch, rng = torch.from_numpy(image).expand(2000, 1, -1, -1), np.random.default_rng(0)
    seen, times = np.unique(
        views.weak(batch, rng).round().numpy()[:, 0], axis=0, return_counts=True
    )
    turned = [np.rot90(image, k) for k in range(4)] if "turn" in options else [image, image[::-1]]
    allowed = turned + [each[:, ::-1] for each in turned] * ("flip" in options)
    assert all(any(np.array_equal(each, other) for other in allowed) for each in seen)
    assert times == pytest.approx([2000 / count] * count, rel=0.2)
    assert views.strong(batch[:50], rng).shape == (50, 1, 4, width)
