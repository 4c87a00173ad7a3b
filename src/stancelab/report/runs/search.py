"""The results of hyperparameter searches."""

import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np

from stancelab.report.export import ReportBlock, ReportTable, export_table
from stancelab.report.plotting import COLOURS, create_chart, format_chart_label
from stancelab.report.runs.grouping import RunGroup, Section, find_differing_keys
from stancelab.report.runs.loading import Run
from stancelab.report.runs.tables import format_mean_std

# Overrides of these keys are dropped from the command that reruns the best trial.
_SEARCH_ONLY_KEYS = ("search", "launcher", "score_test", "logger.mode")
_VALIDATION_SPLIT_TITLES = {"cv": "Cross-validated", "dev": "Dev set"}


def _draw_scatter_plot(values: Sequence[Any], scores: Sequence[float], axis_label: str) -> str:
    """Plot each trial's score against its value of one hyperparameter, and mark the best trial."""
    is_numeric = all(type(value) in (int, float) for value in values)
    x_values = list(values) if is_numeric else [format_chart_label(str(value)[-14:]) for value in values]
    with create_chart(2.9, 2.2) as chart:
        axes = chart.figure.subplots()
        axes.scatter(x_values, scores, s=14, color=COLOURS[0], alpha=0.7)
        axes.scatter([x_values[int(np.argmax(scores))]], [max(scores)], s=60, color=COLOURS[1], marker="*")
        if is_numeric and min(values) > 0 and max(values) >= 10 * min(values):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.set_ylabel(axis_label)
    return chart.svg


def _get_validation_scores(trial: RunGroup) -> np.ndarray:
    """Return each seed's saved validation score, which avoids reading the predictions of hundreds of trials."""
    return np.array([run.get_saved_score(run.validation_split) for run in trial.runs])


def _format_value(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _build_rerun_command(run: Run) -> str:
    argv = ["stancelab", "train"]
    for override in run.config.overrides:
        key = override.partition("=")[0].lstrip("+")
        if key not in _SEARCH_ONLY_KEYS:
            argv.append(override)
    return shlex.join(argv)


def _build_search_block(search_name: str, trials: list[RunGroup], metric_title: str) -> ReportBlock:
    ranked_trials = sorted(trials, key=lambda trial: -_get_validation_scores(trial).mean())
    best_run = ranked_trials[0].first_run
    searched_keys = find_differing_keys([trial.signature for trial in ranked_trials])
    split_title = _VALIDATION_SPLIT_TITLES[best_run.validation_split]
    rows = []
    for rank, trial in enumerate(ranked_trials, 1):
        value_cells = [_format_value(trial.signature.get(key, "")) for key in searched_keys]
        rows.append([str(rank), *value_cells, format_mean_std(_get_validation_scores(trial))])
    table = ReportTable(f"search-{search_name}", "Trials, the best first", ["Rank", *searched_keys, split_title], rows)

    scores = [float(_get_validation_scores(trial).mean()) for trial in ranked_trials]
    svg_by_key = {}
    for key in searched_keys:
        values = [trial.signature.get(key) for trial in ranked_trials]
        svg_by_key[key] = _draw_scatter_plot(values, scores, f"{split_title} {metric_title}")
    content = {"table": table, "svg_by_key": svg_by_key, "command": _build_rerun_command(best_run)}
    return ReportBlock(table.key, f"Search: {search_name}", "search", content, export_table(table))


def build_search_blocks(section: Section) -> list[ReportBlock]:
    """Return a block for each hyperparameter search in a section."""
    return [
        _build_search_block(search_name, trials, section.metric_title)
        for search_name, trials in section.trials_by_search.items()
    ]
