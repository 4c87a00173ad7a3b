"""Every kind of model gives the CPU's results on a GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch

import stancelab
from stancelab import StanceModel
from stancelab.encoders.encoder import Encoder, Pooling
from stancelab.encoders.features import FeatureExtractor
from tests.encoders.helpers import OPTIONS_BY_MODEL_TYPE, TEXTS, save_random_encoder
from tests.helpers import FAST_SETTINGS, read_sample_columns

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="no GPU")


@pytest.mark.parametrize("model", ["tan", "lstme", "lstm", "nbow", "frozen", "finetuned", "entailment"])
def test_training_and_prediction_agree_across_devices(model, tiny_encoder_directory):
    # The devices draw different dropout masks, so dropout is off.
    settings = FAST_SETTINGS | {"trainer.precision": "fp32", "cv.select": False}
    if model in ("frozen", "finetuned", "entailment"):
        settings |= {"model.encoder": tiny_encoder_directory} | ({"model.dropout": 0} if model == "finetuned" else {})
    else:
        settings |= {"model.dropout": 0, "model.vector_dropout": 0}
    test_columns = read_sample_columns("test")
    probabilities_by_device = {}
    for device in ("cpu", "gpu"):
        trained_model = stancelab.train(
            read_sample_columns(), model=model, embeddings="random", settings=settings | {"trainer.accelerator": device}
        )
        probabilities_by_device[device] = trained_model.predict_proba(test_columns["Tweet"], test_columns["Target"])
    np.testing.assert_allclose(probabilities_by_device["gpu"], probabilities_by_device["cpu"], atol=0.01)
    trained_model.save("model")
    for device in ("cpu", "gpu"):
        loaded_probabilities = StanceModel.load("model", device).predict_proba(
            test_columns["Tweet"], test_columns["Target"]
        )
        np.testing.assert_allclose(loaded_probabilities, probabilities_by_device["cpu"], atol=0.03)


@pytest.mark.parametrize("model_type", OPTIONS_BY_MODEL_TYPE)
@pytest.mark.parametrize(("precision", "max_error"), [("fp32", 0.002), ("auto", 0.03)])
def test_encoder_features_match_cpu(model_type, precision, max_error):
    source = save_random_encoder(Path(model_type), model_type)
    pooling = Pooling(((1,), (2, 3)), has_nli_logits=True)
    texts = [*TEXTS, "too long " * 200]
    text_pairs = ["i am for it"] * len(texts)
    expected = FeatureExtractor(Encoder.from_source(source, "cpu", "fp32"), pooling)(texts, text_pairs).astype(float)
    actual = FeatureExtractor(Encoder.from_source(source, "gpu", precision), pooling)(texts, text_pairs).astype(float)
    assert np.linalg.norm(actual - expected) < max_error * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"model.tune_vectors": True, "model.joint": True},
        {"model.peepholes": True},
        {"trainer.precision": "bf16"},
        {"trainer.precision": "16-mixed"},
        {"scheduler": "cosine", "trainer.workers": 2},
    ],
    ids=str,
)
def test_train_repeats_with_one_seed(overrides):
    settings = FAST_SETTINGS | {"trainer.accelerator": "gpu"} | overrides
    test_columns = read_sample_columns("test")
    models = [stancelab.train(read_sample_columns(), embeddings="random", settings=settings) for _ in range(2)]
    first_probabilities, second_probabilities = (
        model.predict_proba(test_columns["Tweet"], test_columns["Target"]) for model in models
    )
    assert first_probabilities.std(0).min() > 0
    np.testing.assert_allclose(first_probabilities, second_probabilities, atol=1e-3)


@pytest.mark.parametrize("model", ["frozen", "finetuned"])
def test_encoder_models_run_in_default_precision(model, tiny_encoder_directory):
    settings = FAST_SETTINGS | {"trainer.accelerator": "gpu", "model.encoder": tiny_encoder_directory}
    test_columns = read_sample_columns("test")
    trained_model = stancelab.train(read_sample_columns(), model=model, settings=settings)
    trained_model.save("model")
    cpu_probabilities = StanceModel.load("model").predict_proba(test_columns["Tweet"], test_columns["Target"])
    np.testing.assert_allclose(
        trained_model.predict_proba(test_columns["Tweet"], test_columns["Target"]), cpu_probabilities, atol=0.1
    )
