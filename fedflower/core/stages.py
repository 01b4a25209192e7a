"""Work that pauses between its stages, so that many such jobs can take each stage together."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Stages = Generator[None, None, T]


def completed(stages: Stages[T]) -> T:
    """Run all the stages of one job, and return its result."""
    try:
        while True:
            next(stages)
    except StopIteration as stop:
        result: T = stop.value
        return result
