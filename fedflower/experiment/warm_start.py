"""The setting ``init``: a run that starts from another's model and preprocessing."""

import dataclasses
import shlex
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from fedflower.config.paths import NO_DATA
from fedflower.config.resolution import OF_A_MODEL
from fedflower.config.settings import UNSET, DataSettings, Settings
from fedflower.core.files import Record
from fedflower.core.specs import as_list
from fedflower.data.dataset import Dataset
from fedflower.data.files.label_cells import second_spellings
from fedflower.errors import first_few, setting_error
from fedflower.learning.devices import Weights
from fedflower.learning.models.transfer import transfer
from fedflower.runs.start import Start, start_weights


class WarmStart:
    """The model in ``init``. After ``load_into``, ``taken`` records its source and classes."""

    def __init__(self, init: str) -> None:
        self._init, self._start = init, Start.read(init)
        self.taken: Record = self._start.taken or {}
        self.kept_classes: list[str] = []

    @property
    def has_settings(self) -> bool:
        """Whether the weights are a run's, and not those of a bare file."""
        return self._start.classes is not None

    def settings(self, given: Settings) -> Settings:
        """Return the settings, with that model's in place of those that the user left alone."""
        start = self._start
        values = {key: v for key, v in start.settings.items() if v != UNSET}
        if start.input and start.input.get("range"):
            values["pixel-range"] = "{!r}/{!r}".format(*start.input["range"])
        if given.dataset == NO_DATA and start.classes:
            values["classes"] = as_list(start.classes)
        return given.with_defaults(values)

    def continued(self, dataset: Dataset, settings: DataSettings) -> Dataset:
        """Return the data set with the model's normalisation, and with the classes that it lacks.

        Those come last, so that every label keeps its number.
        """
        if not (known := self._start.input):
            return dataset
        if known["shape"][0] != dataset.shape[0]:
            advice = (
                f"its images have {known['shape'][0]} channel(s), and these {dataset.shape[0]}."
            )
            raise setting_error("init", self._init, advice)
        self.kept_classes = self._classes_to_keep(dataset.classes, settings.class_names)
        return dataclasses.replace(
            dataset,
            mean=tuple(known["mean"]),
            std=tuple(known["std"]),
            classes=(*dataset.classes, *self.kept_classes),
        )

    def _classes_to_keep(self, present: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
        earlier = self._start.classes or []
        lacking = [name for name in earlier if name not in present]
        if unknown := [name for name in names if name not in (*present, *earlier)]:
            advice = f"neither the data nor the model of init has the class {unknown[0]!r}."
            raise setting_error("classes", ",".join(names), advice)
        for name in (name for name in present if name not in names):
            for doubt in second_spellings({name: "its classes are matched by name"}, earlier):
                remedy = "Spell it as the model does, or list it in --classes if it is a new class."
                raise setting_error("init", self._init, f"{doubt} {remedy}")
        kept = [name for name in lacking if name in names or not names]
        if kept and lacking == earlier:
            advice = (
                f"the data has none of its classes ({first_few(earlier, 5)}), so training would "
                "unlearn them. To add classes, include some labelled images of the earlier ones. "
                f"For another task, drop them with --classes {shlex.quote(as_list(present))}"
            )
            raise setting_error("init", self._init, advice)
        return kept

    def load_into(self, model: nn.Module, settings: Settings, classes: tuple[str, ...]) -> None:
        """Give a new model the weights. A class that is new keeps its fresh output."""
        known, weights = self._start.classes, start_weights(self._init)
        changed = {
            key: value
            for key, value in self._start.settings.items()
            if value != settings.as_config()[key] and key != "trainable"
        }
        try:
            taken = transfer(model, weights, classes, known)
        except ValueError as error:
            had = ", ".join(f"{key} = {value!r}" for key, value in changed.items())
            remedy = (
                f"Its run had {had}; leave that out." if had else "Name its model with --model."
            )
            advice = f"these are not the weights of {settings.model}: {error}. {remedy}"
            raise setting_error("init", self._init, advice) from None
        self.taken = self.taken or {
            "from": self._init,
            "by_name": known is not None,
            "classes": taken,
            "kept_classes": self.kept_classes,
            "new_classes": [name for name in classes if name not in taken],
            "dropped_classes": [name for name in known or () if name not in classes],
            "changed": changed,
        }

    def save(self, weights: Weights, settings: Settings, summary: Record, folder: Path) -> None:
        """Keep the first model in the run's folder, so that the original may go."""
        values = {key: settings.as_config()[key] for key in OF_A_MODEL}
        Start(summary["classes"], summary["input"], values, self.taken).save(weights, folder)

    def statement(self) -> Iterator[str]:
        """Yield what was taken, in words."""
        taken = self.taken
        what = "weights and preprocessing" if taken["by_name"] else "weights"
        yield f"Started from the {what} of {taken['from']}"
        if not taken["by_name"]:
            yield "A bare file has no record of its training images: any test image may be one"
        how = "Classes taken" if taken["by_name"] else "Outputs taken by position, as it names none"
        for title, key in (
            (how, "classes"),
            ("Classes kept, with no label here to train or test them on", "kept_classes"),
            ("New classes", "new_classes"),
            ("Classes dropped", "dropped_classes"),
        ):
            if names := taken.get(key):
                yield f"{title}: {first_few(names, 20)}"
        for key, value in taken["changed"].items():
            yield f"Not taken, as you set another: {key} = {value!r}"
