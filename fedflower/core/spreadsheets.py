"""Users' text in the CSV files that a spreadsheet will open."""

from fedflower.errors import plain

FORMULA_SIGNS = ("=", "+", "-", "@")


def as_text(value: object) -> object:
    """Keep a spreadsheet from running text as a formula. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(FORMULA_SIGNS) + plain(value)


def from_text(cell: str) -> str:
    """Undo ``as_text``, so that a table that fedflower wrote can be read again."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_SIGNS) else cell
