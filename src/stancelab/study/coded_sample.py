"""Turns coded posts into one weighted sample of a table, or refuses them with the cause."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stancelab.core.labels import UNLABELLED
from stancelab.errors import StanceError
from stancelab.study.design import ASSUME_RANDOM_ADVICE, ASSUMED_RANDOM_DRAW, RANDOM_DRAW, STRATIFIED_DRAW
from stancelab.study.design_replay import weight_recorded_posts
from stancelab.study.grouping import Grouping
from stancelab.study.legacy_sample import weight_legacy_posts
from stancelab.study.post_index import PostIndex
from stancelab.study.record_linkage import AnnotatedPost, AnnotationSet, get_sampling_record_key
from stancelab.study.representativeness import RandomnessCheck, require_plausible_duplicates
from stancelab.study.sample_weights import RejectedSamples, WeightedSample, pool_samples
from stancelab.study.unrecorded_sample import CellCounts, weight_unrecorded_posts
from stancelab.utils.console import log

# Up to these fractions of a sample's weight, the intervals allow for labels that are missing or belong to other texts.
MAX_MISSING_FRACTION = 0.1
MAX_NEAR_DUPLICATE_FRACTION = 1 / 3
# Without a complete design, smaller fractions are ignored, as they were in 0.3.0.
_NEGLIGIBLE_FRACTION = 0.02

_NOT_RANDOM_NOTE = "coded posts left out for having no record of a random draw"
_NOT_IN_TABLE_NOTE = "coded posts left out for not being among the posts"
_REJECTED_NOTE = "coded posts left out for being drawn from other posts than these"
_TIE_NOTE = "ties between coders, each split between its labels"
_NOT_CODED_NOTE = "drawn posts left out for having no label"
_SKIPPED_NOTE = "drawn posts that were skipped or deleted, so the intervals allow for any label of theirs"
_NEAR_DUPLICATE_NOTE = (
    "coded posts whose label also stands for near duplicates, so the intervals allow for any label of those"
)


@dataclass(frozen=True)
class CodedSample:
    """A weighted sample, and what is known about how it was drawn."""

    weighted_sample: WeightedSample
    # Whether records show that it was drawn at random, or that is only assumed.
    is_recorded: bool
    # The --stratify arguments of its rounds.
    stratified_by: list[str]
    notes: Counter[str]
    # The tests that still need the model's predictions, if the design does not show that the sample is random.
    randomness_check: RandomnessCheck | None = None
    cell_counts: CellCounts | None = None


def get_stratify_arguments(annotation_set: AnnotationSet) -> list[str]:
    """Return the --stratify arguments of the samples that the posts come from."""
    arguments = (record.design.stratify for post in annotation_set.posts for record in post.records)
    return list(dict.fromkeys(filter(None, arguments)))


def _is_assumed_random(posts: Sequence[AnnotatedPost]) -> bool:
    return any(post.sampling_method == ASSUMED_RANDOM_DRAW for post in posts)


def _select_drawn_posts(posts: Sequence[AnnotatedPost]) -> list[AnnotatedPost]:
    """Return the posts with the best evidence of a random draw: a record, or a `draw` cell, or no sign of another."""
    recorded_posts = [post for post in posts if get_sampling_record_key(post)]
    if not recorded_posts and any(post.sampling_method == STRATIFIED_DRAW for post in posts):
        raise StanceError(
            "The coded posts are a stratified sample, and have lost the column record, which holds their weights. "
            "Pass the sample's design.json with --design."
        )
    marked_posts = [post for post in posts if post.sampling_method in (RANDOM_DRAW, ASSUMED_RANDOM_DRAW)]
    if _is_assumed_random(marked_posts):
        marked_posts += [post for post in posts if not post.sampling_method]
    return recorded_posts or marked_posts or [post for post in posts if not post.sampling_method]


def _clear_negligible_uncertainty(sample: WeightedSample, is_assumed_random: bool) -> WeightedSample:
    """Clear the missing weights and the near-duplicate mask if their fraction of the sample is negligible."""
    if is_assumed_random or sample.missing_fraction <= _NEGLIGIBLE_FRACTION:
        sample = replace(sample, missing_weight_by_row_index={})
    near_duplicate_fraction = np.average(sample.rows.has_near_duplicate_label, weights=sample.rows.expansion_weights)
    if near_duplicate_fraction > MAX_NEAR_DUPLICATE_FRACTION:
        raise StanceError(
            f"The sample is from stancelab 0.3.0, and {near_duplicate_fraction:.0%} of its draws are near "
            "duplicates that no coder saw. They may say the opposite of the posts that were shown. Draw a new sample."
        )
    if near_duplicate_fraction <= _NEGLIGIBLE_FRACTION:
        sample = replace(
            sample,
            rows=replace(sample.rows, has_near_duplicate_label=np.zeros_like(sample.rows.has_near_duplicate_label)),
        )
    return sample


def _require_low_missing_fraction(sample: WeightedSample, index: PostIndex) -> None:
    if sample.missing_fraction > MAX_MISSING_FRACTION:
        (text,) = index.read_posts(
            [max(sample.missing_weight_by_row_index, key=sample.missing_weight_by_row_index.__getitem__)]
        ).texts
        raise StanceError(
            f"Drawn posts that make up {sample.missing_fraction:.0%} of the sample were skipped or deleted, such as "
            f"{text[:40]!r}, so the coded posts are no random sample. Coders may stop early only if they work in the "
            f"workbook's own order. Give those posts a label, off-topic ones too. {ASSUME_RANDOM_ADVICE}"
        )


def _create_empty_sample_error(
    posts: Sequence[AnnotatedPost],
    drawn_posts: Sequence[AnnotatedPost],
    index: PostIndex,
    rejected_samples: RejectedSamples,
) -> StanceError:
    if rejected_samples.reasons:
        return StanceError(
            f"{rejected_samples.reasons[0]} A sample says nothing about posts that had no chance to be drawn. "
            "Use the file that was sampled, or draw a sample from this one."
        )
    if coded_count := sum(post.is_coded for post in drawn_posts):
        return StanceError(
            f"None of the {coded_count:,} coded posts is in {index.source}, by its text or ID and its target. "
            "They must be a random sample of that file."
        )
    if posts and not drawn_posts:
        return StanceError(
            "The coded posts were not drawn at random, as their draw column says. They can train a model, but a share "
            "needs a random sample. Draw one with stancelab sample, without --model."
        )
    return StanceError("No randomly drawn post has a label yet.")


def _count_notes(
    posts: Sequence[AnnotatedPost],
    drawn_posts: Sequence[AnnotatedPost],
    sample: WeightedSample,
    index: PostIndex,
    rejected_samples: RejectedSamples,
) -> Counter[str]:
    used_posts = set(sample.find_posts())
    unused_posts = [post for post in drawn_posts if post.is_coded and post not in used_posts]
    note_counts = Counter(
        _REJECTED_NOTE if post in rejected_samples.coded_posts else _NOT_IN_TABLE_NOTE for post in unused_posts
    )
    coded_count = sum(post.is_coded for post in drawn_posts)
    note_counts[_NOT_RANDOM_NOTE] = sum(post.is_coded for post in posts) - coded_count
    note_counts[_SKIPPED_NOTE] = len(
        np.unique(index.distinct_posts.post_indices[list(sample.missing_weight_by_row_index)])
    )
    if len(drawn_posts) < len(index.post_row_indices) or any(map(get_sampling_record_key, drawn_posts)):
        note_counts[_NOT_CODED_NOTE] = len(drawn_posts) - coded_count - note_counts[_SKIPPED_NOTE]
    note_counts[_TIE_NOTE] = sum(post.label == UNLABELLED for post in used_posts)
    note_counts[_NEAR_DUPLICATE_NOTE] = len(sample.find_posts(sample.rows.has_near_duplicate_label))
    return +note_counts


def build_coded_sample(
    annotation_set: AnnotationSet,
    index: PostIndex,
    strata: Mapping[str, Grouping],
    cell_indices: np.ndarray,
    date_order: str | None,
) -> CodedSample:
    """Find the randomly drawn, coded posts in the table, check them against their design, and weight them.

    Args:
        annotation_set: The coded posts.
        index: The table.
        strata: The table's grouping for each of `get_stratify_arguments`.
        cell_indices: Each row's combination of a target and the --by groups.
        date_order: The value of --dates.

    Raises:
        StanceError: No coded post is usable, or they are no random sample of the table.
    """
    label_count = len(annotation_set.labels)
    drawn_posts = _select_drawn_posts(annotation_set.posts)
    is_recorded = any(map(get_sampling_record_key, drawn_posts))
    is_assumed_random = _is_assumed_random(drawn_posts)
    rejected_samples = RejectedSamples()
    sample = weight_recorded_posts(drawn_posts, index, strata, label_count, rejected_samples)
    if is_recorded:
        unverified_sample = weight_legacy_posts(drawn_posts, index, label_count, rejected_samples)
    else:
        unverified_sample = weight_unrecorded_posts(drawn_posts, index, cell_indices, label_count)
    if unverified_sample:
        other_sample = _clear_negligible_uncertainty(unverified_sample.weighted_sample, is_assumed_random)
        sample = pool_samples(sample, other_sample, index.target_indices) if sample else other_sample
    if sample is None:
        raise _create_empty_sample_error(annotation_set.posts, drawn_posts, index, rejected_samples)

    _require_low_missing_fraction(sample, index)
    randomness_check = None
    cell_counts = None
    if unverified_sample and not is_assumed_random:
        cell_counts = unverified_sample.cell_counts
        randomness_check = RandomnessCheck.from_posts(
            index,
            unverified_sample.distinct_posts,
            unverified_sample.draw_counts > 0,
            unverified_sample.row_group_indices,
        )
        randomness_check.require_no_concentration(date_order)
        if np.array_equal(unverified_sample.row_group_indices, index.target_indices):
            require_plausible_duplicates(index, unverified_sample.distinct_posts, unverified_sample.draw_counts)
    for reason in dict.fromkeys(rejected_samples.reasons):
        log.warning("%s That sample is left out.", reason)
    note_counts = _count_notes(annotation_set.posts, drawn_posts, sample, index, rejected_samples)
    stratified_by = get_stratify_arguments(replace(annotation_set, posts=sample.find_posts()))
    return CodedSample(
        sample, is_recorded and not is_assumed_random, stratified_by, note_counts, randomness_check, cell_counts
    )
