"""Settings of `kind: frozen`."""

from typing import Literal

from pydantic import Field, FiniteFloat

from stancelab.core.settings import ModelSettings
from stancelab.utils.validation import NonEmptyList, PositiveFiniteFloat, UnitIntervalFloat


class FrozenSettings(ModelSettings):
    """Hyperparameters of ridge regression on a frozen encoder."""

    path_keys = ("encoder",)

    # An alias that is resolved by language, a Hugging Face name, or a directory.
    encoder: str
    # The NLI hypotheses that each post is paired with. An empty list encodes the post alone.
    hypotheses: list[Literal["favor", "against"]]
    # Whether the regression starts from the zero-shot scores, if the encoder and the labels allow them.
    zero_shot: bool
    # L2 regularization strengths. Cross-validation selects one.
    l2: NonEmptyList[PositiveFiniteFloat]
    # With enough training rows, each `l2` is multiplied by each of these, and cross-validation selects one product.
    l2_multipliers: NonEmptyList[PositiveFiniteFloat] = Field(default=[1.0])
    # Offsets to the logit of the no-stance label. Cross-validation selects one.
    no_stance_shift: NonEmptyList[FiniteFloat]
    # The exponent of the inverse-frequency class weights.
    balance: UnitIntervalFloat
