"""Zero-shot prediction, and the few-shot ridge regression that starts from it."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab import StanceModel
from stancelab.encoders.encoder import PREPROCESSING_VERSION, Encoder
from stancelab.encoders.hub import ENCODERS_BY_ROLE, find_encoder
from stancelab.encoders.hypotheses import build_hypothesis
from stancelab.models.entailment import zero_shot
from stancelab.models.frozen import learner as frozen_learner
from stancelab.utils.filesystem import write_arrays
from tests.helpers import REPOSITORY_ROOT, read_metrics, read_sample_columns, read_sample_rows, write_rows

TEXTS = [row["Tweet"] for row in read_sample_rows("test")[:20]]
CODEBOOK = {"asks": "This asks about {target}.", "jokes": "This is a joke.", "tells": "This is news.", "other": "x"}
RECIPE_SCRIPT = REPOSITORY_ROOT / "recipes" / "general_head" / "build.py"


@pytest.fixture(autouse=True)
def tiny_encoder_roles(tiny_encoder_directory, monkeypatch):
    """Make the NLI roles resolve to the tiny encoder."""
    for role in ("nli", "nli-base"):
        monkeypatch.setitem(ENCODERS_BY_ROLE, role, dict.fromkeys(ENCODERS_BY_ROLE[role], str(tiny_encoder_directory)))


@pytest.fixture(scope="module")
def general_head_arrays(tiny_encoder_directory):
    """A general head for the tiny encoder, fitted with the recipe script."""
    recipe = runpy.run_path(RECIPE_SCRIPT)
    encoder = Encoder.from_source(find_encoder(str(tiny_encoder_directory), "en"))
    posts = recipe["load_model_written_posts"]("posts-en")
    data = recipe["TrainingData"](explicit=posts[:30], implicit=posts[30:60], news=posts[60:90], feed=posts[:0])
    settings = recipe["HeadSettings"](implicit_weight=1, news_weight=1, feed_weight=0, l2=0.1, none_offset=-0.25)
    return recipe["fit_head"](encoder, recipe["HeadSpec"]((1, 2), settings), data)


@pytest.fixture
def general_head(general_head_arrays, monkeypatch):
    """Install that head in place of the bundled ones."""
    monkeypatch.setattr(zero_shot, "HEADS_DIRECTORY", Path("heads"))
    Path("heads").mkdir()
    write_arrays(Path("heads/tiny.safetensors"), general_head_arrays)


@pytest.mark.parametrize("experiment", ["best", "fast", "zero_shot"])
def test_train_without_rows_equals_zero_shot_model(cli, general_head, experiment):
    cli("train", f"experiment={experiment}", "data.shots=0", "logger=none", "hydra.run.dir=run")
    assert read_metrics("run")["cv"] is None
    assert read_metrics("run")["members"][0]["general_head"]
    expected = StanceModel.zero_shot().predict_proba(TEXTS, "Cats")
    Path("heads/tiny.safetensors").unlink()  # A saved model has its own copy.
    np.testing.assert_allclose(StanceModel.load("run").predict_proba(TEXTS, "Cats"), expected, atol=1e-6)
    assert not np.allclose(StanceModel.zero_shot().predict_proba(TEXTS, "Cats"), expected, atol=0.01)
    cli("report", "run")


@pytest.mark.slow
@pytest.mark.parametrize("has_general_head", [True, False])
def test_few_shot_model_departs_gradually_from_zero_shot(request, has_general_head):
    if has_general_head:
        request.getfixturevalue("general_head")
    rows = [row for row in read_sample_rows() if row["Target"] == "Remote work" and row["Stance"] == "FAVOR"]

    def compute_favor_log_odds(row_count):
        columns = {key: [row[key] for row in rows[:row_count]] for key in ("Tweet", "Target", "Stance")}
        probabilities = stancelab.train(columns, experiment="best").predict_proba(TEXTS, "Remote work")
        assert probabilities.min() > 0  # Two of the labels have no example.
        return np.log(probabilities[:, 0] / probabilities[:, 1:].sum(1)).mean()

    log_odds = {row_count: compute_favor_log_odds(row_count) for row_count in (0, 1, 2, 25)}
    assert log_odds[0] < log_odds[1] < log_odds[25]
    assert log_odds[2] - log_odds[0] < (log_odds[25] - log_odds[0]) / 2


@pytest.mark.parametrize(
    ("shots", "expected_kinds", "accepts_any_target"), [(10, ["frozen"], True), (30, ["frozen", "svm"], False)]
)
def test_best_model_includes_svm_only_with_enough_labels(shots, expected_kinds, accepts_any_target):
    model = stancelab.train(read_sample_columns(), experiment="best", settings={"data.shots": shots, "cv.folds": 2})
    assert [predictor.kind for predictor in model.predictors] == expected_kinds
    assert (model.targets is None) == accepts_any_target


def test_any_target_model_matches_its_training_target(cli):
    overrides = ["data.train_targets=Remote work", "data.shots=20", "score_test=false", "cv.folds=2"]
    cli("train", "experiment=best", *overrides, "logger=none", "hydra.run.dir=run")
    model = StanceModel.load("run")
    expected = model.predict_proba(TEXTS, "Remote work")
    for target in ("remote  WORK", None):
        np.testing.assert_array_equal(model.predict_proba(TEXTS, target), expected)
    assert len(cli("predict", "run", write_rows("posts.csv", [{"text": "hello"}])).parse_rows()) == 1
    assert model.predict("hello", "Cats")[0] in model.labels


def test_student_without_labels_rejects_unknown_test_target():
    unlabelled = {"text": ["They purr", "They scratch"], "target": ["Cats"] * 2}
    with pytest.raises(stancelab.StanceError, match="The test set has targets"):
        stancelab.train(None, read_sample_columns("test"), unlabelled, experiment="student")


def test_zero_shot_experiment_predicts_unseen_targets(cli):
    split_overrides = ["data.train_targets=[Nuclear power,电动汽车]", "data.test_targets=Remote work"]
    cli("train", "experiment=zero_shot", *split_overrides, "logger=none", "hydra.run.dir=run")
    assert len(read_metrics("run")["cv"]["by_fold"]) == 2
    assert list(read_metrics("run")["test"]["by_target"]) == ["Remote work"]
    cats_probabilities, taxes_probabilities = StanceModel.load("run").predict_proba(
        ["i like it"] * 2, ["Cats", "Should taxes rise?"]
    )
    assert not np.allclose(cats_probabilities, taxes_probabilities)


def predict_zero_shot(cli, *options):
    """Return the output rows of `predict zero-shot` for `TEXTS`."""
    Path("posts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    return cli("predict", "zero-shot", "posts.txt", *options).parse_rows()


def compute_favor_odds(rows):
    """Return p_favor / p_against for each output row."""
    return [float(row["p_favor"]) / float(row["p_against"]) for row in rows]


def test_labels_option_preserves_odds_of_remaining_labels(cli, general_head):
    rows = predict_zero_shot(cli, "--target", "Measure 9")
    binary_rows = predict_zero_shot(cli, "--target", "Measure 9", "--labels", "FAVOR,AGAINST")
    assert list(binary_rows[0])[1:] == ["predicted_stance", "p_favor", "p_against"]
    np.testing.assert_allclose(compute_favor_odds(binary_rows), compute_favor_odds(rows), rtol=1e-3)


def test_describe_option_changes_predictions(cli, general_head):
    rows = predict_zero_shot(cli, "--target", "Measure 9")
    described_rows = predict_zero_shot(cli, "--target", "Measure 9", "--describe", "a cap on rents")
    assert not np.allclose(compute_favor_odds(described_rows), compute_favor_odds(rows), rtol=1e-2)


@pytest.fixture
def codebook_predictions(cli):
    """The output rows of `predict zero-shot` with `CODEBOOK`."""
    Path("codebook.yaml").write_text(json.dumps(CODEBOOK))
    return predict_zero_shot(cli, "--target", "Cats", "--codebook", "codebook.yaml")


def test_codebook_definitions_determine_zero_shot_probabilities(codebook_predictions):
    probabilities = np.column_stack([[float(row[f"p_{label}"]) for row in codebook_predictions] for label in CODEBOOK])
    assert probabilities.std(0).min() > 1e-3
    reworded_model = StanceModel.zero_shot(codebook=CODEBOOK | {"jokes": "Something else entirely."})
    assert not np.allclose(reworded_model.predict_proba(TEXTS, "Cats"), probabilities, atol=1e-3)


def test_codebook_training_starts_from_zero_shot_predictions(codebook_predictions):
    unlabelled = {"text": TEXTS, "target": ["Cats"] * len(TEXTS)}
    untrained_model = stancelab.train(None, unlabelled=unlabelled, experiment="best", codebook=CODEBOOK)
    zero_shot_labels = untrained_model.predict(TEXTS, "Cats")
    assert zero_shot_labels == [row["predicted_stance"] for row in codebook_predictions]
    columns = {"text": TEXTS, "label": ["jokes"] * len(TEXTS)}
    trained_model = stancelab.train(columns, experiment="best", codebook=CODEBOOK, target="Cats")
    assert trained_model.predict(TEXTS, "Cats").count("jokes") >= max(16, zero_shot_labels.count("jokes"))


@pytest.mark.parametrize(
    ("target", "text", "expected"),
    [
        ("Rent control", "x", "I am in favor of Rent control."),
        ("Vaccines are safe.", "x", "I agree that Vaccines are safe."),
        ("Should taxes rise?", "x", "Should taxes rise? My answer is yes."),
        ("iPad", "好", "我支持iPad。"),
        ("Tea", "Tea is great for this country, ask anyone in 中国", "I am in favor of Tea."),
        ("Tea", "정부의 對 정책은 정말 좋다", "I am in favor of Tea."),
        ("原発", "原発に反対です", "I am in favor of 原発."),
        ("Impfungen sind für Kinder sicher.", "x", "I agree that Impfungen sind für Kinder sicher."),
        ("Faut-il taxer le sucre ?", "x", "Faut-il taxer le sucre? My answer is yes."),
        ("هل تؤيد الضريبة؟", "x", "هل تؤيد الضريبة? My answer is yes."),
        ("増税すべきか", "x", "増税すべきか? My answer is yes."),
        ("Aid from the U.S.", "x", "I am in favor of Aid from the U.S."),
    ],
)
def test_hypothesis_template_matches_target_form(target, text, expected):
    assert build_hypothesis("favor", target, text, PREPROCESSING_VERSION) == expected


def test_empty_list_override_is_rejected_by_name(cli):
    stderr = cli("train", "model=majority", "data.train_targets=[]", expect_success=False).err
    assert "data.train_targets=[] is not valid" in stderr


def test_best_selects_a_multiple_of_l2_only_with_enough_rows(cli, monkeypatch):
    train_path = write_rows("train.csv", read_sample_rows()[:40])

    def get_checkpoint_scores(run_directory, *overrides):
        shared_overrides = ["data=custom", f"data.train={train_path}", "cv.folds=2", "trainer.workers=1", "logger=none"]
        cli("train", *overrides, *shared_overrides, f"hydra.run.dir={run_directory}")
        return read_metrics(run_directory)["members"][0]["score_by_checkpoint"]

    expected = get_checkpoint_scores("frozen", "model=frozen", "model.l2=[2,8]")
    monkeypatch.setattr(frozen_learner, "_MIN_ROWS_TO_MULTIPLY_L2", 41)
    assert get_checkpoint_scores("small", "experiment=best") == expected[:1]
    monkeypatch.setattr(frozen_learner, "_MIN_ROWS_TO_MULTIPLY_L2", 40)
    assert get_checkpoint_scores("large", "experiment=best") == expected
