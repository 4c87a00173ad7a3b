"""The methods paragraph of an estimate, generated from its plan and results."""

from collections.abc import Iterator

import numpy as np

from stancelab import __version__
from stancelab.core.references import Reference
from stancelab.errors import StanceError
from stancelab.report.model_description import describe_model, find_references, join_with_conjunction, pluralize
from stancelab.study.adjudication import summarize_agreement
from stancelab.study.estimation import Estimate, EstimationPlan
from stancelab.study.output_table import describe_population
from stancelab.study.ppi import MIN_SAMPLE_SIZE_FOR_MODEL

_MAX_LISTED_TARGETS = 5
_REFERENCES = {
    "Angelopoulos, Duchi and Zrnic, 2023": Reference(
        "misc",
        ["Angelopoulos, A. N.", "Duchi, J. C.", "Zrnic, T."],
        2023,
        "PPI++: Efficient prediction-powered inference",
        "arXiv:2311.01453",
    ),
    "Cohen, 1960": Reference(
        "article",
        ["Cohen, J."],
        1960,
        "A coefficient of agreement for nominal scales",
        "Educational and Psychological Measurement",
        volume="20",
        number="1",
        pages="37-46",
    ),
    "Korn and Graubard, 1998": Reference(
        "article",
        ["Korn, E. L.", "Graubard, B. I."],
        1998,
        "Confidence intervals for proportions with small expected number of positive counts estimated from survey data",
        "Survey Methodology",
        volume="24",
        number="2",
        pages="193-201",
    ),
    "Krippendorff, 2004": Reference(
        "book", ["Krippendorff, K."], 2004, "Content Analysis: An Introduction to Its Methodology, 2nd edition", "Sage"
    ),
    "Newcombe, 1998": Reference(
        "article",
        ["Newcombe, R. G."],
        1998,
        "Interval estimation for the difference between independent proportions: Comparison of eleven methods",
        "Statistics in Medicine",
        volume="17",
        number="8",
        pages="873-890",
    ),
    "Wilson, 1927": Reference(
        "article",
        ["Wilson, E. B."],
        1927,
        "Probable inference, the law of succession, and statistical inference",
        "Journal of the American Statistical Association",
        volume="22",
        number="158",
        pages="209-212",
    ),
}


def _describe_scope(plan: EstimationPlan) -> str:
    targets = plan.index.targets
    targets_phrase = pluralize(len(targets), "target")
    if len(targets) <= _MAX_LISTED_TARGETS:
        targets_phrase = join_with_conjunction([f"“{target}”" for target in targets])
    grouping_names = [grouping.period or grouping.column.name for grouping in plan.groupings]
    breakdown_clause = f", overall and by {join_with_conjunction(grouping_names)}," if grouping_names else ""
    posts_phrase = pluralize(len(plan.index.post_row_indices), "post")
    return (
        f"The shares of the labels {join_with_conjunction(plan.model.labels)} among {posts_phrase} "
        f"about {targets_phrase} were estimated{breakdown_clause} with stancelab {__version__}."
    )


def _describe_sampling(plan: EstimationPlan) -> Iterator[str]:
    sample = plan.sample
    coded_count = len(sample.weighted_sample.find_posts())
    if not sample.is_recorded:
        yield f"Of these, {coded_count:,} were coded, and were taken to be a random sample."
    elif sample.stratified_by:
        strata = join_with_conjunction([f"“{argument}”" for argument in sample.stratified_by])
        yield f"A random sample of {coded_count:,}, stratified by {strata}, was coded."
    else:
        yield f"A random sample of {coded_count:,} was coded."
    duplicate_count = len(sample.weighted_sample.rows.indices) - coded_count
    if duplicate_count > 0:
        yield f"Their labels also counted for {pluralize(duplicate_count, 'duplicate')}, retweets included."
    if duplicate_count > 0 or sample.stratified_by:
        yield "Posts were weighted by the inverse of their inclusion probabilities."


