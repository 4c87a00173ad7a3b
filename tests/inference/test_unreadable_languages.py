"""A model makes no prediction for a post in a language that it cannot read."""

import numpy as np
import pytest

import stancelab
from stancelab import StanceError, StanceModel
from stancelab.encoders.hub import ENCODERS_BY_ROLE
from tests.helpers import REPOSITORY_ROOT, read_metrics, read_rows, read_sample_rows, write_rows
from tests.training_helpers import convert_rows_to_columns

TRAINING_ROWS = [row for row in read_sample_rows() if row["Target"] == "Remote work"]
ENGLISH_TEXTS = [row["Tweet"] for row in read_sample_rows("test") if row["Target"] == "Remote work"][:6]
FOREIGN_TEXTS = [
    "Я полностью против удалённой работы, это ужасно",
    "我坚决反对远程办公",
    "Wir brauchen endlich mehr Heimarbeit",
]
SVM_SETTINGS = {"cv.folds": 2, "trainer.workers": 1, "model.c": 1.0}


@pytest.fixture(scope="module")
def english_model_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("english") / "model"
    stancelab.train(convert_rows_to_columns(TRAINING_ROWS), model="svm", settings=SVM_SETTINGS).save(path)
    return path


@pytest.fixture
def requested_encoders(monkeypatch, tiny_encoder_directory):
    """Replace the default NLI encoders by the tiny one, and return the list of the names that were requested."""
    from stancelab.encoders.hub import find_encoder

    encoder_names = []

    def find_tiny_encoder(role, language):
        encoder_names.append(ENCODERS_BY_ROLE[role].get(language, ENCODERS_BY_ROLE[role]["other"]))
        return find_encoder(str(tiny_encoder_directory), language)

    for module in ("predictor", "learner"):
        monkeypatch.setattr(f"stancelab.models.entailment.{module}.find_encoder", find_tiny_encoder)
    return encoder_names


def write_posts(texts):
    return write_rows("posts.csv", [{"text": text} for text in texts])


def test_predict_rejects_file_in_other_languages(cli, english_model_directory):
    cli_result = cli(
        "predict", english_model_directory, write_posts(FOREIGN_TEXTS + ENGLISH_TEXTS[:1]), expect_success=False
    )
    assert "reads only en, but 3 of the 4 posts" in cli_result.err
    assert "--language" in cli_result.err
    assert cli_result.out == ""


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--explain", "--confidence"],
        pytest.param(["--slurm", 2, "--slurm-option", "cluster=local"], marks=pytest.mark.slow),
    ],
)
def test_predict_skips_minority_of_foreign_posts(cli, english_model_directory, options):
    cli_result = cli(
        "predict", english_model_directory, write_posts([*ENGLISH_TEXTS, *FOREIGN_TEXTS, "[deleted]"]), *options
    )
    expected = StanceModel.load(english_model_directory).predict(ENGLISH_TEXTS) + [""] * 4
    assert [row["predicted_stance"] for row in cli_result.parse_rows()] == expected
    assert all(expected[:6])
    assert "3 of 9 posts have no prediction" in cli_result.err
    assert "error" not in cli_result.parse_rows()[0]


def test_predict_language_option_skips_identification(cli, english_model_directory):
    rows = cli("predict", english_model_directory, write_posts(FOREIGN_TEXTS), "--language", "en").parse_rows()
    assert [bool(row["predicted_stance"]) for row in rows] == [True] * 3


@pytest.mark.parametrize("language", ["de", "other"])
def test_predict_rejects_declared_language_that_model_lacks(cli, english_model_directory, language):
    error = cli(
        "predict", english_model_directory, write_posts(ENGLISH_TEXTS), "--language", language, expect_success=False
    ).err
    assert f"--language is {language}, but this model reads only en" in error


def test_stance_model_gives_nan_for_foreign_post(english_model_directory):
    model = StanceModel.load(english_model_directory)
    texts = [*ENGLISH_TEXTS[:2], FOREIGN_TEXTS[0]]
    assert np.isnan(model.predict_proba(texts)).all(1).tolist() == [False, False, True]
    assert [bool(pairs) for pairs in model.explain(texts)] == [True, True, False]


