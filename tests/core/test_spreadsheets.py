import pytest

from fedflower.core.spreadsheets import as_text


@pytest.mark.parametrize(
    ("value", "expected"),
    [("=1+1", "'=1+1"), (" @a", "' @a"), ("-a", "'-a"), ("a\tb", r"a\tb"), ("a", "a"), (-1, -1)],
)
def test_no_text_is_a_formula_and_numbers_stay_numbers(value, expected):
    assert as_text(value) == expected
