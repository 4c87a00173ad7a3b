"""Word effects that are estimated from an encoder's gradient agree with those of real deletions."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import stancelab
from stancelab import StanceModel
from stancelab.core.predictions import Cascade
from stancelab.encoders.int8.backend import Int8Backend
from stancelab.models.entailment import zero_shot
from tests.encoders.helpers import save_random_encoder
from tests.helpers import FAST_SETTINGS, read_sample_columns

TARGET = "Remote work"
TEXTS = ["i love working from home now", "we should not stay out of the office", "my quiet job zaps joy quickly"]
# The encoder has a token for each letter, so it reads this in windows.
LONG_TEXT = " ".join(f"{text}!" for text in TEXTS * 4)
CODEBOOK = {"labels": {"query": "it asks", "claim": "we know", "joke": "so funny"}}


def save_order_invariant_encoder(directory, model_type):
    """Save an encoder without position embeddings, in which a deletion does not change the other tokens' inputs."""
    save_random_encoder(directory, model_type)
    arrays = load_file(directory / "model.safetensors")
    for name in arrays:
        if "position_embeddings" in name or "rel_embeddings" in name:
            arrays[name] = np.zeros_like(arrays[name])
    # The effects would otherwise be too small for `predict` to list.
    arrays["classifier.weight"] = 10 * arrays["classifier.weight"]
    save_file(arrays, directory / "model.safetensors", {"format": "pt"})
    return str(directory)


def get_effects(model, by, texts=TEXTS):
    return np.array([effect for pairs in model.explain(texts, TARGET, by) for _, effect in pairs])


def assert_estimates_match_deletions(model, max_relative_error=0.35):
    expected = get_effects(model, "effect")
    error = get_effects(model, "gradient") - expected
    assert 0 < np.linalg.norm(error) < max_relative_error * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_order_invariant_encoder(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="module")
def zero_shot_model(encoder):
    return StanceModel.zero_shot(encoder)


@pytest.fixture(scope="module")
def ensemble(encoder):
    members = [{"model": "svm", "c": 1}, {"model": "frozen", "encoder": encoder, "hypotheses": ["favor", "against"]}]
    settings = FAST_SETTINGS | {"model.members": members}
    model = stancelab.train(read_sample_columns(), model="ensemble", settings=settings)
    return replace(model, weights=[0.5, 2.0], language_profiles={})


def test_gradient_matches_deletions_with_nli_logits(zero_shot_model):
    assert_estimates_match_deletions(zero_shot_model)


def test_gradient_matches_deletions_in_deberta(tmp_path):
    assert_estimates_match_deletions(StanceModel.zero_shot(save_order_invariant_encoder(tmp_path, "deberta-v2")))


def test_gradient_matches_deletions_with_label_definitions(encoder):
    assert_estimates_match_deletions(StanceModel.zero_shot(encoder, codebook=CODEBOOK), 0.65)


@pytest.mark.parametrize("labels", [None, ["AGAINST", "FAVOR"]])
def test_gradient_matches_deletions_with_general_head(encoder, monkeypatch, labels):
    slopes = np.random.default_rng(0).normal(0, 0.1, (256, 3))
    head = {"layers": np.array([1, 3]), "mean": np.zeros(256), "slopes": slopes, "bias": np.zeros(3)}
    monkeypatch.setattr(zero_shot, "find_general_head", lambda source: head)
    assert_estimates_match_deletions(StanceModel.zero_shot(encoder, labels=labels))


def test_gradient_matches_deletions_in_ensemble(ensemble):
    assert_estimates_match_deletions(ensemble)


def test_gradient_falls_back_to_deletion_for_a_long_post(zero_shot_model):
    assert zero_shot_model.explain(LONG_TEXT, TARGET, "gradient") == zero_shot_model.explain(
        LONG_TEXT, TARGET, "effect"
    )


@pytest.mark.parametrize(("margin", "expected_weights"), [(0, [3.0, 0.0]), (2, [0.5, 2.0])])
def test_gradient_uses_the_cascade_stage_that_decided(ensemble, margin, expected_weights):
    estimates = get_effects(replace(ensemble, cascade=Cascade([3.0], margin)), "gradient")
    np.testing.assert_allclose(estimates, get_effects(replace(ensemble, weights=expected_weights), "gradient"))


def test_gradient_is_independent_of_batch(encoder, zero_shot_model):
    single_effects = get_effects(StanceModel.zero_shot(encoder), "gradient", TEXTS[:1])
    batch_effects = get_effects(zero_shot_model, "gradient", [TEXTS[0], " ".join(TEXTS * 3), *TEXTS])
    np.testing.assert_allclose(single_effects, batch_effects[: len(single_effects)], atol=1e-6)


def test_gradient_gives_the_words_of_deletion_for_any_post(zero_shot_model):
    texts = ["", "我非常支持远程办公。", "word", "a https://example.com/page b 😀", "\u200b"]
    estimated_words, expected_words = (
        [[word for word, _ in pairs] for pairs in zero_shot_model.explain(texts, TARGET, by)]
        for by in ("gradient", "effect")
    )
    assert estimated_words == expected_words
    assert zero_shot_model.explain([], TARGET, "gradient") == []


def test_gradient_falls_back_to_deletion_for_a_reply(zero_shot_model):
    context = ["offices are great", ""]
    reply_effects, post_effects = zero_shot_model.explain(TEXTS[:2], TARGET, "gradient", context=context)
    assert reply_effects == zero_shot_model.explain(TEXTS[0], TARGET, "effect", context=context[0])
    assert post_effects == zero_shot_model.explain(TEXTS[1], TARGET, "gradient")


def test_predict_explains_without_encoding_deletions(cli, zero_shot_model):
    zero_shot_model.save("model")
    Path("posts.txt").write_text(f"{TEXTS[1]}\n")
    with mock.patch.object(Int8Backend, "__call__", autospec=True, side_effect=Int8Backend.__call__) as encode:
        (row,) = cli("predict", "model", "posts.txt", "--target", TARGET, "--explain").parse_rows()
    assert sum(len(call.args[1]) for call in encode.call_args_list) <= 2
    top_word, _ = max(zero_shot_model.explain(TEXTS[1], TARGET, "gradient"), key=lambda pair: pair[1])
    assert row["words_for"].split(" | ")[0] == top_word
