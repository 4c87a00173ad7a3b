"""Estimates the effect of removing each token on a linear function of an encoder's features, in one backward pass.

Removing a token takes it out of its sentence's mean, and out of every attention head's keys. Each head's output then
changes by a known amount, which is multiplied by the gradient of that output. The gradient flows through the values,
but not through the attention weights. It is far closer to real deletions than the gradient of the embeddings is.
"""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stancelab.encoders.encodings import POST_SEGMENT, Encodings
from stancelab.encoders.int8.backend import Int8Backend, get_sentence_indices
from stancelab.encoders.int8.checkpoint import Checkpoint, Classifier
from stancelab.encoders.int8.layers import (
    LINEAR_WEIGHT_NAMES,
    Layer,
    LayerArrays,
    QuantizedLinear,
    build_parameter_dict,
    embed_tokens,
    load_linear,
    quantize_linear,
    run_layer,
)
from stancelab.encoders.weights import memory_map_arrays
from stancelab.kernels.transformer import apply_gelu
from stancelab.utils.cache import get_or_build_directory
from stancelab.utils.console import Progress
from stancelab.utils.differentiation import compute_central_difference
from stancelab.utils.filesystem import write_arrays

_CACHE_VERSION = 2
# A large encoder keeps 0.7 MB of activations for each token of a batch.
_MAX_BATCH_TOKENS = 192
# The checkpoint's module of each linear layer that the gradient flows through.
_MODULE_BY_LINEAR_NAME = {
    "value": LINEAR_WEIGHT_NAMES["qkv"][-1],
    **{name: LINEAR_WEIGHT_NAMES[name][0] for name in ("merge", "widen", "narrow")},
}
# Added to the attention that the other keys receive, which is a denominator and may be 0.
_ATTENTION_EPSILON = 0.02

# By linear layer: the function from the gradient of its output to the gradient of its input.
TransposedLinears = dict[str, QuantizedLinear]


class _Activations(NamedTuple):
    """The values of one layer's forward pass that its backward pass needs. Each has a row for each token."""

    qkv: np.ndarray
    # The inputs of the two layer normalizations.
    attention_sums: np.ndarray
    output_sums: np.ndarray
    gelu_derivatives: np.ndarray


def _write_transposed_layers(checkpoint: Checkpoint, layer_count: int, directory: Path) -> None:
    """Quantize each layer's transposed weights, and write them to a file in `directory`."""
    with Progress("Quantizing weights for explanations", layer_count, "layers") as progress:
        for layer_index in range(layer_count):
            arrays: LayerArrays = {}
            for linear_name, module_name in _MODULE_BY_LINEAR_NAME.items():
                weight = checkpoint.read_array(f"encoder.layer.{layer_index}.{module_name}.weight").T.copy()
                # These calibration rows give each channel of a gradient the mean 0 and the same variance.
                calibration_rows = np.outer([1, -1], np.ones(weight.shape[1]))
                arrays |= build_parameter_dict(
                    linear_name, quantize_linear(weight, np.zeros(len(weight)), calibration_rows)
                )
            write_arrays(directory / f"{layer_index}.safetensors", arrays)
            progress.update()


def _compute_gelu(values: np.ndarray) -> np.ndarray:
    apply_gelu(values)
    return values


def _run_forward(layer: Layer, states: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, _Activations]:
    """Return the layer's output and its activations."""
    values: dict[str, np.ndarray] = {}

    def run_and_record_linear(linear_name: str, inputs: np.ndarray) -> np.ndarray:
        outputs = layer.run_linear(linear_name, inputs)
        if linear_name == "qkv":
            values["qkv"] = outputs
        elif linear_name == "merge":
            values["attention_sums"] = outputs + states
        elif linear_name == "widen":
            values["output_sums"] = inputs.copy()
            values["gelu_derivatives"] = compute_central_difference(_compute_gelu, outputs)
        else:
            values["output_sums"] += outputs
        return outputs

    next_states = run_layer(layer.checkpoint, layer.arrays, run_and_record_linear, states, offsets)
    return next_states, _Activations(**values)


