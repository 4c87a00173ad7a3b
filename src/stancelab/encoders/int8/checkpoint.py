"""Reads a BERT, RoBERTa, MPNet or DeBERTa-v3 checkpoint under BERT's weight names, without importing transformers."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stancelab.encoders.hub import make_missing_weights_error
from stancelab.encoders.weights import convert_to_fp32, memory_map_arrays
from stancelab.utils.filesystem import read_json

_HEAD_SIZE_MULTIPLE = 16
# Regular expression substitutions from each architecture's weight names to BERT's.
_BERT_NAME_SUBSTITUTIONS = {
    r"^(bert|roberta|mpnet|deberta)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"_proj\.(?=\w+$)(?<!out_proj\.)": ".",
    r"attn\.q\.": "self.query.",
    r"attn\.k\.": "self.key.",
    r"attn\.v\.": "self.value.",
    r"attn\.o\.": "output.dense.",
    r"attention\.LayerNorm": "attention.output.LayerNorm",
}


class _Requirement(NamedTuple):
    """The value that the kernels require of a key in config.json, and the key's default in transformers."""

    value: Any
    default: Any


_REQUIREMENTS_BY_MODEL_TYPE: dict[str, dict[str, _Requirement]] = {
    "bert": {},
    "roberta": {},
    "xlm-roberta": {},
    "mpnet": {},
    "deberta-v2": {
        "relative_attention": _Requirement(True, default=False),
        "share_att_key": _Requirement(True, default=False),
        "position_biased_input": _Requirement(False, default=True),
        "norm_rel_ebd": _Requirement("layer_norm", default=None),
        "position_buckets": _Requirement(256, default=-1),
        "max_position_embeddings": _Requirement(512, default=512),
        "max_relative_positions": _Requirement(-1, default=-1),
        "type_vocab_size": _Requirement(0, default=0),
        "conv_kernel_size": _Requirement(0, default=0),
    },
}
_COMMON_REQUIREMENTS = {
    "hidden_act": _Requirement("gelu", default="gelu"),
    "pooler_hidden_act": _Requirement("gelu", default="gelu"),
    "position_embedding_type": _Requirement("absolute", default="absolute"),
    "is_decoder": _Requirement(False, default=False),
}


def is_supported(config: dict[str, Any]) -> bool:
    """Return whether the kernels implement the architecture that `config`, a parsed config.json, describes."""
    if config.get("model_type") not in _REQUIREMENTS_BY_MODEL_TYPE:
        return False
    requirements = _REQUIREMENTS_BY_MODEL_TYPE[config["model_type"]] | _COMMON_REQUIREMENTS
    hidden_size = config["hidden_size"]
    has_both_position_terms = all(position_term in str(config.get("pos_att_type")) for position_term in ("c2p", "p2c"))
    return (
        all(config.get(key, requirement.default) == requirement.value for key, requirement in requirements.items())
        and (has_both_position_terms or config["model_type"] != "deberta-v2")
        and config.get("embedding_size", hidden_size) == hidden_size
        and hidden_size % (config["num_attention_heads"] * _HEAD_SIZE_MULTIPLE) == 0
        and config["intermediate_size"] % _HEAD_SIZE_MULTIPLE == 0
    )


def _to_bert_name(name: str) -> str:
    for pattern, replacement in _BERT_NAME_SUBSTITUTIONS.items():
        name = re.sub(pattern, replacement, name)
    return name


class _StateDict(dict[str, np.ndarray]):
    """An encoder's weights by their BERT names. Looking up a missing one raises `StanceError`."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        for path in sorted(directory.glob("model*.safetensors")):
            for name, array in memory_map_arrays(path).items():
                self[_to_bert_name(name)] = array

    def __missing__(self, name: str) -> np.ndarray:
        raise make_missing_weights_error(self._directory, [name])


def _compute_exact_gelu(values: np.ndarray) -> np.ndarray:
    activations: np.ndarray = values * (1 + np.vectorize(math.erf, [float])(values / math.sqrt(2))) / 2
    return activations


class Classifier(NamedTuple):
    """A float64 classification head, from the first token's last hidden state to the logits."""

    hidden_weight: np.ndarray
    hidden_bias: np.ndarray
    activation: Callable[[np.ndarray], np.ndarray]
    output_weight: np.ndarray
    output_bias: np.ndarray

    def compute_hidden_values(self, states: np.ndarray) -> np.ndarray:
        """Map `states` of shape (input_count, hidden_size) to the inputs of the activation."""
        # Unlike `@`, einsum starts no BLAS threads, which would compete with the threads of the other batches.
        values: np.ndarray = np.einsum("ic,oc->io", states.astype(float), self.hidden_weight) + self.hidden_bias
        return values

    def compute_logits(self, states: np.ndarray) -> np.ndarray:
        """Map `states` of shape (input_count, hidden_size) to logits of shape (input_count, class_count)."""
        logits: np.ndarray = self.activation(self.compute_hidden_values(states)) @ self.output_weight.T
        logits += self.output_bias
        return logits


