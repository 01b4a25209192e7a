"""Finding the image that a table's cell names: by its path, its bare name or its id."""

import os
import posixpath
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from fedflower.data.files.names import Folders
from fedflower.data.files.walk import Found, as_text

# What Label Studio puts before an uploaded file's name, and before a local file's path.
UPLOAD = re.compile(r"(?:https?://[^/]+)?/data/upload/\d+/([0-9a-f]{8}-(.+))")
LOCAL_FILE = re.compile(r"(?:https?://[^/]+)?/data/local-files/\?d=(.+)")
URL = re.compile(r"[a-z][a-z0-9]+://([^?#]+).*")
MAX_PATH = 1000


class ImageIndex:
    """The images under a folder, by their number in ``images``.

    ``released/tables.py`` inherits all but ``find`` and the last three methods.
    """

    def __init__(self, images: Sequence[Found]) -> None:
        self.paths = [(*folders, as_text(path.name)) for path, folders in images]
        self._by_ending: dict[Folders, list[int]] = defaultdict(list)
        self._by_path: dict[Folders, list[int]] = defaultdict(list)
        self._by_upload: dict[str, list[int]] = defaultdict(list)
        for number, (*folders, name) in enumerate(self.paths):
            # Label Studio replaces the spaces in an upload's name, and drops its signs.
            self._by_upload[re.sub(r"[^-\w.]", "", name.replace(" ", "_"))].append(number)
            for form in {self._loose((*folders, x)) for x in (name, name.rpartition(".")[0])}:
                self._by_path[form].append(number)
                for start in range(len(form)):
                    self._by_ending[form[start:]].append(number)

    def find(self, cell: str, folder: Folders = (), root_names: Collection[str] = ()) -> list[int]:
        """Return the images that a cell can mean. One in ``folder`` goes before any elsewhere.

        A cell may leave out the path's beginning. Or it begins above the root, on any machine,
        and calls the root by one of ``root_names``.
        """
        if upload := UPLOAD.fullmatch(cell):
            stored, original = (self._parts(urllib.parse.unquote(name)) for name in upload.groups())
            found = self._within(stored, folder) or self._by_upload.get("/".join(original), [])
            near = [k for k in found if folder and self.paths[k][: len(folder)] == folder]
            return near or found or self._within(original, folder)
        return self._find_path(self._parts(cell), folder, root_names)

    def _find_path(self, given: Folders, folder: Folders, root_names: Collection[str]) -> list[int]:
        found = self._within(given, folder)
        for start in range(1, len(given)):
            if not found and given[start - 1].casefold() in root_names:
                found = self._by_path.get(self._loose(given[start:]), [])
        if len(found) < 2:
            return found
        names = {k: self.paths[k][-1] for k in found}
        return [k for k, x in names.items() if given[-1] in (x, x.rpartition(".")[0])] or found

    def root_names(self, root: Path, cells: Iterable[str]) -> set[str]:
        """Return the root's name; and the one that all these cells give it, if it was renamed."""
        used = set()
        paths = (self._parts(cell) for cell in cells if "/" in cell or "\\" in cell)
        for given in (path for path in paths if not self._within(path, ())):
            starts = [k for k in range(1, len(given)) if self._loose(given[k:]) in self._by_path]
            used |= {given[k - 1] for k in starts[:1]}
        is_renamed = len(used) == 1 and not os.path.isdir(root.parent / min(used))  # noqa: PTH112
        return {name.casefold() for name in (as_text(root.name), *(used if is_renamed else ()))}

    def _within(self, given: Folders, folder: Folders) -> list[int]:
        return (
            self._by_path.get(self._loose(self._joined(folder, given)))
            or self._by_path.get(self._loose(given))
            or self._by_ending.get(self._loose(given), [])
        )

    def _joined(self, folder: Folders, given: Folders) -> Folders:
        path = (*folder, *given)
        return tuple(posixpath.normpath("/".join(path)).split("/")) if ".." in given else path

    def _parts(self, cell: str) -> Folders:
        if served := LOCAL_FILE.fullmatch(cell) or URL.fullmatch(cell):
            cell = urllib.parse.unquote(served[1])
        path = unicodedata.normalize("NFC", cell[-MAX_PATH:]).replace("\\", "/")
        return tuple(part for part in path.split("/") if part not in ("", "."))

    def _loose(self, path: Folders) -> Folders:
        """Ignore letter case as Windows does, and take 0042 and 42.0 for 42 as Excel does."""
        *folders, name = [part.casefold() for part in path] or [""]
        number = name.removesuffix(".0")
        return *folders, (number.lstrip("0") or "0") if number.isdigit() else name
