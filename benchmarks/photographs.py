"""Peak memory and time of a run on many photographs, with a frozen ResNet-18 at 224 pixels.

python benchmarks/photographs.py [--counts 2000 20000] [--engine in-process]

The JPEG files are synthetic, and the weights random, so nothing is downloaded. In the one round,
clients pseudo-label all their images and train on augmented ones, so kept features do not help.
"""

import argparse
import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from timing import fedflower_run

from fedflower.data.files.parallel import each_of

CLASSES, SIZE, POLL_SECONDS = 10, (640, 480), 0.25
SETTINGS = {
    **{"model": "timm,name=resnet18,weights=none", "trainable": "head", "rounds": 1},
    **{"method": "alternate,threshold=0", "edge_rounds": 1, "pretrain_steps": 10},
    **{"server_steps": 5, "local_steps": 2, "num_labels": 100, "report": "no", "device": "cpu"},
}


def write_photographs(folder: Path, count: int) -> None:
    """Write blurred noise into a folder for each class."""

    def write(number: int) -> None:
        coarse = np.random.default_rng(number).integers(256, size=(60, 80, 3), dtype=np.uint8)
        (own := folder / f"class-{number % CLASSES}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(coarse).resize(SIZE).save(own / f"{number}.jpg")

    list(each_of(write, range(count), ""))


def measured(command: list[str], cache: Path) -> tuple[float, float, float]:
    """Return a command's seconds, and in GB the peaks of all its processes and of the largest.

    The first peak is the sum of proportional set sizes, in which a shared page counts once.
    """
    began, together, largest = time.monotonic(), 0, 0
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    with psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                each = [p.memory_full_info() for p in (process, *process.children(recursive=True))]
                together = max(together, sum(memory.pss for memory in each))
                largest = max(largest, *(memory.rss for memory in each))
            time.sleep(POLL_SECONDS)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.monotonic() - began, together / 1e9, largest / 1e9


def main() -> None:
    """Print a row for each number of photographs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[2000, 20000])
    parser.add_argument("--engine", default="simulation")
    arguments = parser.parse_args()
    print("| Photographs | Decoding | The run | Peak, all processes | Largest process |")
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as name:
            data, cache, out = (Path(name, each) for each in ("photos", "cache", "run"))
            write_photographs(data, count)
            decode = fedflower_run(dataset=data, image_size=224, resize="crop")
            decode[decode.index("run")] = "partition"
            decoding = measured(decode, cache)
            run = fedflower_run(dataset=data, out=out, engine=arguments.engine, **SETTINGS)
            seconds, together, largest = measured(run, cache)
        print(
            f"| {count:,} | {decoding[0]:.0f} s, {decoding[1]:.2f} GB | {seconds:.0f} s "
            f"| {together:.2f} GB | {largest:.2f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
