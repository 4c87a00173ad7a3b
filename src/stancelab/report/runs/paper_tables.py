"""The tables for a paper: models by targets and models by data sets, with the best in bold and significance marks."""

from collections.abc import Sequence

import numpy as np

from stancelab.evaluation.bootstrap import SIGNIFICANCE_LEVEL
from stancelab.evaluation.metrics import MAX_DISPLAYED_TARGETS
from stancelab.report.export import ReportBlock, ReportTable, export_paper_table
from stancelab.report.model_description import join_with_conjunction
from stancelab.report.runs.comparison import Comparison, compare_pooled_scores, compare_target_means
from stancelab.report.runs.grouping import SPLIT_DESCRIPTIONS, Section, group_by
from stancelab.report.runs.tables import format_mean_std

ALL_DATASETS_TITLE = "all data sets"

_SIGNIFICANCE_MARK = "†"
_MISSING_CELL = "–"
_DECIMAL_COUNT = 1
_PROTOCOL_SENTENCES = {
    "leave_one_target_out": "Each target is scored by a model that was trained on the other targets.",
    "cross_target": "A target's score is the mean over the models that were each trained on one other target.",
}

# A column's title and scores.
_Column = tuple[str, Comparison]


def _describe_table_notation(columns: Sequence[_Column]) -> list[str]:
    """Return the sentences of a caption that explain the notation."""
    comparisons = [comparison for _, comparison in columns]
    seed_counts = sorted({len(scores) for comparison in comparisons for scores in comparison.seed_scores.values()})
    if seed_counts == [1]:
        sentences = ["Each score is from one seed."]
    else:
        sentences = [f"Mean ± standard deviation over {join_with_conjunction(seed_counts, 'or')} seeds."]
    compared_columns = [(title, comparison) for title, comparison in columns if len(comparison.seed_scores) > 1]
    untested_titles = [title for title, comparison in compared_columns if not comparison.adjusted_p_values]
    if compared_columns:
        sentences.append("The best of each column is in bold.")
    if len(untested_titles) < len(compared_columns):
        units = "rows" if seed_counts == [1] else "rows and seeds"
        sentences.append(
            f"{_SIGNIFICANCE_MARK} marks a score significantly below it (p < {SIGNIFICANCE_LEVEL}, two-sided paired "
            f"bootstrap of the {units}, with Holm's correction for all pairs of models in the column)."
        )
    if untested_titles:
        scope = "" if len(untested_titles) == len(columns) else f" on {join_with_conjunction(untested_titles)}"
        sentences.append(f"The models were scored on different rows{scope}, so those differences were not tested.")
    return sentences


def _format_mean(seed_scores: np.ndarray) -> str:
    return f"{seed_scores.mean():.{_DECIMAL_COUNT}f}"


def _build_block(columns: Sequence[_Column], caption_sentences: Sequence[str], latex_label: str) -> ReportBlock:
    """Return the block of a table with a row for each model's name, in descending order of the last column's score."""
    row_index_by_name: dict[str, int] = {}
    for _, comparison in reversed(columns):
        for group, _ in sorted(comparison.seed_scores.items(), key=lambda item: -item[1].mean()):
            row_index_by_name.setdefault(group.name, len(row_index_by_name))
    rows = [[name, *[_MISSING_CELL] * len(columns)] for name in row_index_by_name]
    bold_cells = set()
    for column_index, (_, comparison) in enumerate(columns, 1):
        best_mean = _format_mean(comparison.seed_scores[comparison.best_group])
        for group, seed_scores in comparison.seed_scores.items():
            row_index = row_index_by_name[group.name]
            mark = _SIGNIFICANCE_MARK if comparison.is_significantly_worse(group) else ""
            rows[row_index][column_index] = format_mean_std(seed_scores, _DECIMAL_COUNT) + mark
            if len(comparison.seed_scores) > 1 and _format_mean(seed_scores) == best_mean:
                bold_cells.add((row_index, column_index))
    header = ["Model", *(title for title, _ in columns)]
    caption = " ".join([*caption_sentences, *_describe_table_notation(columns)])
    table = ReportTable("paper", "Table for the paper", header, rows, caption, bold_cells)
    return ReportBlock(table.key, table.title, "table", table, export_paper_table(table, latex_label))


def _get_caveats(sections: Sequence[Section]) -> list[str]:
    """Return the caveats of the sections' data sets, each with its data set's name if there are several data sets."""
    sources = dict.fromkeys(section.dataset_source for section in sections)
    return [
        f"On {source.name}: {source.caveat}" if len(sources) > 1 else source.caveat
        for source in sources
        if source and source.caveat
    ]


def _is_reported_by_target_mean(section: Section) -> bool:
    """Return whether the conventional score is the mean over targets. With many targets, each has too few rows."""
    source = section.dataset_source
    is_target_mean_standard = section.evaluation or (source and source.is_scored_by_target_mean)
    return bool(is_target_mean_standard) and 0 < len(section.common_targets) <= MAX_DISPLAYED_TARGETS


def build_target_table_blocks(section: Section) -> list[ReportBlock]:
    """Return the table of a section's models by its targets, or no block if no model was scored."""
    if not section.ranked_groups:
        return []
    targets = section.common_targets
    columns = [(targets[0] if len(targets) == 1 else "Pooled", compare_pooled_scores(section))]
    if 1 < len(targets) <= MAX_DISPLAYED_TARGETS:
        target_columns = [(target, compare_target_means(section, [target])) for target in targets]
        mean_columns = [("Target mean", compare_target_means(section, targets))]
        # The conventional score is last, and so orders the rows.
        summary_columns = columns + mean_columns if _is_reported_by_target_mean(section) else mean_columns + columns
        columns = target_columns + summary_columns
    elif len(targets) == 1 and section.evaluation:
        columns = [(targets[0], compare_target_means(section, targets))]
    sentences = [f"{section.metric_title} on {section.title}, on {SPLIT_DESCRIPTIONS[section.split]}."]
    if section.evaluation and _is_reported_by_target_mean(section):
        sentences.append(_PROTOCOL_SENTENCES[section.evaluation])
    return [_build_block(columns, [*sentences, *_get_caveats([section])], section.title)]


def _describe_score(section: Section) -> str:
    aggregation = "as the mean over targets" if _is_reported_by_target_mean(section) else "pooled"
    return f"{section.metric_title} on {SPLIT_DESCRIPTIONS[section.split]}, {aggregation}"


def build_dataset_table_blocks(sections: Sequence[Section]) -> list[ReportBlock]:
    """Return the table of models by sections, or no block unless several sections have scores.

    Models with the same name share a row.
    """
    scored_sections = sorted((section for section in sections if section.ranked_groups), key=lambda item: item.title)
    if len(scored_sections) < 2:
        return []
    columns = []
    for section in scored_sections:
        if _is_reported_by_target_mean(section):
            columns.append((section.title, compare_target_means(section, section.common_targets)))
        else:
            columns.append((section.title, compare_pooled_scores(section)))
    sections_by_score = group_by(scored_sections, _describe_score)
    sentences = []
    for score_description, matching_sections in sections_by_score.items():
        titles = join_with_conjunction([section.title for section in matching_sections])
        sentences.append(
            f"{score_description}." if len(sections_by_score) == 1 else f"For {titles}: {score_description}."
        )
    return [_build_block(columns, [*sentences, *_get_caveats(scored_sections)], ALL_DATASETS_TITLE)]
