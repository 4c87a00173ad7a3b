"""An estimate as the rows of a table, and in words."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from stancelab.errors import StanceError
from stancelab.evaluation.metrics import MAX_DISPLAYED_TARGETS
from stancelab.study.analysis_options import AnalysisOptions
from stancelab.study.estimation import Comparison, Estimate, GroupEstimate
from stancelab.study.ppi import compute_additional_sample_sizes, estimate_difference
from stancelab.tables.writer import OutputTable

_NUMERIC_COLUMNS = ("share", "difference", "low", "high", "posts", "coded", "more_coded")
_RESERVED_COLUMNS = ("target", "stance", *_NUMERIC_COLUMNS)
_DECIMAL_COUNT = 6

Row = dict[str, Any]


def _round_fraction(value: float) -> float | None:
    return None if math.isnan(value) else round(float(value), _DECIMAL_COUNT)


def format_percent(fraction: float) -> str:
    """Return a fraction as a percentage with one decimal, or a dash for NaN."""
    return "–" if math.isnan(fraction) else f"{100 * fraction:.1f}%"


def parse_margin(argument: str | float) -> float:
    """Return the fraction that 0.03 or 3% means."""
    text = str(argument).strip().replace(",", ".")
    try:
        margin = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        margin = math.nan
    if not 0 < margin < 0.5:
        raise StanceError(f"margin must be between 0 and 0.5, got {argument}. For three points, write 0.03 or 3%.")
    return margin


def _count_additional_posts(group: GroupEstimate, margin: float) -> list[int | None]:
    coded_count = group.coded_count if group.shares.sample_size else 0
    return compute_additional_sample_sizes(group.shares, margin, coded_count, group.uncoded_count)


def build_share_rows(estimate: Estimate, margin: float | None = None) -> Iterator[Row]:
    """Yield a row for each target, group and label."""
    column_names = [grouping.column.name for grouping in estimate.plan.groupings]
    group_columns = [f"{name}_group" if name in _RESERVED_COLUMNS else name for name in column_names]
    for group in estimate.crossed_groups:
        lower_bounds, upper_bounds = group.shares.interval
        additional_counts = _count_additional_posts(group, margin) if margin else None
        for label_index, label in enumerate(estimate.labels):
            row = {
                **dict(zip(group_columns, group.group_names, strict=True)),
                "target": group.target,
                "stance": label,
                "share": _round_fraction(group.shares.share[label_index]),
                "low": _round_fraction(lower_bounds[label_index]),
                "high": _round_fraction(upper_bounds[label_index]),
                "posts": group.post_count,
                "coded": group.coded_count,
            }
            if additional_counts:
                row["more_coded"] = additional_counts[label_index]
            yield row


def build_difference_rows(estimate: Estimate, comparison: Comparison) -> Iterator[Row]:
    """Yield a row for each target and label."""
    for first_group, second_group in estimate.iterate_pairs(comparison):
        for label, *values in zip(
            estimate.labels, *estimate_difference(first_group.shares, second_group.shares), strict=True
        ):
            yield {
                "first": comparison.first_group_name,
                "second": comparison.second_group_name,
                "target": first_group.target,
                "stance": label,
                **dict(zip(("difference", "low", "high"), map(_round_fraction, values), strict=True)),
                "posts": first_group.post_count + second_group.post_count,
                "coded": first_group.coded_count + second_group.coded_count,
            }


def to_output_table(rows: Sequence[Row]) -> OutputTable:
    """Return the rows as a table to write."""
    return OutputTable(list(rows[0]), [list(row.values()) for row in rows], numeric_columns=_NUMERIC_COLUMNS)


def describe_margin(estimate: Estimate, margin: float) -> str:
    """Return how many more posts to code for `margin`, in a further round that is drawn as the first was."""
    groups = estimate.crossed_groups
    coded_count = sum(group.coded_count for group in estimate.overall_groups)
    uncoded_count = sum(group.uncoded_count for group in estimate.overall_groups)
    stratified_by = estimate.plan.sample.stratified_by
    sample_sizes = []
    for group in groups:
        additional_counts = _count_additional_posts(group, margin)
        if None in additional_counts:
            continue
        # A group gets its part of a further round: by its size, or under stratification as it did before.
        fraction = group.uncoded_count / max(uncoded_count, 1)
        if stratified_by and group.coded_count:
            fraction = group.coded_count / coded_count
        sample_sizes.append(math.ceil(max(filter(None, additional_counts), default=0) / max(fraction, 1e-12) - 1e-9))

    margin_text = f"±{100 * margin:g} points"
    sentences = []
    subject = "every share"
    if unreachable_group_count := len(groups) - len(sample_sizes):
        sentences.append(
            f"Even if all their posts were coded, {unreachable_group_count:,} of {len(groups):,} groups would miss "
            f"{margin_text}."
        )
        if estimate.plan.options.clusterings:
            sentences.append("Posts from more clusters would narrow their intervals.")
        subject = "every other share"
    if any(sample_sizes):
        additional_count = min(max(sample_sizes), uncoded_count)
        # Another round draws some of the coded posts again.
        sample_size = math.ceil(additional_count * (coded_count + uncoded_count) / uncoded_count)
        stratify_option = f" --stratify {stratified_by[0]}" if stratified_by else ""
        sentences.append(f"For {margin_text} on {subject}, code about {additional_count:,} more posts.")
        sentences.append(f"Draw them with stancelab sample -n {sample_size}{stratify_option} and another --seed.")
    elif sample_sizes:
        sentences.append(f"{subject.capitalize()} is within {margin_text}.")
    return " ".join(sentences)


def get_effective_sample_size(group: GroupEstimate) -> int:
    """Return the size of a simple random sample that is as precise without a model, averaged over the labels."""
    shares = group.shares
    if not shares.sample_size:
        return 0
    variances = shares.share * (1 - shares.share) + 1e-12
    return round(variances.sum() / (variances / shares.get_effective_sample_size()).sum())


def describe_population(options: AnalysisOptions) -> str:
    """Return sentences that say how posts count, and which population the intervals are about."""
    sentences = []
    if options.weight:
        sentences.append(f"Each post is weighted by its “{options.weight.column.name}”.")
    if options.per:
        sentences.append(f"Each “{options.per.column.name}” counts once, split evenly between its posts.")
    if options.clusterings:
        names = " and ".join(f"“{collector.column.name}”" for collector in options.clusterings)
        sentences.append(
            f"The intervals are about the wider population of {names} clusters from which these were collected, and "
            "allow for posts in one cluster being alike."
        )
    else:
        sentences.append(
            "The intervals are about the posts in this file, and about a wider population only if the posts were "
            "collected independently of each other, and not by thread or author."
        )
    return " ".join(sentences)


def summarize_estimate(estimate: Estimate, margin: float | None) -> Iterator[str]:
    """Yield the lines that give each target's overall shares."""
    label_width = max(map(len, estimate.labels))
    for group in estimate.overall_groups[:MAX_DISPLAYED_TARGETS]:
        heading = f"{group.target}: {group.post_count:,} posts, {group.coded_count:,} coded"
        if group.shares.sample_size:
            heading += f", effective sample size {get_effective_sample_size(group):,}"
        yield heading
        for label, share, lower_bound, upper_bound in zip(
            estimate.labels, group.shares.share, *group.shares.interval, strict=True
        ):
            interval = f"{format_percent(lower_bound)} to {format_percent(upper_bound)}"
            yield f"  {label:{label_width}} {format_percent(share):>6}  ({interval})"
    if uncoded_group_count := sum(not group.coded_count for group in estimate.crossed_groups):
        yield f"{uncoded_group_count:,} of {len(estimate.crossed_groups):,} groups have no coded post, and so no share."
    if predicted_count := estimate.predicted_post_count:
        yield (
            f"The model predicted {predicted_count:,} of {len(estimate.plan.index.distinct_posts):,} distinct posts: "
            "the coded ones and a random subsample, which the intervals allow for. --predict-all predicts every post."
        )
    yield describe_population(estimate.plan.options)
    if margin:
        yield describe_margin(estimate, margin)
