"""The page of an estimate, with its charts saved beside it as SVG. It quotes no post."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from stancelab.core.labels import LabelSet
from stancelab.report.export import get_sidecar_directory
from stancelab.report.html import render_template
from stancelab.report.model_description import join_with_conjunction, pluralize
from stancelab.report.shares.charts import draw_group_chart, draw_overall_chart, draw_time_chart
from stancelab.report.shares.methods import describe_methods
from stancelab.study.analysis_options import AnalysisOptions
from stancelab.study.estimation import Comparison, Estimate, GroupEstimate
from stancelab.study.grouping import MISSING_VALUE_GROUP_NAME, Grouping
from stancelab.study.output_table import describe_margin, describe_population, format_percent, get_effective_sample_size
from stancelab.study.ppi import estimate_difference
from stancelab.tables.overwrite import OutputFile, write_output_directory

_TITLE = "stancelab shares"
_MAX_TARGETS = 12
_MAX_BARS = 20
_MAX_CROSSED_CHARTS = 6
_MAX_TABLE_ROWS = 400
_MAX_LABELS_IN_SUMMARY = 5


@dataclass(frozen=True)
class _Block:
    """A heading, with charts and a table."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    # SVG documents, by caption.
    charts: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Section:
    """The summary and blocks of one target."""

    overall_group: GroupEstimate
    summary: str
    effective_sample_size: int
    blocks: list[_Block]


def _summarize_shares(group: GroupEstimate, labels: LabelSet, options: AnalysisOptions) -> str:
    """Return a sentence with a target's largest shares and their intervals."""
    subject = f"the {pluralize(group.post_count, 'post')} about “{group.target}”"
    if not group.shares.sample_size:
        return f"There is no overall share for {subject}."
    if options.weight:
        subject += f", weighted by “{options.weight.column.name}”"
    if options.per:
        subject += f", with each “{options.per.column.name}” counted once"
    shares = group.shares.share
    lower_bounds, upper_bounds = group.shares.interval
    clauses: list[str] = []
    for label_index in sorted(range(len(labels)), key=lambda label_index: -shares[label_index])[
        :_MAX_LABELS_IN_SUMMARY
    ]:
        bounds = f"{format_percent(lower_bounds[label_index])} to {format_percent(upper_bounds[label_index])}"
        interval = bounds if clauses else f"95% interval: {bounds}"
        clauses.append(f"{format_percent(shares[label_index])} are {labels.names[label_index]} ({interval})")
    other_count = len(labels) - len(clauses)
    rare_labels_sentence = (
        f" The table has the shares of {pluralize(other_count, 'rarer label')}." if other_count else ""
    )
    return f"Of {subject}, an estimated {join_with_conjunction(clauses)}.{rare_labels_sentence}"


def _build_table(title: str, column_names: Sequence[str], groups: Sequence[GroupEstimate], labels: LabelSet) -> _Block:
    def build_row(group: GroupEstimate) -> list[str]:
        cells = [
            f"{format_percent(share)}\n{100 * lower_bound:.1f}–{100 * upper_bound:.1f}"
            for share, lower_bound, upper_bound in zip(group.shares.share, *group.shares.interval, strict=True)
        ]
        return [", ".join(group.group_names) or group.target, *cells, f"{group.post_count:,}", f"{group.coded_count:,}"]

    note = "Below each share is its 95% interval."
    if len(groups) > _MAX_TABLE_ROWS:
        note += f" These are the first {_MAX_TABLE_ROWS} of {len(groups):,} rows. For all, write a .csv file."
    header = [", ".join(column_names), *labels.names, "Posts", "Coded"]
    return _Block(title, header, list(map(build_row, groups[:_MAX_TABLE_ROWS])), note)


def _get_title(grouping: Grouping) -> str:
    return grouping.period or grouping.column.name


def _draw_charts(caption: str, groups: Sequence[GroupEstimate], grouping: Grouping, labels: LabelSet) -> dict[str, str]:
    """Chart the groups by the last entry of `group_names`. There is no chart if no group has a coded post."""
    charted_groups = [
        group for group in groups if not (grouping.period and group.group_names[-1] == MISSING_VALUE_GROUP_NAME)
    ]
    if not any(group.shares.sample_size for group in charted_groups):
        return {}
    if grouping.period:
        return {caption: draw_time_chart(charted_groups, labels, grouping.period)}
    if len(charted_groups) > _MAX_BARS:
        charted_groups = sorted(charted_groups, key=lambda group: -group.post_count)[:_MAX_BARS]
        caption += f", the {_MAX_BARS} largest"
    return {caption: draw_group_chart(charted_groups, labels)}


def _build_breakdown(grouping: Grouping, groups: Sequence[GroupEstimate], labels: LabelSet) -> _Block:
    title = f"By {_get_title(grouping)}"
    table = _build_table(title, [grouping.column.name], groups, labels)
    return replace(table, charts=_draw_charts(title, groups, grouping, labels))


