"""Tests of sampling, coding and estimating posts that are replies."""

import pytest

import stancelab
from stancelab.errors import StanceError
from stancelab.study.post_index import compute_post_hash, hash_string
from tests.helpers import write_rows
from tests.study.study_helpers import (
    draw_coded_sample,
    drop_columns,
    fill_workbook,
    get_true_share,
    make_posts,
    read_sheet,
    to_coded_rows,
)

PARENT_COLUMNS = {"parent": "parent_id"}
ROOT_POSTS = [row | {"parent_id": ""} for row in make_posts(20)]
# Every reply has the same text, and the stance of its parent.
POSTS = ROOT_POSTS + [
    row | {"id": f"r{row['id']}", "parent_id": row["id"], "text": "Exactly this"} for row in ROOT_POSTS
]
TEXT_BY_ID = {row["id"]: row["text"] for row in POSTS}


def estimate_favor_share(model, coded_rows, **options):
    return stancelab.estimate(model, POSTS, coded_rows, **options)[0]["share"]


def test_post_hash_without_context_is_the_hash_of_the_text():
    assert compute_post_hash("Yes") == compute_post_hash("Yes", "[deleted]") == hash_string("Yes")


def test_sample_shows_each_equal_reply_with_its_context():
    rows = stancelab.sample(POSTS, 40, columns=PARENT_COLUMNS)
    expected_contexts = {row["id"]: TEXT_BY_ID.get(row["parent_id"], "") for row in POSTS}
    assert {row["id"]: row["reply context"] for row in rows} == expected_contexts


def test_sample_by_model_keeps_equal_replies(constant_model):
    assert len(stancelab.sample(POSTS, 40, model=constant_model, columns=PARENT_COLUMNS)) == 40


@pytest.mark.parametrize(
    "dropped_columns",
    [(), ("reply context",), ("record", "draw", "id"), ("record", "draw", "reply context")],
    ids=["whole", "record", "context", "id"],
)
def test_estimate_matches_each_reply_to_its_own_row(constant_model, dropped_columns):
    coded_rows = drop_columns(draw_coded_sample(POSTS, 40, columns=PARENT_COLUMNS), *dropped_columns)
    share_rows = stancelab.estimate(constant_model, POSTS, coded_rows, columns=PARENT_COLUMNS, by="side")
    north_row = next(row for row in share_rows if row["side"] == "north")
    assert north_row["share"] == pytest.approx(get_true_share(POSTS[::2]))


def test_estimate_requires_the_context_of_the_sample(constant_model):
    with pytest.raises(StanceError, match="Pass the same --context-column or --parent-column"):
        estimate_favor_share(constant_model, draw_coded_sample(POSTS, 30, columns=PARENT_COLUMNS))


def test_estimate_with_context_accepts_a_sample_without(constant_model):
    coded_rows = draw_coded_sample(POSTS, 15)
    expected_share = estimate_favor_share(constant_model, coded_rows)
    assert estimate_favor_share(constant_model, coded_rows, columns=PARENT_COLUMNS) == expected_share


def test_replies_sorted_apart_from_their_records_are_an_error(constant_model):
    posts = [row | {"quoted": f"Parent {row['id']}"} for row in ROOT_POSTS]
    rows = draw_coded_sample(posts, 20, columns={"context": "quoted"})
    sorted_rows = [row | {"text": text} for row, text in zip(rows, sorted(row["text"] for row in rows), strict=True)]
    with pytest.raises(StanceError, match="no longer on its own row"):
        stancelab.estimate(constant_model, posts, sorted_rows, columns={"context": "quoted"})


def test_agree_links_equal_replies_by_context():
    rows = [{"text": "Exactly this", "quoted": row["text"], "stance": row["truth"]} for row in ROOT_POSTS]
    assert stancelab.agree({"ann": rows, "bo": rows[::-1]}, columns={"context": "quoted"})["kappa"] == 1


def test_context_reaches_training_through_workbooks(cli):
    write_rows("posts.csv", drop_columns(POSTS, "truth"))
    cli("sample", "posts.csv", "-n", 40, "--coders", 2, "--overlap", 10, "--parent-column", "parent_id", "-o", "coding")
    truth_by_id = {row["id"]: row["stance"] for row in to_coded_rows(POSTS)}
    for path in ("coding/coder-1.xlsx", "coding/coder-2.xlsx"):
        fill_workbook(path, lambda row: truth_by_id[row["id"]])
    cli("agree", "coding/coder-1.xlsx", "coding/coder-2.xlsx", "-o", "coded.xlsx")
    assert {row["id"]: row["reply context"] for row in read_sheet("coded.xlsx")}["rp3"] == TEXT_BY_ID["p3"]
    stancelab.train("coded.xlsx", model="majority").save("model")
    predicted_rows = cli("predict", "model", "posts.csv", "--parent-column", "parent_id").parse_rows()
    assert {row["in_training"] for row in predicted_rows} == {"yes"}
    cli("estimate", "model", "posts.csv", "--coded", "coded.xlsx", "--parent-column", "parent_id")
