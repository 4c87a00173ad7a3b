"""95% confidence intervals for a proportion, and for the difference of two proportions."""

import numpy as np
from scipy.special import betaincinv, ndtri

Z_CRITICAL = float(ndtri(0.975))
# Wilson's bound undercovers for smaller counts.
_MIN_COUNT_FOR_SCORE_BOUND = 5

Interval = tuple[np.ndarray, np.ndarray]


def _compute_lower_bound(share: np.ndarray, sample_size: np.ndarray | float) -> np.ndarray:
    success_count = share * sample_size
    half_width = Z_CRITICAL * np.sqrt(success_count * (1 - share) + Z_CRITICAL**2 / 4)
    score_bound = (success_count + Z_CRITICAL**2 / 2 - half_width) / (sample_size + Z_CRITICAL**2)
    exact_bound = betaincinv(np.maximum(success_count, 1e-9), sample_size - success_count + 1, 0.05)
    bound = np.where(
        np.round(success_count, 6) < _MIN_COUNT_FOR_SCORE_BOUND, np.minimum(score_bound, exact_bound), score_bound
    )
    clipped_bound: np.ndarray = np.clip(bound, 0, share)
    return clipped_bound


def compute_wilson_interval(share: np.ndarray, sample_size: np.ndarray | float) -> Interval:
    """Return Wilson's score interval, with the exact one-sided bound where that is wider next to 0 and 1."""
    return _compute_lower_bound(share, sample_size), 1 - _compute_lower_bound(1 - share, sample_size)


def compute_newcombe_interval(
    first_share: np.ndarray,
    first_interval: Interval,
    second_share: np.ndarray,
    second_interval: Interval,
    correlation: np.ndarray,
) -> Interval:
    """Return Newcombe's interval for `first_share - second_share`, or -1 to 1 where either share is NaN."""

    def combine_distances(first_distance: np.ndarray, second_distance: np.ndarray) -> np.ndarray:
        combined_distance: np.ndarray = np.sqrt(
            first_distance**2 + second_distance**2 - 2 * correlation * first_distance * second_distance
        )
        return combined_distance

    difference = first_share - second_share
    lower_bound = difference - combine_distances(first_share - first_interval[0], second_interval[1] - second_share)
    upper_bound = difference + combine_distances(first_interval[1] - first_share, second_share - second_interval[0])
    return np.clip(np.nan_to_num(lower_bound, nan=-1), -1, 1), np.clip(np.nan_to_num(upper_bound, nan=1), -1, 1)
