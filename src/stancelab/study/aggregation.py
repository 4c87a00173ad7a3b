"""Collects a model's probabilities for a table's rows, out of fold where a row trained the model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from stancelab.core.posts import Posts
from stancelab.core.predictions import FailureCause, Predictions
from stancelab.errors import StanceError
from stancelab.inference.stance_model import StanceModel
from stancelab.study.coded_sample import CodedSample
from stancelab.study.grouping import split_by_group
from stancelab.study.post_index import PostIndex
from stancelab.study.ppi import Population
from stancelab.study.record_linkage import AnnotatedPost
from stancelab.study.sample_weights import WeightedSample
from stancelab.study.subsampling import Subsample

# Encodings in which a coded file may have been saved before it trained the model.
_LOSSY_ENCODINGS = ("cp1252", "ascii")
_MAX_CONFIDENCE_Z_SCORE = 4.5
_FAILURE_RATE_SIGNIFICANCE_LEVEL = 0.001
# A subsample with more than this fraction of the rows saves too little, so every row is predicted.
_MAX_SUBSAMPLE_FRACTION = 0.5

# Takes ascending indices of the table's rows, and yields their predictions in consecutive chunks.
PredictRows = Callable[[np.ndarray], Iterable[Predictions]]


@dataclass(frozen=True)
class PopulationPredictions:
    """The model's probabilities. Each array has one entry for each row of the table."""

    # (rows, labels). A post without a prediction has equal probabilities, which leaves an estimate unbiased.
    probabilities: np.ndarray
    is_out_of_fold: np.ndarray
    # Whether the model may have seen the row's label, and has no out-of-fold probabilities for it.
    is_in_sample: np.ndarray
    # The posts that were predicted, or None if all were.
    subsample: Subsample | None = None


def _iterate_text_versions(post: AnnotatedPost) -> Iterator[str]:
    for text in filter(None, [post.text, *post.other_texts]):
        yield text
        if not text.isascii():
            yield from (text.encode(encoding, "replace").decode(encoding) for encoding in _LOSSY_ENCODINGS)


def _find_edited_training_indices(model: StanceModel, index: PostIndex, sample: WeightedSample) -> np.ndarray:
    """Return each sample row's index among the training rows, or -1, by the texts that the coded files hold."""
    unit_indices, first_positions = np.unique(sample.rows.unit_indices, return_index=True)
    texts = []
    targets = []
    contexts = []
    text_unit_indices = []
    for unit_index, row_index in zip(unit_indices, sample.rows.indices[first_positions], strict=True):
        unit_posts = sample.posts_by_unit[unit_index]
        for text, context in {
            (text, post.context or "") for post in unit_posts for text in _iterate_text_versions(post)
        }:
            texts.append(text)
            contexts.append(context)
            targets.append(index.targets[index.target_indices[row_index]])
            text_unit_indices.append(unit_index)
    training_indices = np.full(len(sample.posts_by_unit), -1)
    np.maximum.at(
        training_indices,
        np.array(text_unit_indices, int),
        model.training_rows.find_indices(Posts.from_texts(texts, targets, contexts=contexts)),
    )
    # A near duplicate that inherited a label has a text of its own, which did not train the model.
    return np.where(sample.rows.has_near_duplicate_label, -1, training_indices[sample.rows.unit_indices])


def _is_overconfident(
    probabilities: np.ndarray, index: PostIndex, sample: WeightedSample, subsample: Subsample | None
) -> bool:
    """Return whether the model is far more confident on a random sample than on all posts, as on training rows."""
    sample_rows = sample.rows
    weights = sample_rows.expansion_weights / sample_rows.expansion_weights.sum()
    target_weights = np.bincount(index.target_indices[sample_rows.indices], weights)
    confidence = (probabilities**2).sum(1, dtype=float)
    relative_variance = sample_rows.compute_variance_factors() @ weights**2
    population_variance = 0.0
    for target_weight, row_indices in zip(
        target_weights, split_by_group(index.target_indices, len(index.targets)), strict=False
    ):
        if not target_weight:
            continue
        population = Population(np.ones(len(row_indices)))
        if subsample:
            population = subsample.apply_design(population, row_indices)
        confidence[row_indices] -= population.probability_weights @ confidence[row_indices]
        population_variance += target_weight * (population.probability_weights @ confidence[row_indices] ** 2)
        relative_variance += target_weight**2 * population.design_variance
    variance = max(population_variance, weights @ confidence[sample_rows.indices] ** 2)
    standard_error = np.sqrt(variance * relative_variance)
    return bool(weights @ confidence[sample_rows.indices] > _MAX_CONFIDENCE_Z_SCORE * standard_error + 1e-6)


