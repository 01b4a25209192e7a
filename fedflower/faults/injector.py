"""The attacks, dropouts and stragglers that the settings ask for, all drawn from the seed."""

import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from fedflower.config.settings import FaultSettings
from fedflower.core.plugins import described
from fedflower.core.seeds import seeded_globals, stream
from fedflower.errors import RunError
from fedflower.faults.adaptive import AdaptiveAttack, Update
from fedflower.faults.attacks import AnyAttack, Attack, build_attacks
from fedflower.faults.optimal_statistics import OptimalStatistics
from fedflower.strategies import rules, tier

DROPPED_OUT = "it dropped out (simulated)"
STRAGGLED = "it missed the deadline (simulated straggler)"


class SimulatedFaults(tier.FaultInjector):
    """The fault injector of a simulation. The hostile edges are the last ones.

    Attackers know the method's ``request`` of the round.
    """

    def __init__(self, settings: FaultSettings, attackers: Iterable[int]) -> None:
        self._settings = settings
        self.request = tier.MethodRequest()
        self.attacks = build_attacks(settings.attack)
        hostile = range(settings.edges - settings.hostile_edges, settings.edges)
        self.attackers = [*(f"client-{k}" for k in attackers), *(f"edge-{k}" for k in hostile)]
        self._attacking = frozenset(self.attackers if self.attacks else ())

    def absence(self, server_round: int, edge_round: int, client: tier.Client) -> str | None:
        """Return why a sampled client will not reply, if it will not."""
        dropouts, stragglers = self._settings.fraction_dropouts, self._settings.fraction_stragglers
        if not (dropouts or stragglers):
            return None
        luck = stream(self._settings.seed, "absence", server_round, edge_round, client.id).random()
        return DROPPED_OUT if luck < dropouts else STRAGGLED if 1 - luck <= stragglers else None

    def is_attacker(self, name: str) -> bool:
        """Tell whether this client or edge changes its updates."""
        return name in self._attacking

    def attack(
        self,
        server_round: int,
        place: tier.Place,
        payload: str,
        claims: Mapping[str, tier.Claim],
        trial: tier.Trial,
    ) -> dict[str, tier.Claim]:
        """Return the attackers' claims. If no update is honest, they observe each other's."""
        for update, _ in claims.values():
            update.flags.writeable = False  # the next attacker must see the same
        honest = [update for name, (update, _) in claims.items() if not self.is_attacker(name)]
        honest = honest or [update for update, _ in claims.values()]
        sent, bad = {}, list(filter(self.is_attacker, claims))
        request = self.request if payload == tier.STATISTICS else None
        attacks = [_crafted(attack, honest, bad, trial, request) for attack in self.attacks if bad]
        for name in bad:
            position = server_round, place.edge_round or 0, zlib.crc32(name.encode())
            rng = stream(self._settings.seed, f"attack on {payload}", *position)
            update, count = claims[name]
            for attack in attacks:
                update, factor = _apply_attack(attack, update.copy(), honest, rng)
                count *= factor
            sent[name] = update, count
        return sent


def _crafted(
    attack: AnyAttack,
    honest: list[Update],
    bad: list[str],
    trial: tier.Trial,
    request: tier.MethodRequest | None,
) -> Attack:
    """Return what each attacker applies. An adaptive attack is worked out here, once for all."""
    if isinstance(attack, OptimalStatistics):
        if request is None:
            return lambda update, honest, rng: update
        attack = attack.against(request)
    if not isinstance(attack, AdaptiveAttack):
        return attack

    def outcome(update: Update) -> Update:
        limit = np.finfo(honest[0].dtype).max
        sent = update.clip(-limit, limit).astype(honest[0].dtype)
        try:
            return trial(dict.fromkeys(bad, sent))
        except Exception as error:
            what = "the tier's rule, as an adaptive attack tried it,"
            raise RunError(f"{what} raised {described(error)}") from error

    with np.errstate(over="ignore", invalid="ignore"):
        crafted = attack.craft(np.asarray(honest, np.float64), outcome)
    return lambda update, honest, rng: crafted


def _apply_attack(
    attack: Attack, update: Update, honest: list[Update], rng: np.random.Generator
) -> tuple[Update, float]:
    what = f"the attack {rules.name_of(attack)}"
    try:
        with seeded_globals(rng), np.errstate(over="ignore", invalid="ignore"):
            result = attack(update, honest, rng)
        sent, factor = result if isinstance(result, tuple) else (result, 1)
        sent, factor = np.asarray(sent), float(factor)
    except Exception as error:
        raise RunError(f"{what} raised {described(error)}") from error
    if sent.shape != update.shape or sent.dtype.kind not in "fiu":
        found = f"{sent.dtype} of shape {sent.shape}"
        raise RunError(f"{what} returned {found}, not floats of shape {update.shape}")
    return sent, factor
