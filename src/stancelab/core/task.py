"""The data and settings available to training, which exclude the test set, and their train/validation splits."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts, group_indices_by_value
from stancelab.core.predictor import JOINT_MODEL_KEY
from stancelab.core.settings import TrainingSettings
from stancelab.utils.validation import AutoOrBool

# Beyond these limits, one model per target would need many fits on very few rows each.
MIN_ROWS_PER_TARGET = 20
MAX_SEPARATE_TARGETS = 30
# The fold index of rows that are never used for validation.
TRAIN_ONLY_FOLD = -1


@dataclass(frozen=True)
class Split:
    """The training and validation rows of one fit."""

    # A target, or `JOINT_MODEL_KEY`.
    target: str
    # The validation fold, or None for a refit, which has no validation rows.
    fold: int | None
    # Row indices into `Task.posts`.
    train_indices: np.ndarray
    validation_indices: np.ndarray
    seed: int

    @property
    def name(self) -> str:
        """The name of the fit in logs and cache keys, such as "all targets/fold 1"."""
        fold_name = "refit" if self.fold is None else f"fold {self.fold + 1}"
        return f"{self.target or 'all targets'}/{fold_name}"

    def find_target_rows(self, posts: Posts) -> np.ndarray:
        """Return the indices of the `posts` whose target this fit serves. They need not be the task's posts."""
        return np.flatnonzero([self.target in (JOINT_MODEL_KEY, target) for target in posts.targets])


@dataclass(frozen=True)
class Task:
    """The labelled and unlabelled posts that a learner may use, with their fold assignment and settings."""

    # The training rows, followed by any dev rows.
    posts: Posts
    # The fold of each row of `posts`. With a dev set, dev rows have fold 0 and training rows have `TRAIN_ONLY_FOLD`.
    fold_indices: np.ndarray
    unlabelled_posts: Posts
    labels: LabelSet
    # An ISO 639-1 code, or `other`.
    language: str
    training_settings: TrainingSettings
    # None if the run writes no files.
    run_directory: Path | None = None
    # By fold: the rows of other folds that it must not train on, since they share a target, text or group with it.
    excluded_rows: Mapping[int, np.ndarray] = field(default_factory=dict)
    # A teacher's probabilities of shape (n_posts, n_labels), if its predictions are the only labels.
    soft_labels: np.ndarray | None = None

    @property
    def label_probabilities(self) -> np.ndarray:
        """The training distributions, of shape (n_posts, n_labels): `soft_labels`, or else the one-hot labels."""
        return np.eye(len(self.labels))[self.posts.labels] if self.soft_labels is None else self.soft_labels

    @property
    def has_folds(self) -> bool:
        """Whether validation uses k-fold cross-validation."""
        return len(self.posts) > 0 and TRAIN_ONLY_FOLD not in self.fold_indices

    @property
    def has_dev(self) -> bool:
        """Whether validation uses a fixed dev set."""
        return TRAIN_ONLY_FOLD in self.fold_indices and 0 in self.fold_indices

    @cached_property
    def train_posts(self) -> Posts:
        """The rows that the final model is trained on: `posts` without any dev rows."""
        return self.posts.filter_rows(self.fold_indices == TRAIN_ONLY_FOLD) if self.has_dev else self.posts

    @cached_property
    def _row_indices_by_target(self) -> dict[str, np.ndarray]:
        return {**group_indices_by_value(self.posts.targets), JOINT_MODEL_KEY: np.arange(len(self.posts))}

    def create_split(self, target: str, fold: int | None) -> Split:
        """Return the split of the rows of `target` that validates on `fold`, or the refit's split if `fold` is None."""
        row_indices = self._row_indices_by_target[target]
        seed_sequence = np.random.SeedSequence([self.training_settings.seed, zlib.crc32(target.encode())])
        seed = int(seed_sequence.generate_state(1 if fold is None else fold + 2)[-1])
        if fold is None:
            return Split(target, None, row_indices[row_indices < len(self.train_posts)], row_indices[:0], seed)
        is_validation = self.fold_indices[row_indices] == fold
        is_excluded = np.isin(row_indices, self.excluded_rows.get(fold, ()))
        return Split(target, fold, row_indices[~is_validation & ~is_excluded], row_indices[is_validation], seed)

    def create_fold_splits(self, is_joint: bool) -> list[Split]:
        """Return a split for each fold of each target or, if `is_joint`, for each fold of all targets together."""
        splits: list[Split] = []
        for target in self._list_model_targets(is_joint):
            splits += [self.create_split(target, fold) for fold in self._list_validation_folds(target)]
        return splits

    def create_refit_splits(self, is_joint: bool) -> list[Split]:
        """Return a split without validation rows for each target or, if `is_joint`, one for all targets."""
        return [self.create_split(target, None) for target in self._list_model_targets(is_joint)]

    def _list_model_targets(self, is_joint: bool) -> list[str]:
        return [JOINT_MODEL_KEY] if is_joint else list(dict.fromkeys(self.train_posts.targets))

    def _list_validation_folds(self, target: str) -> list[int]:
        if self.has_dev:
            return [0]
        target_folds = self.fold_indices[self._row_indices_by_target[target]]
        return sorted(set(target_folds.tolist()) - {TRAIN_ONLY_FOLD})

    def get_joint_reason(self) -> str | None:
        """Return the reason that this task requires a joint model, or None if it allows one model per target."""
        cv_settings = self.training_settings.cv
        if cv_settings.unseen_targets:
            return "the model must serve unseen targets"
        row_indices_by_target = group_indices_by_value(self.train_posts.targets)
        target_count = len(row_indices_by_target)
        if target_count > MAX_SEPARATE_TARGETS:
            return f"there are {target_count:,} targets"
        if target_count <= 1:
            return None
        for target, row_indices in sorted(row_indices_by_target.items(), key=lambda item: len(item[1])):
            if len(row_indices) < max(MIN_ROWS_PER_TARGET, cv_settings.folds):
                return f"the target {target!r} has only {len(row_indices)} labelled rows"
            if self.has_folds and len(set(self.fold_indices[row_indices].tolist())) < 2:
                return f"all rows of the target {target!r} share a fold"
        return None

    def is_joint(self, setting: AutoOrBool) -> bool:
        """Return whether a model whose `joint` key is `setting` is trained as one model for all targets."""
        if setting == "auto" or self.training_settings.cv.unseen_targets:
            return bool(self.get_joint_reason())
        return bool(setting)


def compute_row_weights(posts: Posts, row_indices: np.ndarray, balance: float) -> np.ndarray:
    """Return a class-balancing weight for each of `row_indices`, normalized to mean 1 within each target.

    A row's weight is proportional to `label_count ** -balance`: 0 gives uniform weights, and 1 fully balances labels.
    """
    weights = np.ones(len(row_indices))
    for target_positions in group_indices_by_value(posts.targets[index] for index in row_indices).values():
        labels = posts.labels[row_indices[target_positions]]
        inverse_frequencies = np.bincount(labels)[labels].astype(float) ** -balance
        weights[target_positions] = inverse_frequencies / inverse_frequencies.mean()
    return weights
