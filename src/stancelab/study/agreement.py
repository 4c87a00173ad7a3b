"""Agreement between coders: Cohen's kappa and Krippendorff's alpha, with bootstrap intervals over the posts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from stancelab.core.labels import UNLABELLED
from stancelab.evaluation.bootstrap import RESAMPLE_COUNT, compute_percentile_interval
from stancelab.study.intervals import compute_wilson_interval

_BOOTSTRAP_CHUNK_SIZE = 4_000_000
# Over all pairs of coders. Beyond this, no confusion matrix is listed.
MAX_CONFUSION_CELLS = 5_000_000


@dataclass(frozen=True)
class _Disagreement:
    """How often two labels of one post differ, and how often they would by chance."""

    observed: np.ndarray
    expected: np.ndarray

    @property
    def coefficient(self) -> np.ndarray:
        """Kappa and alpha both have this form. NaN if only one label was used."""
        return 1 - self.observed / np.where(self.expected > 1e-12, self.expected, np.nan)

    def sum_over_labels(self) -> "_Disagreement":
        """Return the total disagreement over the last axis."""
        return _Disagreement(self.observed.sum(-1), self.expected.sum(-1))


def _compute_alpha_disagreement(label_counts: np.ndarray, weights: np.ndarray) -> _Disagreement:
    """Compare each label with the rest. `label_counts` is (posts, labels), and `weights` is (resamples, posts)."""
    coder_counts = label_counts.sum(1, keepdims=True)
    label_totals = weights @ label_counts
    annotation_count = label_totals.sum(1, keepdims=True)
    observed = weights @ (label_counts * (coder_counts - label_counts) / (coder_counts - 1)) / annotation_count
    return _Disagreement(
        observed, label_totals * (annotation_count - label_totals) / (annotation_count * (annotation_count - 1))
    )


def _build_count_matrix(row_indices: np.ndarray, column_indices: np.ndarray, shape: tuple[int, int]) -> Any:
    return sparse.csr_array((np.ones(len(row_indices)), (row_indices, column_indices)), shape)


class _CoderPairs:
    """The pairs of coders who share a post, in sparse arrays whose size does not grow with the number of labels."""

    def __init__(self, annotations: np.ndarray, label_count: int) -> None:
        post_count, coder_count = annotations.shape
        is_coded = annotations != UNLABELLED
        entries = []
        for first_coder_index in range(coder_count):
            coded_post_indices = np.flatnonzero(is_coded[:, first_coder_index])
            positions, coder_offsets = np.nonzero(is_coded[coded_post_indices, first_coder_index + 1 :])
            entries.append(
                (
                    coded_post_indices[positions],
                    np.full(len(positions), first_coder_index),
                    first_coder_index + 1 + coder_offsets,
                )
            )
        # One entry for each post and each two coders of it.
        self._post_indices, first_coder_indices, second_coder_indices = np.concatenate(entries, 1)
        self._first_labels = annotations[self._post_indices, first_coder_indices].astype(np.int64)
        self._second_labels = annotations[self._post_indices, second_coder_indices].astype(np.int64)
        pair_keys, self._pair_indices = np.unique(
            first_coder_indices * coder_count + second_coder_indices, return_inverse=True
        )
        self.coder_indices = [divmod(key, coder_count) for key in pair_keys.tolist()]
        self._label_count = label_count

        shape = (len(pair_keys), post_count)
        is_agreement = self._first_labels == self._second_labels
        self._shared_indicator = _build_count_matrix(self._pair_indices, self._post_indices, shape)
        self._agreement_indicator = _build_count_matrix(
            self._pair_indices[is_agreement], self._post_indices[is_agreement], shape
        )
        # Agreement by chance comes only from the labels that both coders of a pair used.
        marginal_keys = [
            self._pair_indices * label_count + labels for labels in (self._first_labels, self._second_labels)
        ]
        common_keys = np.intersect1d(marginal_keys[0], marginal_keys[1])
        self._marginal_indicators = []
        for keys in marginal_keys:
            is_common = np.isin(keys, common_keys)
            key_indices = common_keys.searchsorted(keys[is_common])
            self._marginal_indicators.append(
                _build_count_matrix(key_indices, self._post_indices[is_common], (len(common_keys), post_count))
            )
        marginal_indices = np.arange(len(common_keys))
        self._marginal_sum_matrix = _build_count_matrix(
            common_keys // label_count, marginal_indices, (len(pair_keys), len(common_keys))
        )
        self.cells_per_resample = max(post_count, len(pair_keys), len(common_keys))

    def count_shared_posts(self, weights: np.ndarray) -> np.ndarray:
        """Return (resamples, pairs) counts, given (resamples, posts) weights."""
        counts: np.ndarray = (self._shared_indicator @ weights.T).T
        return counts

    def compute_kappa_disagreement(self, weights: np.ndarray) -> _Disagreement:
        """Return (resamples, pairs) rates, given (resamples, posts) weights."""
        shared_counts = self.count_shared_posts(weights)
        divisors = np.maximum(shared_counts, 1)
        agreement_counts = (self._agreement_indicator @ weights.T).T
        chance_counts = (
            self._marginal_sum_matrix
            @ ((self._marginal_indicators[0] @ weights.T) * (self._marginal_indicators[1] @ weights.T))
        ).T
        return _Disagreement(1 - agreement_counts / divisors, (shared_counts**2 - chance_counts) / divisors**2)

    def build_confusion_matrices(self, post_weights: np.ndarray) -> list[Any]:
        """Return each pair's counts of the first coder's labels against the second's, or None for each if too many."""
        shape = (len(self.coder_indices), self._label_count, self._label_count)
        if np.prod(shape) > MAX_CONFUSION_CELLS:
            return [None] * shape[0]
        matrices = np.zeros(shape, np.int64)
        np.add.at(
            matrices, (self._pair_indices, self._first_labels, self._second_labels), post_weights[self._post_indices]
        )
        return list(matrices.tolist())


