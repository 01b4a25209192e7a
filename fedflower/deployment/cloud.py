"""What the cloud of a deployment does by either route: check, send the run spec, and train."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

from flwr.serverapp import Grid

from fedflower.client import run_spec
from fedflower.client.deployed import digest_of
from fedflower.config.resolution import normalise, resolve
from fedflower.config.settings import Settings
from fedflower.errors import setting_error
from fedflower.runs.deployment import Deployment
from fedflower.runs.folder import require_empty
from fedflower.runs.result import CONFIG, Run
from fedflower.runs.settings import resumed_settings
from fedflower.server.loop import Engine
from fedflower.server.setup import Server


def cloud_settings(
    given: Mapping[str, object], config: str | Path | None
) -> tuple[Settings, Path | None]:
    """Return a deployed run's settings, and the folder to resume if ``out`` holds such a run."""
    settings, resumed = resolve(given, config), None
    out = Path(settings.out) if settings.out else None
    if out and (out / CONFIG).exists() and Deployment.load(out):
        stated = settings.model_dump(by_alias=True, exclude_unset=True, exclude={"out"})
        settings, resumed = resumed_settings(out, normalise(stated), repeats_allowed=True), out
    elif out and out.is_dir():
        require_empty(out)  # now, and not once everybody has joined
    values = settings.as_config()
    for key in ("attack", "fraction-dropouts", "fraction-stragglers", "ray-address"):
        if values[key] not in ("none", "", 0):
            raise setting_error(
                key, values[key], "this is for simulation; leave it out of a deployment."
            )
    return settings, resumed


class Cloud:
    """A deployed run's server, before its nodes have registered. ``run`` trains it."""

    def __init__(self, server: Server, run: Callable[[Engine], Run], resumed: Path | None) -> None:
        self.server, self.settings, self._run, self._resumed = server, server.settings, run, resumed
        self.saved, data = Deployment.load(resumed) if resumed else None, server.experiment.dataset
        if not server.experiment.clients_train:
            raise setting_error(
                "method", self.settings.method, "it needs no clients; use fedflower run."
            )
        self.run_spec = run_spec.RunSpec(
            settings=run_spec.public_settings(self.settings),
            classes=data.classes,
            shape=data.shape,
            mean=data.mean,
            std=data.std,
            mirror=data.mirror,
            data="" if self.settings.own_data else data.fingerprint,
            arrays=digest_of(server.trainer.weights()),
            buffers=tuple(sorted(server.trainer.buffers)),
            frozen=server.trainer.learner.digest,
            pixel_range=data.pixel_range,
        )

    def is_finished(self) -> bool:
        """Tell whether the run that is resumed has had all its rounds."""
        run = Run.load(self._resumed) if self._resumed else None
        last = run.metrics[-1]["round"] if run and run.metrics else 0
        return last >= self.settings.rounds or bool(run and run.summary.get("stopped_early"))

    def train(
        self,
        grid: Grid,
        deployment: Deployment,
        nodes: list[int],
        edge_nodes: Mapping[str, int] | None = None,
    ) -> Run:
        """Run the rounds with the registered clients, whose ``nodes`` are in order of their ids."""
        self.server.register(deployment)
        self.server.connect(nodes, edge_nodes)
        return self._run(contextlib.nullcontext(run_spec.attached(grid, self.run_spec)))
