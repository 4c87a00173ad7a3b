"""`stancelab estimate` with a slow model, which predicts the coded posts and a random subsample."""

from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab import StanceError, StanceModel
from stancelab.core.predictions import FailureCause, PredictionFailure
from stancelab.study.post_index import DistinctPosts
from stancelab.study.ppi import LabelledSample, Population, estimate_shares, get_label_variance
from stancelab.study.subsampling import GroupRows, Subsample
from tests.study.study_helpers import (
    assert_intervals_cover,
    choose_random_posts,
    draw_coded_sample,
    get_interval_width,
    make_posts,
    make_retweets,
    to_coded_rows,
    train_svm,
)

POST_COUNT = 4000


@pytest.fixture
def predicted_texts(monkeypatch):
    """Marks every model as slow, and lists the texts that reach it."""
    texts = []
    original_predict = StanceModel.predict_posts

    def record_texts(model, posts):
        texts.extend(posts.texts)
        return original_predict(model, posts)

    monkeypatch.setattr(StanceModel, "is_slow", True)
    monkeypatch.setattr(StanceModel, "predict_posts", record_texts)
    return texts


def make_group(rng, accuracy, coded_count, has_duplicates=False, has_weights=False):
    """Return 30,000 distinct posts, the group of their rows, and each row's probabilities."""
    post_count = 30_000
    copy_counts = np.minimum(rng.zipf(2.2, post_count), 2000) if has_duplicates else np.ones(post_count, int)
    post_indices = np.repeat(np.arange(post_count), copy_counts)
    labels = np.eye(3)[rng.choice(3, post_count, p=[0.5, 0.3, 0.2])]
    probabilities = np.where(rng.random((post_count, 1)) < accuracy, labels, np.eye(3)[rng.choice(3, post_count)])
    row_count = len(post_indices)
    indices = np.sort(rng.choice(row_count, coded_count, replace=False))
    sample = LabelledSample.from_simple_random_sample(indices, labels[post_indices[indices]])
    weights = rng.lognormal(size=row_count) if has_weights else np.ones(row_count)
    distinct_posts = DistinctPosts(post_indices, np.cumsum(copy_counts) - copy_counts, copy_counts)
    return distinct_posts, GroupRows(np.arange(row_count), weights, sample), probabilities[post_indices]


def draw_subsample(rng, distinct_posts, group, probabilities):
    pilot = Subsample.draw_pilot(distinct_posts, rng.random(len(distinct_posts)), group.sample.indices, [group])
    return pilot.extend_selection([group], probabilities)


def measure_subsampling_error(**options):
    """Return each label's relative variance over subsamples, one subsample's estimate, and that from all posts."""
    rng = np.random.default_rng(0)
    distinct_posts, group, probabilities = make_group(rng, 0.7, 300, **options)
    subsample = draw_subsample(rng, distinct_posts, group, probabilities)
    population = Population(group.weights, probabilities)
    estimates = []
    for _ in range(40):
        redrawn = Subsample(distinct_posts, rng.random(len(distinct_posts)), subsample.inclusion_probabilities)
        estimates.append(estimate_shares(redrawn.apply_design(population, group.row_indices), group.sample))
    full_estimate = estimate_shares(population, group.sample)
    errors = np.array([estimate.share for estimate in estimates]) - full_estimate.share
    return (errors**2).mean(0) / get_label_variance(full_estimate), estimates[0], full_estimate


@pytest.mark.parametrize("has_duplicates", [False, True])
def test_subsampling_variance_matches_the_variance_over_subsamples(has_duplicates):
    variances, estimate, _ = measure_subsampling_error(has_duplicates=has_duplicates)
    assert variances.mean() == pytest.approx(estimate.subsampling_variance.mean(), rel=0.35)


def test_subsample_keeps_the_error_of_a_weighted_share_within_the_bound():
    variances, _, full_estimate = measure_subsampling_error(has_weights=True)
    assert np.all(variances * full_estimate.get_effective_sample_size() < 1.03**2 - 1)


def test_subsample_grows_with_the_coded_posts_and_the_accuracy():
    rng = np.random.default_rng(0)
    sizes = [
        draw_subsample(rng, *make_group(rng, accuracy, coded_count)).is_selected.sum()
        for accuracy, coded_count in [(0.5, 100), (0.5, 400), (0.9, 400)]
    ]
    assert 2 * sizes[0] < sizes[1] < sizes[2] / 2


@pytest.mark.parametrize("options", [{}, {"by": "side"}])
def test_estimate_subsample_widens_the_mean_interval_by_at_most_3_percent(model, predicted_texts, options):
    posts = make_posts(POST_COUNT)
    coded_rows = draw_coded_sample(posts, 40)
    rows = stancelab.estimate(model, posts, coded_rows, **options)
    assert len(set(predicted_texts)) == len(predicted_texts) < POST_COUNT / 2
    assert {row["text"] for row in coded_rows} <= set(predicted_texts)
    predicted_texts.clear()
    full_rows = stancelab.estimate(model, posts, coded_rows, predict_all=True, **options)
    assert len(predicted_texts) == POST_COUNT
    assert 1 < sum(map(get_interval_width, rows)) / sum(map(get_interval_width, full_rows)) < 1.03
    assert [row["low"] for row in rows] == pytest.approx([row["low"] for row in full_rows], abs=0.04)


