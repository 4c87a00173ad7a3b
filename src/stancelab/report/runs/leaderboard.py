"""A section's leaderboard: each model's score and confidence interval, against the majority baseline."""

from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from stancelab.evaluation.bootstrap import compute_percentile_interval
from stancelab.evaluation.metrics import compute_confusion_matrix, compute_metric
from stancelab.report.export import ReportBlock
from stancelab.report.model_description import pluralize, summarize_members
from stancelab.report.plotting import COLOURS, GREY, create_chart, format_chart_label
from stancelab.report.runs.grouping import SPLIT_DESCRIPTIONS, RunGroup, Section
from stancelab.report.runs.methods import describe_metric


@dataclass
class LeaderboardEntry:
    """One model's score, with its 95% interval if there is one."""

    name: str
    summary: str
    score: float
    interval: tuple[float, float] | None = None

    @property
    def interval_text(self) -> str:
        """The formatted interval, or "" if there is none."""
        return "{:.1f} to {:.1f}".format(*self.interval) if self.interval else ""


@dataclass
class Leaderboard:
    """The data of the leaderboard chart."""

    entries: list[LeaderboardEntry]
    baseline: LeaderboardEntry
    ticks: list[float]
    note: str

    def get_position(self, score: float) -> float:
        """Return the position of `score`, as a percentage of the axis length."""
        return round(100 * (score - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


def _build_entry(section: Section, group: RunGroup) -> LeaderboardEntry:
    summary = summarize_members(group.first_run.members)
    entry = LeaderboardEntry(group.name, summary, group.get_mean_score(section.split))
    if section.bootstrap_scores:
        entry.interval = compute_percentile_interval(section.bootstrap_scores[group])
    return entry


def _build_baseline_entry(section: Section) -> LeaderboardEntry:
    """Return the majority baseline of the group with the most training rows."""
    group = max(section.ranked_groups, key=lambda group: group.first_run.count_rows("train"))
    first_run = group.first_run
    seed_scores = [run.get_baseline_score(section.split) for run in group.runs]
    saved_scores = [score for score in seed_scores if score is not None]
    if saved_scores:
        summary = "It always predicts the target's most frequent training label"
        if first_run.shots is not None:
            summary += f" among {pluralize(first_run.shots, 'shot')}"
        return LeaderboardEntry("Majority", summary, float(np.mean(saved_scores)))
    y_true = first_run.get_predictions(section.split).posts.labels
    confusion_matrix = compute_confusion_matrix(
        y_true, np.full_like(y_true, np.bincount(y_true).argmax()), section.labels
    )
    summary = "With no training rows, it always predicts the most frequent gold label"
    return LeaderboardEntry(
        "Majority", summary, float(compute_metric(first_run.metric, confusion_matrix, section.labels))
    )


def _compute_ticks(entries: list[LeaderboardEntry]) -> list[float]:
    scores = [entry.score for entry in entries]
    for entry in entries:
        if entry.interval:
            scores.extend(entry.interval)
    axis_min = min(scores) - 1
    # The axis extends below 0 only for a negative score, which MCC can have.
    if min(scores) >= 0:
        axis_min = max(0, axis_min)
    axis_max = min(max(scores) + 1, 100)
    return [float(tick) for tick in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(axis_min, axis_max)]


def _draw_chart(leaderboard: Leaderboard, axis_label: str) -> str:
    entries = leaderboard.entries
    with create_chart(6, 0.9 + 0.3 * len(entries)) as chart:
        axes = chart.figure.subplots()
        for row_index, entry in enumerate(entries):
            if entry.interval:
                axes.plot(entry.interval, [row_index, row_index], color=COLOURS[0], alpha=0.4, linewidth=4)
            axes.plot(entry.score, row_index, "o", color=COLOURS[0])
        axes.axvline(leaderboard.baseline.score, color=GREY, linestyle="--", label="Majority baseline")
        axes.set_yticks(range(len(entries)), [format_chart_label(entry.name) for entry in entries])
        axes.set(xticks=leaderboard.ticks, xlabel=axis_label, ylim=(len(entries) - 0.5, -0.5))
        axes.grid(axis="x")
        chart.figure.legend(loc="outside upper right")
    return chart.svg


def _describe_scores(section: Section) -> str:
    if section.has_paired_rows:
        row_count = section.ranked_groups[0].first_run.get_scores(section.split)["rows"]
        note = f"Pooled over {pluralize(row_count, 'row')}: the mean over seeds, with its 95% interval."
    elif section.has_failed_rows:
        note = "Some runs leave out rows that got no prediction, so there are no intervals or tests."
    else:
        note = "With no test set, each run is scored on its own few rows, so there are no intervals or tests."
    if section.evaluation == "cross_target":
        note += " Each post counts once for each source target."
    if section.split == "dev":
        note += " The dev set also selected each model's hyperparameters, so these scores are optimistic."
    return f"{note} {describe_metric(section)}"


def build_leaderboard_blocks(section: Section) -> list[ReportBlock]:
    """Return the leaderboard block, or no block if no group was scored."""
    if not section.ranked_groups:
        return []
    entries = [_build_entry(section, group) for group in section.ranked_groups]
    baseline = _build_baseline_entry(section)
    leaderboard = Leaderboard(entries, baseline, _compute_ticks([*entries, baseline]), _describe_scores(section))
    title = f"{section.metric_title} on {SPLIT_DESCRIPTIONS[section.split]}"
    return [ReportBlock("models", title, "leaderboard", leaderboard, {".svg": _draw_chart(leaderboard, title)})]
