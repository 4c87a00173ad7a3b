"""Score as a function of the number of labelled rows, from a sweep over `data.shots`."""

import numpy as np

from stancelab.report.export import ReportBlock, ReportTable, export_table
from stancelab.report.plotting import COLOURS, create_chart, format_chart_label
from stancelab.report.runs.grouping import SPLIT_DESCRIPTIONS, RunGroup, Section, group_by
from stancelab.report.runs.tables import format_mean_std


def _get_rows_per_target(group: RunGroup) -> float:
    """Return the mean number of training rows per target. It is below `data.shots` if a target has fewer rows."""
    run = group.first_run
    return run.count_rows("train") / max(1, len(run.data.label_counts["train"]))


def _draw_chart(section: Section, groups_by_name: dict[str, list[RunGroup]]) -> str:
    tick_row_counts = sorted({round(_get_rows_per_target(group)) for group in section.ranked_groups})
    with create_chart(5.4, 3.2) as chart:
        axes = chart.figure.subplots()
        lines = []
        for curve_index, groups in enumerate(groups_by_name.values()):
            colour = COLOURS[curve_index % len(COLOURS)]
            row_counts = [_get_rows_per_target(group) for group in groups]
            group_scores = [group.get_seed_scores(section.split) for group in groups]
            mean_scores = np.array([scores.mean() for scores in group_scores])
            score_stds = np.array([scores.std(ddof=1) if len(scores) > 1 else 0 for scores in group_scores])
            axes.fill_between(
                row_counts, mean_scores - score_stds, mean_scores + score_stds, color=colour, alpha=0.15, linewidth=0
            )
            lines.append(
                axes.errorbar(
                    row_counts, mean_scores, score_stds, color=colour, marker="o", markersize=4, elinewidth=0.8
                )
            )
        # The scale is logarithmic, but linear near zero so that 0 shots can be plotted.
        axes.set_xscale("symlog", linthresh=min((tick for tick in tick_row_counts if tick), default=1), linscale=0.4)
        axes.set_xticks(tick_row_counts, [f"{tick:,}" for tick in tick_row_counts])
        axes.minorticks_off()
        axes.set(xlabel="Labelled training rows per target", ylabel=section.metric_title)
        axes.grid(axis="y")
        axes.legend(lines, map(format_chart_label, groups_by_name))
    return chart.svg


def _format_row(group: RunGroup, split: str) -> list[str]:
    run = group.first_run
    return [
        group.base_name,
        "all" if run.shots is None else str(run.shots),
        format_mean_std(group.get_seed_scores(split)),
        f"{run.count_rows('train'):,}",
        str(len(group.runs)),
    ]


def build_few_shot_blocks(section: Section) -> list[ReportBlock]:
    """Return the few-shot chart with its table, or no block unless the runs differ in `data.shots`."""
    if len({group.first_run.shots for group in section.ranked_groups}) < 2:
        return []
    sorted_groups = sorted(section.ranked_groups, key=_get_rows_per_target)
    groups_by_name = group_by(sorted_groups, lambda group: group.base_name)
    rows = [_format_row(group, section.split) for groups in groups_by_name.values() for group in groups]
    note = (
        f"{section.metric_title} on {SPLIT_DESCRIPTIONS[section.split]}: the mean ± the standard deviation over seeds. "
        "Each seed samples different rows."
    )
    header = ["Model", "Shots", "Pooled", "Training rows", "Seeds"]
    table = ReportTable("shots", "Score against labels", header, rows, note)
    svg = _draw_chart(section, groups_by_name)
    files = {**export_table(table), ".svg": svg}
    return [ReportBlock(table.key, table.title, "figure", {"svg": svg, "table": table}, files)]
