import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedflower.core.class_metrics import class_metrics


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=30))
def test_they_agree_with_scikit_learns(pairs):
    true, said = np.array(pairs).T
    ours = class_metrics(metrics.confusion_matrix(true, said, labels=range(5)).tolist())
    assert ours["macro_f1"] == pytest.approx(metrics.f1_score(true, said, average="macro"))
    assert ours["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(true, said))
    theirs = metrics.precision_recall_fscore_support(true, said, labels=range(5))
    for key, values in zip(("precision", "recall", "f1"), theirs, strict=False):
        assert [each or 0 for each in ours[f"per_class_{key}"]] == pytest.approx(values)
    assert [k for k in range(5) if ours["per_class_f1"][k] is not None] == sorted({*true, *said})
