import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import ServerApp

from digits.task import accuracy_of, load_data, net
from fedflower.strategies import HierarchicalStrategy

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    torch.manual_seed(0)
    strategy = HierarchicalStrategy(edges=2, edge_rounds=2, min_available_nodes=config["min-nodes"])
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(net().state_dict()),
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
        num_rounds=config["num-server-rounds"],
        evaluate_fn=lambda _, arrays: MetricRecord({"accuracy": accuracy_of(arrays, *load_data())}),
    )
    last = config["num-server-rounds"]
    metrics = [
        result.train_metrics_clientapp[last]["train_loss"],
        result.evaluate_metrics_clientapp[last]["eval_acc"],
        result.evaluate_metrics_serverapp[last]["accuracy"],
    ]
    np.savez(config["out"], *result.arrays.to_numpy_ndarrays(), metrics=metrics)
