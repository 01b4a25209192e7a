"""Client-level differential privacy at an edge: DP-FedAvg (McMahan et al. 2018, arXiv 1710.06963).

A tier learns of its children's replies only through its aggregator, so ``finish`` lists all that
can leave a private edge: each payload's noisy sum, and who was sampled, which follows from the
seed. Who replied, with what count and which metrics, depends on the clients' data too.
"""

import secrets
from collections.abc import Callable

import numpy as np

from ..messaging import Arrays
from ..report import Aggregation, Failure
from ..rules import Vector
from ..rules.geometry import norm
from ..sampling import stream
from .aggregators import Aggregate, Aggregator
from .children import Children
from .options import Privacy
from .rule import TierRule
from .update import MODEL, NoUpdate, Step, Update

NOISE_BLOCK = 2**16


class PrivateAggregator(Aggregator):
    """Always releases each payload. A client that abstains or fails counts as 0.

    The model's change is clipped to ``privacy.clip``, and any other payload to its declared norm.
    Each is one release of the Gaussian mechanism. Buffers and integer arrays do not change.
    """

    def __init__(
        self,
        children: Children,
        rule: Callable[[], TierRule],
        privacy: Privacy,
        step: Step,
        model: Arrays,
    ) -> None:
        super().__init__(children, rule, step, model)
        self._privacy, self._payloads = privacy, children.payloads
        self._sums = {name: np.zeros(each.spec.size) for name, each in self._payloads.items()}
        self._sampled: list[str] = []

    def add(self, update: Update | NoUpdate) -> None:
        self._sampled.append(update.sender)
        if isinstance(update, NoUpdate):
            self._report.withheld.append(Failure(self._place, *update))
            return
        for name, arrays in update.payloads.items():
            payload = self._payloads[name]
            change = payload.spec.change(payload.origin(self._model), arrays)
            if np.isfinite(change).all():
                self._sums[name] += clipped(self._without_buffers(name, change), self._bound(name))

    def finish(self) -> Aggregate:
        random_bytes: Callable[[int], bytes] = secrets.token_bytes
        if self._privacy.repeatable:
            purpose = f"noise of {self._place.tier}"
            random_bytes = stream(self._context.options.seed, purpose, self._step.number).bytes
        changes, sampled = {}, len(self._sampled)
        for name, total in self._sums.items():
            total += self._privacy.noise * self._bound(name) * gaussian(len(total), random_bytes)
            released = self._payloads[name].from_sum(total, sampled)
            changes[name] = self._without_buffers(name, released)
        self._report.aggregations.append(Aggregation(self._place, sampled, None))
        carried: dict[str, Arrays] = {name: {} for name in changes}
        senders = [Update(name, 1, {}, carried) for name in self._sampled]
        return Aggregate(self._place, changes, senders=senders)

    def _bound(self, name: str) -> float:
        if not (bound := self._privacy.clip if name == MODEL else self._payloads[name].norm):
            raise ValueError(f"the payload {name!r} declares no norm, so no noise can hide it")
        return bound

    def _without_buffers(self, name: str, change: Vector) -> Vector:
        spec = self._payloads[name].spec
        for buffer in spec.buffers & spec.spans.keys():
            change[spec.spans[buffer]] = 0
        return change


def clipped(change: Vector, bound: float) -> Vector:
    """Return the change in float64, no longer than ``bound``."""
    return np.multiply(change, bound / max(norm(change), bound), dtype=np.float64)


def gaussian(size: int, random_bytes: Callable[[int], bytes]) -> Vector:
    """Return standard normal values from a source of random bytes, by Box and Muller's method.

    NumPy's own generators are not cryptographic: their state can be recovered from their output.
    """
    values = np.empty(size)
    for start in range(0, size, NOISE_BLOCK):
        count = min(NOISE_BLOCK, size - start)
        bits = np.frombuffer(random_bytes(16 * count), "<u8").reshape(2, count)
        radius, angle = ((bits >> np.uint64(11)) + 1.0) / 2**53  # uniform, above 0 and up to 1
        values[start : start + count] = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
    return values
