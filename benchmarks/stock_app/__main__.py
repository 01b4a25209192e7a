"""``python -m stock_app JSON``, where the JSON holds the fields of ``Config``."""

import json
import sys

from flwr.simulation import run_simulation

from stock_app.client_app import app
from stock_app.server_app import Config, server_app

config = Config(**json.loads(sys.argv[1]))
run_simulation(
    server_app(config),
    app,
    config.clients,
    backend_config={
        "init_args": {"address": "local", "num_cpus": config.workers, "num_gpus": 0},
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
    },
)
