"""Prevalence estimates by prediction-powered inference (PPI++; Angelopoulos, Duchi and Zrnic, 2023), on arrays.

The estimator is extended to unequal inclusion probabilities, analysis weights, clusters, and predictions for only a
random subsample of the posts. Every variance is "relative": it is divided by the variance of one post's label, so that
its inverse is an effective sample size.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from stancelab.study.intervals import Z_CRITICAL, Interval, compute_newcombe_interval, compute_wilson_interval

# A smaller sample cannot tell how good the model is, and is used alone.
MIN_SAMPLE_SIZE_FOR_MODEL = 10
# Added to each sum of squares, since a small sample can miss all of a model's errors.
_PSEUDO_ERROR_COUNT = 2
_MAX_CORRELATION = 0.9


@dataclass(frozen=True)
class Population:
    """All posts of one group, coded or not."""

    # (posts,): the analysis weights, such as likes.
    weights: np.ndarray
    # (posts, labels), or None to use the coded sample alone.
    probabilities: np.ndarray | None = None
    # For each way in which posts are clustered, each post's cluster ID.
    clusterings: Sequence[np.ndarray] = ()
    # (posts,): the inverse of each post's probability of being predicted, or 0 if it was not. All coded posts were.
    prediction_weights: np.ndarray | float = 1.0
    # The variance that subsampling gives the mean probability, divided by the variance of one post's probability.
    design_variance: float = 0.0

    @cached_property
    def probability_weights(self) -> np.ndarray:
        """Each post's weight in the mean of `probabilities`. They add up to 1."""
        return _normalize_weights(self.weights * self.prediction_weights)

    @classmethod
    def from_probabilities(cls, probabilities: np.ndarray) -> "Population":
        """Return a population of independent posts with equal weights."""
        return cls(np.ones(len(probabilities)), probabilities)


@dataclass(frozen=True)
class LabelledSample:
    """The coded posts of a population."""

    # (rows,): indices into the population.
    indices: np.ndarray
    # (rows, labels): one-hot, or split between tied labels.
    labels: np.ndarray
    # (rows,): inverse inclusion probabilities.
    expansion_weights: np.ndarray
    # (rows,): 1 for a row that was drawn on its own, and more for duplicates that were drawn together.
    variance_factors: np.ndarray

    @classmethod
    def from_simple_random_sample(cls, indices: np.ndarray, labels: np.ndarray) -> "LabelledSample":
        """Return a sample whose rows were drawn with equal probabilities."""
        return cls(indices, labels, np.ones(len(indices)), np.ones(len(indices)))


@dataclass(frozen=True)
class ClusterScores:
    """Each cluster's linearized contribution to an estimate's error. Their squares add up to its variance."""

    cluster_ids: np.ndarray
    # (clusters, labels)
    scores: np.ndarray


@dataclass(frozen=True)
class ShareEstimate:
    """The shares in one group. Each array has one entry for each label."""

    # NaN if no post is coded.
    share: np.ndarray
    # Kish's effective size of the coded sample, without the model and the clusters.
    sample_size: float
    # The relative variance that is inversely proportional to the number of coded posts.
    sampling_variance: np.ndarray
    # The relative variance that more coding does not reduce.
    population_variance: np.ndarray
    # The fraction of the label's variance that the model explains, and 0 if the model is not used.
    explained_fraction: np.ndarray = field(default_factory=lambda: np.zeros(1))
    # The relative variance from predicting a subsample, which grows in proportion to the number of coded posts.
    subsampling_variance: np.ndarray = field(default_factory=lambda: np.zeros(1))
    # (t / z) squared, for the degrees of freedom that the clusters leave.
    t_correction: float = 1.0
    cluster_scores: Sequence[ClusterScores] = ()
    # The part of each share that rests on labels that no coder gave. The interval allows them all to be wrong.
    unverified_share: np.ndarray = field(default_factory=lambda: np.zeros(1))

    def get_effective_sample_size(self, sample_growth: float = 1) -> np.ndarray:
        """Return the size of an equally precise simple random sample, with `sample_growth` times the coded posts."""
        reducible_variance = self.sampling_variance + self.subsampling_variance
        sample_size: np.ndarray = 1 / (
            self.t_correction * (reducible_variance / sample_growth + self.population_variance)
        )
        return sample_size

    @cached_property
    def interval(self) -> Interval:
        """The 95% interval. It is 0 to 1 if no post is coded."""
        if not self.sample_size:
            return np.zeros_like(self.share), np.ones_like(self.share)
        lower_bounds, upper_bounds = compute_wilson_interval(self.share, self.get_effective_sample_size())
        other_unverified_shares = self.unverified_share.sum() - self.unverified_share
        return np.maximum(lower_bounds - self.unverified_share, 0), np.minimum(
            upper_bounds + other_unverified_shares, 1
        )


