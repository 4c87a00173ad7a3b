"""Tests of replies in training data: their contexts, folds, duplicates and corrections, and `data=mtcsd`."""

import json
import os
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab.core.labels import LabelReader
from stancelab.core.posts import Posts, build_thread_context, split_context
from stancelab.datasets.benchmarks import BENCHMARKS
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.mtcsd import read_conversations
from stancelab.datasets.settings import DataSettings
from stancelab.datasets.splits import group_inseparable_rows
from stancelab.errors import StanceError
from stancelab.inference.inputs import convert_to_posts
from stancelab.tables.read_options import ColumnHints
from tests.helpers import write_rows

SAME_TEXT_REPLIES = [
    {"text": "Exactly this", "quoted": "Trams are great", "stance": "FAVOR"},
    {"text": "Exactly this", "quoted": "Trams are awful", "stance": "AGAINST"},
]


def load_corpus_from_tables(columns, **tables):
    return load_corpus(DataSettings(target="Trams", columns=columns), tables)


def get_inseparable_row_groups(posts):
    return sorted(rows.tolist() for rows in group_inseparable_rows(posts))


def make_thread_rows(parent_ids, **extra_columns):
    return [
        {"id": index + 1, "parent_id": parent_id, "text": f"Post {index + 1}", "stance": "FAVOR"}
        | {name: cells[index] for name, cells in extra_columns.items()}
        for index, parent_id in enumerate(parent_ids)
    ]


def test_unlabelled_parent_gives_context():
    rows = make_thread_rows([None, 1], stance=["", "FAVOR"])
    assert load_corpus_from_tables({"parent": "parent_id"}, train=rows).train.contexts == ["Post 1"]


def test_thread_is_inseparable_across_deleted_and_missing_posts():
    rows = make_thread_rows([None, 1, 2, 99, 99, 0, 0], text=["A", "[deleted]", "B", "C", "D", "E", "F"])
    assert get_inseparable_row_groups(load_corpus_from_tables({"parent": "parent_id"}, train=rows).train) == [
        [0, 1],
        [2, 3],
        [4],
        [5],
    ]


def test_group_column_joins_threads():
    rows = make_thread_rows([None, 1, None, 3, None], author=["ann", "bo", "cy", "bo", "di"])
    posts = load_corpus_from_tables({"parent": "parent_id", "group": "author"}, train=rows).train
    assert get_inseparable_row_groups(posts) == [[0, 1, 2, 3], [4]]


def test_context_column_links_a_thread():
    posts = Posts.from_texts(["A", "B", "C", "D", "E"], ["Trams"] * 5, contexts=["", "A", "B", "Z", "Z"])
    assert get_inseparable_row_groups(posts) == [[0, 1, 2], [3, 4]]


def test_nested_contexts_link_to_a_long_root():
    root_text = "The first post goes on and on. " * 10
    contexts = ["", root_text, build_thread_context(root_text, "Unlabelled")]
    assert get_inseparable_row_groups(Posts.from_texts([root_text, "A", "B"], ["Trams"] * 3, contexts=contexts)) == [
        [0, 1, 2]
    ]


def test_equal_replies_do_not_join_their_threads():
    posts = Posts.from_texts(["Yes", "Yes", "Why?"], ["Trams"] * 3, contexts=["A", "B", "Yes"])
    assert get_inseparable_row_groups(posts) == [[0], [1], [2]]


def test_equal_replies_in_two_files_do_not_conflict():
    paths = [write_rows(f"{index}.csv", [row]) for index, row in enumerate(SAME_TEXT_REPLIES)]
    assert load_corpus_from_tables({"context": "quoted"}, train=paths).train.labels.tolist() == [0, 1]


def test_equal_replies_by_two_coders_are_not_merged():
    rows = [row | {"coder": coder} for row in SAME_TEXT_REPLIES for coder in ("ann", "bo")]
    assert load_corpus_from_tables({"context": "quoted"}, train=rows).train.labels.tolist() == [0, 1]


def test_correction_changes_only_the_reply_with_its_context():
    corrections = [SAME_TEXT_REPLIES[1] | {"stance": "NONE"}, SAME_TEXT_REPLIES[0] | {"quoted": "Build more trams"}]
    posts = load_corpus_from_tables({"context": "quoted"}, train=SAME_TEXT_REPLIES, corrections=corrections).train
    assert posts.labels.tolist() == [0, 2, 0]
    assert posts.contexts[2] == "Build more trams"


def test_correction_without_context_of_equal_replies_is_an_error():
    with pytest.raises(StanceError, match="in reply to different posts"):
        load_corpus_from_tables(
            {"context": "quoted"}, train=SAME_TEXT_REPLIES, corrections=[{"text": "Exactly this", "stance": "NONE"}]
        )


