"""A data set's training, dev, test and unlabelled posts, and the operations that select and clean them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stancelab.core.labels import UNLABELLED, LabelSet
from stancelab.core.posts import Posts, canonicalize_targets, group_indices_by_value, normalize_target
from stancelab.datasets.annotations import RowCounts
from stancelab.datasets.near_duplicates import cluster_near_duplicates, find_shared_posts, split_clusters_by_context
from stancelab.errors import StanceError, format_list
from stancelab.tables.read_options import ColumnHints
from stancelab.utils.hashing import hash_json

# A key of `Corpus.row_counts`.
MISSING_LABEL_KEY = "training rows without a label, used as unlabelled"


@dataclass(frozen=True)
class Corpus:
    """The splits of a data set, with its labels and the metadata of its files."""

    name: str
    labels: LabelSet
    train: Posts
    dev: Posts
    test: Posts
    unlabelled: Posts
    # By reason, the number of rows that were skipped, moved or merged. The keys are stored in metrics.json.
    row_counts: RowCounts = field(default_factory=Counter)
    # By file name.
    checksums: dict[str, str] = field(default_factory=dict)
    column_hints: ColumnHints = field(default_factory=ColumnHints)
    # Maps an alternative spelling of a target to its canonical name.
    target_aliases: dict[str, str] = field(default_factory=dict)
    # By name, a mask of the test rows that are also scored separately.
    test_subset_masks: dict[str, np.ndarray] = field(default_factory=dict)
    # `data.language`. With None, the language is identified from the posts.
    language: str | None = None

    def compute_hash(self) -> str:
        """Return a hash of the targets, texts and labels of the training, test and dev rows."""
        splits = [self.train, self.test]
        if len(self.dev):
            splits.append(self.dev)
        return hash_json([(posts.targets, posts.texts, posts.labels.tolist()) for posts in splits])

    def count_labels(self) -> dict[str, dict[str, list[int]]]:
        """Return the number of rows of each label, by split and then by target."""
        posts_by_split = {"train": self.train, "dev": self.dev, "test": self.test}
        return {split: _count_target_labels(posts, len(self.labels)) for split, posts in posts_by_split.items()}

    def add_row_counts(self, row_counts: Mapping[str, int | np.integer]) -> "Corpus":
        """Return a copy in which `row_counts` are added to the corpus's own. Zero counts are dropped."""
        added_counts = Counter({reason: int(count) for reason, count in row_counts.items()})
        return replace(self, row_counts=self.row_counts + added_counts)

    def filter_test_rows(self, row_mask: np.ndarray) -> "Corpus":
        """Return a copy with only the test rows in `row_mask`."""
        subset_masks = {name: subset_mask[row_mask] for name, subset_mask in self.test_subset_masks.items()}
        return replace(self, test=self.test.filter_rows(row_mask), test_subset_masks=subset_masks)

    def drop_contexts(self) -> "Corpus":
        """Return a copy in which no post has a context."""
        return replace(
            self,
            train=replace(self.train, contexts=[]),
            dev=replace(self.dev, contexts=[]),
            test=replace(self.test, contexts=[]),
            unlabelled=replace(self.unlabelled, contexts=[]),
        )

    def filter_targets(self, train_targets: Sequence[str] | None, test_targets: Sequence[str] | None) -> "Corpus":
        """Return a copy with only the rows of these targets, where None selects every target.

        If the corpus has no test set, the training rows of `test_targets` become the test set.
        """
        if test_targets and not len(self.test):
            is_test_target = match_targets(self.train, test_targets, "test_targets")
            is_held_out = is_test_target & ~match_targets(self.train, train_targets or [])
            test = self.train.filter_rows(is_held_out)
            dev = self.dev.filter_rows(~match_targets(self.dev, test.targets))
            split_corpus = replace(self, train=self.train.filter_rows(~is_held_out), dev=dev, test=test)
            return split_corpus.filter_targets(train_targets, None)
        return replace(
            self.filter_test_rows(match_targets(self.test, test_targets, "test_targets")),
            train=self.train.filter_rows(match_targets(self.train, train_targets, "train_targets")),
            dev=self.dev.filter_rows(match_targets(self.dev, train_targets)),
        )

    def sample_shots(self, shots_per_target: int, seed: int) -> "Corpus":
        """Return a copy with `shots_per_target` random training rows per target, and no dev set.

        The other training rows become unlabelled. For one `seed`, a larger sample contains every smaller one.
        """
        permutation = np.random.default_rng(seed).permutation(len(self.train))
        is_sampled = np.zeros(len(self.train), bool)
        for row_indices in group_indices_by_value(self.train.select_rows(permutation).targets).values():
            is_sampled[permutation[row_indices[:shots_per_target]]] = True
        unlabelled = self.unlabelled + self.train.filter_rows(~is_sampled).drop_labels()
        return replace(self, train=self.train.filter_rows(is_sampled), dev=Posts(), unlabelled=unlabelled)

    def clean_splits(self) -> "Corpus":
        """Return a copy with one spelling per target, and without unusable rows, which are counted in `row_counts`.

        Training rows without a label become unlabelled. Unlabelled near duplicates of a test text are removed.
        """
        train, dev, test, unlabelled = canonicalize_targets(self.train, self.dev, self.test, self.unlabelled)
        train_targets = set(train.targets) - {""}
        if len(train_targets) == 1:
            (default_target,) = train_targets
            unlabelled = replace(unlabelled, targets=[target or default_target for target in unlabelled.targets])
        train_has_text = train.has_text()
        train_has_label = train.labels != UNLABELLED
        unlabelled_has_text = unlabelled.has_text()
        is_usable_dev_row = dev.has_text() & (dev.labels != UNLABELLED)
        is_unscored_test_row = (test.labels == UNLABELLED) | ~test.has_text()
        unlabelled = unlabelled.filter_rows(unlabelled_has_text) + train.filter_rows(train_has_text & ~train_has_label)
        train = train.filter_rows(train_has_text & train_has_label)
        dev = dev.filter_rows(is_usable_dev_row)

        # The unlabelled texts are clustered only to compare them with the test texts.
        cluster_ids = cluster_near_duplicates(
            train.texts + dev.texts + test.texts + (unlabelled.texts if len(test) else [])
        )
        split_end_indices = np.cumsum([len(train), len(dev), len(test)])
        train_cluster_ids, dev_cluster_ids, test_cluster_ids, unlabelled_cluster_ids = np.split(
            cluster_ids, split_end_indices
        )
        is_test_duplicate = find_shared_posts(
            unlabelled_cluster_ids, unlabelled.contexts, test_cluster_ids, test.contexts
        )
        if len(test):
            unlabelled = unlabelled.filter_rows(~is_test_duplicate)
        train_duplicate_count = len(train) - len(set(split_clusters_by_context(train_cluster_ids, train.contexts)))
        dev_overlap_count = find_shared_posts(dev_cluster_ids, dev.contexts, train_cluster_ids, train.contexts).sum()
        test_overlap_count = find_shared_posts(test_cluster_ids, test.contexts, train_cluster_ids, train.contexts).sum()
        row_counts = {
            "training rows skipped for having no text": np.sum(~train_has_text),
            MISSING_LABEL_KEY: np.sum(train_has_text & ~train_has_label),
            "training rows that repeat or nearly repeat a text, kept in one fold": train_duplicate_count,
            "dev rows skipped for having no label or no text": np.sum(~is_usable_dev_row),
            "dev rows whose text or a near copy also occurs in training, kept": dev_overlap_count,
            "unlabelled rows skipped for having no text": np.sum(~unlabelled_has_text),
            "unlabelled rows skipped for being near copies of a test text": np.sum(is_test_duplicate),
            "test rows whose text or a near copy also occurs in training, kept": test_overlap_count,
            "test rows not scored for having no label or no text": np.sum(is_unscored_test_row),
        }
        return replace(self, train=train, dev=dev, test=test, unlabelled=unlabelled).add_row_counts(row_counts)


def _count_target_labels(posts: Posts, label_count: int) -> dict[str, list[int]]:
    # The indices are shifted by 1, so that bin 0, which is dropped, counts the UNLABELLED (-1) rows.
    return {
        target: np.bincount(posts.labels[row_indices] + 1, minlength=label_count + 1)[1:].tolist()
        for target, row_indices in group_indices_by_value(posts.targets).items()
    }


def match_targets(posts: Posts, targets: Sequence[str] | None, setting_name: str = "") -> np.ndarray:
    """Return a mask of the rows about `targets`, or of all rows if `targets` is None.

    With `setting_name`, the `data.*` key that lists `targets`, a target that has no row raises StanceError.
    """
    if targets is None:
        return np.ones(len(posts), bool)
    existing_keys = set(map(normalize_target, posts.targets))
    missing_targets = [target for target in targets if normalize_target(target) not in existing_keys]
    if setting_name and missing_targets:
        raise StanceError(
            f"data.{setting_name} names {format_list(missing_targets)}. "
            f"The available targets are {format_list(dict.fromkeys(posts.targets))}."
        )
    requested_keys = set(map(normalize_target, targets))
    return np.array([normalize_target(target) in requested_keys for target in posts.targets], bool)
