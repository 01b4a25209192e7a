"""The setting ``pixel-range``, which is written LOW/HIGH."""

import math
from typing import Annotated

from pydantic import AfterValidator


def parse_range(text: str) -> tuple[float, float]:
    """Return the two ends."""
    try:
        low, high = map(float, text.split("/"))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError("write the lower and the higher number, as in 0/4095")
    return low, high


def _checked(text: str) -> str:
    parse_range(text)
    return text


Range = Annotated[str, AfterValidator(_checked)]