def _build_crossed_breakdown(
    groupings: Sequence[Grouping], groups: Sequence[GroupEstimate], labels: LabelSet
) -> _Block:
    """Tabulate the crossed groups. With two groupings, also chart the second for each group of a small first one."""
    title = "By " + " and ".join(map(_get_title, groupings))
    block = _build_table(title, [grouping.column.name for grouping in groupings], groups, labels)
    if len(groupings) == 2 and len(groupings[0].group_names) <= _MAX_CROSSED_CHARTS:
        for name in groupings[0].group_names:
            subgroups = [group for group in groups if group.group_names[0] == name]
            block.charts.update(_draw_charts(f"{name}, by {_get_title(groupings[1])}", subgroups, groupings[1], labels))
    return block


def _build_difference(first_group: GroupEstimate, second_group: GroupEstimate, labels: LabelSet) -> _Block:
    differences, lower_bounds, upper_bounds = estimate_difference(first_group.shares, second_group.shares)
    rows = [
        [
            name,
            format_percent(first_group.shares.share[label_index]),
            format_percent(second_group.shares.share[label_index]),
            "–" if math.isnan(differences[label_index]) else f"{100 * differences[label_index]:+.1f}",
            f"{100 * lower_bounds[label_index]:+.1f}\xa0to\xa0{100 * upper_bounds[label_index]:+.1f}",
        ]
        for label_index, name in enumerate(labels.names)
    ]
    header = ["Label", *first_group.group_names, *second_group.group_names, "Difference", "95% interval"]
    note = "In percentage points. An interval that includes 0 is no evidence of a difference."
    return _Block(
        f"Difference between {first_group.group_names[0]} and {second_group.group_names[0]}", header, rows, note
    )


def _find_default_comparisons(groupings: Sequence[Grouping]) -> Iterator[Comparison]:
    """Yield a comparison for each grouping that has exactly two groups."""
    for index, grouping in enumerate(groupings):
        names = [name for name in grouping.group_names if name != MISSING_VALUE_GROUP_NAME]
        if len(names) == 2:
            yield Comparison(index, *names)


def _build_sections(estimate: Estimate, comparisons: Sequence[Comparison]) -> Iterator[_Section]:
    labels = estimate.plan.model.label_set
    groupings = estimate.plan.groupings
    breakdowns = [estimate.estimate_groups([index]) for index in range(len(groupings))]
    crossed_grouping_indices = sorted(range(len(groupings)), key=lambda index: bool(groupings[index].period))
    crossed_groups = estimate.estimate_groups(crossed_grouping_indices) if len(groupings) > 1 else []
    pairs = [pair for comparison in comparisons for pair in estimate.iterate_pairs(comparison)]

    def filter_by_target(groups: Sequence[GroupEstimate], target: str) -> list[GroupEstimate]:
        return [group for group in groups if group.target == target]

    for overall_group in sorted(estimate.overall_groups, key=lambda group: -group.post_count)[:_MAX_TARGETS]:
        blocks = [_build_table("Overall", ["Target"], [overall_group], labels)]
        if overall_group.shares.sample_size:
            blocks[0].charts["Overall"] = draw_overall_chart(overall_group, labels)
        for grouping, groups in zip(groupings, breakdowns, strict=True):
            blocks.append(_build_breakdown(grouping, filter_by_target(groups, overall_group.target), labels))
        blocks += [
            _build_difference(first_group, second_group, labels)
            for first_group, second_group in pairs
            if first_group.target == overall_group.target
        ]
        if crossed_groups:
            crossed_groupings = [groupings[index] for index in crossed_grouping_indices]
            blocks.append(
                _build_crossed_breakdown(
                    crossed_groupings, filter_by_target(crossed_groups, overall_group.target), labels
                )
            )
        summary = _summarize_shares(overall_group, labels, estimate.plan.options)
        yield _Section(overall_group, summary, get_effective_sample_size(overall_group), blocks)


def _get_chart_files(sections: Sequence[_Section]) -> dict[str, str]:
    svg_by_name: dict[str, str] = {}
    for section in sections:
        for block in section.blocks:
            for caption, svg in block.charts.items():
                slug = re.sub(r"\W+", "-", f"{section.overall_group.target[:30]} {caption[:40]}".casefold()).strip("-")
                svg_by_name[f"{len(svg_by_name) + 1:02}-{slug}.svg"] = svg
    return svg_by_name


def write_page(
    output_file: OutputFile, estimate: Estimate, comparison: Comparison | None, margin: float | None
) -> None:
    """Write the page, and its charts into a directory beside it."""
    comparisons = [comparison] if comparison else list(_find_default_comparisons(estimate.plan.groupings))
    sections = list(_build_sections(estimate, comparisons))
    paragraph, references = describe_methods(estimate, bool(comparisons))
    all_targets_table = None
    if len(sections) < len(estimate.overall_groups):
        all_targets_table = _build_table(
            "All targets", ["Target"], estimate.overall_groups, estimate.plan.model.label_set
        )
    chart_directory = get_sidecar_directory(output_file.path, "charts")
    html = render_template(
        "shares.html",
        _TITLE,
        sections=sections,
        all_targets=all_targets_table,
        population=describe_population(estimate.plan.options),
        row_counts=estimate.notes,
        margin_advice=describe_margin(estimate, margin) if margin else "",
        paragraph=paragraph,
        references=references,
        chart_directory=chart_directory.name,
    )
    write_output_directory(chart_directory, _get_chart_files(sections), output_file.overwrite)
    output_file.write_text(html)
