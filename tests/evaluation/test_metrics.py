"""The metrics against scikit-learn, and the bootstrap on models of known accuracy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

from stancelab.core.labels import STANCES
from stancelab.core.posts import Posts
from stancelab.evaluation.bootstrap import compute_bootstrap_scores, compute_p_value, compute_percentile_interval
from stancelab.evaluation.metrics import compute_scores

NONE_INDEX = STANCES.names.index("NONE")


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1))
def test_metrics_equal_scikit_learn(label_pairs):
    y_true, y_pred = np.array(label_pairs).T
    posts = Posts.from_texts([""] * len(y_true), ["t"] * len(y_true), y_true)
    scores = compute_scores(posts, y_pred, STANCES, "f_avg")
    polar_labels = sorted({*y_true, *y_pred} - {NONE_INDEX})
    expected = {
        "f_avg": f1_score(y_true, y_pred, labels=polar_labels, average="macro") if polar_labels else 1,
        "macro_f1": f1_score(y_true, y_pred, average="macro"),
        "accuracy": accuracy_score(y_true, y_pred),
        "mcc": matthews_corrcoef(y_true, y_pred),
    }
    assert {metric: scores[metric] / 100 for metric in expected} == pytest.approx(expected)


@pytest.fixture(scope="module")
def bootstrap_scores():
    """The scores of a model with 80% accuracy, a model with 60%, and a copy of the first, each with two seeds."""
    rng = np.random.default_rng(0)
    y_true = rng.integers(3, size=600)

    def simulate_predictions(accuracy):
        return np.where(rng.random((2, 600)) < accuracy, y_true, (y_true + 1) % 3)

    strong_predictions = simulate_predictions(0.8)
    weak_predictions = simulate_predictions(0.6)
    y_pred_by_model = [strong_predictions, weak_predictions, strong_predictions.copy()]
    scores = compute_bootstrap_scores(y_true, y_pred_by_model, STANCES, "f_avg")
    return dict(zip(("strong", "weak", "strong_copy"), scores, strict=True))


def test_p_value_is_small_for_different_models(bootstrap_scores):
    assert compute_p_value(bootstrap_scores["strong"] - bootstrap_scores["weak"]) < 0.01


def test_p_value_is_large_for_identical_models(bootstrap_scores):
    assert compute_p_value(bootstrap_scores["strong"] - bootstrap_scores["strong_copy"]) > 0.5


def test_percentile_interval_contains_the_true_score(bootstrap_scores):
    lower_bound, upper_bound = compute_percentile_interval(bootstrap_scores["strong"])
    assert 72 < lower_bound < 80 < upper_bound < 87
