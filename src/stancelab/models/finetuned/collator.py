"""Builds a classifier's inputs: tokenized (post, hypothesis) pairs, or their cached hidden states."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts
from stancelab.encoders.encoder import Encoder
from stancelab.encoders.hypotheses import build_hypotheses
from stancelab.encoders.transformers_backend import ModelInputs, make_equal_length_batches
from stancelab.models.finetuned.frozen_layers import FrozenLayers
from stancelab.utils.console import Progress
from stancelab.utils.devices import map_in_threads, seed_torch


class PairCollator:
    """A callable from row indices to a batch of (post, hypothesis) pairs."""

    validation_batch_multiplier = 1

    def __init__(self, encoder: Encoder, labels: LabelSet, posts: Posts) -> None:
        hypothesis_texts = build_hypotheses("favor", posts, labels, encoder.options.preprocessing_version)
        self.encodings = encoder.tokenizer(posts.texts, hypothesis_texts)
        self.tokenizer_info = encoder.tokenizer.info
        self.lengths = self.encodings.lengths
        # By row index, the frozen layers' output in fp16, of shape (token_count, hidden_size).
        self._hidden_states: dict[int, np.ndarray] = {}

    def _get_token_inputs(self, row_indices: np.ndarray) -> ModelInputs:
        return ModelInputs.from_encodings(self.encodings.take(row_indices), self.tokenizer_info)

    def cache_hidden_states(self, encoder: Encoder, layer_count: int) -> None:
        """Run the lowest `layer_count` layers on every pair. Batches then hold their output instead of tokens."""
        with seed_torch(0):
            frozen_layers = FrozenLayers(encoder, layer_count)

        def encode_batch(row_indices: np.ndarray) -> Tensor:
            return frozen_layers(self._get_token_inputs(row_indices))["inputs_embeds"].half()

        batches = make_equal_length_batches(self.lengths, encoder.device)
        batch_outputs = map_in_threads(encode_batch, batches, encoder.device)
        with Progress("Encoding with the frozen layers", len(self.lengths)) as progress:
            for row_indices, hidden_states in zip(batches, batch_outputs, strict=True):
                self._hidden_states.update(zip(row_indices.tolist(), hidden_states.numpy(), strict=True))
                progress.update(len(row_indices))

    def __call__(self, row_indices: np.ndarray) -> ModelInputs:
        inputs = self._get_token_inputs(row_indices)
        if not self._hidden_states:
            return inputs
        hidden_states = [torch.from_numpy(self._hidden_states[row_index]) for row_index in row_indices]
        padded_states = pad_sequence(hidden_states, batch_first=True).float()
        return ModelInputs(inputs_embeds=padded_states, attention_mask=inputs["attention_mask"])
