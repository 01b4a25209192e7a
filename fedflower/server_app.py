"""Flower's entry point for the server, which ``flwr run`` starts."""

import contextlib

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedflower import launch
from fedflower.callbacks.terminal import Terminal
from fedflower.config.resolution import resolve
from fedflower.deployment.cloud import cloud_settings
from fedflower.deployment.superlink import run_on_superlink
from fedflower.engines.in_process import InProcessGrid
from fedflower.engines.internals.flower_messages import is_flower_simulation
from fedflower.errors import FedflowerError, InputError
from fedflower.strategies import tier

NODE_SECONDS = 5.0  # simulated SuperNodes all register at once

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the experiment that the run-config describes, on the federation's nodes."""
    terminal = Terminal()
    try:
        if not (is_flower_simulation(grid) or isinstance(grid, InProcessGrid)):
            settings, resumed = cloud_settings(resolve(context.run_config))
            run_on_superlink(launch.cloud(settings, resumed, terminal), grid, terminal.say)
            return
        launcher = launch.Launcher(resolve(context.run_config), terminal, "flwr run")
        if launcher.server.needs_clients:
            _require_nodes(grid, launcher.server.settings.clients)
        launcher.run(contextlib.nullcontext(grid))
    except FedflowerError as error:
        terminal.error(str(error))  # Flower would bury it under a traceback
        raise


def _require_nodes(grid: Grid, clients: int) -> None:
    nodes = len(tier.wait_for_nodes(grid, lambda nodes: len(nodes) >= clients, NODE_SECONDS))
    if nodes < clients:
        raise InputError(
            f"clients = {clients}, but the federation has {nodes} SuperNodes. Add to flwr run: "
            f'--federation-config "num-supernodes={clients} client-resources-num-cpus=1"'
        )
