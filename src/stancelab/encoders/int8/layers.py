"""Quantizes and runs the layers of a transformer encoder, with 8-bit activations and 7-bit weights."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from stancelab.encoders.int8.checkpoint import Checkpoint
from stancelab.kernels import attention, avx2_matmul, transformer

_MAX_INPUT_LEVEL = 127
# With 7-bit weights, AVX2's 16-bit sums of two products cannot overflow.
_MAX_WEIGHT_LEVEL = 63
# The number of weights that are converted to fp32 at a time, so that they stay in the CPU cache.
_CONVERSION_BLOCK_SIZE = 1 << 18

# The checkpoint's modules in each of a layer's four linear layers. The keys are stored in the cache: "merge" is the
# attention's output projection, and "widen" and "narrow" are the feed-forward network's up and down projections.
LINEAR_WEIGHT_NAMES = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "merge": ("attention.output.dense",),
    "widen": ("intermediate.dense",),
    "narrow": ("output.dense",),
}
# The key under which the cache stores each field of `LinearParameters`.
_PARAMETER_KEYS = ("codes", "centre", "scale", "columns")
_POSITION_TABLE_KEY = "by_bucket"
_NO_WEIGHTS = np.empty((0, 0, 0), np.float32)

LayerArrays = dict[str, np.ndarray]
# Maps uint8 inputs to their fp32 product with a fixed int8 weight.
Matmul = Callable[[np.ndarray], np.ndarray]
# Takes a key of `LINEAR_WEIGHT_NAMES` and that linear layer's input, and returns its output.
LinearRunner = Callable[[str, np.ndarray], np.ndarray]


class LinearParameters(NamedTuple):
    """The parameters of a `QuantizedLinear`, as `quantize_rows` and `dequantize_rows` define them."""

    quantized_weight: np.ndarray
    channel_means: np.ndarray
    channel_scales: np.ndarray
    output_parameters: np.ndarray


def quantize_linear(weight: np.ndarray, bias: np.ndarray, calibration_inputs: np.ndarray) -> LinearParameters:
    """Quantize a linear layer, centering each input channel and balancing its magnitude with that of its weights.

    The balancing is from SmoothQuant (Xiao et al. 2023), and the Hadamard transform in `quantize_rows` from QuaRot
    (Ashkboos et al. 2024). Without them, a few outlier channels multiply DeBERTa's error by seven.
    """
    input_means = calibration_inputs.mean(0, np.float64).astype(np.float32)
    input_stds = calibration_inputs.std(0, np.float64)
    weight_rms = np.sqrt(np.square(weight).mean(0, np.float64))
    magnitude_ratios = (input_stds + 0.1 * input_stds.mean() + 1e-9) / (weight_rms + 1e-9)
    smoothing_factors = np.sqrt(magnitude_ratios).astype(np.float32)[None]
    unsigned_weight = np.empty(weight.shape, np.uint8)
    weight_scales = np.empty(len(weight), np.float32)
    transformer.quantize_rows(
        weight, np.zeros_like(smoothing_factors), smoothing_factors, _MAX_WEIGHT_LEVEL, unsigned_weight, weight_scales
    )
    quantized_weight = (unsigned_weight - np.uint8(transformer.ZERO_POINT)).view(np.int8)
    output_zero_points = transformer.ZERO_POINT * quantized_weight.sum(1)
    output_scales = weight_scales / transformer.get_hadamard_size(weight.shape[1])
    output_bias = bias + weight.astype(np.float64) @ input_means
    output_parameters = np.array([output_zero_points, output_scales, output_bias], np.float32)
    return LinearParameters(quantized_weight, input_means[None], 1 / smoothing_factors, output_parameters)


def _multiply_in_fp32(quantized_weight: np.ndarray, quantized_inputs: np.ndarray) -> np.ndarray:
    """Return `quantized_inputs @ quantized_weight.T`. The sums are integers far below 2²⁴, so fp32 is exact."""
    inputs = quantized_inputs.astype(np.float32)
    weight_blocks = np.array_split(quantized_weight, 1 + quantized_weight.size // _CONVERSION_BLOCK_SIZE)
    return np.concatenate([inputs @ block.astype(np.float32).T for block in weight_blocks], 1)


def _create_packed_matmul(quantized_weight: np.ndarray) -> tuple[Matmul, int]:
    """Return the fastest multiplication by `quantized_weight`, and the number that its row counts are multiples of."""
    if avx2_matmul.is_preferred():
        return avx2_matmul.Avx2Matmul(quantized_weight), 1
    import torch

    from stancelab.kernels.onednn import INT8_ROW_MULTIPLE, create_int8_matmul

    matmul = create_int8_matmul(torch.from_numpy(quantized_weight))
    return lambda quantized_inputs: matmul(torch.from_numpy(quantized_inputs)).numpy(), INT8_ROW_MULTIPLE


class QuantizedLinear:
    """A linear layer that quantizes each input row dynamically and multiplies in integers.

    It multiplies in NumPy, which needs no setup, until `pack_weight` switches it to a faster integer kernel. The
    results are identical.
    """

    def __init__(self, parameters: LinearParameters) -> None:
        # The copies let a memory-mapped file be closed once oneDNN has copied its weights.
        self._channel_means = parameters.channel_means.copy()
        self._channel_scales = parameters.channel_scales.copy()
        self._output_parameters = parameters.output_parameters.copy()
        self._unpacked_weight: np.ndarray | None = parameters.quantized_weight
        self._multiply: Matmul = partial(_multiply_in_fp32, parameters.quantized_weight)
        self._row_multiple = 1

    def pack_weight(self) -> None:
        """Prepare the weight for the integer kernel, unless that is already done. oneDNN's kernel imports torch."""
        if self._unpacked_weight is not None:
            self._multiply, self._row_multiple = _create_packed_matmul(self._unpacked_weight)
            self._unpacked_weight = None

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Map fp32 `inputs` of shape (token_count, input_size) to fp32 outputs of shape (token_count, output_size)."""
        row_count, input_size = inputs.shape
        quantized_inputs = np.empty((row_count + -row_count % self._row_multiple, input_size), np.uint8)
        row_scales = np.empty(row_count, np.float32)
        transformer.quantize_rows(
            inputs, self._channel_means, self._channel_scales, _MAX_INPUT_LEVEL, quantized_inputs, row_scales
        )
        outputs = self._multiply(quantized_inputs)[:row_count]
        transformer.dequantize_rows(outputs, row_scales, self._output_parameters)
        return outputs


def build_parameter_dict(linear_name: str, parameters: LinearParameters) -> LayerArrays:
    """Return a linear layer's `parameters` under their keys in the cache."""
    return {f"{linear_name}.{key}": array for key, array in zip(_PARAMETER_KEYS, parameters, strict=True)}


