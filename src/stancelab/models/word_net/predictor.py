"""Prediction with a word-level network, in fp32 on any hardware."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts
from stancelab.core.predictor import BasePredictor, FoldWeights, LoadOptions, Weights
from stancelab.embeddings.table import EmbeddingTable
from stancelab.errors import StanceError
from stancelab.kernels.onednn import round_up_row_count
from stancelab.nets.base import Batch, WordNet, make_batch
from stancelab.nets.embedding import TUNED_VECTORS_KEY
from stancelab.nets.registry import build_net, get_net_name, resolve_net_class
from stancelab.text.vocabulary import WordInputs, create_length_batches
from stancelab.utils.devices import map_in_threads, resolve_device, seed_torch
from stancelab.utils.runtime import get_cpu_count

# A smaller shard does not repay the overhead of a thread.
_MIN_POSTS_PER_SHARD = 256
_MAX_POSTS_PER_SHARD = 4096
_MAX_CPU_BATCH_ROWS = 512
_MAX_GPU_BATCH_ROWS = 4096
_MAX_GPU_BATCH_TOKENS = 262_144


def _split_into_shards(post_count: int) -> list[slice]:
    """Return slices of equal size, with the same number of them for each CPU core."""
    if post_count <= _MIN_POSTS_PER_SHARD:
        return [slice(post_count)]
    shards_per_core = math.ceil(post_count / (get_cpu_count() * _MAX_POSTS_PER_SHARD))
    shard_size = max(_MIN_POSTS_PER_SHARD, math.ceil(post_count / (get_cpu_count() * shards_per_core)))
    return [slice(start, start + shard_size) for start in range(0, post_count, shard_size)]


class _FoldModel(NamedTuple):
    """One fold's network, and the word vectors that it fine-tuned."""

    net: WordNet
    tuned_embeddings: EmbeddingTable | None


