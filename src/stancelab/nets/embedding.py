"""The base class of the networks that Lightning trains, and a word net combined with its embeddings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stancelab.core.predictor import Weights
from stancelab.core.settings import InstantiateConfig
from stancelab.kernels.onednn import round_up_row_count
from stancelab.nets.base import Dropout, WordNet, make_batch
from stancelab.text.vocabulary import WordInputs

# The `state_dict` key of the fine-tuned word embeddings.
TUNED_VECTORS_KEY = "vectors"


def _copy_to_numpy(tensor: Tensor) -> np.ndarray:
    dtype = torch.float32 if tensor.is_floating_point() else None
    return tensor.detach().to("cpu", dtype, copy=True).numpy()


class Network(nn.Module):
    """A module from a batch's inputs to logits, with its default optimizer and scheduler."""

    # The learning rate scheduler that is used when the configuration has none.
    default_scheduler: InstantiateConfig | None = None

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups."""
        return [{"params": [parameter for _, parameter in self.get_trainable_parameters()]}]

    def create_default_optimizer(self, lr: float) -> torch.optim.Optimizer:
        """Create the optimizer that is used when the configuration has none."""
        # Adam's constants are the paper's.
        return torch.optim.Adam(self.get_parameter_groups(), lr, betas=(0.9, 0.999), eps=1e-8, fused=True)

    def get_trainable_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Iterate over the named parameters that require a gradient."""
        return ((name, parameter) for name, parameter in self.named_parameters() if parameter.requires_grad)

    def get_saved_tensors(self) -> dict[str, Tensor]:
        """Return the entries of the `state_dict` that a predictor needs."""
        return self.state_dict()

    def export_weights(self) -> Weights:
        """Copy the tensors that a predictor needs to NumPy arrays."""
        return Weights({name: _copy_to_numpy(tensor) for name, tensor in self.get_saved_tensors().items()})


@dataclass
class WordBatch:
    """A batch of posts whose tokens are renumbered to index only the batch's distinct words."""

    # The distinct words, as indices into `source.words`.
    word_ids: np.ndarray
    source: "WordBatchSource"
    # The argument of `make_batch`. Its token IDs index `word_ids`.
    index_tensors: Sequence[Tensor]

    def to(self, device: torch.device, **options: Any) -> "WordBatch":
        """Return a copy with its tensors on `device`."""
        return replace(self, index_tensors=[tensor.to(device) for tensor in self.index_tensors])


class WordBatchSource:
    """A collate function from row indices to a `WordBatch`."""

    # The LSTM scan skips padding, so validation is faster with batches this many times the training batch size.
    validation_batch_multiplier = 5

    def __init__(self, inputs: WordInputs, vectors: np.ndarray) -> None:
        self.inputs = inputs
        self.vectors = vectors
        self.lengths = inputs.lengths
        self.words = np.array(inputs.tokenized_texts.words, object)

    def __call__(self, row_indices: np.ndarray) -> WordBatch:
        """Collate the posts whose row indices are `row_indices`."""
        post_ids, lengths, target_ids, target_offsets, target_indices = self.inputs.get_batch_arrays(row_indices)
        word_ids, local_ids = np.unique(np.concatenate([post_ids.ravel(), target_ids]), return_inverse=True)
        local_post_ids = local_ids[: post_ids.size].reshape(post_ids.shape)
        local_target_ids = local_ids[post_ids.size :]
        index_arrays = (local_post_ids, lengths, local_target_ids, target_offsets, target_indices)
        padded_word_ids = np.resize(word_ids, round_up_row_count(len(word_ids)))
        return WordBatch(padded_word_ids, self, [torch.from_numpy(array) for array in index_arrays])

    def get_word_ids(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the sorted IDs of the words in the posts at `row_indices` and in their targets."""
        encoded_texts = self.inputs.tokenized_texts
        text_indices = {*row_indices, *self.inputs.target_row_indices[row_indices]}
        return np.unique(np.concatenate([encoded_texts.get_token_ids(index) for index in text_indices]))


class WordNetWithEmbeddings(Network):
    """A word net with its embeddings. Those of `words` are fine-tuned from `vectors`; all others stay pretrained."""

    def __init__(self, net: WordNet, words: list[str], vectors: Tensor, dropout: float, l2: float) -> None:
        super().__init__()
        self.net = net
        self.words = words
        self.dropout = Dropout(dropout)
        self.l2 = l2
        self.vectors = nn.Parameter(vectors) if words else None
        self._row_index_by_word = dict(zip(words, range(len(words)), strict=True))
        # The last argument and result of `get_tuned_row_indices`. A fit passes the same array at every step.
        self._cached_lookup = (np.empty(0), np.empty(0))

    def get_tuned_row_indices(self, words: np.ndarray) -> np.ndarray:
        """Return each word's row index in the fine-tuned embeddings, or -1 for a word that has none."""
        cached_words, row_indices = self._cached_lookup
        if words is not cached_words:
            row_indices = np.fromiter(map(self._row_index_by_word.get, words, repeat(-1)), np.int64)
            self._cached_lookup = (words, row_indices)
        return row_indices

    def _look_up_vectors(self, batch: WordBatch) -> Tensor:
        output_weight = self.net.classify.weight  # It has the net's dtype and device.
        pretrained_vectors = batch.source.vectors
        if self.vectors is None:
            return torch.from_numpy(pretrained_vectors[batch.word_ids]).to(output_weight)
        tuned_row_indices = self.get_tuned_row_indices(batch.source.words)[batch.word_ids]
        vectors = self.vectors.index_select(0, torch.from_numpy(tuned_row_indices.clip(0)).to(output_weight.device))
        frozen_indices = np.flatnonzero(tuned_row_indices < 0)
        if len(frozen_indices):
            frozen_vectors = pretrained_vectors[batch.word_ids[frozen_indices]]
            vectors[frozen_indices] = torch.from_numpy(frozen_vectors).to(output_weight)
        return vectors

    def forward(self, batch: WordBatch) -> Tensor:
        """Return logits of shape (batch_size, label_count)."""
        vectors = self.dropout(self._look_up_vectors(batch))
        logits: Tensor = self.net(make_batch(vectors, batch.index_tensors))
        return logits

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return parameter groups that exempt the embeddings from the L2 penalty."""
        # weight_decay adds 2λθ to the gradient, which is the gradient of λ‖θ‖². The tuned embeddings are exempt.
        groups: list[dict[str, Any]] = [{"params": list(self.net.parameters()), "weight_decay": 2 * self.l2}]
        if self.vectors is not None:
            groups.append({"params": [self.vectors]})
        return groups

    def export_weights(self) -> Weights:
        """Copy the tensors that a predictor needs to NumPy arrays, with the fine-tuned embeddings in fp16."""
        arrays = dict(super().export_weights().arrays)
        if TUNED_VECTORS_KEY in arrays:
            arrays[TUNED_VECTORS_KEY] = arrays[TUNED_VECTORS_KEY].astype(np.float16)
        return Weights(arrays, self.words)
