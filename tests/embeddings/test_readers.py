"""Reads word vector files in each supported format, and rejects malformed ones."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from stancelab import StanceError
from stancelab.embeddings.readers import read_vectors, resolve_vector_path

WORDS = ["plain", "two words", "a\x85b", "a\xa0b", "a\u3000b", "windows 7", "中文"]
VECTORS = np.arange(3.0 * len(WORDS)).reshape(-1, 3) + 0.5
GLOVE_LINES = [f"{word} {' '.join(map(str, vector))}\n" for word, vector in zip(WORDS, VECTORS, strict=True)]
GLOVE_CONTENT = "".join(GLOVE_LINES).encode()
WORD2VEC_CONTENT = b"7 3\n" + GLOVE_CONTENT
CONTENT_BY_FILE_NAME = {
    "glove.txt": GLOVE_CONTENT,
    "blank-last-line.txt": GLOVE_CONTENT + b"\n",
    "crlf.txt": GLOVE_CONTENT.replace(b"\n", b" \r\n"),
    "header.vec": WORD2VEC_CONTENT,
    "text-with-binary-suffix.bin": WORD2VEC_CONTENT,
    "compressed.vec.gz": gzip.compress(WORD2VEC_CONTENT),
    "duplicate-word.txt": GLOVE_CONTENT + b"plain 9.0 9.0 9.0\n",
    "case-variant.txt": b"Plain 9.0 9.0 9.0\n" + GLOVE_CONTENT,
    "truncated-word.txt": "中文字".encode()[:-1] + b" 9.0 9.0 9.0\n" + GLOVE_CONTENT,
}


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_read_vectors_parses_text_variants(file_name):
    path = Path(file_name)
    path.write_bytes(CONTENT_BY_FILE_NAME[file_name])
    np.testing.assert_array_equal(read_vectors(path).embed_words(WORDS), VECTORS)


@pytest.mark.parametrize("file_format", ["binary", "text", "gensim", "fasttext"])
def test_read_vectors_parses_gensim_output(file_format):
    from gensim.models import FastText
    from gensim.models.fasttext import save_facebook_model

    model = FastText([["one", "two", "中文"]], vector_size=5, min_count=1, bucket=10)
    if file_format == "fasttext":
        save_facebook_model(model, "vectors")
    elif file_format == "gensim":
        model.wv.save("vectors")
    else:
        model.wv.save_word2vec_format("vectors", binary=file_format == "binary")
    words = ["two", "中文"]
    np.testing.assert_allclose(read_vectors(Path("vectors")).embed_words(words), model.wv[words], atol=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(GLOVE_CONTENT + b"short 1.0\n", "line 8", id="too few components"),
        pytest.param(GLOVE_CONTENT + b"long 1.0 2.0 3.0 4.0\n", "line 8", id="too many components"),
        pytest.param(b"2 3\none 1.0\ntwo 1.0 2.0 3.0\n", "line 2", id="too few components after header"),
        pytest.param(b"9 3\n" + GLOVE_CONTENT, "is truncated", id="truncated text"),
        pytest.param(b"1 3\none " + np.ones(3, "f4").tobytes()[:-2], "is truncated", id="truncated binary"),
        pytest.param(GLOVE_CONTENT + b"bad nan 1.0 1.0\n", "NaN", id="NaN"),
        pytest.param(b"", "no vectors", id="empty"),
    ],
)
def test_read_vectors_rejects_malformed_file(content, message):
    path = Path("vectors")
    path.write_bytes(content)
    with pytest.raises(StanceError, match=message):
        read_vectors(path)


@pytest.fixture
def fake_gensim_downloader(monkeypatch):
    monkeypatch.setattr("gensim.downloader.load", lambda name, return_path: f"/downloads/{name}.gz")


def test_resolve_vector_path_downloads_gensim_data_name(fake_gensim_downloader):
    assert resolve_vector_path("glove-twitter-25") == Path("/downloads/glove-twitter-25.gz")


def test_resolve_vector_path_rejects_missing_file(fake_gensim_downloader):
    with pytest.raises(StanceError, match="does not exist"):
        resolve_vector_path("vectors.txt")
