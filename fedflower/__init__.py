"""Hierarchical semi-supervised federated learning on Flower.

The names in ``__all__`` and in ``fedflower.strategies`` are the public interface. They load
on first use, so that the data, learning and method packages import without Flower.
"""

import importlib
import logging
from typing import TYPE_CHECKING

from fedflower.core.version import __version__ as __version__
from fedflower.errors import FedflowerError, InputError, RunError

if TYPE_CHECKING:
    from fedflower.api import resume, run
    from fedflower.runs.result import Run

__all__ = ["FedflowerError", "InputError", "Run", "RunError", "resume", "run"]

logging.getLogger(__name__).addHandler(logging.NullHandler())  # a deployed client adds its own

_HOMES = {"run": "api", "resume": "api", "Run": "runs.result"}


def __getattr__(name: str) -> object:
    if name == "strategies":
        return importlib.import_module("fedflower.strategies")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fedflower.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fedflower' has no attribute {name!r}")
