"""Workbooks and merged files that 0.3.0 wrote, with its results for them. Never regenerate these fixtures."""

import json
import shutil

import pytest

import stancelab
from stancelab import StanceError
from tests.helpers import REPOSITORY_ROOT, read_rows
from tests.study.study_helpers import (
    assert_intervals_cover,
    draw_coded_sample,
    drop_columns,
    get_interval_width,
    make_posts,
    read_sheet,
)

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures" / "study-0.3.0"
EXPECTED_RESULTS = json.loads((FIXTURE_DIRECTORY / "expected.json").read_bytes())
MODEL_DIRECTORY = FIXTURE_DIRECTORY / "model"
WORKBOOK_PATHS = [FIXTURE_DIRECTORY / "round-1" / f"coder-{number}.xlsx" for number in (1, 2)]
SINGLE_WORKBOOK_PATH = FIXTURE_DIRECTORY / "round-2" / "coder-1.xlsx"


@pytest.fixture
def posts():
    return read_rows(FIXTURE_DIRECTORY / "posts.csv", ",")


@pytest.mark.parametrize("case", EXPECTED_RESULTS["estimate"].values(), ids=EXPECTED_RESULTS["estimate"])
@pytest.mark.parametrize(("key", "by"), [("overall", None), ("by_side", "side")])
def test_legacy_files_give_their_estimates(case, key, by):
    rows = stancelab.estimate(
        MODEL_DIRECTORY, FIXTURE_DIRECTORY / "posts.csv", [FIXTURE_DIRECTORY / name for name in case["coded"]], by=by
    )
    assert rows == [pytest.approx(row, abs=2e-6) for row in case[key]]


@pytest.mark.parametrize("sources", [WORKBOOK_PATHS, [FIXTURE_DIRECTORY / "merged.xlsx"]])
def test_legacy_files_give_their_agreement(sources):
    agreement = stancelab.agree(*sources)
    for key in ("kappa", "kappa_interval", "alpha", "alpha_interval", "shared", "outcomes", "coders"):
        assert agreement[key] == pytest.approx(EXPECTED_RESULTS["agree"][key])
    assert agreement["pairs"][0]["confusion"] == EXPECTED_RESULTS["agree"]["pairs"][0]["confusion"]


def test_legacy_records_survive_a_new_merge():
    assert stancelab.agree(*WORKBOOK_PATHS)["merged"] == [
        {**row, "copies": int(row["copies"])} for row in read_rows(FIXTURE_DIRECTORY / "merged.csv", ",")
    ]


def test_legacy_round_combines_with_a_new_one(posts):
    new_rows = draw_coded_sample(posts, 140)
    rows = stancelab.estimate(MODEL_DIRECTORY, posts, [SINGLE_WORKBOOK_PATH, new_rows])
    assert_intervals_cover(rows, posts)
    assert get_interval_width(rows[0]) < 0.96 * get_interval_width(
        stancelab.estimate(MODEL_DIRECTORY, posts, new_rows)[0]
    )


def test_legacy_labels_of_near_duplicates_widen_the_interval():
    posts = read_rows(FIXTURE_DIRECTORY / "near-duplicates-posts.csv", ",")
    rows = stancelab.estimate(MODEL_DIRECTORY, posts, FIXTURE_DIRECTORY / "near-duplicates-coded.csv")
    assert [row["share"] for row in rows] == pytest.approx(
        [row["share"] for row in EXPECTED_RESULTS["near-duplicates"]], abs=2e-6
    )
    assert get_interval_width(rows[0]) > get_interval_width(EXPECTED_RESULTS["near-duplicates"][0]) + 0.04
    assert_intervals_cover(rows, posts)


def test_legacy_sample_of_opposite_posts_is_rejected():
    with pytest.raises(StanceError, match="near duplicates that no coder saw"):
        stancelab.estimate(
            MODEL_DIRECTORY, FIXTURE_DIRECTORY / "opposite-posts.csv", FIXTURE_DIRECTORY / "opposite-coded.csv"
        )


@pytest.mark.parametrize("is_deleted", [False, True])
def test_legacy_workbook_without_its_off_topic_posts_is_rejected(posts, is_deleted):
    rows = [{**row, "stance": row["stance"].replace("NONE", "")} for row in read_sheet(SINGLE_WORKBOOK_PATH)]
    with pytest.raises(StanceError, match="skipped or deleted"):
        stancelab.estimate(MODEL_DIRECTORY, posts, [row for row in rows if row["stance"] or not is_deleted])


def test_legacy_workbook_may_stop_early(posts):
    rows = read_sheet(SINGLE_WORKBOOK_PATH)
    assert (
        stancelab.estimate(MODEL_DIRECTORY, posts, rows[:60] + [{**row, "stance": ""} for row in rows[60:]])[0]["coded"]
        == 60
    )


def test_legacy_sorted_half_coded_workbook_is_rejected(posts):
    row_index_by_id = {row["id"]: index for index, row in enumerate(posts)}
    rows = sorted(read_sheet(SINGLE_WORKBOOK_PATH), key=lambda row: row_index_by_id[row["id"]])
    with pytest.raises(StanceError, match="one range of the rows"):
        stancelab.estimate(MODEL_DIRECTORY, posts, rows[:50] + [{**row, "stance": ""} for row in rows[50:]])


def test_legacy_sample_of_a_changed_export_is_rejected(posts):
    with pytest.raises(StanceError, match="were not among the 500"):
        stancelab.estimate(MODEL_DIRECTORY, posts[150:] + drop_columns(make_posts(140, seed=9), "date"), WORKBOOK_PATHS)


def test_legacy_sample_holds_for_a_filtered_export(posts):
    north_posts = [row for row in posts if row["side"] == "north"]
    assert_intervals_cover(stancelab.estimate(MODEL_DIRECTORY, north_posts, WORKBOOK_PATHS), north_posts)


def test_legacy_duplicate_workbook_is_rejected():
    with pytest.raises(StanceError, match="copies of one coder's file"):
        stancelab.agree(*WORKBOOK_PATHS, shutil.copy(WORKBOOK_PATHS[0], "monday.xlsx"))
