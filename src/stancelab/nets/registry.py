"""Resolves a net's name to its class. A built-in net is `Net` in `nets/NAME.py`; a custom one is `module.Class`."""

import inspect
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from stancelab.errors import StanceError, get_first_line
from stancelab.nets.base import WordNet
from stancelab.utils.runtime import allow_imports_from_working_directory
from stancelab.utils.validation import convert_validation_error

# The modules of this package that define no `Net`.
_SUPPORT_MODULES = ("base", "embedding", "recurrent", "registry")


@cache
def get_builtin_nets() -> dict[str, type[WordNet]]:
    """Return the built-in net classes by name."""
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    return {name: import_module(f"stancelab.nets.{name}").Net for name in names if name not in _SUPPORT_MODULES}


def resolve_net_class(name: str, trusted_modules: Sequence[str] | None = None) -> type[WordNet]:
    """Return the class of the net `name`, importing its module if it is a custom net.

    Args:
        name: A built-in net's name, or `module.Class`.
        trusted_modules: For a name from a saved model, the only modules and packages that may be imported. None allows
            any module.

    Raises:
        StanceError: The name is unknown, untrusted or not importable, or is not a `WordNet` subclass.
    """
    module_name, _, class_name = name.rpartition(".")
    if not module_name:
        if name not in get_builtin_nets():
            raise StanceError(
                f"Unknown net {name!r}. Choices: {', '.join(get_builtin_nets())}, or your own as module.Class."
            )
        return get_builtin_nets()[name]
    if trusted_modules is not None and not _is_trusted(module_name, trusted_modules):
        raise StanceError(
            f"This model's net is {name}, and loading it imports the module {module_name}. If you trust that module, "
            f"add --trust {module_name}, or in Python trust={module_name!r}."
        )
    try:
        with allow_imports_from_working_directory():
            custom_class = getattr(import_module(module_name), class_name)
    except (ImportError, AttributeError, SyntaxError, ValueError) as error:
        raise StanceError(f"Cannot import the net {name}: {get_first_line(error)}") from error
    if not (isinstance(custom_class, type) and issubclass(custom_class, WordNet)):
        raise StanceError(f"The net {name} is not a subclass of stancelab.nets.WordNet.")
    return custom_class


def _is_trusted(module_name: str, trusted_modules: Sequence[str]) -> bool:
    return any(f"{module_name}.".startswith(f"{trusted_module}.") for trusted_module in trusted_modules)


def get_net_name(net_type: type[WordNet]) -> str:
    """Return the name that `resolve_net_class` resolves to `net_type`."""
    for name, builtin_type in get_builtin_nets().items():
        if builtin_type is net_type:
            return name
    return f"{net_type.__module__}.{net_type.__name__}"


def get_importable_net_name(net_type: Any) -> str:
    """Return the name of a user's `net_type`, or raise `StanceError` if that name would not resolve to it."""
    if isinstance(net_type, WordNet):
        raise StanceError(f"Pass the class {type(net_type).__name__}, not an instance: each fold builds its own net.")
    if not (isinstance(net_type, type) and issubclass(net_type, WordNet)):
        raise StanceError(f"Expected a name or a subclass of stancelab.nets.WordNet, got {str(net_type)[:80]}.")
    is_importable = getattr(sys.modules.get(net_type.__module__), net_type.__name__, None) is net_type
    if not is_importable:
        raise StanceError(
            f"The net {net_type.__qualname__} must be defined at the top level of a module, script or notebook, "
            "since a model finds its net by name."
        )
    return get_net_name(net_type)


def _get_constructor_parameters(net_type: type[WordNet]) -> Mapping[str, inspect.Parameter]:
    """Return the constructor's parameters after the first, which is the embedding dimension."""
    return dict(list(inspect.signature(net_type).parameters.items())[1:])


def resolve_net_options(
    net_type: type[WordNet], configured_options: Mapping[str, Any], is_joint: bool
) -> dict[str, Any]:
    """Return the keyword arguments for the constructor of `net_type`, with each "auto" value resolved.

    A custom net inherits a built-in net's config, and receives only those of its keys that its constructor accepts.
    `is_joint` is whether one net is trained on several targets.

    Raises:
        StanceError: An option is unknown, or a required one is missing.
    """
    options = dict(configured_options)
    parameters = _get_constructor_parameters(net_type)
    if options.get("attention") == "auto":
        options["attention"] = "target" if is_joint else "paper"
    if options.get("target_scale") == "auto":
        # With one target, the target embedding is constant. Under Adam its weights then act as one bias that moves
        # hundreds of times too fast and saturates the units. Scaling the embedding only rescales those weights.
        options["target_scale"] = 1.0 if is_joint else 0.1
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return options
    allowed_keys = set(parameters)
    if net_type not in get_builtin_nets().values():
        for builtin_type in get_builtin_nets().values():
            allowed_keys.update(_get_constructor_parameters(builtin_type))
    for key in options:
        if key not in allowed_keys:
            raise StanceError(
                f"The net {get_net_name(net_type)!r} has no option {key!r}. Choices: {', '.join(parameters)}."
            )
    for key, parameter in parameters.items():
        if key not in options and parameter.default is parameter.empty:
            raise StanceError(f"The net {get_net_name(net_type)!r} needs +model.{key}=...")
    return {key: value for key, value in options.items() if key in parameters}


def build_net(net_type: type[WordNet], embedding_dim: int, options: Mapping[str, Any], label_count: int = 3) -> WordNet:
    """Instantiate `net_type` with `label_count` outputs. An invalid value in `options` raises `StanceError`."""
    try:
        return net_type(embedding_dim, **options).resize_output_layer(label_count)
    except ValidationError as error:
        raise convert_validation_error(error, "model") from error
