"""The LSTM's recurrence and pooling on a CPU, as an autograd function.

Unlike nn.LSTM, it skips padding, takes a precomputed input projection for each distinct word, and supports peepholes.
The first dimension of a tensor is the direction. Posts are sorted by descending length, so the posts of each time step
are a prefix of those of the previous step.
"""

import threading
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from stancelab.kernels import lstm_cell
from stancelab.kernels.onednn import multiply_for_training, round_up_row_count
from stancelab.kernels.simd import SIMD_WIDTH, broadcast, fma, jit_kernel, load, store

# The accumulators of this many rows just fit in AVX2's registers.
ROW_BLOCK_SIZE = 6
# This many input rows stay in the CPU cache while each panel multiplies them.
_ROW_CHUNK_SIZE = 10 * ROW_BLOCK_SIZE

# Takes a row offset and a row count. Returns one array per direction, whose first rows are those input rows times that
# direction's matrix.
RowMultiplier = Callable[[int, int], list[ndarray]]


def pack_panels(matrix: ndarray) -> ndarray:
    """Pack the columns of `matrix` into zero-padded panels, of shape (panel_count, row_count, SIMD_WIDTH)."""
    row_count, column_count = matrix.shape
    full_panel_count, remainder = divmod(column_count, SIMD_WIDTH)
    panels = np.zeros((full_panel_count + bool(remainder), row_count, SIMD_WIDTH), np.float32)
    full_columns, last_columns = np.hsplit(matrix, [column_count - remainder])
    panels[:full_panel_count] = full_columns.reshape(row_count, full_panel_count, SIMD_WIDTH).swapaxes(0, 1)
    panels[-1, :, :remainder] = last_columns
    return panels


@jit_kernel
def multiply_packed(inputs: ndarray, row_offset: int, row_count: int, panels: ndarray, output: ndarray) -> None:
    """Multiply `row_count` rows of `inputs`, starting at `row_offset`, by the matrix that is packed in `panels`.

    The shape of `output` must be padded to multiples of (ROW_BLOCK_SIZE, SIMD_WIDTH).
    """
    last_row_index = row_offset + row_count - 1
    panel_count, input_size, _ = panels.shape
    # The loops create no array views, whose reference counting would take a fifth of the time.
    panel_rows = panels.reshape(-1, SIMD_WIDTH)
    for chunk_start in range(0, row_count, _ROW_CHUNK_SIZE):
        for panel_index in range(panel_count):
            panel_offset = panel_index * input_size
            for output_row_index in range(chunk_start, min(chunk_start + _ROW_CHUNK_SIZE, row_count), ROW_BLOCK_SIZE):
                # The block is unrolled so that each accumulator stays in registers.
                row0 = row_offset + output_row_index
                row1 = min(row0 + 1, last_row_index)
                row2 = min(row0 + 2, last_row_index)
                row3 = min(row0 + 3, last_row_index)
                row4 = min(row0 + 4, last_row_index)
                row5 = min(row0 + 5, last_row_index)
                sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = broadcast(0)
                if row1 == last_row_index:
                    # A batch of 50 ends with two rows, and the last steps of a batch have only its longest posts.
                    for inner_index in range(input_size):
                        panel_row = load(panel_rows, panel_offset + inner_index, 0)
                        sum0 = fma(broadcast(inputs[row0, inner_index]), panel_row, sum0)
                        sum1 = fma(broadcast(inputs[row1, inner_index]), panel_row, sum1)
                else:
                    for inner_index in range(input_size):
                        panel_row = load(panel_rows, panel_offset + inner_index, 0)
                        sum0 = fma(broadcast(inputs[row0, inner_index]), panel_row, sum0)
                        sum1 = fma(broadcast(inputs[row1, inner_index]), panel_row, sum1)
                        sum2 = fma(broadcast(inputs[row2, inner_index]), panel_row, sum2)
                        sum3 = fma(broadcast(inputs[row3, inner_index]), panel_row, sum3)
                        sum4 = fma(broadcast(inputs[row4, inner_index]), panel_row, sum4)
                        sum5 = fma(broadcast(inputs[row5, inner_index]), panel_row, sum5)
                for block_offset, row_sum in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
                    store(output, output_row_index + block_offset, panel_index * SIMD_WIDTH, row_sum)


