"""Predicted probabilities, and their computation from the logits of an ensemble or a cascade."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from stancelab.core.labels import UNLABELLED, LabelSet
from stancelab.core.posts import Posts


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of `logits` over the last axis."""
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    probabilities: np.ndarray = exponentials / exponentials.sum(-1, keepdims=True)
    return probabilities


def blend_logits(logits: np.ndarray, weights: Sequence[float] | np.ndarray, label_mask: np.ndarray) -> np.ndarray:
    """Return the softmax of the weighted sum of `logits`, which has shape (n_predictors, n_rows, n_labels).

    The result has shape (n_rows, n_labels). A label for which `label_mask` is false gets probability 0.
    """
    return softmax(np.where(label_mask, np.einsum("m,mrc->rc", weights, logits), -np.inf))


class FailureCause(StrEnum):
    """The reason that a post with text has no prediction."""

    LANGUAGE = "language"
    SERVER = "server"


class PredictionFailure(NamedTuple):
    """The cause of a missing prediction, with the post's language or the server's error message as `detail`."""

    cause: FailureCause
    detail: str


@dataclass(frozen=True)
class Predictions:
    """Posts with a predicted probability for each label."""

    posts: Posts
    # Shape (n_posts, n_labels). A row is NaN if the post has no text, or is in `failures`.
    probabilities: np.ndarray
    labels: LabelSet
    # By row index.
    failures: Mapping[int, PredictionFailure] = field(default_factory=dict)

    @property
    def predicted_indices(self) -> np.ndarray:
        """The index of each post's most probable label, or `UNLABELLED` if the post has no prediction."""
        return np.where(np.isnan(self.probabilities[:, 0]), UNLABELLED, self.probabilities.argmax(1))

    @property
    def predicted_names(self) -> list[str]:
        """The name of each post's most probable label, or "" if the post has no prediction."""
        label_names: list[str] = np.array([*self.labels.names, ""], object)[self.predicted_indices].tolist()
        return label_names

    def filter_rows(self, mask: Sequence[bool] | np.ndarray) -> "Predictions":
        """Return the rows where `mask` is true."""
        row_indices = np.flatnonzero(mask)
        failed_indices = np.flatnonzero(np.isin(row_indices, list(self.failures))).tolist()
        failures = {index: self.failures[int(row_indices[index])] for index in failed_indices}
        return Predictions(self.posts.filter_rows(mask), self.probabilities[row_indices], self.labels, failures)

    def get_scorable_mask(self) -> np.ndarray:
        """Return a mask of the rows that have both a gold label and a prediction."""
        mask: np.ndarray = (self.posts.labels != UNLABELLED) & (self.predicted_indices != UNLABELLED)
        return mask

    def select_scorable_rows(self) -> "Predictions":
        """Return the rows of `get_scorable_mask`."""
        return self.filter_rows(self.get_scorable_mask())


# Takes a slice of an ensemble's predictors and row indices. Returns logits of shape (n_predictors, n_rows, n_labels).
LogitsFunction = Callable[[slice, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Cascade:
    """The first stage of a two-stage ensemble, whose fallback predictors run only on uncertain posts."""

    # The weights of the first-stage predictors, for posts that skip the fallback predictors.
    weights: list[float]
    # A post goes to the fallback predictors if its top-two margin is below this. The threshold is fixed in training,
    # so a post's prediction does not depend on the other posts in its batch.
    margin: float

    def find_uncertain_rows(self, first_stage_probabilities: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that go to the fallback predictors."""
        return compute_margins(first_stage_probabilities) < self.margin


def compute_margins(probabilities: np.ndarray) -> np.ndarray:
    """Return the difference between the two highest values in each row of `probabilities`."""
    sorted_probabilities = np.sort(probabilities, 1)
    top_two_margins: np.ndarray = sorted_probabilities[:, -1] - sorted_probabilities[:, -2]
    return top_two_margins


def combine_logits(
    get_logits: LogitsFunction,
    row_indices: np.ndarray,
    weights: Sequence[float],
    cascade: Cascade | None,
    label_mask: np.ndarray,
) -> np.ndarray:
    """Return ensemble probabilities of shape (len(row_indices), n_labels).

    With `cascade`, the fallback predictors run only on rows whose top-two margin is below `cascade.margin`. `weights`
    has one entry per predictor, fallback predictors included.
    """
    first_stage_weights = cascade.weights if cascade else weights
    first_stage_logits = get_logits(slice(len(first_stage_weights)), row_indices)
    probabilities = blend_logits(first_stage_logits, first_stage_weights, label_mask)
    if cascade is None:
        return probabilities
    is_uncertain = cascade.find_uncertain_rows(probabilities)
    if is_uncertain.any():
        fallback_logits = get_logits(slice(len(first_stage_logits), None), row_indices[is_uncertain])
        all_logits = np.concatenate([first_stage_logits[:, is_uncertain], fallback_logits])
        probabilities[is_uncertain] = blend_logits(all_logits, weights, label_mask)
    return probabilities
