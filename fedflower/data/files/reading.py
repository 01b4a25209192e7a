"""How the user's files are to be read, and what is known of each before it is decoded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from fedflower.core.version import READER
from fedflower.data.dataset import PixelRange, Shape, Sides

Layout = Literal["auto", "classes", "clients"]
Resize = Literal["stretch", "crop", "pad"]
TRAIN, VALIDATION, TEST = "train", "validation", "test"
PROPOSED = "proposed"  # for training, and never drawn for the test
SERVER_FOLDER = "server"
MAX_SAMPLES, MAX_CLASSES = 2_000_000, 1000


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The settings of the same names, and what an existing model fixes.

    ``classes`` are names that are known to be classes, and ``shape`` is the one that images must
    take. With ``validation``, a validation split of the user's is kept as one. ``ancestors`` are
    the sides that images had in the runs that this one starts from. ``only`` tells which files
    to use. Without ``fits_range``, images of over 8 bits get the range of their bit depth, and not
    one that is fitted to them. ``earlier_classes`` are those of the model in ``init``.
    Without ``needs_classes``, the images may have one class, or none.
    ``added_classes`` join those of the files, because deployed clients have labels of them.
    """

    layout: Layout = "auto"
    labels: str | None = None
    image_size: int | None = None
    resize: Resize = "stretch"
    pixel_range: PixelRange | None = None
    fraction_test: float = 0.2
    damaged: Literal["refuse", "skip"] = "refuse"
    data_reader: int = READER
    validation: bool = False
    classes: tuple[str, ...] = ()
    earlier_classes: tuple[str, ...] = ()
    added_classes: tuple[str, ...] = ()
    shape: Shape | None = None
    ancestors: Sides = field(default_factory=Sides)
    fits_range: bool = True
    needs_classes: bool = True
    only: Callable[[Path], bool] | None = None


class Sample(NamedTuple):
    """One image that is used. An unlabelled one has no class, and most have no owner.

    Images with the same ``group``, such as those of one lesion, stay on one side of the split. One
    that ``was_proposed`` for labelling was chosen to teach the model, and would be no fair test.
    """

    path: Path
    split: str
    label: str | None
    owner: str | None
    group: str | None = None
    was_proposed: bool = False

    @property
    def side(self) -> str:
        """Its split, or ``PROPOSED``."""
        return PROPOSED if self.was_proposed and self.split == TRAIN else self.split


@dataclass
class Listing:
    """Samples in a fixed order, and notes on the files that were left out."""

    samples: list[Sample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def skip(self, paths: list[Path], why: str) -> None:
        """Note files that are left out."""
        if paths:
            self.notes.append(f"left out {len(paths):,} file(s) {why}, such as {paths[0]}")
