"""Importing Ray so that it does not end this process when its connection breaks."""

import importlib
import os

from fedflower.engines.internals import telemetry


def import_ray() -> None:
    """Import Ray, naming this process as the one whose death it should watch for.

    When its connection to the raylet breaks, Ray exits without a word if the raylet is dead.
    With no pid to check, it takes a parent that is process 1 for the sign, as in many containers.
    It reads the variable once, on import.
    """
    with telemetry.environment(RAY_RAYLET_PID=str(os.getpid())):
        importlib.import_module("ray")