def _normalize_weights(weights: np.ndarray) -> np.ndarray:
    normalized_weights: np.ndarray = weights / weights.sum()
    return normalized_weights


def _get_sample_weights(population: Population, sample: LabelledSample) -> np.ndarray:
    return _normalize_weights(sample.expansion_weights * population.weights[sample.indices])


def _get_kish_sample_size(population: Population, sample: LabelledSample) -> float:
    return float(1 / (sample.variance_factors @ _get_sample_weights(population, sample) ** 2))


def compute_ppi_means(population: Population, sample: LabelledSample) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's PPI++ mean, and the coefficient of the probabilities in it.

        mean = mean(labels) + coefficient * (mean(probability of all posts) - mean(probability of the coded posts))

    All means are weighted. The coefficient is PPI++'s `lam`, from 0 to 1, times all posts over the uncoded ones.
    """
    sample_weights = _get_sample_weights(population, sample)
    label_mean = sample_weights @ sample.labels
    if population.probabilities is None:
        return label_mean, np.zeros_like(label_mean)

    post_count = len(population.weights)
    population_weights = population.probability_weights
    population_mean = population_weights @ population.probabilities
    variance = population_weights @ (population.probabilities - population_mean) ** 2
    variance *= post_count / max(post_count - 1, 1)
    sample_probabilities = population.probabilities[sample.indices]
    sample_mean = sample_weights @ sample_probabilities
    covariance = sample_weights @ ((sample.labels - label_mean) * (sample_probabilities - sample_mean))
    max_coefficient = post_count / max(post_count - _get_kish_sample_size(population, sample), 1)
    coefficients = np.clip(covariance / np.maximum(variance, 1e-12), 0, max_coefficient)
    return label_mean + coefficients * (population_mean - sample_mean), coefficients


def _compute_residuals(population: Population, sample: LabelledSample, coefficients: np.ndarray) -> np.ndarray:
    """Return the rectifier of each coded row, centered."""
    rectifiers = sample.labels
    if population.probabilities is not None:
        rectifiers = rectifiers - coefficients * population.probabilities[sample.indices]
    residuals: np.ndarray = rectifiers - _get_sample_weights(population, sample) @ rectifiers
    return residuals


def compute_row_scores(population: Population, sample: LabelledSample, coefficients: np.ndarray) -> np.ndarray:
    """Return each post's linearized contribution to the error of the PPI++ means, of shape (posts, labels)."""
    scores = np.zeros((len(population.weights), sample.labels.shape[1]))
    if population.probabilities is not None:
        weights = population.probability_weights
        scores += weights[:, None] * coefficients * (population.probabilities - weights @ population.probabilities)
    residuals = _compute_residuals(population, sample, coefficients)
    scores[sample.indices] += _get_sample_weights(population, sample)[:, None] * residuals
    return scores


def _get_weight_dispersion_ratio(population: Population, sample: LabelledSample) -> float:
    """Return how much more unequal the analysis weights are in the population than the sample suggests, at least 1.

    A sample usually misses the few posts with the most likes, and so understates its own variance.
    """

    def compute_dispersion(weights: np.ndarray, expansion_weights: np.ndarray) -> float:
        return float(expansion_weights @ weights**2 / (expansion_weights @ weights) ** 2 * expansion_weights.sum())

    population_dispersion = compute_dispersion(population.weights, np.ones(len(population.weights)))
    sample_dispersion = compute_dispersion(population.weights[sample.indices], sample.expansion_weights)
    return max(population_dispersion / sample_dispersion, 1)


