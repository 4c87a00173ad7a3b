"""Compares the LSTM scan's compiled matrix multiplication with NumPy's."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stancelab.kernels.lstm_scan import ROW_BLOCK_SIZE, multiply_packed, pack_panels
from stancelab.kernels.simd import SIMD_WIDTH


@given(
    input_size=st.integers(1, 40),
    output_size=st.integers(1, 40),
    row_offset=st.integers(0, 7),
    row_count=st.integers(1, 130),
)
def test_multiply_packed_matches_numpy_for_any_shape(input_size, output_size, row_offset, row_count):
    generator = np.random.default_rng([input_size, output_size])
    inputs = generator.normal(size=(row_offset + row_count, input_size)).astype(np.float32)
    matrix = generator.normal(size=(input_size, output_size)).astype(np.float32)
    panels = pack_panels(matrix)
    output = np.empty((row_count + ROW_BLOCK_SIZE, len(panels) * SIMD_WIDTH), np.float32)
    multiply_packed(inputs, row_offset, row_count, panels, output)
    np.testing.assert_allclose(output[:row_count, :output_size], inputs[row_offset:] @ matrix, atol=1e-4)
