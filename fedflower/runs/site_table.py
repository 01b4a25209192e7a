"""A deployment's sites, as the terminal, ``status`` and the report show them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import click

from fedflower.core.files import Record
from fedflower.core.tables import print_table
from fedflower.data.files.names import natural
from fedflower.errors import first_few, plain
from fedflower.runs.contents import Contents
from fedflower.runs.deployment import UNNAMED, Deployment
from fedflower.runs.settings import saved_settings
from fedflower.runs.sites import Figures, Sites, why_withheld
from fedflower.runs.status import Status

HEADER = ("site", "images", "labelled", "accuracy", "fit no class", "predicted classes")
NOT_A_TEST = "Accuracy on trained labels flatters the model, which has learnt from them."


class SiteRow(NamedTuple):
    """What is known of one site. ``remark`` says what is amiss with it, if anything is."""

    name: str
    images: int | None
    figures: Figures | None
    remark: str


@dataclass(frozen=True)
class SiteTable:
    """Every client that has joined, and every node that was refused."""

    rows: list[SiteRow]
    classes: list[str]
    withheld: str | None

    @classmethod
    def of(cls, run: Contents) -> Self | None:
        """Return a run's sites, or ``None`` for a simulation."""
        if not (deployment := Deployment.load(run.path)):
            return None
        withheld = why_withheld(saved_settings(run.path))
        last = run.metrics[-1]["round"] if run.metrics else run.summary.get("round", 0)
        sites = Sites.load(run.path, last) or Sites(round=last)
        members = {f"client-{each.id}": each for each in deployment.members}
        nodes = (Status.load(run.path) or Status()).nodes
        refused = {name: node.refused for name, node in nodes.items() if node.refused}
        rows = []
        for name in sorted({*members, *sites.figures, *refused}, key=natural):
            member, figures, remarks = members.get(name), sites.figures.get(name), []
            if name in refused:
                remarks.append(f"was refused: {refused[name]}")
            elif name in sites.missed:
                remarks.append(f"may not have the final model: {sites.missed[name]}")
            if member and (others := tuple(member.other_classes)):
                named = "" if others == UNNAMED else f": {first_few(others, 5)}"
                remarks.append(f"has labels of classes that the run lacks{named}")
            size = member.size if member and not withheld else None
            images = figures.images if figures else size
            rows.append(SiteRow(name, images, figures, "; ".join(remarks)))
        return cls(rows, run.summary.get("classes", []), withheld)

    def cells(self, most: int) -> list[list[str]]:
        """Return the header and the first rows, without the columns that no site has filled."""
        rows = [self._cells(row) for row in self.rows if row.images is not None][:most]
        filled = [k for k in range(len(HEADER)) if any(row[k] for row in rows)]
        return [[row[k] or "-" for k in filled] for row in (HEADER, *rows)] if rows else []

    def notes(self) -> list[str]:
        """Return what a reader must know of the figures, or of their absence."""
        if self.withheld:
            return [
                f"With {self.withheld}, each site's size, accuracy, predicted classes and novel "
                "images are withheld. They are in that site's own log."
            ]
        stated = [row.figures for row in self.rows if row.figures]
        return [NOT_A_TEST] if any(f.examples and not f.is_held_out for f in stated) else []

    def show(self, most: int) -> None:
        """Print the table, its notes, and the remarks."""
        if cells := self.cells(most):
            print_table(cells[0], cells[1:], to_the_left=True)
        remarks = [f"{row.name} {row.remark}" for row in self.rows if row.remark][:most]
        more = ["fedflower status --json lists the other sites."] if len(self.rows) > most else []
        for line in (*more, *self.notes(), *remarks):
            click.echo(plain(line))

    def as_json(self) -> Record:
        """Return each site's counts by its name. ``predicted`` has the order of ``classes``."""
        sites = {
            row.name: {"images": row.images, "remark": row.remark or None}
            | (row.figures.model_dump() if row.figures else {})
            for row in self.rows
        }
        return {"sites": sites, "classes": self.classes, "withheld": self.withheld}

    def _cells(self, row: SiteRow) -> list[str]:
        if not (figures := row.figures):
            return [row.name, f"{row.images:,}", "", "", "", ""]
        novel = "" if figures.novel is None else f"{figures.novel:,}"
        counts = f"{figures.images:,}", f"{figures.labelled:,}"
        return [row.name, *counts, figures.accuracy, novel, figures.mix(self.classes)]
