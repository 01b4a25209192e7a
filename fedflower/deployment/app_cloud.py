"""``fedflower cloud --app``: a user's ServerApp, on real edges and clients."""

import logging
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.serverapp import ServerApp

from fedflower.client.run_spec import AppSpec, NodeSpec
from fedflower.config.settings import Settings
from fedflower.deployment.app_grid import AppGrid
from fedflower.deployment.flower_app import FlowerApp
from fedflower.deployment.grpc_nodes import Admission, listening
from fedflower.deployment.membership import Membership
from fedflower.engines.internals.flower_apps import empty_run
from fedflower.engines.internals.flower_messages import SERVER_NODE_ID
from fedflower.errors import FedflowerError, RunError
from fedflower.runs.folder import RunFolder
from fedflower.runs.status import Status


def serve_app(
    app: FlowerApp,
    run_config: Sequence[str],
    settings: Settings,
    address: str,
    certs: str | None,
    say: Callable[[str], None],
) -> Path:
    """Wait for the clients, run the app's ServerApp, and return the folder of its status."""
    config, server_app = app.run_config(run_config), app.load(ServerApp)
    given, (least, most) = settings.given.keys(), settings.client_limits
    spec = NodeSpec(
        run_id=secrets.randbits(63),
        max_clients=most if given & {"clients", "max-clients"} else None,
        deadline=settings.deadline,
        app=AppSpec(name=app.name, run_config=config),
    )
    limits = least if given & {"clients", "min-clients"} else 1, spec.max_clients
    admission = Admission(spec.max_clients, settings.edges if "edges" in given else None)
    status = Status()
    with (
        listening(address, certs, spec, admission, say, status) as nodes,
        RunFolder.create(settings.changed({"dataset": app.name or "app"})) as folder,
        status.published(folder.path),
    ):
        membership = Membership(nodes, limits, settings.deadline, say, status)
        try:
            topology = membership.wait_for_start(lambda _: None, folder.path)
            status.state = "running"
            grid = AppGrid(nodes, membership, topology, status, say)
            grid.set_run(empty_run(spec.run_id))
            server_app(grid, Context(spec.run_id, SERVER_NODE_ID, {}, RecordDict(), config))
        except BaseException as error:
            is_failure = isinstance(error, Exception)
            status.state, status.detail = "failed" if is_failure else "interrupted", str(error)
            if is_failure and not isinstance(error, FedflowerError):
                logging.getLogger("flwr").exception("The ServerApp raised an exception")
                raise RunError(f"the ServerApp raised {type(error).__name__}: {error}") from error
            raise
        status.state = "completed"
        say("The ServerApp has finished")
        nodes.wait_before_shutdown(list(membership.present.values()))
        return folder.path
