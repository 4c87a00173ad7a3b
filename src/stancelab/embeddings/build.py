"""Builds the embedding table that initializes a word net, and caches it by content."""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from stancelab.core.settings import (
    DistilledEmbeddingSettings,
    FileEmbeddingSettings,
    RandomEmbeddingSettings,
    Word2vecEmbeddingSettings,
)
from stancelab.core.task import Task
from stancelab.embeddings.corpus import (
    Corpus,
    compute_idf_weights,
    compute_lsa_vectors,
    count_document_frequencies,
    is_large_corpus,
    normalize_rms,
    train_word2vec,
)
from stancelab.embeddings.distillation import Distiller
from stancelab.embeddings.readers import read_vectors, resolve_vector_path
from stancelab.embeddings.table import EmbeddingTable
from stancelab.encoders.encoder import Encoder
from stancelab.encoders.hub import ENCODERS_BY_ROLE, EncoderSource, find_encoder
from stancelab.errors import StanceError
from stancelab.text.tokenization import tokenize
from stancelab.utils.cache import get_or_build_directory
from stancelab.utils.console import log
from stancelab.utils.hashing import compute_checksum_with_arrays
from stancelab.utils.runtime import GLOBAL_STATE_LOCK

# Increment this when the same inputs would give different vectors.
_CACHE_VERSION = 2
# The percentage of the training posts' alphabetic tokens that must have a vector. Below it, a net has almost no input.
_MIN_COVERAGE_PERCENT = 10
_MAX_PCA_SAMPLE_SIZE = 30_000


def build_embedding_table(task: Task) -> tuple[EmbeddingTable, dict[str, object]]:
    """Build the embedding table and its metadata from the training and unlabelled texts, never from the test set.

    Raises:
        StanceError: The vectors cannot be loaded, or cover too few of the training posts' tokens.
    """
    settings = task.training_settings.embeddings
    targets = dict.fromkeys(task.train_posts.targets)
    corpus = [tokenize(text) for text in chain(task.train_posts.texts, targets, task.unlabelled_posts.texts)]
    metadata: dict[str, object] = {"source": settings.name}
    match settings:
        case RandomEmbeddingSettings():
            words = list(dict.fromkeys(chain(*corpus)))
            generator = np.random.default_rng(task.training_settings.seed)
            table = EmbeddingTable(words, generator.normal(0, 1, (len(words), settings.width)))
        case Word2vecEmbeddingSettings():
            table = _get_word2vec_table(corpus, settings.width, settings.epochs)
        case FileEmbeddingSettings():
            path = resolve_vector_path(settings.path)
            metadata["checksum"] = compute_checksum_with_arrays(path)
            table = _load_or_build_table([metadata, settings.limit], lambda: read_vectors(path, settings.limit))
            if settings.scale is not None:
                table.vectors = _scale_to_rms(table.vectors, settings.scale)
        case DistilledEmbeddingSettings():
            source = find_encoder(settings.encoder, task.language)
            metadata |= {"encoder": source.name, "revision": source.revision}
            table = _get_distilled_table(source, settings, corpus, task)
    if isinstance(settings, RandomEmbeddingSettings | Word2vecEmbeddingSettings | DistilledEmbeddingSettings):
        vectors = table.vectors.astype(np.float32) * settings.scale
        if not isinstance(settings, RandomEmbeddingSettings):
            vectors[: len(table.words)] *= compute_idf_weights(table.words, corpus)
        table.vectors = vectors.astype(np.float16)
    metadata |= _check_coverage(table, corpus[: len(task.train_posts)], metadata.get("encoder", settings.name))
    return table, metadata


def _scale_to_rms(vectors: np.ndarray, rms: float) -> np.ndarray:
    """Multiply fp16 `vectors` by one factor, so that their root mean square is `rms`."""
    # With `dtype` and `out`, NumPy converts in blocks, and makes no wider copy of a large table.
    square_sum = np.einsum("ij,ij->", vectors, vectors, dtype=np.float64)
    factor = rms * np.sqrt(vectors.size / square_sum) if square_sum else 1.0
    scaled_vectors: np.ndarray = np.multiply(vectors, factor, out=np.empty_like(vectors), dtype=np.float32)
    return scaled_vectors


def _check_coverage(table: EmbeddingTable, training_corpus: Corpus, source_name: object) -> dict[str, float]:
    """Log and return the percentages of words and tokens that `table` covers. Raise `StanceError` if too few."""
    word_counts = Counter(chain(*training_corpus))
    is_covered = table.get_coverage_mask(list(word_counts))
    word_coverage_percent = 100 * float(is_covered.mean())
    token_coverage_percent = 100 * float(np.average(is_covered, weights=list(word_counts.values())))
    log.info(
        "Vectors: %s, %d dimensions; coverage %.1f%% of training words, %.1f%% of tokens",
        source_name,
        table.embedding_dim,
        word_coverage_percent,
        token_coverage_percent,
    )
    alphabetic_counts = [count if word.isalpha() else 0 for word, count in word_counts.items()]
    if any(alphabetic_counts):
        alphabetic_percent = 100 * np.average(is_covered, weights=alphabetic_counts)
        if alphabetic_percent < _MIN_COVERAGE_PERCENT:
            raise StanceError(
                f"The word vectors cover only {alphabetic_percent:.1f}% of the training posts' words, and the minimum "
                f"is {_MIN_COVERAGE_PERCENT}%. Use vectors for the posts' language, or embeddings=word2vec, which "
                "trains them on the posts."
            )
    return {"word_coverage": word_coverage_percent, "token_coverage": token_coverage_percent}


