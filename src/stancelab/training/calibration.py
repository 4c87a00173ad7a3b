"""Temperature scaling and ensemble weighting, fitted on out-of-fold logits."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize

from stancelab.core.predictions import Cascade, blend_logits, compute_margins

_MIN_WEIGHT = 0.01
_SUPERVISED_PRIOR_STRENGTH = 2.0
_ZERO_SHOT_PRIOR_STRENGTH = 10.0


@dataclass(frozen=True)
class WeightPrior:
    """A Gaussian prior on the members' weights: its mean, and the strength of the L2 penalty towards it."""

    mean: np.ndarray
    strength: float

    @classmethod
    def from_label_requirements(cls, needs_labels: list[bool]) -> Self:
        """Return a strong prior that weights only the zero-shot members or, if there are none, a weak uniform one."""
        is_zero_shot = ~np.array(needs_labels)
        if is_zero_shot.any():
            return cls(is_zero_shot / is_zero_shot.sum(), _ZERO_SHOT_PRIOR_STRENGTH)
        return cls(np.full(len(needs_labels), 1 / len(needs_labels)), _SUPERVISED_PRIOR_STRENGTH)


def fit_weights(logits: np.ndarray, labels: np.ndarray, label_mask: np.ndarray, prior: WeightPrior) -> np.ndarray:
    """Return the positive member weights that minimize the log loss. A single member's weight is 1 / temperature.

    Args:
        logits: (members, rows, labels).
        labels: (rows,) label indices, or (rows, labels) probabilities.
        label_mask: (labels,). True for each label that the model can predict.
        prior: The regularizer, whose mean is also the starting point.
    """
    logits = logits.astype(np.float64)
    true_probabilities = np.eye(logits.shape[-1])[labels] if labels.ndim == 1 else labels

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities = blend_logits(logits, weights, label_mask)
        log_loss = -(true_probabilities * np.log(np.maximum(probabilities, 1e-300))).sum(1).sum()
        gradient = np.einsum("mrc,rc->m", logits, probabilities - true_probabilities)
        deviation = weights - prior.mean
        return log_loss + prior.strength * deviation @ deviation, gradient + 2 * prior.strength * deviation

    bounds = [(_MIN_WEIGHT, None)] * len(logits)
    weights: np.ndarray = minimize(compute_loss_and_gradient, prior.mean, jac=True, bounds=bounds).x
    return weights


def fit_cascade(
    logits: np.ndarray, labels: np.ndarray, label_mask: np.ndarray, prior: WeightPrior, fallback_fraction: float
) -> Cascade:
    """Return the primary members' weights, and the margin below which `fallback_fraction` of the rows lie."""
    weights = fit_weights(logits, labels, label_mask, prior)
    # The sentinels 0 and 2 bound every margin, so that fractions of 0 and 1 also hold for new posts.
    sorted_margins = np.concatenate([[0], np.sort(compute_margins(blend_logits(logits, weights, label_mask))), [2]])
    return Cascade(weights.tolist(), float(np.quantile(sorted_margins, fallback_fraction)))
