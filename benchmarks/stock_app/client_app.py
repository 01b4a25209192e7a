"""A client: it trains on its labels, or on the received model's confident pseudo-labels."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from stock_app import task

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train on this node's partition."""
    config = message.content.config_records["config"]
    server_round, rounds, steps = (int(str(config[k])) for k in ("server-round", "rounds", "steps"))
    model = task.new_model()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    name = f"client-{context.node_config['partition-id']}"
    data = task.load(str(config["data"]), name, task.WEAK)
    if config["supervised"]:
        batches, examples = task.shuffled(data, steps), len(data)
    else:
        batches, examples = task.pseudo_labelled(model, data, steps)
    task.train(model, batches, task.cosine(server_round, rounds, steps))
    metrics = MetricRecord({"num-examples": examples})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
