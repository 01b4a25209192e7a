"""A run of ``photos`` with nothing cached, beside its backbone's bare forward passes on all cores.

python benchmarks/backbone.py FOLDER [--num-labels 40] [--engines in-process simulation]

The run is the whole command with the preset's defaults: imports, decoding, rounds, baseline and
report. The bare passes take as many images, already in memory, in the quickest of several ways.
The aim is a ratio of at most 1.25 on 4,000 images.
"""

import argparse
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from huggingface_hub import constants
from timing import fedflower_run, timed

from fedflower.config.resolution import resolve
from fedflower.data.files.parallel import cores
from fedflower.experiment.components import Experiment

BATCHES, TRIAL_IMAGES_PER_CORE = (16, 64), 128


def bare(model: torch.nn.Module, images: torch.Tensor, batch: int, at_once: int) -> float:
    """Return the seconds of forward passes, with the cores split over ``at_once`` batches."""
    threads = cores() // at_once
    with ThreadPoolExecutor(at_once, "bare", torch.set_num_threads, (threads,)) as pool:
        began = time.monotonic()
        list(pool.map(torch.inference_mode()(model), torch.split(images, batch)))
        return time.monotonic() - began


def main() -> None:
    """Print the seconds of the bare passes, and of a run on each engine."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--num-labels", type=int, default=40)
    parser.add_argument("--engines", nargs="+", default=["in-process", "simulation"])
    given = parser.parse_args()
    settings = {"preset": "photos", "dataset": given.folder.absolute(), "device": "cpu"}
    settings["num_labels"] = given.num_labels

    experiment = Experiment(resolve(settings))
    data, model = experiment.dataset, experiment.new_model().eval()
    splits = (torch.from_numpy(split.images[:]) for split in (data.train, data.test))
    images = experiment.views.plain(torch.cat(list(splits)))
    trial = images[: TRIAL_IMAGES_PER_CORE * cores()]
    way = min(itertools.product(BATCHES, {1, cores()}), key=lambda way: bare(model, trial, *way))
    least = bare(model, images, *way)
    print(f"{len(images):,} images on {cores()} cores, {way[1]} batch(es) of {way[0]} at once")
    print(f"bare forward passes: {least:.1f} s")

    for engine in given.engines:
        with tempfile.TemporaryDirectory() as folder:
            command = fedflower_run(**settings, engine=engine, baseline="auto", out=f"{folder}/run")
            # The weights stay where they are: only decoded images and features are made anew.
            hub = {"HF_HUB_CACHE": constants.HF_HUB_CACHE}
            seconds = timed(command, hub | {"XDG_CACHE_HOME": f"{folder}/cache"}).total
        print(f"{engine}: {seconds:.1f} s, {seconds / least:.2f} times the bare passes")


if __name__ == "__main__":
    main()
