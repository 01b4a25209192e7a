"""What hosting a Flower app needs of Flower's own command line: its run config, and a run."""

from typing import Any

from flwr.app import UserConfigValue
from flwr.common.config import flatten_dict, parse_config_args
from flwr.supercore.run import Run

RunConfig = dict[str, UserConfigValue]


def flattened(table: dict[str, Any]) -> RunConfig:
    """Return a ``[tool.flwr.app.config]`` with its tables as dotted keys."""
    return flatten_dict(table)


def overrides_of(given: list[str]) -> RunConfig:
    """Read the values of ``--run-config`` as ``flwr run`` does: pairs, or one TOML file."""
    # One by one, since Flower lets a later table replace an earlier one of the same name.
    return {key: value for each in given for key, value in parse_config_args([each]).items()}


def empty_run(run_id: int) -> Run:
    """Return the description of a run, which Flower's older strategies ask a Grid for."""
    return Run.create_empty(run_id)
