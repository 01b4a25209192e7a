"""The tables that ``labels`` names, and how a batch of images to label names its files."""

from pathlib import Path

from fedflower.core import files
from fedflower.core.specs import tables_of

READABLE = (".csv", ".tsv", ".xlsx", ".xlsm")
UNREADABLE = (".xls", ".ods", ".numbers")  # listed, so that they are refused and not passed over
# Hidden files, Excel's lock files, and what a site's --out holds beside its labels.
NO_LABELS = (".", "~$", "predictions")


def table_files(labels: str) -> list[Path]:
    """Return the tables that the setting names. A folder stands for all that lie in it."""
    found = []
    for path in (files.absolute(each) for each in tables_of(labels)[0] if each):
        inside = [path]
        if path.is_dir():
            inside = [x for x in sorted(path.iterdir()) if not x.name.startswith(NO_LABELS)]
            inside = [x for x in inside if x.suffix.lower() in READABLE + UNREADABLE]
        found += inside
    return found


def cell_of(name: str) -> str:
    """Return the cell for a path within the data's folder. No spreadsheet or reader changes it."""
    is_safe = name[:1].isalnum()
    return str(files.as_text(name if is_safe else f"./{name}"))