def _average_finite_values(values: np.ndarray) -> np.ndarray:
    finite_counts = np.isfinite(values).sum(-1)
    mean: np.ndarray = np.nansum(values, -1) / np.where(finite_counts, finite_counts, np.nan)
    return mean


def _describe_coefficient(
    name: str, value: float, resampled_values: np.ndarray, expected_disagreement: float, post_count: int
) -> dict[str, Any]:
    if np.isnan(value) or np.isnan(resampled_values).all():
        return {name: None, f"{name}_interval": None}
    lower_bound, upper_bound = compute_percentile_interval(resampled_values[np.isfinite(resampled_values)])
    if value > 1 - 1e-9:
        # Every resample of perfect agreement is perfect, but the sample may have missed a disagreement.
        _, max_disagreement = compute_wilson_interval(np.zeros(()), post_count)
        lower_bound = max(-1, 1 - float(max_disagreement) / expected_disagreement)
    return {name: float(value), f"{name}_interval": [float(lower_bound), upper_bound]}


def _bootstrap_coefficients(
    pairs: _CoderPairs, label_counts: np.ndarray, post_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each resample of the posts, each pair's kappa, the overall alpha, and each label's alpha."""
    rng = np.random.default_rng(0)
    post_count = int(post_weights.sum())
    chunk_size = max(_BOOTSTRAP_CHUNK_SIZE // pairs.cells_per_resample, 1)
    kappas = []
    alphas = []
    label_alphas = []
    for start in range(0, RESAMPLE_COUNT, chunk_size):
        weights = rng.multinomial(post_count, post_weights / post_count, min(chunk_size, RESAMPLE_COUNT - start))
        weights = weights.astype(float)
        label_disagreement = _compute_alpha_disagreement(label_counts, weights)
        kappas.append(pairs.compute_kappa_disagreement(weights).coefficient)
        alphas.append(label_disagreement.sum_over_labels().coefficient)
        label_alphas.append(label_disagreement.coefficient)
    return np.concatenate(kappas), np.concatenate(alphas), np.concatenate(label_alphas)


def measure_agreement(annotations: np.ndarray, coders: Sequence[str], labels: Sequence[str]) -> dict[str, Any]:
    """Return the statistics of `agree --json` for (posts, coders) label indices, with UNLABELLED for no label.

    With more than two coders, kappa is the mean over their pairs. At least one post must have two labels.
    """
    shared_annotations = annotations[(annotations != UNLABELLED).sum(1) > 1]
    shared_count = len(shared_annotations)
    # Posts with the same annotations are interchangeable, so each distinct row is kept once, with a weight.
    distinct_annotations, post_weights = np.unique(shared_annotations, axis=0, return_counts=True)
    label_counts = np.stack([(distinct_annotations == label_index).sum(1) for label_index in range(len(labels))], 1)
    pairs = _CoderPairs(distinct_annotations, len(labels))
    resampled_kappas, resampled_alphas, resampled_label_alphas = _bootstrap_coefficients(
        pairs, label_counts, post_weights
    )

    weights = post_weights[None].astype(float)
    pair_disagreement = pairs.compute_kappa_disagreement(weights)
    pair_kappas = pair_disagreement.coefficient[0]
    pair_post_counts = pairs.count_shared_posts(weights)[0].astype(int).tolist()
    confusion_matrices = pairs.build_confusion_matrices(post_weights)
    label_disagreement = _compute_alpha_disagreement(label_counts, weights)
    label_totals = (post_weights @ label_counts).tolist()
    overall_disagreement = label_disagreement.sum_over_labels()

    def describe_pair(pair_index: int) -> dict[str, Any]:
        post_count = pair_post_counts[pair_index]
        return {
            "coders": [coders[coder_index] for coder_index in pairs.coder_indices[pair_index]],
            "posts": post_count,
            "agreement": float(1 - pair_disagreement.observed[0, pair_index]),
            **_describe_coefficient(
                "kappa",
                pair_kappas[pair_index],
                resampled_kappas[:, pair_index],
                pair_disagreement.expected[0, pair_index],
                post_count,
            ),
            "confusion": confusion_matrices[pair_index],
        }

    def describe_label(label_index: int) -> dict[str, Any]:
        disagreement_count = label_disagreement.observed[0, label_index] * sum(label_totals)
        alpha = label_disagreement.coefficient[0, label_index]
        expected_disagreement = 2 * label_disagreement.expected[0, label_index]
        return {
            "votes": label_totals[label_index],
            # How often another coder of a post agrees with one who gave it this label.
            "agreement": float(1 - disagreement_count / label_totals[label_index])
            if label_totals[label_index]
            else None,
            **_describe_coefficient(
                "alpha", alpha, resampled_label_alphas[:, label_index], expected_disagreement, shared_count
            ),
        }

    kappa = float(_average_finite_values(pair_kappas))
    return {
        **_describe_coefficient(
            "kappa", kappa, _average_finite_values(resampled_kappas), pair_disagreement.expected.mean(), shared_count
        ),
        **_describe_coefficient(
            "alpha",
            overall_disagreement.coefficient[0],
            resampled_alphas,
            overall_disagreement.expected[0],
            shared_count,
        ),
        "agreement": float(1 - overall_disagreement.observed[0]),
        "shared": shared_count,
        "by_label": {name: describe_label(index) for index, name in enumerate(labels)},
        "pairs": [describe_pair(index) for index in range(len(pairs.coder_indices))],
    }