class WordNetPredictor(BasePredictor):
    """A predictor that averages the logits of the folds' networks, which share one embedding table."""

    kind = "word_net"

    def __init__(
        self,
        fold_weights: FoldWeights,
        labels: LabelSet,
        embedding_table: EmbeddingTable,
        net_type: type[WordNet],
        options: dict[str, Any],
        device: str = "cpu",
    ) -> None:
        super().__init__(fold_weights, labels)
        self.embedding_table = embedding_table
        self.net_type = net_type
        # The keyword arguments of `net_type`.
        self.options = options
        self.device = resolve_device(device)
        self.prefers_processes = device == "cpu"

    @cached_property
    def _fold_models_by_model_key(self) -> dict[str, list[_FoldModel]]:
        return {}

    def _build_fold_model(self, weights: Weights) -> _FoldModel:
        with seed_torch(0):
            net = build_net(self.net_type, self.embedding_table.embedding_dim, self.options, len(self.labels))
        net_arrays = {
            name.removeprefix("net."): array for name, array in weights.arrays.items() if name != TUNED_VECTORS_KEY
        }
        try:
            net.load_state_dict({name: torch.from_numpy(array) for name, array in net_arrays.items()})
        except RuntimeError as error:
            raise StanceError(
                f"{get_net_name(self.net_type)} has changed since this model was saved: {error}"
            ) from error
        tuned_embeddings = (
            EmbeddingTable(weights.words, weights.arrays[TUNED_VECTORS_KEY])
            if TUNED_VECTORS_KEY in weights.arrays
            else None
        )
        return _FoldModel(net.to(self.device).eval().requires_grad_(False), tuned_embeddings)

    def _get_fold_models(self, model_key: str) -> list[_FoldModel]:
        if model_key not in self._fold_models_by_model_key:
            self._fold_models_by_model_key[model_key] = [
                self._build_fold_model(weights) for weights in self.fold_weights[model_key]
            ]
        return self._fold_models_by_model_key[model_key]

    def _apply_tuned_embeddings(
        self, words: list[str], vectors: np.ndarray, tuned_table: EmbeddingTable | None
    ) -> Tensor:
        """Return the pretrained `vectors` of `words` on the device, with those in `tuned_table` replaced."""
        if tuned_table is not None:
            tuned_indices = tuned_table.get_row_indices(words)
            is_tuned = tuned_indices >= 0
            vectors = vectors.copy()
            vectors[is_tuned] = tuned_table.vectors[tuned_indices[is_tuned]]
        return torch.from_numpy(vectors).to(self.device)

    def _average_over_folds(
        self, model_key: str, inputs: WordInputs, compute_output: Callable[[WordNet, Batch], Tensor]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return, for each batch, its row indices and the mean of `compute_output` over the networks of `model_key`."""
        is_cpu = self.device.type == "cpu"
        max_rows = _MAX_CPU_BATCH_ROWS if is_cpu else _MAX_GPU_BATCH_ROWS
        max_tokens = self.net_type.max_batch_tokens if is_cpu else _MAX_GPU_BATCH_TOKENS
        batches = create_length_batches(np.argsort(inputs.lengths, kind="stable"), inputs.lengths, max_rows, max_tokens)
        batch_tensors = []
        for row_indices in batches:
            batch_tensors.append(
                [torch.from_numpy(array).to(self.device) for array in inputs.get_batch_arrays(row_indices)]
            )
        words = inputs.tokenized_texts.words
        padding_count = round_up_row_count(len(words)) - len(words)
        words = words + words[:1] * padding_count
        pretrained_vectors = self.embedding_table.embed_words(words)

        fold_outputs = []
        for net, tuned_embeddings in self._get_fold_models(model_key):
            vectors = self._apply_tuned_embeddings(words, pretrained_vectors, tuned_embeddings)
            shared_cache: dict[object, Tensor] = {}
            net_batches = (make_batch(vectors, tensors, shared_cache) for tensors in batch_tensors)
            fold_outputs.append([compute_output(net, batch).cpu().numpy() for batch in net_batches])
        mean_outputs = [np.mean(batch_outputs, 0, float) for batch_outputs in zip(*fold_outputs, strict=True)]
        return list(zip(batches, mean_outputs, strict=True))

    def _compute_model_logits(self, model_key: str, posts: Posts) -> np.ndarray:
        def compute_shard_logits(shard_slice: slice) -> np.ndarray:
            inputs = WordInputs(posts.texts[shard_slice], posts.targets[shard_slice])
            logits = np.empty((len(inputs.lengths), len(self.labels)))
            for row_indices, mean_logits in self._average_over_folds(model_key, inputs, lambda net, batch: net(batch)):
                logits[row_indices] = mean_logits
            return logits

        self._get_fold_models(model_key)  # Builds the networks before the threads share them.
        return np.concatenate(list(map_in_threads(compute_shard_logits, _split_into_shards(len(posts)), self.device)))

    def compute_attention(self, posts: Posts) -> list[list[float]] | None:
        """Return the attention weight of each token of each post, or None if the network has no attention."""
        if self.net_type.attention is WordNet.attention:
            return None
        attention_weights: list[list[float]] = [[] for _ in posts.texts]
        for model_key, post_indices, model_posts in self._iterate_posts_by_model(posts):
            inputs = WordInputs(model_posts.texts, model_posts.targets)
            batch_outputs = self._average_over_folds(model_key, inputs, lambda net, batch: net.attention(batch))
            for batch_indices, padded_weights in batch_outputs:
                for index, token_weights in zip(batch_indices, padded_weights.T, strict=True):
                    attention_weights[post_indices[index]] = token_weights[: inputs.lengths[index]].tolist()
        return attention_weights

    def _save_shared_state(self, directory: Path) -> dict[str, Any]:
        self.embedding_table.save(directory)
        return {"net": get_net_name(self.net_type), "options": self.options}

    @classmethod
    def _load_shared_state(
        cls, directory: Path, shared_state: dict[str, Any], load_options: LoadOptions
    ) -> dict[str, Any]:
        return {
            "net_type": resolve_net_class(shared_state["net"], load_options.trusted_modules),
            "options": shared_state["options"],
            "embedding_table": EmbeddingTable.load(directory),
            "device": load_options.device,
        }
