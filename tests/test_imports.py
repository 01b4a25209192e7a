"""What importing the packages does, each in a fresh interpreter."""

import os
from pathlib import Path

import pytest

import strategies
from fedflower.engines.internals import telemetry
from tests.helpers import python


def test_fedflower_strategies_is_the_same_package():
    import fedflower.strategies

    assert fedflower.strategies is strategies


@pytest.mark.parametrize("shadowed", [False, True])
def test_a_deep_import_gives_the_same_classes_and_a_run_still_works(shadowed):
    if shadowed:
        Path("strategies.py").touch()
    code = """
from fedflower.strategies.rules.trimmed import TrimmedMean
import fedflower.strategies.rules.krum as krum
import fedflower
print(TrimmedMean is fedflower.strategies.TrimmedMean, krum.Krum is fedflower.strategies.Krum)
short = dict(rounds=1, local_steps=1, pretrain_steps=1, method="supervised", report="no")
print(fedflower.run(engine="in-process", edge_rule="median", quiet=True, **short).summary["status"])
"""
    assert python(code) == "True True\ncompleted\n"


def test_a_users_own_strategies_module_stays_theirs():
    Path("strategies").mkdir()
    Path("strategies/__init__.py").write_text("owner = 'user'")
    code = """
import pickle, fedflower.strategies as ours, strategies
from fedflower.strategies import Median
copy = pickle.loads(pickle.dumps(Median()))
print(strategies.owner, ours.HierarchicalStrategy().edge_rounds, copy)
"""
    assert python(code) == "user 1 Median()\n"


def test_methods_learning_and_data_import_without_flower_ray_or_pydantic():
    code = """
import importlib, pkgutil, sys
sys.modules.update(flwr=None, ray=None, pydantic=None)
for name in ("fedflower.methods", "fedflower.learning", "fedflower.data"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
        if module.name != "fedflower.learning.models.group_norm":  # Triton may be missing
            print(importlib.import_module(module.name).__name__)
"""
    assert "fedflower.methods.fixmatch" in python(code)


def test_the_command_starts_without_torch_or_flower():
    code = "import sys, fedflower.cli.main; print({'torch', 'flwr', 'ray'} & set(sys.modules))"
    assert python(code) == "set()\n"


def test_a_worker_starts_without_scipy():
    assert python("import sys, fedflower.launch; print('scipy' in sys.modules)") == "False\n"


def test_reporting_is_switched_off_after_flower_and_ray_were_imported_unless_the_user_chose():
    # Nothing is started here, so nothing could call out.
    code = """
import os, flwr.supercore.telemetry as flower, ray._private.ray_constants as constants
from fedflower.engines.internals import telemetry
assert flower.FLWR_TELEMETRY_ENABLED == "1" and hasattr(constants, "ENABLE_RAY_CLUSTER")
telemetry.switch_off_reporting()
print(flower.FLWR_TELEMETRY_ENABLED, constants.ENABLE_RAY_CLUSTER)
print(*(os.environ[name] for name in telemetry.SWITCHES))
"""
    env = {name: value for name, value in os.environ.items() if name not in telemetry.SWITCHES}
    assert python(code, env=env | {"RAY_USAGE_STATS_ENABLED": "mine"}) == "0 False\n0 1 mine 0\n"


def test_ray_starts_in_a_scratch_home_that_stops_its_metadata_probe():
    home = Path.home()
    with telemetry.home_for_ray():
        assert Path.home() != home
        assert Path("~/ray_bootstrap_config.yaml").expanduser().read_text() == "{}\n"
    assert Path.home() == home
