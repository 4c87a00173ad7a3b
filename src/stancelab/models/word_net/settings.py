"""Settings of `kind: word_net`."""

from typing import Literal

from pydantic import ConfigDict

from stancelab.core.settings import GradientModelSettings
from stancelab.utils.validation import AutoOrBool, FractionBelowOne, NonNegativeFiniteFloat


class WordNetSettings(GradientModelSettings):
    """Hyperparameters that all word-level networks share."""

    # Any other key is passed to the constructor of the net.
    model_config = ConfigDict(extra="allow")

    class_keys = ("net",)

    # The name of a built-in network, or a custom one as `module.Class`.
    net: str
    # Whether all targets share one model. `auto` shares one only if the targets are too small or too many.
    joint: AutoOrBool
    # The coefficient of the L2 penalty on all parameters but the word embeddings.
    l2: NonNegativeFiniteFloat
    # The weight initialization. `paper` is U(-0.01, 0.01), as in the TAN paper.
    init: Literal["default", "paper"]
    # Whether the word embeddings are fine-tuned, as opposed to frozen.
    tune_vectors: bool
    # The dropout probability on the word embeddings.
    vector_dropout: FractionBelowOne
