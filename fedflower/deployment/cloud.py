"""What the cloud of a deployment does by either route: check, brief its nodes, and run."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from flwr.serverapp import Grid

from fedflower.callbacks.console import Display
from fedflower.client import run_spec
from fedflower.client.deployed import digest_of
from fedflower.config.resolution import normalise, resolve, resumed_settings
from fedflower.config.settings import Settings
from fedflower.errors import wrong
from fedflower.runs.deployment import Deployment
from fedflower.runs.folder import require_empty
from fedflower.runs.result import CONFIG, Run
from fedflower.server.loop import Runner


class Cloud:
    """A new deployed run; or, where ``out`` holds one, the rest of that."""

    def __init__(
        self, given: Mapping[str, object], config: str | Path | None, display: Display
    ) -> None:
        settings = resolve(given, config)
        out = Path(settings.out) if settings.out else None
        self.saved = Deployment.load(out) if out and (out / CONFIG).exists() else None
        self._resumed = out if self.saved else None
        if self._resumed:
            stated = settings.model_dump(by_alias=True, exclude_unset=True, exclude={"out"})
            settings = resumed_settings(self._resumed, normalise(stated), repeats_allowed=True)
        elif out and out.is_dir():
            require_empty(out)  # now, and not once everybody has joined
        _require_real(settings)
        self.runner = Runner(settings, display, deployed=True)
        self.settings, data = self.runner.settings, self.runner.experiment.dataset
        if not self.runner.experiment.clients_train:
            raise wrong("method", settings.method, "it needs no clients; use fedflower run.")
        self.brief = run_spec.Brief(
            settings=run_spec.public_settings(self.settings),
            classes=data.classes,
            shape=data.shape,
            mean=data.mean,
            std=data.std,
            mirror=data.mirror,
            data="" if self.settings.own_data else data.fingerprint,
            arrays=digest_of(self.runner.server.weights()),
            buffers=tuple(sorted(self.runner.server.buffers)),
        )

    def is_finished(self) -> bool:
        """Tell whether the run that is resumed has had all its rounds."""
        return bool(self._resumed and len(Run.load(self._resumed).metrics) >= self.settings.rounds)

    def train(self, grid: Grid, deployment: Deployment, nodes: list[int]) -> Run:
        """Run the rounds with these members, each of which is played by one of ``nodes``."""
        self.runner.enrol(deployment, nodes)
        engine = contextlib.nullcontext(run_spec.briefing(grid, self.brief))
        if self._resumed:
            return self.runner.resume(engine, self._resumed)
        return self.runner.start(engine)


def _require_real(settings: Settings) -> None:
    values = settings.as_config()
    for key in ("attack", "fraction-dropouts", "fraction-stragglers", "ray-address"):
        if values[key] not in ("none", "", 0):
            raise wrong(key, values[key], "this is for simulation; leave it out of a deployment.")
