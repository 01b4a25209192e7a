"""Link the photographs of a data set into smaller folders, for the sweeps on frozen features.

    python benchmarks/subsets.py SOURCE...

Beside a SOURCE with train/CLASS/ and test/CLASS/ goes SOURCE-4000, with 400 training and 200 test
images of each of ten classes. Beside any SOURCE goes SOURCE-unequal, where the largest class has
that many and the smallest a tenth. A SOURCE with only CLASS/ is left for the run to split.
"""

import sys
from pathlib import Path

import numpy as np

SIZES = {"train": 400, "test": 200}


def link(source: Path, suffix: str, ratio: float, sizes: dict[str, int]) -> None:
    """Make one subset. Class sizes fall geometrically, in a seeded order of the classes."""
    for split, size in sizes.items():
        classes = sorted(each.name for each in (source / split).iterdir() if each.is_dir())
        ranks = np.random.default_rng(0).permutation(len(classes)) / (len(classes) - 1)
        for name, rank in zip(classes, ranks, strict=True):
            files = sorted((source / split / name).iterdir())
            (folder := Path(f"{source}-{suffix}", split, name)).mkdir(parents=True)
            for k in np.random.default_rng(1).permutation(len(files))[: round(size / ratio**rank)]:
                (folder / files[k].name).hardlink_to(files[k])


if __name__ == "__main__":
    for each in map(Path, sys.argv[1:]):
        if (each / "train").is_dir():
            link(each, "4000", 1, SIZES)
            link(each, "unequal", 10, SIZES)
        else:
            link(each, "unequal", 10, {".": SIZES["train"]})
