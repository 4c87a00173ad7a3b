"""Encoder models read a long post whole, in windows, and return the passage that decided its label."""

import re
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stancelab
from stancelab import StanceError, StanceModel
from stancelab.core.labels import STANCES
from stancelab.core.posts import Posts
from stancelab.encoders.features import FeatureExtractor
from stancelab.models.entailment import window_pooling
from stancelab.models.entailment.window_pooling import compute_stance_scores, compute_stance_weights
from tests.format_fixtures import FIXTURES_DIRECTORY
from tests.helpers import FAST_SETTINGS, REPOSITORY_ROOT, read_rows, write_rows

TARGET = "Remote work"
# The tiny encoder has one token for each character.
FILLER_SENTENCES = [f"The train left platform {number} at noon." for number in range(60)]
FILLER_TEXT = " ".join(FILLER_SENTENCES)
# The NLI logits of entailment, neutral and contradiction that `keyword_model` gives a text with each keyword.
NLI_LOGITS_BY_KEYWORD = {"wonderful": (5, 0, -3), "terrible": (-3, 0, 6), "": (-6, 4, -6)}


def insert_sentence(sentence, index):
    return " ".join([*FILLER_SENTENCES[:index], sentence, *FILLER_SENTENCES[index:]])


@pytest.fixture(scope="module")
def model(tiny_encoder_directory):
    return StanceModel.zero_shot(str(tiny_encoder_directory))


@pytest.fixture
def keyword_model(model, monkeypatch):
    """The zero-shot model, with an encoder that detects a keyword among the tokens that it is given."""

    def compute_features(self, texts, text_pairs):
        max_length = self.encoder.tokenizer.info.max_length
        keywords = [next(key for key in NLI_LOGITS_BY_KEYWORD if key in text[:max_length]) for text in texts]
        return np.array([NLI_LOGITS_BY_KEYWORD[keyword] for keyword in keywords], np.float16)

    monkeypatch.setattr(FeatureExtractor, "__call__", compute_features)
    return model


@pytest.mark.parametrize("index", [0, 31, 60])
@pytest.mark.parametrize(("sentence", "expected"), [("It is wonderful.", "FAVOR"), ("It is terrible.", "AGAINST")])
def test_predict_finds_stance_sentence_at_any_position(keyword_model, sentence, expected, index):
    assert keyword_model.predict([insert_sentence(sentence, index), FILLER_TEXT], TARGET) == [expected, "NONE"]


def test_predict_follows_majority_of_stance_passages(keyword_model):
    text = " ".join(insert_sentence(f"It is {word}.", 30) for word in ("terrible", "wonderful", "wonderful"))
    assert keyword_model.predict(text, TARGET) == ["FAVOR"]


def test_find_evidence_returns_deciding_passage_of_long_post(keyword_model):
    texts = ["It is terrible.", "", insert_sentence("It is terrible.", 45), FILLER_TEXT]
    short_passage, empty_passage, passage, filler_passage = keyword_model.find_evidence(texts, TARGET)
    assert (short_passage, empty_passage, filler_passage) == ("", "", "")
    assert "It is terrible." in passage
    assert passage in texts[2]
    assert len(passage) < 100


def test_find_evidence_returns_mention_for_post_without_stance(keyword_model):
    (passage,) = keyword_model.find_evidence(insert_sentence("Remote work was counted.", 20), TARGET)
    assert "Remote work was counted." in passage


def test_find_evidence_rejects_model_without_windows(tan_run_directory):
    with pytest.raises(StanceError, match="find_evidence needs a model that reads long posts in windows"):
        StanceModel.load(tan_run_directory).find_evidence(FILLER_TEXT, TARGET)


def test_documented_command_writes_evidence_column(keyword_model, cli):
    manual = (REPOSITORY_ROOT / "docs" / "own-data.md").read_text(encoding="utf-8")
    (arguments,) = re.findall(r"^stancelab predict zero-shot (articles\.csv .*)", manual, re.MULTILINE)
    write_rows("articles.csv", [{"text": insert_sentence("It is wonderful.", 60)}, {"text": "It is terrible."}])
    keyword_model.save("model")
    cli("predict", "model", *shlex.split(arguments))
    long_row, short_row = read_rows("articles-labelled.csv", ",")
    assert long_row["predicted_stance"] == "FAVOR"
    assert long_row["evidence"].endswith("It is wonderful.")
    assert short_row["evidence"] == ""


