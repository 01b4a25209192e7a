"""The cloud's strategy, as the data from which a real edge rebuilds its part of it.

Only built-in rules and compressors are built from data. Any other rule is only named, and the
edge's operator must give it.
"""

import dataclasses
import json
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp.strategy import Strategy

from fedflower import strategies
from fedflower.client.run_spec import USER_PREFIX, public_value
from fedflower.core.import_paths import pinned
from fedflower.errors import InputError, plain
from fedflower.server.aggregation import build_rule
from fedflower.strategies import messaging, rules, tier

RECORD = "fedflower-edge-options"
COMPONENTS = (
    "client_compression",
    "edge_compression",
    "limits",
    "edge_privacy",
    "secure_aggregation",
    "schedule",
)
# The cloud applies these itself, or hands an edge its share of them with each round's members.
AT_THE_CLOUD = (
    *("fraction_evaluate", "cloud_quorum", "window", "buffers"),
    *("min_available_nodes", "min_train_nodes", "min_evaluate_nodes"),
    *("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"),
)
VALUES = [
    field.name
    for field in dataclasses.fields(tier.EdgeOptions)
    if field.name not in ("edge_rule", *COMPONENTS, *AT_THE_CLOUD)
]
_PUBLIC = [getattr(strategies, name) for name in vars(strategies)["__all__"]]
BUILT_IN: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*_PUBLIC, tier.Privacy, tier.OverSelect, tier.Buffered, messaging.Limits)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and not issubclass(kind, Strategy)
}


def record_of(options: tier.EdgeOptions, rule_setting: str | None = None) -> ConfigRecord:
    """Return the options for a message. ``rule_setting`` is the ``edge-rule`` setting, if any."""
    values = {key: getattr(options, key) for key in VALUES}
    for key in COMPONENTS:
        component = getattr(options, key)
        values[key] = component and _as_data(component)
    values["edge_rule"] = [_as_data(step) for step in rules.filters.steps_of(options.edge_rule)]
    values["rule_setting"] = rule_setting and public_value("edge-rule", rule_setting)
    return ConfigRecord({"json": json.dumps(values, default=lambda scalar: scalar.item())})


class OptionsReader:
    """Reads one run's options at an edge. ``local_rule`` is its operator's ``--edge-rule``."""

    def __init__(self, local_rule: str | None) -> None:
        self._local_rule = local_rule
        self._steps: object = None
        self._rule: Any = None

    def read(self, record: ConfigRecord) -> tier.EdgeOptions:
        """Return the options. The rule stays the same object, and so keeps its state."""
        values = json.loads(str(record["json"]))
        if values["edge_rule"] != self._steps:
            self._rule = self._build_rule(values["edge_rule"], values["rule_setting"])
            self._steps = values["edge_rule"]
        options = {key: values[key] for key in VALUES}
        options |= {key: values[key] and _built(**values[key]) for key in COMPONENTS}
        return tier.EdgeOptions(**options, edge_rule=self._rule)

    def _build_rule(self, steps: list[dict[str, Any]], setting: str | None) -> Any:
        names, rule = [step["name"] for step in steps], None
        wanted = plain(setting.removeprefix(USER_PREFIX) if setting else " + ".join(names))
        if self._local_rule:
            rule = build_rule("edge-rule", self._local_rule)
            if setting:  # which has the options too
                is_same = public_value("edge-rule", pinned(self._local_rule)) == setting
            else:
                is_same = list(map(_name_of, rules.filters.steps_of(rule))) == names
            if not is_same:
                raise InputError(f"edge-rule = {self._local_rule!r}, but the cloud's is {wanted}.")
        if all(step["options"] is not None for step in steps):
            *filters, last = built = [_built(**step) for step in steps]
            return rules.filters.Chain(tuple(built)) if filters else last
        if rule is None:
            raise InputError(
                f"the cloud's edge rule is not built in ({wanted}), and a node loads no code "
                "because a message names it. Give this edge that rule with --edge-rule."
            )
        return rule


def _name_of(step: object) -> str:
    """Return a function's or a class's name, whatever a plug-in has been renamed to."""
    function: Any = getattr(step, "__wrapped__", None) or getattr(step, "func", step)
    return str(function.__name__ if hasattr(function, "__code__") else type(step).__name__)


def _as_data(component: Any) -> dict[str, Any]:
    options = None
    if type(component) in BUILT_IN.values():
        fields = (field.name for field in dataclasses.fields(component) if field.init)
        options = {name: getattr(component, name) for name in fields}
    return {"name": _name_of(component), "options": options}


def _built(name: str, options: dict[str, Any] | None) -> Any:
    if name not in BUILT_IN or options is None:
        raise InputError(f"the cloud uses {plain(name)}, which is not built into this fedflower.")
    return BUILT_IN[name](**options)
