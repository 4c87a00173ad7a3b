"""The source-by-target heat map of each model that was run with `evaluation=cross_target`."""

from collections.abc import Sequence

import numpy as np

from stancelab.evaluation.metrics import MAX_DISPLAYED_TARGETS
from stancelab.report.export import ReportBlock, ReportTable, export_table
from stancelab.report.plotting import create_chart, format_chart_label
from stancelab.report.runs.grouping import RunGroup, Section
from stancelab.report.runs.tables import format_mean_std

_MEAN_TITLE = "Mean"
_MAX_LABEL_LENGTH = 22
_CELL_SIZE_INCHES = 0.45
# From this fraction of the colour scale on, a cell is dark enough for white text.
_WHITE_TEXT_FRACTION = 0.6


def _collect_scores(group: RunGroup, sources: Sequence[str], targets: Sequence[str]) -> np.ndarray:
    """Return scores of shape (sources + 1, targets + 1, seeds), with the means last, and NaN for an untested pair."""
    scores = np.full((len(sources) + 1, len(targets) + 1, len(group.runs)), np.nan)
    for seed_index, run in enumerate(group.runs):
        matrix = run.get_scores("test")["matrix"]
        for source_index, source in enumerate(sources):
            for target_index, target in enumerate(targets):
                if cell := matrix.get(source, {}).get(target):
                    scores[source_index, target_index, seed_index] = cell[run.metric]
    scores[-1, :-1] = np.nanmean(scores[:-1, :-1], 0)
    scores[:, -1] = np.nanmean(scores[:, :-1], 1)
    return scores


def _draw_heat_map(table: ReportTable, means: np.ndarray, colour_range: tuple[float, float]) -> str:
    row_count, column_count = means.shape
    white_text_threshold = np.interp(_WHITE_TEXT_FRACTION, (0, 1), colour_range)
    with create_chart(2 + _CELL_SIZE_INCHES * 1.2 * column_count, 1.3 + _CELL_SIZE_INCHES * row_count) as chart:
        axes = chart.figure.subplots()
        axes.pcolormesh(means, cmap="Blues", vmin=colour_range[0], vmax=colour_range[1], edgecolors="white")
        for (row_index, column_index), score in np.ndenumerate(means):
            if not np.isnan(score):
                colour = "white" if score > white_text_threshold else "black"
                axes.text(column_index + 0.5, row_index + 0.5, f"{score:.1f}", ha="center", va="center", color=colour)
        target_labels = [format_chart_label(name, _MAX_LABEL_LENGTH) for name in table.header[1:]]
        source_labels = [format_chart_label(row[0], _MAX_LABEL_LENGTH) for row in table.rows]
        axes.set_xticks(np.arange(column_count) + 0.5, target_labels, rotation=35, ha="right", rotation_mode="anchor")
        axes.set_yticks(np.arange(row_count) + 0.5, source_labels)
        axes.axhline(row_count - 1, color="white", linewidth=5)
        axes.axvline(column_count - 1, color="white", linewidth=5)
        axes.set(xlabel="Tested on", ylabel="Trained on", ylim=(row_count, 0))
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0)
    return chart.svg


def build_transfer_matrix_blocks(section: Section) -> list[ReportBlock]:
    """Return a heat map with its table for each model of a `cross_target` section. They share one colour scale."""
    if section.evaluation != "cross_target":
        return []
    sources = list(section.ranked_runs[0].get_scores("test")["matrix"])
    targets = section.common_targets
    scores_by_group = {group: _collect_scores(group, sources, targets) for group in section.ranked_groups}
    all_means = [scores.mean(-1) for scores in scores_by_group.values()]
    colour_range = (float(np.nanmin(all_means)), float(np.nanmax(all_means)))
    note = (
        f"{section.metric_title} of a model that was trained on the row's target, on the column's target: the mean ± "
        "the standard deviation over seeds."
    )
    blocks = []
    for (group, scores), means in zip(scores_by_group.items(), all_means, strict=True):
        rows = [
            [source, *("" if np.isnan(cell).any() else format_mean_std(cell, 1) for cell in row_scores)]
            for source, row_scores in zip([*sources, _MEAN_TITLE], scores, strict=True)
        ]
        header = ["Trained on", *targets, _MEAN_TITLE]
        table = ReportTable(f"matrix-{group.name}", f"Source by target: {group.name}", header, rows, note)
        if max(len(sources), len(targets)) > MAX_DISPLAYED_TARGETS:
            blocks.append(ReportBlock.from_table(table))
            continue
        svg = _draw_heat_map(table, means, colour_range)
        files = {**export_table(table), ".svg": svg}
        blocks.append(ReportBlock(table.key, table.title, "figure", {"svg": svg, "table": table}, files))
    return blocks
