"""Seeded, stratified folds that never split near duplicates, a thread or a group, and the `Task` that holds them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from stancelab.core.posts import (
    GROUP_SEPARATOR,
    Posts,
    get_root_key,
    group_indices_by_value,
    normalize_context,
    normalize_for_deduplication,
    split_context,
)
from stancelab.core.settings import TrainingSettings
from stancelab.core.task import TRAIN_ONLY_FOLD, Task
from stancelab.datasets.corpus import Corpus
from stancelab.datasets.near_duplicates import cluster_near_duplicates, find_connected_components
from stancelab.text.language import resolve_language
from stancelab.utils.console import log

# The largest fraction of a training set that is dropped to keep a validation or test set complete.
MAX_EXCLUDED_FRACTION = 0.5
# With fewer training texts, the language is identified from the unlabelled and dev texts too.
_MIN_LANGUAGE_SAMPLE_SIZE = 200


def _merge_overlapping_sets(row_count: int, row_sets: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return a partition of `row_count` rows in which the `row_sets` that share a row are merged."""
    edges: list[tuple[int, int]] = []
    for row_indices in row_sets:
        edges.extend(pairwise(row_indices.tolist()))
    return list(group_indices_by_value(find_connected_components(row_count, edges).tolist()).values())


def _group_rows_by_name(groups: Sequence[str]) -> list[np.ndarray]:
    """Return the rows of each group that the entries of `groups` name."""
    row_arrays_by_name = defaultdict(list)
    for group, row_indices in group_indices_by_value(groups).items():
        for name in filter(None, group.split(GROUP_SEPARATOR)):
            row_arrays_by_name[name].append(row_indices)
    return list(map(np.concatenate, row_arrays_by_name.values()))


def _group_rows_by_context(posts: Posts) -> list[np.ndarray]:
    """Return the sets of rows whose contexts start with the same post, each with the rows of that post itself."""
    rows_by_key = defaultdict(list)
    for row_index, context in enumerate(posts.contexts):
        if context:
            root_text, parent_text = split_context(context)
            rows_by_key[get_root_key(root_text or parent_text)].append(row_index)
    for key, row_indices in group_indices_by_value(map(get_root_key, posts.texts)).items():
        # A text such as "Yes" that answers several posts would join unrelated threads.
        if key in rows_by_key and len({posts.contexts[row_index] for row_index in row_indices}) == 1:
            rows_by_key[key] += row_indices.tolist()
    return list(map(np.array, rows_by_key.values()))


def group_inseparable_rows(posts: Posts, near_duplicates: bool = True) -> list[np.ndarray]:
    """Return the sets of rows that must share a fold, as duplicates or as members of a group or thread.

    Equal replies to different posts are not duplicates.
    With `near_duplicates=False`, only texts that are equal after normalization are duplicates.
    """
    duplicate_keys: Iterable[Hashable] = (
        cluster_near_duplicates(posts.texts).tolist()
        if near_duplicates
        else list(map(normalize_for_deduplication, posts.texts))
    )
    group_row_sets = _group_rows_by_name(posts.groups)
    if posts.has_context:
        duplicate_keys = zip(duplicate_keys, map(normalize_context, posts.contexts), strict=True)
        group_row_sets += _group_rows_by_context(posts)
    return _merge_overlapping_sets(len(posts), [*group_indices_by_value(duplicate_keys).values(), *group_row_sets])


def assign_stratified_folds(posts: Posts, row_sets: list[np.ndarray], fold_count: int, seed: int) -> np.ndarray:
    """Return each row's fold index, balanced within every stratum (target, label), however rare.

    The `row_sets` are assigned greedily, largest first. Each goes to the fold with the fewest rows of its strata. Ties
    are broken by the number of rows of its targets, and then by the fold's size.
    """
    row_sets = list(row_sets)
    np.random.default_rng(seed).shuffle(row_sets)
    row_sets.sort(key=len, reverse=True)
    # For each target and each stratum, its number of rows in each fold.
    fold_counts_by_key: defaultdict[object, np.ndarray] = defaultdict(lambda: np.zeros(fold_count, int))
    fold_sizes = np.zeros(fold_count, int)
    fold_indices = np.zeros(len(posts), int)
    for row_indices in row_sets:
        target_counts = Counter(posts.targets[row_index] for row_index in row_indices)
        stratum_counts = Counter((posts.targets[row_index], posts.labels[row_index]) for row_index in row_indices)
        target_costs = sum(fold_counts_by_key[target] * count for target, count in target_counts.items())
        stratum_costs = sum(fold_counts_by_key[stratum] * count for stratum, count in stratum_counts.items())
        fold = np.lexsort(np.array([fold_sizes, target_costs, stratum_costs]))[0]
        fold_indices[row_indices] = fold
        fold_sizes[fold] += len(row_indices)
        for key, count in (*target_counts.items(), *stratum_counts.items()):
            fold_counts_by_key[key][fold] += count
    return fold_indices


def assign_target_folds(posts: Posts, fold_count: int, seed: int, row_sets: Sequence[np.ndarray] = ()) -> np.ndarray:
    """Return each row's fold index, such that all rows of a target share a fold.

    With as many folds as targets, this is leave-one-target-out. Targets that share one of `row_sets` share a fold too,
    unless that would connect more rows than an average fold or the largest target has.
    """
    target_row_sets = list(group_indices_by_value(posts.targets).values())
    merged_row_sets = _merge_overlapping_sets(len(posts), [*target_row_sets, *row_sets])
    if max(map(len, merged_row_sets)) <= max(len(posts) / fold_count, *map(len, target_row_sets)):
        target_row_sets = merged_row_sets
    np.random.default_rng(seed).shuffle(target_row_sets)
    fold_indices = np.empty(len(posts), int)
    for index, row_indices in enumerate(target_row_sets):
        fold_indices[row_indices] = index % fold_count
    return fold_indices


