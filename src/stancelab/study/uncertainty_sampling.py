"""Uncertainty sampling: selects the posts from which a model would learn most."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from stancelab.core.labels import UNLABELLED, LabelReader
from stancelab.core.posts import group_indices_by_value
from stancelab.datasets.near_duplicates import cluster_near_duplicates, split_clusters_by_context
from stancelab.errors import StanceError
from stancelab.study.post_index import DistinctPosts, PostIndex
from stancelab.study.record_linkage import AnnotatedPost


def rank_by_margin(probabilities: np.ndarray, target_indices: np.ndarray, seed: int) -> np.ndarray:
    """Return the posts' indices by ascending margin between their two likeliest labels, with targets alternating."""
    sorted_probabilities = np.sort(probabilities, 1)
    margins = sorted_probabilities[:, -1] - sorted_probabilities[:, -2]
    shuffled_indices = np.random.default_rng(seed).permutation(len(target_indices))
    ranked_indices = shuffled_indices[np.argsort(margins[shuffled_indices], kind="stable")]
    rank_within_target = np.empty(len(target_indices))
    for positions in group_indices_by_value(target_indices[ranked_indices].tolist()).values():
        rank_within_target[positions] = np.arange(len(positions))
    return ranked_indices[np.argsort(rank_within_target, kind="stable")]


def _find_row_indices_labelled_in_table(index: PostIndex) -> list[int]:
    """Return the rows with a label in the table itself. If all have one, they are not the coders' labels."""
    row_indices = []
    parse_label = cache(LabelReader())
    # The table may have no label column, or several.
    with suppress(StanceError):
        column = index.columns.require_column("label")
        labels = (parse_label(column.get_normalized_text(cells)) for _, cells in index.columns.table.iterate_rows())
        row_indices = [row_index for row_index, label in enumerate(labels) if label != UNLABELLED]
    return row_indices if len(row_indices) < len(index.post_row_indices) else []


def find_coded_row_indices(index: PostIndex, annotated_posts: Sequence[AnnotatedPost]) -> list[int]:
    """Return a row index for each post that has a label, in the table itself or among `annotated_posts`."""
    row_indices = _find_row_indices_labelled_in_table(index)
    for post in annotated_posts:
        if not post.is_coded:
            continue
        target_index = index.find_target_index(post.target)
        post_hash = post.records[0].post_hash if post.records else index.compute_post_hash(post.text, post.context)
        matched_indices = index.find_row_indices_by_post_hash(post_hash, target_index)
        if not len(matched_indices) and post.text:
            matched_indices = index.find_row_indices_by_normalized_text_hash(
                index.compute_normalized_text_hash(post.text, post.context), target_index
            )
        if not len(matched_indices) and (not post.text or (index.uses_context and post.context is None)):
            matched_indices = index.find_row_indices_by_id(post.id, target_index)
        row_indices += matched_indices[:1].tolist()
    return row_indices


def select_uncertain_posts(
    index: PostIndex, probabilities: np.ndarray, excluded_row_indices: Sequence[int], sample_size: int, seed: int
) -> np.ndarray:
    """Return up to `sample_size` row indices in random order, without near duplicates or excluded posts.

    `probabilities` has shape (rows, labels). A post that has no prediction comes last.
    """
    distinct_posts = DistinctPosts.from_hashes(index.normalized_text_hashes, index.target_indices)
    is_excluded = np.isin(np.arange(len(distinct_posts)), distinct_posts.post_indices[list(excluded_row_indices)])
    labelled_row_indices = distinct_posts.first_row_indices[is_excluded]
    candidate_row_indices = np.sort(distinct_posts.first_row_indices[~is_excluded])
    if not len(candidate_row_indices):
        raise StanceError(f"Every post in {index.source} has been coded already.")
    candidate_row_indices = candidate_row_indices[
        rank_by_margin(probabilities[candidate_row_indices], index.target_indices[candidate_row_indices], seed)
    ]

    examined_count = 0
    selected_row_indices = candidate_row_indices[:0]
    while len(selected_row_indices) < sample_size and examined_count < len(candidate_row_indices):
        examined_count = max(2 * sample_size, 4 * examined_count)
        row_indices = np.concatenate([labelled_row_indices, candidate_row_indices[:examined_count]])
        posts = index.read_posts(row_indices)
        cluster_ids = split_clusters_by_context(cluster_near_duplicates(posts.texts), posts.contexts)
        near_duplicate_keys = zip(posts.targets, cluster_ids.tolist(), strict=True)
        first_positions = np.array([positions[0] for positions in group_indices_by_value(near_duplicate_keys).values()])
        selected_row_indices = row_indices[first_positions[first_positions >= len(labelled_row_indices)]]
    return np.random.default_rng([seed, 1]).permutation(selected_row_indices[:sample_size])