def _estimate_independent_shares(
    population: Population, sample: LabelledSample, sample_size: float
) -> tuple[ShareEstimate, np.ndarray]:
    """Return the estimate that ignores clusters, and its coefficients."""
    means, coefficients = compute_ppi_means(population, sample)
    sample_weights = _get_sample_weights(population, sample)
    variance_weights = _normalize_weights(sample.variance_factors * sample_weights**2)

    def sum_squares(weights: np.ndarray, values: np.ndarray, inflation_factor: float = 1) -> np.ndarray:
        total: np.ndarray = inflation_factor * sample_size * (weights @ values**2) + _PSEUDO_ERROR_COUNT
        return total

    deviations = sample.labels - sample_weights @ sample.labels
    label_sum_of_squares = sum_squares(variance_weights, deviations)
    # Above 1 if the heavily weighted rows deviate most. A gain that the sample suggests is not relied on.
    heteroscedasticity = np.maximum(label_sum_of_squares / sum_squares(sample_weights, deviations), 1)
    residual_variance_ratio = np.ones_like(means)
    if population.probabilities is not None:
        # The coefficients were fitted on these rows, which shrinks the residuals, and have an error of their own.
        tuning_correction = (sample_size - 1) / (sample_size - 2) * (1 + 1 / sample_size)
        residuals = _compute_residuals(population, sample, coefficients)
        residual_sum_of_squares = sum_squares(variance_weights, residuals, tuning_correction)
        residual_variance_ratio = np.minimum(residual_sum_of_squares / label_sum_of_squares, 1)

    explained_fraction = 1 - residual_variance_ratio
    population_weights = _normalize_weights(population.weights)
    # Each label has its own coefficient, so the means need not add up to 1.
    estimate = ShareEstimate(
        share=_normalize_weights(np.maximum(means, 1e-12)),
        sample_size=sample_size,
        sampling_variance=heteroscedasticity * residual_variance_ratio / sample_size,
        population_variance=explained_fraction * (population_weights @ population_weights),
        explained_fraction=explained_fraction,
        subsampling_variance=explained_fraction * population.design_variance,
    )
    return estimate, coefficients


def get_label_variance(estimate: ShareEstimate) -> np.ndarray:
    """Return the variance of one post's label, with a floor for a label that the sample lacks."""
    return np.maximum(estimate.share * (1 - estimate.share), 1 / (estimate.sample_size + 4))


def _adjust_for_clusters(estimate: ShareEstimate, population: Population, row_scores: np.ndarray) -> ShareEstimate:
    """Add the covariance between posts of one cluster, and allow for a small effective number of clusters."""
    weights = _normalize_weights(population.weights)
    independent_variance = (row_scores**2).sum(0)
    excess_variance = np.zeros_like(estimate.share)
    degrees_of_freedom = np.inf
    cluster_scores = []
    for clustering in population.clusterings:
        cluster_ids, cluster_indices = np.unique(clustering, return_inverse=True)
        cluster_weights = np.bincount(cluster_indices, weights)
        cluster_totals = np.stack([np.bincount(cluster_indices, column) for column in row_scores.T], 1)
        # The delete-one-cluster jackknife: a cluster pulls the estimate towards itself in proportion to its weight.
        jackknife_scores = cluster_totals / np.maximum(1 - cluster_weights, 1e-9)[:, None]
        cluster_variance = (jackknife_scores**2).sum(0) * (1 - 1 / len(cluster_ids))
        excess_variance += np.maximum(cluster_variance - independent_variance, 0)
        degrees_of_freedom = min(degrees_of_freedom, 1 / float(cluster_weights @ cluster_weights) - 1)
        cluster_scores.append(ClusterScores(cluster_ids, cluster_totals))
    # The file may lack the few clusters in which a rare label is common, so no label gets less than the pooled excess.
    label_variance = get_label_variance(estimate)
    relative_excess_variance = np.maximum(
        excess_variance / label_variance, excess_variance.sum() / label_variance.sum()
    )
    # With one cluster the critical value is huge, and the interval is 0 to 1.
    t_critical = float(stdtrit(max(degrees_of_freedom, 0.2), 0.975))
    return replace(
        estimate,
        population_variance=estimate.population_variance + relative_excess_variance,
        t_correction=(t_critical / Z_CRITICAL) ** 2,
        cluster_scores=cluster_scores,
    )


