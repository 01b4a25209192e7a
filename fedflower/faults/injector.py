"""The attacks, dropouts and stragglers that the settings ask for, all drawn from the seed."""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from fedflower.config.settings import Settings
from fedflower.core.plugins import described
from fedflower.core.seeds import seeded_globals, stream
from fedflower.errors import RunError
from fedflower.faults.attacks import Attack, Update, build_attacks
from fedflower.strategies import roster, rounds, rules, sabotage

DROPPED_OUT = "it dropped out (simulated)"
STRAGGLED = "it missed the deadline (simulated straggler)"


class Adversary(sabotage.Saboteur):
    """Plays every bad party. The hostile edges are the last ones."""

    def __init__(self, settings: Settings, attackers: Iterable[int]) -> None:
        self._settings = settings
        self.attacks = build_attacks(settings.attack)
        hostile = range(settings.edges - settings.hostile_edges, settings.edges)
        self.parties = [*(f"client-{k}" for k in attackers), *(f"edge-{k}" for k in hostile)]
        self._forgers = frozenset(self.parties if self.attacks else ())

    def absence(self, number: int, edge_round: int, party: roster.Party) -> str | None:
        """Return why a drawn client will not reply, if it will not."""
        dropouts, stragglers = self._settings.fraction_dropouts, self._settings.fraction_stragglers
        if not (dropouts or stragglers):
            return None
        luck = stream(self._settings.seed, "absence", number, edge_round, party.id).random()
        return DROPPED_OUT if luck < dropouts else STRAGGLED if 1 - luck <= stragglers else None

    def is_bad(self, party: str) -> bool:
        """Tell whether this client or edge forges its updates."""
        return party in self._forgers

    def forge(
        self, number: int, place: rounds.Place, claims: Mapping[str, sabotage.Claim]
    ) -> dict[str, sabotage.Claim]:
        """Return the bad parties' claims. With no honest party to watch, they watch each other."""
        for update, _ in claims.values():
            update.flags.writeable = False  # the next attacker must see the same
        honest = [update for party, (update, _) in claims.items() if not self.is_bad(party)]
        honest = honest or [update for update, _ in claims.values()]
        forged = {}
        for party in filter(self.is_bad, claims):
            position = number, place.edge_round or 0, zlib.crc32(party.encode())
            rng = stream(self._settings.seed, "attack", *position)
            update, count = claims[party]
            for attack in self.attacks:
                update, factor = _carry_out(attack, update.copy(), honest, rng)
                count *= factor
            forged[party] = update, count
        return forged


def _carry_out(
    attack: Attack, update: Update, honest: list[Update], rng: np.random.Generator
) -> tuple[Update, float]:
    what = f"the attack {rules.name_of(attack)}"
    try:
        with seeded_globals(rng), np.errstate(over="ignore", invalid="ignore"):
            result = attack(update, honest, rng)
        forged, factor = result if isinstance(result, tuple) else (result, 1)
        forged, factor = np.asarray(forged), float(factor)
    except Exception as error:
        raise RunError(f"{what} raised {described(error)}") from error
    if forged.shape != update.shape or forged.dtype.kind not in "fiu":
        found = f"{forged.dtype} of shape {forged.shape}"
        raise RunError(f"{what} returned {found}, not floats of shape {update.shape}")
    return forged, factor
