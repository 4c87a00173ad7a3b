"""Numba kernels for one LSTM time step in one direction (the paper's Equation 2), and for its gradient.

As tensor operations, a step makes about thirty passes over small arrays, which cost more than its matrix
multiplication. These kernels make one pass, over `SIMD_WIDTH` hidden units at a time. bf16 arrays are passed as uint16
views.

`saved_gates`, `saved_cells` and `states` have one row per token. The posts of a time step occupy consecutive rows,
starting at `row_offset`. The gates are in PyTorch's order: input, forget, candidate, output.
"""

# Numba inlines a closure in the iteration that defines it, so it may read loop variables.
# ruff: noqa: B023

from typing import Any, NamedTuple

from numpy import ndarray

from stancelab.kernels.simd import (
    SIMD_WIDTH,
    broadcast,
    fma,
    jit_inline,
    jit_kernel,
    load_lanes,
    prefetch,
    reduce_sum,
    store_lanes,
)


class SavedArrays(NamedTuple):
    """One direction's inputs, and the activations that its forward pass saves for the backward pass."""

    projection_row_indices: ndarray  # (max_length, batch_size): each token's row in the input projections
    pooling_weights: ndarray  # (max_length, batch_size): each hidden state's weight in the pooled sum
    gates: ndarray  # Empty if no gradient is required
    cells: ndarray  # The previous cell state, followed by the tanh of the new one


class ForwardArrays(NamedTuple):
    """The arrays that only one direction's forward pass uses."""

    projections: ndarray
    bias: ndarray  # One row per post, or one row for all posts
    cell: ndarray
    states: ndarray
    pooled_states: ndarray


class GradientArrays(NamedTuple):
    """The gradients of one direction's arrays of the same names."""

    projections: ndarray
    bias: ndarray
    cell: ndarray
    pooled_states: ndarray
    pooling_weights: ndarray


@jit_inline
def _approximate_tanh(half_x: Any) -> Any:
    """Approximate tanh(2 * half_x) to 2e-7, from a Padé approximant of tanh(half_x)."""
    # In this argument order, a NaN propagates.
    half_x = min(broadcast(5), max(broadcast(-5), half_x))
    square = half_x * half_x
    numerator = half_x * fma(square, fma(square, square + broadcast(378), broadcast(17325)), broadcast(135135))
    denominator = fma(
        square, fma(square, fma(square, broadcast(28), broadcast(3150)), broadcast(62370)), broadcast(135135)
    )
    return (numerator + numerator) * denominator / fma(numerator, numerator, denominator * denominator)


@jit_inline
def _tanh(x: Any) -> Any:
    return _approximate_tanh(broadcast(0.5) * x)


@jit_inline
def _sigmoid(x: Any) -> Any:
    return fma(broadcast(0.5), _approximate_tanh(broadcast(0.25) * x), broadcast(0.5))


@jit_inline
def _add_lanes(array: ndarray, row_index: int, column_index: int, lane_count: int, addend: Any) -> None:
    total = load_lanes(array, row_index, column_index, lane_count) + addend
    store_lanes(array, row_index, column_index, lane_count, total)


@jit_kernel
def run_forward_step(
    step: int,
    batch_size: int,
    row_offset: int,
    next_row_offset: int,
    state_projections: ndarray,
    saved_arrays: SavedArrays,
    forward_arrays: ForwardArrays,
) -> None:
    """Update `cell` and `pooled_states` for the first `batch_size` posts, and write the next step's `states`."""
    projection_row_indices, pooling_weights, saved_gates, saved_cells = saved_arrays
    projections, bias, cell, states, pooled_states = forward_arrays
    hidden_size = cell.shape[1]
    for post_index in range(batch_size):
        projection_index = projection_row_indices[step, post_index]
        next_projection_index = projection_row_indices[step, min(post_index + 1, batch_size - 1)]
        pooling_weight = broadcast(pooling_weights[step, post_index])
        bias_index = min(post_index, len(bias) - 1)
        row_index = row_offset + post_index
        next_row_index = next_row_offset + post_index
        for unit_index in range(0, hidden_size, SIMD_WIDTH):
            lane_count = hidden_size - unit_index

            def load_preactivation(gate_index: int) -> Any:
                column_index = gate_index * hidden_size + unit_index
                prefetch(projections, next_projection_index, column_index)
                return (
                    load_lanes(projections, projection_index, column_index, lane_count)
                    + load_lanes(state_projections, post_index, column_index, lane_count)
                    + load_lanes(bias, bias_index, column_index, lane_count)
                )

            input_gate = _sigmoid(load_preactivation(0))
            forget_gate = _sigmoid(load_preactivation(1))
            candidate = _tanh(load_preactivation(2))
            output_gate = _sigmoid(load_preactivation(3))
            previous_cell = load_lanes(cell, post_index, unit_index, lane_count)
            new_cell = fma(forget_gate, previous_cell, input_gate * candidate)
            cell_tanh = _tanh(new_cell)
            hidden_state = output_gate * cell_tanh
            store_lanes(cell, post_index, unit_index, lane_count, new_cell)
            store_lanes(states, next_row_index, unit_index, lane_count, hidden_state)
            _add_lanes(pooled_states, post_index, unit_index, lane_count, pooling_weight * hidden_state)
            # With peepholes, a row of `states` is the hidden state followed by the cell state.
            if states.shape[1] > hidden_size:
                store_lanes(states, next_row_index, hidden_size + unit_index, lane_count, new_cell)
            if len(saved_gates):
                for gate_index, gate in enumerate((input_gate, forget_gate, candidate, output_gate)):
                    store_lanes(saved_gates, row_index, gate_index * hidden_size + unit_index, lane_count, gate)
                store_lanes(saved_cells, row_index, unit_index, lane_count, previous_cell)
                store_lanes(saved_cells, row_index, hidden_size + unit_index, lane_count, cell_tanh)


