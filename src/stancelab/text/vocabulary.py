"""Conversion of texts to token IDs, and batching by length."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np

from stancelab.text.tokenization import tokenize

# The tokens of a text that has none, such as a lone zero-width space.
_EMPTY_TEXT_TOKENS = [""]


class TokenizedTexts:
    """Texts as one flat array of token IDs, which are indices into the vocabulary `words`."""

    def __init__(self, texts: Iterable[str]) -> None:
        id_by_token: dict[str, int] = defaultdict(count().__next__)
        token_ids: list[int] = []
        lengths = []
        for text in texts:
            tokens = tokenize(text) or _EMPTY_TEXT_TOKENS
            token_ids += map(id_by_token.__getitem__, tokens)
            lengths.append(len(tokens))
        self.words = list(id_by_token)
        self.lengths = np.array(lengths, np.int64)
        self._token_ids = np.fromiter(token_ids, np.int64, len(token_ids))
        self._offsets = self.lengths.cumsum() - self.lengths

    def get_token_ids(self, row_index: int) -> np.ndarray:
        """Return the token IDs of the text at `row_index`."""
        offset = self._offsets[row_index]
        return self._token_ids[offset : offset + self.lengths[row_index]]

    def get_padded_token_ids(self, row_indices: np.ndarray) -> np.ndarray:
        """Return token IDs of shape (max_length, len(row_indices)). The padding repeats each text's last token."""
        positions = np.arange(self.lengths[row_indices].max())[:, None]
        return self._token_ids[self._offsets[row_indices] + np.minimum(positions, self.lengths[row_indices] - 1)]


class WordInputs:
    """Posts and their targets, tokenized with a shared vocabulary."""

    def __init__(self, texts: Sequence[str], targets: Sequence[str]) -> None:
        row_index_by_target = {target: len(texts) + index for index, target in enumerate(dict.fromkeys(targets))}
        # The posts, followed by the distinct targets.
        self.tokenized_texts = TokenizedTexts([*texts, *row_index_by_target])
        # For each post, the row index of its target in `tokenized_texts`.
        self.target_row_indices = np.array([row_index_by_target[target] for target in targets], int)
        self.lengths = self.tokenized_texts.lengths[: len(texts)]

    def get_batch_arrays(self, row_indices: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the arrays of the batch of posts at `row_indices`.

        Returns:
            The posts' padded token IDs, of shape (max_length, batch_size); their lengths; the concatenated token IDs of
            the batch's distinct targets; each target's offset in those; and each post's index among those targets.
        """
        distinct_target_row_indices, target_indices = np.unique(
            self.target_row_indices[row_indices], return_inverse=True
        )
        target_lengths = self.tokenized_texts.lengths[distinct_target_row_indices]
        target_offsets = target_lengths.cumsum() - target_lengths
        target_token_ids = np.concatenate(
            [self.tokenized_texts.get_token_ids(row_index) for row_index in distinct_target_row_indices]
        )
        post_token_ids = self.tokenized_texts.get_padded_token_ids(row_indices)
        return post_token_ids, self.lengths[row_indices], target_token_ids, target_offsets, target_indices


def create_length_batches(
    row_indices: np.ndarray, lengths: Sequence[int] | np.ndarray, max_rows: int, max_tokens: int
) -> list[np.ndarray]:
    """Split `row_indices` into consecutive batches of at most `max_rows` rows and `max_tokens` padded tokens.

    The token limit keeps a long post from padding many others. A post longer than `max_tokens` gets its own batch.
    """
    if len(row_indices) == 0:
        return []
    boundaries = []
    batch_start = 0
    max_length = 0
    for position, length in enumerate(np.asarray(lengths)[row_indices].tolist()):
        max_length = max(max_length, length)
        batch_size = position - batch_start
        if batch_size > 0 and (batch_size == max_rows or (batch_size + 1) * max_length > max_tokens):
            boundaries.append(position)
            batch_start = position
            max_length = length
    return np.split(row_indices, boundaries)
