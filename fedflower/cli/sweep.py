"""``fedflower sweep``."""

from pathlib import Path

import click

from fedflower.cli.options import PASS_UNKNOWN, with_unknown
from fedflower.cli.outputs import (
    is_recorded,
    output_path,
    set_aside,
    warn,
    write_output,
)
from fedflower.core import files
from fedflower.core.tables import print_table
from fedflower.engines.fallback import with_available_engine
from fedflower.errors import InputError, RunError, plain, setting_error, timed
from fedflower.sweeps import results
from fedflower.sweeps.grid import Cell, read_sweep
from fedflower.sweeps.markdown import as_markdown
from fedflower.sweeps.running import CSV, LOGS, MARKDOWN, PLOT, run_cells

MAX_JOBS = 1024


@click.command(context_settings=PASS_UNKNOWN, options_metavar="FILE [OPTIONS] [--SETTING VALUE]...")
@click.option("--out", metavar="DIR", help="Output folder; unset: runs/ plus FILE's name.")
@click.option(
    "--jobs", type=click.IntRange(1, MAX_JOBS), default=1, metavar="N", help="Parallel runs."
)
@click.pass_context
def sweep(context: click.Context, /, out: str | None, jobs: int) -> None:
    """Run a grid of settings and seeds, and give the mean and spread over the seeds.

    FILE is a TOML file of settings in which a list is an axis, like seeds = [0, 1, 2]. Run the
    same command again to go on: runs that finished on the same data are skipped, and the
    others resumed.
    """
    named: list[str] = []
    flags = with_unknown({}, context.args, named)
    if len(named) != 1:
        raise InputError("name one sweep file: fedflower sweep FILE")
    cells, out_in_file = read_sweep(files.absolute(named[0]), flags)
    _require_a_valid_cell(cells)
    folder = files.absolute(out or out_in_file or Path("runs", Path(named[0]).stem))
    try:
        for path in (folder / CSV, folder / MARKDOWN, folder / PLOT):
            if is_recorded(path) or not (folder / LOGS).is_dir():  # else it is set aside, below
                output_path(str(path), path.suffix)
        files.make_folder(folder / LOGS)
        with files.locked(folder, wait=False):
            outcomes = run_cells(cells, folder, jobs, lambda text: click.echo(timed(text)))
            rows = results.rows_of(outcomes)
            print_table(*results.table(rows))
            writers = {CSV: results.as_csv, MARKDOWN: as_markdown, PLOT: results.as_plot}
            for name, writer in writers.items():
                set_aside(folder / name)
                write_output(folder / name, writer(rows))
    except OSError as error:
        raise setting_error("out", str(folder), f"cannot write there ({error.strerror}).") from None
    except KeyboardInterrupt:
        click.echo("Sweep interrupted. The same command goes on with it.", err=True)
        raise
    click.echo(f"\n{CSV}, {MARKDOWN} and {PLOT} are in {plain(folder)}")
    if failed := sum(row.failed for row in rows):
        raise RunError(f"{failed} of {len(cells)} runs failed; see {folder / LOGS}.")


def _require_a_valid_cell(cells: list[Cell]) -> None:
    """Refuse the sweep if no cell has valid settings. Otherwise, invalid cells fail alone."""
    first = None
    for cell in cells:
        try:
            with_available_engine(cell.settings(), warn)
            return
        except InputError as error:
            first = first or error
    raise InputError(str(first))
