"""Settings of `kind: entailment`."""

from stancelab.core.settings import ModelSettings


class EntailmentSettings(ModelSettings):
    """The choice of NLI encoder for zero-shot classification."""

    path_keys = ("encoder",)

    # An alias that is resolved by language, a Hugging Face name, or a directory.
    encoder: str
