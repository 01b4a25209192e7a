"""Cells of the CSV files that we write."""

from fedflower.errors import plain

FORMULA_SIGNS = ("=", "+", "-", "@")


def as_text(value: object) -> object:
    """Keep a spreadsheet from running the user's text as a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(FORMULA_SIGNS) + plain(value)
