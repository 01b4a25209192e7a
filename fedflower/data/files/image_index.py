"""Finding the image that a table's cell names: by its path, its bare name or its id."""

import re
import urllib.parse
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from fedflower.data.files.names import Folders
from fedflower.data.files.walk import Found, as_text

# What Label Studio puts before an uploaded file's name, and before a local file's path.
LABEL_STUDIO = re.compile(r"(https?://[^/]+)?/data/(upload/\d+/[0-9a-f]{8}-|local-files/\?d=)")


class ImageIndex:
    """The images under a folder, by their number in ``images``."""

    def __init__(self, images: Sequence[Found]) -> None:
        self.paths = [(*folders, as_text(path.name)) for path, folders in images]
        self._by_ending: dict[Folders, list[int]] = defaultdict(list)
        self._by_path: dict[Folders, list[int]] = defaultdict(list)
        for number, (*folders, name) in enumerate(self.paths):
            for form in {_loose((*folders, x)) for x in (name, name.rpartition(".")[0])}:
                self._by_path[form].append(number)
                for start in range(len(form)):
                    self._by_ending[form[start:]].append(number)

    def find(self, cell: str, folder: Folders = (), root_names: Collection[str] = ()) -> list[int]:
        """Return the images that a cell can mean. One in ``folder`` goes before any elsewhere.

        A cell may leave out the path's beginning. Or it begins above the root, on any machine,
        and calls the root by one of ``root_names``.
        """
        given = _parts(cell)
        starts = (k for k in range(1, len(given)) if given[k - 1].casefold() in root_names)
        found = self._within(given, folder) or next(
            filter(None, (self._by_path.get(_loose(given[k:])) for k in starts)), []
        )
        exact = [
            k for k in found if given[-1] in (name := self.paths[k][-1], name.rpartition(".")[0])
        ]
        return exact or found

    def root_names(self, root: Path, cells: Iterable[str]) -> set[str]:
        """Return the root's name; and the one that all these cells give it, if it was renamed."""
        used = set()
        for given in (each for each in map(_parts, cells) if not self._within(each, ())):
            starts = [k for k in range(1, len(given)) if _loose(given[k:]) in self._by_path]
            used |= {given[k - 1] for k in starts[:1]}
        is_renamed = len(used) == 1 and not (root.parent / min(used)).is_dir()  # nor a neighbour
        return {name.casefold() for name in (as_text(root.name), *(used if is_renamed else ()))}

    def _within(self, given: Folders, folder: Folders) -> list[int] | None:
        return (
            self._by_path.get(_loose((*folder, *given)))
            or self._by_path.get(_loose(given))
            or self._by_ending.get(_loose(given))
        )


def _parts(cell: str) -> Folders:
    if served := LABEL_STUDIO.match(cell):
        cell = urllib.parse.unquote(cell[served.end() :])
    return tuple(part for part in cell.replace("\\", "/").split("/") if part not in ("", "."))


def _loose(path: Folders) -> Folders:
    """Ignore letter case as Windows does, and leading zeros as a spreadsheet does."""
    *folders, name = [part.casefold() for part in path] or [""]
    return *folders, name.lstrip("0") or "0" if name.isdigit() else name
