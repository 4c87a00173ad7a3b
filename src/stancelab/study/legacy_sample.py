"""Weights the coded posts of samples that 0.3.0 drew, as 0.3.0 did, and checks them as far as their records allow."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stancelab.core.posts import group_indices_by_value
from stancelab.datasets.near_duplicates import cluster_near_duplicates
from stancelab.study.design import MAX_CODER_COUNT
from stancelab.study.legacy_records import LegacyDraw, LegacyRecord
from stancelab.study.post_index import MISSING_INDEX, DistinctPosts, PostIndex, compute_post_hash
from stancelab.study.record_linkage import AnnotatedPost
from stancelab.study.representativeness import is_overlap_too_small
from stancelab.study.sample_weights import (
    RejectedSamples,
    SampleRows,
    WeightedSample,
    describe_population_growth,
    format_target_clause,
)
from stancelab.study.unrecorded_sample import UnverifiedSample, find_row_indices_by_id, require_one_target

# A record holds no seed, so seeds are tried from 0: as many as this number of shuffled rows allows, within the bounds.
_SEED_SEARCH_ROW_BUDGET = 20_000_000
_MIN_SEED_COUNT = 50
_MAX_SEED_COUNT = 3000
# The maximum number of posts at the end of a sample that were all assigned to coders whose files are missing.
_MAX_TRAILING_ABSENT_POST_COUNT = 300


@dataclass(frozen=True)
class _MatchedDraw:
    """The rows of the table that one draw of a record represents."""

    post: AnnotatedPost
    permutation_hash: str
    draw: LegacyDraw
    row_indices: np.ndarray
    # The post hash of the text that the coder saw.
    shown_post_hash: int

    @property
    def inclusion_probability(self) -> float:
        """The probability that any one of the rows was drawn."""
        return min(self.draw.draw_count / max(self.draw.row_count, len(self.row_indices)), 1)


def _find_shown_post_hash(index: PostIndex, post: AnnotatedPost, row_indices: np.ndarray) -> int:
    """Return the post hash of the row that the coder saw, among rows that share a normalized-text hash."""
    post_hashes, row_counts = np.unique(index.post_hashes[row_indices], return_counts=True)
    if len(post_hashes) == 1:
        return int(post_hashes[0])
    if (text_hash := compute_post_hash(post.text)) in post_hashes.tolist():
        return text_hash
    id_matched_indices = np.intersect1d(row_indices, index.find_row_indices_by_id(post.id, None))
    return int(
        index.post_hashes[id_matched_indices[0]] if len(id_matched_indices) else post_hashes[row_counts.argmax()]
    )


def _match_record(index: PostIndex, post: AnnotatedPost, record: LegacyRecord) -> Iterator[_MatchedDraw]:
    shown_post_hash = compute_post_hash(post.text)
    for draw in record.draws:
        row_indices = index.find_row_indices_by_normalized_text_hash(
            draw.normalized_text_hash, index.find_target_index(post.target)
        )
        if len(row_indices):
            require_one_target(index, post, row_indices)
            if draw is record.draws[0]:
                shown_post_hash = _find_shown_post_hash(index, post, row_indices)
            yield _MatchedDraw(post, record.permutation_hash, draw, row_indices, shown_post_hash)


def _match_sample(
    index: PostIndex,
    target_index: int | None,
    record_by_post: dict[AnnotatedPost, LegacyRecord],
    rejected_samples: RejectedSamples,
) -> list[_MatchedDraw]:
    """Return the matches of one sample's posts about one target, or none if it does not represent the table."""
    population_size = next(iter(record_by_post.values())).population_size
    matches = [match for post, record in record_by_post.items() for match in _match_record(index, post, record)]
    if target_index is None:
        target_index = int(index.target_indices[matches[0].row_indices[0]]) if matches else MISSING_INDEX
    if target_index == MISSING_INDEX:
        return []
    row_count = int(index.row_counts[target_index])
    if row_count > population_size:
        rejected_samples.add_sample(
            list(record_by_post), describe_population_growth(index, target_index, population_size)
        )
        return []
    if row_count == population_size:
        # The table may have been saved again in another encoding.
        matched_posts = {match.post for match in matches}
        for post, row_indices in find_row_indices_by_id(
            index, [post for post in record_by_post if post not in matched_posts]
        ).items():
            row_indices = index.find_row_indices_by_normalized_text_hash(
                int(index.normalized_text_hashes[row_indices[0]]), target_index
            )
            record = record_by_post[post]
            shown_post_hash = _find_shown_post_hash(index, post, row_indices)
            matches.append(_MatchedDraw(post, record.permutation_hash, record.draws[0], row_indices, shown_post_hash))

    draw_count = sum(record.draw_count for record in record_by_post.values())
    matched_count = sum(
        match.draw.draw_count * min(len(match.row_indices) / match.draw.row_count, 1) for match in matches
    )
    if is_overlap_too_small(round(matched_count), population_size, row_count, min(draw_count, population_size)):
        rejected_samples.add_sample(
            list(record_by_post),
            f"{index.source} has only {matched_count:,.0f} of the {draw_count:,} drawn posts"
            f"{format_target_clause(index, target_index)}, so it has posts that were not among the "
            f"{population_size:,} that the sample was drawn from.",
        )
        return []
    return matches


