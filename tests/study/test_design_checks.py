"""`estimate` checks coded files against their design, or tests them if they have none."""

from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab import StanceError
from tests.helpers import write_rows
from tests.study.study_helpers import (
    assert_intervals_cover,
    choose_random_posts,
    draw_coded_sample,
    drop_columns,
    fill_labels,
    get_interval_width,
    get_true_share,
    make_posts,
    make_retweets,
    to_coded_rows,
)

DESIGN_COLUMNS = ("draw", "copies", "record")


def clear_labels(rows, is_blank):
    return [{**row, "stance": ""} if is_blank(row) else row for row in rows]


def test_estimate_rejects_deleted_off_topic_rows(constant_model):
    rows = [row for row in draw_coded_sample(make_posts(), 300) if row["stance"] != "NONE"]
    with pytest.raises(StanceError, match="skipped or deleted"):
        stancelab.estimate(constant_model, make_posts(), rows)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_estimate_widens_the_interval_for_a_few_missing_labels(constant_model, is_deleted):
    rows = draw_coded_sample(make_posts(), 300)
    intact_estimate = stancelab.estimate(constant_model, make_posts(), rows)[2]
    skipped_rows = [row for row in rows if row["stance"] == "NONE"][:24]
    rows = (
        [row for row in rows if row not in skipped_rows]
        if is_deleted
        else clear_labels(rows, skipped_rows.__contains__)
    )
    damaged_estimate = stancelab.estimate(constant_model, make_posts(), rows)[2]
    assert damaged_estimate["coded"] == 276
    assert damaged_estimate["share"] < intact_estimate["low"]
    assert damaged_estimate["high"] > intact_estimate["high"] - 0.01


def test_estimate_rejects_a_sorted_half_coded_workbook(constant_model):
    rows = sorted(draw_coded_sample(make_posts(), 300), key=lambda row: row["id"])
    with pytest.raises(StanceError, match="workbook's own order"):
        stancelab.estimate(constant_model, make_posts(), clear_labels(rows, rows[150:].__contains__))


def test_assume_random_accepts_skipped_posts(constant_model):
    rows = [{**row, "draw": "Assume random"} for row in draw_coded_sample(make_posts(), 300)[::2]]
    assert stancelab.estimate(constant_model, make_posts(), rows)[0]["coded"] == 150


def test_estimate_accepts_coders_who_stop_early(constant_model):
    rows = draw_coded_sample(make_posts(), 300, coders=3, overlap=30)
    first_rows = [row for row in rows if row["coder"] == "coder-1"][:80]
    second_rows = [row for row in rows if row["coder"] == "coder-2"]
    second_rows = clear_labels(second_rows, second_rows[30:].__contains__)
    labels = list({row["id"]: row["stance"] for row in first_rows + second_rows[:30]}.values())
    favor_row, *_ = stancelab.estimate(constant_model, make_posts(), [first_rows, second_rows])
    assert favor_row["coded"] == len(labels)
    assert get_interval_width(favor_row) < 0.2
    assert favor_row["share"] == pytest.approx(labels.count("FAVOR") / len(labels), abs=1e-6)


def test_estimate_weights_a_viral_post_when_coding_stops_early(constant_model):
    posts = make_posts() + make_retweets(1200)
    assert_intervals_cover(stancelab.estimate(constant_model, posts, draw_coded_sample(posts, 400)[:100]), posts)


def test_estimate_rejects_a_missing_workbook_with_a_viral_post(constant_model):
    posts = make_posts() + make_retweets(600)
    rows = [row for row in draw_coded_sample(posts, 200, coders=2, overlap=0) if row["coder"] == "coder-2"]
    with pytest.raises(StanceError, match="hate how the whole town"):
        stancelab.estimate(constant_model, posts, rows)


def test_estimate_reads_the_design_from_the_record_column_alone(model):
    posts = make_posts() + make_retweets(600)
    rows = draw_coded_sample(posts, 200)
    expected = stancelab.estimate(model, posts, rows)
    for columns in (["draw"], ["copies"], ["id", "text", "target"]):
        damaged_rows = [{"id": "", **row} for row in drop_columns(rows, *columns)]
        assert stancelab.estimate(model, posts, damaged_rows) == expected, columns


