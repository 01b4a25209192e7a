"""The callback that checks and keeps the sites' replies to a deployment's closing message."""

from collections.abc import Callable

from fedflower.client import closing
from fedflower.runs.result import Run
from fedflower.runs.sites import Figures, Sites, why_withheld
from fedflower.server.callback import Callback
from fedflower.server.setup import Server


class SiteRecords(Callback):
    """Writes ``sites.json``. Under privacy, even who replied stays out of it."""

    def __init__(self, server: Server, warn: Callable[[str], None]) -> None:
        self._server, self._warn = server, warn

    def on_run_start(self, run: Run) -> None:
        self._folder = run.path

    def on_closing_replies(self, replies: closing.Replies) -> None:
        server, experiment = self._server, self._server.experiment
        if not experiment.deployment:
            return
        absent = {each.id: "it was away or busy" for each in experiment.deployment.members}
        sites = Sites(round=server.state.round)
        for number, reply in sorted({**absent, **replies}.items()):
            name = f"client-{number}"
            if isinstance(reply, str):
                self._warn(f"{name} may not have the final model: {reply}")
                sites.missed[name] = reply
            elif text := closing.figures_in(reply):
                if figures := Figures.checked(text, len(experiment.dataset.classes)):
                    sites.figures[name] = figures
                else:
                    self._warn(f"{name} sent impossible figures, which are left out")
        if why_withheld(server.settings.as_config()):
            sites = Sites(round=sites.round)
        sites.save(self._folder)