def _match_posts(
    posts: Sequence[AnnotatedPost], index: PostIndex, rejected_samples: RejectedSamples
) -> list[_MatchedDraw]:
    """Return the matches of all samples that represent the table."""
    records_by_sample: dict[tuple[str, int | None, int], dict[AnnotatedPost, LegacyRecord]] = defaultdict(dict)
    for post in posts:
        # Of two nested samples' records of a post, the larger one's has the draws of both.
        for record in sorted(post.legacy_records, key=lambda record: record.draw_count):
            sample_key = (record.permutation_hash, index.find_target_index(post.target), record.population_size)
            records_by_sample[sample_key][post] = record
    matches = []
    for (_, target_index, _), record_by_post in records_by_sample.items():
        matches += _match_sample(index, target_index, record_by_post, rejected_samples)
    return matches


def _recover_permutation(index: PostIndex, permutation_hash: str) -> tuple[int, np.ndarray] | None:
    """Return the seed and the shuffled row indices of a draw from this table, or None if no small seed matches."""
    seed_count = np.clip(_SEED_SEARCH_ROW_BUDGET // len(index.post_row_indices), _MIN_SEED_COUNT, _MAX_SEED_COUNT)
    for seed in range(seed_count):
        shuffled_row_indices = np.random.default_rng(seed).permutation(index.post_row_indices)
        if (
            hashlib.blake2b(index.normalized_text_hashes[shuffled_row_indices].tobytes(), digest_size=3).hexdigest()
            == permutation_hash
        ):
            return seed, shuffled_row_indices
    return None


def _matches_coder_assignment(is_present: np.ndarray, seed: int) -> bool:
    """Return whether the posts that `is_present` masks can be the complete workbooks of some coders.

    0.3.0 shuffled the posts, gave the first ones to all coders, and assigned the rest round-robin.
    """
    for trailing_count in range(_MAX_TRAILING_ABSENT_POST_COUNT):
        padded_mask = np.pad(is_present, (0, trailing_count))
        shuffled_mask = padded_mask[np.random.default_rng([seed, 1]).permutation(len(padded_mask))]
        shuffled_mask = shuffled_mask[shuffled_mask.argmin() :]
        periods = range(2, min(MAX_CODER_COUNT, len(shuffled_mask) // 2) + 1)
        if any(np.array_equal(shuffled_mask[period:], shuffled_mask[:-period]) for period in periods):
            return True
    return False


def _find_deleted_row_indices(
    index: PostIndex, distinct_posts: DistinctPosts, matches: Sequence[_MatchedDraw]
) -> list[int]:
    """Repeat one sample's draw, and return a row index for each post that was deleted from its workbooks."""
    if (seed_and_permutation := _recover_permutation(index, matches[0].permutation_hash)) is None:
        return []
    seed, shuffled_row_indices = seed_and_permutation
    _, first_positions = np.unique(distinct_posts.post_indices[shuffled_row_indices], return_index=True)
    drawn_row_indices = shuffled_row_indices[np.sort(first_positions)]
    recorded_post_indices = distinct_posts.post_indices[[match.row_indices[0] for match in matches]]
    is_recorded = np.isin(distinct_posts.post_indices[drawn_row_indices], recorded_post_indices)
    if is_recorded[: is_recorded.sum()].all():
        return []
    posts = index.read_posts(drawn_row_indices[: np.flatnonzero(is_recorded)[-1] + 1])
    # A workbook showed the first of each set of near duplicates.
    near_duplicate_sets = group_indices_by_value(
        zip(posts.targets, cluster_near_duplicates(posts.texts).tolist(), strict=True)
    ).values()
    shown_positions = np.array([positions[0] for positions in near_duplicate_sets])
    is_present = is_recorded[shown_positions]
    return (
        [] if _matches_coder_assignment(is_present, seed) else drawn_row_indices[shown_positions[~is_present]].tolist()
    )


def _combine_matches(
    index: PostIndex, matches: Sequence[_MatchedDraw], label_count: int
) -> tuple[SampleRows, list[list[AnnotatedPost]]]:
    """Combine the draws of all samples: a row is in their union unless each of them missed it."""
    matches_by_draw: dict[tuple[str, int], list[_MatchedDraw]] = defaultdict(list)
    for match in matches:
        matches_by_draw[match.permutation_hash, int(match.row_indices[0])].append(match)
    row_indices = np.unique(np.concatenate([match.row_indices for match in matches]))
    unit_index_by_post = {
        post: unit_index for unit_index, post in enumerate(dict.fromkeys(match.post for match in matches))
    }
    exclusion_probabilities = np.ones(len(row_indices))
    label_distributions = np.zeros((len(row_indices), label_count))
    unit_indices = np.zeros(len(row_indices), int)
    has_near_duplicate_label = np.ones(len(row_indices), bool)
    for nested_matches in matches_by_draw.values():
        inclusion_probability = max(match.inclusion_probability for match in nested_matches)
        positions = row_indices.searchsorted(nested_matches[0].row_indices)
        exclusion_probabilities[positions] *= 1 - inclusion_probability
        for match in nested_matches:
            label_distributions[positions] += (
                inclusion_probability * match.post.get_label_distribution(label_count) / len(nested_matches)
            )
            unit_indices[positions] = unit_index_by_post[match.post]
            has_near_duplicate_label[positions] &= index.post_hashes[row_indices[positions]] != np.uint64(
                match.shown_post_hash
            )

    inclusion_probabilities = 1 - exclusion_probabilities
    sample_rows = SampleRows(
        indices=row_indices,
        labels=label_distributions / label_distributions.sum(1, keepdims=True),
        expansion_weights=inclusion_probabilities,
        independent_variance_factors=1 / inclusion_probabilities,
        shared_variance_factors=np.zeros(len(row_indices)),
        unit_indices=unit_indices,
        coded_count_contributions=inclusion_probabilities,
        has_near_duplicate_label=has_near_duplicate_label,
    )
    return sample_rows, [[post] for post in unit_index_by_post]


def weight_legacy_posts(
    posts: Sequence[AnnotatedPost], index: PostIndex, label_count: int, rejected_samples: RejectedSamples
) -> UnverifiedSample | None:
    """Weight the posts that have a `LegacyRecord`, or return None if no coded one is in a sample of this table."""
    matches = _match_posts(posts, index, rejected_samples)
    coded_matches = [match for match in matches if match.post.is_coded]
    if not coded_matches:
        return None
    distinct_posts = DistinctPosts.from_hashes(index.normalized_text_hashes, index.target_indices)
    missing_draw_count_by_row_index = {
        int(match.row_indices[0]): match.inclusion_probability * len(match.row_indices)
        for match in matches
        if match.post.is_skipped and not match.post.is_coded
    }
    for positions in group_indices_by_value(match.permutation_hash for match in matches).values():
        deleted_row_indices = _find_deleted_row_indices(
            index, distinct_posts, [matches[position] for position in positions]
        )
        missing_draw_count_by_row_index |= dict.fromkeys(deleted_row_indices, 1)

    sample_rows, posts_by_unit = _combine_matches(index, coded_matches, label_count)
    target_draw_counts = np.bincount(
        index.target_indices[sample_rows.indices], sample_rows.coded_count_contributions, len(index.targets)
    )
    rows_per_draw = (index.row_counts / np.where(target_draw_counts, target_draw_counts, np.inf))[index.target_indices]
    sample = WeightedSample(
        replace(
            sample_rows, expansion_weights=sample_rows.coded_count_contributions * rows_per_draw[sample_rows.indices]
        ),
        posts_by_unit,
        {
            row_index: draw_count * rows_per_draw[row_index]
            for row_index, draw_count in missing_draw_count_by_row_index.items()
        },
    )
    draw_counts = np.bincount(
        distinct_posts.post_indices[sample_rows.indices], sample_rows.coded_count_contributions, len(distinct_posts)
    )
    return UnverifiedSample(sample, distinct_posts, draw_counts, index.target_indices)
