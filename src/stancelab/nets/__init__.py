"""Word-level networks as plain `nn.Module`s, and the building blocks for a custom one."""

from stancelab.nets.base import Batch, WordNet, masked_softmax, weighted_sum
from stancelab.nets.recurrent import Recurrent

__all__ = ["Batch", "Recurrent", "WordNet", "masked_softmax", "weighted_sum"]
