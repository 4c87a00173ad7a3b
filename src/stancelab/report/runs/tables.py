"""The report's tables: results, significance tests and data statistics."""

from itertools import combinations

import numpy as np

from stancelab.evaluation.bootstrap import MIN_P_VALUE, SIGNIFICANCE_LEVEL, compute_p_value, compute_percentile_interval
from stancelab.evaluation.metrics import MAX_DISPLAYED_TARGETS, METRIC_TITLES
from stancelab.evaluation.published import PAPER_SCORES_BY_TARGET, SHARED_TASK_BEST_SCORES, get_paper_score
from stancelab.report.export import ReportBlock, ReportTable
from stancelab.report.runs.comparison import compare_pooled_scores
from stancelab.report.runs.grouping import SPLIT_DESCRIPTIONS, RunGroup, Section

# The metric of all published scores.
_PUBLISHED_METRIC = "f_avg"
_CLASS_METRIC_TITLES = {"precision": "precision", "recall": "recall", "f1": "F1"}


def format_mean_std(values: np.ndarray, decimal_count: int = 2) -> str:
    """Format values as "mean ± standard deviation", or a single value as itself."""
    if len(values) > 1:
        return f"{values.mean():.{decimal_count}f} ± {values.std(ddof=1):.{decimal_count}f}"
    return f"{values.mean():.{decimal_count}f}"


def _format_score(group: RunGroup, split: str, *key_path: str) -> str:
    return format_mean_std(group.get_seed_scores(split, *key_path)) if group.has_scores(split) else ""


def _format_subset_score(group: RunGroup, subset_name: str, metric: str) -> str:
    """Format the score on a subset of the test set, or return "" unless every seed has it."""
    seed_scores = []
    for run in group.runs:
        subset_scores = run.metrics.test_subsets.get(subset_name)
        if not subset_scores:
            return ""
        seed_scores.append(subset_scores[metric])
    return format_mean_std(np.array(seed_scores))


def _format_interval(section: Section, group: RunGroup) -> str:
    if group not in section.bootstrap_scores:
        return ""
    lower_bound, upper_bound = compute_percentile_interval(section.bootstrap_scores[group])
    return f"{lower_bound:.1f} to {upper_bound:.1f}"


def _format_calibration_error(group: RunGroup, split: str) -> str:
    return f"{group.get_seed_scores(split, 'calibration_error').mean():.1f}" if group.has_scores(split) else ""


def _get_comparable_dataset_name(section: Section) -> str:
    """Return the data set's name if the section's scores are comparable to published ones, or else ""."""
    is_comparable = section.split == "test" and section.metric == _PUBLISHED_METRIC and not section.evaluation
    return section.reference_run.data.name if is_comparable else ""


def _get_comparable_run_name(group: RunGroup) -> str:
    """Return the name of a group's runs, or "" for few-shot runs: the paper's models were trained on all rows."""
    return group.first_run.name if group.first_run.shots is None else ""


def _format_result_row(section: Section, group: RunGroup, subset_names: list[str]) -> dict[str, str]:
    """Return a group's cells in the results table, by column name. A cell that does not apply is empty."""
    split = section.split
    paper_score = get_paper_score(_get_comparable_dataset_name(section), _get_comparable_run_name(group))
    return {
        "Model": group.name,
        "Pooled": _format_score(group, split),
        "95% interval": _format_interval(section, group),
        "Target mean": _format_score(group, split, f"{section.metric}_target_mean"),
        **{f"On {name}": _format_subset_score(group, name, section.metric) for name in subset_names},
        "Single refit": _format_score(group, "test_refit"),
        "Paper": f"{paper_score:.2f}" if paper_score else "",
        "Cross-validated": _format_score(group, "cv") if split != "cv" else "",
        "Dev set": _format_score(group, "dev") if split != "dev" else "",
        "Calibration error": _format_calibration_error(group, split),
        "Seeds": str(len(group.runs)),
        "Final model": group.first_run.final_model_strategy if group.has_scores("test") else "",
    }


def _describe_results(section: Section) -> str:
    note = (
        f"{section.metric_title} on {SPLIT_DESCRIPTIONS[section.split]}: the mean ± the standard deviation over seeds."
    )
    if section.bootstrap_scores:
        note += f" The interval is from {section.resample_count:,} bootstrap resamples of both rows and seeds."
    note += " Calibration error is the expected error over ten bins, in percent."
    target_count = len(section.common_targets)
    if target_count > MAX_DISPLAYED_TARGETS:
        note += f" With {target_count:,} targets, per-target rows are omitted, and the pooled score is more reliable."
    dataset_name = _get_comparable_dataset_name(section)
    if dataset_name in SHARED_TASK_BEST_SCORES:
        note += f" The shared task's best system scored {SHARED_TASK_BEST_SCORES[dataset_name]}."
    return note


def _build_results_table(section: Section) -> ReportTable:
    subset_names = list(dict.fromkeys(name for run in section.runs for name in run.metrics.test_subsets))
    groups = dict.fromkeys([*section.ranked_groups, *section.groups])
    cells_by_group = [_format_result_row(section, group, subset_names) for group in groups]
    # Columns that are empty in every row are omitted.
    header = [
        column_name
        for column_name in cells_by_group[0]
        if any(cell_by_column[column_name] for cell_by_column in cells_by_group)
    ]
    rows = [[cell_by_column[column_name] for column_name in header] for cell_by_column in cells_by_group]
    return ReportTable("results", "Results", header, rows, _describe_results(section))


