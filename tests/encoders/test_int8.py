"""Compares the int8 and GPU backends with transformers, and checks that int8 features are reproducible bit for bit."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stancelab.encoders.encoder import Encoder, Pooling
from stancelab.encoders.features import FeatureExtractor
from stancelab.encoders.hypotheses import NLI_LOGITS_SLICE
from stancelab.kernels import avx2_matmul, onednn
from tests.encoders.helpers import HYPOTHESIS, OPTIONS_BY_MODEL_TYPE, TEXTS, save_random_encoder

POOLING = Pooling(((1,), (2, 3)), has_nli_logits=True)
SENTENCE_MEANS_SLICE = slice(0, -3)


@pytest.fixture(scope="module", params=OPTIONS_BY_MODEL_TYPE)
def fp32_extractor(request, tmp_path_factory):
    """A feature extractor that runs in transformers, for each supported model type."""
    source = save_random_encoder(tmp_path_factory.mktemp(request.param), request.param)
    return FeatureExtractor(Encoder.from_source(source, "cpu", "fp32"), POOLING)


@pytest.fixture(scope="module")
def int8_extractor(tmp_path_factory):
    source = save_random_encoder(tmp_path_factory.mktemp("deberta"), "deberta-v2")
    return FeatureExtractor(Encoder.from_source(source), Pooling(((3,),)))


@pytest.fixture
def onednn_processor(monkeypatch):
    """Select the kernel of a processor with AVX-512."""
    monkeypatch.setattr(avx2_matmul, "is_preferred", lambda: False)


def test_int8_backend_approximates_transformers(fp32_extractor):
    int8_encoder = Encoder.from_source(fp32_extractor.encoder.source, "cpu", "auto")
    assert int8_encoder.precision == "int8"
    assert fp32_extractor.encoder.precision == "fp32"
    text_pairs = [HYPOTHESIS] * len(TEXTS)
    expected = fp32_extractor(TEXTS, text_pairs).astype(float)
    error = FeatureExtractor(int8_encoder, POOLING)(TEXTS, text_pairs).astype(float) - expected
    for columns in (SENTENCE_MEANS_SLICE, NLI_LOGITS_SLICE):
        assert 0 < np.linalg.norm(error[:, columns]) < 0.08 * np.linalg.norm(expected[:, columns])
    assert np.linalg.norm(error) < 0.15 * np.linalg.norm(expected - expected.mean(0))


@given(st.lists(st.text("abc d", min_size=1, max_size=60), min_size=2, max_size=6))
def test_int8_features_are_independent_of_batch(int8_extractor, texts):
    single_features = [int8_extractor([text]) for text in texts]
    np.testing.assert_array_equal(int8_extractor(texts), np.concatenate(single_features))


def test_int8_features_are_identical_before_weights_are_packed(int8_extractor, onednn_processor):
    extractor = FeatureExtractor(int8_extractor.encoder, POOLING)
    with mock.patch.object(onednn, "create_int8_matmul", wraps=onednn.create_int8_matmul) as create_matmul:
        unpacked_features = extractor(TEXTS[:3])
        assert not create_matmul.called
        packed_features = extractor(TEXTS)
        assert create_matmul.called
    np.testing.assert_array_equal(unpacked_features, packed_features[:3])


def test_int8_weights_are_packed_after_the_cache_is_deleted(int8_extractor, onednn_processor, monkeypatch, tmp_path):
    monkeypatch.setenv("STANCELAB_CACHE", str(tmp_path))
    extractor = FeatureExtractor(int8_extractor.encoder, int8_extractor.pooling)
    features = extractor(TEXTS[:1])
    gradients = np.ones((len(TEXTS), features.shape[1]))
    (effects,) = extractor.estimate_token_effects(TEXTS[:1], None, gradients[:1])
    shutil.rmtree(tmp_path / "integers")
    with mock.patch.object(onednn, "create_int8_matmul", wraps=onednn.create_int8_matmul) as create_matmul:
        np.testing.assert_array_equal(extractor(TEXTS)[:1], features)
        np.testing.assert_allclose(extractor.estimate_token_effects(TEXTS, None, gradients)[0], effects, atol=1e-4)
    # Each of the three layers has four forward and four transposed weights.
    assert create_matmul.call_count == 24


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="oneDNN is used only on x86")
def test_int8_features_are_identical_without_onednn(int8_extractor, onednn_processor):
    def extract_with_new_backend():
        return FeatureExtractor(int8_extractor.encoder, int8_extractor.pooling)(TEXTS)

    with mock.patch.object(onednn, "_create_fallback_matmul", wraps=onednn._create_fallback_matmul) as create_fallback:
        expected = extract_with_new_backend()
        assert not create_fallback.called
        with mock.patch.object(onednn, "_create_onednn_matmul", side_effect=AttributeError):
            actual = extract_with_new_backend()
        assert create_fallback.called
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.skipif(not avx2_matmul.is_supported(), reason="needs a processor with AVX2")
def test_int8_features_are_identical_with_the_avx2_kernel(int8_extractor, onednn_processor):
    expected = FeatureExtractor(int8_extractor.encoder, POOLING)(TEXTS)
    with (
        mock.patch.object(avx2_matmul, "is_preferred", return_value=True),
        mock.patch.object(onednn, "create_int8_matmul", side_effect=AssertionError),
    ):
        np.testing.assert_array_equal(FeatureExtractor(int8_extractor.encoder, POOLING)(TEXTS), expected)
