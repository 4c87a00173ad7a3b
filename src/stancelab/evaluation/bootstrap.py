"""Bootstrap confidence intervals and paired tests that resample both rows and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from stancelab.core.labels import LabelSet
from stancelab.evaluation.metrics import compute_metric

RESAMPLE_COUNT = 2000
MIN_P_VALUE = 2 / (RESAMPLE_COUNT + 1)
SIGNIFICANCE_LEVEL = 0.05
_RESAMPLES_PER_TEST = 100
_MAX_RESAMPLE_COUNT = 20_000
# Bounds the memory of one chunk's (rows, resamples) count matrix.
_MAX_CHUNK_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class RowGrouping:
    """Which rows are resampled together, and which are scored together."""

    # (rows,), from 0 without gaps. Rows with one index, such as several predictions of one post, are drawn as a unit.
    unit_indices: np.ndarray
    # (rows,), indices into `subset_weights`. A score is the weighted mean of the subsets' scores.
    subset_indices: np.ndarray
    subset_weights: np.ndarray

    @classmethod
    def from_row_count(cls, row_count: int) -> "RowGrouping":
        """Return the grouping of a pooled score over independent rows."""
        return cls(np.arange(row_count), np.zeros(row_count, int), np.ones(1))


def _build_cell_indicator(
    y_true: np.ndarray, y_pred: np.ndarray, label_count: int, grouping: RowGrouping
) -> sparse.csr_array:
    """Return counts of shape (runs * subsets * label_count**2, units) that map units to confusion matrix cells."""
    run_count = len(y_pred)
    subset_count = len(grouping.subset_weights)
    matrix_indices = np.arange(run_count)[:, None] * subset_count + grouping.subset_indices
    cell_indices = matrix_indices * label_count**2 + y_true * label_count + y_pred
    unit_indices = np.tile(grouping.unit_indices, run_count)
    return sparse.csr_array(
        (np.ones(cell_indices.size, np.float32), (cell_indices.ravel(), unit_indices)),
        shape=(run_count * subset_count * label_count**2, unit_indices.max() + 1),
    )


def compute_bootstrap_scores(
    y_true: np.ndarray,
    y_pred_by_model: Sequence[np.ndarray],
    labels: LabelSet,
    metric: str,
    grouping: RowGrouping | None = None,
    resample_count: int = RESAMPLE_COUNT,
) -> np.ndarray:
    """Return each model's score on each bootstrap resample, averaged over resampled seeds.

    All models are scored on the same resampled rows, so differences between their scores are paired.

    Args:
        y_true: Gold label indices, of shape (rows,).
        y_pred_by_model: For each model, predicted label indices of shape (seeds, rows).
        labels: The label set that the indices refer to.
        metric: A key of `METRIC_TITLES`.
        grouping: The units to resample and the subsets to average. By default, the score is pooled over single rows.
        resample_count: The number of resamples.

    Returns:
        Scores of shape (models, resample_count).
    """
    rng = np.random.default_rng(0)
    label_count = len(labels)
    grouping = grouping or RowGrouping.from_row_count(len(y_true))
    cell_indicator = _build_cell_indicator(y_true, np.concatenate(y_pred_by_model), label_count, grouping)
    unit_count = cell_indicator.shape[1]
    chunk_count = min(resample_count, 1 + resample_count * max(cell_indicator.shape) // _MAX_CHUNK_ELEMENTS)
    chunk_scores = []
    for resample_indices in np.array_split(np.arange(resample_count), chunk_count):
        draw_counts = [
            np.bincount(rng.integers(unit_count, size=unit_count), minlength=unit_count) for _ in resample_indices
        ]
        cell_counts = cell_indicator @ np.stack(draw_counts, 1).astype(np.float32)
        confusion_matrices = cell_counts.T.reshape(
            len(resample_indices), -1, len(grouping.subset_weights), label_count, label_count
        )
        # A subset from which no row was drawn has no score.
        weights = grouping.subset_weights * confusion_matrices.any((-2, -1))
        chunk_scores.append(np.average(compute_metric(metric, confusion_matrices, labels), -1, weights))

    model_boundaries = np.cumsum([len(y_pred) for y_pred in y_pred_by_model])[:-1]
    model_scores = []
    for seed_scores in np.split(np.concatenate(chunk_scores), model_boundaries, axis=1):
        seed_indices = rng.integers(seed_scores.shape[1], size=seed_scores.shape)
        model_scores.append(np.take_along_axis(seed_scores, seed_indices, 1).mean(1))
    return np.stack(model_scores)


def compute_percentile_interval(samples: np.ndarray) -> tuple[float, float]:
    """Return the 2.5th and 97.5th percentiles of `samples`."""
    lower_bound, upper_bound = np.percentile(samples, [2.5, 97.5])
    return float(lower_bound), float(upper_bound)


def compute_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value of the null hypothesis that the resampled `differences` are centred on 0."""
    tail_count = min(np.sum(differences <= 0), np.sum(differences >= 0))
    return float(min(1, 2 * (tail_count + 1) / (len(differences) + 1)))


def choose_resample_count(test_count: int) -> int:
    """Return enough resamples for the smallest possible p-value to stay significant when corrected for `test_count`."""
    return int(np.clip(_RESAMPLES_PER_TEST * test_count, RESAMPLE_COUNT, _MAX_RESAMPLE_COUNT))


def adjust_p_values(p_values: Sequence[float]) -> np.ndarray:
    """Return Holm's adjusted p-values, which control the family-wise error rate, in the order of `p_values`."""
    order = np.argsort(p_values)
    scaled_values = np.asarray(p_values, float)[order] * np.arange(len(order), 0, -1)
    adjusted_values = np.empty(len(order))
    adjusted_values[order] = np.minimum(1, np.maximum.accumulate(scaled_values))
    return adjusted_values
