"""The cloud as a ServerApp on Flower's SuperLink, where edges are groups of SuperNodes."""

from collections.abc import Callable

from flwr.serverapp import Grid

from fedflower.client.run_spec import attached
from fedflower.deployment import discovery
from fedflower.deployment.cloud import Cloud
from fedflower.errors import InputError
from fedflower.runs.deployment import Deployment, Registration
from fedflower.runs.result import Run


def run_on_superlink(cloud: Cloud, grid: Grid, say: Callable[[str], None]) -> Run:
    """Ask each SuperNode for its id, its edge and its size, and train with them."""
    settings, heard = cloud.settings, dict[int, Registration]()
    unfit: dict[int, str] = {}

    def missing() -> list[str]:
        fresh = sorted(set(grid.get_node_ids()) - heard.keys() - unfit.keys())
        informed = attached(grid, cloud.run_spec)
        for node, answer in discovery.ask(
            informed, fresh, settings.deadline, lambda _: None
        ).items():
            if (
                isinstance(answer, str)
                or len(answer) != 1
                or (answer[0].id or 0) >= settings.clients
            ):
                reason = answer if isinstance(answer, str) else "its id is not one of this run's"
                unfit[node] = f"SuperNode {node} cannot take part: {reason}"
                say(unfit[node])
            else:
                heard[node] = answer[0]
        absent = settings.clients - len(heard)
        if absent > 0 and len(unfit) >= absent:  # nobody else is to be expected
            raise InputError(next(iter(unfit.values())))
        return [f"{absent} more SuperNode(s), as clients = {settings.clients}"] * (absent > 0)

    discovery.require_all(missing, settings.deadline, say)
    nodes = _by_client_id(heard, settings.clients)
    shares = cloud.server.experiment.sizes
    registrations = [
        Registration(k, heard[n].edge, heard[n].size or shares[k]) for k, n in enumerate(nodes)
    ]
    return cloud.train(grid, cloud.saved or Deployment(registrations, real_edges=False), nodes)


def _by_client_id(heard: dict[int, Registration], clients: int) -> list[int]:
    """Return each client's node. Nodes that state no id take the free ones, in order."""
    stated: dict[int, int] = {}
    for node, client in heard.items():
        if client.id is not None and (other := stated.setdefault(client.id, node)) != node:
            raise InputError(f"SuperNodes {other} and {node} both have partition-id={client.id}.")
    others = iter(sorted(heard.keys() - stated.values()))
    return [stated[k] if k in stated else next(others) for k in range(clients)]
