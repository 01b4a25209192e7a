"""Follow the weekly loop of ``--suggest``, with a data set's own labels as the labeller.

    python benchmarks/weekly_labels.py curve FOLDER...
    python benchmarks/weekly_labels.py new-class FOLDER...

``curve`` labels four batches of two images a class, proposed or random, and trains after each.
``new-class`` gives four labels to every class but one, and counts that class in 20 proposals.
Each FOLDER has class folders. Six non-IID sites hold its images, and each keeps its own labels.
"""

import csv
import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import hypergeom

import fedflower
from fedflower.config.resolution import resolve
from fedflower.core.memo import remembering
from fedflower.data.dataset import Indices, class_rank
from fedflower.experiment.allocation import allocate
from fedflower.labelling.batch import TABLE_FILE, cells_of

SEEDS, WEEKS, PROPOSALS = range(5), 4, 20
SITES = {"clients": 6, "partition": "dirichlet,alpha=0.3", "num_labels": 0}
QUICK: dict[str, Any] = {"engine": "in-process", "report": "no", "whole_model": "no"}
NONE = np.empty(0, np.int64)


class Project:
    """One data set, shared out among the sites by one seed."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self.rng = folder, np.random.default_rng(seed)
        self._settings: dict[str, Any] = {"preset": "photos", "dataset": folder, "seed": seed}
        _, self.data, self._partition = allocate(resolve(self._settings | SITES))

    def week(self, labelled: Indices, suggest: int) -> tuple[fedflower.Run, Indices]:
        """Run with these labels, and return the run and the images that it proposes."""
        with tempfile.TemporaryDirectory() as scratch:
            saved, out = Path(scratch, "sites.npz"), Path(scratch, "run")
            partition = dataclasses.replace(self._partition, labelled=np.sort(labelled))
            saved.write_bytes(partition.to_npz(self.data))
            settings = self._settings | QUICK
            settings |= {"partition": saved, "suggest": suggest}
            run = fedflower.run(**settings, baseline="no", out=out, quiet=True)
            lines = (out / TABLE_FILE).read_text("utf-8-sig").splitlines() if suggest else []
        cells = cells_of(self.data, np.arange(len(self.data.train)), self._folder)
        return run, np.array([cells.index(row["file"]) for row in csv.DictReader(lines)], np.int64)


def curve(folder: Path) -> None:
    """Print the accuracy and the balanced accuracy after each batch."""
    figures = np.zeros((len(SEEDS), 2, WEEKS, 2))
    for seed in SEEDS:
        project = Project(folder, seed)
        size, shuffled = (
            2 * len(project.data.classes),
            project.rng.permutation(len(project.data.train)),
        )
        _, labelled = project.week(NONE, size)
        for week in range(1, WEEKS + 1):
            random, _ = project.week(shuffled[: week * size], 0)
            suggested, batch = project.week(labelled, size if week < WEEKS else 0)
            labelled = np.append(labelled, batch)
            for place, run in enumerate((random, suggested)):
                figures[seed, place, week - 1] = run.accuracy, run.summary["balanced_accuracy"]
    means, deviations = 100 * figures.mean(axis=0), 100 * figures.std(axis=0, ddof=1)
    for kind, figure in enumerate(("accuracy", "balanced")):
        for place, choice in enumerate(("random", "suggested")):
            pairs = zip(means[place, :, kind], deviations[place, :, kind], strict=True)
            shown = " | ".join(f"{mean:.1f} ± {deviation:.1f}" for mean, deviation in pairs)
            print(f"| {folder.name}, {size} a week | {choice}, {figure} | {shown} |", flush=True)


def new_class(folder: Path) -> None:
    """Print how many proposals are of the class without a label: in turn, the five rarest."""
    found, chances = [], []
    for seed in SEEDS:
        project = Project(folder, seed)
        labels = project.data.train.labels
        lacking = np.argsort(np.bincount(labels), kind="stable")[seed]
        labelled = np.flatnonzero((class_rank(labels, project.rng) < 4) & (labels != lacking))
        found.append(int((labels[project.week(labelled, PROPOSALS)[1]] == lacking).sum()))
        at_random = hypergeom(len(labels) - len(labelled), (labels == lacking).sum(), PROPOSALS)
        chances.append((at_random.sf(0), at_random.mean()))
    tries, images = np.sum(chances, axis=0)
    print(
        f"{folder.name}: {found}; at random, {images:.1f} images in {tries:.1f} tries", flush=True
    )


if __name__ == "__main__":
    with remembering():
        for name in sys.argv[2:]:
            {"curve": curve, "new-class": new_class}[sys.argv[1]](Path(name).absolute())
