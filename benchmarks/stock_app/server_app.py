"""The server: FedAvg, and under ``alternate`` some steps on its own labels after each round."""

from collections.abc import Iterable
from dataclasses import dataclass

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

from stock_app import task


@dataclass(frozen=True)
class Config:
    """The run, under the names of fedflower's settings. ``data`` is a file from speed.py."""

    data: str
    method: str
    clients: int
    fraction_train: float
    rounds: int
    local_steps: int
    pretrain_steps: int
    server_steps: int
    workers: int


class Averaging(FedAvg):
    """FedAvg, whose average the server fine-tunes if it holds labels."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.fraction_train, 0.0, min_available_nodes=config.clients)
        self._config = config

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Average, then train. A client's error ends the run, which would else seem faster."""
        config, replies = self._config, list(replies)
        if errors := [reply.error.reason for reply in replies if reply.has_error()]:
            raise RuntimeError(errors[0])
        arrays, metrics = super().aggregate_train(server_round, replies)
        if arrays is None or config.method == "supervised":
            return arrays, metrics
        model, steps = _model_of(arrays), config.server_steps
        batches = task.shuffled(task.load(config.data, "server", task.STRONG), steps)
        task.train(model, batches, task.cosine(server_round, config.rounds, steps))
        return ArrayRecord(model.state_dict()), metrics


def server_app(config: Config) -> ServerApp:
    """Return the app for a run, since ``run_simulation`` passes on no run-config."""
    app = ServerApp()

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if not server_round:  # fedflower does not evaluate the first model either
            return None
        accuracy = task.accuracy(_model_of(arrays), task.load(config.data, "test", task.PLAIN))
        print(f"round {server_round}/{config.rounds}: accuracy {accuracy:.1%}")
        return MetricRecord({"accuracy": accuracy})

    @app.main()
    def main(grid: Grid, _context: Context) -> None:
        model, supervised = task.new_model(), config.method == "supervised"
        if not supervised:
            labelled = task.load(config.data, "server", task.STRONG)
            task.train(model, task.shuffled(labelled, config.pretrain_steps), lambda _: 0.1)
        for_clients = ConfigRecord({"data": config.data, "supervised": supervised})
        for_clients.update({"rounds": config.rounds, "steps": config.local_steps})
        arrays = ArrayRecord(model.state_dict())
        Averaging(config).start(
            grid, arrays, config.rounds, train_config=for_clients, evaluate_fn=evaluate
        )

    return app


def _model_of(arrays: ArrayRecord) -> nn.Module:
    model = task.new_model()
    model.load_state_dict(arrays.to_torch_state_dict())
    return model
