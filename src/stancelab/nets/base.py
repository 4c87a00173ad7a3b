"""The input batch, base class and pooling functions of the word-level networks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag

from stancelab.core.labels import STANCES

MAX_BATCH_TOKENS = 32_768


@dataclass
class Batch:
    """A padded, time-major batch of posts that stores each distinct word's embedding once.

    Attributes:
        vectors: Word embeddings of shape (word_count, embedding_dim).
        ids: Row indices into `vectors`, of shape (max_length, batch_size). Values at padding are arbitrary.
        lengths: The token count of each post, of shape (batch_size,).
        target: The mean embedding of each post's target (z in the paper), of shape (batch_size, embedding_dim).
        cache: Results of `map_distinct_words`, or None in training. In prediction, all batches have the same
            `vectors` and share one cache.
    """

    vectors: Tensor
    ids: Tensor
    lengths: Tensor
    target: Tensor
    cache: dict[object, Tensor] | None = None

    @cached_property
    def mask(self) -> Tensor:
        """A boolean tensor of shape (max_length, batch_size) that is false at padding."""
        return torch.arange(len(self.ids), device=self.ids.device)[:, None] < self.lengths

    def map_distinct_words(self, cache_key: object, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to `vectors`, which has far fewer rows than the batch has tokens."""
        if self.cache is None:
            return function(self.vectors)
        if cache_key not in self.cache:
            self.cache[cache_key] = function(self.vectors)
        return self.cache[cache_key]

    def per_token(self, layer: nn.Module) -> Tensor:
        """Apply `layer` to each token's embedding, computing it once for each distinct word.

        Args:
            layer: A module from (word_count, embedding_dim) to (word_count, output_size).

        Returns:
            A tensor of shape (max_length, batch_size, output_size).
        """
        return embedding(self.ids, self.map_distinct_words(layer, layer))


def make_batch(vectors: Tensor, index_tensors: Sequence[Tensor], cache: dict[object, Tensor] | None = None) -> Batch:
    """Build a `Batch` from word embeddings and the five index arrays that `WordInputs` returns for some rows."""
    ids, lengths, target_ids, target_offsets, target_indices = index_tensors
    target_embeddings = embedding_bag(target_ids, vectors, target_offsets)
    return Batch(vectors, ids, lengths, target_embeddings[target_indices], cache)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Compute a softmax over the time dimension that gives padding zero weight.

    Args:
        scores: A tensor of shape (max_length, batch_size).
        mask: A boolean tensor of the same shape that is false at padding, such as `Batch.mask`.

    Returns:
        fp32 weights of shape (max_length, batch_size). Each column sums to 1.
    """
    return scores.float().masked_fill(~mask, -torch.inf).softmax(0)


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """Compute the weighted sum of `values` over the time dimension.

    Args:
        weights: A tensor of shape (max_length, batch_size).
        values: A tensor of shape (max_length, batch_size, feature_count).

    Returns:
        A tensor of shape (batch_size, feature_count).
    """
    return (weights.to(values.dtype).unsqueeze(-1) * values).sum(0)


class Dropout(nn.Dropout):
    """Dropout that thresholds uniform samples, which are much faster to draw than `nn.Dropout`'s Bernoulli samples."""

    def forward(self, input: Tensor) -> Tensor:
        """Zero each element with probability `p` in training, and rescale the others."""
        if not (self.training and self.p):
            return input
        return input * torch.rand(input.shape, device=input.device).ge_(self.p).div_(1 - self.p)


class WordNet(nn.Module):
    """Base class of the word-level networks: `represent`, then dropout and a linear output layer.

    A subclass implements `represent`. Its constructor takes the embedding dimension as its first argument.

    Args:
        size: The dimension of the vectors that `represent` returns.
        dropout: The dropout probability on those vectors.
    """

    # The maximum token count of a prediction batch on a CPU, padding included. It bounds the memory of per-token
    # activations.
    max_batch_tokens = MAX_BATCH_TOKENS

    def __init__(self, size: int, dropout: float) -> None:
        super().__init__()
        self.dropout = Dropout(dropout)
        # The output layer. Its name is a `state_dict` key.
        self.classify = nn.Linear(size, len(STANCES))

    def resize_output_layer(self, label_count: int) -> Self:
        """Replace the output layer unless it has `label_count` outputs, and return this net."""
        if label_count != self.classify.out_features:
            self.classify = nn.Linear(self.classify.in_features, label_count)
        return self

    @property
    def reads_target(self) -> bool:
        """Whether the target affects the prediction, so that one net can be trained on several targets."""
        return False

    def represent(self, batch: Batch) -> Tensor:
        """Encode each post as one vector.

        Args:
            batch: The posts and their targets.

        Returns:
            A tensor of shape (batch_size, size) that does not depend on the padding.
        """
        raise NotImplementedError

    def attention(self, batch: Batch) -> Tensor:
        """Compute each token's attention weight, for explanations and heat maps. Overriding it is optional.

        Args:
            batch: The posts and their targets.

        Returns:
            Weights of shape (max_length, batch_size).

        Raises:
            NotImplementedError: The net has no attention.
        """
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        """Return logits of shape (batch_size, label_count)."""
        logits: Tensor = self.classify(self.dropout(self.represent(batch)))
        return logits
