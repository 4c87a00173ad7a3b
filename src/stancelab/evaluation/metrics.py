"""Classification metrics, times 100. Every score in stancelab is computed here, from a confusion matrix."""

from typing import Any

import numpy as np

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts, group_indices_by_value
from stancelab.core.predictions import Predictions

METRIC_TITLES = {"f_avg": "F_avg", "macro_f1": "Macro-F1", "accuracy": "Accuracy", "mcc": "MCC"}
# With more targets than this, tables omit the per-target rows and show the pooled score first.
MAX_DISPLAYED_TARGETS = 30
_CALIBRATION_BIN_COUNT = 10


# The documented keys of a split's scores: each metric, pooled and with `_target_mean`, and `rows`, `by_class`,
# `confusion` and `by_target`. A run adds `calibration_error`, and where they apply `by_fold` and `failed_rows`.
Scores = dict[str, Any]


def compute_confusion_matrix(y_true: np.ndarray, y_pred: np.ndarray, labels: LabelSet) -> np.ndarray:
    """Return counts of shape (labels, labels), with gold labels as rows and predicted labels as columns."""
    return np.bincount(y_true * len(labels) + y_pred, minlength=len(labels) ** 2).reshape(len(labels), -1)


def _compute_percentage(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return 100 * numerator / np.where(denominator > 0, denominator, 1)


def compute_metric(metric: str, confusion_matrix: np.ndarray, labels: LabelSet) -> np.ndarray:
    """Compute a metric from one confusion matrix, or from each matrix in a stack.

    F_avg is the mean F1 of the polar labels, so NONE rows count only as their false positives and false negatives.
    A label that occurs in neither the gold labels nor the predictions is excluded from a mean F1.

    Args:
        metric: A key of `METRIC_TITLES`.
        matrix: Confusion matrices of shape (..., labels, labels).
        labels: The label set that indexes the matrices.

    Returns:
        Scores of shape (...), times 100.
    """
    correct_counts = confusion_matrix.diagonal(axis1=-2, axis2=-1)
    gold_counts = confusion_matrix.sum(-1, float)
    predicted_counts = confusion_matrix.sum(-2, float)
    row_count = gold_counts.sum(-1)
    if metric == "accuracy":
        return _compute_percentage(correct_counts.sum(-1), row_count)
    if metric == "mcc":
        covariance = correct_counts.sum(-1) * row_count - (gold_counts * predicted_counts).sum(-1)
        gold_variance = row_count**2 - (gold_counts**2).sum(-1)
        predicted_variance = row_count**2 - (predicted_counts**2).sum(-1)
        return _compute_percentage(covariance, np.sqrt(gold_variance * predicted_variance))
    label_indices = labels.polar_label_indices if metric == "f_avg" else slice(None)
    f1_scores = _compute_percentage(2 * correct_counts, gold_counts + predicted_counts)[..., label_indices]
    present_label_count = (gold_counts + predicted_counts > 0)[..., label_indices].sum(-1)
    # If none of the averaged labels occurs, there is no error on them, so the score is 100.
    return np.where(present_label_count > 0, f1_scores.sum(-1) / np.maximum(present_label_count, 1), 100)


def _compute_class_scores(confusion_matrix: np.ndarray, labels: LabelSet) -> dict[str, dict[str, float]]:
    """Return each label's precision, recall and F1."""
    correct_counts = confusion_matrix.diagonal()
    gold_counts = confusion_matrix.sum(1)
    predicted_counts = confusion_matrix.sum(0)
    precisions = _compute_percentage(correct_counts, predicted_counts)
    recalls = _compute_percentage(correct_counts, gold_counts)
    f1_scores = _compute_percentage(2 * correct_counts, gold_counts + predicted_counts)
    return {
        name: {"precision": float(precision), "recall": float(recall), "f1": float(f1)}
        for name, precision, recall, f1 in zip(labels.names, precisions, recalls, f1_scores, strict=True)
    }


def compute_scores(posts: Posts, y_pred: np.ndarray, labels: LabelSet, metric: str) -> Scores:
    """Compute every metric, pooled and averaged over targets. The `by_target` entry uses `metric`."""
    pooled_matrix = compute_confusion_matrix(posts.labels, y_pred, labels)
    indices_by_target = group_indices_by_value(posts.targets)
    target_matrices = np.stack(
        [
            compute_confusion_matrix(posts.labels[indices], y_pred[indices], labels)
            for indices in indices_by_target.values()
        ]
    )
    target_scores = {name: compute_metric(name, target_matrices, labels) for name in METRIC_TITLES}
    return {
        **{name: float(compute_metric(name, pooled_matrix, labels)) for name in METRIC_TITLES},
        **{f"{name}_target_mean": float(values.mean()) for name, values in target_scores.items()},
        "rows": len(posts),
        "by_class": _compute_class_scores(pooled_matrix, labels),
        "confusion": pooled_matrix.tolist(),
        "by_target": dict(zip(indices_by_target, target_scores[metric].tolist(), strict=True)),
    }


def score_predictions(predictions: Predictions, metric: str) -> Scores:
    """Return the result of `compute_scores`, plus the expected calibration error."""
    posts = predictions.posts
    y_pred = predictions.predicted_indices
    confidence = predictions.probabilities.max(1)
    bin_indices = np.minimum(confidence * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    calibration_error = abs(np.bincount(bin_indices, confidence - (y_pred == posts.labels))).sum() / len(posts)
    return {
        **compute_scores(posts, y_pred, predictions.labels, metric),
        "calibration_error": 100 * float(calibration_error),
    }
