"""Weights coded posts that come without a record, as a simple random sample of the table's rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stancelab.errors import StanceError
from stancelab.study.grouping import split_by_group
from stancelab.study.post_index import DistinctPosts, PostIndex
from stancelab.study.random_sampling import solve_sampling_rate
from stancelab.study.record_linkage import AnnotatedPost, is_edited_copy
from stancelab.study.representativeness import has_group_imbalance
from stancelab.study.sample_weights import WeightedSample, average_labels


@dataclass(frozen=True)
class CellCounts:
    """For each combination of a target and the --by groups, its coded posts and those that it should have."""

    observed: np.ndarray
    expected: np.ndarray

    def is_imbalanced(self, cell_indices: np.ndarray) -> bool:
        """Return whether the coded posts are spread over these cells unlike a random sample."""
        return has_group_imbalance(self.observed[cell_indices], self.expected[cell_indices])


@dataclass(frozen=True)
class UnverifiedSample:
    """A sample whose design is missing or incomplete, with what the tests of its randomness need."""

    weighted_sample: WeightedSample
    # The sets of rows that were drawn as one, and how many draws each represents.
    distinct_posts: DistinctPosts
    draw_counts: np.ndarray
    # For each row of the table, the group within which rows had equal chances. It is the target's index if all had.
    row_group_indices: np.ndarray
    cell_counts: CellCounts | None = None


def find_row_indices_by_id(index: PostIndex, posts: Sequence[AnnotatedPost]) -> dict[AnnotatedPost, np.ndarray]:
    """Return the row of each post whose ID names one row, if that row's text could be the post's."""
    row_indices_by_post = {
        post: index.find_row_indices_by_id(post.id, index.find_target_index(post.target)) for post in posts if post.id
    }
    row_indices_by_post = {
        post: row_indices for post, row_indices in row_indices_by_post.items() if len(row_indices) == 1
    }
    texts = index.read_posts([row_indices[0] for row_indices in row_indices_by_post.values()]).texts
    pairs = zip(row_indices_by_post.items(), texts, strict=True)
    return {post: row_indices for (post, row_indices), text in pairs if is_edited_copy(post.text, text)}


def require_one_target(index: PostIndex, post: AnnotatedPost, row_indices: np.ndarray) -> None:
    """Raise StanceError if the `row_indices` that match a coded post are about several targets."""
    if len(np.unique(index.target_indices[row_indices])) > 1:
        raise StanceError(
            f"The coded post {(post.text or post.id)[:40]!r} is in {index.source} under several targets. "
            "Give the coded file a target column."
        )


def _match_posts_to_rows(index: PostIndex, posts: Sequence[AnnotatedPost]) -> dict[AnnotatedPost, np.ndarray]:
    """Match by exact text, and among its copies by ID; else by ID; else by an unambiguous normalized-text hash."""
    # Without its context, a reply's text may match another post.
    row_indices_by_post = find_row_indices_by_id(
        index, [post for post in posts if index.uses_context and not post.context]
    )
    for post in posts:
        if post in row_indices_by_post:
            continue
        target_index = index.find_target_index(post.target)
        row_indices = index.find_row_indices_by_post_hash(
            index.compute_post_hash(post.text, post.context), target_index
        )
        if len(row_indices) > 1 and len(
            id_matched_indices := np.intersect1d(row_indices, index.find_row_indices_by_id(post.id, target_index))
        ):
            row_indices = id_matched_indices
        if len(row_indices):
            row_indices_by_post[post] = row_indices
    row_indices_by_post |= find_row_indices_by_id(index, [post for post in posts if post not in row_indices_by_post])
    for post in posts:
        if post.text and post not in row_indices_by_post:
            normalized_text_hash = index.compute_normalized_text_hash(post.text, post.context)
            row_indices = index.find_row_indices_by_normalized_text_hash(
                normalized_text_hash, index.find_target_index(post.target)
            )
            if len(np.unique(index.post_hashes[row_indices])) == 1:
                row_indices_by_post[post] = row_indices
    for post, row_indices in row_indices_by_post.items():
        if len(row_indices) > 1:
            require_one_target(index, post, row_indices)
    return row_indices_by_post


def _solve_sampling_rates(copy_counts: np.ndarray, is_coded: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Return, for each post, the sampling rate of rows that explains the number of coded posts in its group."""
    sampling_rates = np.zeros(len(copy_counts))
    for post_indices in split_by_group(group_indices, group_indices.max() + 1):
        if coded_count := int(is_coded[post_indices].sum()):
            sampling_rates[post_indices] = solve_sampling_rate(copy_counts[post_indices], coded_count)
    return sampling_rates