def _describe_agreement(plan: EstimationPlan) -> Iterator[str]:
    try:
        agreement = summarize_agreement(plan.annotation_set, include_models=False)
    except StanceError:  # There is one coder, or no post in common.
        return
    if agreement["kappa"] is not None and agreement["alpha"] is not None:
        averaging_clause = " as the mean over pairs of coders" if len(agreement["pairs"]) > 1 else ""
        lower_bound, upper_bound = agreement["alpha_interval"]
        yield (
            f"There were {len(agreement['coders'])} coders. On the {pluralize(agreement['shared'], 'post')} that more "
            f"than one of them labelled, Cohen's kappa was {agreement['kappa']:.2f}{averaging_clause} "
            f"(Cohen, 1960), and Krippendorff's alpha {agreement['alpha']:.2f} "
            f"(95% interval {lower_bound:.2f} to {upper_bound:.2f}; Krippendorff, 2004)."
        )


def _describe_estimator(estimate: Estimate) -> Iterator[str]:
    plan = estimate.plan
    if estimate.predictions.is_in_sample[plan.sample.weighted_sample.rows.indices].all():
        yield "The shares are those of the coded sample alone."
        return
    scope_clause = ""
    if plan.groupings:
        scope_clause = " within each target and group"
    elif len(plan.index.targets) > 1:
        scope_clause = " within each target"
    posts_phrase = "all posts"
    if predicted_count := estimate.predicted_post_count:
        posts_phrase = "those posts"
        yield (
            f"The model predicted {predicted_count:,} of the {len(plan.index.distinct_posts):,} distinct posts: the "
            "coded ones and a random subsample of the others, each weighted by the inverse of its probability of "
            "being predicted. The intervals include the variance of that subsampling."
        )
    yield (
        f"The model's probabilities on {posts_phrase} were corrected with the coded sample{scope_clause}, by "
        "prediction-powered inference (PPI++; Angelopoulos, Duchi and Zrnic, 2023), and the shares were scaled to "
        "add up to one."
    )
    if out_of_fold_count := estimate.count_coded_posts(estimate.predictions.is_out_of_fold):
        yield (
            f"For the {pluralize(out_of_fold_count, 'coded post')} that also trained the model, its out-of-fold "
            "probabilities were used."
        )
    if any(0 < round(group.shares.sample_size, 6) < MIN_SAMPLE_SIZE_FOR_MODEL for group in estimate.crossed_groups):
        yield f"Groups with fewer than {MIN_SAMPLE_SIZE_FOR_MODEL} coded posts rest on those alone."


def _describe_intervals(plan: EstimationPlan, has_differences: bool) -> Iterator[str]:
    yield "The 95% intervals are score intervals (Wilson, 1927) at the effective sample size."
    for collector in plan.options.clusterings:
        cluster_count = len(np.unique(collector.cluster_ids[plan.index.post_row_indices]))
        yield (
            f"That size came from a cluster-robust variance over {pluralize(cluster_count, 'value')} of "
            f"“{collector.column.name}”, adjusted for its degrees of freedom (Korn and Graubard, 1998)."
        )
    if has_differences:
        yield "Those of differences combine the two groups' intervals (Newcombe, 1998)."
    yield describe_population(plan.options)
    yield "They take the coded labels to be right."


def describe_methods(estimate: Estimate, has_differences: bool) -> tuple[str, list[str]]:
    """Return the methods paragraph, and the bibliography entries that it cites."""
    plan = estimate.plan
    sentences = [
        _describe_scope(plan),
        *_describe_sampling(plan),
        *_describe_agreement(plan),
        *(f"There were {count:,} {description}." for description, count in estimate.notes.items()),
        describe_model(plan.model),
        *_describe_estimator(estimate),
        *_describe_intervals(plan, has_differences),
    ]
    paragraph = " ".join(sentences)
    references = find_references(paragraph, extra_references=_REFERENCES)
    return paragraph, [reference.format_text() for reference in references.values()]
