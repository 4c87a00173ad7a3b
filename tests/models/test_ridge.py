"""The conjugate gradient solver for multi-task ridge regression."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stancelab.models.frozen.ridge import solve_ridge

FEATURE_COUNT = 5
OUTPUT_COUNT = 2
BIAS_VARIANCE = 0.3


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(0, 4), st.integers(0, 99))
def test_solve_ridge_matches_normal_equations(target_row_counts, max_separate_targets, seed):
    rng = np.random.default_rng(seed)
    target_count = len(target_row_counts)
    separate_target_count = min(max_separate_targets, target_count)
    target_indices = np.repeat(range(target_count), target_row_counts)
    row_count = len(target_indices)
    x = rng.normal(0, 0.5, (row_count, FEATURE_COUNT)).astype(np.float32)
    y = rng.normal(0, 0.5, (row_count, OUTPUT_COUNT)).astype(np.float32)
    penalties = rng.uniform(0.5, 2, (row_count, 1)).astype(np.float32)

    one_hot_targets = np.eye(target_count)[target_indices]
    per_target_features = [x * one_hot_targets[:, [index]] for index in range(separate_target_count)]
    bias_features = BIAS_VARIANCE**0.5 * np.hstack([one_hot_targets, np.ones((row_count, 1))])
    design_matrix = np.hstack([x, *per_target_features, bias_features])
    gram_matrix = design_matrix.T @ (design_matrix / penalties) + np.eye(design_matrix.shape[1])
    expected_weights = np.linalg.solve(gram_matrix, design_matrix.T @ (y / penalties))

    output_penalties = penalties.repeat(OUTPUT_COUNT, 1)
    solution = solve_ridge(x, y, output_penalties, target_row_counts, separate_target_count, BIAS_VARIANCE)
    row_coefficients = solution.coefficients[np.minimum(target_indices, separate_target_count)]
    y_pred = np.einsum("rf,rfo->ro", x, row_coefficients) + solution.bias[target_indices]
    np.testing.assert_allclose(y_pred, design_matrix @ expected_weights, atol=0.01)
    np.testing.assert_allclose(solution.coefficients[-1], expected_weights[:FEATURE_COUNT], atol=0.01)
