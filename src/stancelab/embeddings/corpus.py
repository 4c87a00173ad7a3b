"""Word embeddings trained on a corpus of posts, and the scaling that is applied to all derived embeddings."""

import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np
from scipy import sparse

from stancelab.embeddings.table import EmbeddingTable
from stancelab.utils.console import Progress

# The tokens of each post.
Corpus = Sequence[Sequence[str]]

# Embeddings from a smaller corpus do not improve on those distilled from an encoder.
_MIN_LARGE_CORPUS_TOKENS = 300_000
_GENSIM_MAX_SENTENCE_LENGTH = 10_000


def is_large_corpus(corpus: Corpus) -> bool:
    """Return whether `corpus` has enough tokens to train useful embeddings."""
    return sum(map(len, corpus)) >= _MIN_LARGE_CORPUS_TOKENS


def count_document_frequencies(corpus: Corpus) -> Counter[str]:
    """Count the posts that contain each word."""
    return Counter(chain.from_iterable(dict.fromkeys(tokens) for tokens in corpus))


def _compute_idf(words: Sequence[str], corpus: Corpus) -> np.ndarray:
    document_frequencies = count_document_frequencies(corpus)
    return np.log((2 + len(corpus)) / np.array([1 + document_frequencies[word] for word in words]))


def compute_idf_weights(words: Sequence[str], corpus: Corpus) -> np.ndarray:
    """Return scale factors of at most 1, of shape (word_count, 1), that shrink the embeddings of frequent words.

    A net cannot learn to ignore stop words from few labelled posts.
    """
    return np.sqrt(_compute_idf(words, corpus) / np.log(2 + len(corpus)))[:, None]


def normalize_rms(vectors: np.ndarray) -> np.ndarray:
    """Scale each row of `vectors` to a root mean square of 1."""
    rms = np.sqrt((vectors**2).mean(1, keepdims=True))
    normalized_vectors: np.ndarray = vectors / np.maximum(rms, 1e-12)
    return normalized_vectors


def train_word2vec(corpus: Corpus, embedding_dim: int, epoch_count: int) -> EmbeddingTable:
    """Train skip-gram embeddings on `corpus`, deterministically."""
    from gensim.models import Word2Vec
    from gensim.models.callbacks import CallbackAny2Vec

    class ProgressCallback(CallbackAny2Vec):
        def on_epoch_end(self, model: Word2Vec) -> None:
            progress.update()

    is_large = is_large_corpus(corpus)
    sentences = []
    for tokens in corpus:
        for start in range(0, len(tokens), _GENSIM_MAX_SENTENCE_LENGTH):
            sentences.append(tokens[start : start + _GENSIM_MAX_SENTENCE_LENGTH])
    with Progress("Training word2vec", epoch_count, "epochs") as progress:
        keyed_vectors = Word2Vec(
            sentences,
            vector_size=embedding_dim,
            sg=1,
            window=8,
            sample=1e-4 if is_large else 1e-3,
            min_count=2 if is_large else 1,
            epochs=epoch_count,
            callbacks=[ProgressCallback()],
            # One worker and a fixed hash function make gensim deterministic.
            workers=1,
            hashfxn=lambda word: zlib.crc32(word.encode()),
        ).wv
    # On a small corpus, a few directions that all words share dominate the differences between words. Centering and
    # flattening the singular values remove them.
    vectors = keyed_vectors.vectors - keyed_vectors.vectors.mean(0)
    if not is_large:
        left_vectors, singular_values, right_vectors = np.linalg.svd(vectors, full_matrices=False)
        vectors = (left_vectors * singular_values**0.25) @ right_vectors
    return EmbeddingTable(keyed_vectors.index_to_key, normalize_rms(vectors))


def compute_lsa_vectors(words: Sequence[str], corpus: Corpus, embedding_dim: int) -> np.ndarray:
    """Embed `words` by latent semantic analysis, in which words are similar if they occur in the same posts."""
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    column_index_by_word = {word: column_index for column_index, word in enumerate(words)}
    column_indices_by_post = []
    for tokens in corpus:
        column_indices_by_post.append(
            [column_index_by_word[word] for word in dict.fromkeys(tokens) if word in column_index_by_word]
        )
    column_indices = np.fromiter(chain(*column_indices_by_post), np.int32)
    row_offsets = np.cumsum([0, *map(len, column_indices_by_post)], dtype=np.int32)
    idf_values = _compute_idf(words, corpus)[column_indices]
    tf_idf = normalize(sparse.csr_array((idf_values, column_indices, row_offsets), (len(corpus), len(words))))
    _, _, components = randomized_svd(tf_idf, embedding_dim + 1, n_iter=3, random_state=0)
    # The first component encodes only word frequency.
    vectors = components[1:].T
    return normalize_rms(np.pad(vectors, ((0, 0), (0, embedding_dim - vectors.shape[1]))))
