"""Runs an encoder in transformers: in fp32 or bf16 on a CPU, or if `Checkpoint` does not support its architecture."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stancelab.encoders.encoder import MAX_FEATURE_VALUE, Encoder, Pooling, Result
from stancelab.encoders.encodings import SPECIAL_SEGMENT, Encodings
from stancelab.encoders.tokenizer import TokenizerInfo
from stancelab.text.vocabulary import create_length_batches
from stancelab.utils.devices import map_in_threads

_MAX_CPU_BATCH_TOKENS = 1024
_MAX_GPU_BATCH_TOKENS = 32_768


def make_equal_length_batches(lengths: np.ndarray, device: torch.device) -> list[np.ndarray]:
    """Group input indices into batches that need no padding, longest first.

    Padding costs time, and in bf16 it would make a post's features depend on the other posts in its batch.
    """
    max_tokens = _MAX_CPU_BATCH_TOKENS if device.type == "cpu" else _MAX_GPU_BATCH_TOKENS
    sorted_indices = np.argsort(lengths, kind="stable")[::-1].copy()
    batches = []
    for equal_length_indices in np.split(sorted_indices, np.flatnonzero(np.diff(lengths[sorted_indices])) + 1):
        batches += create_length_batches(equal_length_indices, lengths, max_tokens, max_tokens)
    return batches


def compute_mean_pooling_weights(inputs: Encodings, sentence_count: int, device: torch.device) -> Tensor:
    """Return (input_count, sentence_count, max_length) weights that average the tokens of each sentence."""
    segments = torch.from_numpy(inputs.pad(inputs.segments, SPECIAL_SEGMENT)).to(device)
    weights = torch.stack([segments == sentence_index for sentence_index in range(sentence_count)], 1).float()
    return weights / weights.sum(2, keepdim=True).clamp(min=1)


def to_half_array(features: Tensor) -> np.ndarray:
    """Convert features to the fp16 array that a backend returns."""
    return features.clamp(-MAX_FEATURE_VALUE, MAX_FEATURE_VALUE).half().cpu().numpy()


class ModelInputs(dict[str, Tensor]):
    """The keyword arguments of a transformers model's forward pass."""

    @classmethod
    def from_encodings(cls, inputs: Encodings, tokenizer_info: TokenizerInfo) -> "ModelInputs":
        """Pad `inputs` to tensors of shape (input_count, max_length)."""
        arrays = {
            "input_ids": inputs.pad(inputs.token_ids, tokenizer_info.padding_id),
            "attention_mask": inputs.get_mask().astype(int),
        }
        if tokenizer_info.pair_type_id is not None:
            arrays["token_type_ids"] = inputs.pad(inputs.type_ids, 0)
        return cls({name: torch.from_numpy(array) for name, array in arrays.items()})

    def to(self, device: torch.device, **options: Any) -> "ModelInputs":
        """Return a copy with its tensors on `device`."""
        return ModelInputs({name: tensor.to(device) for name, tensor in self.items()})


class TransformersBackend:
    """A `Backend` that runs any architecture that transformers can load."""

    def __init__(self, encoder: Encoder, pooling: Pooling) -> None:
        self.tokenizer_info = encoder.tokenizer.info
        self.device = encoder.device
        self.pooling = pooling
        self.nli_label_indices = encoder.source.nli_label_indices
        auto_class = "AutoModelForSequenceClassification" if self.nli_label_indices else "AutoModel"
        self.model = encoder.source.load_pretrained(auto_class, dtype=encoder.dtype).to(self.device).eval()

    def make_batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Group input indices into batches that need no padding."""
        return make_equal_length_batches(lengths, self.device)

    def map_batches(self, function: Callable[[np.ndarray], Result], batches: list[np.ndarray]) -> Iterator[Result]:
        """Yield `function(batch)` for each of `batches`, in inference mode."""
        return map_in_threads(function, batches, self.device)

    def __call__(self, inputs: Encodings, sentence_count: int) -> list[np.ndarray]:
        """Compute one batch's features, as `Backend` specifies."""
        model_inputs = ModelInputs.from_encodings(inputs, self.tokenizer_info).to(self.device)
        model_output = self.model(**model_inputs, output_hidden_states=True)
        # For an encoder-decoder model such as BART, the decoder's states are pooled.
        hidden_states = model_output.get("decoder_hidden_states") or model_output["hidden_states"]
        last_layer_number = len(hidden_states) - 1
        sentence_weights = compute_mean_pooling_weights(inputs, sentence_count, self.device)
        outputs = []
        for layer_group in self.pooling.layer_groups:
            sentence_means = [
                sentence_weights @ hidden_states[min(layer_number, last_layer_number)].float()
                for layer_number in layer_group
            ]
            outputs.append(torch.stack(sentence_means).mean(0).flatten(1))
        if self.pooling.has_nli_logits:
            outputs.append(model_output.logits[:, self.nli_label_indices].float())
        return [to_half_array(output) for output in outputs]
