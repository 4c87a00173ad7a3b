"""The Numba kernel for self-attention. Arrays have one row per token, with no padding."""

from typing import Any

import numpy as np
from numpy import float32, ndarray

from stancelab.kernels.simd import (
    SIMD_WIDTH,
    approximate_exp,
    broadcast,
    fma,
    jit_inline,
    jit_kernel,
    load,
    reduce_max,
    reduce_sum,
    store,
)

# This many queries are scored against each vector of keys in turn, so that its position terms stay in the CPU cache.
_QUERY_CHUNK_SIZE = 32


@jit_inline
def _gather_transposed(source: ndarray, row_indices: ndarray, column_offset: int, output: ndarray) -> None:
    """Write the transpose of `source[row_indices, column_offset : column_offset + len(output)]` to `output`."""
    for index in range(len(row_indices)):
        for channel in range(len(output)):
            output[channel, index] = source[row_indices[index], column_offset + channel]


@jit_inline
def _apply_softmax(scores: ndarray, row_index: int, length: int, scale: float) -> None:
    """Replace `scores[row_index, :length]` by the softmax of its product with `scale`."""
    padded_length = length + -length % SIMD_WIDTH
    scores[row_index, length:padded_length] = -np.inf
    maximum = load(scores, row_index, 0)
    for column in range(SIMD_WIDTH, padded_length, SIMD_WIDTH):
        maximum = max(maximum, load(scores, row_index, column))
    maximum = broadcast(reduce_max(maximum))
    for column in range(0, padded_length, SIMD_WIDTH):
        exponents = (load(scores, row_index, column) - maximum) * broadcast(scale)
        store(scores, row_index, column, approximate_exp(exponents))
    scores[row_index, length:padded_length] = 0
    sums = broadcast(0)
    for column in range(0, padded_length, SIMD_WIDTH):
        sums = sums + load(scores, row_index, column)
    inverse_sum = broadcast(float32(1) / reduce_sum(sums))
    for column in range(0, padded_length, SIMD_WIDTH):
        store(scores, row_index, column, load(scores, row_index, column) * inverse_sum)


@jit_inline
def _add_disentangled_terms(
    score: Any, query: float32, key: Any, position_keys: ndarray, position_queries: ndarray, channel: int, column: int
) -> Any:
    """Add one channel of DeBERTa's content-to-content, content-to-position and position-to-content terms to `score`."""
    score = fma(broadcast(query), key + load(position_keys, channel, column), score)
    return fma(key, load(position_queries, channel, column), score)


@jit_inline
def _score_block(queries: ndarray, row: int, keys: ndarray, key_position: int, positions: Any, column: int) -> Any:
    """Return the scores of four `queries` from `row` for the keys from `key_position`, as four vectors.

    `positions` is the position bias, keys and queries by distance. `column` is the first query's column in them.
    """
    position_bias, position_keys, position_queries = positions
    score0 = load(position_bias, 0, column)
    score1 = load(position_bias, 0, column - 1)
    score2 = load(position_bias, 0, column - 2)
    score3 = load(position_bias, 0, column - 3)
    for channel in range(len(keys)):
        key = load(keys, channel, key_position)
        # With unsigned indices, Numba omits its check for negative ones.
        query0 = queries[np.uint64(row), channel]
        query1 = queries[np.uint64(row + 1), channel]
        query2 = queries[np.uint64(row + 2), channel]
        query3 = queries[np.uint64(row + 3), channel]
        if len(position_keys):
            score0 = _add_disentangled_terms(score0, query0, key, position_keys, position_queries, channel, column)
            score1 = _add_disentangled_terms(score1, query1, key, position_keys, position_queries, channel, column - 1)
            score2 = _add_disentangled_terms(score2, query2, key, position_keys, position_queries, channel, column - 2)
            score3 = _add_disentangled_terms(score3, query3, key, position_keys, position_queries, channel, column - 3)
        else:
            score0 = fma(broadcast(query0), key, score0)
            score1 = fma(broadcast(query1), key, score1)
            score2 = fma(broadcast(query2), key, score2)
            score3 = fma(broadcast(query3), key, score3)
    return score0, score1, score2, score3


@jit_inline
def _sum_weighted_values(weights: ndarray, row: int, values: ndarray, length: int, column: int) -> Any:
    """Return four rows of `weights` from `row` times `values[:length, column : column + SIMD_WIDTH]`, as vectors."""
    sum0 = sum1 = sum2 = sum3 = broadcast(0)
    for position in range(length):
        value = load(values, position, column)
        sum0 = fma(broadcast(weights[np.uint64(row), position]), value, sum0)
        sum1 = fma(broadcast(weights[np.uint64(row + 1), position]), value, sum1)
        sum2 = fma(broadcast(weights[np.uint64(row + 2), position]), value, sum2)
        sum3 = fma(broadcast(weights[np.uint64(row + 3), position]), value, sum3)
    return sum0, sum1, sum2, sum3


