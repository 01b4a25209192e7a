"""``fedflower evaluate``."""

import click

from fedflower.cli.options import model_flags, setting_flags
from fedflower.cli.tables import print_table
from fedflower.core.files import to_json


@click.command()
@click.argument("folder", metavar="RUN")
@click.option("--dataset", metavar="TEXT", help="Data to evaluate on; unset: the run's own.")
@setting_flags(["data-dir", "layout"], defaults=False)
@model_flags
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
def evaluate(
    folder: str, server_round: int | None, device: str, as_json: bool, **data: object
) -> None:
    """Evaluate a run's model: overall, for each class and for each client."""
    from fedflower.experiment.inference import Trained  # torch would slow down --help

    result = Trained(folder, server_round, device).evaluate(data)
    if repeated := result["also_in_training"]:
        click.echo(
            f"Warning: {repeated:,} of these {result['examples']:,} images are also in the run's "
            "training data, so the accuracy may be too high.",
            err=True,
        )
    if as_json:
        click.echo(to_json(result, indent=2).decode(), nl=False)
        return
    click.echo(
        f"Round {result['round']}: accuracy {result['accuracy']:.2%}, loss {result['loss']:.4f}, "
        f"on {result['examples']:,} {result['split']} images of {result['dataset']}"
    )
    for title, group in (("class", "classes"), ("client", "clients")):
        rows = [
            [name, f"{each['accuracy']:.2%}" if each["examples"] else "-", each["examples"]]
            for name, each in result[group].items()
        ]
        if rows:
            print_table([title, "accuracy", "images"], rows)
