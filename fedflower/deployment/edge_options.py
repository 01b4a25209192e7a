"""An app's strategy, as the data from which a real edge rebuilds its own part of it.

Only what ``fedflower.strategies`` exports is built from data. Any other rule is only named.
"""

import dataclasses
import functools
import json
from typing import Any

from fedflower import strategies
from fedflower.errors import InputError, plain
from fedflower.server.aggregation import build_rule
from fedflower.strategies import rules, tier

RECORD = "fedflower-edge-options"
PLAIN = (
    *("edge_rounds", "fraction_train", "edge_quorum", "too_few", "seed"),
    *("weighted_by_key", "arrayrecord_key", "configrecord_key"),
)
COMPRESSORS = ("client_compression", "edge_compression")
BUILT_IN: dict[str, Any] = {
    name: kind
    for name in vars(strategies)["__all__"]
    if dataclasses.is_dataclass(kind := getattr(strategies, name)) and not name.endswith("Strategy")
}


def described(options: tier.EdgeOptions) -> str:
    """Return the options as JSON."""
    values = {key: getattr(options, key) for key in PLAIN}
    values |= {
        key: each and _as_data(each) for key in COMPRESSORS for each in [getattr(options, key)]
    }
    values["edge_rule"] = [_as_data(step) for step in rules.filters.steps_of(options.edge_rule)]
    return json.dumps(values, default=lambda number: number.item())  # NumPy's


def rebuilt(text: str, own_rule: str | None) -> tier.EdgeOptions:
    """Return the options that were described. ``own_rule`` is the operator's ``--edge-rule``."""
    values = json.loads(text)
    options = {key: values[key] for key in PLAIN}
    options |= {key: values[key] and _built(*values[key]) for key in COMPRESSORS}
    return tier.EdgeOptions(**options, edge_rule=_rule(json.dumps(values["edge_rule"]), own_rule))


@functools.lru_cache(maxsize=1)  # a rule keeps its state for as long as it is the same object
def _rule(text: str, own_rule: str | None) -> rules.traits.AnyRule:
    steps = json.loads(text)
    theirs = " + ".join(plain(name) for name, _ in steps)
    if own_rule:
        rule = build_rule("edge-rule", own_rule)
        if [_name_of(step) for step in rules.filters.steps_of(rule)] != [name for name, _ in steps]:
            raise InputError(f"edge-rule = {own_rule!r}, but the app's is {theirs}.")
    if all(options is not None for _, options in steps):
        *filters, last = built = [_built(*step) for step in steps]
        return rules.filters.Chain(tuple(built)) if filters else last
    if not own_rule:
        raise InputError(
            f"the app's edge_rule is its own ({theirs}), and a node loads no code because a "
            "message names it. Give this edge that rule with --edge-rule FILE.py:NAME."
        )
    return rule


def _name_of(step: object) -> str:
    """Return a function's or a class's name, whatever a plug-in has been renamed to."""
    function: Any = getattr(step, "__wrapped__", None) or getattr(step, "func", step)
    return str(function.__name__ if hasattr(function, "__code__") else type(step).__name__)


def _as_data(step: Any) -> tuple[str, dict[str, Any] | None]:
    if type(step) is not BUILT_IN.get(name := _name_of(step)):
        return name, None
    return name, {
        each.name: getattr(step, each.name) for each in dataclasses.fields(step) if each.init
    }


def _built(name: str, options: dict[str, Any] | None) -> Any:
    if name not in BUILT_IN or options is None:
        raise InputError(
            f"the app uses {plain(name)}, which is not built into this edge's fedflower."
        )
    return BUILT_IN[name](**options)
