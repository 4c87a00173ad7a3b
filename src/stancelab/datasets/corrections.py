"""Applies `data.corrections`: their labels replace those of training and dev rows, and their new posts are added."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stancelab.core.labels import UNLABELLED
from stancelab.core.posts import Posts, clean_text, group_indices_by_value, normalize_context, normalize_target
from stancelab.datasets.corpus import Corpus, match_targets
from stancelab.datasets.correction_reader import Correction
from stancelab.datasets.label_conflicts import extract_alphanumerics, get_post_key, normalize_id
from stancelab.datasets.near_duplicates import cluster_near_duplicates, find_shared_posts
from stancelab.errors import StanceError, format_list
from stancelab.utils.console import log


class _RowMatcher:
    """An index of `posts` by ID and by text, which finds the rows that a correction applies to."""

    def __init__(self, posts: Posts, has_ids: bool) -> None:
        self._posts = posts
        self._has_context = posts.has_context
        self._row_indices_by_id = group_indices_by_value(map(normalize_id, posts.ids)) if has_ids else {}
        self._row_indices_by_key = group_indices_by_value(map(get_post_key, posts.targets, posts.texts))
        self.target_by_key = {normalize_target(target): target for target in posts.targets if target}

    def find_row_indices(self, correction: Correction) -> list[int]:
        """Return the rows with the correction's ID if their text agrees, or else all rows with its text and context."""
        has_text = bool(clean_text(correction.text))
        row_indices = self._find_row_indices_by_id(correction, has_text)
        if not row_indices and has_text:
            candidate_targets = [correction.target] if correction.target else self.target_by_key.values()
            for target in candidate_targets:
                row_indices += list(self._row_indices_by_key.get(get_post_key(target, correction.text), ()))
            row_indices = self._filter_by_context(row_indices, correction)
        if len(target_keys := {normalize_target(self._posts.targets[row_index]) for row_index in row_indices}) > 1:
            raise StanceError(
                f"{correction.location}: the post has rows for the targets "
                f"{format_list(self.target_by_key[key] for key in sorted(target_keys))}. "
                "Add a target column to the corrections."
            )
        if len({extract_alphanumerics(self._posts.texts[row_index]) for row_index in row_indices}) > 1:
            raise StanceError(
                f"{correction.location}: several training posts have the ID {correction.post_id!r}. "
                "Add a text column to the corrections."
            )
        return row_indices

    def _filter_by_context(self, row_indices: list[int], correction: Correction) -> list[int]:
        """Return the `row_indices` with the correction's context. Without an exact match, "" matches any context."""
        context_keys = [normalize_context(self._posts.contexts[row_index]) for row_index in row_indices]
        correction_key = normalize_context(correction.context)
        if correction_key in context_keys or (correction_key and self._has_context):
            return [
                row_index for row_index, key in zip(row_indices, context_keys, strict=True) if key == correction_key
            ]
        if len(set(context_keys)) > 1:
            raise StanceError(
                f"{correction.location}: several training posts have this text, in reply to different posts. "
                "Add an ID column or the context column to the corrections."
            )
        return row_indices

    def _find_row_indices_by_id(self, correction: Correction, has_text: bool) -> list[int]:
        if not correction.post_id:
            return []
        row_indices = list(self._row_indices_by_id.get(normalize_id(correction.post_id), ()))
        if correction.target:
            row_indices = [
                row_index
                for row_index in row_indices
                if normalize_target(self._posts.targets[row_index]) == normalize_target(correction.target)
            ]
        if has_text:
            alphanumerics = extract_alphanumerics(correction.text)
            row_indices = [
                row_index
                for row_index in row_indices
                if extract_alphanumerics(self._posts.texts[row_index]) == alphanumerics
            ]
        return row_indices


def _complete_new_post(correction: Correction, known_targets: Sequence[str]) -> Correction:
    """Return a correction that matches no row, with the text and target that a training row needs."""
    if not clean_text(correction.text):
        raise StanceError(
            f"{correction.location}: no training or dev row has the ID {correction.post_id!r}, and the correction has "
            "no text to add as a new post. Add its text, or remove the row."
        )
    if correction.target:
        return correction
    if len(known_targets) != 1:
        raise StanceError(f"{correction.location}: the post has no target. Add a target column to the corrections.")
    return replace(correction, target=known_targets[0])


