"""A zero-shot natural language inference (NLI) encoder."""

from collections.abc import Mapping
from typing import Any

from stancelab.core.references import Reference

CHECKPOINT_PHRASE = "an offset of the neutral label's logit"
REFERENCES = {
    "Yin et al., 2019": Reference(
        "inproceedings",
        ["Yin, W.", "Hay, J.", "Roth, D."],
        2019,
        "Benchmarking zero-shot text classification: Datasets, evaluation and entailment approach",
        "EMNLP-IJCNLP",
        pages="3914-3923",
    ),
}


def summarize_member(member: Mapping[str, Any]) -> str:
    """Return a description of the model in a few words."""
    return "A zero-shot NLI encoder" + (" with a general head" if member.get("general_head") else "")


def describe_member(member: Mapping[str, Any]) -> str:
    """Return a noun phrase that describes the model in a methods paragraph."""
    encoder_phrase = f"the natural language inference encoder {member.get('encoder', '')}".rstrip()
    head_phrase = " with a linear head that was fitted on other stance data" if member.get("general_head") else ""
    return f"zero-shot entailment (Yin et al., 2019) by {encoder_phrase}{head_phrase}"
