"""Selects a general head's hyperparameters, and scores that selection by leave-one-data-set-out validation."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from build import HeadSettings, TrainingData, compute_features, fit_ridge, load_training_data

from stancelab.core.labels import NONE, STANCES
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from stancelab.encoders.encoder import Encoder
from stancelab.encoders.hub import find_encoder
from stancelab.evaluation.metrics import compute_confusion_matrix, compute_metric
from stancelab.utils.runtime import configure_cli_process

IMPLICIT_WEIGHTS = (0, 1, 2)
NEWS_WEIGHTS = (0, 1)
FEED_WEIGHTS = (0, 2)
L2_VALUES = (0.001, 0.003, 0.01)
AGAINST_OFFSETS = (0.0, 0.05, 0.1)
NONE_OFFSETS = (-0.25, -0.2, -0.15, -0.1, -0.05, 0.0, 0.05, 0.1)


@dataclass(frozen=True)
class ValidationSet:
    """The features and labels of one data set, and the name of its metric."""

    name: str
    metric: str
    features: np.ndarray
    labels: np.ndarray

    def evaluate_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """Return the confusion matrix of a head's `outputs`. NONE is ruled out if no row has that label."""
        if NONE not in self.labels:
            outputs = outputs[:, :NONE]
        return compute_confusion_matrix(self.labels, outputs.argmax(1), STANCES)


def evaluate_candidates(
    data: TrainingData, features: np.ndarray, layer_count: int, validation_sets: Sequence[ValidationSet]
) -> Iterator[tuple[HeadSettings, list[np.ndarray]]]:
    """Yield each point of the grid with its confusion matrix on each validation set."""
    feed_weights = FEED_WEIGHTS if len(data.feed) else (0,)
    for implicit_weight, news_weight, feed_weight, l2 in product(
        IMPLICIT_WEIGHTS, NEWS_WEIGHTS, feed_weights, L2_VALUES
    ):
        settings = HeadSettings(implicit_weight, news_weight, feed_weight, l2)
        sample_weights = data.get_sample_weights(settings)
        head = fit_ridge(features, data.posts.labels, sample_weights, layer_count, l2)
        outputs = [(dataset.features - head["mean"]) @ head["slopes"] + head["bias"] for dataset in validation_sets]
        for against_offset, none_offset in product(AGAINST_OFFSETS, NONE_OFFSETS):
            offsets = np.array([0, against_offset, none_offset])
            matrices = [
                dataset.evaluate_outputs(dataset_outputs + offsets)
                for dataset, dataset_outputs in zip(validation_sets, outputs, strict=True)
            ]
            yield replace(settings, against_offset=against_offset, none_offset=none_offset), matrices


def select_leaving_one_out(scores: np.ndarray) -> list[int]:
    """Return, for each data set, the candidate with the best mean score on the other sets.

    `scores` has the shape (candidate_count, dataset_count).
    """
    return [int(np.delete(scores, index, axis=1).mean(1).argmax()) for index in range(scores.shape[1])]


def format_recalls(matrix: np.ndarray) -> str:
    """Return the recall of FAVOR, AGAINST and NONE in percent, with a dash for a label that has no rows."""
    counts = zip(matrix.diagonal(), matrix.sum(1), strict=True)
    return ", ".join(f"{100 * correct / total:.0f}" if total else "–" for correct, total in counts)


def main() -> None:
    """Print the selected hyperparameters and a table of the validation scores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("news_path", type=Path, help="NewsMTSC's train.jsonl")
    parser.add_argument("--role", choices=["nli", "nli-base"], default="nli")
    parser.add_argument("--language", choices=["en", "other"], default="en")
    parser.add_argument("--layers", nargs="+", type=int, required=True, help="the layers to read, counted from 1")
    parser.add_argument("--f-avg", nargs="+", type=Path, default=[], help="labelled files to score by F_avg")
    parser.add_argument("--macro-f1", nargs="+", type=Path, default=[], help="labelled files to score by macro-F1")
    arguments = parser.parse_args()
    metric_by_path = dict.fromkeys(arguments.f_avg, "f_avg") | dict.fromkeys(arguments.macro_f1, "macro_f1")
    if len(metric_by_path) < 2:
        parser.error(f"--f-avg and --macro-f1 must name at least 2 files in total, got {len(metric_by_path)}.")
    configure_cli_process()

    encoder = Encoder.from_source(find_encoder(arguments.role, arguments.language))
    layers = arguments.layers
    validation_sets = []
    for path, metric in metric_by_path.items():
        posts = load_corpus(DataSettings(train=[str(path)])).train.clean_texts()
        validation_sets.append(ValidationSet(path.stem, metric, compute_features(encoder, layers, posts), posts.labels))
    data = load_training_data(arguments.language, arguments.news_path)
    features = compute_features(encoder, layers, data.posts)
    matrices_by_candidate = dict(evaluate_candidates(data, features, len(layers), validation_sets))

    # The shape is (candidate_count, dataset_count, 3, 3).
    matrices = np.array(list(matrices_by_candidate.values()))
    scores = np.column_stack(
        [compute_metric(dataset.metric, matrices[:, index], STANCES) for index, dataset in enumerate(validation_sets)]
    )
    selected_index = int(scores.mean(1).argmax())
    print(f"Selected on all sets: {list(matrices_by_candidate)[selected_index]}")
    print("| Set | Rows | Selected without it | Recall | Selected on all | Recall |")
    for set_index, held_out_index in enumerate(select_leaving_one_out(scores)):
        dataset = validation_sets[set_index]
        cells = [dataset.name, str(len(dataset.labels))]
        for candidate_index in (held_out_index, selected_index):
            cells += [f"{scores[candidate_index, set_index]:.1f}", format_recalls(matrices[candidate_index, set_index])]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
