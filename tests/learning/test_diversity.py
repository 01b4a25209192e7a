import numpy as np
import pytest

from fedflower.learning.diversity import Divergence, Diversity


def diversity_of(*vectors):
    diversity = Diversity()
    for vector in vectors:
        diversity.add(np.array([value]) for value in vector)
    return diversity.values()


def test_gradient_diversity_by_hand():
    # (3, 4) and (3, -4) have 2-norm 5 and 1-norm 7; their sum (6, 0) has 6 in both.
    expected = {"l2_squared": 50 / 36, "l2": 10 / 6, "l1_squared": 98 / 36, "l1": 14 / 6}
    assert diversity_of((3, 4), (3, -4)) == pytest.approx(expected)


def test_identical_vectors_have_the_least_diversity_and_opposite_ones_have_none_defined():
    assert diversity_of(*[(1, 2)] * 4)["l2_squared"] == pytest.approx(1 / 4)
    assert np.isnan(diversity_of((1,), (-1,))["l2_squared"])


def test_weight_divergences_by_hand():
    def model(weight, bias, scale):
        return {"a.weight": np.array(weight), "a.bias": np.array([bias]), "n.g": np.array([scale])}

    start = model([6.0, -8.0], 2.0, 1.0)
    ends = [model([9.0, -4.0], 3.0, 1.0), model([0.0, 0.0], 3.0, 3.0)]
    divergence = Divergence(trainable=start, shown=["a.weight", "a.bias"])
    for end in ends:
        divergence.add(start, end)
    # The weight moves by (3, 4) and (-6, 8): norms 5 and 10, from norm 10, in sum (-3, 12).
    assert {kind: rows["a.weight"] for kind, rows in divergence.tables().items()} == {
        "absolute": [5, 10],
        "relative": [0.5, 1],
        "normalised": pytest.approx([1 / 3, 2 / 3]),
        "diversity": pytest.approx([5 / 153**0.5, 10 / 153**0.5]),
    }
    assert divergence.tables(power=2)["absolute"] == {"a.weight": [25, 100], "a.bias": [1, 1]}
    assert divergence.layer_diversity() == {"a": pytest.approx((125 / 153 + 2 / 4) / 2)}
    assert divergence.mean_relative_deviation() == pytest.approx((0.75 + 0.5 + 1) / 3, rel=1e-4)
    assert start["a.weight"].tolist() == [6, -8]
