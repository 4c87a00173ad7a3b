"""Runs an encoder's frozen lower layers separately, so that all epochs and folds share their output."""

from typing import Any

from torch import Tensor, nn

from stancelab.encoders.encoder import Encoder
from stancelab.encoders.int8.checkpoint import is_supported
from stancelab.encoders.transformers_backend import ModelInputs
from stancelab.models.finetuned.pruning import prune_relative_positions


def can_split_encoder(encoder: Encoder) -> bool:
    """Return whether `encoder` is on a CPU and has BERT's structure: `embeddings`, followed by `encoder.layer`."""
    return encoder.device.type == "cpu" and is_supported(encoder.source.config)


class FrozenLayers:
    """The embeddings and the lowest `layer_count` layers of `encoder`."""

    def __init__(self, encoder: Encoder, layer_count: int) -> None:
        self._transformer = encoder.source.load_pretrained(
            "AutoModel", dtype=encoder.dtype, num_hidden_layers=layer_count
        )
        prune_relative_positions(self._transformer)

    def __call__(self, inputs: ModelInputs) -> ModelInputs:
        """Return the inputs of the remaining layers."""
        hidden_states = self._transformer(**inputs).last_hidden_state
        return ModelInputs(inputs_embeds=hidden_states, attention_mask=inputs["attention_mask"])


class _IdentityEmbeddings(nn.Module):
    """An embedding layer that returns `inputs_embeds` unchanged."""

    def forward(self, inputs_embeds: Tensor, **_: Any) -> Tensor:
        return inputs_embeds


def remove_frozen_layers(transformer: Any, layer_count: int) -> None:
    """Remove the embeddings and the lowest `layer_count` layers. `transformer` then takes `FrozenLayers`' output."""
    transformer.embeddings = _IdentityEmbeddings()
    for layer_index in range(layer_count):
        # `del` would renumber the remaining layers, whose names are the keys of the saved weights.
        delattr(transformer.encoder.layer, str(layer_index))
