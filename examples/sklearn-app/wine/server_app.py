"""The ServerApp."""

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedflower.strategies import HierarchicalStrategy, Median

from .task import CLASSES, FEATURES

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train, and save the weights."""
    config, nodes = context.run_config, int(context.run_config["min-nodes"])
    # The one line. Flat, it reads: strategy = FedAvg(min_available_nodes=nodes)
    strategy = HierarchicalStrategy(2, edge_rounds=2, edge_rule=Median(), min_available_nodes=nodes)
    arrays = ArrayRecord([np.zeros((CLASSES, FEATURES)), np.zeros(CLASSES)])
    result = strategy.start(grid, arrays, num_rounds=int(config["num-server-rounds"]))
    np.savez(str(config["out"]), *result.arrays.to_numpy_ndarrays())
