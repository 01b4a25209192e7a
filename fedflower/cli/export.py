"""``fedflower export``."""

import click

from fedflower.cli.options import round_flag
from fedflower.cli.outputs import output_path, write_output
from fedflower.core.files import absolute
from fedflower.errors import plain


@click.command()
@click.argument("folder", metavar="RUN")
@click.option("--out", metavar="FILE.onnx", help="The file to write; unset: RUN/model.onnx.")
@round_flag
def export(folder: str, out: str | None, server_round: int | None) -> None:
    """Write a run's model as an ONNX file, with its normalisation.

    The input, images, is float32 from 0 to 1 of shape (N, C, H, W); the output is probabilities,
    and then novelty if the model has that score. The file's metadata has the classes, and says
    how to resize an image.
    """
    target = output_path(out, ".onnx") if out else absolute(folder) / "model.onnx"
    from fedflower.runs import onnx_export  # torch would slow down --help
    from fedflower.runs.model import SavedModel

    onnx_export.require_packages()
    saved = SavedModel(folder, server_round, "cpu")
    write_output(target, onnx_export.to_onnx(saved), in_run_folder=not out)
    click.echo(
        f"Wrote {plain(target)}: images of (N, {', '.join(map(str, saved.shape))}) from 0 to 1, "
        f"with resize = {saved.settings.resize}, to {len(saved.classes)} probabilities"
        + (" and a novelty" if saved.has_novelty else "")
    )
