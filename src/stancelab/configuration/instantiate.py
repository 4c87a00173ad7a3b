"""Instantiation of the objects that a config names by `_target_`."""

import inspect
from typing import Any

import hydra
from hydra.errors import InstantiationException

from stancelab.core.settings import InstantiateConfig
from stancelab.errors import StanceError
from stancelab.utils.runtime import allow_imports_from_working_directory


def instantiate_config(key: str, config: InstantiateConfig, *args: Any, **default_kwargs: Any) -> Any:
    """Call the `_target_` of `config` with `args` and the other keys of `config`, and return the result.

    Args:
        key: The dotted key of `config`, for error messages.
        config: `_target_` and its keyword arguments.
        *args: Positional arguments for the target.
        **default_kwargs: Values for the parameters that the target has, and that `config` omits or sets to null.

    Raises:
        StanceError: `_target_` is missing or cannot be imported, or the target rejects its arguments.
    """
    if "_target_" not in config:
        raise StanceError(f"{key}._target_ is required. Set it to the fully qualified name of a class.")
    try:
        with allow_imports_from_working_directory():
            factory = hydra.utils.instantiate(config, _partial_=True, _convert_="all")
        kwargs = {}
        for name, value in default_kwargs.items():
            if name in inspect.signature(factory).parameters and config.get(name) is None:
                kwargs[name] = value
        return factory(*args, **kwargs)
    except (InstantiationException, TypeError, ValueError, ImportError) as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
        raise StanceError(f"{key}: {' '.join(str(cause).split())[:400]}") from error
