"""Writing users' text into CSV files that a spreadsheet will open."""

from fedflower.errors import plain

FORMULA_SIGNS = ("=", "+", "-", "@")


def as_text(value: object) -> object:
    """Keep a spreadsheet from running text as a formula. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(FORMULA_SIGNS) + plain(value)