class PredictionCollector:
    """Predicts a table's rows on demand, each at most once, and finds those that trained the model."""

    def __init__(
        self, model: StanceModel, predict_rows: PredictRows, index: PostIndex, coded_sample: CodedSample
    ) -> None:
        self._model = model
        self._predict_rows = predict_rows
        self._index = index
        self._coded_sample = coded_sample
        row_count = len(index.target_indices)
        self._probabilities = np.full((row_count, len(model.labels)), 1 / len(model.labels), np.float32)
        self._is_predicted = np.zeros(row_count, bool)
        self._training_indices = np.full(row_count, -1)
        self._is_server_failure = np.zeros(row_count, bool)

    def require_equal_failure_rates(self) -> None:
        """Raise `StanceError` if a server failed at different rates on the coded rows and on the other predicted rows.

        The coded rows correct the predictions only if both were made alike. An outage, or a cache, can break that.
        """
        if not self._is_server_failure.any():
            return
        from scipy.stats import fisher_exact

        is_coded = np.zeros(len(self._is_predicted), bool)
        is_coded[self._coded_sample.weighted_sample.rows.indices] = True
        coded_counts = np.bincount(self._is_server_failure[self._is_predicted & is_coded], minlength=2)
        uncoded_counts = np.bincount(self._is_server_failure[self._is_predicted & ~is_coded], minlength=2)
        if fisher_exact([coded_counts, uncoded_counts]).pvalue < _FAILURE_RATE_SIGNIFICANCE_LEVEL:
            raise StanceError(
                f"The server failed on {coded_counts[1]:,} of {coded_counts.sum():,} coded posts, but on "
                f"{uncoded_counts[1]:,} of {uncoded_counts.sum():,} others, which would bias the shares. Repeat the "
                "command to retry those posts, or use another model."
            )

    def collect_predictions(self, subsample: Subsample | None = None) -> PopulationPredictions:
        """Return the predictions for every row, or with a small `subsample` for the first copy of each of its posts."""
        max_post_count = _MAX_SUBSAMPLE_FRACTION * len(self._index.post_row_indices)
        if subsample is None or subsample.is_selected.sum() > max_post_count:
            self._predict_missing_rows(self._index.post_row_indices)
            return self._replace_training_rows(self._probabilities.copy(), self._training_indices.copy(), None)
        distinct_posts = subsample.distinct_posts
        self._predict_missing_rows(np.sort(distinct_posts.first_row_indices[subsample.is_selected]))
        source_row_indices = distinct_posts.first_row_indices[distinct_posts.post_indices]
        return self._replace_training_rows(
            self._probabilities[source_row_indices],
            self._training_indices[source_row_indices],
            None if subsample.is_complete else subsample,
        )

    def _predict_missing_rows(self, row_indices: np.ndarray) -> None:
        row_indices = row_indices[~self._is_predicted[row_indices]]
        if not len(row_indices):
            return
        start = 0
        for chunk in self._predict_rows(row_indices):
            chunk_row_indices = row_indices[start : start + len(chunk.posts)]
            self._probabilities[chunk_row_indices] = np.nan_to_num(chunk.probabilities, nan=1 / len(chunk.labels))
            targets = [self._index.targets[index] for index in self._index.target_indices[chunk_row_indices].tolist()]
            posts = replace(chunk.posts, targets=targets)
            self._training_indices[chunk_row_indices] = self._model.training_rows.find_indices(posts)
            for position, failure in chunk.failures.items():
                self._is_server_failure[chunk_row_indices[position]] = failure.cause == FailureCause.SERVER
            start += len(posts)
        self._is_predicted[row_indices] = True

    def _replace_training_rows(
        self, probabilities: np.ndarray, training_indices: np.ndarray, subsample: Subsample | None
    ) -> PopulationPredictions:
        """Give the training rows their out-of-fold probabilities, and mark those that have none."""
        training_rows = self._model.training_rows
        if not len(training_rows):
            # A model of format 1 does not record its training rows, so any row may be one.
            is_in_sample = np.full(len(probabilities), bool(self._model.metrics.get("cv")))
            return PopulationPredictions(probabilities, np.zeros(len(probabilities), bool), is_in_sample, subsample)
        sample = self._coded_sample.weighted_sample
        exact_indices = training_indices[sample.rows.indices]
        edited_indices = _find_edited_training_indices(self._model, self._index, sample)
        training_indices[sample.rows.indices] = np.where(exact_indices >= 0, exact_indices, edited_indices)
        is_training_row = training_indices >= 0
        is_out_of_fold = is_training_row & ~np.isnan(training_rows.out_of_fold_probabilities[training_indices, 0])
        probabilities[is_out_of_fold] = training_rows.out_of_fold_probabilities[training_indices[is_out_of_fold]]
        is_in_sample = is_training_row & ~is_out_of_fold
        # Only a sample that is known to be random can reveal overconfidence. Any other has its randomness tested.
        is_random = self._coded_sample.randomness_check is None
        if is_random and _is_overconfident(probabilities, self._index, sample, subsample):
            is_in_sample[sample.rows.indices] |= ~is_out_of_fold[sample.rows.indices]
        return PopulationPredictions(probabilities, is_out_of_fold, is_in_sample, subsample)
