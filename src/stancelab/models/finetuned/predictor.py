"""Prediction with a fine-tuned encoder."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts
from stancelab.core.predictor import BasePredictor, FoldWeights, LoadOptions, Weights
from stancelab.encoders.encoder import Encoder
from stancelab.encoders.records import EncoderRecord
from stancelab.encoders.transformers_backend import ModelInputs, make_equal_length_batches
from stancelab.encoders.vocabulary import has_multilingual_vocabulary
from stancelab.models.finetuned.classifier import (
    EncoderClassifier,
    MeanPoolingClassifier,
    NliClassifier,
    get_layer_index,
)
from stancelab.models.finetuned.collator import PairCollator
from stancelab.models.finetuned.frozen_layers import FrozenLayers, can_split_encoder
from stancelab.models.finetuned.lora import list_adapted_weights, merge_adapters
from stancelab.utils.devices import map_in_threads, seed_torch
from stancelab.utils.runtime import GLOBAL_STATE_LOCK

# The number of batches whose inputs are held in memory while each fold predicts them.
_BATCHES_PER_CHUNK = 128


def _count_frozen_layers(saved_names: Collection[str]) -> int:
    """Return the index of the lowest encoder layer that has a tensor in `saved_names`."""
    layer_indices = {get_layer_index(name) for name in saved_names if name.startswith("encoder.")}
    return min((index for index in layer_indices if index is not None), default=0)


class _SharedNetwork:
    """One network, into which each fit's weights are loaded in turn."""

    def __init__(self, encoder: Encoder, labels: LabelSet, saved_names: Collection[str]) -> None:
        net_class = NliClassifier if NliClassifier.OUTPUT_WEIGHT_NAME in saved_names else MeanPoolingClassifier
        self._frozen_layers: FrozenLayers | None = None
        with seed_torch(0):
            self.net: EncoderClassifier = net_class(encoder.source, labels, dtype=encoder.dtype)
            if can_split_encoder(encoder):
                frozen_layer_count = _count_frozen_layers(saved_names)
                self.net.prune_encoder(frozen_layer_count)
                if frozen_layer_count:
                    self._frozen_layers = FrozenLayers(encoder, frozen_layer_count)
        self._pretrained_weights = {
            name: self.net.get_parameter(name).detach().clone() for name in list_adapted_weights(saved_names)
        }
        self.net.to(encoder.device).eval()
        self._loaded_weights: Weights | None = None

    def run_frozen_layers(self, inputs: ModelInputs) -> ModelInputs:
        """Return the inputs of `net`, which are the same for all fits."""
        return self._frozen_layers(inputs) if self._frozen_layers else inputs

    def load_weights(self, weights: Weights) -> None:
        """Load `weights`, unless the network already has them."""
        if weights is self._loaded_weights:
            return
        self._loaded_weights = None
        saved_tensors = {name: torch.from_numpy(array) for name, array in weights.arrays.items()}
        self.net.load_state_dict(merge_adapters(saved_tensors, self._pretrained_weights), strict=False)
        self._loaded_weights = weights


class FinetunedPredictor(BasePredictor):
    """A predictor whose fold weights hold only the parameters that training updated."""

    kind = "finetuned"
    is_slow = True

    def __init__(self, fold_weights: FoldWeights, labels: LabelSet, encoder: Encoder) -> None:
        super().__init__(fold_weights, labels)
        self.encoder = encoder

    @property
    def is_multilingual(self) -> bool:
        """Return whether the encoder is multilingual."""
        return has_multilingual_vocabulary(self.encoder.tokenizer)

    @cached_property
    def _shared_network(self) -> _SharedNetwork:
        first_weights = next(iter(self.fold_weights.values()))[0]
        return _SharedNetwork(self.encoder, self.labels, first_weights.arrays)

    def _compute_model_logits(self, model_key: str, posts: Posts) -> np.ndarray:
        shared_network = self._shared_network
        device = self.encoder.device
        collator = PairCollator(self.encoder, self.labels, posts)
        batches = make_equal_length_batches(collator.lengths, device)

        def prepare_batch(row_indices: np.ndarray) -> ModelInputs:
            return shared_network.run_frozen_layers(collator(row_indices).to(device))

        logit_sums = np.zeros((len(posts), len(self.labels)))
        for start in range(0, len(batches), _BATCHES_PER_CHUNK):
            chunk_batches = batches[start : start + _BATCHES_PER_CHUNK]
            with GLOBAL_STATE_LOCK:  # All folds load their weights into the same net.
                batch_inputs = list(map_in_threads(prepare_batch, chunk_batches, device))
                for weights in self.fold_weights[model_key]:
                    shared_network.load_weights(weights)
                    batch_outputs = list(map_in_threads(shared_network.net, batch_inputs, device))
                    logit_sums[np.concatenate(chunk_batches)] += torch.cat(batch_outputs).cpu().numpy()
        return logit_sums / len(self.fold_weights[model_key])

    def _save_shared_state(self, directory: Path) -> dict[str, Any]:
        return self.encoder.save(directory).to_json_dict()

    @classmethod
    def _load_shared_state(
        cls, directory: Path, shared_state: dict[str, Any], load_options: LoadOptions
    ) -> dict[str, Any]:
        return {
            "encoder": Encoder.from_record(directory, EncoderRecord.model_validate(shared_state), load_options.device)
        }
