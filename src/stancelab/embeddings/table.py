"""An embedding table that can embed any word, and is saved with a model."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from stancelab.core.predictor import DropCachesOnPickleMixin
from stancelab.utils.filesystem import read_json, write_arrays, write_json

# These file names and this JSON key are part of the saved model format.
_VOCABULARY_FILE_NAME = "lexicon.json"
_VECTORS_FILE_NAME = "lexicon.safetensors"
_TOKENIZER_JSON_KEY = "splitter"
# An Egyptian hieroglyph, which tokenizers map to their unknown token.
_UNKNOWN_CHARACTER = "\U00013000"


class EmbeddingTable(DropCachesOnPickleMixin):
    """Word embeddings in fp16, with optional subword embeddings for out-of-vocabulary words.

    Args:
        words: The vocabulary.
        vectors: One row for each word, followed by one row for each subword of the tokenizer, if there is one.
        tokenizer_json: A serialized `tokenizers.Tokenizer` that splits a word into subwords.
    """

    def __init__(self, words: Sequence[str], vectors: np.ndarray, tokenizer_json: str | None = None) -> None:
        self.words = list(words)
        self.tokenizer_json = tokenizer_json
        self.vectors = np.ascontiguousarray(vectors, np.float16)
        self._row_index_by_word = dict(zip(self.words, range(len(self.words)), strict=True))

    @property
    def embedding_dim(self) -> int:
        """The dimension of each embedding."""
        return self.vectors.shape[1]

    def compute_checksum(self) -> int:
        """Return a checksum of a sample of the rows, which distinguishes this table from others."""
        stride = 1 + len(self.vectors) // 256
        return zlib.crc32(self.vectors[::stride].tobytes())

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_str(self.tokenizer_json or "")

    def get_row_indices(self, words: Sequence[str]) -> np.ndarray:
        """Return each word's row index, or -1 for an out-of-vocabulary word."""
        return np.fromiter(map(self._row_index_by_word.get, words, repeat(-1)), np.int64, len(words))

    def get_coverage_mask(self, words: Sequence[str]) -> np.ndarray:
        """Return whether each word has an informative embedding, rather than zeros or that of the unknown token."""
        if not self.tokenizer_json:
            return self.get_row_indices(words) >= 0
        unknown_ids = self._tokenize_word(_UNKNOWN_CHARACTER)[-1:]
        return np.array([self._tokenize_word(word)[-1:] != unknown_ids for word in words])

    def _tokenize_word(self, word: str) -> list[int]:
        subword_ids: list[int] = self._tokenizer.encode(word, add_special_tokens=False).ids
        return subword_ids

    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        """Return fp32 embeddings of shape (word_count, embedding_dim).

        An out-of-vocabulary word gets the sum of its subword embeddings divided by the square root of their count, or
        zeros if the table has no tokenizer.
        """
        row_indices = self.get_row_indices(words)
        is_in_vocabulary = row_indices >= 0
        vectors = np.zeros((len(words), self.embedding_dim), np.float32)
        vectors[is_in_vocabulary] = self.vectors[row_indices[is_in_vocabulary]]
        if not self.tokenizer_json or is_in_vocabulary.all():
            return vectors
        unknown_indices = np.flatnonzero(~is_in_vocabulary)
        subword_ids = [self._tokenize_word(words[index]) for index in unknown_indices.tolist()]
        subword_counts = np.array(list(map(len, subword_ids)))
        has_subwords = subword_counts > 0
        if has_subwords.any():
            subword_vectors = self.vectors[len(self.words) :][list(chain(*subword_ids))].astype(np.float32)
            offsets = subword_counts.cumsum() - subword_counts
            sums = np.add.reduceat(subword_vectors, offsets[has_subwords])
            vectors[unknown_indices[has_subwords]] = sums / np.sqrt(subword_counts[has_subwords, None])
        return vectors

    def save(self, directory: Path) -> None:
        """Write the vocabulary and the vectors to two files in `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        vocabulary = {"words": self.words, _TOKENIZER_JSON_KEY: self.tokenizer_json}
        write_json(directory / _VOCABULARY_FILE_NAME, vocabulary, indent=None)
        write_arrays(directory / _VECTORS_FILE_NAME, {"vectors": self.vectors})

    @classmethod
    def load(cls, directory: Path) -> "EmbeddingTable":
        """Read the table that `save` wrote to `directory`."""
        vocabulary = read_json(directory / _VOCABULARY_FILE_NAME)
        vectors = load_file(directory / _VECTORS_FILE_NAME)["vectors"]
        return cls(vocabulary["words"], vectors, vocabulary[_TOKENIZER_JSON_KEY])