def _build_label_table(section: Section) -> ReportTable:
    key_path_by_column = {}
    for label_name in section.labels.names:
        for metric, metric_title in _CLASS_METRIC_TITLES.items():
            key_path_by_column[f"{label_name} {metric_title}"] = ("by_class", label_name, metric)
    rows = []
    for group in section.ranked_groups:
        means = [group.get_seed_scores(section.split, *key_path).mean() for key_path in key_path_by_column.values()]
        rows.append([group.name, *(f"{mean:.1f}" for mean in means)])
    note = (
        "Precision is the percentage of a label's predictions that are correct. Recall is the percentage of its gold "
        "rows that are predicted correctly. Each is the mean over seeds."
    )
    return ReportTable("by-label", "Precision and recall", ["Model", *key_path_by_column], rows, note)


def _build_target_table(section: Section) -> ReportTable:
    paper_scores = PAPER_SCORES_BY_TARGET.get(_get_comparable_dataset_name(section), {})

    def format_cell(group: RunGroup, target: str) -> str:
        cell = _format_score(group, section.split, "by_target", target)
        paper_score = paper_scores.get(target, {}).get(_get_comparable_run_name(group))
        return f"{cell} ({paper_score:.2f})" if paper_score else cell

    targets = section.common_targets
    rows = []
    if len(targets) <= MAX_DISPLAYED_TARGETS:
        for target in targets:
            rows.append([target, *(format_cell(group, target) for group in section.ranked_groups)])
    if rows and section.evaluation:
        mean_key = f"{section.metric}_target_mean"
        rows.append(["Mean", *(_format_score(group, section.split, mean_key) for group in section.ranked_groups)])
    note = f"{section.metric_title} on {SPLIT_DESCRIPTIONS[section.split]}."
    if paper_scores:
        note += " The paper's figures are in brackets."
    header = ["Target", *(group.name for group in section.ranked_groups)]
    return ReportTable("by-target", "Results by target", header, rows, note)


def _build_metric_table(section: Section) -> ReportTable:
    rows = []
    for group in section.ranked_groups:
        rows.append([group.name, *(_format_score(group, section.split, metric) for metric in METRIC_TITLES)])
    note = f"Pooled, on {SPLIT_DESCRIPTIONS[section.split]}."
    return ReportTable("by-metric", "Every metric", ["Model", *METRIC_TITLES.values()], rows, note)


def _format_p_value(p_value: float) -> str:
    # If no resample reverses the sign, only an upper bound on the p-value is known.
    return f"< {MIN_P_VALUE:.3f}" if p_value <= MIN_P_VALUE else f"{p_value:.3f}"


def _build_significance_table(section: Section) -> ReportTable:
    adjusted_p_values = compare_pooled_scores(section).adjusted_p_values
    rows = []
    for better_group, worse_group in combinations(section.bootstrap_scores, 2):
        observed_difference = better_group.get_mean_score(section.split) - worse_group.get_mean_score(section.split)
        differences = section.bootstrap_scores[better_group] - section.bootstrap_scores[worse_group]
        lower_bound, upper_bound = compute_percentile_interval(differences)
        p_value = compute_p_value(differences)
        rows.append(
            [
                f"{better_group.name} over {worse_group.name}",
                f"{observed_difference:+.2f}",
                f"{lower_bound:+.1f} to {upper_bound:+.1f}",
                _format_p_value(p_value),
                "yes" if p_value < SIGNIFICANCE_LEVEL else "no",
                _format_p_value(adjusted_p_values[frozenset((better_group, worse_group))]),
            ]
        )
    note = (
        f"A paired bootstrap test of pooled {section.metric_title}, two-sided. Only the last column is corrected for "
        "the number of pairs."
    )
    header = ["Pair", "Difference", "95% interval", "p", f"Significant at {SIGNIFICANCE_LEVEL}", "Holm's p"]
    return ReportTable("significance", "Is the difference real?", header, rows, note)


def build_result_blocks(section: Section) -> list[ReportBlock]:
    """Return a block for each table of scores that has any rows."""
    if not section.ranked_groups:
        return []
    tables = [
        _build_label_table(section),
        _build_results_table(section),
        _build_target_table(section),
        _build_significance_table(section),
        _build_metric_table(section),
    ]
    return [ReportBlock.from_table(table) for table in tables if table.rows]


def _format_label_distribution(label_counts: np.ndarray) -> list[str]:
    """Format the row count, followed by each label's percentage."""
    row_count = label_counts.sum()
    return [f"{row_count:,}", *(f"{100 * count / max(1, row_count):.1f}" for count in label_counts)]


def build_data_statistics_blocks(section: Section) -> list[ReportBlock]:
    """Return the block with the row count and label distribution of each target in each split."""
    run = section.reference_run
    label_names = section.labels.names
    displayed_targets = run.targets if len(run.targets) <= MAX_DISPLAYED_TARGETS else []
    header = ["Target"]
    target_rows = [[target] for target in displayed_targets]
    total_row = ["Total" if displayed_targets == run.targets else f"All {len(run.targets):,} targets"]
    for split, counts_by_target in run.data.label_counts.items():
        if not counts_by_target:
            continue
        header.append(f"{split.title()} rows")
        header += [f"{split.title()} % {name}" for name in label_names]
        for target, row in zip(displayed_targets, target_rows, strict=True):
            row += _format_label_distribution(np.array(counts_by_target.get(target, [0] * len(label_names))))
        total_row += _format_label_distribution(np.sum(list(counts_by_target.values()), 0))

    notes = [f"{count:,} {description}" for description, count in run.data.row_counts.items()]
    if run.shots is not None:
        notes.append(f"The training rows are those of {run.shots} shots with seed {run.seed}")
    return [ReportBlock.from_table(ReportTable("data", "Data", header, [*target_rows, total_row], "; ".join(notes)))]
