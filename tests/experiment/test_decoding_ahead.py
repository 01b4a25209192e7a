"""A fresh process has another one decode its images."""

import os
import subprocess
import sys

import pytest

from fedflower.data.files.cache import cache_dir
from tests.deployment.test_runs import photos

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there is a fork safe")
PROGRAM = """
import multiprocessing, sys, time
from fedflower.config.resolution import resolve
from fedflower.data.files import images
from fedflower.experiment.decoding_ahead import decoding_ahead

settings = resolve({"dataset": "p", "preset": "photos"})
"""


def output_of(code):
    photos("p", a=0, b=99)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", PROGRAM + code]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    return done.stdout + done.stderr


def test_the_run_finds_them_decoded_without_torch():
    code = """
with decoding_ahead(settings):
    multiprocessing.active_children()[0].join()
    images.fit = None
    from fedflower.experiment.allocation import allocate
    print(allocate(settings)[1].shape, "torch" in sys.modules)
"""
    assert output_of(code) == "(3, 112, 112) False\n"


def test_a_refused_run_ends_the_decoding_and_leaves_nothing_of_it():
    code = """
begun = multiprocessing.get_context("fork").Event()
images.fit = lambda *_: (begun.set(), time.sleep(0.1))
with decoding_ahead(settings):
    begun.wait()
print(multiprocessing.active_children())
"""
    assert output_of(code) == "[]\n"
    assert not list(cache_dir().glob("images/*/*/"))