@pytest.mark.parametrize(("context", "expected_count"), [("Trams are great", 1), ("", 1), ("Trams are awful", 2)])
def test_correction_of_a_test_reply_is_not_added(context, expected_count):
    train_rows = [{"text": "I like trams", "quoted": "", "stance": "FAVOR"}]
    corrections = [SAME_TEXT_REPLIES[0] | {"quoted": context}]
    corpus = load_corpus_from_tables(
        {"context": "quoted"}, train=train_rows, test=SAME_TEXT_REPLIES[:1], corrections=corrections
    )
    assert len(corpus.train) == expected_count


def test_fingerprint_depends_on_context_only_if_there_is_one():
    posts = Posts.from_texts(["Yes"] * 4, ["Trams"] * 4, contexts=["", "[deleted]", "A", "B"])
    fingerprints = posts.compute_fingerprints().tolist()
    assert fingerprints[:2] == replace(posts, contexts=[]).compute_fingerprints()[:2].tolist()
    assert len(set(fingerprints)) == 3


@given(st.text("ab ", min_size=1, max_size=400), st.text("ab »", min_size=1))
def test_split_context_returns_the_parent(root_text, parent_text):
    assert split_context(build_thread_context(root_text, parent_text))[1] == parent_text


def test_split_context_keeps_a_french_quotation_whole():
    assert split_context("Il a dit « non » hier") == ("", "Il a dit « non » hier")


def test_read_conversations_builds_contexts_and_groups(tmp_path):
    write_rows("text.csv", [{"id": post_id, "text": f"Post {post_id}"} for post_id in ("1", "1-1", "1-1-1")])
    entries = [{"index": ["1"], "stance": "favor"}, {"index": ["1", "1-1", "1-1-1"], "stance": "none"}]
    (tmp_path / "train.json").write_text(json.dumps(entries))
    posts = read_conversations(tmp_path / "train.json", tmp_path / "text.csv", "Tesla", LabelReader())
    assert posts.get_input_keys() == [("Post 1", "Tesla"), ("Post 1-1-1", "Tesla", "Post 1 » Post 1-1")]
    assert posts.labels.tolist() == [0, 2]
    assert posts.groups == ["Tesla 1", "Tesla 1"]


@pytest.mark.slow
@pytest.mark.skipif(
    "STANCELAB_DATA" not in os.environ or not BENCHMARKS["mtcsd"].train[0].path.exists(), reason="needs MT-CSD's files"
)
def test_mtcsd_has_its_official_splits():
    corpus = load_corpus(DataSettings(name="mtcsd"))
    # One training post is deleted.
    assert [len(corpus.train), len(corpus.dev), len(corpus.test)] == [10_924, 2209, 2371]
    assert set(corpus.train.groups).isdisjoint(corpus.test.groups)
    assert sum(map(bool, corpus.test.contexts)) > 2300


@pytest.mark.parametrize(
    ("test_root", "correction_root", "expected_count"),
    [("", "Trams?", 2), ("Trams?", "", 2), ("Trams?", "Trams?", 2), ("Trams?", "Buses?", 3)],
)
def test_correction_of_a_test_reply_is_matched_without_its_root(test_root, correction_root, expected_count):
    def make_rows(root_text):
        return [{"text": "No way", "quoted": build_thread_context(root_text, "Yes please"), "stance": "AGAINST"}]

    corpus = load_corpus_from_tables(
        {"context": "quoted"},
        train=SAME_TEXT_REPLIES,
        test=make_rows(test_root),
        corrections=make_rows(correction_root),
    )
    assert len(corpus.train) == expected_count


def test_use_context_false_drops_contexts_and_keeps_threads():
    settings = DataSettings(target="Trams", columns={"parent": "parent_id"}, use_context=False)
    corpus = load_corpus(settings, {"train": make_thread_rows([None, 1, None])})
    assert not corpus.train.has_context
    assert "parent" not in corpus.column_hints.column_by_role
    assert get_inseparable_row_groups(corpus.train) == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("context", "expected_context"), [("Parent Text", "Trams"), ("parent_text", "Trams"), ("Go trams", "Go trams")]
)
def test_context_argument_matches_a_column_in_any_case(context, expected_context):
    posts = convert_to_posts({"text": ["Yes"], "Parent_Text": ["Trams"]}, "Trams", ColumnHints(), context)
    assert posts.contexts == [expected_context]


def test_context_argument_rejects_a_misspelled_column():
    with pytest.raises(StanceError, match="no column 'parent_txt'"):
        convert_to_posts({"text": ["Yes"], "parent_text": ["Trams"]}, "Trams", ColumnHints(), "parent_txt")