@jit_inline
def _store_block(array: ndarray, row: int, end_row: int, column: int, vectors: Any) -> None:
    """Store four `vectors` in the rows of `array` from `row`, except those from `end_row` on."""
    for index in range(4):
        if row + index < end_row:
            store(array, row + index, column, vectors[index])


@jit_inline
def _copy_rows(source: ndarray, start: int, end: int, column_offset: int, output: ndarray) -> None:
    """Copy `source[start:end]`, from `column_offset` on, to the first rows of `output`.

    The rows of `source` are a multiple of 512 bytes apart, so one head's columns would evict each other from the cache.
    """
    for row in range(start, end):
        for column in range(0, output.shape[1], SIMD_WIDTH):
            store(output, row - start, column, load(source, row, column_offset + column))


@jit_kernel
def compute_attention(
    qkv: ndarray,
    offsets: ndarray,
    head_count: int,
    position_table: ndarray,
    buckets: ndarray,
    output: ndarray,
    weights: ndarray,
) -> None:
    """Compute self-attention within each input, in blocks of four queries that share each load of a key or a value.

    Args:
        qkv: The concatenated queries, keys and values, of shape (token_count, 3 * hidden_size).
        offsets: The first row of each input, followed by `token_count`.
        head_count: The number of attention heads.
        position_table: One row per relative position bucket: a query and a key (DeBERTa), a bias for each head (MPNet),
            or no columns.
        buckets: The row of `position_table` for each distance from query to key, with distance 0 in the middle.
        output: The array of shape (token_count, hidden_size) that receives the result.
        weights: An array of shape (head_count, token_count, max_length) that receives each query's attention weights,
            or an empty one.
    """
    hidden_size = output.shape[1]
    head_size = hidden_size // head_count
    max_distance = len(buckets) // 2
    is_disentangled = position_table.shape[1] == 2 * hidden_size
    scale = 1 / np.sqrt(3 * head_size if is_disentangled else head_size)
    queries = np.zeros((_QUERY_CHUNK_SIZE, head_size), float32)
    keys = np.zeros((head_size, max_distance + SIMD_WIDTH), float32)
    values = np.empty((max_distance, head_size), float32)
    scores = np.zeros((_QUERY_CHUNK_SIZE, max_distance + SIMD_WIDTH), float32)
    # An input's last block may have up to three queries too many, which read the columns of this padding.
    padded_buckets = np.concatenate((buckets[:1].repeat(3), buckets))
    column_count = len(padded_buckets) + SIMD_WIDTH
    position_queries, position_keys = np.zeros((2, head_size if is_disentangled else 0, column_count), float32)
    position_bias = np.zeros((1, column_count), float32)
    positions = (position_bias, position_keys, position_queries)
    token_indices = np.arange(len(qkv))
    for head_index in range(head_count):
        query_offset = head_index * head_size
        key_offset = hidden_size + query_offset
        if is_disentangled:
            _gather_transposed(position_table, padded_buckets, query_offset, position_queries)
            _gather_transposed(position_table, padded_buckets, key_offset, position_keys)
        elif position_table.shape[1]:
            _gather_transposed(position_table, padded_buckets, head_index, position_bias)
        for input_index in range(len(offsets) - 1):
            start = offsets[input_index]
            end = offsets[input_index + 1]
            length = end - start
            _gather_transposed(qkv, token_indices[start:end], key_offset, keys)
            _copy_rows(qkv, start, end, hidden_size + key_offset, values)
            for chunk_start in range(start, end, _QUERY_CHUNK_SIZE):
                query_count = min(_QUERY_CHUNK_SIZE, end - chunk_start)
                _copy_rows(qkv, chunk_start, chunk_start + query_count, query_offset, queries)
                for key_position in range(0, length, SIMD_WIDTH):
                    for row in range(0, query_count, 4):
                        distance = start + key_position - chunk_start - row
                        block = _score_block(queries, row, keys, key_position, positions, 3 + max_distance + distance)
                        _store_block(scores, row, query_count, key_position, block)
                for row in range(query_count):
                    _apply_softmax(scores, row, length, scale)
                    if weights.size:
                        for key_position in range(length):
                            weights[head_index, chunk_start + row, key_position] = scores[row, key_position]
                for row in range(0, query_count, 4):
                    for channel in range(0, head_size, SIMD_WIDTH):
                        block = _sum_weighted_values(scores, row, values, length, channel)
                        _store_block(output, chunk_start + row, end, query_offset + channel, block)
