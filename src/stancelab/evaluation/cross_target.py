"""The scores of `evaluation=cross_target`, where each row is predicted once by the model of each other target."""

from collections.abc import Sequence

import numpy as np

from stancelab.core.posts import group_indices_by_value
from stancelab.core.predictions import Predictions
from stancelab.evaluation.metrics import (
    METRIC_TITLES,
    Scores,
    compute_confusion_matrix,
    compute_metric,
    score_predictions,
)


def score_cross_target(predictions: Predictions, source_targets: Sequence[str], metric: str) -> Scores:
    """Return the result of `score_predictions`, plus `matrix[source][target]`, a dict of every metric.

    `source_targets` has the training target of the model that predicted each row. A target's score is the mean over its
    sources, and a pooled score counts each row once for each source.
    """
    posts = predictions.posts
    y_pred = predictions.predicted_indices
    score_matrix: dict[str, dict[str, dict[str, float]]] = {}
    cell_scores_by_target: dict[str, list[dict[str, float]]] = {}
    for (source, target), row_indices in group_indices_by_value(
        zip(source_targets, posts.targets, strict=True)
    ).items():
        confusion_matrix = compute_confusion_matrix(posts.labels[row_indices], y_pred[row_indices], predictions.labels)
        score_by_metric = {
            name: float(compute_metric(name, confusion_matrix, predictions.labels)) for name in METRIC_TITLES
        }
        score_matrix.setdefault(source, {})[target] = score_by_metric
        cell_scores_by_target.setdefault(target, []).append(score_by_metric)

    # Targets are ordered like the sources, so that the missing cells are on the matrix's diagonal.
    targets = [
        target for target in dict.fromkeys([*score_matrix, *cell_scores_by_target]) if target in cell_scores_by_target
    ]
    scores = score_predictions(predictions, metric)
    for name in METRIC_TITLES:
        score_by_target = {
            target: float(np.mean([score_by_metric[name] for score_by_metric in cell_scores_by_target[target]]))
            for target in targets
        }
        scores[f"{name}_target_mean"] = float(np.mean(list(score_by_target.values())))
        if name == metric:
            scores["by_target"] = score_by_target
    return {**scores, "matrix": score_matrix}