def _load_or_build_table(cache_key: object, build_table: Callable[[], EmbeddingTable]) -> EmbeddingTable:
    def write_table(directory: Path) -> None:
        with threadpool_limits(1, "blas"):
            build_table().save(directory)

    with GLOBAL_STATE_LOCK:
        return EmbeddingTable.load(get_or_build_directory("vectors", _CACHE_VERSION, cache_key, write_table))


def _get_word2vec_table(corpus: Corpus, embedding_dim: int, epoch_count: int) -> EmbeddingTable:
    cache_key = ["word2vec", embedding_dim, epoch_count, corpus]
    return _load_or_build_table(cache_key, lambda: train_word2vec(corpus, embedding_dim, epoch_count))


def _reduce_dimension(word_vectors: np.ndarray, subword_vectors: np.ndarray, embedding_dim: int) -> np.ndarray:
    """Project the words and then the subwords onto `embedding_dim` principal components, and normalize each row."""
    all_vectors = np.concatenate([word_vectors, subword_vectors])
    # The PCA is fitted on the corpus's words, unless they are too few.
    if len(word_vectors) > 5 * word_vectors.shape[1]:
        sample_vectors = word_vectors
    else:
        sample_vectors = all_vectors[:: 1 + len(all_vectors) // _MAX_PCA_SAMPLE_SIZE]
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(sample_vectors.T))
    variances = eigenvalues[::-1][:embedding_dim]
    components = eigenvectors[:, ::-1][:, :embedding_dim]
    # Partial whitening: the first components mostly encode a word's length and frequency.
    components = components / np.maximum(variances, 1e-6 * variances[0]) ** 0.25
    return normalize_rms((all_vectors - sample_vectors.mean(0)) @ components.astype(np.float32))


def _resolve_layer_count(
    source: EncoderSource, settings: DistilledEmbeddingSettings, has_corpus_vectors: bool
) -> int | None:
    """Return the number of encoder layers that `settings.layers` selects, or None for all."""
    if settings.layers == "all":
        return None
    if settings.layers == "auto":
        # Beside corpus vectors, this encoder's input embeddings cross-validate nearly as well as its last layer.
        return 0 if has_corpus_vectors and source.name == ENCODERS_BY_ROLE["sentence"]["zh"] else None
    if settings.layers > source.layer_count:
        raise StanceError(
            f"embeddings.layers must be at most {source.layer_count} for {source.name}, got {settings.layers}."
        )
    return settings.layers


def _get_distilled_table(
    source: EncoderSource, settings: DistilledEmbeddingSettings, corpus: Corpus, task: Task
) -> EmbeddingTable:
    # A word that occurs in only one post is embedded through its subwords, as an unseen word is in prediction.
    document_frequencies = count_document_frequencies(corpus)
    words = [word for word, frequency in document_frequencies.items() if frequency > 1] or list(document_frequencies)
    # With a large corpus, word2vec and LSA each replace this many of the last dimensions.
    corpus_dim = int(settings.corpus_share * settings.width / 2 + 0.5) if is_large_corpus(corpus) else 0
    layer_count = _resolve_layer_count(source, settings, corpus_dim > 0)
    encoder = Encoder.from_trainer_settings(source, task.training_settings.trainer)
    encoder_key = [source.revision, encoder.tokenizer.checksum, encoder.dtype, encoder.device.type]
    if layer_count is not None:
        encoder_key.append(layer_count)

    def distil_table() -> EmbeddingTable:
        distiller = Distiller(encoder, layer_count)
        subword_table = _load_or_build_table(
            ["pieces", encoder_key], lambda: EmbeddingTable([], distiller.embed_subwords())
        )
        vectors = _reduce_dimension(distiller.embed_words(words), subword_table.vectors, settings.width)
        return EmbeddingTable(words, vectors, distiller.read_tokenizer_json())

    table = _load_or_build_table(["distilled", encoder_key, settings.width, words], distil_table)
    if corpus_dim:
        corpus_vectors = np.zeros((len(table.vectors), 2 * corpus_dim), np.float16)
        word2vec_table = _get_word2vec_table(corpus, corpus_dim, settings.epochs)
        corpus_vectors[: len(words), :corpus_dim] = word2vec_table.embed_words(words)
        lsa_table = _load_or_build_table(
            ["topics", corpus_dim, corpus],
            lambda: EmbeddingTable(words, compute_lsa_vectors(words, corpus, corpus_dim)),
        )
        corpus_vectors[: len(words), corpus_dim:] = lsa_table.vectors
        encoder_dim = max(0, settings.width - 2 * corpus_dim)
        table.vectors = np.hstack([table.vectors[:, :encoder_dim], corpus_vectors])
    return table
