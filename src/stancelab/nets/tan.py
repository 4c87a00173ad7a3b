"""TAN, the target-specific attention network (Du et al. 2017).

In the formulas, x_t is the embedding of word t and z is the target embedding.
"""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt, validate_call
from torch import Tensor, cat, nn
from torch.nn.functional import embedding

from stancelab.nets.base import MAX_BATCH_TOKENS, Batch, WordNet, masked_softmax
from stancelab.nets.recurrent import MAX_SCAN_BATCH_TOKENS, Recurrent
from stancelab.utils.validation import FractionBelowOne


class LinearAttentionScorer(nn.Module):
    """The paper's score, W_a [x_t; z] + b_a. The target's term is equal for all words, so the softmax cancels it."""

    def __init__(self, embedding_dim: int) -> None:
        super().__init__()
        # The projections of x_t and z. Their names are `state_dict` keys.
        self.word = nn.Linear(embedding_dim, 1)
        self.target = nn.Linear(embedding_dim, 1, bias=False)

    def forward(self, batch: Batch) -> Tensor:
        """Return attention scores of shape (max_length, batch_size)."""
        scores: Tensor = batch.per_token(self.word).float() + self.target(batch.target).float()
        return scores.squeeze(-1)


class AdditiveAttentionScorer(nn.Module):
    """The score v · tanh(W_x x_t + W_z z + b). Through the tanh, the target affects each word's score differently."""

    def __init__(self, embedding_dim: int, hidden_size: int) -> None:
        super().__init__()
        # The projections of x_t and z, and the output projection. Their names are `state_dict` keys.
        self.word = nn.Linear(embedding_dim, hidden_size)
        self.target = nn.Linear(embedding_dim, hidden_size, bias=False)
        self.v = nn.Linear(hidden_size, 1, bias=False)

    def forward(self, batch: Batch) -> Tensor:
        """Return attention scores of shape (max_length, batch_size)."""
        word_projections = batch.map_distinct_words(self.word, self.word)
        target_projections = self.target(batch.target)
        # Chunks of time steps bound the memory for long posts.
        steps_per_chunk = 1 + MAX_BATCH_TOKENS // len(target_projections)
        scores = []
        for chunk_ids in batch.ids.split(steps_per_chunk):
            scores.append(self.v((embedding(chunk_ids, word_projections) + target_projections).tanh()))
        return cat(scores).squeeze(-1)


class Net(WordNet):
    """A bidirectional LSTM with attention pooling. `width` is the embedding dimension, and `hidden` the hidden size."""

    max_batch_tokens = MAX_SCAN_BATCH_TOKENS

    @validate_call
    def __init__(
        self,
        width: int,
        hidden: PositiveInt,
        dropout: FractionBelowOne,
        attention: Literal["paper", "target"],
        peepholes: bool,
        divide_by_length: bool,
        target_scale: float = 1.0,
    ) -> None:
        super().__init__(2 * hidden, dropout)
        self.recurrent = Recurrent(width, hidden, bidirectional=True, peepholes=peepholes)
        self.scores = LinearAttentionScorer(width) if attention == "paper" else AdditiveAttentionScorer(width, hidden)
        # A target-dependent scale and shift of the representation. The same words can favour one target and oppose
        # another, which attention alone cannot express.
        self.modulation = nn.Linear(width, 4 * hidden) if attention == "target" else None
        self.divide_by_length = divide_by_length
        self.target_scale = target_scale

    @property
    def reads_target(self) -> bool:
        """Whether the target affects the prediction, which requires `attention="target"`."""
        return self.modulation is not None

    def attention(self, batch: Batch) -> Tensor:
        """Return attention weights of shape (max_length, batch_size)."""
        scaled_batch = replace(batch, target=batch.target * self.target_scale) if self.reads_target else batch
        return masked_softmax(self.scores(scaled_batch), batch.mask)

    def represent(self, batch: Batch) -> Tensor:
        """Return the attention-weighted sum of each post's hidden states."""
        attention_weights = self.attention(batch)
        if self.divide_by_length:
            attention_weights = attention_weights / batch.lengths
        representation: Tensor = self.recurrent(batch, attention_weights)
        if self.modulation is not None:
            scale, shift = self.modulation(batch.target * self.target_scale).chunk(2, -1)
            representation = representation * (1 + scale) + shift
        return representation