def weight_unrecorded_posts(
    posts: Sequence[AnnotatedPost], index: PostIndex, cell_indices: np.ndarray, label_count: int
) -> UnverifiedSample | None:
    """Weight the coded ones of `posts`, or return None if none of them is in the table.

    Each distinct text counts once, so the weights hold whether or not the coded file repeats duplicates.
    `cell_indices` has each row's combination of a target and the --by groups.
    """
    distinct_posts = index.distinct_posts
    # In a table that was coded in itself, a blank row was never drawn.
    has_blank_draws = len(posts) < len(index.post_row_indices)
    row_indices_by_post = _match_posts_to_rows(
        index, [post for post in posts if post.is_coded or (post.is_skipped and has_blank_draws)]
    )
    coded_posts_by_index: dict[int, list[AnnotatedPost]] = defaultdict(list)
    for post, row_indices in row_indices_by_post.items():
        if post.is_coded:
            coded_posts_by_index[int(distinct_posts.post_indices[row_indices[0]])].append(post)
    if not coded_posts_by_index:
        return None
    is_coded = np.isin(np.arange(len(distinct_posts)), list(coded_posts_by_index))

    row_group_indices = index.target_indices.astype(np.int64)
    sampling_rates = _solve_sampling_rates(
        distinct_posts.copy_counts, is_coded, row_group_indices[distinct_posts.first_row_indices]
    )
    post_cell_indices = cell_indices[distinct_posts.first_row_indices]
    cell_count = cell_indices.max() + 1
    cell_counts = CellCounts(
        np.bincount(post_cell_indices[is_coded], minlength=cell_count),
        np.bincount(post_cell_indices, 1 - (1 - sampling_rates) ** distinct_posts.copy_counts, cell_count),
    )
    for row_indices in split_by_group(index.target_indices, len(index.targets)):
        if cell_counts.is_imbalanced(np.unique(cell_indices[row_indices])):
            row_group_indices[row_indices] = len(index.targets) + cell_indices[row_indices]
    sampling_rates = _solve_sampling_rates(
        distinct_posts.copy_counts, is_coded, row_group_indices[distinct_posts.first_row_indices]
    )
    inclusion_probabilities = 1 - (1 - sampling_rates) ** distinct_posts.copy_counts

    sample = WeightedSample.from_inclusion_probabilities(
        index, dict(sorted(coded_posts_by_index.items())), inclusion_probabilities, label_count
    )
    # Where coders labelled several copies of a text, each copy that an ID names keeps its own label.
    posts_by_row_index: dict[int, list[AnnotatedPost]] = defaultdict(list)
    missing_weight_by_row_index = {}
    for post, row_indices in row_indices_by_post.items():
        post_index = distinct_posts.post_indices[row_indices[0]]
        if post.is_coded and len(row_indices) == 1 < distinct_posts.copy_counts[post_index]:
            posts_by_row_index[int(row_indices[0])].append(post)
        elif not is_coded[post_index] and sampling_rates[post_index]:
            missing_weight_by_row_index[int(row_indices[0])] = float(
                distinct_posts.copy_counts[post_index] / inclusion_probabilities[post_index]
            )
    for row_index, row_posts in posts_by_row_index.items():
        sample.rows.labels[sample.rows.indices.searchsorted(row_index)] = average_labels(row_posts, label_count)
    draw_counts = is_coded * distinct_posts.copy_counts * sampling_rates / np.maximum(inclusion_probabilities, 1e-300)
    return UnverifiedSample(
        replace(sample, missing_weight_by_row_index=missing_weight_by_row_index),
        distinct_posts,
        draw_counts,
        row_group_indices,
        cell_counts,
    )
