"""The 1,797 handwritten digits of Alpaydin and Kaynak (UCI) that scikit-learn bundles."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image

from fedflower.core.seeds import stream
from fedflower.data.dataset import Dataset, Split, hold_out

SIDE = 16  # at the stored 8 pixels, a shift by one pixel is already a strong distortion
TEST_SHARE = 0.25


def digits(_data_dir: Path) -> Dataset:
    """Load the digits, enlarged, with a test split that is the same for every seed."""
    everything = _enlarged()
    train, test = hold_out(everything.labels, TEST_SHARE, stream(0, "test split"))
    return Dataset(
        train=everything.take(train),
        test=everything.take(test),
        classes=tuple("0123456789"),
        mean=(0.305,),
        std=(0.30,),
        mirror=False,
    )


@functools.cache
def _enlarged() -> Split:
    from sklearn.datasets import load_digits  # two seconds that other data sets need not pay

    stored = load_digits()
    small = np.round(stored.images * (255 / 16)).astype(np.uint8)
    large = [Image.fromarray(x).resize((SIDE, SIDE), Image.Resampling.BILINEAR) for x in small]
    return Split(np.array(large)[:, None], stored.target.astype(np.int64))
