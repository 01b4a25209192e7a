"""``fedflower report``."""

from pathlib import Path

import click

from fedflower.cli.outputs import write_output
from fedflower.core import files
from fedflower.errors import plain, setting_error
from fedflower.runs.result import CONFIG, REPORT, Run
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
    target = files.absolute(out or (runs[0].path / REPORT if len(runs) == 1 else COMPARISON))
    if target.suffix.lower() not in (".html", ".htm"):
        raise setting_error("out", out, "give a file that ends in .html.")
    from fedflower.runs.report.pages import page_for  # matplotlib takes a second

    write_output(target, page_for(runs))
    click.echo(plain(target))


def _runs_in(path: Path) -> list[Path]:
    """Return a run's folder, or a sweep's run folders. A sweep's own outputs give none."""
    if (path / CONFIG).exists():
        return [path]
    if path.name in (LOGS, CSV, MARKDOWN, PLOT):
        return []
    return sorted(config.parent for config in path.glob(f"*/{CONFIG}")) or [path]
