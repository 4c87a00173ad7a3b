"""Prediction with a linear model over the TF-IDF weights of word and character n-grams."""

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np

from stancelab.core.posts import Posts
from stancelab.core.predictor import JOINT_MODEL_KEY, BasePredictor, Weights
from stancelab.text.tokenization import tokenize

_UNKNOWN_INDEX = -1


def _iterate_ngram_lists(
    first_units: Sequence[str], later_units: Sequence[str], max_length: int
) -> Iterator[list[str]]:
    """Yield the n-grams of each length from 1 to `max_length`. Each extends a shorter one by one of `later_units`."""
    ngrams = list(first_units)
    yield ngrams
    for offset in range(1, max_length):
        # This is faster than slicing or joining each n-gram.
        ngrams = list(map(operator.add, ngrams, later_units[offset:]))
        yield ngrams


def extract_ngrams(text: str, target: str | None) -> list[str]:
    """Return the word and character n-grams of `text`.

    With a `target`, each (target, token) pair is a feature too, so that one model can serve many targets.
    """
    tokens = tokenize(text)
    # The newline prefix distinguishes a word n-gram from a character n-gram.
    ngram_lists = [*_iterate_ngram_lists(["\n" + token for token in tokens], [" " + token for token in tokens], 3)]
    # A character of an ideographic script carries about as much information as two letters.
    if len(text.encode()) > 2 * len(text):
        characters = list("".join(tokens))
        ngram_lists += _iterate_ngram_lists(characters, characters, 3)
    else:
        characters = list(f" {' '.join(tokens)} ")
        ngram_lists += islice(_iterate_ngram_lists(characters, characters, 5), 1, None)
    ngrams: list[str] = []
    for ngram_list in ngram_lists:
        ngrams += ngram_list
    if target is not None:
        ngrams += [f"{target}\t{token}" for token in ["", *tokens]]
    return ngrams


def compute_linear_logits(weight_sums: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return the (..., labels) logits of L2-normalized TF-IDF features.

    `weight_sums` is (..., labels + 1), the sum of a weight table's rows over each post's distinct n-grams. A row has
    the coefficients times the IDF, then the squared IDF for the norm.
    """
    logits: np.ndarray = weight_sums[..., :-1] / np.sqrt(np.maximum(weight_sums[..., -1:], 1e-12)) + bias
    return logits


class _MergedFolds(NamedTuple):
    """The weights of all folds over one vocabulary, so that a post's n-grams are looked up only once."""

    column_index_by_ngram: dict[str, int]
    weight_table: np.ndarray
    bias: np.ndarray


def _merge_folds(fold_weights: list[Weights], label_count: int) -> _MergedFolds:
    ngrams = dict.fromkeys(chain.from_iterable(weights.words for weights in fold_weights))
    column_index_by_ngram = dict(zip(ngrams, range(len(ngrams)), strict=True))
    weight_table = np.zeros((len(ngrams), len(fold_weights), label_count + 1), np.float32)
    for fold_index, weights in enumerate(fold_weights):
        column_indices = list(map(column_index_by_ngram.__getitem__, weights.words))
        weight_table[column_indices, fold_index] = weights.arrays["table"]
    bias = np.stack([weights.arrays["bias"] for weights in fold_weights])
    return _MergedFolds(column_index_by_ngram, weight_table, bias)


class SvmPredictor(BasePredictor):
    """A predictor that averages the decision values of the folds' SVMs."""

    kind = "svm"
    prefers_processes = True

    @cached_property
    def _merged_folds_by_model_key(self) -> dict[str, _MergedFolds]:
        return {}

    def _compute_model_logits(self, model_key: str, posts: Posts) -> np.ndarray:
        if model_key not in self._merged_folds_by_model_key:
            self._merged_folds_by_model_key[model_key] = _merge_folds(self.fold_weights[model_key], len(self.labels))
        column_index_by_ngram, weight_table, bias = self._merged_folds_by_model_key[model_key]
        post_ngrams = map(extract_ngrams, posts.texts, posts.targets if model_key == JOINT_MODEL_KEY else repeat(None))
        weight_sums = np.empty((len(posts), *weight_table.shape[1:]), np.float32)
        # A sparse product would be no faster, and importing SciPy takes a fifth of a small job's time.
        for ngrams, post_sums in zip(post_ngrams, weight_sums, strict=True):
            column_indices = set(map(column_index_by_ngram.get, ngrams, repeat(_UNKNOWN_INDEX)))
            column_indices.discard(_UNKNOWN_INDEX)
            index_array = np.fromiter(column_indices, np.int32, len(column_indices))
            index_array.sort()
            weight_table.take(index_array, 0).sum(0, out=post_sums)
        mean_logits: np.ndarray = compute_linear_logits(weight_sums, bias).mean(1)
        return mean_logits
