"""Extracts features of posts or (post, hypothesis) pairs with a frozen encoder. Training caches them by content."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from filelock import FileLock

from stancelab.core.predictor import DropCachesOnPickleMixin
from stancelab.encoders.encoder import Backend, Encoder, Pooling
from stancelab.encoders.encodings import Encodings
from stancelab.utils.cache import KeyValueCache
from stancelab.utils.console import Progress
from stancelab.utils.runtime import release_freed_memory

_CACHE_VERSION = 1
# The suffix of the cache keys under which NLI logits are stored.
_NLI_LOGITS_SUFFIX = "verdict"


def _hash_inputs(inputs: Encodings) -> list[str]:
    """Return a hash of each input's token IDs and segments."""
    return [
        hashlib.blake2b(token_ids.tobytes() + segments.tobytes(), digest_size=16).hexdigest()
        for token_ids, segments in zip(inputs.split(inputs.token_ids), inputs.split(inputs.segments), strict=True)
    ]


@dataclass
class FeatureExtractor(DropCachesOnPickleMixin):
    """A function from texts to pooled encoder features. It loads the encoder's weights only on a cache miss."""

    encoder: Encoder
    pooling: Pooling
    use_cache: bool = False

    def __call__(self, texts: Sequence[str], text_pairs: Sequence[str] | None = None) -> np.ndarray:
        """Return an fp16 row for each text: each layer group's sentence means, and then any NLI logits."""
        inputs = self.encoder.tokenizer(texts, text_pairs)
        sentence_count = 2 if text_pairs else 1
        keys = _hash_inputs(inputs)
        # Deduplicate by tokens, since texts that differ only in a link have the same tokens.
        index_by_key = {key: index for index, key in enumerate(keys)}
        if self.use_cache:
            features_by_key = self._compute_with_cache(inputs, index_by_key, sentence_count)
            return np.stack([features_by_key[key] for key in keys])
        features = np.empty((0, 0), np.float16)
        for indices, outputs in self._compute_batches(inputs, list(index_by_key.values()), sentence_count):
            batch_features = np.concatenate(outputs, 1)
            if not len(features):
                features = np.empty((len(keys), batch_features.shape[1]), np.float16)
            features[indices] = batch_features
        if len(index_by_key) == len(keys):
            return features
        return features[[index_by_key[key] for key in keys]]

    def estimate_token_effects(
        self, texts: Sequence[str], text_pairs: Sequence[str] | None, feature_gradients: np.ndarray
    ) -> list[np.ndarray]:
        """Estimate how much each token of each text adds to its features times `feature_gradients`. It needs int8."""
        inputs = self.encoder.tokenizer(texts, text_pairs)
        return self._token_effect_estimator(inputs, 2 if text_pairs else 1, feature_gradients)

    def pack_weights(self) -> None:
        """Load and pack an int8 encoder's forward and backward weights now, and not at first use."""
        if self.encoder.precision == "int8":
            from stancelab.encoders.int8.backend import Int8Backend

            assert isinstance(self._backend, Int8Backend)
            _ = self._token_effect_estimator  # Adds the backward pass's weights to the backend.
            self._backend.pack_weights()

    @cached_property
    def _token_effect_estimator(self) -> Callable[[Encodings, int, np.ndarray], list[np.ndarray]]:
        from stancelab.encoders.int8.backend import Int8Backend
        from stancelab.encoders.int8.token_effects import TokenEffectEstimator

        assert isinstance(self._backend, Int8Backend)
        return TokenEffectEstimator(self._backend)

    @cached_property
    def _backend(self) -> Backend:
        if self.encoder.precision == "int8":
            from stancelab.encoders.int8.backend import Int8Backend

            return Int8Backend(self.encoder, self.pooling)
        from stancelab.encoders.transformers_backend import TransformersBackend

        return TransformersBackend(self.encoder, self.pooling)

    def _compute_batches(
        self, inputs: Encodings, indices: list[int], sentence_count: int
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Yield each batch of `indices` with the backend's outputs for it."""
        if not indices:
            return
        backend = self._backend
        batches = [np.take(indices, batch_indices) for batch_indices in backend.make_batches(inputs.lengths[indices])]
        batch_outputs = backend.map_batches(
            lambda batch_indices: backend(inputs.take(batch_indices), sentence_count), batches
        )
        short_name = self.encoder.source.name.rpartition("/")[2][:30]
        with Progress(f"Encoding with {short_name}", len(indices)) as progress:
            for batch_indices, outputs in zip(batches, batch_outputs, strict=True):
                yield batch_indices, outputs
                progress.update(len(batch_indices))

    def _compute_with_cache(
        self, inputs: Encodings, index_by_key: dict[str, int], sentence_count: int
    ) -> dict[str, np.ndarray]:
        """Return each key's features. Each backend output has its own entry, so that poolings can share entries."""
        encoder = self.encoder
        suffixes = [str(layer_group) for layer_group in self.pooling.layer_groups]
        if self.pooling.has_nli_logits:
            suffixes.append(_NLI_LOGITS_SUFFIX)
        cache_key = [encoder.source.revision, encoder.tokenizer.checksum, encoder.precision, encoder.device_type]

        def compute_entries(missing_keys: set[str]) -> Iterator[dict[str, bytes]]:
            key_by_index = {}
            for key, index in index_by_key.items():
                if any(key + suffix in missing_keys for suffix in suffixes):
                    key_by_index[index] = key
            for indices, outputs in self._compute_batches(inputs, list(key_by_index), sentence_count):
                for suffix, output in zip(suffixes, outputs, strict=True):
                    indexed_rows = zip(indices, output, strict=True)
                    yield {key_by_index[index] + suffix: row.tobytes() for index, row in indexed_rows}

        entry_keys = (key + suffix for key in index_by_key for suffix in suffixes)
        # The lock makes a parallel job wait for these features instead of computing them again.
        with KeyValueCache("features", _CACHE_VERSION, cache_key) as cache, FileLock(cache.path.with_suffix(".lock")):
            bytes_by_entry_key = cache.get_or_compute(entry_keys, compute_entries)
        # Unload the backend, so that only one of an ensemble's encoders is in memory at a time.
        if vars(self).pop("_backend", None) is not None:
            release_freed_memory()
        features_by_key = {}
        for key in index_by_key:
            feature_bytes = b"".join(bytes_by_entry_key.pop(key + suffix) for suffix in suffixes)
            features_by_key[key] = np.frombuffer(feature_bytes, np.float16)
        return features_by_key
