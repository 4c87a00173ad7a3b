"""A cascade: an ensemble that runs a fallback model only on the posts with the lowest margins."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stancelab
from stancelab import StanceError, StanceModel
from stancelab.models.majority.predictor import MajorityPredictor
from tests.helpers import read_metrics, read_sample_columns

TEXTS = read_sample_columns("test")["Tweet"]
TARGETS = read_sample_columns("test")["Target"]
SVM_SETTINGS = {"model": "svm", "c": 1}
NBOW_SETTINGS = {"model": "nbow", "epochs": 2}


def train_ensemble(members, fallback_model=None, fallback_fraction=0.15, **overrides):
    """Train an ensemble on the sample data."""
    settings = {
        "model.members": members,
        "model.second_opinion": fallback_model,
        "model.doubtful_share": fallback_fraction,
        "trainer.workers": 1,
        "embeddings.width": 16,
        "cv.folds": 2,
        "cv.final": "refit",
        **overrides,
    }
    return stancelab.train(read_sample_columns(), model="ensemble", embeddings="random", settings=settings)


@pytest.fixture(scope="module")
def models():
    return {
        "primary": train_ensemble([SVM_SETTINGS]),
        "full": train_ensemble([SVM_SETTINGS, NBOW_SETTINGS]),
        "cascade": train_ensemble([SVM_SETTINGS], NBOW_SETTINGS, 0.3),
    }


@pytest.fixture(scope="module")
def probabilities_by_model(models):
    return {name: model.predict_proba(TEXTS, TARGETS) for name, model in models.items()}


def test_cascade_uses_full_ensemble_only_for_lowest_margins(probabilities_by_model):
    primary_probabilities = probabilities_by_model["primary"]
    cascade_probabilities = probabilities_by_model["cascade"]
    uses_fallback = ~np.isclose(cascade_probabilities, primary_probabilities, atol=1e-9).all(1)
    np.testing.assert_allclose(cascade_probabilities[uses_fallback], probabilities_by_model["full"][uses_fallback])
    top_two_margins = np.diff(np.sort(primary_probabilities))[:, -1]
    assert top_two_margins[uses_fallback].max() < top_two_margins[~uses_fallback].min()
    assert uses_fallback.mean() == pytest.approx(0.3, abs=0.15)


@pytest.mark.parametrize(("fallback_fraction", "reference_name"), [(0, "primary"), (1, "full")])
def test_cascade_with_extreme_fraction_equals_plain_ensemble(
    models, probabilities_by_model, fallback_fraction, reference_name
):
    model = train_ensemble([SVM_SETTINGS], NBOW_SETTINGS, fallback_fraction)
    np.testing.assert_allclose(model.predict_proba(TEXTS, TARGETS), probabilities_by_model[reference_name])
    assert model.metrics["cv"] == models[reference_name].metrics["cv"]


@given(st.lists(st.integers(0, len(TEXTS) - 1), min_size=1, max_size=6))
def test_cascade_routing_is_independent_of_batch(models, probabilities_by_model, row_indices):
    texts = [TEXTS[index] for index in row_indices]
    targets = [TARGETS[index] for index in row_indices]
    expected = probabilities_by_model["cascade"][row_indices]
    np.testing.assert_allclose(models["cascade"].predict_proba(texts, targets), expected, atol=1e-5)


def test_fallback_model_receives_only_uncertain_posts(monkeypatch):
    received_texts = []

    def record_posts(predictor, posts):
        received_texts.extend(posts.texts)
        return np.zeros((len(posts), 3))

    model = train_ensemble([SVM_SETTINGS], "majority", 0.2)
    monkeypatch.setattr(MajorityPredictor, "compute_logits", record_posts)
    model.predict(TEXTS, TARGETS)
    assert 0 < len(received_texts) < 0.4 * len(TEXTS)


def test_cascade_margin_survives_serialization(models, probabilities_by_model):
    models["cascade"].save("model")
    expected = probabilities_by_model["cascade"]
    for restored_model in (StanceModel.load("model"), pickle.loads(pickle.dumps(models["cascade"]))):
        np.testing.assert_allclose(restored_model.predict_proba(TEXTS, TARGETS), expected, atol=1e-6)


def test_fallback_model_is_skipped_with_few_labels():
    model = train_ensemble([SVM_SETTINGS], "majority", **{"data.shots": 10})
    assert [predictor.kind for predictor in model.predictors] == ["svm"]


def test_report_states_cascade_margin(cli, tmp_path):
    overrides = ["model=ensemble", "model.members=[{model:svm,c:1}]", "model.second_opinion=majority", "cv.folds=2"]
    cli("train", *overrides, "trainer.workers=1", "logger=none", "hydra.run.dir=run")
    cli("report", "run")
    margin = read_metrics("run")["members"][1]["asked_below_margin"]
    assert f"probabilities within {margin:.2f}" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_nested_cascade_is_rejected():
    with pytest.raises(StanceError, match="model:fast,second_opinion:null"):
        train_ensemble(["fast", "svm"])