@pytest.mark.parametrize("columns", [["record"], DESIGN_COLUMNS])
def test_estimate_weights_a_viral_post_without_a_record(constant_model, columns):
    posts = make_posts() + make_retweets(800)
    rows = drop_columns(draw_coded_sample(posts, 200), *columns)
    assert_intervals_cover(stancelab.estimate(constant_model, posts, rows), posts)


@pytest.mark.parametrize(
    ("path", "design"), [("out/export.csv", None), ("export.csv", "out/design.json"), ("export.csv", "out")]
)
def test_design_file_restores_records(model, path, design):
    rows = draw_coded_sample(make_posts(), 200, stratify="truth", output="out")
    expected = stancelab.estimate(model, make_posts(), rows)
    for key in ("id", "text"):
        write_rows(path, [{"id": index, key: row[key], "label": row["stance"]} for index, row in enumerate(rows)])
        assert stancelab.estimate(model, make_posts(), path, design=design) == expected


def test_design_file_of_another_sample_is_ignored(model):
    stancelab.sample(make_posts(), 200, output=".")
    rows = to_coded_rows(choose_random_posts(make_posts(), 200))
    assert stancelab.estimate(model, make_posts(), write_rows("own.csv", rows))[0]["coded"] == 200


@pytest.mark.parametrize(("columns", "message"), [(["record"], "--design"), (DESIGN_COLUMNS, "column 'kind'")])
def test_estimate_rejects_a_stratified_sample_without_its_design(constant_model, columns, message):
    posts = [{**row, "kind": "common" if index % 7 else "rare"} for index, row in enumerate(make_posts())]
    with pytest.raises(StanceError, match=message):
        stancelab.estimate(
            constant_model, posts, drop_columns(draw_coded_sample(posts, 200, stratify="kind"), *columns)
        )


def test_estimate_requires_an_unchanged_stratum_column(constant_model):
    rows = draw_coded_sample(make_posts(), 200, stratify="side")
    with pytest.raises(StanceError, match="--stratify side"):
        stancelab.estimate(constant_model, drop_columns(make_posts(), "side"), rows)
    with pytest.raises(StanceError, match="their 'side' have changed"):
        stancelab.estimate(constant_model, [{**row, "side": row["side"][0]} for row in make_posts()], rows)


def test_estimate_rejects_an_edited_record(constant_model):
    rows = draw_coded_sample(make_posts(), 20)
    rows[4]["record"] = rows[4]["record"].replace("/20/", "/21/")
    with pytest.raises(StanceError, match="line 5: the record has been changed"):
        stancelab.estimate(constant_model, make_posts(), rows)


def test_estimate_deduplicates_rows_unless_they_conflict(model):
    rows = draw_coded_sample(make_posts(), 100)
    assert stancelab.estimate(model, make_posts(), rows + rows[:40]) == stancelab.estimate(model, make_posts(), rows)
    with pytest.raises(StanceError, match="twice, with different labels"):
        stancelab.estimate(model, make_posts(), [*rows, {**rows[0], "stance": "FAVOR"}, {**rows[0], "stance": "NONE"}])


@pytest.mark.parametrize(
    ("row_slice", "message"),
    [
        (slice(1200), r"drawn from 1,000 posts, and .* has 1,200"),
        (slice(100, 1100), "were not among the 1,000"),
        (slice(600, 1200), "were not among the 1,000"),
    ],
)
@pytest.mark.parametrize("coded_count", [300, 150])
def test_estimate_rejects_an_export_with_new_posts(constant_model, row_slice, message, coded_count):
    rows = draw_coded_sample(make_posts()[:1000], 300)
    rows = clear_labels(rows, rows[coded_count:].__contains__)
    with pytest.raises(StanceError, match=message):
        stancelab.estimate(constant_model, make_posts()[row_slice], rows)


def test_estimate_rejects_an_export_with_new_posts_given_one_of_two_workbooks(constant_model):
    rows = [row for row in draw_coded_sample(make_posts()[:800], 300, coders=2) if row["coder"] == "coder-1"]
    with pytest.raises(StanceError, match="were not among the 800"):
        stancelab.estimate(constant_model, make_posts()[400:], rows)


