"""``fedflower cloud --app``: somebody's own ServerApp, on real edges and clients."""

import logging
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.serverapp import ServerApp

from fedflower.client.run_spec import attached
from fedflower.config.settings import Settings
from fedflower.deployment import flower_app
from fedflower.deployment.app_grid import AppGrid
from fedflower.deployment.flower_app import AppSpec, FlowerApp
from fedflower.deployment.grpc_nodes import Admission, listening
from fedflower.deployment.membership import Membership
from fedflower.engines.grpc import protocol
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
    config, given = app.run_config(run_config), settings.model_fields_set
    server_app, (least, most) = app.load(ServerApp), settings.client_limits
    limits = (
        least if given & {"clients", "min_clients"} else 1,
        most if given & {"clients", "max_clients"} else None,
    )
    spec = AppSpec(
        run=secrets.token_hex(8),
        name=app.name,
        run_config=config,
        clients=limits[1],
        deadline=settings.deadline,
    )
    admission, status = Admission(limits[1], settings.edges if "edges" in given else None), Status()
    records = {flower_app.RECORD: spec.record()}
    with (
        listening(address, certs, admission, lambda g: attached(g, records), say, status) as nodes,
        RunFolder.create(settings.model_copy(update={"dataset": app.name or "app"})) as folder,
        status.published(folder.path),
    ):
        say(f"Waiting for clients. To see them: fedflower status {folder.path}")
        membership = Membership(nodes, limits, settings.deadline, say, status)
        try:
            membership.gather(lambda _: None)
            status.state = "running"
            grid = AppGrid(nodes, membership, status, say)
            server_app(grid, Context(protocol.RUN_ID, SERVER_NODE_ID, {}, RecordDict(), config))
        except BaseException as error:
            is_failure = isinstance(error, Exception)
            status.state, status.detail = "failed" if is_failure else "interrupted", str(error)
            if is_failure and not isinstance(error, FedflowerError):
                logging.getLogger("flwr").exception("The ServerApp raised an exception")
                raise RunError(f"the ServerApp raised {type(error).__name__}: {error}") from error
            raise
        status.state = "completed"
        say("The ServerApp has finished")
        nodes.linger(list(membership.present.values()))
        return folder.path