def _to_posts(corrections: Sequence[Correction]) -> Posts:
    return Posts(
        ids=[correction.post_id or f"correction-{index}" for index, correction in enumerate(corrections, 1)],
        targets=[correction.target for correction in corrections],
        texts=[correction.text for correction in corrections],
        labels=np.array([correction.label for correction in corrections], int),
        groups=[correction.group for correction in corrections],
        contexts=[correction.context for correction in corrections],
    )


def _remove_test_duplicates(posts: Posts, test: Posts) -> Posts:
    if not (len(posts) and len(test)):
        return posts
    cluster_ids = cluster_near_duplicates(posts.texts + test.texts)
    return posts.filter_rows(
        ~find_shared_posts(cluster_ids[: len(posts)], posts.contexts, cluster_ids[len(posts) :], test.contexts)
    )


def apply_corrections(
    corpus: Corpus, corrections: Sequence[Correction], has_ids: bool, held_out_targets: Sequence[str] = ()
) -> Corpus:
    """Return the corpus with `corrections` applied in order, so that a post's last correction wins.

    The test set is never changed, and a correction of a test post or its near duplicate is not added to training.
    `has_ids` says whether the training and dev rows' IDs are from their files, and not row numbers. The training
    rows on `held_out_targets` will become the test set, so corrections on those targets are skipped.

    Raises:
        StanceError: A correction matches several posts, or matches none and lacks a text or a target.
    """
    posts = corpus.train + corpus.dev
    matcher = _RowMatcher(posts, has_ids)
    known_targets = list(matcher.target_by_key.values())
    labels = posts.labels.copy()
    new_post_by_key: dict[tuple[str, ...], Correction] = {}
    empty_text_count = 0
    for correction in corrections:
        if row_indices := matcher.find_row_indices(correction):
            # A copy of the training label must not undo an earlier correction.
            if not (correction.is_copied and correction.label in posts.labels[row_indices]):
                labels[row_indices] = correction.label
        elif not clean_text(correction.text) and (correction.is_copied or not correction.post_id):
            empty_text_count += 1
        else:
            new_post = _complete_new_post(correction, known_targets)
            key = (*get_post_key(new_post.target, new_post.text), normalize_context(new_post.context))
            if not (new_post.is_copied and key in new_post_by_key):
                new_post_by_key[key] = new_post

    candidate_posts = _to_posts([post for post in new_post_by_key.values() if post.label != UNLABELLED])
    is_test_row = match_targets(posts, held_out_targets)
    is_test_candidate = match_targets(candidate_posts, held_out_targets)
    skipped_count = int(np.sum(is_test_row & (labels != posts.labels)) + np.sum(is_test_candidate))
    labels[is_test_row] = posts.labels[is_test_row]
    candidate_posts = candidate_posts.filter_rows(~is_test_candidate)
    added_posts = _remove_test_duplicates(candidate_posts, corpus.test + posts.filter_rows(is_test_row))
    new_targets = [
        target for target in dict.fromkeys(added_posts.targets) if normalize_target(target) not in matcher.target_by_key
    ]
    if new_targets and known_targets:
        log.warning("data.corrections adds targets that the training rows lack: %s", format_list(new_targets))
    row_counts = {
        "labels changed by data.corrections": int(np.sum(labels != posts.labels)),
        "training rows added by data.corrections": len(added_posts),
        "corrections skipped for being test posts or their near duplicates": len(candidate_posts) - len(added_posts),
        "corrections skipped for being about a target of data.test_targets": skipped_count,
        "corrections skipped for having no text": empty_text_count,
    }
    if not any(row_counts.values()):
        log.warning("data.corrections changes no label and adds no row. An unedited prediction is not a label.")
    corrected_posts = replace(posts, labels=labels)
    train_count = len(corpus.train)
    corpus = replace(corpus, train=corrected_posts[:train_count] + added_posts, dev=corrected_posts[train_count:])
    return corpus.add_row_counts(row_counts)
