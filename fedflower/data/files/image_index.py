"""Finding the image that a table's cell names: by its path, its bare name or its id."""

from collections import defaultdict
from collections.abc import Sequence

from fedflower.data.files.names import Folders
from fedflower.data.files.walk import Found, as_text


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

    def find(self, cell: str, folder: Folders = ()) -> list[int]:
        """Return the images that a cell can mean. One in ``folder`` goes before any elsewhere.

        A cell may leave out the path's beginning, or begin above the root, on any machine. It is
        never matched by its name alone against folders that it contradicts.
        """
        given = tuple(part for part in cell.replace("\\", "/").split("/") if part not in ("", "."))
        longer = (self._by_path.get(_loose(given[start:])) for start in range(1, len(given)))
        found = (
            self._by_path.get(_loose((*folder, *given)))
            or self._by_path.get(_loose(given))
            or self._by_ending.get(_loose(given))
            or next(filter(None, longer), [])
        )
        exact = [
            k for k in found if given[-1] in (name := self.paths[k][-1], name.rpartition(".")[0])
        ]
        return exact or found


def _loose(path: Folders) -> Folders:
    """Ignore letter case as Windows does, and leading zeros as a spreadsheet does."""
    *folders, name = [part.casefold() for part in path] or [""]
    return *folders, name.lstrip("0") or "0" if name.isdigit() else name
