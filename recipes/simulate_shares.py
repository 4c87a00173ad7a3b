"""Coverage and width of `stancelab estimate`'s intervals, on benchmarks whose true shares are known.

    python recipes/simulate_shares.py fixed --model best --data semeval nlpcc covid19
    python recipes/simulate_shares.py trained --model best --data covid19

fixed:   a model that learned from other posts, unchanged and distorted in four ways.
trained: the coded posts also train the model, which is trained anew in each trial.

No test set is used.
"""

import argparse
import logging
from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np

from stancelab.configuration.compose import compose_settings
from stancelab.configuration.schema import Settings
from stancelab.core.posts import Posts, group_indices_by_value
from stancelab.core.predictions import softmax
from stancelab.datasets.corpus import Corpus
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from stancelab.experiment.pipeline import ExperimentResult, train_and_evaluate
from stancelab.study.ppi import LabelledSample, Population, ShareEstimate, estimate_shares

POST_COUNT = 10_000
SAMPLE_SIZES = (100, 200, 500)
RARE_SHARE = 0.03
# Subsampling limits the encoders' running time.
ROWS_PER_TARGET = {"covid19": 500}


def load_training_rows(name: str) -> Corpus:
    """Return a benchmark with its training rows alone."""
    corpus = load_corpus(DataSettings(name=name, shots=ROWS_PER_TARGET.get(name)))
    return replace(corpus, dev=Posts(), test=Posts(), unlabelled=Posts(), test_subset_masks={})


@cache
def get_settings(model_name: str) -> Settings:
    """Return the settings of a model or an experiment."""
    override = {"experiment": model_name} if model_name in ("best", "fast") else {"model": model_name}
    return compose_settings({"data": "custom", "data.train": "table", **override}, {})


def train_and_predict(
    corpus: Corpus, train_posts: Posts, unseen_posts: Posts, model_name: str, seed: int
) -> ExperimentResult:
    """Run `stancelab train` with `unseen_posts` as its test set, since a test set's features are cached."""
    settings = get_settings(model_name).model_copy(update={"seed": seed})
    return train_and_evaluate(settings, replace(corpus, train=train_posts, test=unseen_posts))


