"""Low-rank adaptation. peft trains the adapters; a saved model has only their factors, so it predicts without peft."""

from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from stancelab.errors import StanceError, create_missing_extra_error

# A saved model has the update of the weight NAME as the product of NAME + _UP_SUFFIX and NAME + _DOWN_SUFFIX.
_UP_SUFFIX = ".lora_up"
_DOWN_SUFFIX = ".lora_down"
_ADAPTER_NAME = "default"


def require_peft() -> None:
    """Raise `StanceError` unless peft is installed."""
    if not find_spec("peft"):
        raise create_missing_extra_error("model.lora_rank", "lora")


def add_adapters(model: nn.Module, parameter_names: Collection[str], rank: int, alpha: int) -> set[str]:
    """Add an adapter to each linear layer whose weight is in `parameter_names`, and return its parameters' names."""
    from peft import LoraConfig, inject_adapter_in_model

    module_names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and f"{name}.weight" in parameter_names
    ]
    if not module_names:
        raise StanceError("model.lora_rank needs an encoder with linear layers, and this one has none. Remove the key.")
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules=module_names), model, _ADAPTER_NAME)
    return {name for name, _ in model.named_parameters() if ".lora_" in name}


def replace_adapter_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors` with the parameters of each adapter in `model` replaced by its saved factors."""
    saved_tensors = {name: tensor for name, tensor in tensors.items() if ".lora_" not in name}
    module: Any
    for name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            scaling = module.scaling[_ADAPTER_NAME]
            saved_tensors[f"{name}.weight{_DOWN_SUFFIX}"] = module.lora_A[_ADAPTER_NAME].weight
            saved_tensors[f"{name}.weight{_UP_SUFFIX}"] = scaling * module.lora_B[_ADAPTER_NAME].weight
    return saved_tensors


def list_adapted_weights(saved_names: Collection[str]) -> list[str]:
    """Return the names of the weights that have factors among `saved_names`."""
    return [name.removesuffix(_UP_SUFFIX) for name in saved_names if name.endswith(_UP_SUFFIX)]


def merge_adapters(saved_tensors: Mapping[str, Tensor], pretrained_weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `saved_tensors` with each pair of factors replaced by its product plus the pretrained weight."""
    state_dict = dict(saved_tensors)
    for name in list_adapted_weights(saved_tensors):
        update = state_dict.pop(name + _UP_SUFFIX) @ state_dict.pop(name + _DOWN_SUFFIX)
        state_dict[name] = update.add_(pretrained_weights[name])
    return state_dict
