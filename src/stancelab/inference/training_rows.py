"""The fingerprints and out-of-fold probabilities of a model's training rows."""

from dataclasses import dataclass, replace

import numpy as np

from stancelab.core.posts import Posts
from stancelab.core.text_repair import repair_text


@dataclass(frozen=True)
class TrainingRows:
    """An index that recognizes a model's training rows in later data, without storing their texts."""

    # Shape (row_count,), sorted.
    fingerprints: np.ndarray
    # Shape (row_count, label_count), from a fold model that was not trained on the row. NaN if there was none.
    out_of_fold_probabilities: np.ndarray

    @classmethod
    def create_empty(cls, label_count: int) -> "TrainingRows":
        """Create the index of a model that has no training rows."""
        return cls(np.empty(0, np.int64), np.empty((0, label_count), np.float32))

    @classmethod
    def from_posts(cls, posts: Posts, out_of_fold_probabilities: np.ndarray) -> "TrainingRows":
        """Index `posts`. Of the posts that share a fingerprint, the first gives the probabilities."""
        fingerprints, first_indices = np.unique(posts.compute_fingerprints(), return_index=True)
        return cls(fingerprints, out_of_fold_probabilities[first_indices].astype(np.float32))

    def __len__(self) -> int:
        return len(self.fingerprints)

    def find_indices(self, posts: Posts) -> np.ndarray:
        """Return each post's index among the training rows, or -1. A retweet of a training row matches that row.

        A reply also matches a training row that has its text and had no context.
        """
        if not len(self):
            return np.full(len(posts), -1)
        indices = self._find_exact_indices(posts)
        if posts.has_context:
            indices = np.where(indices >= 0, indices, self._find_exact_indices(replace(posts, contexts=[])))
        return indices

    def _find_exact_indices(self, posts: Posts) -> np.ndarray:
        repaired_texts = [repair_text(text) for text in posts.texts]
        indices = self._find_fingerprints(replace(posts, texts=repaired_texts).compute_fingerprints(repair=False))
        if repaired_texts != posts.texts:
            # Models of format 2 hold the fingerprints of unrepaired texts.
            is_repaired = [
                repaired_text != raw_text for repaired_text, raw_text in zip(repaired_texts, posts.texts, strict=True)
            ]
            retry_indices = np.flatnonzero((indices < 0) & is_repaired)
            indices[retry_indices] = self._find_fingerprints(
                posts.select_rows(retry_indices).compute_fingerprints(repair=False)
            )
        return indices

    def _find_fingerprints(self, fingerprints: np.ndarray) -> np.ndarray:
        indices = np.minimum(np.searchsorted(self.fingerprints, fingerprints), len(self) - 1)
        return np.where(self.fingerprints[indices] == fingerprints, indices, -1)
