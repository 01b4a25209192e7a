"""A run as Python programs get it: its results, and its model."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedflower.errors import InputError, listed
from fedflower.runs.contents import Contents, Prediction

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Run(Contents):
    """A run folder as it was when read.

    Attributes
    ----------
    path
        The folder.
    accuracy
        The last round's accuracy, from 0 to 1, or ``None`` before the first round has ended.
        With ``early-stop``, that of the round whose model is kept.
    summary
        The content of ``summary.json``.
    metrics
        The lines of ``metrics.jsonl``, one for each cloud round.
    """

    def model(self) -> "torch.nn.Module":
        """Return the trained model on the CPU, in evaluation mode.

        It takes float32 images from 0 to 1, of shape (N, *summary["input"]["shape"]), and
        normalises them itself. It returns the probabilities of ``summary["classes"]``.
        """
        from fedflower.runs.model import SavedModel  # late, since it imports torch

        return SavedModel(self.path, None, "cpu").classifier()

    def predict(
        self, paths: str | Path | Iterable[str | Path], *, pixel_range: str | None = None
    ) -> list[Prediction]:
        """Classify image files, and all the images in any folders among them.

        Each result has ``path``, ``label``, ``confidence`` and ``probabilities``, and also
        ``novelty``: above 1, the image fits no class; ``None`` for a model without that score. A
        file that cannot be read raises ``InputError``. ``pixel_range`` is the setting of that name.
        """
        from fedflower.data.files.walk import images_at
        from fedflower.runs.model import SavedModel

        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        files, _ = images_at([Path(path) for path in given])
        results = list(SavedModel(self.path, None, "auto").predict(files, pixel_range))
        if faults := [str(each) for each in results if isinstance(each, InputError)]:
            raise InputError(f"{len(faults):,} image(s) cannot be read:{listed(faults)}")
        return [each for each in results if isinstance(each, Prediction)]
