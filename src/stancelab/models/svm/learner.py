"""Training of one-vs-rest linear SVMs on TF-IDF features."""

from collections import defaultdict
from collections.abc import Iterable, Sized
from itertools import count, repeat

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from stancelab.core.learner import BaseLearner, FitRequest, FitResult
from stancelab.core.predictor import FoldWeights, Weights
from stancelab.core.task import Split, compute_row_weights
from stancelab.models.svm.predictor import SvmPredictor, compute_linear_logits, extract_ngrams
from stancelab.models.svm.settings import SvmSettings

# No post contains it. It is the only feature if no n-gram occurs in two posts.
_PLACEHOLDER_NGRAM = " "


def _build_incidence_matrix(column_indices_by_post: Iterable[Iterable[int]], vocabulary: Sized) -> sparse.csr_array:
    """Return a (posts, n-grams) matrix with 1 at each post's column indices, whose iteration extends `vocabulary`."""
    column_arrays = [np.fromiter(column_indices, np.int32) for column_indices in column_indices_by_post]
    row_offsets = np.cumsum([0, *map(len, column_arrays)], dtype=np.int32)
    values = np.ones(row_offsets[-1], bool)
    shape = (len(column_arrays), len(vocabulary))
    matrix = sparse.csr_array((values, np.concatenate(column_arrays), row_offsets), shape=shape)
    matrix.sum_duplicates()
    return matrix.astype(np.float32)


def _fit_one_vs_rest(
    features: sparse.csr_array,
    label_weights: np.ndarray,
    label_index: int,
    c: float,
    random_state: np.random.RandomState,
) -> tuple[np.ndarray, float]:
    """Return the coefficients and the bias of one label. `label_weights` is (rows, labels).

    A row with a soft label is both a negative and a positive example, each weighted by its probability.
    """
    negative_weights = np.delete(label_weights, label_index, 1).sum(1)
    binary_weights = np.stack([negative_weights, label_weights[:, label_index]], 1)
    row_indices, is_positive = np.nonzero(binary_weights)
    if is_positive.all() or not is_positive.any():
        constant_logit = 1 if is_positive.all() else -2
        return np.zeros(features.shape[1]), constant_logit
    svm = LinearSVC(C=c, tol=1e-2, random_state=random_state)
    # Validating the inputs would take longer than a small fit.
    with config_context(assume_finite=True, skip_parameter_validation=True):
        svm.fit(features[row_indices], is_positive, binary_weights[row_indices, is_positive])
    return svm.coef_[0], svm.intercept_[0]


class SvmLearner(BaseLearner[SvmSettings]):
    """A learner whose checkpoints are the values of `settings.c`."""

    checkpoint_name = "c"

    def prepare_inputs(self) -> None:
        """Build the incidence matrix of the n-grams that occur in at least two posts."""
        self.checkpoints = self.settings.c
        self.configure_joint(self.settings.joint)
        posts = self.task.posts + self.soft_labels.posts if self.soft_labels else self.task.posts
        post_ngrams = map(extract_ngrams, posts.texts, posts.targets if self.is_joint else repeat(None))
        # Looking up a new n-gram assigns it the next column.
        column_index_by_ngram: dict[str, int] = defaultdict(count(1).__next__, {_PLACEHOLDER_NGRAM: 0})
        column_indices_by_post = (map(column_index_by_ngram.__getitem__, ngrams) for ngrams in post_ngrams)
        incidence = _build_incidence_matrix(column_indices_by_post, column_index_by_ngram)
        repeated_column_indices = np.flatnonzero(incidence.sum(0) > 1)
        column_indices = repeated_column_indices if len(repeated_column_indices) else [0]
        self.ngrams = np.array(list(column_index_by_ngram), object)[column_indices]
        self.incidence = incidence[:, column_indices]

    def _get_training_examples(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the training rows in `self.incidence`, and their (rows, labels) weights."""
        posts = self.task.posts
        sample_weights = compute_row_weights(posts, split.train_indices, self.settings.balance)
        label_weights = self.task.label_probabilities[split.train_indices] * sample_weights[:, None]
        if not self.soft_labels:
            return split.train_indices, label_weights
        pseudo_labelled_indices = split.find_target_rows(self.soft_labels.posts)
        row_indices = np.concatenate([split.train_indices, len(posts) + pseudo_labelled_indices])
        teacher_probabilities = self.soft_labels.probabilities[split.fold][pseudo_labelled_indices]
        return row_indices, np.concatenate([label_weights, teacher_probabilities])

    def fit(self, request: FitRequest) -> FitResult:
        """Fit one SVM for each label and each value of `c`."""
        split = request.split
        label_count = len(self.task.labels)
        row_indices, label_weights = self._get_training_examples(split)
        train_incidence = self.incidence[row_indices]
        document_frequencies = train_incidence.sum(0)
        column_indices = np.flatnonzero(document_frequencies >= min(2, document_frequencies.max()))
        idf = np.log((1 + len(row_indices)) / (1 + document_frequencies[column_indices])) + 1
        features = normalize(train_incidence[:, column_indices] * idf)
        validation_incidence = self.incidence[split.validation_indices][:, column_indices]
        ngrams = self.ngrams[column_indices].tolist()

        result = FitResult()
        # Reseeding one generator is much faster than creating one for each SVM.
        random_state = np.random.RandomState()
        for checkpoint_index, c in enumerate(self.settings.c[: request.last_checkpoint_index + 1]):
            weight_table = np.zeros((len(column_indices), label_count + 1), np.float32)
            weight_table[:, -1] = idf**2
            bias = np.zeros(label_count, np.float32)
            for label_index in range(label_count):
                random_state.seed(split.seed)
                coefficients, bias[label_index] = _fit_one_vs_rest(
                    features, label_weights, label_index, c, random_state
                )
                weight_table[:, label_index] = coefficients * idf
            result.validation_logits.append(compute_linear_logits(validation_incidence @ weight_table, bias))
            result.weights[checkpoint_index] = Weights({"table": weight_table, "bias": bias}, ngrams)
        return result

    def create_predictor(self, fold_weights: FoldWeights) -> SvmPredictor:
        """Return a predictor with `fold_weights`."""
        return SvmPredictor(fold_weights, self.task.labels)
