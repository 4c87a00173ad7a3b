"""The LSTM baseline, which uses neither the target nor attention."""

from dataclasses import replace
from typing import Literal

from pydantic import PositiveInt, validate_call
from torch import Tensor

from stancelab.nets.base import Batch, WordNet
from stancelab.nets.recurrent import MAX_SCAN_BATCH_TOKENS, Recurrent
from stancelab.utils.validation import FractionBelowOne


class Net(WordNet):
    """An LSTM over the word embeddings. `width` is the embedding dimension, and `hidden` the hidden size."""

    appends_target = False
    max_batch_tokens = MAX_SCAN_BATCH_TOKENS

    @validate_call
    def __init__(
        self,
        width: int,
        hidden: PositiveInt,
        dropout: FractionBelowOne,
        bidirectional: bool,
        pooling: Literal["last", "mean"],
        peepholes: bool,
        target_scale: float = 1.0,
    ) -> None:
        target_dim = width if self.appends_target else 0
        recurrent = Recurrent(width, hidden, bidirectional, peepholes, target_dim)
        super().__init__(recurrent.size, dropout)
        self.recurrent = recurrent
        self.pooling = pooling
        self.target_scale = target_scale

    @property
    def reads_target(self) -> bool:
        """Whether the target embedding is part of the LSTM's input."""
        return self.appends_target

    def represent(self, batch: Batch) -> Tensor:
        """Return the last or the mean hidden state of each post, according to `pooling`."""
        batch = replace(batch, target=batch.target * self.target_scale)
        pooling_weights = batch.mask / batch.lengths if self.pooling == "mean" else None
        representation: Tensor = self.recurrent(batch, pooling_weights)
        return representation