def test_explain_option_keeps_input_column_named_evidence(keyword_model, cli):
    write_rows("posts.csv", [{"text": insert_sentence("It is wonderful.", 60), "evidence": "photo"}])
    keyword_model.save("model")
    cli("predict", "model", "posts.csv", "--target", TARGET, "--explain", "-o", "out.csv")
    (row,) = read_rows("out.csv", ",")
    assert row["evidence"] == "photo"
    assert row["prediction_evidence"].endswith("It is wonderful.")


def test_predict_proba_does_not_depend_on_other_posts(model, monkeypatch):
    texts = ["Never going back!", insert_sentence("Remote work is fine.", 60), "So lonely", FILLER_TEXT[:400]]
    expected = np.concatenate([model.predict_proba(text, TARGET) for text in texts])
    monkeypatch.setattr(window_pooling, "_WINDOW_CHUNK_SIZE", 5)
    np.testing.assert_allclose(model.predict_proba(texts, TARGET), expected, atol=1e-9)


@pytest.fixture
def encoded_texts(monkeypatch):
    """The list of the texts that encoders are given."""
    recorded_texts = []
    compute_features = FeatureExtractor.__call__

    def record_and_compute_features(self, texts, text_pairs):
        recorded_texts.extend(texts)
        return compute_features(self, texts, text_pairs)

    monkeypatch.setattr(FeatureExtractor, "__call__", record_and_compute_features)
    return recorded_texts


def test_predict_encodes_short_post_once_and_long_post_as_excerpt_and_windows(model, encoded_texts):
    short_text = " ".join(FILLER_SENTENCES[:8])
    model.predict([short_text, FILLER_TEXT], TARGET)
    encoded_short_text, excerpt, *windows = encoded_texts
    assert encoded_short_text == short_text
    assert FILLER_TEXT.startswith(excerpt)
    assert len(short_text) < len(excerpt) < 600
    assert " ".join(windows) == FILLER_TEXT


def test_predict_includes_late_mention_of_target_in_excerpt(model, encoded_texts):
    model.predict(insert_sentence("Remote work was counted.", 60), TARGET)
    assert encoded_texts[0].startswith(FILLER_SENTENCES[0])
    assert encoded_texts[0].endswith("Remote work was counted.")


def test_predict_fits_excerpt_beside_long_hypothesis(model, encoded_texts):
    target = "A rule that lets every employee of a public office work from home on at least three days of the week"
    model.predict(FILLER_TEXT, target)
    max_length = model.predictors[0].hypothesis_encoder.feature_extractor.encoder.tokenizer.info.max_length
    assert len(encoded_texts[0].replace(" ", "") + f"I am in favor of {target}.".replace(" ", "")) < max_length


@pytest.mark.parametrize("zero_shot", [True, False])
def test_frozen_model_learns_from_end_of_long_posts(tiny_encoder_directory, zero_shot):
    prefix = " ".join(FILLER_SENTENCES[:20])
    endings = {"FAVOR": "Remote work: yes yes yes", "AGAINST": "Remote work: no, a bad plan"}
    rows = []
    for index in range(8):
        for label, ending in endings.items():
            rows.append({"text": f"{prefix} {ending} {index}.", "target": TARGET, "stance": label})
    settings = FAST_SETTINGS | {
        "model.encoder": str(tiny_encoder_directory),
        "model.zero_shot": zero_shot,
        "model.l2": 0.01,
    }
    stancelab.train(rows, model="frozen", settings=settings | {"cv.enabled": False}).save("model")
    texts = [f"{prefix} {ending} 9." for ending in endings.values()]
    assert StanceModel.load("model").predict(texts) == list(endings)


@pytest.mark.parametrize("fixture_name", ["format-1-encoders", "format-2"])
def test_model_of_released_format_truncates_after_saving_again(fixture_name):
    StanceModel.load(FIXTURES_DIRECTORY / fixture_name).save("copy")
    model = StanceModel.load("copy")
    posts = Posts.from_texts([FILLER_TEXT, f"{FILLER_TEXT} Remote work is fine."], [TARGET] * 2)
    predictor = next(predictor for predictor in model.predictors if predictor.kind == "frozen")
    logits = predictor.compute_logits(posts)
    np.testing.assert_allclose(logits[0], logits[1])
    assert not model.uses_windows


@given(st.integers(0, 1000), st.floats(-10, 10))
def test_stance_weights_do_not_depend_on_no_stance_bias(seed, bias):
    generator = np.random.default_rng(seed)
    logits = generator.normal(0, 2, (12, 3))
    mention_scores = generator.integers(0, 3, 12) / 2
    expected = compute_stance_weights(mention_scores, compute_stance_scores(logits, STANCES))
    weights = compute_stance_weights(mention_scores, compute_stance_scores(logits + np.array([0, 0, bias]), STANCES))
    np.testing.assert_allclose(weights, expected)
