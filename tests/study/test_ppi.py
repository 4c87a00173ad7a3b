"""The estimator on arrays, against ppi-python, statsmodels and SciPy, and in simulation."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from ppi_py import ppi_mean_ci, ppi_mean_pointestimate
from scipy.stats import binom, binomtest
from statsmodels.stats.proportion import confint_proportions_2indep

from stancelab.study.intervals import compute_wilson_interval
from stancelab.study.ppi import (
    LabelledSample,
    Population,
    compute_additional_sample_sizes,
    compute_ppi_means,
    compute_row_scores,
    estimate_difference,
    estimate_shares,
)

TRUE_SHARES = np.array([0.62, 0.35, 0.03])
SIGNAL_AND_BIAS_BY_MODEL_QUALITY = {
    "good": (4, 0),
    "biased": (3, [0, 0, 5]),
    "uninformative": (0, 0),
    "anticorrelated": (-3, 0),
}


def make_probabilities(rng, labels, model_quality):
    signal_strength, bias = SIGNAL_AND_BIAS_BY_MODEL_QUALITY[model_quality]
    odds = np.exp(signal_strength * labels + bias + 1.5 * rng.normal(size=labels.shape))
    return odds / odds.sum(1, keepdims=True)


def make_independent_posts(rng, post_count, model_quality):
    labels = np.eye(3)[rng.choice(3, post_count, p=TRUE_SHARES)]
    return labels, make_probabilities(rng, labels, model_quality)


def make_threads(rng, thread_count, model_quality):
    """Threads of unequal sizes, each with shares of its own around TRUE_SHARES."""
    thread_ids = np.repeat(np.arange(thread_count), rng.integers(10, 70, thread_count))
    thread_shares = rng.dirichlet(6 * TRUE_SHARES, thread_count)
    labels = rng.multinomial(1, thread_shares[thread_ids]).astype(float)
    return labels, make_probabilities(rng, labels, model_quality), thread_ids


def sample_first_rows(labels, sample_size):
    return LabelledSample.from_simple_random_sample(np.arange(sample_size), labels[:sample_size])


def draw_sample(rng, labels, sample_size):
    indices = rng.choice(len(labels), sample_size, replace=False)
    return LabelledSample.from_simple_random_sample(indices, labels[indices])


def get_variance(estimate):
    """The variance that the interval uses, before the correction for degrees of freedom."""
    return estimate.share * (1 - estimate.share) * (estimate.sampling_variance + estimate.population_variance)


def fit_reference_regression(population, sample, coefficients, label_index, cluster_ids):
    """PPI as one weighted regression: the sum of the rectifiers' mean and of the scaled predictions' mean."""
    predictions = coefficients[label_index] * population.probabilities[:, label_index]
    responses = np.r_[sample.labels[:, label_index] - predictions[sample.indices], predictions]
    indicators = np.repeat(np.eye(2), [len(sample.indices), len(predictions)], 0)
    weights = np.r_[sample.expansion_weights * population.weights[sample.indices], population.weights]
    options = {"groups": np.r_[cluster_ids[sample.indices], cluster_ids], "use_correction": False}
    fit = sm.WLS(responses, indicators, weights).fit(cov_type="cluster", cov_kwds=options)
    return fit.params.sum(), fit.cov_params().sum()


@pytest.mark.parametrize("model_quality", SIGNAL_AND_BIAS_BY_MODEL_QUALITY)
def test_ppi_means_equal_those_of_ppi_python(model_quality):
    labels, probabilities = make_independent_posts(np.random.default_rng(0), 3000, model_quality)
    population = Population.from_probabilities(probabilities)
    means, _ = compute_ppi_means(population, sample_first_rows(labels, 300))
    interval = estimate_shares(population, sample_first_rows(labels, 300)).interval
    for label_index in range(3):
        arrays = (labels[:300, label_index], probabilities[:300, label_index], probabilities[300:, label_index])
        assert means[label_index] == pytest.approx(ppi_mean_pointestimate(*arrays).item(), abs=1e-9)
        assert [bound[label_index] for bound in interval] == pytest.approx(
            np.ravel(ppi_mean_ci(*arrays, alpha=0.05)), abs=0.012
        )


@pytest.mark.parametrize("model_quality", ["good", "uninformative"])
@pytest.mark.parametrize(
    ("is_clustered", "is_weighted", "is_stratified"),
    [(True, False, False), (False, True, False), (False, False, True), (True, True, True)],
)
def test_variance_equals_that_of_statsmodels(model_quality, is_clustered, is_weighted, is_stratified):
    rng = np.random.default_rng(1)
    labels, probabilities, thread_ids = make_threads(rng, 500, model_quality)
    cluster_ids = thread_ids if is_clustered else np.arange(len(labels))
    weights = rng.uniform(0.2, 3, len(labels)) if is_weighted else np.ones(len(labels))
    inclusion_probabilities = np.where(is_stratified & (thread_ids % 4 == 0), 0.6, 0.2)
    indices = np.flatnonzero(rng.random(len(labels)) < inclusion_probabilities)
    population = Population(weights, probabilities, [cluster_ids] if is_clustered else [])
    sample = LabelledSample(indices, labels[indices], 1 / inclusion_probabilities[indices], np.ones(len(indices)))

    means, coefficients = compute_ppi_means(population, sample)
    row_scores = compute_row_scores(population, sample, coefficients)
    for label_index in range(2):
        reference_mean, reference_variance = fit_reference_regression(
            population, sample, coefficients, label_index, cluster_ids
        )
        assert means[label_index] == pytest.approx(reference_mean, abs=1e-9)
        assert (np.bincount(cluster_ids, row_scores[:, label_index]) ** 2).sum() == pytest.approx(
            reference_variance, rel=1e-6
        )
        # The interval's variance has small-sample corrections, which fade in a sample this large.
        assert get_variance(estimate_shares(population, sample))[label_index] == pytest.approx(
            reference_variance, rel=0.07
        )


def test_difference_equals_newcombes_interval_in_statsmodels():
    estimates = [
        estimate_shares(Population(np.ones(5000)), sample_first_rows(np.repeat(np.eye(2), counts, 0), sum(counts)))
        for counts in ([56, 14], [48, 32])
    ]
    _, lower_bounds, upper_bounds = estimate_difference(*estimates)
    assert (lower_bounds[0], upper_bounds[0]) == pytest.approx(
        confint_proportions_2indep(56, 70, 48, 80, method="newcomb")
    )


@pytest.mark.parametrize("model_quality", SIGNAL_AND_BIAS_BY_MODEL_QUALITY)
def test_intervals_cover_at_no_more_than_the_baseline_width(model_quality):
    rng = np.random.default_rng(1)
    coverage_flags = []
    widths = []
    for _ in range(1000):
        labels, probabilities = make_independent_posts(rng, 1000, model_quality)
        lower_bounds, upper_bounds = estimate_shares(
            Population.from_probabilities(probabilities), sample_first_rows(labels, 100)
        ).interval
        baseline_interval = estimate_shares(Population(np.ones(1000)), sample_first_rows(labels, 100)).interval
        coverage_flags.append((lower_bounds <= TRUE_SHARES) & (upper_bounds >= TRUE_SHARES))
        widths.append([upper_bounds - lower_bounds, baseline_interval[1] - baseline_interval[0]])
    assert np.mean(coverage_flags, 0).min() >= 0.93
    width, baseline_width = np.mean(widths, (0, 2))
    assert width <= baseline_width * (0.75 if model_quality == "good" else 1.001)


@pytest.mark.parametrize("model_quality", ["good", "uninformative"])
def test_intervals_cover_threads_only_with_clusters(model_quality):
    rng = np.random.default_rng(2)
    coverage_flags = []
    for _ in range(500):
        labels, probabilities, thread_ids = make_threads(rng, 25, model_quality)
        sample = draw_sample(rng, labels, 300)
        populations = [Population(np.ones(len(labels)), probabilities, clusters) for clusters in ([thread_ids], [])]
        intervals = [estimate_shares(population, sample).interval for population in populations]
        coverage_flags.append(
            [(lower_bounds <= TRUE_SHARES) & (upper_bounds >= TRUE_SHARES) for lower_bounds, upper_bounds in intervals]
        )
    clustered_coverage, independent_coverage = np.mean(coverage_flags, (0, 2))
    assert clustered_coverage >= 0.93
    assert independent_coverage < 0.8


def test_difference_interval_uses_the_covariance_within_clusters():
    rng = np.random.default_rng(3)
    coverage_flags = []
    width_ratios = []
    for _ in range(300):
        labels, probabilities, thread_ids = make_threads(rng, 25, "good")
        estimates = [
            estimate_shares(
                Population(np.ones(len(labels[half_slice])), probabilities[half_slice], [thread_ids[half_slice]]),
                draw_sample(rng, labels[half_slice], 150),
            )
            for half_slice in (slice(0, None, 2), slice(1, None, 2))
        ]
        _, lower_bounds, upper_bounds = estimate_difference(*estimates)
        coverage_flags.append((lower_bounds <= 0) & (upper_bounds >= 0))
        width_ratios.append(
            (upper_bounds - lower_bounds)[0]
            / np.hypot(*(np.diff(estimate.interval, axis=0)[0, 0] for estimate in estimates))
        )
    assert np.mean(coverage_flags, 0).min() >= 0.93
    assert np.mean(width_ratios) < 0.75


def test_intervals_cover_with_heavy_tailed_weights():
    rng = np.random.default_rng(4)
    coverage_flags = []
    for _ in range(400):
        labels, probabilities = make_independent_posts(rng, 3000, "biased")
        likes = rng.lognormal(0, 1 + labels[:, 1])
        true_share = np.average(labels, 0, likes)
        lower_bounds, upper_bounds = estimate_shares(
            Population(likes, probabilities), sample_first_rows(labels, 200)
        ).interval
        coverage_flags.append((lower_bounds <= true_share) & (true_share <= upper_bounds))
    assert np.mean(coverage_flags, 0).min() >= 0.93


def test_intervals_cover_for_a_model_without_errors_in_the_sample():
    rng = np.random.default_rng(2)
    coverage_flags = []
    for _ in range(600):
        labels = rng.choice(2, 5000)
        population = Population.from_probabilities(np.eye(2)[labels * (rng.random(len(labels)) > 0.04)])
        lower_bounds, upper_bounds = estimate_shares(population, sample_first_rows(np.eye(2)[labels], 100)).interval
        coverage_flags.append(lower_bounds[1] <= 0.5 <= upper_bounds[1])
    assert np.mean(coverage_flags) >= 0.93


def test_interval_is_uninformative_with_one_cluster():
    labels, probabilities = make_independent_posts(np.random.default_rng(0), 500, "good")
    lower_bounds, upper_bounds = estimate_shares(
        Population(np.ones(500), probabilities, [np.zeros(500)]), sample_first_rows(labels, 200)
    ).interval
    assert lower_bounds.max() < 1e-3
    assert upper_bounds.min() > 1 - 1e-3


@pytest.mark.parametrize("sample_size", [100, 200, 500])
def test_wilson_interval_equals_scipy_and_covers_rare_labels(sample_size):
    expected = binomtest(3 * sample_size // 10, sample_size).proportion_ci(method="wilson")
    assert compute_wilson_interval(np.array(0.3), sample_size) == pytest.approx(expected)
    counts = np.arange(sample_size + 1)
    lower_bounds, upper_bounds = compute_wilson_interval(counts / sample_size, sample_size)
    for true_share in np.linspace(0.0005, 0.5, 300):
        assert (
            binom.pmf(
                counts[(lower_bounds <= true_share) & (true_share <= upper_bounds)], sample_size, true_share
            ).sum()
            >= 0.93
        )


@given(st.integers(0, 10**6), st.integers(0, 60), st.integers(2, 6), st.booleans(), st.integers(0, 9))
def test_estimate_shares_returns_a_distribution_within_its_intervals(
    seed, sample_size, label_count, is_weighted, cluster_count
):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.full(label_count, rng.choice([0.02, 1, 500])), 60)
    labels = np.eye(label_count)[rng.integers(rng.integers(1, label_count + 1), size=sample_size)]
    weights = np.floor(rng.lognormal(0, 2, 60)) if is_weighted else np.ones(60)
    clusterings = [rng.integers(cluster_count, size=60)] if cluster_count else []
    sample = LabelledSample(
        np.arange(sample_size), labels, rng.uniform(1, 5, sample_size), rng.uniform(1, 3, sample_size)
    )
    estimate = estimate_shares(Population(weights, probabilities, clusterings), sample)
    lower_bounds, upper_bounds = estimate.interval
    assert (lower_bounds >= 0).all()
    assert (upper_bounds <= 1).all()
    assert (lower_bounds < upper_bounds).all()
    if weights[:sample_size].any():
        assert estimate.share.sum() == pytest.approx(1)
        assert (lower_bounds <= estimate.share).all()
        assert (estimate.share <= upper_bounds + 1e-12).all()
    else:
        assert np.isnan(estimate.share).all()
        assert (upper_bounds - lower_bounds == 1).all()


@pytest.mark.parametrize("is_clustered", [False, True])
def test_additional_sample_size_reaches_the_margin(is_clustered):
    rng = np.random.default_rng(4)
    labels, probabilities, thread_ids = make_threads(rng, 600, "good")
    shuffled_indices = rng.permutation(len(labels))
    population = Population(
        np.ones(len(shuffled_indices)),
        probabilities[shuffled_indices],
        [thread_ids[shuffled_indices]] if is_clustered else [],
    )

    def get_additional_sizes(margin):
        estimate = estimate_shares(population, sample_first_rows(labels[shuffled_indices], 300))
        return compute_additional_sample_sizes(estimate, margin, 300, len(shuffled_indices) - 300)

    lower_bounds, upper_bounds = estimate_shares(
        population, sample_first_rows(labels[shuffled_indices], 300 + get_additional_sizes(0.022)[0])
    ).interval
    assert 0.018 < (upper_bounds - lower_bounds)[0] / 2 < 0.0235
    assert get_additional_sizes(0.3) == [0, 0, 0]
    assert (get_additional_sizes(0.01)[0] is None) == is_clustered
