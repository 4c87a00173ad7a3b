"""Settings of `kind: finetuned`."""

from typing import Any, Literal

from pydantic import PositiveInt, model_validator

from stancelab.core.settings import GradientModelSettings
from stancelab.utils.validation import FractionBelowOne, NonNegativeFiniteFloat

# The values of `lr: auto`. Adapters start at zero, and need the higher rate.
_DEFAULT_LEARNING_RATE = 6e-5
_DEFAULT_LORA_LEARNING_RATE = 2e-4


class FinetunedSettings(GradientModelSettings):
    """Hyperparameters of encoder fine-tuning."""

    path_keys = ("encoder",)

    # A Hugging Face name, a directory, or a role such as `nli-base`.
    encoder: str
    # Whether an NLI encoder keeps its head, if the labels are stances. Otherwise a new head is trained.
    zero_shot: bool
    # "auto" gives a small training set more epochs.
    epochs: PositiveInt | Literal["auto"]  # type: ignore[assignment]
    # The number of top layers to train. None trains all layers.
    train_layers: PositiveInt | None
    weight_decay: NonNegativeFiniteFloat
    dropout: FractionBelowOne
    # The rank of the adapters that are trained instead of the layers' weights. None trains the weights.
    lora_rank: PositiveInt | None
    # An adapter's output is multiplied by `lora_alpha / lora_rank`.
    lora_alpha: PositiveInt
    # The number of batches whose gradients make one optimizer step.
    accumulate_grad_batches: PositiveInt

    @model_validator(mode="before")
    @classmethod
    def _resolve_learning_rate(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and values.get("lr") == "auto"):
            return values
        return values | {"lr": _DEFAULT_LORA_LEARNING_RATE if values.get("lora_rank") else _DEFAULT_LEARNING_RATE}
