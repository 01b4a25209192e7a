"""Which columns of a table hold the files, the labels, the clients, the splits and the groups.

A column is taken only if no other could be meant. Otherwise the error shows the option to add.
"""

import dataclasses
import functools
import itertools
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedflower.core import registry
from fedflower.core.specs import tables_of
from fedflower.data.files import label_columns
from fedflower.data.files.batches import table_files
from fedflower.data.files.label_cells import MAX_NAME, NO_LABEL, flag_of, label_of, tidy
from fedflower.data.files.label_columns import Column, header_score, key_of
from fedflower.data.files.reading import TRAIN
from fedflower.data.files.table_file import Line, read_sheets, require_shape
from fedflower.errors import InputError, plain

OFF, MOST_SHOWN = "none", 12
MAY_BE_SPLIT = "say which images are for the test. To be used, its cells must be train, val or test"
MAY_BE_GROUP = "name groups of similar images, which must each stay on one side of the split"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of the setting ``labels``. ``label`` may list one-hot columns."""

    file: str | None = None
    label: str | None = None
    client: str | None = None
    split: str | None = None
    group: str | None = None
    folder: str | None = None
    only: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    unlabeled: tuple[str, ...] = ()
    verbatim: Literal["yes", "no"] = "no"


class Spec(NamedTuple):
    """The setting ``labels``: ``FILE[+FILE...][,key=value...]``."""

    text: str
    paths: list[Path]
    options: Options

    @classmethod
    def parse(cls, text: str) -> "Spec":
        """Return the files and the options that a setting names."""
        options = registry.build("labels", f"table{tables_of(text)[1]}", {"table": Options})
        return cls(text, table_files(text), options)

    def ask(self, question: str, *answers: str) -> InputError:
        """Return an error that lists the options that would settle a question."""
        if not answers:
            return InputError(plain(f"{question} Give that column a header of its own."))
        command = f"--labels {shlex.quote(f'{self.text},{answers[0]}')}"
        return InputError(plain(f"{question} Add {' or '.join(answers)}, as in {command}"))


class Row(NamedTuple):
    """What one row says. An empty string stands for an empty cell, or for no such column."""

    place: str = ""
    file: str = ""
    label: str = ""
    client: str = ""
    split: str = ""
    group: str = ""
    folder: str = ""
    verbatim: str = ""
    batch: str = ""  # the table's name, if it is one


class Table:
    """A table of labels. Its columns are chosen one role after another, among those left.

    It ``is_batch`` if it has the columns of ``to-label.csv``.
    """

    def __init__(self, path: Path, spec: Spec, notes: list[str]) -> None:
        self.path, self._spec, options = path, spec, spec.options
        score = functools.partial(header_score, file=options.file)
        (_, header), *body = self._sheet(read_sheets(path, options.encoding, score, notes))
        body = [line for line in body if line[1] != header]  # tables that were pasted together
        self.is_batch = {"file", "label", "guess"} <= set(map(key_of, header))
        if not (body or self.is_batch):
            raise InputError(f"{path} has no row below its header.")
        require_shape(path, len(body), len(header))
        for number, cells in body:
            if any(cells[len(header) :]):
                advice = "has more cells than the header; put quotes around a cell with a separator"
                raise InputError(f"{path}, row {number}: it {advice}.")
            cells += [""] * (len(header) - len(cells))
        self._numbers = [number for number, _ in body]
        self.columns = [Column(name, [x[k] for _, x in body]) for k, name in enumerate(header)]
        # pandas writes its index without a header, and calls it Unnamed when it reads it back.
        self._unassigned = [
            c for c in self.columns if c.name and not c.name.startswith("Unnamed: ")
        ]
        if self.is_batch:
            self._read_as_batch()
        self._given_labels = self._given_label_columns()
        self._unassigned = [
            column for column in self._unassigned if column not in self._given_labels
        ]
        self._file = self._take("file", self._file_candidates())
        if self._file is None:
            raise self._ask(
                "Which column names the images?", "file", self._unassigned or self.columns
            )

    def rows(self) -> list[Row]:
        """Return what each row says."""
        client = self._take("client", self._named(label_columns.CLIENT))
        by_cells = [
            c
            for c in self._unassigned
            if c.holds_splits() and not label_columns.SPLIT.fullmatch(c.key)
        ]
        split = self._take("split", self._named(label_columns.SPLIT) + by_cells)
        group = self._take("group", [])
        if group and not group.values:
            raise InputError(f"{self.path}: the column of groups, {group.name!r}, is empty.")
        labels = self._labels(self._label_columns())
        verbatim = next(iter(self._called("verbatim")), None) if self.is_batch else None
        if verbatim:  # on the page, a person chose a class, whatever its name looks like
            chosen = zip(self._given_labels[0].cells, verbatim.cells, labels, strict=True)
            labels = [tidy(cell) if flag_of(flag) else label for cell, flag, label in chosen]
        folders = self._named(label_columns.FOLDER)
        folders.sort(key=lambda column: (not column.key.startswith("rel"), column.key))
        self._unassigned = [column for column in self._unassigned if column not in folders]
        if split is None and self._spec.options.split is None:
            self._refuse_unused("split", Column.may_be_split, MAY_BE_SPLIT)
        if self._spec.options.group is None:
            self._refuse_unused("group", lambda column: column.may_be_group(labels), MAY_BE_GROUP)
        cells = (
            self._cells(self._file, str),
            labels,
            self._cells(client, tidy),
            self._splits(split),
            self._cells(group, lambda cell: "" if cell in NO_LABEL else tidy(cell).casefold()),
            self._cells(folders[0] if folders else None, str),
            self._cells(verbatim, lambda cell: "yes" if flag_of(cell) else ""),
        )
        rows = [Row(*row) for row in zip(self._places(), *cells, strict=True) if row[1] or row[2]]
        rows = [row._replace(batch=self.path.name) for row in rows] if self.is_batch else rows
        is_of_one_site = self.is_batch and len({row.client for row in rows}) < 2
        if (only := self._spec.options.only) and not is_of_one_site:
            rows = [row for row in rows if row.client.casefold() == only.casefold()]
            if not rows:
                raise InputError(f"{self.path} has no row of the client {only!r}.")
        for row in rows:
            name = max(row.label, row.client, key=len)
            if len(name) > MAX_NAME:
                limit = f"{MAX_NAME} characters, the limit for the name of a class or a client"
                raise InputError(f"{row.place}: {name[:40]!r}... has over {limit}.")
        return rows

    def labellings(self) -> list[list[tuple[str, str]]]:
        """Return the files and their labels, once for each column that says it holds labels."""
        choices = [
            [column] for column in self._named(label_columns.LABEL) if not column.holds_splits()
        ]
        if (
            not choices
            and len(self._unassigned) > 1
            and all(c.holds_flags() for c in self._unassigned)
        ):
            choices = [self._unassigned]
        files = self._cells(self._file, str)
        return [list(zip(files, self._labels(columns), strict=True)) for columns in choices]

    def _read_as_batch(self) -> None:
        """Take the batch's own columns, and drop the options that are meant for other tables."""
        options, ours = self._spec.options, self._called("guess") + self._called("verbatim")
        changes: dict[str, Any] = {"file": "file", "label": "label"}
        for role in ("client", "split", "group"):
            if (given := getattr(options, role)) not in (None, OFF) and not self._called(given):
                changes[role] = None
        self._spec = self._spec._replace(options=dataclasses.replace(options, **changes))
        self._unassigned = [column for column in self._unassigned if column not in ours]

    def _sheet(self, sheets: dict[str, list[Line]]) -> list[Line]:
        wanted = self._spec.options.sheet
        if not sheets:
            question = (
                f"{self.path}: no row is a header with a column of files and another beside it. "
                "Put one like file,label above the rows, or name the columns."
            )
            raise self._spec.ask(question, "file=COLUMN,label=COLUMN")
        if wanted in sheets or (wanted is None and len(sheets) == 1) or "" in sheets:  # "": a CSV
            return sheets[wanted if wanted in sheets else min(sheets)]
        question = f"{self.path}: which sheet holds the labels?"
        raise self._spec.ask(question, *(f"sheet={name}" for name in sheets))

    def _named(self, pattern: re.Pattern[str]) -> list[Column]:
        return [column for column in self._unassigned if pattern.fullmatch(column.key)]

    def _called(self, name: str) -> list[Column]:
        exact = [column for column in self.columns if column.name == tidy(name)]
        return exact or [column for column in self.columns if column.key == (key_of(name) or None)]

    def _given(self, name: str) -> Column:
        found = self._called(name)
        if len(found) != 1:
            header = ", ".join(column.name for column in self.columns[:50] if column.name)
            count = "more than one" if found else "no"
            raise InputError(plain(f"{self.path} has {count} column {name!r}; it has {header}."))
        return found[0]

    def _given_label_columns(self) -> list[Column]:
        given = self._spec.options.label
        if not given:
            return []
        return [
            self._given(name) for name in ([given] if self._called(given) else given.split("/"))
        ]

    def _take(self, role: str, candidates: list[Column]) -> Column | None:
        """Return the column that the option ``role`` names, or else the only candidate."""
        if given := getattr(self._spec.options, role):
            candidates = [] if given == OFF else [self._given(given)]
        if len(candidates) > 1:
            raise self._ask(f"Which column holds the {role}?", role, candidates)
        self._unassigned = [column for column in self._unassigned if column not in candidates]
        return candidates[0] if candidates else None

    def _ask(self, question: str, role: str, columns: Sequence[Column], *more: str) -> InputError:
        """Return an error that offers those of the columns that would serve in a role."""
        if role == "split":
            columns, more = [c for c in columns if self._serves_as_split(c)], (f"split={OFF}",)
        typed = (c.key if re.search("[,=]", c.name) else c.name for c in columns[:MOST_SHOWN])
        answers = [f"{role}={name}" for name in typed if len(self._called(name)) == 1]
        return self._spec.ask(f"{self.path}: {question}", *answers, *more)

    def _serves_as_split(self, column: Column) -> bool:
        """Tell whether each cell names a split, with rows for training and rows to hold out."""
        meanings = column.splits()
        splits = {meanings.get(cell, TRAIN) for cell in column.cells}
        return None not in splits and ({TRAIN} < splits or len(self._spec.paths) > 1)

    def _refuse_unused(self, role: str, may_be: Callable[[Column], bool], what: str) -> None:
        found = [column for column in self._unassigned if column.values and may_be(column)]
        if found:
            question = f"The column {found[0].name!r} may {what}."
            raise self._ask(question, role, found, f"{role}={OFF}")

    def _file_candidates(self) -> list[Column]:
        named = self._named(label_columns.FILE)
        with_images = [column for column in self.columns if column.holds_images()]
        both = [column for column in named if column in with_images]
        if len(both) > 1:  # a path and a bare name may be the same file's
            path = max(both, key=lambda column: sum(map(len, column.cells)))
            if all(all(map(str.endswith, path.cells, other.cells)) for other in both):
                return [path]
        return both or named + with_images or self._named(label_columns.FILE_IF_NO_OTHER)

    def _label_columns(self) -> list[Column]:
        """Return the column of labels, or the one-hot columns."""
        if self._given_labels:
            return self._given_labels
        named = self._named(label_columns.LABEL)
        others = [
            c for c in self._unassigned if not label_columns.NOT_LABEL.fullmatch(c.key)
        ] or self._unassigned
        is_weak = all(label_columns.WEAK_LABEL.fullmatch(column.key) for column in named)
        rivals = [c for c in self._named(label_columns.MAYBE_LABEL) if c.may_hold_classes()]
        rivals += [c for c in others if is_weak and c not in rivals and c.sorts_into_classes()]
        rivals = [column for column in rivals if column not in named]
        if len(named) == 1 and not rivals:
            found = named
        elif not named and (len(others) == 1 or (others and all(c.holds_flags() for c in others))):
            found = others
        else:
            rest = [c for c in others if not named and c not in rivals and c.may_hold_classes()]
            likely = rivals + named + rest if is_weak else named + rivals
            flags = [column.name for column in others if column.values and column.holds_flags()]
            one_hot = [f"label={'/'.join(flags)}"] if len(flags) > 1 else []
            question = "Which column, or which one-hot columns, hold the labels?"
            raise self._ask(question, "label", likely, *one_hot)
        if found[0].key == "guess":  # to-label.csv without its column of labels
            raise self._ask("It has a model's guesses, and no labels.", "label", found)
        if found[0].key == "tags" and any(" " in value for value in found[0].values):
            question = "Spaces may separate several tags. Is each cell the name of one class?"
            raise self._ask(question, "label", found)
        self._unassigned = [column for column in self._unassigned if column not in found]
        return found

    def _labels(self, columns: list[Column]) -> list[str]:
        if len(columns) == 1:
            return self._cells(columns[0], label_of)
        labels, classes = [], [label_of(column.name) for column in columns]
        rows = zip(*(column.cells for column in columns), strict=True)
        for place, cells in zip(self._places(), rows, strict=True):
            flags = [flag_of(cell) for cell in cells]
            if None in flags:
                odd = flags.index(None)
                found = f"the column {columns[odd].name!r} has {cells[odd][:80]!r}"
                raise InputError(f"{place}: {found}, where one-hot has 0 or 1.")
            if any(cells) and not any(flags) and "0" not in self._spec.options.unlabeled:
                question = (
                    f"{place} has 0 for every class. If such images are a class, give it a column. "
                    "Or are they unlabelled?"
                )
                raise self._spec.ask(question, "unlabeled=0")
            labels.append("|".join(sorted(filter(None, itertools.compress(classes, flags)))))
        return labels

    def _splits(self, column: Column | None) -> list[str]:
        """Return each row's split."""
        if column is None:
            return self._cells(None, str)
        meanings = column.splits()
        for place, cell in zip(self._places(), column.cells, strict=True):
            if meanings.get(cell, "") is None:
                question = f"{place}: {cell[:80]!r} is no split; write train, val or test."
                raise InputError(f"{question} To ignore the column, add split={OFF} to --labels.")
        return [meanings.get(cell) or "" for cell in column.cells]

    def _cells(self, column: Column | None, read: Callable[[str], str]) -> list[str]:
        if column is None:
            return [""] * len(self._numbers)
        return list(map(functools.cache(read), column.cells))

    def _places(self) -> Iterator[str]:
        return (f"{self.path}, row {number}" for number in self._numbers)
