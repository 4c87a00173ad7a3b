"""NBOW: the neural bag-of-words baseline."""

from pydantic import validate_call
from torch import Tensor
from torch.nn.functional import embedding

from stancelab.nets.base import Batch, WordNet, weighted_sum
from stancelab.utils.validation import FractionBelowOne


class Net(WordNet):
    """A linear classifier on the sum of the word embeddings. `width` is the embedding dimension."""

    @validate_call
    def __init__(self, width: int, dropout: FractionBelowOne) -> None:
        super().__init__(width, dropout)

    def represent(self, batch: Batch) -> Tensor:
        """Return the sum of each post's word embeddings."""
        return weighted_sum(batch.mask, embedding(batch.ids, batch.vectors))
