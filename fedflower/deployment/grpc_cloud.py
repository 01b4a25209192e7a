"""``fedflower cloud``: one of fedflower's own runs, over gRPC."""

from collections.abc import Callable

from fedflower.callbacks.diagnostics import chosen_diagnostics
from fedflower.deployment.cloud import Cloud
from fedflower.deployment.grpc_nodes import Admission, listening
from fedflower.runs.result import Run


def serve_cloud(cloud: Cloud, address: str, certs: str | None, say: Callable[[str], None]) -> Run:
    """Listen, train with whoever is there, and say goodbye."""
    settings, saved = cloud.settings, cloud.saved
    admission = Admission(settings.client_limits[1], settings.edges, _why_no_real_edges(cloud))
    admission.real_edges = saved.real_edges if saved else None
    with listening(
        address, certs, admission, cloud.attached, say, cloud.status, cloud.planned_edge
    ) as nodes:
        run = cloud.train(nodes.grid, nodes, say, address, certs)
        nodes.linger(cloud.present)
        return run


def _why_no_real_edges(cloud: Cloud) -> str | None:
    if cloud.server.driver.plugin or cloud.server.driver.kind != "hierarchical":
        return "with the cloud's strategy, clients dial the cloud itself"
    if set(chosen_diagnostics(cloud.settings)) != {"none"}:
        return "the cloud's diagnostics need clients' updates, which an edge keeps to itself"
    return None
