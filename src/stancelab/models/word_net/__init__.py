"""A neural net over word vectors.

The net is NBOW, LSTM, LSTME, TAN or a user's own.
"""

from collections.abc import Mapping
from typing import Any

from stancelab.core.references import Reference

OPTIMIZER_NAME = "Adam"
CHECKPOINT_PHRASE = "the number of epochs"
REFERENCES = {
    "Du et al., 2017": Reference(
        "inproceedings",
        ["Du, J.", "Xu, R.", "He, Y.", "Gui, L."],
        2017,
        "Stance classification with target-specific neural attention networks",
        "IJCAI",
        pages="3988-3994",
    ),
    "Hochreiter and Schmidhuber, 1997": Reference(
        "article",
        ["Hochreiter, S.", "Schmidhuber, J."],
        1997,
        "Long short-term memory",
        "Neural Computation",
        volume="9",
        number="8",
        pages="1735-1780",
    ),
    "Mikolov et al., 2013": Reference(
        "misc",
        ["Mikolov, T.", "Chen, K.", "Corrado, G.", "Dean, J."],
        2013,
        "Efficient estimation of word representations in vector space",
        "arXiv:1301.3781",
    ),
}

# The summary and the full description of each built-in net.
_PHRASES_BY_NET = {
    "nbow": ("The sum of the word vectors", "a neural bag of words (NBOW; Du et al., 2017)"),
    "lstm": ("An LSTM that doesn't see the target", "an LSTM (Hochreiter and Schmidhuber, 1997)"),
    "lstme": ("An LSTM that sees the target", "an LSTM that reads the target with each word (LSTME; Du et al., 2017)"),
    "tan": ("An LSTM with attention over the words", "a target-specific attention network (TAN; Du et al., 2017)"),
}
_PHRASE_BY_EMBEDDING_SOURCE = {
    "random": "random word vectors",
    "word2vec": "word2vec vectors (Mikolov et al., 2013) that were trained on the posts",
    "file": "pretrained word vectors",
    "distilled": "word vectors distilled from an encoder",
}


def _get_net_phrases(member: Mapping[str, Any]) -> tuple[str, str]:
    """Return the summary and the full description of the member's net."""
    if net := member.get("net"):
        return _PHRASES_BY_NET.get(net, (f"The net {net}", f"the neural net {net}"))
    return "A neural net over word vectors", "a neural net"


def summarize_member(member: Mapping[str, Any]) -> str:
    """Return a description of the model in a few words."""
    return _get_net_phrases(member)[0]


def describe_member(member: Mapping[str, Any]) -> str:
    """Return a noun phrase that describes the model in a methods paragraph."""
    vectors_phrase = _PHRASE_BY_EMBEDDING_SOURCE.get(member.get("source", ""), "word vectors")
    if "encoder" in member:
        vectors_phrase = f"word vectors distilled from {member['encoder']}"
    return f"{_get_net_phrases(member)[1]} over {vectors_phrase}"