def distort_probabilities(probabilities: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the original probabilities and four degraded versions, by name."""
    label_count = probabilities.shape[1]
    biased_probabilities = softmax(np.log(probabilities + 1e-9) + 3 * (np.arange(label_count) == 0))
    return {
        "original": probabilities,
        "biased": biased_probabilities,
        "biased and certain": np.eye(label_count)[biased_probabilities.argmax(1)],
        "labels swapped": np.roll(probabilities, 1, 1),
        "noise": rng.dirichlet(np.full(label_count, 0.5), len(probabilities)),
    }


def estimate_from_first_rows(population: Population, labels: np.ndarray) -> ShareEstimate:
    """Estimate the shares from the one-hot labels of the population's first rows."""
    return estimate_shares(population, LabelledSample.from_simple_random_sample(np.arange(len(labels)), labels))


def measure_trial(estimate: ShareEstimate, baseline: ShareEstimate, true_shares: np.ndarray) -> np.ndarray:
    """Return, for each label: whether the interval holds the truth, its width, the baseline's width, and the shift.

    The baseline uses the coded posts alone and is unbiased, so the mean shift from its share is the bias.
    """
    lower_bounds, upper_bounds = estimate.interval
    baseline_lower_bounds, baseline_upper_bounds = baseline.interval
    is_covered = (lower_bounds <= true_shares) & (true_shares <= upper_bounds)
    return np.array(
        [
            is_covered,
            upper_bounds - lower_bounds,
            baseline_upper_bounds - baseline_lower_bounds,
            estimate.share - baseline.share,
        ]
    )


def simulate_target(
    labels: np.ndarray, probabilities: np.ndarray, row_probabilities: np.ndarray, trial_count: int, seed: int
) -> dict[tuple[str, int], np.ndarray]:
    """Return the mean trial result by model and sample size. Each trial draws a new file, and codes its first posts."""
    rng = np.random.default_rng(seed)
    one_hot_labels = np.eye(probabilities.shape[1])[labels]
    probabilities_by_model = distort_probabilities(probabilities, rng)
    trial_results = defaultdict(list)
    for _ in range(trial_count):
        coded_indices = rng.choice(len(labels), max(SAMPLE_SIZES), p=row_probabilities)
        uncoded_counts = rng.multinomial(POST_COUNT - len(coded_indices), row_probabilities)
        row_indices = np.concatenate([coded_indices, np.repeat(np.arange(len(labels)), uncoded_counts)])
        populations = {
            name: Population.from_probabilities(values[row_indices]) for name, values in probabilities_by_model.items()
        }
        for sample_size in SAMPLE_SIZES:
            baseline = estimate_from_first_rows(
                Population(np.ones(POST_COUNT)), one_hot_labels[row_indices[:sample_size]]
            )
            for name, population in populations.items():
                estimate = estimate_from_first_rows(population, one_hot_labels[row_indices[:sample_size]])
                trial_results[name, sample_size].append(
                    measure_trial(estimate, baseline, row_probabilities @ one_hot_labels)
                )
    return {key: np.mean(values, 0) for key, values in trial_results.items()}


def print_row(name: str, sample_size: int, target_results: list[np.ndarray], label_slice: slice = slice(None)) -> None:
    """Print the mean trial results of some targets."""
    coverage, width, baseline_width, bias = np.array(target_results)[..., label_slice].transpose(1, 0, 2)
    width_ratio = width.mean() / baseline_width.mean()
    print(
        f"{name:42} {sample_size:5} {100 * coverage.mean():8.1f} {100 * coverage.mean(0).min():6.1f} "
        f"{100 * coverage.min():6.1f} {width_ratio:6.3f} {sample_size / width_ratio**2:6.0f} "
        f"{100 * abs(bias).max():5.1f}",
        flush=True,
    )


def print_header() -> None:
    """Print what the columns mean."""
    print("Coverage is the mean, the lowest of a label, and the lowest of a label and target. Width is relative to")
    print("the coded posts alone, and ESS is the effective sample size. Bias is the largest, in points.")
    print(f"{'':42} coded coverage  label target  width    ESS  bias")


def simulate_fixed_model(dataset_name: str, model_name: str, trial_count: int) -> None:
    """Simulate a model that learned from other posts, with the labels as they are and with a rare first label."""
    corpus = load_training_rows(dataset_name)
    predictions = train_and_predict(corpus, corpus.train, Posts(), model_name, 0).predictions["cv"]
    for is_rare in (False, True):
        trial_results = defaultdict(list)
        for seed, row_indices in enumerate(group_indices_by_value(predictions.posts.targets).values()):
            labels = predictions.posts.labels[row_indices]
            row_probabilities = np.full(len(row_indices), 1 / len(row_indices))
            if is_rare:
                has_first_label = labels == 0
                row_probabilities = np.where(
                    has_first_label, RARE_SHARE / has_first_label.sum(), (1 - RARE_SHARE) / (~has_first_label).sum()
                )
            means = simulate_target(
                labels, predictions.probabilities[row_indices], row_probabilities, trial_count, seed
            )
            for key, mean in means.items():
                trial_results[key].append(mean)
        suffix = f", a {RARE_SHARE:.0%} label" if is_rare else ""
        for (name, sample_size), target_results in sorted(trial_results.items()):
            print_row(f"{dataset_name}, {name}{suffix}", sample_size, target_results, slice(1 if is_rare else None))


def simulate_trained_model(dataset_name: str, model_name: str, trial_count: int) -> None:
    """Simulate a model that the coded posts train. The truth is the share in the file itself."""
    corpus = load_training_rows(dataset_name)
    sample_size = SAMPLE_SIZES[0]
    posts = corpus.train
    one_hot_labels = np.eye(len(corpus.labels))[posts.labels]
    trial_results = defaultdict(list)
    widths = []
    for seed in range(trial_count):
        rng = np.random.default_rng(seed)
        for target, row_indices in group_indices_by_value(posts.targets).items():
            row_indices = rng.permutation(row_indices)
            result = train_and_predict(
                corpus,
                posts.select_rows(row_indices[:sample_size]),
                posts.select_rows(row_indices[sample_size:]),
                model_name,
                seed,
            )
            probabilities = np.concatenate([result.predictions[split].probabilities for split in ("cv", "test")])
            estimate = estimate_from_first_rows(
                Population.from_probabilities(probabilities), one_hot_labels[row_indices[:sample_size]]
            )
            baseline = estimate_from_first_rows(
                Population(np.ones(len(row_indices))), one_hot_labels[row_indices[:sample_size]]
            )
            trial_results[target].append(measure_trial(estimate, baseline, one_hot_labels[row_indices].mean(0)))
            large_file_estimate = replace(
                estimate, population_variance=estimate.population_variance * len(row_indices) / POST_COUNT
            )
            widths.append([np.diff(shares.interval, axis=0).mean() for shares in (large_file_estimate, baseline)])
    print_row(
        f"{dataset_name}, trained on the coded posts",
        sample_size,
        [np.mean(values, 0) for values in trial_results.values()],
    )
    width, baseline_width = np.mean(widths, 0)
    effective_size = sample_size * (baseline_width / width) ** 2
    print(f"  With that model and {POST_COUNT:,} posts, the ESS would be {effective_size:.0f}", flush=True)


def main() -> None:
    """Run the simulation that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("simulation", choices=("fixed", "trained"))
    parser.add_argument("--data", nargs="+", default=["semeval", "nlpcc", "covid19"])
    parser.add_argument("--model", default="svm", help="best, fast or a model's name (default: svm)")
    parser.add_argument("--trials", type=int, help="for each target, seeded from 0 (default: 1000; trained: 50)")
    arguments = parser.parse_args()
    logging.getLogger("stancelab").setLevel(logging.ERROR)
    print_header()
    for dataset_name in arguments.data:
        if arguments.simulation == "fixed":
            simulate_fixed_model(dataset_name, arguments.model, arguments.trials or 1000)
        else:
            simulate_trained_model(dataset_name, arguments.model, arguments.trials or 50)


if __name__ == "__main__":
    main()
