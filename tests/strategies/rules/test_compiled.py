"""Numba's kernel gives NumPy's results, and nothing needs it."""

import sys

import numpy as np
import pytest

from strategies import Median, TrimmedMean
from strategies.rules import compiled, selection


def on_the_kernel(monkeypatch):
    assert compiled.network_kernel()
    monkeypatch.setattr(selection, "VALUES_TO_COMPILE", 0)
    for other in ("_by_network", "_by_sorting"):
        monkeypatch.setattr(selection, other, None)


@pytest.mark.parametrize("count", [1, 2, 3, 10, 37, 90, 128, 129, 200])
@pytest.mark.parametrize("rule", [Median(), TrimmedMean(), TrimmedMean(count=0)], ids=repr)
def test_the_kernel_gives_the_same_values(monkeypatch, rule, count):
    # Large values cancel, so a sum in another order would differ.
    rng = np.random.default_rng(count)
    table = rng.normal(size=(count, 9001)) + rng.choice([-1e12, 0, 1e12], (count, 9001))
    updates = list(table.astype(np.float32))
    expected = rule(updates, [1] * count)
    on_the_kernel(monkeypatch)
    np.testing.assert_array_equal(rule(updates, [1] * count), expected)


@pytest.mark.parametrize("count", [129, 512])
def test_the_kernel_gives_the_same_bits_whether_or_not_a_sum_is_rounded(monkeypatch, count):
    rng, rule = np.random.default_rng(count), TrimmedMean(fraction=0.1)
    table = rng.normal(size=(count, 3000)) * 2.0 ** rng.integers(1 + np.arange(3000) // 50)
    table[:, ::3] *= 2.0 ** rng.integers(-40, 1, (count, 1000))
    table[: count // 2] = -table[-(count // 2) :]
    table[:, :2] = -0.0, 0.0
    updates = list(table.astype(np.float32))
    expected = rule(updates, [1] * count)
    on_the_kernel(monkeypatch)
    assert rule(updates, [1] * count).tobytes() == expected.tobytes()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("count", [5, 130])
def test_the_kernel_refuses_what_is_not_finite(monkeypatch, count, bad):
    on_the_kernel(monkeypatch)
    for place in ((0, 0), (2, 31), (-1, -1)):
        table = np.ones((count, 70), np.float32)
        table[place] = bad
        with pytest.raises(ValueError, match="finite"):
            Median()(list(table), [1] * count)


@pytest.mark.parametrize("numba_is", ["missing", "switched off"])
def test_large_updates_need_no_numba(monkeypatch, numba_is):
    if numba_is == "missing":
        monkeypatch.setitem(sys.modules, "numba", None)
    else:
        monkeypatch.setattr("numba.config.DISABLE_JIT", True)
    monkeypatch.setattr(selection, "network_kernel", compiled.network_kernel.__wrapped__)
    monkeypatch.setattr(selection, "VALUES_TO_COMPILE", 0)
    assert Median()([np.float32([x]) for x in (1, 9, 2)], [1] * 3) == [2]
