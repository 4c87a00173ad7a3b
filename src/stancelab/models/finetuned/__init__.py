"""A fine-tuned encoder."""

from collections.abc import Mapping
from typing import Any

OPTIMIZER_NAME = "AdamW"
CHECKPOINT_PHRASE = "the number of epochs"


def describe_member(member: Mapping[str, Any]) -> str:
    """Return a noun phrase that describes the model in a methods paragraph."""
    encoder_phrase = f"the encoder {member['encoder']}" if "encoder" in member else "an encoder"
    layers_phrase = f" in its top {member['train_layers']} layer(s)" if member.get("train_layers") else ""
    head_phrase = " with its natural language inference head" if member.get("has_nli_head") else ""
    if member.get("lora_rank"):
        layers_phrase += f" through low-rank adapters (LoRA) of rank {member['lora_rank']}"
    return f"{encoder_phrase}{head_phrase}, fine-tuned{layers_phrase} on each post with a hypothesis about its target"
