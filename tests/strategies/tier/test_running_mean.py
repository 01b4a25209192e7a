from fractions import Fraction

import numpy as np
import pytest

from strategies.messaging import ModelSpec
from strategies.tier.payloads import RunningMean


@pytest.mark.parametrize(
    "weights",
    [(13,), (13, 13, 13), (13, 13, 5, 13), (5, 13, 13), (5, 13, 5), (1e-300, 2**53, 2**53)],
)
def test_the_mean_is_weighted_whichever_weights_are_equal(weights):
    models = np.random.default_rng(0).normal(size=(len(weights) + 1, 4)).astype(np.float32)
    base = {"w": models[0]}
    mean = RunningMean(ModelSpec(base), base, weighted=True)
    for model, weight in zip(models[1:], weights, strict=True):
        mean.add({"w": model}, weight)
    shares = [float(Fraction(each) / sum(map(Fraction, weights))) for each in weights]
    change, _ = mean.finish(None, [])
    np.testing.assert_allclose(change, np.array(shares) @ models[1:] - models[0], atol=1e-14)
