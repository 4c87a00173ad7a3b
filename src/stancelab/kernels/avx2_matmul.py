"""Exact int8 matrix multiplication for processors with AVX2 but no 8-bit dot product instruction.

There, oneDNN spends a second multiplication on widening each pair of products to 32 bits. This kernel widens once for
each block of channels. A 16-bit sum can then overflow, so each output row is verified with Freivalds' algorithm, and
the few that fail are computed again with a block of one step, which cannot overflow.
"""

from functools import cache

import numpy as np
from numba.core import codegen, config
from numpy import ndarray

from stancelab.kernels.avx2_tile import LANE_COUNT, STEP_SIZE, TILE_COLUMN_COUNT, TILE_ROW_COUNT, multiply_tile
from stancelab.kernels.simd import jit_kernel
from stancelab.kernels.transformer import ZERO_POINT

# The number of input channels that are summed in 16 bits.
_BLOCK_SIZE = 16 * STEP_SIZE
# The size of the weights that all inputs multiply at a time, so that they stay in the level 2 cache.
_WEIGHT_BYTES_PER_PASS = 1 << 17


@cache
def _get_cpu_features() -> list[str]:
    # Numba sets this attribute from $NUMBA_CPU_FEATURES at run time.
    features: str | None = config.CPU_FEATURES  # type: ignore[attr-defined]
    if features is None:
        features = codegen.get_host_cpu_features()
    return features.split(",")


def is_supported() -> bool:
    """Return whether Numba compiles for a processor with AVX2."""
    return "+avx2" in _get_cpu_features()


def is_preferred() -> bool:
    """Return whether this kernel should replace oneDNN's, which can use wider registers and dot products."""
    return is_supported() and {"+avx512bw", "+avxvnni"}.isdisjoint(_get_cpu_features())


@jit_kernel
def _summarize_weight(weight: ndarray, coefficients: ndarray, lane_sums: ndarray, checksums: ndarray) -> None:
    """Add the weights in each lane of each block to `lane_sums`, and `coefficients @ weight` to `checksums`."""
    step_sums = np.empty(STEP_SIZE, np.int16)
    for column in range(len(weight)):
        weights = weight[column]
        coefficient = coefficients[column]
        for channel in range(len(weights)):
            checksums[channel] += coefficient * weights[channel]
        for block_index in range(lane_sums.shape[1]):
            step_sums[:] = 0
            block = weights[block_index * _BLOCK_SIZE : (block_index + 1) * _BLOCK_SIZE]
            for step_weights in block.reshape(-1, STEP_SIZE):
                for index in range(STEP_SIZE):
                    step_sums[index] += step_weights[index]
            for lane in range(LANE_COUNT):
                lane_sums[column, block_index, lane] = step_sums[2 * lane] + step_sums[2 * lane + 1]


@jit_kernel
def _multiply_tiles(inputs: ndarray, weight: ndarray, initial_sums: ndarray, block_size: int) -> ndarray:
    """Return the int32 matrix of all tiles, as `multiply_tile` defines them."""
    column_count, channel_count = weight.shape
    output = np.empty((len(inputs) + -len(inputs) % TILE_ROW_COUNT, column_count), np.int32)
    # Besides the padding, this copy gives aligned rows in C order.
    padded_inputs = np.zeros((len(output), channel_count), np.uint8)
    for row in range(len(inputs)):
        for channel in range(inputs.shape[1]):
            padded_inputs[row, channel] = inputs[row, channel]
    columns_per_pass = TILE_COLUMN_COUNT * (1 + _WEIGHT_BYTES_PER_PASS // (TILE_COLUMN_COUNT * channel_count))
    for start in range(0, column_count, columns_per_pass):
        for row in range(0, len(output), TILE_ROW_COUNT):
            for column in range(start, min(start + columns_per_pass, column_count), TILE_COLUMN_COUNT):
                multiply_tile(padded_inputs, weight, initial_sums, output, row, column, block_size)
    return output[: len(inputs)]


@jit_kernel
def _verify_and_convert(
    inputs: ndarray, sums: ndarray, zero_points: ndarray, coefficients: ndarray, checksums: ndarray
) -> tuple[ndarray, ndarray]:
    """Return `sums + zero_points` in fp32, and a mask of the rows whose checksum shows an overflow."""
    output = np.empty(sums.shape, np.float32)
    has_overflow = np.empty(len(sums), np.bool_)
    for row in range(len(sums)):
        difference = 0
        for column in range(sums.shape[1]):
            value = np.int32(sums[row, column] + zero_points[column])
            output[row, column] = value
            difference += value * coefficients[column]
        for channel in range(inputs.shape[1]):
            difference -= inputs[row, channel] * checksums[channel]
        has_overflow[row] = difference != 0
    return output, has_overflow


class Avx2Matmul:
    """A function that computes `inputs @ weight.T` exactly, from uint8 and int8 to fp32. It does not copy the weight.

    The weight must have 7-bit values and an even row count. It is fastest for inputs that center on `ZERO_POINT`.
    """

    def __init__(self, weight: ndarray) -> None:
        padding_count = -weight.shape[1] % STEP_SIZE
        self._weight = np.ascontiguousarray(np.pad(weight, [(0, 0), (0, padding_count)]) if padding_count else weight)
        column_count, channel_count = self._weight.shape
        # Overflows in a row cancel out with a probability of 2⁻³¹. A single overflow never does.
        self._coefficients = np.random.default_rng(0).integers(1, 2**31, column_count, np.int32)
        self._checksums = np.zeros(channel_count, np.int64)
        lane_sums = np.empty((column_count, -(-channel_count // _BLOCK_SIZE), LANE_COUNT), np.int16)
        _summarize_weight(self._weight, self._coefficients, lane_sums, self._checksums)
        # These cancel the inputs' zero point modulo 2¹⁶, so only the sum of the signed products must fit a lane.
        self._initial_sums = lane_sums * np.int16(-ZERO_POINT)
        self._zero_points = ZERO_POINT * lane_sums.sum((1, 2), np.int32)

    def __call__(self, inputs: ndarray) -> ndarray:
        """Map uint8 `inputs` of shape (row_count, input_size) to fp32 sums of shape (row_count, output_size)."""
        sums = _multiply_tiles(inputs, self._weight, self._initial_sums, _BLOCK_SIZE)
        output: ndarray
        output, has_overflow = _verify_and_convert(inputs, sums, self._zero_points, self._coefficients, self._checksums)
        if has_overflow.any():
            output[has_overflow] = self._multiply_without_overflow(inputs[has_overflow])
        return output

    def _multiply_without_overflow(self, inputs: ndarray) -> ndarray:
        column_count, channel_count = self._weight.shape
        initial_sums = np.broadcast_to(np.zeros(LANE_COUNT, np.int16), (column_count, channel_count, LANE_COUNT))
        sums: ndarray = _multiply_tiles(inputs, self._weight, initial_sums, STEP_SIZE)
        return sums
