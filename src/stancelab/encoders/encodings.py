"""Tokenized encoder inputs, concatenated in flat arrays."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

# The values of `Encodings.segments`: a special token, a token of the post, or one of a pair's second sentence.
SPECIAL_SEGMENT = -1
POST_SEGMENT = 0
PAIR_SEGMENT = 1


@dataclass(frozen=True)
class Encodings:
    """Token IDs, token type IDs and segments of several inputs. Input `i` spans `offsets[i]:offsets[i + 1]`."""

    token_ids: np.ndarray
    type_ids: np.ndarray
    segments: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        """The token count of each input."""
        return np.diff(self.offsets)

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Split per-token `values` into one array for each input."""
        return [values[start:end] for start, end in pairwise(self.offsets.tolist())]

    def take(self, indices: np.ndarray) -> "Encodings":
        """Return the inputs at `indices`, in that order."""
        lengths = self.lengths[indices]
        offsets = np.concatenate([[0], lengths.cumsum()])
        token_indices = np.arange(offsets[-1]) + np.repeat(self.offsets[indices] - offsets[:-1], lengths)
        return Encodings(
            self.token_ids[token_indices], self.type_ids[token_indices], self.segments[token_indices], offsets
        )

    def get_mask(self) -> np.ndarray:
        """Return a mask of shape (input_count, max_length) that is false at padding."""
        mask: np.ndarray = np.arange(self.lengths.max()) < self.lengths[:, None]
        return mask

    def pad(self, values: np.ndarray, padding_value: int) -> np.ndarray:
        """Arrange per-token `values` in an array of shape (input_count, max_length)."""
        mask = self.get_mask()
        padded_values = np.full(mask.shape, padding_value, values.dtype)
        padded_values[mask] = values
        return padded_values
