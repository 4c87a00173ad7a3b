"""Composition of the Hydra config, and its conversion to typed settings, with one-line errors. Imports no torch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.resources import files
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from stancelab.configuration.schema import Settings
from stancelab.core.registry import get_settings_class
from stancelab.core.settings import AnyModelSettings
from stancelab.errors import StanceError, get_first_line
from stancelab.utils.runtime import GLOBAL_STATE_LOCK
from stancelab.utils.validation import convert_validation_error

CONFIG_MODULE = "stancelab.conf"
CONFIG_NAME = "train"

_GROUP_NAMES = ("data", "model", "embeddings", "experiment", "trainer", "logger", "optimizer", "scheduler", "callbacks")
# Key prefixes of the sections that are instantiated by `_target_`.
_INSTANTIATED_PREFIXES = ("optimizer", "scheduler", "callbacks")
# Key prefixes of the sections that accept extra keys. The network or library class that receives them validates them.
_EXTENSIBLE_PREFIXES = ("model.", "trainer.", *_INSTANTIATED_PREFIXES)
_MAX_NESTING_DEPTH = 5


@cache
def _find_model_files() -> dict[str, Any]:
    """Return the YAML files in conf/model/, by model name."""
    paths = sorted((files(CONFIG_MODULE) / "model").iterdir(), key=str)
    return {path.name.removesuffix(".yaml"): path for path in paths if path.name.endswith(".yaml")}


def _expand_model(model: Any, depth: int = 0) -> Any:
    """Expand a reference such as `svm` or `{model: frozen, encoder: NAME}` to all keys of that model, recursively."""
    if depth > _MAX_NESTING_DEPTH:
        raise StanceError(
            f"Models are nested more than {_MAX_NESTING_DEPTH} levels deep. Check for an ensemble or teacher "
            "that contains itself."
        )
    if isinstance(model, str):
        model = {"model": model}
    if not isinstance(model, dict):
        return model
    name = model.get("model")
    if name is not None:
        file_by_name = _find_model_files()
        if name not in file_by_name:
            raise StanceError(f"Unknown model {name!r}. Choices: {', '.join(file_by_name)}.")
        overrides = {key: value for key, value in model.items() if key != "model"}
        config = OmegaConf.create(yaml.safe_load(file_by_name[name].read_bytes()) | overrides)
        model = OmegaConf.to_container(config, resolve=True)
    return get_settings_class(model.get("kind")).expand_nested_models(model, partial(_expand_model, depth=depth + 1))


def load_model_settings(name: str, overrides: dict[str, Any]) -> Any:
    """Return the validated settings of conf/model/`name`.yaml, with `overrides` applied."""
    try:
        return TypeAdapter(AnyModelSettings).validate_python(_expand_model({"model": name, **overrides}))
    except ValidationError as error:
        raise convert_validation_error(error, "model") from error


@contextmanager
def _isolate_hydra() -> Iterator[None]:
    """Initialize Hydra for conf/ in the block, and then restore its global state, which the caller may be using."""
    with GLOBAL_STATE_LOCK:
        previous_hydra = GlobalHydra.instance().hydra
        previous_version_base = VersionBase.instance().getbase()
        previous_job_config = JobRuntime().conf.copy()
        GlobalHydra.instance().clear()
        try:
            with hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = previous_hydra
            VersionBase.instance().version_base = previous_version_base
            JobRuntime().conf = previous_job_config


def compose_config(overrides: Sequence[str], include_hydra_config: bool = False) -> DictConfig:
    """Compose conf/train.yaml with `overrides`. With `include_hydra_config`, the result has the `hydra` section."""
    try:
        with _isolate_hydra():
            return hydra.compose(CONFIG_NAME, list(overrides), return_hydra_config=include_hydra_config)
    except HydraException as error:
        raise convert_hydra_error(error) from error


def _resolve_value(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    return value


def to_settings(config: DictConfig, data_overrides: Mapping[str, Any] | None = None) -> Settings:
    """Validate `config`. `data_overrides` has extra `data.*` values, which bypass OmegaConf's interpolation."""
    try:
        values: dict[Any, Any] = {key: _resolve_value(config[key]) for key in config if key != "hydra"}
        values["model"] = _expand_model(values["model"])
        values["data"] = {**values["data"], **(data_overrides or {})}
        return Settings.model_validate(values)
    except OmegaConfBaseException as error:
        raise convert_hydra_error(error) from error
    except ValidationError as error:
        raise convert_validation_error(error) from error


def compose_settings(overrides: Mapping[str, Any], data_overrides: Mapping[str, Any]) -> Settings:
    """Compose and validate the settings of a call to the Python API.

    Args:
        overrides: Config group choices and dotted keys, as on the command line. A group set to None keeps its default.
        data_overrides: Values of the `data` section, by key. None values are ignored.
    """
    if overrides.get("evaluation"):
        raise StanceError(
            f"evaluation={overrides['evaluation']} trains several models, so it needs the command `stancelab train`. "
            "For one held-out target, set data.test_targets and cv.unseen_targets."
        )
    group_choices = {
        group: choice for group, choice in overrides.items() if group in _GROUP_NAMES and isinstance(choice, str | list)
    }
    config = compose_config([f"{group}={choice}" for group, choice in group_choices.items()])
    try:
        for key, value in overrides.items():
            if key in group_choices or (key in _GROUP_NAMES and value is None):
                continue
            config_value = os.fspath(value) if isinstance(value, os.PathLike) else value
            OmegaConf.update(config, key, config_value, force_add=key.startswith(_EXTENSIBLE_PREFIXES))
    except OmegaConfBaseException as error:
        raise convert_hydra_error(error) from error
    return to_settings(config, {key: value for key, value in data_overrides.items() if value is not None})


def convert_hydra_error(error: Exception) -> StanceError:
    """Convert an error of Hydra or OmegaConf to a one-line error that lists the valid choices, where there are any."""
    if isinstance(error, MissingMandatoryValue):
        return StanceError(f"{error.full_key} is required. Set {error.full_key}=VALUE.")
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        return StanceError(f"Unknown {group} {name!r}. Choices: {', '.join(error.options)}.")
    cause = error.__cause__ if isinstance(error, HydraException) else error
    if isinstance(cause, OmegaConfBaseException) and "not in struct" in str(cause):
        return _convert_unknown_key_error(cause)
    message = " ".join(str(error).split("See https")[0].split())
    return StanceError(message[:400] or get_first_line(error))


def _convert_unknown_key_error(error: OmegaConfBaseException) -> StanceError:
    key = error.full_key
    if key in _GROUP_NAMES:
        return StanceError(f"No {key} is selected, so its keys cannot be set. Select one with {key}=NAME.")
    section = str(key).rpartition(".")[0]
    choices = [str(name) for name in error.parent_node or [] if name not in ("hydra", "kind")]
    if section:
        message = f"Unknown key {key!r}. Choices under {section}: {', '.join(choices)}."
    else:
        choices += [name for name in (*_GROUP_NAMES, "launcher", "search") if name not in choices]
        message = f"Unknown key {key!r}. Choices: {', '.join(choices)}."
    if section == "data" and "train" not in choices:
        message += " To train on your own files, add data=custom."
    if section == "trainer" or section.startswith(_INSTANTIATED_PREFIXES):
        message += f" To add a new key, prefix it with +: +{key}=VALUE"
    return StanceError(message)
