"""The random subsample of posts that a slow model predicts for an estimate.

It is a Poisson sample of distinct posts: a post is selected if its key, a uniform hash, is below its inclusion
probability. Raising the probabilities therefore only adds posts. A pilot shows how much variance the model explains,
and `Subsample.extend_selection` then adds the posts that keep each interval within `MAX_WIDTH_INCREASE`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stancelab.study.intervals import Z_CRITICAL
from stancelab.study.post_index import DistinctPosts
from stancelab.study.ppi import (
    MIN_SAMPLE_SIZE_FOR_MODEL,
    LabelledSample,
    Population,
    ShareEstimate,
    estimate_shares,
    get_label_variance,
)

# The fraction by which subsampling may widen an interval.
MAX_WIDTH_INCREASE = 0.03
# The pilot suffices for a model that explains up to this fraction of the labels' variance.
_PILOT_EXPLAINED_FRACTION = 1 / 3


class GroupRows(NamedTuple):
    """The rows of one group that gets an interval."""

    # Into the table, ascending.
    row_indices: np.ndarray
    # The analysis weights of those rows.
    weights: np.ndarray
    sample: LabelledSample


def _compute_max_design_variance(
    variance: np.ndarray | float, explained_fraction: np.ndarray | float, width_increase: np.ndarray | float
) -> np.ndarray:
    """Return the `Population.design_variance` that widens an interval of relative `variance` by `width_increase`."""
    return np.asarray(((1 + width_increase) ** 2 - 1) * variance / np.maximum(explained_fraction, 1e-12))


def _plan_design_variance(estimate: ShareEstimate, coded_count: int) -> float:
    """Return the largest `Population.design_variance` that keeps every label's interval within the bound."""
    explained_fraction = np.maximum(estimate.explained_fraction, _PILOT_EXPLAINED_FRACTION)
    # The variance with equal weights and no clusters. Those only raise it, by an amount that is uncertain.
    variance = (1 - explained_fraction) / coded_count
    # Subsampling also moves a share at random, and an interval's width depends on its share. Up to half of the bound is
    # reserved for that.
    share_shift = Z_CRITICAL * np.sqrt(2 * MAX_WIDTH_INCREASE * variance * get_label_variance(estimate))
    width_shift = share_shift * np.abs(0.5 - estimate.share) / get_label_variance(estimate)
    width_increase = np.maximum(MAX_WIDTH_INCREASE - width_shift, MAX_WIDTH_INCREASE / 2)
    return float(_compute_max_design_variance(variance, explained_fraction, width_increase).min())


def _compute_inclusion_probabilities(weights: np.ndarray, design_variance: float) -> np.ndarray:
    """Return the probabilities p with the smallest sum for which `sum(weights**2 * (1 / p - 1))` is `design_variance`.

    They are `min(weights / threshold, 1)`. That variance is convex and piecewise linear in the threshold, with one
    piece for each number of posts below it.
    """
    sorted_weights = np.sort(weights[weights > 0])
    threshold = np.min((design_variance + np.cumsum(sorted_weights**2)) / np.cumsum(sorted_weights))
    probabilities: np.ndarray = np.minimum(weights / threshold, 1)
    return probabilities


@dataclass(frozen=True)
class Subsample:
    """The distinct posts to predict. A post's prediction stands for all its copies."""

    distinct_posts: DistinctPosts
    # For each distinct post. The keys are uniform from 0 to 1.
    keys: np.ndarray
    inclusion_probabilities: np.ndarray

    @classmethod
    def draw_pilot(
        cls, distinct_posts: DistinctPosts, keys: np.ndarray, coded_row_indices: np.ndarray, groups: Iterable[GroupRows]
    ) -> "Subsample":
        """Select the coded posts, and in each group a proportional number of others, ignoring analysis weights."""
        probabilities = np.zeros(len(distinct_posts))
        probabilities[distinct_posts.post_indices[coded_row_indices]] = 1
        pilot = cls(distinct_posts, keys, probabilities)
        for row_indices, _, sample in groups:
            if coded_count := pilot._count_posts(row_indices[sample.indices]):
                variance = (1 - _PILOT_EXPLAINED_FRACTION) / coded_count
                design_variance = _compute_max_design_variance(variance, _PILOT_EXPLAINED_FRACTION, MAX_WIDTH_INCREASE)
                pilot._raise_probabilities(row_indices, np.ones(len(row_indices)), float(design_variance))
        return pilot

    def extend_selection(self, groups: Iterable[GroupRows], probabilities: np.ndarray) -> "Subsample":
        """Return the superset that `groups` need, given this subsample's `probabilities`, of shape (rows, labels)."""
        subsample = replace(self, inclusion_probabilities=self.inclusion_probabilities.copy())
        for row_indices, weights, sample in groups:
            if not weights[sample.indices].any():
                continue
            population = Population(weights, probabilities[row_indices].astype(float))
            estimate = estimate_shares(self.apply_design(population, row_indices), sample)
            if round(estimate.sample_size, 6) >= MIN_SAMPLE_SIZE_FOR_MODEL:
                coded_count = max(self._count_posts(row_indices[sample.indices]), round(estimate.sample_size))
                subsample._raise_probabilities(row_indices, weights, _plan_design_variance(estimate, coded_count))
        return subsample

    @cached_property
    def is_selected(self) -> np.ndarray:
        """For each distinct post, whether it is in the subsample."""
        mask: np.ndarray = self.keys < self.inclusion_probabilities
        return mask

    @property
    def is_complete(self) -> bool:
        """Whether every post is certain to be selected."""
        return bool(np.all(self.inclusion_probabilities == 1))

    def apply_design(self, population: Population, row_indices: np.ndarray) -> Population:
        """Return `population`, which has the rows `row_indices`, with the design of its predictions."""
        if not population.weights.any():
            return population
        post_indices, post_weights = self._sum_weights_by_post(row_indices, population.weights)
        probabilities = self.inclusion_probabilities[post_indices]
        row_post_indices = self.distinct_posts.post_indices[row_indices]
        return replace(
            population,
            prediction_weights=self.is_selected[row_post_indices] / self.inclusion_probabilities[row_post_indices],
            design_variance=float(post_weights**2 @ (1 / probabilities - 1)),
        )

    def _count_posts(self, row_indices: np.ndarray) -> int:
        return len(np.unique(self.distinct_posts.post_indices[row_indices]))

    def _sum_weights_by_post(self, row_indices: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the rows' distinct posts, and each post's fraction of `weights`."""
        post_indices, inverse_indices = np.unique(self.distinct_posts.post_indices[row_indices], return_inverse=True)
        return post_indices, np.bincount(inverse_indices, weights) / weights.sum()

    def _raise_probabilities(self, row_indices: np.ndarray, weights: np.ndarray, design_variance: float) -> None:
        post_indices, post_weights = self._sum_weights_by_post(row_indices, weights)
        self.inclusion_probabilities[post_indices] = np.maximum(
            self.inclusion_probabilities[post_indices], _compute_inclusion_probabilities(post_weights, design_variance)
        )
