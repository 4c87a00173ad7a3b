"""A prompted large language model.

It runs on an OpenAI-compatible server.
"""

from collections.abc import Mapping
from typing import Any


def summarize_member(member: Mapping[str, Any]) -> str:
    """Return a description of the model in a few words."""
    return f"The language model {member['llm']}, prompted" if member.get("llm") else "A prompted language model"


def describe_member(member: Mapping[str, Any]) -> str:
    """Return a noun phrase that describes the model in a methods paragraph."""
    model_phrase = f"the large language model {member['llm']}" if member.get("llm") else "a large language model"
    examples_phrase = f", after up to {member['examples']} labelled examples" if member.get("examples") else ""
    return f"{model_phrase}, prompted with each post and its target{examples_phrase}"
