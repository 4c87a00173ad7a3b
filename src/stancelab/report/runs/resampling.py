"""The bootstrap of the scores that a report shows: pooled, of one target, or the mean over targets."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from stancelab.evaluation.bootstrap import RowGrouping, choose_resample_count, compute_bootstrap_scores
from stancelab.report.runs.loading import Run


def get_resample_count(model_count: int) -> int:
    """Return the number of resamples for tests of all pairs of `model_count` models."""
    return choose_resample_count(model_count * (model_count - 1) // 2)


def _encode_as_indices(values: Iterable[Hashable]) -> np.ndarray:
    """Replace each value by the index of its first occurrence among the distinct values."""
    index_by_value: dict[Hashable, int] = {}
    return np.array([index_by_value.setdefault(value, len(index_by_value)) for value in values])


def resample_scores(
    runs_by_model: Sequence[Sequence[Run]], split: str, mean_targets: Sequence[str] | None = None
) -> np.ndarray:
    """Return bootstrap scores of shape (models, resamples), from runs that were all scored on the same rows.

    A score is the mean over `mean_targets`, or with None it is pooled. Under `cross_target`, a target's score is the
    mean over its sources, and a post's predictions from all sources are drawn together, since they are not independent.
    """
    first_run = runs_by_model[0][0]
    posts = first_run.get_predictions(split).posts
    selected_targets = set(posts.targets if mean_targets is None else mean_targets)
    row_mask = np.array([target in selected_targets for target in posts.targets])
    posts = posts.filter_rows(row_mask)
    sources = list(compress(first_run.get_sources(split), row_mask))

    grouping = RowGrouping.from_row_count(len(posts))
    if sources:
        post_keys = zip(posts.ids, posts.targets, posts.texts, strict=True)
        grouping = replace(grouping, unit_indices=_encode_as_indices(post_keys))
    if mean_targets is not None:
        pairs = list(zip(sources or [""] * len(posts), posts.targets, strict=True))
        subset_targets = [target for _, target in dict.fromkeys(pairs)]
        source_counts = Counter(subset_targets)
        weights = np.array([1 / source_counts[target] for target in subset_targets])
        grouping = replace(grouping, subset_indices=_encode_as_indices(pairs), subset_weights=weights)

    y_pred_by_model = [
        np.stack([run.get_predictions(split).predicted_indices[row_mask] for run in runs]) for runs in runs_by_model
    ]
    resample_count = get_resample_count(len(runs_by_model))
    return compute_bootstrap_scores(
        posts.labels, y_pred_by_model, first_run.labels, first_run.metric, grouping, resample_count
    )
