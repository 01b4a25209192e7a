"""A round's state beside its model, as the flat arrays that a checkpoint holds."""

import numpy as np

from fedflower.learning.devices import Weights
from fedflower.strategies import tier


def flattened(state: tier.RoundState) -> Weights:
    """Return the state's arrays, each under the path that says whose it is."""
    arrays = {f"method/{name}": array for name, array in state.method.items()}
    if state.momentum is not None:
        arrays["momentum"] = state.momentum
    if state.sample_counts:
        arrays["counts"] = np.zeros(max(state.sample_counts) + 1)
        arrays["counts"][list(state.sample_counts)] = list(state.sample_counts.values())
    owned = {
        **state.group_models,
        **{f"client/{client}": own for client, own in state.clients.items()},
        **{f"moments/{owner}": own for owner, own in state.moments.items()},
    }
    arrays |= {f"{owner}/{name}": a for owner, own in owned.items() for name, a in own.items()}
    for owner, saved in state.components.items():
        for name, array in saved.items():
            kind = "unset" if array is None else "state"
            arrays[f"{kind}/{owner}/{name}"] = np.empty(0) if array is None else array
    return arrays


def restored(server_round: int, model: Weights, arrays: Weights) -> tier.RoundState:
    """Return the state that ``flattened`` made these arrays of."""
    state = tier.RoundState(server_round, model, momentum=arrays.get("momentum"))
    state.sample_counts = dict(enumerate(map(float, arrays.get("counts", ()))))
    for key, array in arrays.items():
        kind, _, path = key.partition("/")
        if kind == "method":
            state.method[path] = array
        elif kind.startswith("group-"):
            state.group_models.setdefault(kind, {})[path] = array
        elif kind == "client":
            client, name = path.split("/", 1)
            state.clients.setdefault(int(client), {})[name] = array
        elif kind in ("state", "unset", "moments"):
            # An owner is the strategy, or a place within a tier's rule or the attacks.
            *owner, name = path.split("/", 1 if path.startswith("strategy/") else 2)
            if kind == "moments":
                state.moments.setdefault("/".join(owner), {})[name] = array
            else:
                saved = state.components.setdefault("/".join(owner), {})
                saved[name] = array if kind == "state" else None
    return state