def load_linear(arrays: LayerArrays, linear_name: str) -> QuantizedLinear:
    """Build the linear layer whose parameters are in `arrays`, under the keys of `build_parameter_dict`."""
    return QuantizedLinear(LinearParameters(*(arrays[f"{linear_name}.{key}"] for key in _PARAMETER_KEYS)))


def embed_tokens(
    checkpoint: Checkpoint, token_ids: np.ndarray, type_ids: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return the first layer's input for concatenated posts, of which post `i` spans `offsets[i]:offsets[i + 1]`."""
    positions = np.arange(len(token_ids)) - np.repeat(offsets[:-1], np.diff(offsets))
    states = checkpoint.sum_embeddings(token_ids, positions, type_ids)
    norm_parameters = np.stack(checkpoint.read_weight_and_bias("embeddings.LayerNorm"))
    transformer.add_and_normalize(states, np.zeros_like(states), norm_parameters, checkpoint.epsilon)
    return states


def _compute_attention(
    checkpoint: Checkpoint, arrays: LayerArrays, qkv: np.ndarray, offsets: np.ndarray, weights: np.ndarray = _NO_WEIGHTS
) -> np.ndarray:
    """Return the heads' outputs, and write the attention weights to `weights` unless it is empty."""
    head_outputs = np.empty((len(qkv), qkv.shape[1] // 3), np.float32)
    buckets = checkpoint.compute_position_buckets(np.diff(offsets).max())
    attention.compute_attention(
        qkv, offsets, checkpoint.head_count, arrays[_POSITION_TABLE_KEY], buckets, head_outputs, weights
    )
    return head_outputs


def run_layer(
    checkpoint: Checkpoint, arrays: LayerArrays, run_linear: LinearRunner, states: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return the next hidden states of concatenated posts, calling `run_linear` for each linear layer."""
    head_outputs = _compute_attention(checkpoint, arrays, run_linear("qkv", states), offsets)
    attention_output = run_linear("merge", head_outputs)
    transformer.add_and_normalize(attention_output, states, arrays["merge_norm"], checkpoint.epsilon)
    intermediate_states = run_linear("widen", attention_output)
    transformer.apply_gelu(intermediate_states)
    layer_output = run_linear("narrow", intermediate_states)
    transformer.add_and_normalize(layer_output, attention_output, arrays["narrow_norm"], checkpoint.epsilon)
    return layer_output


def quantize_layer(
    checkpoint: Checkpoint, layer_index: int, calibration_states: np.ndarray, offsets: np.ndarray
) -> tuple[LayerArrays, np.ndarray]:
    """Quantize a layer on `calibration_states`. Return its arrays, and its output for calibrating the next layer."""
    prefix = f"encoder.layer.{layer_index}."
    arrays = {
        _POSITION_TABLE_KEY: checkpoint.compute_position_table(layer_index),
        "merge_norm": np.stack(checkpoint.read_weight_and_bias(prefix + "attention.output.LayerNorm")),
        "narrow_norm": np.stack(checkpoint.read_weight_and_bias(prefix + "output.LayerNorm")),
    }

    def quantize_and_run_linear(linear_name: str, inputs: np.ndarray) -> np.ndarray:
        module_names = [prefix + name for name in LINEAR_WEIGHT_NAMES[linear_name]]
        weight, bias = checkpoint.read_weight_and_bias(*module_names)
        parameters = quantize_linear(weight, bias, inputs)
        arrays.update(build_parameter_dict(linear_name, parameters))
        linear = QuantizedLinear(parameters)
        linear.pack_weight()
        return linear(inputs)

    return arrays, run_layer(checkpoint, arrays, quantize_and_run_linear, calibration_states, offsets)


class Layer:
    """A quantized layer, built from the arrays that `quantize_layer` returned."""

    def __init__(self, checkpoint: Checkpoint, arrays: LayerArrays) -> None:
        self.checkpoint = checkpoint
        self._linear_by_name = {name: load_linear(arrays, name) for name in LINEAR_WEIGHT_NAMES}
        self.arrays = {key: array for key, array in arrays.items() if "." not in key}

    def pack_weights(self) -> None:
        """Pack each linear layer's weight, and copy the other arrays, so that a memory-mapped file can close."""
        for linear in self._linear_by_name.values():
            linear.pack_weight()
        self.arrays = {key: array.copy() for key, array in self.arrays.items()}

    def run_linear(self, linear_name: str, inputs: np.ndarray) -> np.ndarray:
        """Apply the linear layer `linear_name`, a key of `LINEAR_WEIGHT_NAMES`."""
        return self._linear_by_name[linear_name](inputs)

    def compute_attention_weights(self, qkv: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the (head_count, token_count, max_length) weights that each query gives the keys of its post."""
        weights = np.zeros((self.checkpoint.head_count, len(qkv), np.diff(offsets).max()), np.float32)
        _compute_attention(self.checkpoint, self.arrays, qkv, offsets, weights)
        return weights

    def __call__(self, states: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the next hidden states of concatenated posts."""
        return run_layer(self.checkpoint, self.arrays, self.run_linear, states, offsets)