@jit_kernel
def run_backward_step(
    step: int,
    batch_size: int,
    next_batch_size: int,
    row_offset: int,
    has_peepholes: bool,
    grad_states: ndarray,
    saved_arrays: SavedArrays,
    gradients: GradientArrays,
) -> None:
    """Accumulate one step's `gradients`, and overwrite its saved gates with the gradients of their pre-activations.

    `grad_states` comes from the next time step, and has a row for each of that step's `next_batch_size` posts.
    """
    projection_row_indices, pooling_weights, saved_gates, saved_cells = saved_arrays
    grad_projections, grad_bias, grad_cell, grad_pooled_states, grad_pooling_weights = gradients
    hidden_size = grad_cell.shape[1]
    one = broadcast(1)
    for post_index in range(batch_size):
        projection_index = projection_row_indices[step, post_index]
        next_projection_index = projection_row_indices[step, min(post_index + 1, batch_size - 1)]
        pooling_weight = broadcast(pooling_weights[step, post_index])
        bias_index = min(post_index, len(grad_bias) - 1)
        row_index = row_offset + post_index
        grad_pooling_weight = broadcast(0)
        for unit_index in range(0, hidden_size, SIMD_WIDTH):
            lane_count = hidden_size - unit_index
            input_gate = load_lanes(saved_gates, row_index, unit_index, lane_count)
            forget_gate = load_lanes(saved_gates, row_index, hidden_size + unit_index, lane_count)
            candidate = load_lanes(saved_gates, row_index, 2 * hidden_size + unit_index, lane_count)
            output_gate = load_lanes(saved_gates, row_index, 3 * hidden_size + unit_index, lane_count)
            previous_cell = load_lanes(saved_cells, row_index, unit_index, lane_count)
            cell_tanh = load_lanes(saved_cells, row_index, hidden_size + unit_index, lane_count)
            grad_pooled_state = load_lanes(grad_pooled_states, post_index, unit_index, lane_count)
            grad_pooling_weight = fma(output_gate * cell_tanh, grad_pooled_state, grad_pooling_weight)
            grad_hidden = pooling_weight * grad_pooled_state
            grad_new_cell = load_lanes(grad_cell, post_index, unit_index, lane_count)
            if post_index < next_batch_size:
                grad_hidden = grad_hidden + load_lanes(grad_states, post_index, unit_index, lane_count)
                if has_peepholes:
                    grad_peephole = load_lanes(grad_states, post_index, hidden_size + unit_index, lane_count)
                    grad_new_cell = grad_new_cell + grad_peephole
            grad_new_cell = fma(grad_hidden * output_gate, one - cell_tanh * cell_tanh, grad_new_cell)
            store_lanes(grad_cell, post_index, unit_index, lane_count, grad_new_cell * forget_gate)
            grad_gates = (
                grad_new_cell * candidate * input_gate * (one - input_gate),
                grad_new_cell * previous_cell * forget_gate * (one - forget_gate),
                grad_new_cell * input_gate * (one - candidate * candidate),
                grad_hidden * cell_tanh * output_gate * (one - output_gate),
            )
            for gate_index, grad_gate in enumerate(grad_gates):
                column_index = gate_index * hidden_size + unit_index
                prefetch(grad_projections, next_projection_index, column_index)
                store_lanes(saved_gates, row_index, column_index, lane_count, grad_gate)
                _add_lanes(grad_projections, projection_index, column_index, lane_count, grad_gate)
                _add_lanes(grad_bias, bias_index, column_index, lane_count, grad_gate)
        grad_pooling_weights[step, post_index] = reduce_sum(grad_pooling_weight)