def _backpropagate_norm(gradients: np.ndarray, inputs: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    """Return the gradient of a layer normalization's `inputs`, given the `gradients` of its outputs."""
    stds = np.sqrt(inputs.var(1, keepdims=True) + epsilon)
    normalized_inputs = (inputs - inputs.mean(1, keepdims=True)) / stds
    scaled_gradients = gradients * weight
    projections = (scaled_gradients * normalized_inputs).mean(1, keepdims=True)
    centered_gradients = scaled_gradients - scaled_gradients.mean(1, keepdims=True)
    input_gradients: np.ndarray = (centered_gradients - normalized_inputs * projections) / stds
    return input_gradients


def _backpropagate_attention(
    layer: Layer, qkv: np.ndarray, gradients: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient of the values and the effect of each key, given the `gradients` of the heads' outputs."""
    token_count, hidden_size = gradients.shape
    head_count = layer.checkpoint.head_count
    # All of these have the shape (head_count, token_count, ...).
    all_weights = layer.compute_attention_weights(qkv, offsets)
    values = qkv[:, 2 * hidden_size :].reshape(token_count, head_count, -1).swapaxes(0, 1)
    head_gradients = gradients.reshape(token_count, head_count, -1).swapaxes(0, 1)
    value_gradients = np.empty_like(gradients)
    key_effects = np.empty(token_count)
    for start, end in pairwise(offsets.tolist()):
        weights = all_weights[:, start:end, : end - start]
        output_gradients = head_gradients[:, start:end]
        value_gradients[start:end] = (weights.mT @ output_gradients).swapaxes(0, 1).reshape(end - start, -1)
        # Without a key of weight w and value v, an output o loses (v - o) * w / (1 - w).
        value_scores = output_gradients @ values[:, start:end].mT
        output_scores = (weights * value_scores).sum(2, keepdims=True)
        odds = weights / (1 - weights + _ATTENTION_EPSILON)
        key_effects[start:end] = ((value_scores - output_scores) * odds).sum((0, 1))
    return value_gradients, key_effects


def _run_backward(
    layer: Layer, linears: TransposedLinears, activations: _Activations, gradients: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient of the layer's input and the effect of each key, given the `gradients` of its output."""
    epsilon = layer.checkpoint.epsilon
    gradients = _backpropagate_norm(gradients, activations.output_sums, layer.arrays["narrow_norm"][0], epsilon)
    gradients += linears["widen"](linears["narrow"](gradients) * activations.gelu_derivatives)
    gradients = _backpropagate_norm(gradients, activations.attention_sums, layer.arrays["merge_norm"][0], epsilon)
    head_gradients = linears["merge"](gradients)
    value_gradients, key_effects = _backpropagate_attention(layer, activations.qkv, head_gradients, offsets)
    return gradients + linears["value"](value_gradients), key_effects


def _backpropagate_classifier(classifier: Classifier, states: np.ndarray, logit_gradients: np.ndarray) -> np.ndarray:
    derivatives = compute_central_difference(classifier.activation, classifier.compute_hidden_values(states))
    gradients: np.ndarray = (logit_gradients @ classifier.output_weight * derivatives) @ classifier.hidden_weight
    return gradients


class TokenEffectEstimator:
    """The backward pass of an `Int8Backend`. It quantizes the transposed weights once, to a cache."""

    def __init__(self, backend: Int8Backend) -> None:
        self._backend = backend
        layer_count = len(backend.layers)
        cache_key = ["transposed", backend.encoder.source.revision, layer_count]
        write_layers = partial(_write_transposed_layers, backend.checkpoint, layer_count)
        cache_directory = get_or_build_directory("integers", _CACHE_VERSION, cache_key, write_layers)
        self._transposed_layers: list[TransposedLinears] = []
        for layer_index in range(layer_count):
            arrays = memory_map_arrays(cache_directory / f"{layer_index}.safetensors")
            linears = {name: load_linear(arrays, name) for name in _MODULE_BY_LINEAR_NAME}
            self._transposed_layers.append(linears)
            backend.pending_pack_functions += [linear.pack_weight for linear in linears.values()]

    def __call__(self, inputs: Encodings, sentence_count: int, feature_gradients: np.ndarray) -> list[np.ndarray]:
        """Estimate `feature_gradients` times the features, minus the same without one token.

        Args:
            inputs: The tokenized posts.
            sentence_count: 1 for single texts, or 2 for text pairs.
            feature_gradients: Shape (input_count, feature_count), with the columns of `FeatureExtractor`.

        Returns:
            For each input, the effect of each token of its post.
        """
        backend = self._backend
        batches = backend.make_batches(inputs.lengths, _MAX_BATCH_TOKENS)

        def estimate_batch(indices: np.ndarray) -> list[np.ndarray]:
            return self._estimate_batch(inputs.take(indices), sentence_count, feature_gradients[indices])

        effects_by_input = []
        for batch_effects in backend.map_batches(estimate_batch, batches):
            effects_by_input += batch_effects
        return effects_by_input

    def _distribute_mean_gradients(
        self, inputs: Encodings, sentence_count: int, feature_gradients: np.ndarray
    ) -> dict[int, np.ndarray]:
        """Return, by the number of each pooled layer, the gradient that the sentence means give its hidden states."""
        hidden_size = self._backend.checkpoint.config["hidden_size"]
        sentence_indices, token_counts = get_sentence_indices(inputs, sentence_count)
        group_width = sentence_count * hidden_size
        gradients_by_layer: dict[int, np.ndarray] = {}
        for group_index, layer_group in enumerate(self._backend.pooling.layer_groups):
            mean_gradients = feature_gradients[:, group_index * group_width : (group_index + 1) * group_width]
            sentence_gradients = mean_gradients.reshape(-1, hidden_size) / (token_counts * len(layer_group))
            token_gradients = sentence_gradients.astype(np.float32)[sentence_indices]
            token_gradients[sentence_indices < 0] = 0
            gradients_by_layer |= dict.fromkeys(layer_group, token_gradients)
        return gradients_by_layer

    def _estimate_batch(
        self, inputs: Encodings, sentence_count: int, feature_gradients: np.ndarray
    ) -> list[np.ndarray]:
        backend = self._backend
        offsets = inputs.offsets
        gradients_by_layer = self._distribute_mean_gradients(inputs, sentence_count, feature_gradients)
        states = embed_tokens(backend.checkpoint, inputs.token_ids, inputs.type_ids, offsets)
        # Each token's term in the function of the sentence means.
        mean_terms = np.zeros(len(states))
        activations_by_layer = []
        for layer_number, layer in enumerate(backend.layers, 1):
            states, activations = _run_forward(layer, states, offsets)
            activations_by_layer.append(activations)
            if layer_number in gradients_by_layer:
                mean_terms += (states * gradients_by_layer[layer_number]).sum(1)

        gradients = np.zeros_like(states)
        if backend.classifier:
            logit_gradients = np.empty((len(inputs), len(backend.classifier.output_bias)))
            logit_gradients[:, backend.nli_label_indices] = feature_gradients[:, -logit_gradients.shape[1] :]
            first_rows = offsets[:-1]
            gradients[first_rows] = _backpropagate_classifier(backend.classifier, states[first_rows], logit_gradients)
        key_effects = np.zeros(len(states))
        for layer_index in reversed(range(len(backend.layers))):
            gradients += gradients_by_layer.get(layer_index + 1, 0)
            layer = backend.layers[layer_index]
            linears = self._transposed_layers[layer_index]
            gradients, layer_effects = _run_backward(layer, linears, activations_by_layer.pop(), gradients, offsets)
            key_effects += layer_effects

        effects_by_input = []
        for start, end in pairwise(offsets.tolist()):
            post_rows = start + np.flatnonzero(inputs.segments[start:end] == POST_SEGMENT)
            average_term = mean_terms[post_rows].sum() / max(1, len(post_rows))
            effects_by_input.append(key_effects[post_rows] + mean_terms[post_rows] - average_term)
        return effects_by_input
