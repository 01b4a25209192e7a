"""The callback that writes ``report.html``."""

from collections.abc import Callable
from dataclasses import dataclass

from fedflower.core import files
from fedflower.runs.folder import RunFolder
from fedflower.runs.result import REPORT, Run
from fedflower.server.callback import Callback


@dataclass
class Report(Callback):
    """Reports on a run that has completed or failed. An interrupted one must end at once."""

    warn: Callable[[str], None]

    def on_run_end(self, run: Run) -> None:
        if run.summary["status"] == "interrupted" or not RunFolder(run.path).has_begun():
            return
        try:
            from fedflower.runs.report.pages import page_for  # matplotlib takes a second

            files.replace(run.path / REPORT, page_for([run]))
        except Exception as error:  # the run's result stands without its picture
            self.warn(f"no report was written ({error}); fedflower report tries again")
