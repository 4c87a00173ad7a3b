"""Ridge regression on a frozen encoder's features."""

from collections.abc import Mapping
from typing import Any

CHECKPOINT_PHRASE = "the regularization strength and any offset of the neutral label's logit"


def describe_member(member: Mapping[str, Any]) -> str:
    """Return a noun phrase that describes the model in a methods paragraph."""
    description = f"ridge regression on the features of the frozen encoder {member.get('encoder', '')}".rstrip()
    if member.get("general_head"):
        description += ", starting from a linear head that was fitted on other stance data"
    return description
