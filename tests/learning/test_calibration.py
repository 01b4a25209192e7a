import pytest
import torch

from fedflower.learning.evaluation import evaluate


def test_the_calibration_error_weighs_each_bins_gap_by_its_images():
    # Of 15 bins, 0.61 and 0.65 share one, 0.69 is in the next, and 1 is in the last.
    confidence, labels = torch.tensor([0.61, 0.65, 0.69, 1]), torch.tensor([0, 1, 0, 1])
    logits = torch.stack([confidence, 1 - confidence], dim=1).clamp(min=1e-30).log()
    expected = (2 * (0.63 - 0.5) + (1 - 0.69) + 1) / 4
    assert evaluate(logits, labels).calibration_error == pytest.approx(expected, abs=1e-6)
