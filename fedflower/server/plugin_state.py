"""Which of a run's plug-ins hold state that its checkpoints lack, so that a resume can say so."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fedflower.core.hidden_state import Watch
from fedflower.server.aggregation import RULES
from fedflower.strategies import base, internals, messaging, rules, tier

UNSAVED = "unsaved/"
Instances = Callable[[base.RoundStrategy], Iterable[object]]


class PluginState:
    """Watches the plug-ins that run at the server, and keeps the attacks' state."""

    def __init__(self) -> None:
        self._watches: list[tuple[Watch, Instances]] = []
        self._attacks: Sequence[Any] = ()

    def watch_rule(self, key: str, rule: object) -> None:
        """Watch each plug-in in a rule, at every tier that has it."""
        for place, step in enumerate(rules.filters.steps_of(rule)):

            def instances(strategy: base.RoundStrategy, place: int = place) -> Iterator[object]:
                return (
                    own.steps[place] for own in strategy.tier_rules.values() if own.rule is rule
                )

            if type(step) not in (*RULES.values(), tier.PrivateMean):
                self._watches.append((Watch(key, step, internals.accounted_for(step)), instances))

    def watch_subclass(self, strategy: object, plain: object, name: str) -> None:
        """Watch what a subclass of one of our strategies adds to a ``plain`` one."""
        vars(strategy)["__name__"] = name
        self._watches.append((Watch("strategy", strategy, vars(plain)), lambda own: [own]))
        for name in ("edge_rule", "group_rule", "cloud_rule"):
            if (rule := getattr(strategy, name, None)) is not getattr(plain, name, None):
                self.watch_rule("strategy's rule", rule)

    def watch_attacks(self, attacks: Sequence[Any]) -> None:
        """Watch the attacks that are plug-ins."""
        self._attacks = attacks
        for attack in attacks:
            if hasattr(attack, "one_for_each_tier"):
                self._watches.append((Watch("attack", attack), lambda _, own=attack: [own]))  # type: ignore[misc]

    def record(self, strategy: base.RoundStrategy, memory: messaging.Arrays) -> None:
        """After a round, add the attacks' state to ``memory``, and a mark for what is missing."""
        for place, attack in enumerate(self._attacks):
            tier.save_state(attack, memory, f"attack/{place}")
        for watch, instances in self._watches:
            if names := watch.changed(instances(strategy)):
                text = ", ".join(names).encode()
                memory[f"{UNSAVED}{watch.key} {watch.name}"] = np.frombuffer(text, np.uint8)

    def restore(self, memory: messaging.Arrays) -> list[str]:
        """Give the attacks their state, and return a warning for each plug-in that lost its."""
        for place, attack in enumerate(self._attacks):
            tier.load_state(attack, memory, f"attack/{place}")
        return [
            f"the {key.removeprefix(UNSAVED)} holds state that the checkpoint cannot restore "
            f"({names.tobytes().decode()}), so it starts afresh and the result may differ from an "
            "unbroken run's. Give it state_dict() and load_state_dict(state)"
            for key, names in memory.items()
            if key.startswith(UNSAVED)
        ]
