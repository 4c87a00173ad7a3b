"""Folds are stratified, and never separate duplicate texts."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab.core.posts import Posts
from stancelab.datasets.splits import assign_stratified_folds, assign_target_folds, group_inseparable_rows
from tests.helpers import read_metrics, write_rows

FOLD_COUNT = 5


def build_posts(rows):
    """Return posts from tuples of a target, a text and a label index."""
    targets, texts, labels = map(list, zip(*rows, strict=True))
    return Posts.from_texts(texts, targets, labels)


def assign_folds(posts, seed=0):
    return assign_stratified_folds(posts, group_inseparable_rows(posts), FOLD_COUNT, seed)


@given(st.lists(st.tuples(st.sampled_from("xy"), st.integers(0, 2)), min_size=5, max_size=80), st.integers(0, 9))
def test_stratified_folds_balance_every_stratum(strata, seed):
    posts = build_posts([(target, f"text {index}", label) for index, (target, label) in enumerate(strata)])
    fold_indices = assign_folds(posts, seed)
    assert set(fold_indices) == set(range(FOLD_COUNT))
    assert (fold_indices == assign_folds(posts, seed)).all()
    row_counts = Counter(zip(strata, fold_indices, strict=True))
    for stratum in set(strata):
        fold_sizes = [row_counts[stratum, fold] for fold in range(FOLD_COUNT)]
        assert max(fold_sizes) - min(fold_sizes) <= 1


@given(st.lists(st.tuples(st.sampled_from("xy"), st.sampled_from(["a b", "A  b", "c", "d"]), st.integers(0, 2))))
def test_stratified_folds_keep_duplicate_texts_together(rows):
    posts = build_posts(rows + [("x", f"other {index}", 0) for index in range(FOLD_COUNT)])
    normalized_texts = [" ".join(text.lower().split()) for text in posts.texts]
    assert len(set(zip(normalized_texts, assign_folds(posts), strict=True))) == len(set(normalized_texts))


def test_target_folds_keep_targets_that_share_a_text_together():
    posts = Posts.from_texts([f"post {index // 2}" for index in range(40)], [f"target {index}" for index in range(40)])
    fold_indices = assign_target_folds(posts, FOLD_COUNT, 0, group_inseparable_rows(posts))
    assert fold_indices[::2].tolist() == fold_indices[1::2].tolist()


def test_target_folds_split_targets_that_are_all_connected_by_texts():
    posts = Posts.from_texts(
        [f"post {index // 2}" for index in range(1, 41)], [f"target {index // 2}" for index in range(40)]
    )
    assert set(assign_target_folds(posts, FOLD_COUNT, 0, group_inseparable_rows(posts))) == set(range(FOLD_COUNT))


@pytest.fixture
def near_duplicates_argv():
    """The arguments for training on ten rows that are all near duplicates of each other."""
    text = "The council should build more bike lanes in district"
    rows = [{"Target": "T", "Text": f"{text} {index}", "Stance": ["pro", "con"][index % 2]} for index in range(10)]
    write_rows("in.csv", rows)
    return ["train", "data=custom", "data.train=in.csv", "model=majority", "logger=none", "hydra.run.dir=run"]


def test_train_on_only_near_duplicates_explains_the_missing_cv_score(cli, near_duplicates_argv):
    assert "cv.near_copies=false" in cli(*near_duplicates_argv).err
    assert read_metrics("run")["cv"] is None


def test_train_without_near_duplicate_grouping_scores_every_row(cli, near_duplicates_argv):
    cli(*near_duplicates_argv, "cv.near_copies=false")
    assert read_metrics("run")["cv"]["rows"] == 10
