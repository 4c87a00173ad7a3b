"""Learning curves of uncertainty sampling (`stancelab sample --model`) against random sampling.

    python recipes/simulate_picking.py --model best --data semeval covid19

Both start from the same random posts. Then, round by round, the model is trained and more posts get their true label.
Sizes are for each target. Scores are on a held-out quarter of the training rows. No test set is used.
"""

import argparse
import logging
from collections.abc import Iterator

import numpy as np
from simulate_shares import load_training_rows, train_and_predict

from stancelab.core.posts import Posts, group_indices_by_value
from stancelab.datasets.corpus import Corpus
from stancelab.evaluation.metrics import compute_scores
from stancelab.study.uncertainty_sampling import rank_by_margin

POSTS_PER_TARGET_BY_ROUND = (40, 70, 100, 130, 200)


def compute_learning_curve(
    corpus: Corpus, pool_posts: Posts, test_posts: Posts, model_name: str, seed: int, uses_uncertainty: bool
) -> Iterator[float]:
    """Yield macro-F1 at each size, as the mean over targets."""
    target_indices = np.unique(pool_posts.targets, return_inverse=True)[1]
    selection_order = np.random.default_rng(seed).permutation(len(pool_posts))
    is_coded = np.zeros(len(pool_posts), bool)
    for added_count in np.diff([0, *POSTS_PER_TARGET_BY_ROUND]):
        uncoded_indices = selection_order[~is_coded[selection_order]]
        for positions in group_indices_by_value(target_indices[uncoded_indices].tolist()).values():
            is_coded[uncoded_indices[positions[:added_count]]] = True
        should_rank_pool = uses_uncertainty and is_coded.sum() < POSTS_PER_TARGET_BY_ROUND[-1] * (
            target_indices.max() + 1
        )
        result = train_and_predict(
            corpus,
            pool_posts.filter_rows(is_coded),
            test_posts + pool_posts if should_rank_pool else test_posts,
            model_name,
            seed,
        )
        predictions = result.predictions["test"]
        yield compute_scores(test_posts, predictions.predicted_indices[: len(test_posts)], corpus.labels, "macro_f1")[
            "macro_f1_target_mean"
        ]
        if should_rank_pool:
            candidate_indices = np.flatnonzero(~is_coded)
            selection_order = candidate_indices[
                rank_by_margin(
                    predictions.probabilities[len(test_posts) :][candidate_indices],
                    target_indices[candidate_indices],
                    seed,
                )
            ]


def compare_strategies(dataset_name: str, model_name: str, seed_count: int) -> None:
    """Print the learning curves of random and of uncertainty sampling."""
    corpus = load_training_rows(dataset_name)
    scores = np.empty((2, seed_count, len(POSTS_PER_TARGET_BY_ROUND)))
    for seed in range(seed_count):
        is_held_out = np.random.default_rng([seed, 1]).random(len(corpus.train)) < 0.25
        pool_posts = corpus.train.filter_rows(~is_held_out)
        test_posts = corpus.train.filter_rows(is_held_out)
        for strategy_index, uses_uncertainty in enumerate((False, True)):
            scores[strategy_index, seed] = list(
                compute_learning_curve(corpus, pool_posts, test_posts, model_name, seed, uses_uncertainty)
            )
    score_gains = scores[1] - scores[0]
    values_by_row_title = {"random": scores[0].mean(0), "uncertain": scores[1].mean(0), "gain": score_gains.mean(0)}
    values_by_row_title["its standard error"] = score_gains.std(0, ddof=1) / seed_count**0.5
    print(f"{dataset_name:20}", *(f"{post_count:6}" for post_count in POSTS_PER_TARGET_BY_ROUND))
    for name, values in values_by_row_title.items():
        print(f"{name:20}", *(f"{value:6.1f}" for value in values), flush=True)


def main() -> None:
    """Compare the strategies on each data set."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", nargs="+", default=["semeval", "covid19"])
    parser.add_argument("--model", default="svm", help="best, fast or a model's name (default: svm)")
    parser.add_argument("--seeds", type=int, default=5, help="number of seeds, starting from 0 (default: 5)")
    arguments = parser.parse_args()
    logging.getLogger("stancelab").setLevel(logging.ERROR)
    for dataset_name in arguments.data:
        compare_strategies(dataset_name, arguments.model, arguments.seeds)


if __name__ == "__main__":
    main()
