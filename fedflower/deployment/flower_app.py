"""A user's Flower app: loading it at a node, and reading its run config and node config."""

import re
import sys
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fedflower.config.resolution import read_toml
from fedflower.config.settings import Value
from fedflower.core.files import absolute
from fedflower.core.import_paths import is_plugin, pinned
from fedflower.core.plugins import load
from fedflower.engines.internals import flower_apps
from fedflower.errors import choose_from, setting_error

App = TypeVar("App")
# A value is quoted, or else reaches to the next KEY=.
PAIR = re.compile(r"""\s*([^\s=]+)\s*=\s*('[^']*'|"[^"]*"|.*?)(?=\s+[^\s=]+\s*=|\s*$)""")


@dataclass(frozen=True)
class FlowerApp:
    """An app's folder with its ``pyproject.toml``, or one component as ``MODULE:NAME``."""

    given: str
    name: str | None = None
    components: dict[str, str] | None = None
    defaults: flower_apps.RunConfig | None = None

    @classmethod
    def find(cls, given: str) -> "FlowerApp":
        """Read what ``--app`` names. No code runs yet."""
        if not (folder := absolute(given)).is_dir():
            if not is_plugin(given):
                advice = "give a Flower app's folder, or write MODULE:NAME or FILE.py:NAME."
                raise setting_error("app", given, advice)
            return cls(given)
        project: Any = read_toml(folder / "pyproject.toml", "app")
        try:
            app = project["tool"]["flwr"]["app"]
            components = {key: str(app["components"][key]) for key in ("serverapp", "clientapp")}
            defaults = flower_apps.flattened(app.get("config", {}))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            advice = (
                "its pyproject.toml needs serverapp and clientapp in [tool.flwr.app.components]"
            )
            raise setting_error(
                "app", given, f"{advice}, and plain values as config ({error})."
            ) from None
        return cls(str(folder), project.get("project", {}).get("name"), components, defaults)

    def load(self, kind: type[App]) -> App:
        """Import the ServerApp or the ClientApp."""
        spec = pinned(self.given)
        if self.components:
            sys.path.insert(0, str(Path(self.given)))  # as Flower does
            spec = self.components[kind.__name__.lower()]
        plugin = load("app", spec)
        if not isinstance(plugin.target, kind):
            raise plugin.refusal(
                f"it is a {type(plugin.target).__name__}, not a Flower {kind.__name__}."
            )
        return plugin.target

    def run_config(self, given: Sequence[str]) -> flower_apps.RunConfig:
        """Return the app's run config, with the values of ``--run-config``."""
        try:
            pairs = [pair for each in given for pair in flower_apps.overrides_of(each).items()]
        except Exception as error:  # of click, TOML and the file system
            raise setting_error("run-config", " ".join(given), str(error)) from None
        overrides = _without_conflicts("run-config", pairs)
        if given and not overrides:
            raise setting_error(
                "run-config", " ".join(given), "write it as KEY=VALUE, or FILE.toml."
            )
        known = overrides if self.defaults is None else self.defaults
        for key in sorted(overrides.keys() - known.keys()):
            raise setting_error(
                "run-config", key, f"the app has no such key; {choose_from(key, known)}"
            )
        return known | overrides


def node_config_of(given: Sequence[str]) -> dict[str, Value]:
    """Read the values of ``--node-config`` as a SuperNode does, though text needs no quotes."""
    return _without_conflicts("node-config", (pair for text in given for pair in _pairs_in(text)))


def _pairs_in(text: str) -> Iterator[tuple[str, Value]]:
    if text.endswith(".toml") and "=" not in text:
        try:
            yield from flower_apps.flattened(read_toml(absolute(text), "node-config")).items()
        except ValueError as error:
            raise setting_error("node-config", text, str(error)) from None
        return
    if not PAIR.match(text):
        raise setting_error("node-config", text, "write it as KEY=VALUE, or FILE.toml.")
    for key, written in PAIR.findall(text):
        try:
            value = tomllib.loads(f"value = {written}")["value"]
        except tomllib.TOMLDecodeError:
            if re.search(r"""^['"]|[,;]([\w.-]+=|$)""", written):
                advice = "put a space between pairs, and quotes on both sides of a text."
                raise setting_error("node-config", text, advice) from None
            value = written
        yield key, value if isinstance(value, Value) else written


def _without_conflicts(flag: str, pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    config: dict[str, Value] = {}
    for key, value in pairs:
        if config.setdefault(key, value) != value:
            raise setting_error(flag, key, f"it is given as {config[key]!r} and as {value!r}.")
    return config
