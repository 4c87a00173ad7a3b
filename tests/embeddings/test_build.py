"""Trains word nets on each kind of embedding table, and checks the table's coverage and cache."""

from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab import StanceError, StanceModel
from stancelab.lightning import StanceDataModule
from tests.helpers import FAST_SETTINGS

TARGET = "Remote work"
POSTS = {
    "text": [f"{word} the {index}" for index in range(15) for word in ("love", "hate")],
    "label": ["pro", "con"] * 15,
    "target": [TARGET] * 30,
}
VECTOR_PATH = Path("vectors.txt")
# The embedding table is built before training, so one epoch is enough.
SETTINGS = FAST_SETTINGS | {"trainer.max_epochs": 1}


def train_on_vector_file(content, model="tan", tune_vectors=None):
    VECTOR_PATH.write_text(content, encoding="utf-8")
    settings = SETTINGS | {"embeddings.path": str(VECTOR_PATH)}
    if tune_vectors is not None:
        settings["model.tune_vectors"] = tune_vectors
    return stancelab.train(POSTS, model=model, embeddings="file", settings=settings)


def truncate_file(path):
    path.write_bytes(b"")


def overwrite_last_bytes(path):
    path.write_bytes(path.read_bytes()[:-4] + b"7777")


@pytest.mark.parametrize("tune_vectors", [False, True])
def test_saved_model_embeds_unseen_words_without_vector_file(tune_vectors):
    content = "love 1.0 2.0\nzzfirst 1.0 2.0\nzzsynonym 1.0 2.0\nzzother -3.0 1.0\n"
    train_on_vector_file(content, tune_vectors=tune_vectors).save("model")
    VECTOR_PATH.unlink()
    words = ["zzfirst", "zzsynonym", "zzother", "zzunknown"]
    probabilities = dict(zip(words, StanceModel.load("model").predict_proba(words, TARGET), strict=True))
    np.testing.assert_allclose(probabilities["zzfirst"], probabilities["zzsynonym"], atol=1e-6)
    assert not np.allclose(probabilities["zzfirst"], probabilities["zzother"], atol=1e-6)
    assert not np.allclose(probabilities["zzfirst"], probabilities["zzunknown"], atol=1e-6)


def test_distilled_table_embeds_unseen_words(tiny_encoder_directory):
    settings = SETTINGS | {"embeddings.encoder": tiny_encoder_directory}
    stancelab.train(POSTS, model="nbow", embeddings="distilled", settings=settings).save("model")
    probabilities = StanceModel.load("model").predict_proba(["zebra", "quokka"], TARGET)
    assert not np.allclose(probabilities[0], probabilities[1], atol=1e-6)


def test_distilled_table_depends_on_layer_count(tiny_encoder_directory):
    def build_vectors(layers):
        settings = {"embeddings.encoder": tiny_encoder_directory, "embeddings.layers": layers}
        return StanceDataModule(POSTS, embeddings="distilled", settings=settings).embedding_table.vectors

    np.testing.assert_array_equal(build_vectors("auto"), build_vectors("all"))
    assert not np.allclose(build_vectors(0), build_vectors("all"), atol=0.01)
    with pytest.raises(StanceError, match=r"embeddings\.layers must be at most \d+ .*got 99"):
        build_vectors(99)


@pytest.mark.parametrize(
    ("settings", "expected_vector"), [({}, [0.5, -0.5]), ({"experiment": "paper"}, [5, -5])], ids=["default", "paper"]
)
def test_file_table_is_scaled_only_if_scale_is_set(settings, expected_vector):
    VECTOR_PATH.write_text("the 0.5 -0.5\n", encoding="utf-8")
    data = StanceDataModule(POSTS, embeddings="file", settings=settings | {"embeddings.path": str(VECTOR_PATH)})
    np.testing.assert_allclose(data.embedding_table.embed_words(["the"]), [expected_vector])


def test_train_rejects_vectors_with_low_coverage():
    # Numbers are in any language's vectors, so they do not count towards the coverage.
    content = "".join(f"{word} 1.0 2.0\n" for word in ["喜欢", "讨厌", *range(15)])
    with pytest.raises(StanceError, match=r"cover only 0\.0%.*embeddings=word2vec"):
        train_on_vector_file(content)


def test_embedding_cache_is_keyed_by_file_content():
    first_probabilities = train_on_vector_file("the 1.0 2.0\n", "nbow").predict_proba("the", TARGET)
    second_probabilities = train_on_vector_file("the -5.0 2.0\n", "nbow").predict_proba("the", TARGET)
    assert not np.allclose(first_probabilities, second_probabilities)


@pytest.mark.slow
def test_embedding_cache_is_rebuilt_if_damaged(monkeypatch):
    def train_and_predict():
        settings = SETTINGS | {"embeddings.width": 4}
        model = stancelab.train(POSTS, model="nbow", embeddings="word2vec", settings=settings)
        return model.predict_proba(POSTS["text"])

    monkeypatch.setenv("STANCELAB_CACHE", str(Path("cache").resolve()))
    expected = train_and_predict()
    content_by_path = {path: path.read_bytes() for path in Path("cache").glob("vectors/*/lexicon.*")}
    assert len(content_by_path) == 2
    for damage_file in (Path.unlink, truncate_file, overwrite_last_bytes):
        for path, content in content_by_path.items():
            damage_file(path)
            case = f"{damage_file.__name__}({path.name})"
            np.testing.assert_array_equal(train_and_predict(), expected, err_msg=case)
            assert path.read_bytes() == content, case
