"""Tests of the contexts that a table's context column or parent IDs give."""

import logging
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab.errors import StanceError
from stancelab.inference.inputs import iterate_input_rows
from stancelab.tables.columns import Columns
from stancelab.tables.dataframes import convert_in_memory_table
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.threads import find_root_ids

PARENT_OPTIONS = ReadOptions(columns={"parent": "parent_id"})


def read_contexts(rows, read_options=PARENT_OPTIONS, header=("id", "parent_id", "text")):
    table = convert_in_memory_table([dict(zip(header, row, strict=True)) for row in rows], "the table")
    return [context for *_, context in iterate_input_rows(Columns(table, read_options))]


def test_context_has_root_and_parent_in_any_row_order():
    rows = [("d", "c", "Fourth"), ("b", "a", "Second"), ("a", "", "First"), ("c", "b", "Third")]
    assert read_contexts(rows) == ["First » Third", "First", "", "First » Second"]


def test_context_truncates_only_the_root():
    long_text = "word " * 99 + "end"
    _, direct_context, nested_context = read_contexts([(1, None, long_text), (2, 1, long_text), (3, 2, "Yes")])
    assert direct_context == long_text
    assert nested_context == "word " * 29 + "word… » " + long_text


@pytest.mark.parametrize("parent_text", ["[deleted]", "[removed]", "", None])
def test_deleted_parent_gives_no_context(parent_text):
    assert read_contexts([("a", "", "First"), ("b", "a", parent_text), ("c", "b", "Exactly")])[2] == ""


def test_missing_root_leaves_the_parent_as_context():
    assert read_contexts([("b", "a", "Second"), ("c", "b", "Third")]) == ["", "Second"]


@pytest.mark.parametrize(("post_id", "parent_id"), [("x7", "t1_x7"), ("x7", "t3_x7"), (7, 7.0), (0, 0), ("7", " 7 ")])
def test_parent_id_matches_exported_spellings(post_id, parent_id):
    assert read_contexts([(post_id, None, "First"), ("reply", parent_id, "Second")]) == ["", "First"]


def test_id_may_repeat_with_the_same_text():
    assert read_contexts([("a", "", "First"), ("a", "", "First"), ("b", "a", "Second")])[2] == "First"


def test_parent_with_two_texts_is_an_error():
    with pytest.raises(StanceError, match="the ID 'a' is a parent, and an earlier row has that ID with another text"):
        read_contexts([("a", "", "First"), ("a", "", "Other"), ("b", "a", "Second")])


@pytest.mark.parametrize(
    ("parents", "expected_cycle"), [("a", "'a' -> 'a'"), ("ba", "'a' -> 'b' -> 'a'"), ("bcb", "'b' -> 'c' -> 'b'")]
)
def test_cycle_is_an_error(parents, expected_cycle):
    with pytest.raises(StanceError, match=f"form a cycle, {expected_cycle}\\."):
        read_contexts([(post_id, parent_id, "Text") for post_id, parent_id in zip("abc", parents, strict=False)])


def test_parent_column_requires_id_column():
    with pytest.raises(StanceError, match=r"has no id column.*'parent_id' refers to it"):
        read_contexts([("a", "", "First")], header=("key", "parent_id", "text"))


def test_unmatched_parent_ids_log_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("stancelab"), "propagate", True)
    assert read_contexts([("a", "1.2e+18", "First")]) == [""]
    assert "such as '1.2e+18', occurs in the ID column 'id'" in caplog.text


def test_parent_ids_fill_empty_context_cells():
    rows = [("a", "", "First", "Headline"), ("b", "a", "Second", "")]
    read_options = replace(PARENT_OPTIONS, columns={"parent": "parent_id", "context": "quoted"})
    assert read_contexts(rows, read_options, ("id", "parent_id", "text", "quoted")) == ["Headline", "First"]


def test_columns_are_not_detected_by_name():
    assert read_contexts([("a", "First", "Second")], ReadOptions(), ("parent", "context", "text")) == [""]


def test_find_root_ids_handles_a_deep_thread():
    parent_by_id = {str(index): str(index + 1) for index in range(50_000)}
    assert set(find_root_ids(parent_by_id, "posts.csv").values()) == {"50000"}


@given(st.lists(st.integers(0, 30), max_size=30), st.randoms())
def test_find_root_ids_matches_following_each_parent(offsets, random):
    pairs = [(str(index), str(index + offset) if offset else "") for index, offset in enumerate(offsets)]
    random.shuffle(pairs)
    parent_by_id = dict(pairs)
    root_by_id = find_root_ids(parent_by_id, "posts.csv")
    for post_id in parent_by_id:
        expected_root = post_id
        while parent_by_id.get(expected_root):
            expected_root = parent_by_id[expected_root]
        assert root_by_id[post_id] == expected_root
