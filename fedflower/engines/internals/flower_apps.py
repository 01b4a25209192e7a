"""What hosting a Flower app needs of Flower's own command line: its run config, and a run."""

from typing import Any

from flwr.app import UserConfigValue
from flwr.common.config import flatten_dict, parse_config_args
from flwr.supercore.run import Run

RunConfig = dict[str, UserConfigValue]


def flattened(table: dict[str, Any]) -> RunConfig:
    """Return a ``[tool.flwr.app.config]`` with its tables as dotted keys."""
    return flatten_dict(table)


def overrides_of(given: str) -> RunConfig:
    """Read one value of ``--run-config`` as ``flwr run`` does: pairs, or a TOML file."""
    return parse_config_args([given])


def empty_run(run_id: int) -> Run:
    """Return the description of a run, which Flower's older strategies ask a Grid for."""
    return Run.create_empty(run_id)
