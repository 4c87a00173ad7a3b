"""The int8 backend, which runs an encoder up to the highest pooled layer. It quantizes the weights once, to a cache."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from stancelab.encoders.encoder import MAX_FEATURE_VALUE, Encoder, Pooling, Result
from stancelab.encoders.encodings import Encodings
from stancelab.encoders.int8.checkpoint import Checkpoint
from stancelab.encoders.int8.layers import Layer, embed_tokens, quantize_layer
from stancelab.encoders.weights import memory_map_arrays
from stancelab.kernels import avx2_matmul
from stancelab.kernels.transformer import scatter_add_rows
from stancelab.utils.cache import get_or_build_directory
from stancelab.utils.console import Progress
from stancelab.utils.filesystem import write_arrays
from stancelab.utils.runtime import get_cpu_count
from stancelab.utils.threads import map_on_cores

Item = TypeVar("Item")

_CACHE_VERSION = 2
# A larger batch would not fit in the CPU cache.
_MAX_BATCH_TOKENS = 640
# A smaller batch would not amortize reading the weights.
_MIN_BATCH_TOKENS = 64
# Up to this many tokens, multiplying in NumPy is quicker than importing torch and packing the weights for oneDNN.
MAX_UNPACKED_TOKEN_COUNT = 256
# Model-written posts with hypotheses. Changing them changes every saved model's features.
_CALIBRATION_PATH = Path(__file__).parent / "calibration.tsv"


def _write_quantized_layers(encoder: Encoder, checkpoint: Checkpoint, directory: Path) -> None:
    """Quantize each layer on the calibration posts, and write it to a file in `directory`."""
    from stancelab.utils.devices import use_single_thread

    rows = [line.split("\t") for line in _CALIBRATION_PATH.read_text(encoding="utf-8").splitlines()]
    texts, text_pairs = zip(*rows, strict=True)
    inputs = encoder.tokenizer(texts, text_pairs)
    states = embed_tokens(checkpoint, inputs.token_ids, inputs.type_ids, inputs.offsets)
    with use_single_thread(), Progress("Quantizing weights to int8", encoder.source.layer_count, "layers") as progress:
        for layer_index in range(encoder.source.layer_count):
            arrays, states = quantize_layer(checkpoint, layer_index, states, inputs.offsets)
            write_arrays(directory / f"{layer_index}.safetensors", arrays)
            progress.update()


def get_sentence_indices(inputs: Encodings, sentence_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's sentence, numbered across the batch, and a column of each sentence's token count.

    A special token has the sentence -1, and an empty sentence has the count 1.
    """
    input_indices = np.repeat(np.arange(len(inputs)), inputs.lengths)
    sentence_indices = np.where(inputs.segments < 0, -1, sentence_count * input_indices + inputs.segments)
    token_counts = np.bincount(sentence_indices[sentence_indices >= 0], minlength=sentence_count * len(inputs))
    return sentence_indices, token_counts.clip(1)[:, None]


class Int8Backend:
    """A `Backend` that runs quantized layers on unpadded batches."""

    def __init__(self, encoder: Encoder, pooling: Pooling) -> None:
        source = encoder.source
        self.encoder = encoder
        self.pooling = pooling
        self.checkpoint = Checkpoint(source.path)
        cache_key = [source.revision, encoder.options.preprocessing_version, encoder.tokenizer.checksum]
        write_layers = partial(_write_quantized_layers, encoder, self.checkpoint)
        cache_directory = get_or_build_directory("integers", _CACHE_VERSION, cache_key, write_layers)
        layer_count = source.layer_count if pooling.has_nli_logits else max(map(max, pooling.layer_groups))
        layer_paths = [cache_directory / f"{layer_index}.safetensors" for layer_index in range(layer_count)]
        # The files are opened only here: a memory map stays valid if the cache is deleted.
        self.layers = [Layer(self.checkpoint, memory_map_arrays(path)) for path in layer_paths]
        # The functions that `pack_weights` has yet to call. Other weights of this encoder may be added.
        self.pending_pack_functions: list[Callable[[], None]] = [layer.pack_weights for layer in self.layers]
        self.has_packed_weights = False
        self._token_count = 0
        self.classifier = self.checkpoint.build_classifier() if pooling.has_nli_logits else None
        self.nli_label_indices = source.nli_label_indices

    def _map_in_threads(self, function: Callable[[Item], Result], items: list[Item]) -> Iterator[Result]:
        if avx2_matmul.is_preferred():
            return map_on_cores(function, items)
        from stancelab.utils.devices import map_in_threads

        return map_in_threads(function, items, self.encoder.device)

    def pack_weights(self) -> None:
        """Pack the weights that are not packed yet, so that they multiply in integers."""
        list(self._map_in_threads(operator.call, self.pending_pack_functions))
        self.pending_pack_functions.clear()
        self.has_packed_weights = True

    def map_batches(self, function: Callable[[Item], Result], batches: list[Item]) -> Iterator[Result]:
        """Yield `function(batch)` for each of `batches`: in threads, or in turn while NumPy's BLAS uses the cores."""
        if not self.has_packed_weights:
            return map(function, batches)
        return self._map_in_threads(function, batches)

    def make_batches(self, lengths: np.ndarray, max_tokens: int = _MAX_BATCH_TOKENS) -> list[np.ndarray]:
        """Split the input indices into consecutive batches with similar token counts, and at least one for each core.

        Inputs are concatenated without padding, so a batch may mix any lengths. It packs the weights once the
        backend has received more than `MAX_UNPACKED_TOKEN_COUNT` tokens, or at once if that needs no torch.
        """
        self._token_count += lengths.sum()
        if self.has_packed_weights or self._token_count > MAX_UNPACKED_TOKEN_COUNT or avx2_matmul.is_preferred():
            self.pack_weights()
        if not self.has_packed_weights:
            return [np.arange(len(lengths))]
        end_offsets = lengths.cumsum()
        tokens_per_batch = np.clip(end_offsets[-1] // get_cpu_count() + 1, _MIN_BATCH_TOKENS, max_tokens)
        midpoints = end_offsets - lengths // 2
        batch_starts = np.flatnonzero(np.diff(midpoints // tokens_per_batch)) + 1
        return np.split(np.arange(len(lengths)), batch_starts)

    def __call__(self, inputs: Encodings, sentence_count: int) -> list[np.ndarray]:
        """Compute one batch's features, as `Backend` specifies."""
        offsets = inputs.offsets
        sentence_indices, token_counts = get_sentence_indices(inputs, sentence_count)
        states = embed_tokens(self.checkpoint, inputs.token_ids, inputs.type_ids, offsets)
        layer_groups = self.pooling.layer_groups
        state_sums = np.zeros((len(layer_groups), len(token_counts), states.shape[1]), np.float32)
        for layer_number, layer in enumerate(self.layers, 1):
            states = layer(states, offsets)
            for layer_group, group_sums in zip(layer_groups, state_sums, strict=True):
                if layer_number in layer_group:
                    scatter_add_rows(states, sentence_indices, group_sums)
        outputs = []
        for layer_group, group_sums in zip(layer_groups, state_sums, strict=True):
            sentence_means = group_sums / (token_counts * len(layer_group))
            outputs.append(sentence_means.reshape(len(inputs), -1))
        if self.classifier:
            outputs.append(self.classifier.compute_logits(states[offsets[:-1]])[:, self.nli_label_indices])
        return [output.clip(-MAX_FEATURE_VALUE, MAX_FEATURE_VALUE).astype(np.float16) for output in outputs]
