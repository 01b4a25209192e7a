"""Link 4,000 training photographs of a data set into a smaller folder, for sweeps/photos.toml.

    python benchmarks/subsets.py SOURCE...

Each SOURCE has train/CLASS/ and test/CLASS/. Beside it go SOURCE-4000, with 400 training and 200
test images of each of ten classes, and SOURCE-unequal, where the largest class has that many
and the smallest a tenth.
"""

import sys
from pathlib import Path

import numpy as np

SIZES = {"train": 400, "test": 200}


def link(source: Path, suffix: str, ratio: float) -> None:
    """Make one subset. Class sizes fall geometrically, in a seeded order of the classes."""
    classes = sorted(folder.name for folder in (source / "train").iterdir())
    ranks = np.random.default_rng(0).permutation(len(classes)) / (len(classes) - 1)
    for split, size in SIZES.items():
        for name, rank in zip(classes, ranks, strict=True):
            files = sorted((source / split / name).iterdir())
            (folder := Path(f"{source}-{suffix}", split, name)).mkdir(parents=True)
            for k in np.random.default_rng(1).permutation(len(files))[: round(size / ratio**rank)]:
                (folder / files[k].name).hardlink_to(files[k])


if __name__ == "__main__":
    for each in map(Path, sys.argv[1:]):
        link(each, "4000", 1)
        link(each, "unequal", 10)
