"""Numerical differentiation."""

from collections.abc import Callable

import numpy as np

# It suits values on the scale of logits and activations.
_STEP_SIZE = 0.05


def compute_central_difference(
    function: Callable[[np.ndarray], np.ndarray], values: np.ndarray, direction: np.ndarray | float = 1.0
) -> np.ndarray:
    """Estimate the derivative of `function` at `values` along `direction`. `function` may overwrite its argument."""
    step = _STEP_SIZE * direction
    differences: np.ndarray = function(values + step) - function(values - step)
    differences /= 2 * _STEP_SIZE
    return differences