def _view_as_array(tensor: Tensor) -> ndarray:
    """Return a NumPy view of `tensor`, with bf16 reinterpreted as uint16."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    return tensor.numpy()


def _split_by_direction(*tensors: Tensor) -> list[tuple[ndarray, ...]]:
    """Return, for each direction, its slice of each of `tensors`."""
    arrays = [_view_as_array(tensor.detach().contiguous()) for tensor in tensors]
    return list(zip(*arrays, strict=True))


@lru_cache(maxsize=256)
def _get_bf16_buffers(
    direction_count: int, row_count: int, input_size: int, output_size: int, thread_id: int
) -> tuple[Tensor, Tensor, ndarray, list[ndarray]]:
    """Return a thread's input and output tensors for `torch.bmm`, and their NumPy views.

    They are cached because allocation is a significant cost at this size.
    """
    with torch.inference_mode(False):
        input_buffer = torch.zeros(direction_count, row_count, input_size, dtype=torch.bfloat16)
        output_buffer = torch.zeros(direction_count, row_count, output_size, dtype=torch.bfloat16)
    return input_buffer, output_buffer, _view_as_array(input_buffer), list(_view_as_array(output_buffer))


def _create_row_multiplier(inputs: Tensor, matrices: Tensor, max_row_count: int) -> RowMultiplier:
    """Return a function that multiplies up to `max_row_count` consecutive rows of `inputs` by `matrices`."""
    input_array = _view_as_array(inputs)
    direction_count, input_size, output_size = matrices.shape

    def multiply_bf16(row_offset: int, row_count: int) -> list[ndarray]:
        padded_row_count = round_up_row_count(row_count + -row_count % 4)
        input_buffer, output_buffer, input_view, output_views = _get_bf16_buffers(
            direction_count, padded_row_count, input_size, output_size, threading.get_ident()
        )
        input_view[:, :row_count] = input_array[:, row_offset : row_offset + row_count]
        torch.bmm(input_buffer, matrices, out=output_buffer)
        return output_views

    if inputs.dtype == torch.bfloat16:
        return multiply_bf16
    panels = [pack_panels(matrix) for matrix in matrices.detach().numpy()]
    output_shape = (max_row_count + ROW_BLOCK_SIZE, len(panels[0]) * SIMD_WIDTH)
    outputs = [np.empty(output_shape, np.float32) for _ in panels]
    direction_arrays = list(zip(input_array, panels, outputs, strict=True))

    def multiply_fp32(row_offset: int, row_count: int) -> list[ndarray]:
        for direction_inputs, direction_panels, output in direction_arrays:
            multiply_packed(direction_inputs, row_offset, row_count, direction_panels, output)
        return outputs

    return multiply_fp32


class LstmScan(torch.autograd.Function):
    """An LSTM over all time steps, fused with the weighted sum of its hidden states."""

    @staticmethod
    def forward(
        ctx: Any,
        projections: Tensor,
        bias: Tensor,
        recurrent_weight: Tensor,
        pooling_weights: Tensor,
        projection_row_indices: Tensor,
        batch_sizes: list[int],
    ) -> Tensor:
        """Return the pooled hidden states, of shape (direction_count, batch_size, hidden_size).

        `batch_sizes[step]` posts have a token at `step`. The pre-activations of the gates are
        `projections[projection_row_indices[step]] + bias + recurrent_weight @ state`, where `state` is the hidden
        state, followed by the cell state if there are peepholes.
        """
        direction_count, gate_size, state_size = recurrent_weight.shape
        hidden_size = gate_size // 4
        max_batch_size = batch_sizes[0]
        needs_gradient = any(ctx.needs_input_grad)
        # Without a gradient, no activations are saved, and each step overwrites the previous step's states.
        row_offsets = list(accumulate(batch_sizes, initial=0)) if needs_gradient else [0] * (len(batch_sizes) + 1)
        state_row_count = round_up_row_count(row_offsets[-1]) + round_up_row_count(max_batch_size)
        saved_row_count = state_row_count if needs_gradient else 0
        states = recurrent_weight.new_zeros(direction_count, state_row_count, state_size)
        saved_gates = recurrent_weight.new_empty(direction_count, saved_row_count, gate_size)
        saved_cells = recurrent_weight.new_empty(direction_count, saved_row_count, 2 * hidden_size)
        cell = torch.zeros(direction_count, max_batch_size, hidden_size, dtype=torch.float32)
        pooled_states = torch.zeros_like(cell)
        saved_tensors = (projection_row_indices, pooling_weights, saved_gates, saved_cells)
        saved_by_direction = [lstm_cell.SavedArrays(*arrays) for arrays in _split_by_direction(*saved_tensors)]
        projection_array = _view_as_array(projections.detach())
        forward_by_direction = [
            lstm_cell.ForwardArrays(projection_array, *arrays)
            for arrays in _split_by_direction(bias, cell, states, pooled_states)
        ]
        project_states = _create_row_multiplier(states, recurrent_weight.mT, max_batch_size)
        initial_projections = _view_as_array(recurrent_weight.new_zeros(direction_count, max_batch_size, gate_size))
        for step, batch_size in enumerate(batch_sizes):
            state_projections = project_states(row_offsets[step], batch_size) if step else initial_projections
            for arrays in zip(state_projections, saved_by_direction, forward_by_direction, strict=True):
                lstm_cell.run_forward_step(step, batch_size, row_offsets[step], row_offsets[step + 1], *arrays)
        ctx.batch_sizes = batch_sizes
        ctx.row_offsets = row_offsets
        ctx.projections_shape = projections.shape
        ctx.bias_shape = bias.shape
        ctx.save_for_backward(recurrent_weight, states, *saved_tensors)
        return pooled_states

    @staticmethod
    def backward(ctx: Any, grad_pooled_states: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate through time. It overwrites the saved activations, so it can run only once."""
        recurrent_weight, states, *saved_tensors = ctx.saved_tensors
        _, pooling_weights, saved_gates, _ = saved_tensors
        row_offsets = ctx.row_offsets
        grad_projections = torch.zeros(ctx.projections_shape, dtype=torch.float32)
        grad_bias = torch.zeros(ctx.bias_shape, dtype=torch.float32)
        grad_cell = torch.zeros(grad_pooled_states.shape, dtype=torch.float32)
        grad_pooling_weights = torch.zeros(pooling_weights.shape, dtype=torch.float32)
        # The kernel overwrites `saved_gates` with their gradients. Zeroing the padding rows also increments the
        # tensor's version counter, so autograd rejects a second backward pass.
        saved_gates[:, row_offsets[-1] :] = 0
        saved_by_direction = [lstm_cell.SavedArrays(*arrays) for arrays in _split_by_direction(*saved_tensors)]
        gradients_by_direction = [
            lstm_cell.GradientArrays(grad_projections.numpy(), *arrays)
            for arrays in _split_by_direction(grad_bias, grad_cell, grad_pooled_states, grad_pooling_weights)
        ]
        compute_grad_states = _create_row_multiplier(saved_gates, recurrent_weight, ctx.batch_sizes[0])
        has_peepholes = states.shape[2] > grad_cell.shape[2]
        next_batch_size = 0
        for step, batch_size in reversed(list(enumerate(ctx.batch_sizes))):
            # The last step reads no row of `grad_states`, so any array of the right dtype will do.
            grad_states = (
                compute_grad_states(row_offsets[step + 1], next_batch_size)
                if next_batch_size
                else _view_as_array(states)
            )
            for arrays in zip(grad_states, saved_by_direction, gradients_by_direction, strict=True):
                lstm_cell.run_backward_step(
                    step, batch_size, next_batch_size, row_offsets[step], has_peepholes, *arrays
                )
            next_batch_size = batch_size
        # The first step's state is zero and contributes nothing to this gradient, so its rows are skipped.
        row_slice = slice(row_offsets[1], row_offsets[1] + round_up_row_count(max(1, row_offsets[-1] - row_offsets[1])))
        direction_gradients = [
            multiply_for_training(saved_gates[direction_index, row_slice].T, states[direction_index, row_slice])
            for direction_index in range(len(states))
        ]
        grad_recurrent_weight = torch.stack(direction_gradients)
        return grad_projections, grad_bias, grad_recurrent_weight, grad_pooling_weights, None, None
