"""``fedflower evaluate``."""

import click

from fedflower.cli.options import model_flags, setting_flags
from fedflower.core.class_metrics import shown_accuracy, shown_means
from fedflower.core.files import Record, to_json
from fedflower.core.tables import print_table
from fedflower.errors import plain

SAMPLED = (
    "These are not the clients' own images: each row is a slice of the shared {split} split, "
    "sampled to have that client's mix of classes."
)


@click.command()
@click.argument("folder", metavar="RUN")
@click.option("--dataset", metavar="TEXT", help="Data to evaluate on; unset: the run's own.")
@setting_flags(["labels", "damaged", "data-dir", "layout", "pixel-range"], defaults=False)
@model_flags
@click.option("--test", is_flag=True, help="Use the test split of a run that has a validation one.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
def evaluate(
    folder: str, server_round: int | None, device: str, test: bool, as_json: bool, **data: object
) -> None:
    """Evaluate a run's model: overall, for each class and for each client."""
    from fedflower.experiment import evaluation  # torch would slow down --help
    from fedflower.runs.model import SavedModel

    result = evaluation.evaluate(SavedModel(folder, server_round, device), data, on_test=test)
    for note in result["notes"]:
        click.echo(f"Warning: {plain(note)}", err=True)
    if as_json:
        click.echo(to_json(result, indent=2).decode(), nl=False)
        return
    click.echo(
        f"Round {result['round']}: accuracy {_shown(result)}, loss {result['loss']:.4f}, "
        f"on the {result['split']} images of {plain(result['dataset'])}\n{shown_means(result)}"
    )
    rows = [
        [name, _percent(each["precision"]), _percent(each["f1"]), _shown(each)]
        for name, each in result["classes"].items()
    ]
    print_table(["class", "precision", "F1", "recall"], rows)
    if clients := result["clients"]:
        print_table(["client", "accuracy"], [[name, _shown(clients[name])] for name in clients])
    if result["clients"] and result["client_images"] == "sampled":
        click.echo(SAMPLED.format_map(result))


def _shown(result: Record) -> str:
    return shown_accuracy(result["accuracy"], result["examples"]) if result["examples"] else "-"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
