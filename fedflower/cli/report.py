"""``fedflower report``."""

import click

from fedflower.errors import plain, wrong
from fedflower.runs import files
from fedflower.runs.result import REPORT, Run

COMPARISON = "comparison.html"


@click.command()
@click.argument("folders", metavar="RUN...", nargs=-1, required=True)
@click.option("--out", metavar="FILE.html", help=f"Not RUN/{REPORT}, or {COMPARISON} for several.")
def report(folders: tuple[str, ...], out: str | None) -> None:
    """Write a run's report, finished or not; or a page that compares several runs."""
    runs = list({run.path.resolve(): run for run in map(Run.load, folders)}.values())
    target = files.absolute(out or (runs[0].path / REPORT if len(runs) == 1 else COMPARISON))
    if target.suffix.lower() not in (".html", ".htm"):
        raise wrong("out", out, "give a file that ends in .html.")
    from fedflower.runs.report.pages import page_for  # matplotlib takes a second

    page = page_for(runs)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        files.replace(target, page)
    except OSError as error:
        raise wrong("out", str(target), f"cannot write it ({error.strerror}).") from None
    click.echo(plain(target))
