import contextlib
import gzip
import os
import re
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import fedflower
from fedflower.config.resolution import resolve
from fedflower.experiment.components import Experiment

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent

# Seconds of work, in which clients are drawn, accept pseudo-labels and use momentum.
TINY = {
    "clients": 6,
    "edges": 2,
    "rounds": 4,
    "edge_rounds": 2,
    "fraction_train": 0.7,
    "local_steps": 2,
    "batch_size": 8,
    "pretrain_steps": 20,
    "server_steps": 2,
    "method": "alternate,threshold=0.1",
    "model": "lenet",  # its dropout draws from torch's global generator
    "cloud_momentum": 0.5,
    "threads": 1,
    "device": "cpu",
    "report": "no",
    "baseline": "no",
}


def tiny_run(**changes):
    return fedflower.run(**TINY | {"engine": "in-process", "quiet": True} | changes)


def tiny_experiment(**changes):
    return Experiment(resolve(TINY | changes))


def flags(**settings):
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


def model_bytes(folder):
    return (Path(folder) / "model.safetensors").read_bytes()


def start(*arguments, **options):
    """Start the installed command in a process group of its own."""
    return subprocess.Popen(
        [BIN / "fedflower", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job, as the suite may be, inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def wait_for(condition, process, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()
        if time.monotonic() > end:
            os.killpg(process.pid, signal.SIGKILL)
            raise TimeoutError(process.communicate())
        time.sleep(0.005)


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def commands_in(page, language="sh"):
    """Return the code blocks of a page of the manual."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def shell(script):
    """Run a script that must not fail, and end whatever it leaves running."""
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        ["bash", "-ec", script], env=env, start_new_session=True, **pipes
    ) as bash:
        try:
            shown = bash.communicate()[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGKILL)
    assert bash.returncode == 0, shown
    return shown


def write_idx(path, array):
    content = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    content += array.astype(np.uint8).tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def write_mnist(folder, name=lambda file: file, train=60, seed=0):
    """Write random images in MNIST's four files, and return the training images."""
    images = np.random.default_rng(seed).integers(256, size=(train, 28, 28), dtype=np.uint8)
    for split, count in (("train", train), ("t10k", 20)):
        write_idx(folder / name(f"{split}-images-idx3-ubyte"), images[:count])
        write_idx(folder / name(f"{split}-labels-idx1-ubyte"), np.arange(count) % 10)
    return images
