"""``fedflower report``."""

from pathlib import Path

import click

from fedflower.cli.outputs import output_path, write_output
from fedflower.core import files
from fedflower.errors import plain
from fedflower.runs.contents import CONFIG, REPORT
from fedflower.runs.result import Run
from fedflower.sweeps.running import CSV, LOGS, MARKDOWN, PLOT

COMPARISON = "comparison.html"


@click.command()
@click.argument("folders", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", metavar="FILE.html", help=f"Page; unset: RUN/{REPORT} or {COMPARISON}.")
def report(folders: tuple[str, ...], out: str | None) -> None:
    """Write a run's report, finished or not; or a page that compares several runs.

    A sweep's folder stands for all its runs.
    """
    paths = [run for folder in folders for run in _runs_in(files.absolute(folder))]
    runs = list({run.path.resolve(): run for run in map(Run.load, paths or folders)}.values())
    is_in_run = not out and len(runs) == 1
    target = runs[0].path / REPORT if is_in_run else output_path(out or COMPARISON, ".html", ".htm")
    from fedflower.runs.report.pages import page_for  # matplotlib takes a second

    write_output(target, page_for(runs), in_run_folder=is_in_run)
    click.echo(plain(target))


def _runs_in(path: Path) -> list[Path]:
    """Return a run's folder, or a sweep's run folders. A sweep's own outputs give none."""
    if (path / CONFIG).exists():
        return [path]
    if path.name in (LOGS, CSV, MARKDOWN, PLOT):
        return []
    return sorted(config.parent for config in path.glob(f"*/{CONFIG}")) or [path]
