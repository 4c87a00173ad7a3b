"""An on-disk cache of finished fits, from which an interrupted run resumes."""

from pathlib import Path

import numpy as np

from stancelab.core.learner import FitRequest, FitResult
from stancelab.core.predictor import Weights, load_weights, save_weights
from stancelab.utils.cache import verify_checksums, write_checksums
from stancelab.utils.filesystem import atomic_write, read_json, remove_path, write_json
from stancelab.utils.hashing import hash_json

_VALIDATION_LOGITS_KEY = "held"
_HISTORY_FILE_NAME = "curve.json"


def _get_fit_directory(cache_directory: Path, request: FitRequest) -> Path:
    return (
        cache_directory
        / hash_json([request.split.name, request.last_checkpoint_index, request.max_checkpoint_bytes])[:20]
    )


def save_fit(cache_directory: Path, request: FitRequest, result: FitResult) -> None:
    """Store the `result` of `request` atomically, with checksums."""
    # Checkpoints usually share one vocabulary, which is slower to write than the arrays. Only the first entry has it.
    shared_words = result.weights[request.last_checkpoint_index].words
    logit_arrays = {_VALIDATION_LOGITS_KEY: np.array(result.validation_logits)}
    entries = [(_VALIDATION_LOGITS_KEY, Weights(logit_arrays, shared_words))]
    for checkpoint_index, weights in result.weights.items():
        words = [] if weights.words == shared_words else weights.words
        entries.append((str(checkpoint_index), Weights(weights.arrays, words)))
    fit_directory = _get_fit_directory(cache_directory, request)
    remove_path(fit_directory)
    with atomic_write(fit_directory) as temporary_directory:
        temporary_directory.mkdir()
        save_weights(temporary_directory, entries)
        write_json(temporary_directory / _HISTORY_FILE_NAME, result.history)
        write_checksums(temporary_directory)


def load_fit(cache_directory: Path, request: FitRequest) -> FitResult | None:
    """Return the result that `save_fit` stored for `request`, or None if it is missing or corrupt."""
    fit_directory = _get_fit_directory(cache_directory, request)
    if not verify_checksums(fit_directory):
        return None
    (_, first_entry), *checkpoint_entries = load_weights(fit_directory)
    history = read_json(fit_directory / _HISTORY_FILE_NAME)
    weights_by_checkpoint = {
        int(checkpoint_index): Weights(weights.arrays, weights.words or first_entry.words)
        for checkpoint_index, weights in checkpoint_entries
    }
    return FitResult(list(first_entry.arrays[_VALIDATION_LOGITS_KEY]), weights_by_checkpoint, history)