def find_excluded_rows(fold_indices: np.ndarray, row_sets: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """Return, for each fold, the rows of other folds that share one of `row_sets` with a row of that fold."""
    masks = np.zeros((fold_indices.max() + 1, len(fold_indices)), bool)
    for row_indices in row_sets:
        if len(row_indices) > 1:
            masks[np.ix_(np.unique(fold_indices[row_indices]), row_indices)] = True
    return {fold: np.flatnonzero(mask & (fold_indices != fold)) for fold, mask in enumerate(masks)}


def assign_unseen_target_folds(
    posts: Posts, row_sets: list[np.ndarray], fold_count: int, seed: int
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Return each row's fold, and for each fold the rows that share a target, text or group with it.

    A fold that would exclude more than `MAX_EXCLUDED_FRACTION` of its training rows, as when every text has a label for
    every target, is split in two by text. Each half then trains on the other half's texts, under other targets.
    """
    fold_indices = assign_target_folds(posts, fold_count, seed, row_sets)
    oversized_folds = [
        fold
        for fold, row_indices in find_excluded_rows(fold_indices, row_sets).items()
        if len(row_indices) > MAX_EXCLUDED_FRACTION * np.sum(fold_indices != fold)
    ]
    if oversized_folds:
        half_indices = np.where(
            np.isin(fold_indices, oversized_folds), assign_stratified_folds(posts, row_sets, 2, seed), 0
        )
        fold_indices = np.unique(2 * fold_indices + half_indices, return_inverse=True)[1]
    return fold_indices, find_excluded_rows(fold_indices, [*row_sets, *group_indices_by_value(posts.targets).values()])


def _assign_folds(posts: Posts, settings: TrainingSettings) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Return each row's fold index, and `Task.excluded_rows`. Too few rows for `cv.folds` give fewer folds, or none."""
    cv = settings.cv
    if not cv.enabled:
        return np.full(len(posts), TRAIN_ONLY_FOLD), {}
    row_sets = group_inseparable_rows(posts, cv.near_copies)
    if len(row_sets) < 2:
        return np.full(len(posts), TRAIN_ONLY_FOLD), {}
    if not cv.unseen_targets or len(set(posts.targets)) == 1:
        return assign_stratified_folds(posts, row_sets, min(cv.folds, len(row_sets)), settings.seed), {}
    fold_indices, excluded_indices_by_fold = assign_unseen_target_folds(posts, row_sets, cv.folds, settings.seed)
    if any(len(row_indices) == np.sum(fold_indices != fold) for fold, row_indices in excluded_indices_by_fold.items()):
        return np.full(len(posts), TRAIN_ONLY_FOLD), {}
    return fold_indices, excluded_indices_by_fold


def _select_language_sample(train: Posts, dev: Posts, unlabelled: Posts, test: Posts) -> list[str]:
    """Return the texts from which the language is identified. Test texts are used only if there are no others."""
    if len(train) >= _MIN_LANGUAGE_SAMPLE_SIZE:
        return train.texts
    return (train.texts + unlabelled.texts + dev.texts) or test.clean_texts().texts


def make_task(corpus: Corpus, settings: TrainingSettings, run_directory: Path | None = None) -> Task:
    """Return the training task of `corpus`: its cleaned posts without the test set, their folds and their language.

    A dev set is the only validation fold. Without one, the training rows are split into `settings.cv.folds` folds,
    unless `settings.cv.enabled` is false.
    """
    train = corpus.train.clean_texts()
    dev = corpus.dev.clean_texts()
    unlabelled = corpus.unlabelled.clean_texts()
    excluded_indices_by_fold: dict[int, np.ndarray] = {}
    if len(dev) and len(train):
        posts = train + dev
        fold_indices = np.repeat([TRAIN_ONLY_FOLD, 0], [len(train), len(dev)])
    else:
        posts = train
        fold_indices, excluded_indices_by_fold = _assign_folds(train, settings)
        if settings.cv.enabled and len(train) > 1 and TRAIN_ONLY_FOLD in fold_indices:
            log.warning(
                "The training rows are all near duplicates of each other, or one group or thread, so there are no "
                "folds and no cross-validated score. If they are distinct posts, set cv.near_copies=false."
            )
    if excluded_count := max(map(len, excluded_indices_by_fold.values()), default=0):
        log.info(
            "Each fold trains without the rows that share a target, text or group with it: up to %s of the other rows",
            f"{excluded_count:,}",
        )
    texts = _select_language_sample(train, dev, unlabelled, corpus.test)
    language, message = resolve_language(texts, corpus.language, "data.language")
    log.info("%s", message)
    return Task(
        posts, fold_indices, unlabelled, corpus.labels, language, settings, run_directory, excluded_indices_by_fold
    )


def replace_task_posts(task: Task, posts: Posts) -> Task:
    """Return a copy of `task` that has only `posts`, with newly assigned folds and no soft labels."""
    fold_indices, excluded_indices_by_fold = _assign_folds(posts, task.training_settings)
    return replace(
        task, posts=posts, fold_indices=fold_indices, excluded_rows=excluded_indices_by_fold, soft_labels=None
    )
