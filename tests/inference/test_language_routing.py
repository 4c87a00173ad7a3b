"""Zero-shot prediction gives each post the encoder of its own language."""

import pickle
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stancelab import StanceError, StanceModel
from stancelab.encoders.hub import ENCODERS_BY_ROLE
from tests.helpers import write_rows

TARGET = "Remote work"
ENGLISH_TEXT = "I never want to go back to the office again"
GERMAN_TEXT = "Wir brauchen endlich mehr Heimarbeit"
CHINESE_TEXT = "我坚决反对远程办公"
AMBIGUOUS_TEXT = "lol"


@pytest.fixture(scope="module")
def multilingual_encoder(tiny_encoder_directory, tmp_path_factory):
    """A copy of the tiny encoder with another classifier, so that a prediction shows which encoder made it."""
    directory = shutil.copytree(tiny_encoder_directory, tmp_path_factory.mktemp("multilingual") / "encoder")
    weights = load_file(directory / "model.safetensors")
    weights["classifier.weight"] = -weights["classifier.weight"]
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    return directory


@pytest.fixture(autouse=True)
def default_encoders(monkeypatch, tiny_encoder_directory, multilingual_encoder):
    encoders = {"en": str(tiny_encoder_directory), "zh": str(multilingual_encoder), "other": str(multilingual_encoder)}
    monkeypatch.setitem(ENCODERS_BY_ROLE, "nli", encoders)


@pytest.fixture
def predict_rows(cli):
    def run_prediction(texts, *options):
        path = write_rows("posts.csv", [{"text": text} for text in texts])
        return cli("predict", "zero-shot", path, "--target", TARGET, *options).parse_rows()

    return run_prediction


def get_probabilities(rows):
    return np.array([[float(row[name]) for name in ("p_favor", "p_against", "p_none")] for row in rows])


def identify_encoders(texts, probabilities, **predict_options):
    """Return for each text the language whose encoder gives its `probabilities`, or None if that is ambiguous."""
    matches = {}
    for language in ("en", "other"):
        model = StanceModel.zero_shot(language=language).copy_without_language_check()
        expected = model.predict_proba(texts, TARGET, **predict_options)
        matches[language] = np.isclose(np.log(probabilities), np.log(expected), atol=0.02).all(axis=1)
    language_by_match = {(True, False): "en", (False, True): "other"}
    return [language_by_match.get(match) for match in zip(*matches.values(), strict=True)]


@pytest.mark.parametrize(("english_count", "default_language"), [(1, "other"), (40, "en")])
def test_predict_gives_only_ambiguous_posts_the_encoder_of_the_file(predict_rows, english_count, default_language):
    texts = [AMBIGUOUS_TEXT, GERMAN_TEXT, CHINESE_TEXT, *[ENGLISH_TEXT] * english_count]
    probabilities = get_probabilities(predict_rows(texts))
    assert identify_encoders(texts[:4], probabilities[:4]) == [default_language, "other", "other", "en"]


@pytest.mark.parametrize("language", ["en", "other"])
def test_predict_with_a_language_uses_one_encoder(predict_rows, language):
    texts = [ENGLISH_TEXT, GERMAN_TEXT]
    predict_rows(texts)
    assert identify_encoders(texts, get_probabilities(predict_rows(texts, "--language", language))) == [language] * 2


def test_predict_restricts_the_labels_of_each_encoder(predict_rows):
    rows = predict_rows([ENGLISH_TEXT, GERMAN_TEXT, ""], "--labels", "FAVOR,AGAINST")
    assert [row["predicted_stance"] in ("FAVOR", "AGAINST") for row in rows] == [True, True, False]


def test_predict_explains_a_post_with_its_own_encoder(predict_rows):
    texts = ["I would never return", GERMAN_TEXT]
    rows = predict_rows(texts, "--explain")
    for row, text, language in zip(rows, texts, ("en", "other"), strict=True):
        (expected_row,) = predict_rows([text], "--explain", "--language", language)
        assert (row["words_for"], row["words_against"]) == (expected_row["words_for"], expected_row["words_against"])


def test_auto_language_model_routes_posts_after_pickling():
    texts = [ENGLISH_TEXT, GERMAN_TEXT, AMBIGUOUS_TEXT]
    model = pickle.loads(pickle.dumps(StanceModel.zero_shot(language="auto")))
    assert identify_encoders(texts, model.predict_proba(texts, TARGET)) == ["en", "other", "other"]


def test_auto_language_model_routes_an_ambiguous_reply_by_its_context():
    texts = [AMBIGUOUS_TEXT] * 2
    contexts = [ENGLISH_TEXT, GERMAN_TEXT]
    probabilities = StanceModel.zero_shot(language="auto").predict_proba(texts, TARGET, context=contexts)
    assert identify_encoders(texts, probabilities, context=contexts) == ["en", "other"]


def test_auto_language_model_follows_a_declared_language():
    probabilities = StanceModel.zero_shot(language="auto").predict_proba([GERMAN_TEXT], TARGET, language="en")
    assert identify_encoders([GERMAN_TEXT], probabilities) == ["en"]


def test_auto_language_model_cannot_be_saved():
    with pytest.raises(StanceError, match="cannot be saved"):
        StanceModel.zero_shot(language="auto").save("model")


def test_auto_language_requires_default_encoders(tiny_encoder_directory):
    with pytest.raises(StanceError, match="encoder must be one of"):
        StanceModel.zero_shot(str(tiny_encoder_directory), language="auto")
