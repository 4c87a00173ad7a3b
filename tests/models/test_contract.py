"""The contract that every registered model kind and built-in network must satisfy."""

import pickle
from functools import cache

import numpy as np
import pytest
import yaml

import stancelab
from stancelab import StanceModel
from stancelab.core.registry import MODEL_KINDS
from stancelab.nets.registry import get_builtin_nets
from tests.fake_llm_server import FakeLlmServer
from tests.helpers import REPOSITORY_ROOT

STANCES = ["FAVOR", "AGAINST", "NONE"]
CUSTOM_CODEBOOK = {"praise": "It praises.", "blame": "It blames.", "query": "It asks.", "report": "It informs."}
# The verb at an index implies the label at that index, also to the fake LLM server.
VERBS = ["love", "hate", "query", "saw"]
# The posts differ in length and in target, so that a batch needs padding and routing.
TEXTS = ["i love it", "we hate all of this so much more than the other one", "saw", "they saw it, and i love that"]
TARGETS = ["cats", "dogs", "dogs", "cats"]

# By the model's name in conf/model/. ENCODER and URL stand for the values of fixtures.
SETTINGS_BY_MODEL = {
    "majority": {},
    "svm": {},
    "nbow": {},
    "lstm": {"model.hidden": 8},
    "lstme": {"model.hidden": 8},
    "tan": {"model.hidden": 8, "model.tune_vectors": True},
    "entailment": {"model.encoder": "ENCODER"},
    "frozen": {"model.encoder": "ENCODER"},
    "finetuned": {"model.encoder": "ENCODER", "model.train_layers": 1},
    "llm": {"model.url": "URL", "model.llm": "tiny", "model.examples": 2},
    "ensemble": {"model.members": ["svm", "majority"], "model.second_opinion": "nbow", "model.doubtful_share": 0.5},
}
COMMON_SETTINGS = {
    "cv.folds": 2,
    "cv.near_copies": False,
    "embeddings.width": 16,
    "trainer.max_epochs": 1,
    "trainer.precision": "fp32",
    "trainer.workers": 1,
}


def make_training_columns(labels, row_count):
    """Return a table in which each of two targets has every label, and a different majority label."""
    columns = {"text": [], "target": [], "label": []}
    for index in range(row_count):
        target_index = index % 2
        label_index = index // 2 % (len(labels) + 1)
        if label_index == len(labels):
            label_index = target_index
        columns["text"].append(f"they said that we {VERBS[label_index]} it {index} times")
        columns["target"].append(TARGETS[target_index])
        columns["label"].append(labels[label_index])
    return columns


@pytest.fixture(scope="module")
def server():
    with FakeLlmServer() as running_server:
        yield running_server


@pytest.fixture(scope="module")
def train_model(tiny_encoder_directory, server):
    """A memoized function that trains the named model on stances or on custom labels."""
    placeholder_values = {"ENCODER": str(tiny_encoder_directory), "URL": server.url}

    @cache
    def train_once(model_name, has_custom_labels=False):
        settings = dict(COMMON_SETTINGS)
        for key, value in SETTINGS_BY_MODEL[model_name].items():
            settings[key] = placeholder_values.get(str(value), value)
        codebook = CUSTOM_CODEBOOK if has_custom_labels else None
        # An ensemble trains its fallback member only from 100 rows on.
        columns = make_training_columns(list(codebook or STANCES), 100 if model_name == "ensemble" else 40)
        return stancelab.train(columns, model=model_name, embeddings="random", codebook=codebook, settings=settings)

    return train_once


@pytest.fixture(params=SETTINGS_BY_MODEL)
def model_name(request):
    return request.param


@pytest.fixture
def model(train_model, model_name):
    return train_model(model_name)


def read_model_config(model_name):
    """Return the contents of conf/model/`model_name`.yaml."""
    return yaml.safe_load((REPOSITORY_ROOT / "conf" / "model" / f"{model_name}.yaml").read_text(encoding="utf-8"))


def assert_valid_probabilities(probabilities, label_count):
    """Assert that each row is a distribution over `label_count` labels, and that the rows are not all equal."""
    assert probabilities.shape == (len(TEXTS), label_count)
    assert (probabilities > 0).all()
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert np.ptp(probabilities, axis=0).max() > 1e-4


def test_contract_covers_every_model_kind():
    assert {read_model_config(name)["kind"] for name in SETTINGS_BY_MODEL} == set(MODEL_KINDS)


def test_contract_covers_every_built_in_net():
    assert {read_model_config(name).get("net") for name in SETTINGS_BY_MODEL} - {None} == set(get_builtin_nets())


def test_fit_gives_valid_probabilities(model):
    probabilities = model.predict_proba(TEXTS, TARGETS)
    assert list(model.labels) == STANCES
    assert_valid_probabilities(probabilities, len(STANCES))
    assert model.predict(TEXTS, TARGETS) == [STANCES[index] for index in probabilities.argmax(1)]
    assert model.metrics["cv"]["rows"] >= 40


def test_save_load_round_trip_preserves_probabilities(model, server):
    model.save("model")
    loaded_model = StanceModel.load("model", url=server.url)
    assert list(loaded_model.labels) == STANCES
    expected = model.predict_proba(TEXTS, TARGETS)
    np.testing.assert_allclose(loaded_model.predict_proba(TEXTS, TARGETS), expected, atol=1e-6)


def test_pickle_round_trip_preserves_probabilities(model):
    # Predicting first fills the lazily built state, which pickling must handle.
    expected = model.predict_proba(TEXTS, TARGETS)
    unpickled_model = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(unpickled_model.predict_proba(TEXTS, TARGETS), expected, atol=1e-6)


def test_prediction_is_independent_of_batch(model):
    expected = model.predict_proba(TEXTS, TARGETS)
    single_rows = [model.predict_proba(text, target)[0] for text, target in zip(TEXTS, TARGETS, strict=True)]
    np.testing.assert_allclose(single_rows, expected, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(TEXTS[::-1], TARGETS[::-1]), expected[::-1], atol=1e-5)


def test_empty_text_gets_no_prediction(model):
    texts = ["", TEXTS[0], " \n"]
    probabilities = model.predict_proba(texts, "cats")
    assert np.isnan(probabilities[[0, 2]]).all()
    np.testing.assert_allclose(probabilities[1], model.predict_proba(TEXTS[0], "cats")[0], atol=1e-5, equal_nan=False)
    assert model.predict(["", " "], "cats") == ["", ""]


def test_custom_labels_are_predicted_after_reload(train_model, model_name, server):
    model = train_model(model_name, has_custom_labels=True)
    model.save("model")
    loaded_model = StanceModel.load("model", url=server.url)
    probabilities = loaded_model.predict_proba(TEXTS, TARGETS)
    assert list(loaded_model.labels) == list(CUSTOM_CODEBOOK)
    assert_valid_probabilities(probabilities, len(CUSTOM_CODEBOOK))
    np.testing.assert_allclose(probabilities, model.predict_proba(TEXTS, TARGETS), atol=1e-6)
    assert set(loaded_model.predict(TEXTS, TARGETS)) <= set(CUSTOM_CODEBOOK)
