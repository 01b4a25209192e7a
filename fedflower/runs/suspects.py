"""Who a run's robust rules left out most."""

import statistics
from collections.abc import Iterable

from fedflower.core.files import Record

MARGIN = 0.2  # of an update, beyond what the typical party of the same kind loses


def trimmed_shares(lines: Iterable[Record]) -> dict[str, float]:
    """Return the mean share of each client's and each edge's update that was trimmed."""
    shares: dict[str, list[float]] = {}
    for line in lines:
        for step in line.get("aggregations", ()):
            for party, share in (step.get("trimmed_share") or {}).items():
                shares.setdefault(party, []).append(share or 0.0)
    return {party: statistics.fmean(each) for party, each in shares.items()}


def suspects(shares: dict[str, float]) -> dict[str, float]:
    """Return the parties that lost clearly more than the median of their kind, worst first."""
    kinds: dict[str, list[float]] = {}
    for party, share in shares.items():
        kinds.setdefault(party.partition("-")[0], []).append(share)
    typical = {kind: statistics.median(each) for kind, each in kinds.items()}
    found = {p: s for p, s in shares.items() if s > typical[p.partition("-")[0]] + MARGIN}
    return dict(sorted(found.items(), key=lambda pair: -pair[1]))
