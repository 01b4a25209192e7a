"""The share of images whose novelty is above 1, under the preset photos with five labels a class.

    python benchmarks/novelty.py eurosat-4000 cifar10-jpeg-4000 trashnet

Each folder's model scores its own test images, and those of the other folders. A second model is
trained without one class, a different one for each seed, and scores that class's test images.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from torch import Tensor

import fedflower
from fedflower.config.resolution import resolve
from fedflower.core.memo import remembering
from fedflower.experiment.components import Experiment
from fedflower.experiment.learner import Learner
from fedflower.learning.novelty import Novelty
from fedflower.runs.novelty_file import NOVELTY

SEEDS, LABELS_A_CLASS = range(5), 5
SETTINGS: dict[str, Any] = {"preset": "photos", "clients": 6, "partition": "dirichlet,alpha=0.3"}
CHEAP: dict[str, Any] = {"engine": "in-process", "report": "no", "baseline": "no"}


def novelty_of(folder: Path, classes: int, seed: int) -> Novelty:
    """Train on a folder, and return the model's score."""
    with tempfile.TemporaryDirectory() as scratch:
        settings: dict[str, Any] = {
            "dataset": folder,
            "num_labels": LABELS_A_CLASS * classes,
            "seed": seed,
        }
        run = fedflower.run(**SETTINGS | CHEAP | settings, out=Path(scratch, "run"), quiet=True)
        novelty = Novelty.of(safetensors.numpy.load_file(run.path / NOVELTY))
    assert novelty is not None
    return novelty


def without(folder: Path, name: str, scratch: str) -> Path:
    """Link a folder's images into another, but for one class's."""
    for file in folder.rglob("*"):
        if file.is_file() and file.parent.name != name:
            (link := Path(scratch, file.relative_to(folder))).parent.mkdir(
                parents=True, exist_ok=True
            )
            link.symlink_to(file)
    return Path(scratch)


def main(folders: list[Path]) -> None:
    """Print the mean, the least and the greatest share over the seeds."""
    features: dict[Path, Tensor] = {}
    data = {}
    for folder in folders:
        experiment = Experiment(resolve(SETTINGS | {"dataset": folder, "num-labels": 30}))
        data[folder] = experiment.dataset
        features[folder] = Learner(experiment, is_client=False).features(data[folder].test.images)
    for folder in folders:
        classes, shares = data[folder].classes, dict[str, list[Tensor]]()
        for seed in SEEDS:
            novelty = novelty_of(folder, len(classes), seed)
            for other in folders:
                shares.setdefault(other.name, []).append(novelty(features[other]))
            with tempfile.TemporaryDirectory() as scratch:
                novelty = novelty_of(
                    without(folder, classes[seed], scratch), len(classes) - 1, seed
                )
            withheld = features[folder][np.flatnonzero(data[folder].test.labels == seed).tolist()]
            shares.setdefault("a withheld class", []).append(novelty(withheld))
        for name, scores in shares.items():
            each = [100 * (score > 1).float().mean().item() for score in scores]
            spread = f"{min(each):.1f} to {max(each):.1f}"
            print(f"{folder.name} on {name}: {np.mean(each):.1f}% ({spread})", flush=True)


if __name__ == "__main__":
    with remembering():
        main([Path(each).resolve() for each in sys.argv[1:]])
