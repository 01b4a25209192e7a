"""An ordinary Flower app, with no torch, that one line makes hierarchical.

    python examples/plain_flower_app.py

Six clients fit a line by gradient descent, each on its own points.
Flower and Ray start here as they come, so their own usage reports are on unless you turn them off.
"""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

import fedflower.strategies

CLIENTS = 6
client, server = ClientApp(), ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    """Take five steps towards y = 3x - 1."""
    rng = np.random.default_rng(int(context.node_config["partition-id"]))
    inputs = np.stack([rng.normal(size=50), np.ones(50)], axis=1)
    targets = inputs @ [3, -1] + rng.normal(0, 0.1, 50)
    [weights] = message.content.array_records["arrays"].to_numpy_ndarrays()
    for _ in range(5):
        weights = weights - 0.2 * inputs.T @ (inputs @ weights - targets) / len(inputs)
    metrics = MetricRecord({"num-examples": len(inputs)})
    content = RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Train for five rounds, and print the line."""
    options = {"fraction_evaluate": 0.0, "min_available_nodes": CLIENTS}
    # The one line. Flat, it reads: strategy = FedAvg(**options)
    strategy = fedflower.strategies.HierarchicalStrategy(edges=2, edge_rounds=3, **options)  # type: ignore[arg-type]
    result = strategy.start(grid, ArrayRecord([np.zeros(2)]), num_rounds=5)
    slope, intercept = result.arrays.to_numpy_ndarrays()[0]
    print(f"y = {slope:.1f} x {intercept:+.1f}")


if __name__ == "__main__":
    from flwr.simulation import run_simulation

    run_simulation(server, client, CLIENTS, backend_config={"client_resources": {"num_cpus": 1}})
