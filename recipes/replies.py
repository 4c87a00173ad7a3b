"""What context adds on MT-CSD's test set, with and without labels: the table of docs/results.md.

    python recipes/replies.py --device gpu
    python recipes/replies.py --encoder nli-base --shots 100 --test-rows 200

Without options, it uses every row and the encoder of `experiment=best`, which takes hours on a CPU.
"""

import argparse
from dataclasses import replace

import numpy as np

from stancelab.configuration.compose import compose_settings
from stancelab.core.posts import Posts, group_indices_by_value
from stancelab.core.predictions import Predictions
from stancelab.datasets.corpus import Corpus
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from stancelab.evaluation.bootstrap import compute_bootstrap_scores, compute_percentile_interval
from stancelab.evaluation.metrics import score_predictions
from stancelab.experiment.pipeline import train_and_evaluate


def load_sample(use_context: bool, shots: int | None, test_row_count: int | None) -> Corpus:
    """Return MT-CSD with at most `shots` training rows and `test_row_count` test rows per target."""
    corpus = load_corpus(DataSettings(name="mtcsd", use_context=use_context, shots=shots))
    if test_row_count is None:
        return corpus
    return replace(corpus, test=replace(corpus, train=corpus.test).sample_shots(test_row_count, seed=0).train)


def predict_test_rows(corpus: Corpus, use_labels: bool, encoder: str, device: str) -> Predictions:
    """Return the test predictions of `experiment=best`, or of the zero-shot model, with `encoder`."""
    overrides: dict[str, object] = {"data": "mtcsd", "trainer": device}
    if use_labels:
        overrides |= {"experiment": "best", "model.members.en": [{"model": "frozen", "encoder": encoder}, "svm"]}
    else:
        overrides |= {"model": "entailment", "model.encoder": encoder}
        corpus = replace(corpus, train=Posts(), dev=Posts())
    result = train_and_evaluate(compose_settings(overrides, {}), corpus)
    return result.predictions["test"]


def format_row(name: str, alone: Predictions, with_context: Predictions) -> str:
    """Return a table row of both target means, and of their difference with its paired 95% interval."""
    posts = alone.posts
    differences_by_target = []
    for row_indices in group_indices_by_value(posts.targets).values():
        y_pred_by_model = [predictions.predicted_indices[None, row_indices] for predictions in (alone, with_context)]
        scores = compute_bootstrap_scores(posts.labels[row_indices], y_pred_by_model, alone.labels, "f_avg")
        differences_by_target.append(scores[1] - scores[0])
    low, high = compute_percentile_interval(np.mean(differences_by_target, 0))
    alone_score = score_predictions(alone, "f_avg")["f_avg_target_mean"]
    context_score = score_predictions(with_context, "f_avg")["f_avg_target_mean"]
    difference = context_score - alone_score
    return f"| {name} | {alone_score:.1f} | {context_score:.1f} | {difference:+.1f} | {low:+.1f} to {high:+.1f} |"


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--encoder", default="nli", help="an encoder's alias or name (default: nli)")
    parser.add_argument("--shots", type=int, help="the number of training rows per target (default: all)")
    parser.add_argument("--test-rows", type=int, help="the number of test rows per target (default: all)")
    parser.add_argument("--device", choices=("cpu", "gpu"), default="cpu")
    arguments = parser.parse_args()
    corpora = [load_sample(use_context, arguments.shots, arguments.test_rows) for use_context in (False, True)]
    print("| Model | Reply alone | With context | Difference | 95% interval |")
    print("|---|--:|--:|--:|--:|")
    for name, use_labels in (("No labels", False), ("`best`", True)):
        predictions = [predict_test_rows(corpus, use_labels, arguments.encoder, arguments.device) for corpus in corpora]
        print(format_row(name, *predictions), flush=True)


if __name__ == "__main__":
    main()
