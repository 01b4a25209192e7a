"""Running where Ray is not installed. Flower brings none on some Pythons."""

import importlib.util
from collections.abc import Callable, Collection

from fedflower.config.settings import Settings
from fedflower.errors import setting_error

NO_RAY = "Ray is not installed (Flower brings none on Python 3.15, or on Windows from 3.13)"


def with_available_engine(
    settings: Settings, warn: Callable[[str], None], stated: Collection[str] | None = None
) -> Settings:
    """Return the settings, on the in-process engine if Ray is absent and was not asked for.

    ``stated`` are the keys that a resume changes; in its settings, all count as given.
    """
    if settings.engine != "simulation" or _has_ray():
        return settings
    if address := settings.cluster_address:
        advice = f"{NO_RAY}. Install the cluster's Ray, or use 'local' to run on this machine."
        raise setting_error("ray-address", address, advice)
    if "engine" in (settings.given if stated is None else stated):
        advice = f"{NO_RAY}. Use engine = 'in-process', which gives the same model, or install Ray."
        raise setting_error("engine", settings.engine, advice)
    warn("Ray is not installed, so clients train one after another, on the in-process engine")
    return settings.changed({"engine": "in-process"})


def _has_ray() -> bool:
    spec = importlib.util.find_spec("ray")
    return bool(spec and spec.origin)  # any folder called ray has a spec, but no origin