def test_estimate_counts_a_few_edited_posts_as_skipped(constant_model):
    rows = draw_coded_sample(make_posts(), 600)
    posts = [{**row, "text": row["text"] + "!"} for row in make_posts()[:12]] + make_posts()[12:]
    intact_estimate, *_ = stancelab.estimate(constant_model, make_posts(), rows)
    edited_estimate, *_ = stancelab.estimate(constant_model, posts, rows)
    assert 588 <= edited_estimate["coded"] < 600
    assert get_interval_width(edited_estimate) > get_interval_width(intact_estimate) + 0.003


def test_estimate_accepts_a_filtered_export(constant_model):
    rows = draw_coded_sample(make_posts(), 400, coders=2)
    north_posts = make_posts()[::2]
    for coded_rows in (rows, [row for row in rows if row["coder"] == "coder-2"]):
        assert_intervals_cover(stancelab.estimate(constant_model, north_posts, coded_rows), north_posts)


def test_estimate_of_nested_rounds_equals_the_larger_round(model):
    smaller_round = draw_coded_sample(make_posts(), 100)
    larger_round = draw_coded_sample(make_posts(), 200)
    assert stancelab.estimate(model, make_posts(), [smaller_round, larger_round]) == stancelab.estimate(
        model, make_posts(), larger_round
    )


def test_estimate_deduplicates_posts_of_independent_rounds(constant_model):
    rounds = [draw_coded_sample(make_posts(), 300, seed=seed) for seed in (0, 1)]
    labels = list({row["id"]: row["stance"] for row in rounds[0] + rounds[1]}.values())
    favor_row, *_ = stancelab.estimate(constant_model, make_posts(), rounds)
    assert favor_row["coded"] == len(labels) < 600
    assert favor_row["share"] == pytest.approx(labels.count("FAVOR") / len(labels), abs=1e-6)


def test_estimate_ignores_an_uncoded_round(model):
    first_round = draw_coded_sample(make_posts(), 300)
    second_round = stancelab.sample(make_posts(), 300, seed=1)
    expected = stancelab.estimate(model, make_posts(), first_round)[0]
    assert stancelab.estimate(model, make_posts(), [first_round, second_round])[0] == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("row_slice", [slice(None), slice(300)])
def test_estimate_weights_a_second_round_of_a_subgroup(constant_model, row_slice):
    rounds = [draw_coded_sample(make_posts(), 200), draw_coded_sample(make_posts()[::2], 400)]
    posts = make_posts()[row_slice]
    assert_intervals_cover(stancelab.estimate(constant_model, posts, rounds), posts)
    north_row, south_row = stancelab.estimate(constant_model, posts, rounds, by="side")[::3]
    assert north_row["coded"] > 3 * south_row["coded"]


def test_estimate_excludes_a_second_round_of_an_unknown_subgroup(constant_model):
    posts = drop_columns(make_posts(), "side")
    first_round = draw_coded_sample(posts, 200)
    second_round = draw_coded_sample(posts[::2], 400)
    favor_row, *_ = stancelab.estimate(constant_model, posts[:500], [first_round, second_round])
    assert favor_row == stancelab.estimate(constant_model, posts[:500], first_round)[0]


def test_estimate_checks_the_sampling_frame_per_target():
    posts = make_posts(300) + make_posts(300, target="Buses")
    two_target_model = stancelab.train(to_coded_rows(posts[::10]), model="majority")
    rows = fill_labels(stancelab.sample(posts, 200), posts)
    grown_posts = posts + make_posts(50, seed=3, target="Buses")
    trams_row, buses_row = stancelab.estimate(two_target_model, grown_posts, drop_columns(rows, "target"))[::3]
    assert trams_row == stancelab.estimate(two_target_model, posts, rows)[0]
    assert (buses_row["share"], buses_row["coded"]) == (None, 0)


def test_estimate_excludes_posts_from_uncertainty_sampling(model):
    posts = make_posts()
    uncertain_rows = draw_coded_sample(posts, 100, model=model)
    random_rows = draw_coded_sample(posts, 100)
    merged_rows = stancelab.agree({"a": uncertain_rows, "b": random_rows, "c": random_rows[:1]})["merged"]
    assert stancelab.estimate(model, posts, merged_rows) == stancelab.estimate(model, posts, random_rows)
    with pytest.raises(StanceError, match="not drawn at random"):
        stancelab.estimate(model, posts, uncertain_rows)
    with pytest.raises(StanceError, match="the model's predictions"):
        stancelab.estimate(model, drop_columns(posts, "truth"), drop_columns(uncertain_rows, "draw"))