def test_estimate_subsample_does_not_depend_on_the_order_of_the_rows(model, predicted_texts):
    posts = make_posts(POST_COUNT)
    coded_rows = draw_coded_sample(posts, 40)
    assert stancelab.estimate(model, posts, coded_rows) == stancelab.estimate(model, posts[::-1], coded_rows)


def test_estimate_subsample_predicts_a_viral_post_once(model, predicted_texts):
    posts = make_posts(POST_COUNT) + make_retweets(2000)
    assert_intervals_cover(stancelab.estimate(model, posts, draw_coded_sample(posts, 40)), posts)
    assert sum(text.startswith("RT") for text in predicted_texts) == 1


def test_estimate_subsample_of_a_small_file_has_every_post(model, predicted_texts):
    posts = make_posts(400)
    coded_rows = draw_coded_sample(posts, 100)
    assert stancelab.estimate(model, posts, coded_rows) == stancelab.estimate(
        model, posts, coded_rows, predict_all=True
    )


def test_estimate_subsample_refuses_posts_that_were_selected_by_prediction(model, predicted_texts):
    posts = [
        {"text": row["text"], "truth": row["truth"], "id": row["id"], "target": "Trams"}
        for row in make_posts(POST_COUNT)
    ]
    selected_posts = choose_random_posts([row for row in posts if row["text"].startswith("love")], 60)
    unlabelled_posts = [{"text": row["text"]} for row in posts]
    assert stancelab.estimate(model, unlabelled_posts, to_coded_rows(choose_random_posts(posts, 60)))
    with pytest.raises(StanceError, match="predictions for them differ"):
        stancelab.estimate(model, unlabelled_posts, to_coded_rows(selected_posts))


def estimate_with_server_failures(model, monkeypatch, failure_rate, predict_all=False):
    """Estimate from an unrecorded random sample, with a server that fails only on posts that are not coded."""
    posts = make_posts(POST_COUNT)
    coded_posts = choose_random_posts(posts, 60)
    coded_texts = {row["text"] for row in coded_posts}
    original_predict = StanceModel.predict_posts
    rng = np.random.default_rng(0)

    def fail_on_uncoded_posts(model, posts):
        predictions = original_predict(model, posts)
        for index, text in enumerate(posts.texts):
            if text not in coded_texts and rng.random() < failure_rate:
                predictions.probabilities[index] = np.nan
                predictions.failures[index] = PredictionFailure(FailureCause.SERVER, "HTTP 429")
        return predictions

    monkeypatch.setattr(StanceModel, "predict_posts", fail_on_uncoded_posts)
    unlabelled_posts = [{"text": row["text"]} for row in posts]
    return stancelab.estimate(model, unlabelled_posts, to_coded_rows(coded_posts), predict_all=predict_all)


@pytest.mark.parametrize("predict_all", [False, True])
def test_estimate_reports_server_failures_before_testing_randomness(model, predicted_texts, monkeypatch, predict_all):
    with pytest.raises(StanceError, match="HTTP 429"):
        estimate_with_server_failures(model, monkeypatch, 0.9, predict_all)
    assert predict_all or len(predicted_texts) < POST_COUNT / 4


def test_estimate_refuses_server_failures_that_spare_the_coded_posts(model, predicted_texts, monkeypatch):
    with pytest.raises(StanceError, match="failed on 0 of 60 coded posts, but on"):
        estimate_with_server_failures(model, monkeypatch, 0.3)


def test_estimate_accepts_rare_server_failures(model, predicted_texts, monkeypatch):
    rows = estimate_with_server_failures(model, monkeypatch, 0.01)
    assert sum(row["share"] for row in rows) == pytest.approx(1)


def test_estimate_subsample_stays_small_for_a_model_that_memorized_the_coded_posts(predicted_texts):
    pairs = zip(make_posts(POST_COUNT), make_posts(POST_COUNT, seed=2), strict=True)
    posts = [{**row, "truth": other_row["truth"]} for row, other_row in pairs]
    coded_rows = draw_coded_sample(posts, 150)
    trained_model = train_svm([{**row, "text": row["text"][:-2] + " (tram)"} for row in coded_rows])
    predicted_texts.clear()
    favor_row, *_ = stancelab.estimate(trained_model, posts, coded_rows)
    assert favor_row["share"] == pytest.approx(np.mean([row["stance"] == "FAVOR" for row in coded_rows]), abs=1e-6)
    assert len(predicted_texts) < 1500


def test_estimate_subsample_is_described_and_cached(cli, estimate_argv, predicted_texts, monkeypatch, tmp_path):
    monkeypatch.setenv("STANCELAB_CACHE", str(tmp_path / "cache"))
    Path("coded.csv").write_bytes(b"".join(Path("coded.csv").read_bytes().splitlines(keepends=True)[:16]))
    first_result = cli(*estimate_argv)
    predicted_count = len(predicted_texts)
    assert f"predicted {predicted_count} of 1,200 distinct posts" in first_result.err
    assert "random subsample" not in cli(*estimate_argv, "--predict-all").err
    assert cli(*estimate_argv).out == first_result.out
    cli(*estimate_argv, "-o", "shares.html")
    assert f"predicted {predicted_count} of the 1,200 distinct posts" in Path("shares.html").read_text("utf-8")
    assert len(predicted_texts) == 1200
