"""Multi-task ridge regression: coefficients that all targets share, plus per-target offsets."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg


@dataclass(frozen=True)
class RidgeSolution:
    """The fitted parameters, with the shared and per-target terms summed."""

    # (separate_target_count + 1, features, outputs). The last entry is for all other targets.
    coefficients: np.ndarray
    # (targets + 1, outputs). The last entry is for unseen targets.
    bias: np.ndarray


def solve_ridge(
    x: np.ndarray,
    y: np.ndarray,
    penalties: np.ndarray,
    target_row_counts: list[int],
    separate_target_count: int,
    bias_variance: float,
) -> RidgeSolution:
    """Return the f(x, t) = x · (w + w_t) + b + b_t that minimizes, for each column of `y`, the loss below.

        Σ_i (y_i − f(x_i, t_i))² / penalties_i + ‖w‖² + b² / bias_variance + Σ_t (‖w_t‖² + b_t² / bias_variance)

    Conjugate gradients solve the dual, (K + penalties) α = y, without forming the kernel matrix K, so time and memory
    are linear in the number of rows.

    Args:
        x: (rows, features), with the rows grouped by target.
        y: (rows, outputs).
        penalties: (rows, outputs). The L2 strength divided by the row's sample weight.
        target_row_counts: The number of rows of each target, in the order of `x`.
        separate_target_count: The number of leading targets that have a w_t.
        bias_variance: The prior variance of a bias, relative to that of a coefficient.
    """
    row_offsets = np.cumsum([0, *target_row_counts])
    target_slices = [slice(start, end) for start, end in pairwise(row_offsets[: separate_target_count + 1])]
    remaining_slice = slice(row_offsets[len(target_slices)], None)
    # (targets, rows)
    target_indicator = sparse.csr_array((np.ones(len(x), np.float32), np.arange(len(x)), row_offsets))

    def compute_coefficients(dual_coefficients: np.ndarray) -> list[np.ndarray]:
        target_offsets = [x[row_slice].T @ dual_coefficients[row_slice] for row_slice in target_slices]
        shared_coefficients = sum(target_offsets) + x[remaining_slice].T @ dual_coefficients[remaining_slice]
        return [*(shared_coefficients + offset for offset in target_offsets), shared_coefficients]

    def compute_bias(dual_coefficients: np.ndarray) -> np.ndarray:
        target_sums = np.vstack([target_indicator @ dual_coefficients, np.zeros_like(dual_coefficients[:1])])
        bias: np.ndarray = bias_variance * (target_sums + dual_coefficients.sum(0))
        return bias

    def multiply_by_kernel(flat_dual_coefficients: np.ndarray) -> np.ndarray:
        dual_coefficients = flat_dual_coefficients.reshape(y.shape)
        blocks = zip([*target_slices, remaining_slice], compute_coefficients(dual_coefficients), strict=True)
        linear_terms = np.concatenate([x[row_slice] @ coefficients for row_slice, coefficients in blocks])
        product: np.ndarray = (
            linear_terms + target_indicator.T @ compute_bias(dual_coefficients)[:-1] + penalties * dual_coefficients
        )
        return product.ravel()

    operator = LinearOperator((y.size, y.size), multiply_by_kernel, dtype=np.float32)
    dual_coefficients = cg(operator, y.ravel(), rtol=3e-3, maxiter=400)[0].reshape(y.shape)
    return RidgeSolution(np.stack(compute_coefficients(dual_coefficients)), compute_bias(dual_coefficients))
