"""The AVX2 kernel gives the exact product, also where its 16-bit sums overflow."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab.encoders.int8.layers import QuantizedLinear, quantize_linear
from stancelab.kernels import avx2_matmul
from stancelab.kernels.avx2_matmul import Avx2Matmul

pytestmark = pytest.mark.skipif(not avx2_matmul.is_supported(), reason="needs a processor with AVX2")


def assert_exact_product(inputs, weight):
    inputs = inputs.astype(np.uint8)
    weight = weight.astype(np.int8)
    expected = inputs.astype(np.int64) @ weight.T
    np.testing.assert_array_equal(Avx2Matmul(weight)(inputs), expected.astype(np.float32), strict=True)


@given(
    row_count=st.integers(0, 140),
    column_count=st.sampled_from([2, 16, 48, 144]),
    channel_count=st.sampled_from([16, 48, 384, 512, 768, 4096]),
    seed=st.integers(0, 1000),
)
def test_avx2_matmul_is_exact_for_uniform_values(row_count, column_count, channel_count, seed):
    generator = np.random.default_rng(seed)
    inputs = generator.integers(0, 256, (row_count, channel_count))
    assert_exact_product(inputs, generator.integers(-63, 64, (column_count, channel_count)))


@given(st.lists(st.sampled_from([0, 1, 128, 255]), min_size=1, max_size=9))
def test_avx2_matmul_is_exact_for_overflows_of_opposite_signs(row_values):
    inputs = np.repeat(row_values, 1024).reshape(-1, 1024)
    assert_exact_product(inputs, np.repeat([63, -63], 1024).reshape(-1, 1024))


def test_avx2_matmul_does_not_overflow_on_an_outlier_channel(monkeypatch):
    monkeypatch.setattr(avx2_matmul, "is_preferred", lambda: True)
    generator = np.random.default_rng(0)
    weight, inputs = generator.normal(size=(2, 64, 1024)).astype(np.float32)
    linear_inputs = inputs.copy()
    weight[0, 7] = 1000
    linear_inputs[0, 7] = 1000
    linear = QuantizedLinear(quantize_linear(weight, np.zeros(64), inputs))
    expected = linear(linear_inputs)
    linear.pack_weight()
    with mock.patch.object(Avx2Matmul, "_multiply_without_overflow", side_effect=AssertionError):
        np.testing.assert_array_equal(linear(linear_inputs), expected)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("+avx2,+fma,-avx512bw,-avxvnni", True),
        ("+avx2,+avx512bw", False),
        ("+avx2,+avxvnni", False),
        ("-avx2,+sse2", False),
        ("+neon", False),
    ],
)
def test_is_preferred_only_without_faster_instructions(monkeypatch, features, expected):
    monkeypatch.setattr(avx2_matmul, "_get_cpu_features", lambda: features.split(","))
    assert avx2_matmul.is_preferred() == expected
