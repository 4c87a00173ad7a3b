"""A list of targets gives a row for each post and target, in every command and function."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import stancelab
from stancelab import StanceError, StanceModel
from stancelab.encoders.hub import ENCODERS_BY_ROLE
from tests.helpers import write_rows
from tests.study.study_helpers import CUE_WORD_BY_STANCE, fill_workbook, read_sheet

TARGETS = ["Trams", "Buses"]
TARGET_OPTIONS = ["--target", "Trams", "--target", "Buses"]
TEXTS = ["lovetrams hatebuses", "hatetrams sawbuses"]
EXPECTED_LABELS = ["FAVOR", "AGAINST", "AGAINST", "NONE"]


def make_wide_posts(post_count, seed):
    """Return posts with a cue word and a column of true labels for each target."""
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(post_count):
        labels = {
            "Trams": rng.choice(list(CUE_WORD_BY_STANCE), p=[0.6, 0.2, 0.2]),
            "Buses": rng.choice(list(CUE_WORD_BY_STANCE)),
        }
        words = [CUE_WORD_BY_STANCE[label] + target.lower() for target, label in labels.items()]
        words += map("".join, rng.choice(list("bcdfgklmnprst"), (3, 5)))
        rows.append({"text": " ".join(words), **{target: str(label) for target, label in labels.items()}})
    return rows


def train_model(**options):
    settings = {"cv.folds": 2, "trainer.workers": 1, "model.c": 1.0, "data.language": "en"}
    return stancelab.train(make_wide_posts(60, seed=1), model="svm", settings=settings, **options)


@pytest.fixture(scope="module")
def model():
    return train_model(target=TARGETS).copy_without_language_check()


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("targets") / "model"
    model.save(directory)
    return directory


@pytest.fixture
def zero_shot_encoder(monkeypatch, tiny_encoder_directory):
    monkeypatch.setitem(ENCODERS_BY_ROLE, "nli", dict.fromkeys(ENCODERS_BY_ROLE["nli"], str(tiny_encoder_directory)))


def write_posts(**other_columns):
    pd.DataFrame({"text": TEXTS, **other_columns}).to_csv("posts.csv", index=False)
    return "posts.csv"


def write_codebook():
    Path("codebook.yaml").write_text("targets:\n  Trams: the new tram line\n  Buses: the night buses\n")
    return "codebook.yaml"


def get_column(rows, name):
    return [row[name] for row in rows]


def test_predict_writes_a_row_for_each_post_and_target(cli, model_directory):
    rows = cli("predict", model_directory, write_posts(id=["a", "b"]), *TARGET_OPTIONS).parse_rows()
    assert list(rows[0])[:4] == ["text", "id", "target", "predicted_stance"]
    assert get_column(rows, "id") == ["a", "a", "b", "b"]
    assert get_column(rows, "target") == TARGETS * 2
    assert get_column(rows, "predicted_stance") == EXPECTED_LABELS


def test_predict_with_one_target_adds_no_target_column(cli, model_directory):
    rows = cli("predict", model_directory, write_posts(), "--target", "Buses").parse_rows()
    assert "target" not in rows[0]
    assert get_column(rows, "predicted_stance") == EXPECTED_LABELS[1::2]


def test_predict_keeps_parquet_types_beside_the_target(cli, model_directory):
    pd.DataFrame({"text": TEXTS, "likes": [3, 4]}).to_parquet("posts.parquet")
    cli("predict", model_directory, "posts.parquet", *TARGET_OPTIONS, "-o", "output.parquet")
    output = pd.read_parquet("output.parquet")
    assert output["likes"].tolist() == [3, 3, 4, 4]
    assert output["target"].tolist() == TARGETS * 2


@pytest.mark.parametrize("other_columns", [{"topic": ["news", "sport"]}, {"Target": ["", ""]}])
def test_predict_overrides_a_topic_or_empty_target_column(cli, model_directory, other_columns):
    rows = cli("predict", model_directory, write_posts(**other_columns), *TARGET_OPTIONS).parse_rows()
    assert get_column(rows, "predicted_stance") == EXPECTED_LABELS


def test_predict_keeps_rows_that_name_the_listed_targets(cli, model_directory):
    rows = cli("predict", model_directory, write_posts(target=["trams", "Buses"]), *TARGET_OPTIONS).parse_rows()
    assert get_column(rows, "predicted_stance") == ["FAVOR", "NONE"]


@pytest.mark.parametrize(
    ("other_columns", "options", "message"),
    [
        ({"target": ["Trams", "Trams"]}, TARGET_OPTIONS, "Omit --target, or remove that column"),
        ({}, ["--target", "Trams", "--target", "Taxis"], "Unknown target 'Taxis'"),
        ({}, ["--target", "Trams", "--target", " TRAMS"], "lists 'TRAMS' twice"),
        ({}, ["--target", "Trams", "--target", " "], "empty name"),
        ({}, [*TARGET_OPTIONS, "--describe", "a line"], "--describe requires one --target"),
    ],
)
def test_predict_rejects_invalid_target_lists(cli, model_directory, other_columns, options, message):
    cli_result = cli("predict", model_directory, write_posts(**other_columns), *options, expect_success=False)
    assert message in cli_result.err
    assert not cli_result.out


@pytest.mark.parametrize(
    ("other_columns", "options", "expected_targets"),
    [({}, [], TARGETS * 2), ({"topic": ["Buses", "Taxis"]}, [], [None] * 2), ({}, ["--target", "Buses"], [None] * 2)],
)
def test_zero_shot_uses_codebook_targets_only_if_nothing_else_names_one(
    cli, zero_shot_encoder, other_columns, options, expected_targets
):
    cli_result = cli("predict", "zero-shot", write_posts(**other_columns), "--codebook", write_codebook(), *options)
    assert [row.get("target") for row in cli_result.parse_rows()] == expected_targets


def test_predict_takes_the_targets_of_a_codebook_for_a_trained_model(cli, model_directory):
    rows = cli("predict", model_directory, write_posts(), "--codebook", write_codebook()).parse_rows()
    assert get_column(rows, "predicted_stance") == EXPECTED_LABELS


def test_predict_rejects_a_codebook_that_a_trained_model_would_ignore(cli, model_directory):
    options = ["--codebook", write_codebook(), "--target", "Trams"]
    assert "saved codebook" in cli("predict", model_directory, write_posts(), *options, expect_success=False).err


def test_predict_takes_the_targets_of_the_saved_codebook(cli):
    train_model(codebook=write_codebook()).save("model")
    rows = cli("predict", "model", write_posts(), "--language", "en").parse_rows()
    assert get_column(rows, "predicted_stance") == EXPECTED_LABELS


@pytest.mark.parametrize("texts", [TEXTS, {"text": TEXTS, "target": ["Buses", "Buses"]}])
def test_model_predict_with_targets_returns_a_label_for_each_post_and_target(model, texts):
    assert model.predict(texts, targets=TARGETS) == EXPECTED_LABELS


def test_model_predict_with_a_target_list_returns_a_label_for_each_post(model):
    assert model.predict(TEXTS, target=TARGETS) == ["FAVOR", "NONE"]


def test_model_predict_proba_with_targets_equals_separate_calls(tiny_encoder_directory):
    model = StanceModel.zero_shot(str(tiny_encoder_directory))
    contexts = ["Good news", "Bad news"]
    expected = np.stack([model.predict_proba(TEXTS, target, context=contexts) for target in TARGETS], axis=1)
    probabilities = model.predict_proba(TEXTS, targets=TARGETS, context=contexts)
    np.testing.assert_allclose(probabilities.reshape(expected.shape), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("predict_options", "message"),
    [({"target": "Trams", "targets": TARGETS}, "only one of target and targets"), ({"targets": []}, "from 1 to")],
)
def test_model_predict_rejects_invalid_targets(model, predict_options, message):
    with pytest.raises(StanceError, match=message):
        model.predict(TEXTS, **predict_options)


def assert_intervals_cover_true_shares(rows, posts):
    assert [row["target"] for row in rows[::3]] == TARGETS
    for row in rows:
        assert int(row["posts"]) == len(posts)
        true_share = np.mean([post[row["target"]] == row["stance"] for post in posts])
        assert float(row["low"]) <= true_share <= float(row["high"])
        assert float(row["high"]) - float(row["low"]) < 0.3


@pytest.mark.parametrize("uses_codebook", [False, True])
def test_sample_agree_and_estimate_cover_each_target(cli, model_directory, uses_codebook):
    options = ["--codebook", write_codebook()] if uses_codebook else TARGET_OPTIONS
    posts = make_wide_posts(300, seed=2)
    write_rows("posts.csv", [{"text": post["text"]} for post in posts])
    cli("sample", "posts.csv", "-n", 160, "--coders", 2, "--overlap", 20, *options, "-o", "coding")
    workbook_paths = sorted(Path("coding").glob("*.xlsx"))
    for path in workbook_paths:
        fill_workbook(path, lambda row: posts[int(row["id"]) - 1][row["target"]])
    cli("agree", *workbook_paths, *options, "-o", "merged.xlsx")
    assert len(read_sheet("merged.xlsx")) == 160
    cli_result = cli("estimate", model_directory, "posts.csv", "--coded", "merged.xlsx", *options)
    assert_intervals_cover_true_shares(cli_result.parse_rows(), posts)


def test_estimate_reads_a_wide_coded_table(model):
    posts = make_wide_posts(300, seed=2)
    rows = stancelab.estimate(model, {"text": get_column(posts, "text")}, posts[::4], target=TARGETS)
    assert set(get_column(rows, "coded")) == {75}
    assert_intervals_cover_true_shares(rows, posts)


def test_estimate_keeps_the_target_of_a_single_target_model():
    posts = make_wide_posts(100, seed=2)
    coded_rows = [{"text": post["text"], "stance": post["Trams"]} for post in posts[::2]]
    posts_table = {"text": get_column(posts, "text")}
    model = train_model(target="Trams")
    rows = stancelab.estimate(model, posts_table, coded_rows, codebook=write_codebook(), language="en")
    assert set(get_column(rows, "target")) == {"Trams"}


def test_sample_by_uncertainty_alternates_between_targets(model):
    texts = get_column(make_wide_posts(30, seed=2), "text")
    rows = stancelab.sample({"text": texts}, 10, model=model, target=TARGETS)
    assert sorted(get_column(rows, "target")) == sorted(TARGETS * 5)
