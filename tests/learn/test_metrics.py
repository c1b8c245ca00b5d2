import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as reference

from covey.learn import metrics


def pooled(count, *arrays):
    """Counts at sites of 10 and 1,000 rows, added."""
    small, large = count(*(a[:10] for a in arrays)), count(*(a[10:] for a in arrays))
    return {name: small[name] + large[name] for name in small}


@given(st.integers(2, 6), st.sampled_from([0.3, 1, 5]), st.integers(0, 99))
def test_class_scores_equal_scikit_learns_on_the_pooled_rows(classes, sharpness, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=1010)
    logits = sharpness * (rng.standard_normal((1010, classes)) + np.eye(classes)[y])
    found, p = metrics.scores(pooled(metrics.class_counts, logits, y)), softmax(logits, 1)
    average = "binary" if classes == 2 else "macro"
    auc = reference.roc_auc_score(y, p[:, 1] if classes == 2 else p, multi_class="ovr")
    assert found["accuracy"] == pytest.approx(reference.accuracy_score(y, p.argmax(1)))
    assert found["f1"] == pytest.approx(reference.f1_score(y, p.argmax(1), average=average))
    assert found["loss"] == pytest.approx(reference.log_loss(y, p), rel=1e-4)
    assert found["auc"] == pytest.approx(auc, abs=1e-3)


def test_regression_scores_equal_scikit_learns_in_the_targets_units():
    y, noise = np.random.default_rng(0).standard_normal((2, 1010, 1))
    found = metrics.scores(pooled(metrics.error_counts, y + noise / 2, y), unit=7)
    pair = 7 * y + 100, 7 * (y + noise / 2) + 100
    assert found["rmse"] == pytest.approx(reference.root_mean_squared_error(*pair))
    assert found["mae"] == pytest.approx(reference.mean_absolute_error(*pair))
    assert found["r2"] == pytest.approx(reference.r2_score(*pair))


def test_undefined_scores_are_left_out():
    assert "auc" not in metrics.scores(metrics.class_counts(np.ones((4, 1)), np.zeros(4, int)))
    assert "r2" not in metrics.scores(metrics.error_counts(np.zeros((4, 1)), np.ones((4, 1))))
