"""A deployed client's log: what it read and what it did, and the package's warnings."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedflower.core.class_metrics import shown_accuracy
from fedflower.data.dataset import UNLABELLED
from fedflower.errors import first_few, timed
from fedflower.experiment.components import Experiment
from fedflower.runs.sites import Figures

MOST_NAMED = 10

log = logging.getLogger("fedflower")


class _Lines(logging.Handler):
    """Prints each record with the time. A method's warning is not repeated in each round."""

    def __init__(self) -> None:
        super().__init__()
        self.shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.levelno < logging.WARNING:
            print(timed(text), flush=True)
        elif text not in self.shown:
            print(timed(f"Warning: {text}"), file=sys.stderr)
            if record.name != log.name:
                self.shown.add(text)


_lines = _Lines()


def begin() -> None:
    """Print the package's log from now on."""
    log.addHandler(_lines)
    log.setLevel(logging.INFO)


def loaded(experiment: Experiment, client_id: int, source: str) -> None:
    """Say what was read, so that a misreading shows before any training."""
    data, (unlabelled, labelled) = experiment.dataset, experiment.samples_of(client_id)
    held = len(experiment.evaluation_shares[client_id])
    _lines.shown = set()
    labels = data.train.labels[labelled]
    counts = np.bincount(labels[labels != UNLABELLED], minlength=len(data.classes))
    each = [f"{count:,} {name}" for name, count in zip(data.classes, counts, strict=True) if count]
    text = f"Read {len(unlabelled) + len(labelled):,} images to train on from {source}: "
    text += f"{len(labelled):,} with a label" if each else "none with a label to train on"
    text += f" ({first_few(each, 2 * MOST_NAMED)}), and {len(unlabelled):,} without" if each else ""
    log.info(text + (f". Another {held:,} are held out to test on" if held else ""))


def trained(
    experiment: Experiment,
    server_round: int,
    edge_round: int,
    metrics: Mapping[str, float],
    began: float,
) -> None:
    """Say what the client did with one message."""
    settings, seconds = experiment.settings, time.monotonic() - began
    step = f"Round {server_round} of {settings.rounds}"
    step += f", edge round {edge_round}" if settings.edge_rounds > 1 else ""
    sent = "sums of their features" if experiment.method.works_on_features else "the new weights"
    if not metrics["num-examples"]:
        log.info(f"{step}: sent no update, for lack of labels or confident pseudo-labels")
        return
    did = f"took {metrics['steps']:,.0f} training steps" if metrics.get("steps") else ""
    text = f"{step}: {did or 'went through its images'} in {seconds:.1f} s"
    if did and "loss" in metrics:
        text += f", with a loss of {metrics['loss']:.3g}"
    if "accepted" in metrics:
        text += f", and pseudo-labelled {metrics['accepted']:.0%} of the unlabelled images it saw"
    if metrics.get("novel"):
        text += f". {metrics['novel']:,.0f} fit no class, and were left out"
    log.info(f"{text}. It sends {sent}")


def evaluated(metrics: Mapping[str, float]) -> None:
    """Say how a round's model does on the held-out images, if there are any."""
    if examples := round(metrics["num-examples"]):
        accuracy = shown_accuracy(metrics["accuracy"], examples)
        log.info(f"The round's model has an accuracy of {accuracy} on the held-out images")


def disagreed(disagreements: Sequence[tuple[Path, str, str]]) -> None:
    """Name the images whose label the final model is sure is wrong, and the class that it sees."""
    for path, label, predicted in disagreements[:MOST_NAMED]:
        log.warning(f"{path} is labelled {label}, and looks like {predicted}")
    if (more := len(disagreements) - MOST_NAMED) > 0:
        pairs = Counter(f"{label} as {predicted}" for _, label, predicted in disagreements)
        each = first_few([f"{count:,} {pair}" for pair, count in pairs.most_common()], MOST_NAMED)
        log.warning(f"{more:,} more labels disagree with the model. In all, it sees {each}")


def judged(figures: Figures, classes: Sequence[str], withheld: str | None) -> None:
    """Say how the final model does here, and whether the cloud is told."""
    mix = figures.mix(classes, MOST_NAMED)
    log.info(f"The final model classifies the {figures.images:,} images here as: {mix}")
    if figures.novel is not None:
        log.info(f"{figures.novel:,} of them fit no class: their novelty is above 1")
    if figures.examples:
        caveat = "" if figures.is_held_out else ", which flatters it"
        log.info(f"Its accuracy here is {figures.accuracy}{caveat}")
    else:
        log.info("There is no label here to measure its accuracy on")
    log.info(
        f"These figures stay here, because of {withheld}"
        if withheld
        else "These counts go to the cloud; no image or file name does"
    )
