"""``sites.json``: what each site of a deployment said of the final model. It is only their word."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedflower.core import files
from fedflower.core.class_metrics import shown_accuracy, shown_share
from fedflower.core.specs import name_of
from fedflower.errors import first_few

SITES = "sites.json"

Count = Annotated[int, Field(ge=0, le=10**9)]


def why_withheld(settings: Mapping[str, object]) -> str | None:
    """Return the protection under which no site's figures may leave it, if the run has one."""
    if name_of(str(settings.get("privacy", "none"))) != "none":
        return "privacy"
    if name_of(str(settings.get("secure-aggregation", "no"))) != "no":
        return "secure aggregation"
    return None


class Figures(BaseModel):
    """One site's counts.

    ``predicted`` counts its images by the model's class, and ``novel`` those that fit none. The
    model was right on ``correct`` of ``examples`` labelled ones, which are held out or trained on.
    """

    model_config = ConfigDict(strict=True, extra="forbid")

    predicted: list[Count]
    labelled: Count
    novel: Count | None
    correct: Count
    examples: Count
    is_held_out: bool

    @model_validator(mode="after")
    def _require_possible(self) -> Self:
        is_nested = self.correct <= self.examples <= self.labelled <= self.images
        if not is_nested or (self.novel or 0) > self.images:
            raise ValueError("a part is larger than its whole")
        return self

    @classmethod
    def checked(cls, text: str, classes: int) -> Self | None:
        """Return the figures that a site sent, unless they are malformed or impossible."""
        try:
            figures = cls.model_validate_json(text)
        except ValidationError:
            return None
        return figures if len(figures.predicted) == classes else None

    @property
    def images(self) -> int:
        """How many images the site has."""
        return sum(self.predicted)

    @property
    def accuracy(self) -> str:
        """The accuracy in words, which say whether the model has seen those labels."""
        if not self.examples:
            return "no labels"
        share = self.correct / self.examples
        if self.is_held_out:
            return f"{shown_accuracy(share, self.examples)} on held-out labels"
        # An interval would promise something about other images.
        return f"{shown_share(share, self.examples)} on {self.examples:,} trained labels"

    def mix(self, classes: Sequence[str], most: int = 3) -> str:
        """Return the commonest predicted classes with their shares."""
        pairs = zip(classes, self.predicted, strict=False)
        ranked = sorted((pair for pair in pairs if pair[1]), key=lambda pair: -pair[1])
        return first_few([f"{name} {count / self.images:.0%}" for name, count in ranked], most)


class Sites(BaseModel):
    """The outcome of the closing message that followed a ``round``, by each client's name."""

    round: int
    figures: dict[str, Figures] = {}
    missed: dict[str, str] = {}

    def save(self, folder: Path) -> None:
        """Write the file."""
        files.replace(folder / SITES, files.to_json(self.model_dump()))

    @classmethod
    def load(cls, folder: Path, server_round: int) -> Self | None:
        """Return the outcome, unless there is none or the run has been resumed since."""
        try:
            sites = cls.model_validate_json((folder / SITES).read_bytes())
        except (OSError, ValidationError):
            return None
        return sites if sites.round == server_round else None