def estimate_shares(population: Population, sample: LabelledSample) -> ShareEstimate:
    """Estimate each label's weighted share of `population` from a probability sample of it."""
    if not population.weights[sample.indices].any():
        label_count = sample.labels.shape[1]
        return ShareEstimate(np.full(label_count, np.nan), 0, np.ones(label_count), np.zeros(label_count))
    sample_size = _get_kish_sample_size(population, sample) / _get_weight_dispersion_ratio(population, sample)
    if round(sample_size, 6) < MIN_SAMPLE_SIZE_FOR_MODEL:
        population = replace(population, probabilities=None)
    estimate, coefficients = _estimate_independent_shares(population, sample, sample_size)
    if not population.clusterings:
        return estimate
    return _adjust_for_clusters(estimate, population, compute_row_scores(population, sample, coefficients))


def _compute_correlation(first_estimate: ShareEstimate, second_estimate: ShareEstimate) -> np.ndarray:
    """Return the correlation of two groups' estimates that comes from the clusters which they share."""
    if not (first_estimate.cluster_scores and second_estimate.cluster_scores):
        return np.zeros_like(first_estimate.share)
    covariances = []
    for first_scores, second_scores in zip(first_estimate.cluster_scores, second_estimate.cluster_scores, strict=True):
        _, first_indices, second_indices = np.intersect1d(
            first_scores.cluster_ids, second_scores.cluster_ids, return_indices=True
        )
        covariances.append((first_scores.scores[first_indices] * second_scores.scores[second_indices]).sum(0))
    variances = [
        get_label_variance(estimate) / (estimate.t_correction * estimate.get_effective_sample_size())
        for estimate in (first_estimate, second_estimate)
    ]
    correlation = np.min(covariances, 0) / np.sqrt(variances[0] * variances[1])
    return np.clip(correlation, -1, _MAX_CORRELATION)


def estimate_difference(
    first_estimate: ShareEstimate, second_estimate: ShareEstimate
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first group's shares less the second's, and the lower and upper bounds of their 95% intervals."""
    correlation = _compute_correlation(first_estimate, second_estimate)
    lower_bounds, upper_bounds = compute_newcombe_interval(
        first_estimate.share, first_estimate.interval, second_estimate.share, second_estimate.interval, correlation
    )
    return first_estimate.share - second_estimate.share, lower_bounds, upper_bounds


def compute_additional_sample_sizes(
    estimate: ShareEstimate, margin: float, coded_count: int, uncoded_count: int
) -> list[int | None]:
    """Return, for each label, how many more coded posts make half its interval at most `margin`.

    The new posts are taken to be drawn as the `coded_count` were. None means that all `uncoded_count` are too few.
    """
    lower_bounds, upper_bounds = estimate.interval
    # Shares near a half need the most posts, so plan for one that is nearer to it by about a standard error.
    planning_shares = np.clip(0.5, (lower_bounds + estimate.share) / 2, (upper_bounds + estimate.share) / 2)
    planning_shares = np.nan_to_num(planning_shares, nan=0.5)
    candidate_counts = range(1, uncoded_count + 1)

    def find_sample_size(label_index: int) -> int | None:
        def reaches_margin(additional_count: int) -> bool:
            effective_sample_sizes = estimate.get_effective_sample_size(
                (coded_count + additional_count) / max(coded_count, 1)
            )
            planned_lower_bound, planned_upper_bound = compute_wilson_interval(
                planning_shares[label_index], effective_sample_sizes[label_index]
            )
            return bool(planned_upper_bound - planned_lower_bound + estimate.unverified_share.sum() <= 2 * margin)

        if upper_bounds[label_index] - lower_bounds[label_index] <= 2 * margin:
            return 0
        index = bisect_left(candidate_counts, True, key=reaches_margin)
        return candidate_counts[index] if index < len(candidate_counts) else None

    return [find_sample_size(label_index) for label_index in range(len(estimate.share))]
