"""Removes the computations of a transformers encoder that do not affect its output."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn


def _compute_attention_bias(
    attention: Any, queries: Tensor, keys: Tensor, relative_positions: Tensor, embeddings: Tensor, scale_factor: int
) -> Any:
    center_index = attention.pos_ebd_size
    span = min(queries.shape[-2], center_index)
    # Threads share the module, so the span is set on a shallow copy.
    pruned_attention = copy.copy(attention)
    pruned_attention.pos_ebd_size = span
    used_embeddings = embeddings[center_index - span : center_index + span]
    return type(attention).disentangled_attention_bias(
        pruned_attention, queries, keys, relative_positions, used_embeddings, scale_factor
    )


def prune_relative_positions(transformer: nn.Module) -> None:
    """Make each DeBERTa-v3 layer project only the relative positions that occur in its batch, instead of all 512."""
    module: Any
    for module in transformer.modules():
        if hasattr(module, "disentangled_attention_bias"):
            module.disentangled_attention_bias = partial(_compute_attention_bias, module)


def _select_first_token(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(states[:, :1] for states in inputs)


def prune_last_layer(transformer: Any) -> None:
    """Run the last layer's feed-forward block on the first token only, which is all that an NLI head reads."""
    last_layer = transformer.encoder.layer[-1]
    last_layer.intermediate.register_forward_pre_hook(_select_first_token)
    last_layer.output.register_forward_pre_hook(_select_first_token)
