"""The protocols that `evaluation` selects, as the training and test targets of each model that they train."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stancelab.core.labels import UNLABELLED
from stancelab.core.posts import Posts, canonicalize_targets
from stancelab.datasets.corpus import Corpus, match_targets
from stancelab.datasets.settings import DataSettings
from stancelab.errors import StanceError, format_list

Evaluation = Literal["leave_one_target_out", "cross_target"]

EVALUATION_TITLES = {"leave_one_target_out": "leave-one-target-out", "cross_target": "cross-target"}
MAX_TARGET_SPLITS = 200


@dataclass(frozen=True)
class TargetSplit:
    """The targets of one model of a protocol. No target is in both lists."""

    # Its name in logs, such as "without Atheism" or "from Atheism".
    name: str
    # None selects every target that is not a test target.
    train_targets: list[str] | None
    test_targets: list[str]
    # The source target: the only training target, under `cross_target`.
    source: str | None = None


def _list_labelled_targets(posts: Posts, selected_targets: Sequence[str] | None, setting_name: str) -> list[str]:
    """Return the distinct targets among `selected_targets` that have a row with a label and a text."""
    row_mask = match_targets(posts, selected_targets, setting_name) & (posts.labels != UNLABELLED) & posts.has_text()
    return list(dict.fromkeys(posts.filter_rows(row_mask).targets))


def _create_leave_one_out_splits(
    source_targets: list[str], test_targets: list[str], has_explicit_train_targets: bool
) -> list[TargetSplit]:
    """Return a split for each test target with training rows, and one for all the others, which can share a model."""
    source_set = set(source_targets)
    splits = []
    for target in test_targets:
        if target in source_set:
            other_sources = (
                [source for source in source_targets if source != target] if has_explicit_train_targets else None
            )
            splits.append(TargetSplit(f"without {target}", other_sources, [target]))
    if unseen_targets := [target for target in test_targets if target not in source_set]:
        splits.append(
            TargetSplit("all training targets", source_targets if has_explicit_train_targets else None, unseen_targets)
        )
    return splits


def _create_cross_target_splits(source_targets: list[str], test_targets: list[str]) -> list[TargetSplit]:
    """Return a split for each source that has another target to be tested on."""
    splits = []
    for source in source_targets:
        if other_targets := [target for target in test_targets if target != source]:
            splits.append(TargetSplit(f"from {source}", [source], other_targets, source))
    return splits


def create_target_splits(evaluation: Evaluation, corpus: Corpus, settings: DataSettings) -> list[TargetSplit]:
    """Return the splits of `evaluation` over the unfiltered `corpus`.

    `settings.train_targets` limits the targets to train on, and `settings.test_targets` those to test on.

    Raises:
        StanceError: If the corpus has too few labelled targets for the protocol, or needs too many models.
    """
    train_posts, _, test_posts = canonicalize_targets(corpus.train, corpus.dev, corpus.test)
    source_targets = _list_labelled_targets(train_posts, settings.train_targets, "train_targets")
    test_targets = _list_labelled_targets(
        test_posts if len(test_posts) else train_posts, settings.test_targets, "test_targets"
    )
    if not test_targets:
        hint = " Without data.test, each target's training rows are scored." if len(test_posts) else ""
        raise StanceError(f"evaluation={evaluation} needs labelled test rows, and the data has none.{hint}")
    if evaluation == "cross_target" and not source_targets:
        raise StanceError("evaluation=cross_target needs labelled training rows, and the data has none.")
    if (
        len(source_targets) == 1
        and source_targets[0] in test_targets
        and (evaluation != "cross_target" or len(test_targets) == 1)
    ):
        raise StanceError(
            f"evaluation={evaluation} needs a training target other than the test target "
            f"{format_list(source_targets)}, and there is none. "
            "Check data.columns.target, data.train_targets and data.test_targets."
        )
    if evaluation == "cross_target":
        splits = _create_cross_target_splits(source_targets, test_targets)
        limiting_key = "data.train_targets"
    else:
        splits = _create_leave_one_out_splits(source_targets, test_targets, settings.train_targets is not None)
        limiting_key = "data.test_targets"
    if len(splits) > MAX_TARGET_SPLITS:
        raise StanceError(
            f"evaluation={evaluation} would train {len(splits):,} models, and the limit is {MAX_TARGET_SPLITS}. "
            f"Select targets with {limiting_key}, or replace evaluation with cv.unseen_targets=true, "
            "whose folds hold out several targets each."
        )
    return splits