def test_estimate_rejects_coded_posts_of_another_file(model):
    with pytest.raises(StanceError, match="None of the 30 coded posts"):
        stancelab.estimate(model, make_posts(), to_coded_rows(make_posts(30, seed=5)))


@pytest.mark.parametrize(
    ("is_coded", "message"),
    [
        (lambda index, row: index < 200, "rows of"),
        (lambda index, row: 500 <= index < 700, "rows of"),
        (lambda index, row: row["date"].month == 2 and index % 3 == 0, "column 'date'"),
        (lambda index, row: row["side"] == "north" and index % 7 == 0, "in the column 'side'"),
        (lambda index, row: row["likes"] > 80, "column 'likes'"),
    ],
)
@pytest.mark.parametrize("draw", ["", "random"])
def test_estimate_rejects_a_biased_sample_without_a_design(constant_model, is_coded, message, draw):
    posts = [{**row, "likes": index * 37 % 100} for index, row in enumerate(make_posts())]
    rows = [
        {**row, "draw": draw} for row in to_coded_rows(row for index, row in enumerate(posts) if is_coded(index, row))
    ]
    with pytest.raises(StanceError, match=message):
        stancelab.estimate(constant_model, drop_columns(posts, "truth"), rows)


def test_estimate_rejects_a_quota_sample_by_label(constant_model):
    posts = make_posts()
    posts_by_label = [[row for row in posts if row["truth"] == label] for label in constant_model.labels]
    rows = to_coded_rows(row for label_posts in posts_by_label for row in choose_random_posts(label_posts, 60))
    with pytest.raises(StanceError, match="occurs exactly 60 times"):
        stancelab.estimate(constant_model, drop_columns(posts, "truth"), rows)


def test_estimate_rejects_an_unrecorded_sample_that_lacks_a_viral_post(constant_model):
    with pytest.raises(StanceError, match="is 33% of the posts, and 0% of the sample"):
        stancelab.estimate(
            constant_model, make_posts() + make_retweets(600), to_coded_rows(choose_random_posts(make_posts(), 200))
        )


def test_assume_random_accepts_the_first_rows_of_a_shuffled_file(constant_model):
    rows = [{**row, "draw": "assume random"} for row in to_coded_rows(make_posts()[:200])]
    assert stancelab.estimate(constant_model, make_posts(), rows)[0]["coded"] == 200


@pytest.mark.slow
def test_estimate_accepts_random_samples_without_a_design(model):
    posts = make_posts(400) + make_retweets(40) + make_posts(60)
    for seed in range(25):
        coded_rows = to_coded_rows(choose_random_posts(posts, 20 + 10 * seed, seed))
        assert stancelab.estimate(model, posts, coded_rows, by="side")[0]["share"] is not None


def test_estimate_ignores_coder_columns_of_a_file_coded_in_place(constant_model):
    is_coded = np.random.default_rng(0).random(1200) < 0.2
    posts = [
        {**row, "stance": row["truth"] if is_row_coded else "", "checked": "yes" if is_row_coded else ""}
        for row, is_row_coded in zip(make_posts(), is_coded, strict=True)
    ]
    path = Path(write_rows("posts.csv", posts))
    assert stancelab.estimate(constant_model, path, path)[0]["coded"] == is_coded.sum()


def test_estimate_requires_by_for_a_sample_that_oversamples_one_group(cli, estimate_argv):
    posts = make_posts()
    write_rows("coded.csv", to_coded_rows(choose_random_posts(posts[::2], 300) + choose_random_posts(posts[1::2], 10)))
    assert "no random sample" in cli(*estimate_argv, expect_success=False).err
    cli_result = cli(*estimate_argv, "--by", "side")
    assert [row["coded"] for row in cli_result.parse_rows()[::3]] == ["300", "10"]
    assert "no share over all groups" in cli_result.err
    assert float(cli_result.parse_rows()[0]["share"]) == pytest.approx(get_true_share(posts[::2]), abs=0.03)
