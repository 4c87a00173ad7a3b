"""`stancelab estimate`: its options, its use of the model, and its outputs."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from ppi_py import ppi_mean_pointestimate

import stancelab
from stancelab import StanceError
from stancelab.study.intervals import compute_wilson_interval
from tests.helpers import REPOSITORY_ROOT, read_rows, read_sample_rows, write_rows
from tests.study.study_helpers import (
    assert_intervals_cover,
    choose_random_posts,
    draw_coded_sample,
    get_interval_width,
    get_true_share,
    make_posts,
    make_retweets,
    to_coded_rows,
    train_svm,
)


def make_threads():
    """Thirty threads, in each of which most posts have one stance."""
    posts = sorted(make_posts(), key=lambda row: row["truth"])
    return [{**row, "thread": f"t{index // 40}"} for index, row in enumerate(posts)]


def make_unlearnable_posts(suffix=""):
    """Their labels have nothing to do with their texts, which a model can only memorize."""
    pairs = zip(make_posts(), make_posts(seed=2), strict=True)
    return [{**row, "text": row["text"] + suffix, "truth": other_row["truth"]} for row, other_row in pairs]


def get_baseline_interval_width(coded_rows):
    share = np.mean([row["stance"] == "FAVOR" for row in coded_rows])
    return np.diff(compute_wilson_interval(np.array(share), len(coded_rows)))[0]


def test_estimate_corrects_a_biased_model(biased_model):
    posts = make_posts()
    assert biased_model.predict(posts).count("FAVOR") / len(posts) > get_true_share(posts) + 0.25
    favor_row, *_ = stancelab.estimate(biased_model, posts, draw_coded_sample(posts, 200))
    assert favor_row["low"] < get_true_share(posts) < favor_row["high"] < favor_row["low"] + 0.14
    assert (favor_row["target"], favor_row["stance"], favor_row["posts"], favor_row["coded"]) == (
        "Trams",
        "FAVOR",
        1200,
        200,
    )


def test_estimate_command_equals_python(cli, estimate_argv, model):
    rows = cli(*estimate_argv).parse_rows()
    assert list(rows[0]) == ["target", "stance", "share", "low", "high", "posts", "coded"]
    python_rows = stancelab.estimate(model, pd.DataFrame(make_posts()), pd.read_csv("coded.csv"))
    assert rows == [{name: str(cell) for name, cell in row.items()} for row in python_rows]


def test_estimate_equals_ppi_python(model):
    posts = make_posts()
    coded_rows = draw_coded_sample(posts, 300)
    is_coded = np.isin([row["id"] for row in posts], [row["id"] for row in coded_rows])
    true_labels = np.array([row["truth"] for row in posts])[is_coded]
    means = [
        ppi_mean_pointestimate((true_labels == label).astype(float), probabilities[is_coded], probabilities[~is_coded])
        for label, probabilities in zip(model.labels, model.predict_proba(posts).T, strict=True)
    ]
    shares = [row["share"] for row in stancelab.estimate(model, posts, coded_rows)]
    assert shares == pytest.approx(np.ravel(means) / np.sum(means), abs=1e-6)


@pytest.mark.parametrize("has_dev_set", [False, True])
def test_estimate_does_not_trust_predictions_for_training_rows(has_dev_set):
    posts = make_unlearnable_posts()
    coded_rows = draw_coded_sample(posts, 150)
    trained_model = train_svm(coded_rows, dev=to_coded_rows(make_posts(30, seed=3)) if has_dev_set else None)
    assert np.mean(np.array(trained_model.predict(coded_rows)) == [row["stance"] for row in coded_rows]) > 0.95
    favor_row, *_ = stancelab.estimate(trained_model, posts, coded_rows)
    assert get_interval_width(favor_row) == pytest.approx(get_baseline_interval_width(coded_rows), rel=0.03)


@pytest.mark.parametrize("edit_text", [lambda text: text.replace("🚋", "?"), lambda text: text[:-2] + " (tram)"])
def test_estimate_recognizes_training_rows_whose_text_was_edited(edit_text):
    posts = make_unlearnable_posts(" 🚋")
    coded_rows = draw_coded_sample(posts, 150)
    edited_rows = [{**row, "text": edit_text(row["text"])} for row in coded_rows]
    trained_model = train_svm(edited_rows)
    for rows in (coded_rows, edited_rows):
        favor_row, *_ = stancelab.estimate(trained_model, posts, rows)
        assert get_interval_width(favor_row) == pytest.approx(get_baseline_interval_width(coded_rows), rel=0.03)


@pytest.mark.slow
def test_estimate_uses_no_model_of_format_1(cli):
    posts = read_sample_rows()
    coded_rows = choose_random_posts(posts, 160)
    argv = [write_rows("posts.csv", posts), "--coded", write_rows("coded.csv", coded_rows)]
    cli_result = cli("estimate", REPOSITORY_ROOT / "tests/fixtures/format-1", *argv)
    labels = [row["Stance"] for row in coded_rows if row["Target"] == posts[0]["Target"]]
    assert float(cli_result.parse_rows()[0]["share"]) == pytest.approx(labels.count("FAVOR") / len(labels), abs=1e-6)
    assert "out-of-fold" in cli_result.err


def test_estimate_keeps_opposite_posts_apart(model):
    texts = {
        "FAVOR": "Vote YES on the tram referendum this Thursday",
        "AGAINST": "Vote NO on the tram referendum this Thursday",
    }
    posts = [
        {"id": f"{truth}{index}", "text": text, "truth": truth} for truth, text in texts.items() for index in range(50)
    ]
    rows = stancelab.estimate(model, posts, draw_coded_sample(posts, 10))
    assert [row["share"] for row in rows] == [0.5, 0.5, 0]


@pytest.mark.parametrize("row_slice", [slice(None), slice(None, None, -1), slice(1300)])
def test_estimate_gives_a_viral_post_its_weight_in_its_own_group(biased_model, row_slice):
    posts = make_posts() + make_retweets(600, side="north")
    coded_rows = draw_coded_sample(posts, 200)
    for row in stancelab.estimate(biased_model, posts[row_slice], coded_rows, by="side"):
        assert_intervals_cover([row], [post for post in posts[row_slice] if post["side"] == row["side"]])
        assert get_interval_width(row) < 0.21


def test_estimate_splits_an_undecided_tie(model):
    posts = make_posts(8)
    rows_by_coder = [[{**row, "stance": stance} for row in to_coded_rows(posts[:4])] for stance in ("FAVOR", "NONE")]
    stancelab.agree(*rows_by_coder, output="merged.csv")
    assert [row["share"] for row in stancelab.estimate(model, posts, "merged.csv")] == [0.5, 0, 0.5]


def test_estimate_by_gives_small_groups_wide_intervals(model):
    posts = make_posts()
    coded_rows = draw_coded_sample(posts, 300)
    coded_ids = [row["id"] for row in coded_rows]
    for index, row in enumerate(posts):
        row["side"] = [" Big", "Big", "big ", ""][index % 4]
        if row["id"] in coded_ids[:3]:
            row["side"] = "9"
        elif index > 1100 and row["id"] not in coded_ids:
            row["side"] = "10"
    rows = stancelab.estimate(model, posts, coded_rows, by="Side")[::3]
    assert [row["side"] for row in rows] == ["9", "10", "Big", "(none)"]
    assert rows[0]["coded"] == 3
    assert get_interval_width(rows[0]) > 0.5
    assert (rows[1]["share"], rows[1]["low"], rows[1]["high"], rows[1]["coded"]) == (None, 0, 1, 0)


def test_estimate_difference_covers_the_true_value(cli, estimate_argv):
    favor_row, _, none_row = cli(*estimate_argv, "--by", "side", "--difference", "North", "south").parse_rows()
    true_difference = get_true_share(make_posts()[::2]) - get_true_share(make_posts()[1::2])
    assert 0.25 < float(favor_row["low"]) < true_difference < float(favor_row["high"])
    assert float(none_row["low"]) < 0 < float(none_row["high"])


def test_estimate_margin_reports_the_largest_additional_sample_size(cli, estimate_argv):
    cli_result = cli(*estimate_argv, "--margin", "3%")
    assert f"code about {max(int(row['more_coded']) for row in cli_result.parse_rows())} more posts" in cli_result.err


def test_estimate_weights_a_stratified_sample(constant_model):
    posts = [{**row, "kind": "rare" if row["truth"] == "NONE" else "common"} for row in make_posts()]
    coded_rows = draw_coded_sample(posts, 200, stratify="kind")
    assert Counter(row["stance"] for row in coded_rows)["NONE"] == 100
    rows = stancelab.estimate(constant_model, posts, coded_rows)
    assert rows[2]["share"] == pytest.approx(get_true_share(posts, "NONE"), abs=1e-6)
    assert_intervals_cover(rows, posts)


def test_estimate_cluster_widens_shares_differences_and_margins(model):
    posts = [{**row, "side": int(row["thread"][1:]) % 2} for row in make_threads()]
    coded_rows = draw_coded_sample(posts, 300)
    for options in ({}, {"by": "side", "difference": ["0", "1"]}):
        independent_estimate, *_ = stancelab.estimate(model, posts, coded_rows, **options)
        clustered_estimate, *_ = stancelab.estimate(model, posts, coded_rows, cluster="thread", **options)
        assert get_interval_width(clustered_estimate) > 3 * get_interval_width(independent_estimate)
    assert stancelab.estimate(model, posts, coded_rows, margin=0.03)[0]["more_coded"] > 0
    assert stancelab.estimate(model, posts, coded_rows, margin=0.03, cluster="thread")[0]["more_coded"] is None


def test_estimate_cluster_defaults_to_the_group_column_of_the_model():
    posts = make_threads()
    coded_rows = draw_coded_sample(posts, 300)
    training_rows = [{**row, "thread": index % 20} for index, row in enumerate(to_coded_rows(make_posts(100, seed=1)))]
    train_svm(training_rows, columns={"group": "thread"}).save("run")
    default_estimate = stancelab.estimate("run", posts, coded_rows)
    independent_estimate = stancelab.estimate("run", posts, coded_rows, cluster="none")
    assert default_estimate == stancelab.estimate("run", posts, coded_rows, cluster="thread") != independent_estimate
    assert stancelab.estimate("run", make_posts(), coded_rows) == independent_estimate


@pytest.mark.parametrize("missing_id", ["", "[deleted]"])
def test_estimate_cluster_treats_a_missing_id_as_a_singleton_cluster(model, missing_id):
    posts = make_posts(author=missing_id)
    coded_rows = draw_coded_sample(posts, 300)
    widths = [
        get_interval_width(stancelab.estimate(model, posts, coded_rows, **options)[0])
        for options in ({}, {"per": "author"})
    ]
    assert widths[1] == pytest.approx(widths[0], rel=0.01)


def test_estimate_by_the_cluster_column_is_about_each_cluster(model):
    coded_rows = draw_coded_sample(make_posts(), 300)
    expected = stancelab.estimate(model, make_posts(), coded_rows, by="side")
    assert stancelab.estimate(model, make_posts(), coded_rows, by="side", cluster="side") == expected


def test_estimate_weight_gives_the_weighted_share(model):
    posts = [{**row, "likes": 9 if row["truth"] == "NONE" else 1} for row in make_posts()]
    rows = stancelab.estimate(model, posts, draw_coded_sample(posts, 300), weight="likes")
    assert_intervals_cover(rows, posts, [row["likes"] for row in posts])
    assert rows[2]["low"] > 0.55


@pytest.mark.parametrize(
    ("cells", "weights"),
    [
        (["1,200", "35", "2.5K", "0"], [1200, 35, 2500, 0]),
        (["0,5", "1,25", "2", "1.000,5"], [0.5, 1.25, 2, 1000.5]),
        (["1.234", "1", "2.125", "1.5e0"], [1.234, 1, 2.125, 1.5]),
        ([1.234, 40, "１ ２００", "1.2万"], [1.234, 40, 1200, 12000]),
    ],
)
def test_estimate_weight_parses_localized_numbers(constant_model, cells, weights):
    stances = ["FAVOR", "AGAINST", "NONE", "NONE"]
    posts = {"text": list("abcd"), "stance": stances, "likes": cells}
    rows = stancelab.estimate(constant_model, posts, posts, weight="likes")
    assert [row["share"] for row in rows[:2]] == pytest.approx(np.array(weights[:2]) / sum(weights), abs=1e-6)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["3", ""], "line 2: the weight '' in the column 'likes' is not a number"),
        (["3", "-1"], "'-1'"),
        ([3.0, float("inf")], "'inf'"),
        (["35", "1.234"], "thousands separator"),
        (["1", "1,234"], "thousands separator"),
        ([0, 0], "every weight"),
    ],
)
def test_estimate_weight_rejects_invalid_cells(constant_model, cells, message):
    posts = {"text": list("ab"), "stance": ["FAVOR", "NONE"], "likes": cells}
    with pytest.raises(StanceError, match=message):
        stancelab.estimate(constant_model, posts, posts, weight="likes")


def test_estimate_per_counts_each_author_once_in_each_group(constant_model):
    posts = {
        "text": list("abcdef"),
        "stance": ["FAVOR", "FAVOR", "FAVOR", "NONE", "AGAINST", "AGAINST"],
        "author": ["ann", "ann", "ann", "ann", "bo", "cy"],
        "month": [1, 1, 1, 2, 1, 2],
    }
    overall_rows = stancelab.estimate(constant_model, posts, posts, per="author")
    assert [row["share"] for row in overall_rows] == pytest.approx([1 / 4, 2 / 3, 1 / 12], abs=1e-6)
    monthly_rows = stancelab.estimate(constant_model, posts, posts, per="author", by="month")
    assert [row["share"] for row in monthly_rows] == [0.5, 0.5, 0, 0, 0.5, 0.5]


@pytest.mark.parametrize("name", ["shares.csv", "shares.xlsx", "shares.parquet", "shares.html"])
def test_estimate_replaces_its_output_until_it_is_edited(cli, estimate_argv, name):
    cli(*estimate_argv, "-o", name)
    cli(*estimate_argv, "-o", name)
    Path(name).write_bytes(edited_content := Path(name).read_bytes() + b"\n")
    assert "was edited" in cli(*estimate_argv, "-o", name, expect_success=False).err
    assert Path(name).read_bytes() == edited_content


def test_estimate_replaces_no_other_file(cli, estimate_argv):
    shutil.copy("posts.csv", "mine.csv")
    cli(*estimate_argv, "-o", "mine.csv", expect_success=False)
    cli(*estimate_argv, "-o", "coded.csv", "--overwrite", expect_success=False)
    assert (len(read_rows("mine.csv", ",")), len(read_rows("coded.csv", ","))) == (1200, 300)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--by party", "no column 'party'"),
        ("--by date:fortnight", "'week'"),
        ("--by side:month", "'north' is no date"),
        ("--by text", "by their text"),
        ("--by side --difference north east", "'side' has 'north', 'south'"),
        ("--margin 3", "0.03 or 3%"),
        ("--labels yes,no", "The model's labels are"),
        ("--label-column code", "no column 'code'"),
        ("--cluster thread", "no column 'thread'"),
        ("--weight side --per side", "not allowed with"),
        ("--design posts.csv", "is not a design"),
    ],
)
def test_estimate_rejects_invalid_options(cli, estimate_argv, argv, message):
    assert message in cli(*estimate_argv, *argv.split(), expect_success=False).err


def test_estimate_counts_posts_that_the_model_cannot_read(cli):
    sentences = {
        "FAVOR": "I really love the new tram",
        "AGAINST": "I really hate the new tram",
        "NONE": "We saw the new tram",
    }
    posts = [{**row, "text": f"{sentences[row['truth']]} on line {row['id']}"} for row in make_posts(300)]
    train_svm(to_coded_rows(posts[:60])).save("run")
    posts = posts[60:] + [
        {**row, "text": f"Мы совсем не хотим новый трамвай, маршрут {row['id']}", "truth": "AGAINST"}
        for row in posts[:60]
    ]
    argv = [
        "estimate",
        "run",
        write_rows("posts.csv", posts),
        "--coded",
        write_rows("coded.csv", draw_coded_sample(posts, 150)),
    ]
    cli_result = cli(*argv)
    against_row = cli_result.parse_rows()[1]
    assert "language" in cli_result.err
    assert against_row["posts"] == "300"
    assert float(against_row["low"]) < get_true_share(posts, "AGAINST") < float(against_row["high"])
    assert "language" not in cli(*argv, "--language", "en").err.replace("(language", "")