def test_stance_model_language_parameter_applies_to_one_call(english_model_directory):
    model = StanceModel.load(english_model_directory)
    assert all(model.predict(FOREIGN_TEXTS, language="en"))
    with pytest.raises(StanceError, match="reads only en"):
        model.predict(FOREIGN_TEXTS)


def test_per_target_model_reads_only_that_targets_languages():
    model = stancelab.train(convert_rows_to_columns(read_sample_rows()), model="svm", settings=SVM_SETTINGS)
    assert all(model.predict(FOREIGN_TEXTS[1], "电动汽车"))
    with pytest.raises(StanceError, match="reads only en for their target"):
        model.predict(FOREIGN_TEXTS[1], "Remote work")


def test_format_2_model_predicts_any_language():
    model = StanceModel.load(REPOSITORY_ROOT / "tests" / "fixtures" / "format-2-second-opinion")
    assert all(model.predict(FOREIGN_TEXTS, model.targets[0]))


@pytest.mark.parametrize("is_multilingual", [False, True])
def test_encoder_model_reads_other_languages_only_if_multilingual(monkeypatch, tiny_encoder_directory, is_multilingual):
    if is_multilingual:
        monkeypatch.setattr("stancelab.models.entailment.predictor.has_multilingual_vocabulary", lambda tokenizer: True)
    model = stancelab.train(
        convert_rows_to_columns(TRAINING_ROWS[:20]),
        model="entailment",
        settings={"model.encoder": str(tiny_encoder_directory)},
    )
    assert bool(model.predict([*ENGLISH_TEXTS[:2], FOREIGN_TEXTS[2]])[2]) == is_multilingual


@pytest.mark.parametrize(("options", "language"), [([], "en"), (["--language", "other"], "other")])
def test_zero_shot_chooses_encoder_for_terse_english(cli, requested_encoders, options, language):
    input_path = write_posts(["$TSLA breaking out, PT 420", "$AAPL Q3 EPS beat, guidance weak", "long $NVDA calls"])
    cli_result = cli("predict", "zero-shot", input_path, "--target", "Tesla", *options)
    assert requested_encoders == [ENCODERS_BY_ROLE["nli"][language]]
    assert f"Language: {language}" in cli_result.err


def test_prediction_cache_does_not_serve_declared_language_to_later_run(cli, requested_encoders):
    StanceModel.zero_shot(language="en").save("model")
    arguments = ["predict", "model", write_posts([*ENGLISH_TEXTS * 2, FOREIGN_TEXTS[2]]), "--target", "Remote work"]
    assert cli(*arguments, "--language", "en").parse_rows()[-1]["predicted_stance"]
    for _ in range(2):
        cli_result = cli(*arguments)
        assert not cli_result.parse_rows()[-1]["predicted_stance"]
        assert "1 of 13 posts have no prediction" in cli_result.err


@pytest.mark.parametrize(("overrides", "language"), [([], "en"), (["data.language=zh"], "zh")])
def test_train_data_language_overrides_identification(cli, requested_encoders, overrides, language):
    data_overrides = ["data=custom", f"data.train={write_rows('train.csv', TRAINING_ROWS[:20])}", *overrides]
    cli_result = cli("train", *data_overrides, "model=entailment", "logger=none", "hydra.run.dir=run")
    assert f"Language: {language}" in cli_result.err
    assert set(requested_encoders) == {ENCODERS_BY_ROLE["nli"][language]}
    assert read_metrics("run")["language"] == language


def test_train_predicts_foreign_test_row_only_if_labelled(cli):
    labels = ["FAVOR", "AGAINST", ""]
    test_rows = [
        {"Target": "Remote work", "Tweet": text, "Stance": label}
        for text, label in zip(FOREIGN_TEXTS, labels, strict=True)
    ]
    file_overrides = [
        f"data.train={write_rows('train.csv', TRAINING_ROWS)}",
        f"data.test={write_rows('test.csv', test_rows)}",
    ]
    cli_result = cli(
        "train", "data=custom", *file_overrides, "model=svm", "trainer.workers=1", "logger=none", "hydra.run.dir=run"
    )
    assert "2 labelled test row(s) are in a language that the model cannot read" in cli_result.err
    assert read_metrics("run")["test"]["rows"] == 2
    assert [bool(row["Stance"]) for row in read_rows("run/predictions.tsv")] == [True, True, False]