class Checkpoint:
    """An encoder's config and weights. The files are memory-mapped, so only the accessed weights are read."""

    def __init__(self, directory: Path) -> None:
        self.config = read_json(directory / "config.json")
        self.model_type = self.config["model_type"]
        self.head_count = self.config["num_attention_heads"]
        self.epsilon = float(self.config.get("layer_norm_eps", 1e-12))
        self.tensors = _StateDict(directory)

    def read_array(self, name: str, row_indices: Any = slice(None)) -> np.ndarray:
        """Copy `row_indices` of the weight `name` to an fp32 array."""
        return convert_to_fp32(self.tensors[name][row_indices])

    def read_weight_and_bias(self, *module_names: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and the bias of a module, or of several modules concatenated along their outputs."""
        weight = np.concatenate([self.read_array(f"{name}.weight") for name in module_names])
        bias = np.concatenate([self.read_array(f"{name}.bias") for name in module_names])
        return weight, bias

    def sum_embeddings(self, token_ids: np.ndarray, positions: np.ndarray, type_ids: np.ndarray) -> np.ndarray:
        """Return the sum of each token's word, position and token type embeddings."""
        embeddings = self.read_array("embeddings.word_embeddings.weight", token_ids)
        for added_embedding in self.get_added_embeddings(positions, type_ids):
            embeddings += added_embedding
        return embeddings

    def get_added_embeddings(self, positions: np.ndarray, type_ids: np.ndarray) -> list[np.ndarray]:
        """Return the position and token type embeddings that this architecture adds to each word embedding."""
        if self.model_type == "deberta-v2":
            return []
        position_offset = 0
        if self.model_type != "bert":
            # RoBERTa and MPNet number positions from after the padding ID, and have at most one token type.
            position_offset = self.config.get("pad_token_id", 1) + 1
            type_ids = np.zeros_like(type_ids)
        added_embeddings = [self.read_array("embeddings.position_embeddings.weight", positions + position_offset)]
        if self.model_type != "mpnet":
            added_embeddings.append(self.read_array("embeddings.token_type_embeddings.weight", type_ids))
        return added_embeddings

    def compute_position_buckets(self, max_distance: int) -> np.ndarray:
        """Return the position table's row for each key offset from -`max_distance` to `max_distance`."""
        key_offsets = np.arange(-max_distance, max_distance + 1)
        distances = np.maximum(abs(key_offsets), 1)
        if self.model_type == "deberta-v2":
            # One bucket per distance up to 128, then logarithmic buckets up to 511.
            log_buckets = 128 + np.ceil(np.log(distances / 128) / np.log(511 / 128) * 127).astype(int)
            return np.clip(256 - np.sign(key_offsets) * np.where(distances <= 128, distances, log_buckets), 0, 511)
        # One bucket per distance up to 8, then logarithmic buckets up to 128. Positive offsets start at row 16.
        log_buckets = np.minimum(8 + (2 * np.log2(distances / 8)).astype(int), 15)
        return np.where(key_offsets > 0, 16, 0) + np.where(distances < 8, abs(key_offsets), log_buckets)

    def compute_position_table(self, layer_index: int) -> np.ndarray:
        """Return a layer's `position_table` for `kernels.attention.compute_attention`."""
        if self.model_type == "mpnet":
            head_size = self.config["hidden_size"] // self.head_count
            return self.read_array("encoder.relative_attention_bias.weight") * np.sqrt(np.float32(head_size))
        if self.model_type != "deberta-v2":
            return np.zeros((1, 0), np.float32)
        embeddings = self.read_array("encoder.rel_embeddings.weight").astype(float)
        norm_weight, norm_bias = self.read_weight_and_bias("encoder.LayerNorm")
        centered_embeddings = embeddings - embeddings.mean(1, keepdims=True)
        normalized_embeddings = (
            centered_embeddings / np.sqrt(embeddings.var(1, keepdims=True) + self.epsilon) * norm_weight + norm_bias
        )
        prefix = f"encoder.layer.{layer_index}.attention.self."
        weight, bias = self.read_weight_and_bias(prefix + "query", prefix + "key")
        # Rounding to fp16 discards the low bits, in which matrix products differ between processors.
        position_table: np.ndarray = (normalized_embeddings @ weight.T + bias).astype(np.float16)
        return position_table.astype(np.float32)

    def build_classifier(self) -> Classifier:
        """Build the classification head."""
        has_roberta_head = "classifier.dense.weight" in self.tensors
        hidden_weight, hidden_bias = self.read_weight_and_bias(
            "classifier.dense" if has_roberta_head else "pooler.dense"
        )
        output_weight, output_bias = self.read_weight_and_bias(
            "classifier.out_proj" if has_roberta_head else "classifier"
        )
        activation = _compute_exact_gelu if self.model_type == "deberta-v2" else np.tanh
        return Classifier(hidden_weight.astype(float), hidden_bias, activation, output_weight, output_bias)
