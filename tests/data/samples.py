"""Small data sets, written in the real formats."""

import pickle
import struct
import tarfile

import numpy as np
import scipy.io
from PIL import Image, ImageCms

from tests.helpers import write_idx


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def display_p3():
    """Return Display P3's colour profile: that of sRGB, with other primaries and another name."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {
        b"rXYZ": (0.51512, 0.24120, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.15710, 0.06657, 0.78407),
    }
    for tag, xyz in primaries.items():
        [start] = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile).replace("sRGB".encode("utf-16-be"), "DP3 ".encode("utf-16-be"))


def write_cifar10(folder, packed=False):
    images = noise(6, 20, 3072)
    inner = folder / "cifar-10-batches-py"
    inner.mkdir(parents=True)
    for name, data in zip(
        [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], images, strict=True
    ):
        (inner / name).write_bytes(pickle.dumps({b"data": data, b"labels": [*range(10)] * 2}, 2))
    if packed:
        with tarfile.open(folder / "cifar-10-python.tar.gz", "w:gz") as tar:
            tar.add(inner, inner.name)
        inner.rename(folder / "elsewhere")
    return images.reshape(-1, 3, 32, 32)


def write_svhn(folder, labels=(10, 1, 9)):
    images = noise(32, 32, 3, len(labels))
    for split in ("train", "test"):
        scipy.io.savemat(folder / f"{split}_32x32.mat", {"X": images, "y": np.c_[list(labels)]})
    return images


def write_emnist(folder, split, labels):
    upright = noise(len(labels), 28, 28)
    for part in ("train", "test"):
        write_idx(folder / f"emnist-{split}-{part}-images-idx3-ubyte.gz", upright.swapaxes(1, 2))
        write_idx(folder / f"emnist-{split}-{part}-labels-idx1-ubyte.gz", np.array(labels))
    return upright


def write_tree(root, *folders, count=3, seed=0):
    """Write images of noise into each folder: red under apple, green under pear, else blue."""
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True, exist_ok=True)
        for k in range(count):
            pixels = noise(16, 16, 3, seed=seed + 100 * number + k) // 4
            pixels[..., 0 if "apple" in folder else 1 if "pear" in folder else 2] += 180
            Image.fromarray(pixels).save(root / folder / f"{k}.png")
    return root
