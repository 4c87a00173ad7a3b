"""`StanceClassifier` under scikit-learn's tools."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from stancelab import StanceError, StanceModel
from stancelab.sklearn import StanceClassifier
from tests.helpers import REPOSITORY_ROOT
from tests.training_helpers import make_separable_rows

TEXTS = [f"post {index} says {'yes' if index % 3 else 'no'}" for index in range(30)]
LABELS = ["pro" if index % 3 else "Con" for index in range(30)]
NEW_TEXTS = ["it says yes", "it says no"]


def create_classifier(model="svm", **parameters):
    return StanceClassifier(model, **{"target": "cats"} | parameters)


@pytest.fixture(scope="module")
def fitted_classifier():
    return create_classifier().fit(TEXTS, LABELS)


@pytest.mark.parametrize(("positive", "negative"), [("favour", "Against"), (7, -1), (True, False), ("None", "unknown")])
def test_predict_returns_labels_as_spelled(positive, negative):
    y = [positive if label == "pro" else negative for label in LABELS]
    predictions = create_classifier().fit(TEXTS, y).predict(NEW_TEXTS)
    assert predictions.tolist() == [positive, negative]
    assert predictions.dtype == np.array(y).dtype


def test_predict_proba_follows_classes_under_label_mapping():
    y = [int(label == "pro") for label in LABELS]
    classifier = create_classifier(labels={1: "FAVOR", 0: "AGAINST"}).fit(TEXTS, y)
    probabilities = classifier.predict_proba(NEW_TEXTS)
    assert classifier.model_.predict(NEW_TEXTS) == ["FAVOR", "AGAINST"]
    assert classifier.classes_[probabilities.argmax(1)].tolist() == [1, 0]
    np.testing.assert_allclose(probabilities.sum(1), 1)


def test_predict_proba_gives_empty_text_the_prior(fitted_classifier):
    np.testing.assert_allclose(fitted_classifier.predict_proba(["", "it says no"])[0], [1 / 3, 2 / 3])


def test_fit_has_no_inner_cross_validation_by_default(fitted_classifier):
    assert fitted_classifier.model_.metrics["cv"] is None


def test_fit_cross_validates_with_cv():
    classifier = create_classifier(cv=2, settings={"cv.near_copies": False, "trainer.workers": 1})
    assert len(classifier.fit(TEXTS, LABELS).model_.metrics["cv"]["by_fold"]) == 2


def test_cross_val_score_of_pipeline():
    pipeline = make_pipeline(FunctionTransformer(np.char.lower), create_classifier())
    assert is_classifier(pipeline)
    scores = cross_val_score(pipeline, np.char.upper(TEXTS), LABELS, cv=2, scoring="roc_auc", error_score="raise")
    assert scores.tolist() == [1, 1]


def test_grid_search_varies_model_setting():
    # Almost without regularization the SVM separates the classes, and with a tiny `c` it predicts one class.
    classifier = create_classifier(settings={"model.balance": 0})
    search = GridSearchCV(classifier, {"model__c": [1e-6, 10]}, cv=2, error_score="raise").fit(TEXTS, LABELS)
    assert search.cv_results_["mean_test_score"] == pytest.approx([2 / 3, 1])
    assert clone(search.best_estimator_).get_params()["model__c"] == 10
    assert classifier.settings == {"model.balance": 0}


@pytest.mark.parametrize("is_array", [False, True])
def test_fit_reads_target_of_each_row(is_array):
    table = pd.DataFrame(make_separable_rows(["cats", "dogs"], 20))
    # The table's own label column is wrong, and must be ignored.
    features = table[["text", "target"]].to_numpy() if is_array else table.assign(label="pro")
    assert StanceClassifier("svm").fit(features, table["label"]).score(features, table["label"]) == 1


def test_predict_takes_list_after_fit_on_named_column():
    table = pd.DataFrame({"words": TEXTS, "other": range(len(TEXTS))})
    classifier = create_classifier(columns={"text": "words"}).fit(table, LABELS)
    assert classifier.predict(NEW_TEXTS).tolist() == ["pro", "Con"]


def test_pickle_round_trip_preserves_probabilities(fitted_classifier):
    unpickled_classifier = pickle.loads(pickle.dumps(fitted_classifier))
    np.testing.assert_allclose(unpickled_classifier.predict_proba(TEXTS), fitted_classifier.predict_proba(TEXTS))


def test_predict_before_fit_raises_not_fitted():
    with pytest.raises(NotFittedError):
        create_classifier().predict(TEXTS)


def test_fit_rejects_vectorized_texts():
    with pytest.raises(StanceError, match="no vectorizer"):
        make_pipeline(CountVectorizer(), create_classifier()).fit(TEXTS, LABELS)


@pytest.mark.parametrize(
    ("parameters", "y", "expected_message"),
    [
        ({"target": None}, LABELS, 'Pass target="NAME"'),
        ({}, LABELS[1:], "30 posts and 29 labels"),
        ({}, [*LABELS[1:], None], "no label at index 29"),
        ({}, pd.Series([*LABELS[1:], np.nan]), "no label at index 29"),
        ({}, ["pro"] * 30, "at least two classes"),
        ({"labels": {1: "FAVOR"}}, [0, 1] * 15, "the value '0'"),
        ({"labels": {1: "FAVOR", 2: "FAVOR"}}, [1, 2] * 15, "both '1' and '2'"),
        ({"settings": {"model.gamma": 1}}, LABELS, "model.gamma"),
    ],
)
def test_fit_rejects_invalid_input(parameters, y, expected_message):
    with pytest.raises(StanceError, match=expected_message):
        create_classifier(**parameters).fit(TEXTS, y)


def test_docs_example_saves_best_model():
    page = (REPOSITORY_ROOT / "docs" / "sklearn.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"texts": TEXTS, "labels": LABELS})
    assert StanceModel.load("my-model").predict(NEW_TEXTS) == ["pro", "Con"]


def test_classifier_accepts_an_array_of_labels():
    assert create_classifier(labels=np.unique(LABELS)).fit(TEXTS, LABELS).predict(NEW_TEXTS).tolist() == ["pro", "Con"]
