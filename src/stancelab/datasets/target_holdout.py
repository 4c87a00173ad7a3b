"""Applies `data.train_targets` and `data.test_targets`, so that nothing of a held-out target reaches training."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stancelab.core.posts import Posts, normalize_target
from stancelab.core.settings import CvSettings
from stancelab.datasets.corpus import Corpus, match_targets
from stancelab.datasets.splits import MAX_EXCLUDED_FRACTION, assign_stratified_folds, group_inseparable_rows
from stancelab.errors import StanceError, format_list


def get_held_out_targets(train_targets: Sequence[str] | None, test_targets: Sequence[str] | None) -> list[str]:
    """Return the `test_targets` that `train_targets` does not name."""
    train_keys = set(map(normalize_target, train_targets or ()))
    return [target for target in test_targets or () if normalize_target(target) not in train_keys]


def select_targets(
    corpus: Corpus, train_targets: Sequence[str] | None, test_targets: Sequence[str] | None, cv: CvSettings | None
) -> Corpus:
    """Return the corpus restricted to `train_targets` and `test_targets`, where None selects every target.

    A test target is held out if `cv.unseen_targets` is set, if `train_targets` omits it, or if its test rows come from
    the training file.
    """
    uses_unseen_targets = cv is not None and cv.unseen_targets
    held_out_targets = get_held_out_targets(train_targets, test_targets)
    overlapping_targets = [target for target in test_targets or () if target not in held_out_targets]
    if uses_unseen_targets and overlapping_targets:
        raise StanceError(
            f"data.train_targets and data.test_targets both name {format_list(overlapping_targets)}, but "
            "cv.unseen_targets=true keeps test targets out of training. Remove it from one of the two, or set "
            "cv.unseen_targets=false."
        )
    selected_corpus = corpus.filter_targets(train_targets, test_targets)
    if held_out_targets and (uses_unseen_targets or train_targets or not len(corpus.test)):
        return hold_out_targets(selected_corpus, held_out_targets, cv is None or cv.near_copies)
    return selected_corpus


def hold_out_targets(corpus: Corpus, targets: Sequence[str], includes_near_duplicates: bool) -> Corpus:
    """Remove `targets` from the training, dev and unlabelled rows, and separate the rest from the test texts."""
    train_posts = corpus.train.filter_rows(~match_targets(corpus.train, targets))
    dev_posts = corpus.dev.filter_rows(~match_targets(corpus.dev, targets))
    # An unlabelled row with no target may be about a held-out one.
    unlabelled_posts = corpus.unlabelled.filter_rows(~match_targets(corpus.unlabelled, [*targets, ""]))
    removed_counts = {
        "training rows removed for being about a held-out target": len(corpus.train) - len(train_posts),
        "dev rows removed for being about a held-out target": len(corpus.dev) - len(dev_posts),
        "unlabelled rows removed for naming a held-out target or none": len(corpus.unlabelled) - len(unlabelled_posts),
    }
    corpus = replace(corpus, train=train_posts, dev=dev_posts, unlabelled=unlabelled_posts).add_row_counts(
        removed_counts
    )
    return _remove_shared_texts(corpus, includes_near_duplicates)


def _remove_shared_texts(corpus: Corpus, includes_near_duplicates: bool) -> Corpus:
    """Return a corpus in which no text or group is both in the test set and in the training or dev set.

    The test set stays complete, unless that removes more than `MAX_EXCLUDED_FRACTION` of the other rows, as when every
    text has a label for every target. Then each side keeps half of the shared texts.
    """
    posts = corpus.train + corpus.dev + corpus.test
    test_start_index = len(corpus.train) + len(corpus.dev)
    is_test = np.arange(len(posts)) >= test_start_index
    shared_row_sets = _find_shared_row_sets(posts, is_test, includes_near_duplicates)
    if not shared_row_sets:
        return corpus
    is_shared = np.zeros(len(posts), bool)
    is_shared[np.concatenate(shared_row_sets)] = True
    is_removed = is_shared & ~is_test
    if is_removed.sum() > MAX_EXCLUDED_FRACTION * test_start_index:
        # A fixed seed gives every run the same test set.
        is_test_half = assign_stratified_folds(posts, shared_row_sets, 2, seed=0) == 0
        is_removed = is_shared & (is_test_half != is_test)
    train_mask, dev_mask, test_mask = np.split(~is_removed, [len(corpus.train), test_start_index])
    if not test_mask.any() or (len(corpus.train) and not train_mask.any()):
        raise StanceError(
            "Cannot hold out data.test_targets: near duplicates or data.columns.group link the test rows to all "
            "training rows. Give other posts as data.test, or set cv.near_copies=false if the posts are distinct."
        )
    removed_counts = {
        "training rows removed for sharing a text or group with a held-out target": int(np.sum(~train_mask)),
        "dev rows removed for sharing a text or group with a held-out target": int(np.sum(~dev_mask)),
        "test rows removed for sharing a text or group with training rows": int(np.sum(~test_mask)),
    }
    corpus = replace(corpus, train=corpus.train.filter_rows(train_mask), dev=corpus.dev.filter_rows(dev_mask))
    return corpus.filter_test_rows(test_mask).add_row_counts(removed_counts)


def _find_shared_row_sets(posts: Posts, is_test: np.ndarray, includes_near_duplicates: bool) -> list[np.ndarray]:
    """Return the sets of inseparable rows that contain both test rows and other rows."""
    text_row_indices = np.flatnonzero(posts.has_text())
    row_sets = [
        text_row_indices[row_indices]
        for row_indices in group_inseparable_rows(posts.select_rows(text_row_indices), includes_near_duplicates)
    ]
    return [row_indices for row_indices in row_sets if is_test[row_indices].any() and not is_test[row_indices].all()]
