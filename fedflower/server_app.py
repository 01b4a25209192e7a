"""Flower's entry point for the server, which ``flwr run`` starts."""

import contextlib

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedflower.callbacks.console import Display
from fedflower.config.resolution import resolve
from fedflower.deployment.cloud import Cloud
from fedflower.deployment.superlink import run_on_superlink
from fedflower.errors import FedflowerError, InputError
from fedflower.server.loop import Runner
from fedflower.strategies import enrolment

NODE_SECONDS = 5.0  # simulated SuperNodes all register at once
SIMULATED = ("InMemoryGrid", "InProcessGrid")  # the first is Flower's, and private

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the experiment that the run-config describes, on the federation's nodes."""
    display = Display(engine="flwr run")
    try:
        if type(grid).__name__ not in SIMULATED:
            run_on_superlink(Cloud(context.run_config, None, display), grid, display.say)
            return
        runner = Runner(resolve(context.run_config), display)
        if runner.experiment.clients_train:
            _require_nodes(grid, runner.settings.clients)
        runner.start(contextlib.nullcontext(grid))
    except FedflowerError as error:
        display.error(str(error))  # Flower would bury it under a traceback
        raise


def _require_nodes(grid: Grid, clients: int) -> None:
    nodes = len(enrolment.wait_for_nodes(grid, lambda nodes: len(nodes) >= clients, NODE_SECONDS))
    if nodes < clients:
        raise InputError(
            f"clients = {clients}, but the federation has {nodes} SuperNodes. Add to flwr run: "
            f'--federation-config "num-supernodes={clients} client-resources-num-cpus=1"'
        )
