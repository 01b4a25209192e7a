"""The ``strategies`` package, under a name that a user's own files cannot shadow.

Many Flower projects have a ``strategies.py``. Where one would be found first, ours is loaded
from its place beside this package instead, and ``import strategies`` stays the user's.
"""

import importlib
import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from strategies import *  # noqa: F403

    # Not public: the modules that fedflower itself uses.
    from strategies import base as base
    from strategies import checks as checks
    from strategies import compression as compression
    from strategies import errors as errors
    from strategies import flat as flat
    from strategies import internals as internals
    from strategies import messaging as messaging
    from strategies import rules as rules
    from strategies import sampling as sampling
    from strategies import secure as secure
    from strategies import tier as tier


def _load() -> ModuleType:
    ours = Path(__file__).resolve().parent.parent / "strategies" / "__init__.py"
    try:
        found = importlib.util.find_spec("strategies")
    except ValueError:  # a module of that name was made by hand
        found = None
    if found and found.origin and Path(found.origin).resolve() == ours:
        package = importlib.import_module("strategies")
        # Without these aliases, a deep import would load a second copy of a module.
        for module in pkgutil.walk_packages(package.__path__, "strategies."):
            sys.modules[f"fedflower.{module.name}"] = importlib.import_module(module.name)
        return package
    spec = importlib.util.spec_from_file_location(__name__, ours)
    if spec is None or spec.loader is None:
        raise ImportError(f"{ours} is missing; install fedflower again")
    sys.modules[__name__] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


sys.modules[__name__] = _load()
