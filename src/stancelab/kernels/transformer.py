"""Numba kernels for the operations of a transformer layer other than attention and matrix multiplications.

Arrays have one row per token, with no padding.
"""

import numpy as np
from numpy import float32, ndarray

from stancelab.kernels.simd import (
    SIMD_WIDTH,
    approximate_exp,
    broadcast,
    fma,
    jit_kernel,
    load,
    reduce_max,
    reduce_sum,
    store,
)

# Quantized values are unsigned, and this one represents 0.
ZERO_POINT = 128
_MAX_HADAMARD_SIZE = 16


@jit_kernel
def get_hadamard_size(channel_count: int) -> int:
    """Return the size of the Hadamard transform that `quantize_rows` applies, which is a power of two."""
    vector_count = channel_count // SIMD_WIDTH
    lowest_set_bit = vector_count & -vector_count
    return min(_MAX_HADAMARD_SIZE, lowest_set_bit)


@jit_kernel
def quantize_rows(
    inputs: ndarray, channel_means: ndarray, channel_scales: ndarray, max_level: int, output: ndarray, scales: ndarray
) -> None:
    """Quantize each row of `H ((inputs - channel_means) * channel_scales)` to `ZERO_POINT` ± `max_level`.

    The integers are written to `output`, and each row's quantization scale to `scales`. H is a Hadamard matrix: it
    distributes an outlier over several channels, which allows a smaller scale. The channels are then permuted, which
    changes no dot product of two such rows.
    """
    channel_count = inputs.shape[1]
    hadamard_size = get_hadamard_size(channel_count)
    buffer = np.empty((1, channel_count), float32)
    levels = np.empty(channel_count, np.uint8)
    level_pairs = levels.view(np.uint16).reshape(-1, hadamard_size, SIMD_WIDTH // 2)
    output_pairs = output.view(np.uint16).reshape(len(output), -1, SIMD_WIDTH // 2, hadamard_size)
    for row_index in range(len(inputs)):
        for channel in range(0, channel_count, SIMD_WIDTH):
            centered_values = load(inputs, row_index, channel) - load(channel_means, 0, channel)
            store(buffer, 0, channel, centered_values * load(channel_scales, 0, channel))
        stride = SIMD_WIDTH
        while stride < SIMD_WIDTH * hadamard_size:
            for block_start in range(0, channel_count, 2 * stride):
                for channel in range(block_start, block_start + stride, SIMD_WIDTH):
                    left = load(buffer, 0, channel)
                    right = load(buffer, 0, channel + stride)
                    store(buffer, 0, channel, left + right)
                    store(buffer, 0, channel + stride, left - right)
            stride *= 2
        maximum = broadcast(1e-12)
        minimum = broadcast(0)
        for channel in range(0, channel_count, SIMD_WIDTH):
            maximum = max(maximum, load(buffer, 0, channel))
            minimum = min(minimum, load(buffer, 0, channel))
        scales[row_index] = reduce_max(max(maximum, broadcast(0) - minimum)) / float32(max_level)
        inverse_scale = float32(1) / scales[row_index]
        for channel in range(channel_count):
            levels[channel] = np.int32(buffer[0, channel] * inverse_scale + float32(ZERO_POINT + 0.5))
        # The transpose spreads an outlier over the 16-bit lanes of `Avx2Matmul`, so that they rarely overflow.
        for block in range(len(level_pairs)):
            for pair in range(SIMD_WIDTH // 2):
                for index in range(hadamard_size):
                    output_pairs[row_index, block, pair, index] = level_pairs[block, index, pair]


@jit_kernel
def dequantize_rows(sums: ndarray, row_scales: ndarray, output_parameters: ndarray) -> None:
    """Convert `sums`, the result of an integer matrix multiplication, to real values in place.

    The three rows of `output_parameters` are each output channel's zero point, weight scale and bias.
    """
    for row_index in range(len(row_scales)):
        row_scale = broadcast(row_scales[row_index])
        for channel in range(0, sums.shape[1], SIMD_WIDTH):
            signed_sum = load(sums, row_index, channel) - load(output_parameters, 0, channel)
            scale = row_scale * load(output_parameters, 1, channel)
            store(sums, row_index, channel, fma(signed_sum, scale, load(output_parameters, 2, channel)))


@jit_kernel
def apply_gelu(activations: ndarray) -> None:
    """Apply GELU in place, in its tanh approximation, which is within 0.0005 of the exact function."""
    for row_index in range(len(activations)):
        for channel in range(0, activations.shape[1], SIMD_WIDTH):
            value = load(activations, row_index, channel)
            exponent = value * fma(value * value, broadcast(-0.0713548), broadcast(-1.5957691))
            store(activations, row_index, channel, value / (broadcast(1) + approximate_exp(exponent)))


@jit_kernel
def add_and_normalize(states: ndarray, residual: ndarray, norm_parameters: ndarray, epsilon: float) -> None:
    """Replace `states` by LayerNorm(states + residual). The rows of `norm_parameters` are the weight and the bias."""
    channel_count = states.shape[1]
    for row_index in range(len(states)):
        sums = broadcast(0)
        for channel in range(0, channel_count, SIMD_WIDTH):
            store(states, row_index, channel, load(states, row_index, channel) + load(residual, row_index, channel))
            sums = sums + load(states, row_index, channel)
        mean = broadcast(reduce_sum(sums) / float32(channel_count))
        squared_sums = broadcast(0)
        for channel in range(0, channel_count, SIMD_WIDTH):
            centered_values = load(states, row_index, channel) - mean
            squared_sums = fma(centered_values, centered_values, squared_sums)
        inverse_std = broadcast(1 / np.sqrt(reduce_sum(squared_sums) / channel_count + epsilon))
        for channel in range(0, channel_count, SIMD_WIDTH):
            normalized_values = (load(states, row_index, channel) - mean) * inverse_std
            weight = load(norm_parameters, 0, channel)
            bias = load(norm_parameters, 1, channel)
            store(states, row_index, channel, fma(normalized_values, weight, bias))


@jit_kernel
def scatter_add_rows(inputs: ndarray, output_row_indices: ndarray, output: ndarray) -> None:
    """Add each row of `inputs` to the row of `output` at its entry in `output_row_indices`, unless that is negative."""
    for row_index in range(len(inputs)):
        output_row_index = output_row_indices[row_index]
        if output_row_index >= 0:
            for channel in range(0, inputs.shape[1], SIMD_WIDTH):
                store(
                    output,
                    output_row_index,
                    channel,
                    load(output, output_row_index, channel) + load(inputs, row_index, channel),
                )
