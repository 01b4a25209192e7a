import math

import pytest

from fedflower.learning.schedules import build_schedule


@pytest.mark.parametrize(
    ("spec", "warmup", "factors"),
    [
        ("constant", 4, {0: 0, 1: 0.25, 4: 1, 9: 1}),
        ("cosine", 0, {0: 1, 5: 0.5, 10: 0}),
        ("cosine", 2, {1: 0.5, 2: 1, 6: 0.5}),
        ("ssfl-cosine", 2, {2: 1, 10: math.cos(7 * math.pi / 16)}),
        ("ssfl-cosine,c=2,floor=0.01", 0, {10 / 6: 0.5, 5: 0.01, 10: 1}),
        ("exponential,factor=0.5", 0, {0.9: 1, 1: 0.5, 3.5: 0.125}),
        ("step,at=3/6,factor=0.2", 0, {2.9: 1, 3: 0.2, 7: 0.04}),
    ],
)
def test_schedules_by_hand(spec, warmup, factors):
    schedule = build_schedule(spec, warmup, rounds=10)
    assert {position: schedule(position) for position in factors} == pytest.approx(factors)
