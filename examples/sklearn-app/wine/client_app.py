"""The ClientApp. It knows nothing of edges."""

import warnings

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from .task import load_partition, model_from

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Take a few steps on this client's rows."""
    rows, _, labels, _ = load_partition(*_place(context))
    epochs = int(context.run_config["local-epochs"])
    with warnings.catch_warnings(action="ignore"):  # that so few steps do not converge
        model = model_from(message.content.array_records["arrays"], epochs).fit(rows, labels)
    metrics = MetricRecord({"num-examples": len(rows), "accuracy": model.score(rows, labels)})
    arrays = ArrayRecord([model.coef_, model.intercept_])
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Evaluate on this client's test rows."""
    _, rows, _, labels = load_partition(*_place(context))
    accuracy = model_from(message.content.array_records["arrays"]).score(rows, labels)
    metrics = MetricRecord({"num-examples": len(rows), "accuracy": accuracy})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def _place(context: Context) -> tuple[int, int]:
    return int(context.node_config["partition-id"]), int(context.node_config["num-partitions"])
