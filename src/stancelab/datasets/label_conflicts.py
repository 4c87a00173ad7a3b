"""Finds posts that the training files label more than once with different labels, and merges their rows."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from stancelab.core.labels import UNLABELLED
from stancelab.core.posts import (
    Posts,
    group_indices_by_value,
    normalize_context,
    normalize_for_comparison,
    normalize_target,
)
from stancelab.datasets.annotations import RowCounts, get_majority_label
from stancelab.utils.console import log

_NON_WORD_CHARACTERS_PATTERN = re.compile(r"\W+")


def normalize_id(post_id: str) -> str:
    """Return `post_id` without the ".0" that spreadsheets and data frames add to an integer."""
    return post_id.removesuffix(".0")


def get_post_key(target: str, text: str) -> tuple[str, str]:
    """Return a key that exact duplicates on one target share, whatever their case and spacing."""
    return normalize_target(target), normalize_for_comparison(text)


def extract_alphanumerics(text: str) -> str:
    """Return the letters and digits of `text`, which survive a spreadsheet that replaces emoji and quotes."""
    return _NON_WORD_CHARACTERS_PATTERN.sub("", normalize_for_comparison(text))


def _group_rows_by_post(posts_by_file: Sequence[Posts], posts: Posts, has_ids: bool) -> Iterator[np.ndarray]:
    """Yield the rows of each post that occurs more than once in `posts`, the concatenation of `posts_by_file`."""
    if has_ids:
        ids = list(map(normalize_id, posts.ids))
        if len(set(ids)) == len(ids):
            return
        # Files that each number their rows from 1 share IDs, so the text must agree too.
        keys: Iterator[Hashable] = zip(
            ids, map(normalize_target, posts.targets), map(extract_alphanumerics, posts.texts), strict=True
        )
        yield from (row_indices for row_indices in group_indices_by_value(keys).values() if len(row_indices) > 1)
    elif len(posts_by_file) > 1:
        file_indices = np.repeat(range(len(posts_by_file)), [len(file_posts) for file_posts in posts_by_file])
        keys = zip(map(get_post_key, posts.targets, posts.texts), map(normalize_context, posts.contexts), strict=True)
        for row_indices in group_indices_by_value(keys).values():
            if file_indices[row_indices[0]] != file_indices[row_indices[-1]] and normalize_for_comparison(
                posts.texts[row_indices[0]]
            ):
                yield row_indices


def merge_conflicting_rows(posts_by_file: Sequence[Posts], has_ids: bool, row_counts: RowCounts) -> Posts:
    """Concatenate `posts_by_file`, and merge the rows of a post with different labels into one, by majority vote.

    A tie is left unlabelled. Without `has_ids`, a post is identified by its text, target and context, across files.
    """
    posts = sum(posts_by_file, Posts())
    labels = posts.labels.copy()
    is_retained = np.ones(len(posts), bool)
    conflict_indices = []
    for row_indices in _group_rows_by_post(posts_by_file, posts, has_ids):
        votes = [label for label in labels[row_indices].tolist() if label != UNLABELLED]
        if len(set(votes)) > 1:
            conflict_indices.append(row_indices[0])
            labels[row_indices[0]] = get_majority_label(votes)
            is_retained[row_indices[1:]] = False
    if not conflict_indices:
        return posts
    tie_count = int(np.sum(labels[conflict_indices] == UNLABELLED))
    row_counts["conflicts between rows of the same post, settled by majority"] += len(conflict_indices) - tie_count
    row_counts["conflicts between rows of the same post that are ties, left unlabelled"] += tie_count
    first_index = conflict_indices[0]
    log.warning(
        "Conflicting labels for %s post(s), such as %s. If one file corrects another, give it as data.corrections.",
        f"{len(conflict_indices):,}",
        f"ID {posts.ids[first_index][:40]!r}" if has_ids else repr(posts.texts[first_index][:40]),
    )
    return replace(posts, labels=labels).filter_rows(is_retained)
