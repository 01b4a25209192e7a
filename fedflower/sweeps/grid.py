"""Reading a sweep file: settings, of which a list is an axis, and ``[cases.NAME]`` tables."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedflower.config import defaults
from fedflower.config.resolution import normalise, read_toml, resolve
from fedflower.config.settings import Settings, Tag, overlay, tagged
from fedflower.errors import InputError, setting_error
from fedflower.sweeps import inputs

CASE, MOST_CELLS, LONGEST_NAME = "case", 10_000, 80
# These say where a cell runs and not what it learns, so changing them repeats nothing.
INCIDENTAL = {*tagged(Tag.RESUMABLE), "keep-checkpoints"}
INCIDENTAL -= {"rounds", "dataset", "labels", "precision", "callbacks"}


@dataclass(frozen=True)
class Cell:
    """One run. ``row`` has its value on each axis but the seed's.

    ``varied`` are the settings that are not the same in all cells of the sweep.
    """

    row: dict[str, object]
    given: dict[str, object]
    varied: frozenset[str] = frozenset()

    def settings(self) -> Settings:
        """Return the settings, or raise ``InputError``."""
        return resolve(self.given)

    @property
    def label(self) -> str:
        """The values that distinguish this cell from the others."""
        return label_of(self.row | {"seed": self.given.get("seed", 0)})

    def folder(self, out: Path) -> Path:
        """Return the folder of its run on today's data, which is a new one if there is none.

        The name ends in a digest of the settings and of the files that they name.
        """
        settings = self.settings()
        values, keys = settings.as_config(), settings.given | defaults.for_settings(settings.given)
        learnt: dict[str, object] = {"seed": 0}
        learnt |= {key: values[key] for key in keys.keys() - (INCIDENTAL - self.varied)}
        learnt |= inputs.digests(settings, learnt)
        digest = hashlib.sha256(json.dumps(learnt, sort_keys=True).encode()).hexdigest()[:10]
        earlier = sorted(out.glob(f"*-{digest}"), reverse=True)
        for folder in earlier:
            if inputs.has_same_data(folder, settings):
                return folder
        name = re.sub(r"[^a-z0-9.]+", "-", self.label.lower())[-LONGEST_NAME:].strip("-.")
        folder, version = out / f"{name}-{digest}", 1
        while folder in earlier:
            version += 1
            folder = out / f"{name}-v{version}-{digest}"
        return folder


def label_of(row: Mapping[str, object]) -> str:
    """Return a row's values in words."""
    return ", ".join(str(v) if key == CASE else f"{key}={v}" for key, v in row.items())


def read_sweep(path: Path, flags: Mapping[str, object]) -> tuple[list[Cell], str | None]:
    """Return a file's cells, one seed after another, and its ``out``. ``flags`` win over it."""
    values = read_toml(path, "sweep")
    cases = values.pop("cases", {"": {}})
    if not (isinstance(cases, dict) and cases and all(isinstance(c, dict) for c in cases.values())):
        raise InputError(f"{path}: write each case as a table, like [cases.baseline].")
    try:
        shared, last = _layer(values), normalise(flags)
        out = shared.pop("out", None)
        merged, count = {}, 0
        for name, case in cases.items():
            merged[name] = _over(_over(shared, _layer(case)), last)
            count += math.prod(len(x) for x in merged[name].values() if isinstance(x, list))
            _require_few(count)
        cells = [cell for name, case in merged.items() for cell in _cells(name, case)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    keys = {key for cell in cells for key in cell.given}
    varied = frozenset(key for key in keys if len({str(c.given.get(key)) for c in cells}) > 1)
    cells = [Cell(cell.row, cell.given, varied) for cell in cells]
    seeds = dict.fromkeys(cell.given.get("seed") for cell in cells)
    place = {seed: number for number, seed in enumerate(seeds)}
    return sorted(cells, key=lambda c: place[c.given.get("seed")]), str(out) if out else None


def _require_few(cells: int) -> None:
    if cells > MOST_CELLS:
        raise InputError(f"it has {cells:,} cells or more; the limit is {MOST_CELLS:,}.")


def _layer(values: Mapping[str, object]) -> dict[str, object]:
    if "seeds" in values and "seed" in values:
        raise InputError("give seed or seeds, not both.")
    if not isinstance(values.get("seeds", []), list):
        raise setting_error("seeds", values["seeds"], "list them, as in [0, 1, 2].")
    return normalise({"seed" if key == "seeds" else key: value for key, value in values.items()})


def _over(lower: dict[str, object], upper: dict[str, object]) -> dict[str, object]:
    """Return two layers of a sweep as one. The presets of both hold, on each axis of presets."""
    merged = overlay(lower, upper)
    if "preset" in lower and "preset" in upper:
        axes = [x if isinstance(x, list) else [x] for x in (lower["preset"], upper["preset"])]
        _require_few(math.prod(map(len, axes)))
        joined = [f"{first}+{second}" for first, second in itertools.product(*axes)]
        merged["preset"] = joined[0] if len(joined) == 1 else joined
    return merged


def _cells(case: str, values: dict[str, object]) -> Iterator[Cell]:
    if "out" in values:
        raise setting_error(
            "out", values["out"], "it belongs at the top of the file, for the whole sweep."
        )
    axes = {key: value for key, value in values.items() if isinstance(value, list)}
    for key, axis in axes.items():
        if not axis:
            raise setting_error(key, axis, "an axis is a list of one or more plain values.")
        if len(set(axis)) < len(axis):
            raise setting_error(key, axis, "a value stands twice.")
    for point in itertools.product(*axes.values()):
        chosen = dict(zip(axes, point, strict=True))
        row = ({CASE: case} if case else {}) | {k: v for k, v in chosen.items() if k != "seed"}
        yield Cell(row, values | chosen)
