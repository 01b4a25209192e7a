import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from fedflower.core.class_metrics import class_metrics, interval, shown_accuracy, shown_gain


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


@pytest.mark.parametrize(("right", "examples"), [(0, 1), (6, 6), (3, 7), (375, 450), (1, 10**6)])
def test_the_interval_is_wilsons(right, examples):
    theirs = stats.binomtest(right, examples).proportion_ci(method="wilson")
    assert interval(right / examples, examples) == pytest.approx(list(theirs))


def test_the_interval_of_balanced_accuracy_covers_the_truth_beside_a_rare_class():
    rng, sizes, truth = np.random.default_rng(0), np.array([5, 400, 400]), np.array([0.6, 0.9, 1])
    covered = []
    for right in rng.binomial(sizes, truth, (400, 3)):
        confusion = np.diag(right) + np.roll(np.diag(sizes - right), 1, axis=1)
        low, high = class_metrics(confusion)["balanced_accuracy_interval"]
        covered.append(low <= truth.mean() <= high)
    assert 0.93 < np.mean(covered) < 1


def test_an_accuracy_shows_no_more_digits_than_its_images_give():
    assert shown_accuracy(1, 6) == "100% (95% CI 61-100%, n=6)"
    assert shown_accuracy(375 / 450, 450) == "83.3% (95% CI 79.6-86.5%, n=450)"
    assert shown_accuracy(0.9734, 10_000) == "97.34% (95% CI 97.01-97.64%, n=10,000)"
    assert (shown_accuracy(None, 0), shown_accuracy(7.0, 5)) == ("unknown", "700%")


def test_the_commonest_mistakes_come_first():
    assert class_metrics([[9, 1, 0], [0, 9, 3], [0, 0, 9]])["most_confused"] == [
        [1, 2, 3],
        [0, 1, 1],
    ]


def test_a_gain_on_few_images_is_said_to_be_in_doubt():
    assert shown_gain(0.75, 1.0, 8) == "-25.0 points, which is within that interval"
    assert shown_gain(0.75, 1.0, 80) == shown_gain(0.75, 1.0) == "-25.0 points"
