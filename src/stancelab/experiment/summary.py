"""The score tables that are printed at the end of a run and of a sweep."""

from collections.abc import Sequence
from typing import Any

from stancelab.datasets.target_splits import EVALUATION_TITLES
from stancelab.evaluation.metrics import MAX_DISPLAYED_TARGETS, METRIC_TITLES, Scores
from stancelab.evaluation.published import (
    PAPER_SCORES,
    PAPER_SCORES_BY_TARGET,
    SHARED_TASK_BEST_SCORES,
    get_paper_model_name,
    get_paper_score,
)
from stancelab.experiment.records import JobResult, RunMetrics
from stancelab.utils.console import show_table

# The keys of the aggregate rows are tuples, so that they cannot collide with a target's name.
_POOLED_ROW_KEY = ("Pooled",)
_TARGET_MEAN_ROW_KEY = ("Target mean",)

# Maps a target, or the key of an aggregate row, to its score.
ScoreColumn = dict[Any, float]


def _build_score_column(scores: Scores | None, metric: str) -> ScoreColumn:
    if not scores:
        return {}
    return {
        **scores["by_target"],
        _TARGET_MEAN_ROW_KEY: scores[f"{metric}_target_mean"],
        _POOLED_ROW_KEY: scores[metric],
    }


def _build_published_columns(dataset_name: str, run_name: str) -> dict[str, ScoreColumn]:
    """Return, by title, the column of published F_avg scores for the data set, if it has any."""
    if dataset_name in PAPER_SCORES:
        model_name = get_paper_model_name(run_name)
        column: ScoreColumn = {_POOLED_ROW_KEY: PAPER_SCORES[dataset_name][model_name]}
        for target, score_by_model in PAPER_SCORES_BY_TARGET.get(dataset_name, {}).items():
            column[target] = score_by_model[model_name]
        return {f"Paper's {model_name.upper()}": column}
    if dataset_name in SHARED_TASK_BEST_SCORES:
        return {"Shared task's best": {_POOLED_ROW_KEY: SHARED_TASK_BEST_SCORES[dataset_name]}}
    return {}


def show_run(metrics: RunMetrics) -> None:
    """Print a run's scores, with a row for each target and a column for each split."""
    dataset_name = metrics.data.name
    metric = metrics.metric
    scores_by_title = {
        "Cross-validated": metrics.cv,
        "Dev": metrics.dev,
        "Test": metrics.test,
        **{f"Test, {subset}": scores for subset, scores in metrics.test_subsets.items()},
        "Test, refit": metrics.test_refit,
        "Majority": metrics.baseline_test or metrics.baseline_validation,
    }
    columns = {title: _build_score_column(scores, metric) for title, scores in scores_by_title.items() if scores}
    if not columns:
        return
    if metrics.test and metric == "f_avg" and not metrics.evaluation:
        columns |= _build_published_columns(dataset_name, metrics.name)
    targets: dict[str, None] = {}
    for column in columns.values():
        targets |= dict.fromkeys(key for key in column if isinstance(key, str))
    row_keys: list[Any] = [_POOLED_ROW_KEY, _TARGET_MEAN_ROW_KEY]
    if len(targets) <= MAX_DISPLAYED_TARGETS:
        row_keys = [*targets, _TARGET_MEAN_ROW_KEY, _POOLED_ROW_KEY]
    rows = []
    for key in row_keys:
        row_title = key if isinstance(key, str) else key[0]
        rows.append([row_title, *(column.get(key) for column in columns.values())])
    disclaimer = " (model-written posts, not a benchmark)" if dataset_name == "sample" else ""
    protocol_suffix = f", {EVALUATION_TITLES[metrics.evaluation]}" if metrics.evaluation else ""
    title = (
        f"{METRIC_TITLES[metric]} of {metrics.name} on {dataset_name}{disclaimer}{protocol_suffix}, seed {metrics.seed}"
    )
    if metrics.test and "matrix" in metrics.test and len(targets) <= MAX_DISPLAYED_TARGETS:
        _show_matrix(title, metrics.test, metric)
        title = "Each target's mean over its sources"
    show_table(title, ["Target", *columns], rows)


def _show_matrix(title: str, scores: Scores, metric: str) -> None:
    """Print the scores of `evaluation=cross_target`, with a row for each source and a column for each target."""
    targets = list(scores["by_target"])
    rows = []
    for source, cell_by_target in scores["matrix"].items():
        rows.append([source, *(cell_by_target.get(target, {}).get(metric) for target in targets)])
    show_table(title, ["Trained on", *targets], rows)


def _get_sweep_scores(metrics: RunMetrics) -> list[float | None]:
    """Return a job's scores, in the order of the sweep table's numeric columns."""
    validation_column = _build_score_column(metrics.validation_scores, metrics.metric)
    test_column = _build_score_column(metrics.test, metrics.metric)
    baseline_column = _build_score_column(metrics.baseline_test or metrics.baseline_validation, metrics.metric)
    is_comparable = test_column and metrics.metric == "f_avg" and not metrics.evaluation
    paper_score = get_paper_score(metrics.data.name, metrics.name) if is_comparable else None
    return [
        validation_column.get(_POOLED_ROW_KEY),
        test_column.get(_POOLED_ROW_KEY),
        test_column.get(_TARGET_MEAN_ROW_KEY),
        baseline_column.get(_POOLED_ROW_KEY),
        paper_score,
    ]


def show_sweep(jobs: Sequence[JobResult]) -> None:
    """Print a sweep's scores, with a row for each job, titled by the overrides that differ between jobs."""
    shared_overrides = set.intersection(*(set(job.overrides) for job in jobs))
    header = ["Job", "Status", "Metric", "CV or dev", "Test", "Target mean", "Majority", "Paper"]
    rows: list[list[object]] = []
    for job in jobs:
        title = " ".join(override for override in job.overrides if override not in shared_overrides)
        metrics = job.metrics
        if metrics:
            rows.append([title or metrics.name, job.status, METRIC_TITLES[metrics.metric], *_get_sweep_scores(metrics)])
        else:
            empty_cells = [None] * (len(header) - 2)
            rows.append([title or None, job.status, *empty_cells])
    show_table("The score of each job", header, rows, text_column_count=3)
