"""The command that trains a model again with a file of corrections."""

import os
import shlex
import subprocess
from collections.abc import Collection
from itertools import count
from pathlib import Path

from stancelab.configuration.overrides import escape_override, format_list_value
from stancelab.core.labels import quote_label
from stancelab.experiment.records import RunConfig
from stancelab.experiment.run_directory import CONFIG_FILE_NAME, MODEL_DIRECTORY_NAME, is_split_run, read_run_config

_CORRECTIONS_KEY = "data.corrections"


def _format_train_command(arguments: list[str]) -> str:
    command = ["stancelab", "train", *arguments]
    return subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)


def _remove_redundant_quotes(override: str) -> str:
    """Return a recorded override as it was typed: `train` quotes paths and names for Hydra."""
    key, _, value = override.partition("=")
    unquoted_override = f"{key}={value[1:-1]}"
    return unquoted_override if escape_override(unquoted_override, is_multirun=False) == override else override


def _get_unused_directory(base_path: Path) -> Path:
    candidates = (
        base_path.with_name(f"{base_path.name}-{suffix_number}") if suffix_number > 1 else base_path
        for suffix_number in count(1)
    )
    return next(path for path in candidates if not path.exists())


def _remove_keys(overrides: list[str], keys: Collection[str]) -> list[str]:
    return [override for override in overrides if override.partition("=")[0].lstrip("+") not in keys]


def _get_overrides(run_directory: Path, config: RunConfig) -> list[str]:
    """Return the overrides that train a run's model. For a split of a protocol, they are the job's with its targets."""
    if not is_split_run(run_directory):
        return list(map(_remove_redundant_quotes, config.overrides))
    job_directory = next(path for path in run_directory.parents if (path / CONFIG_FILE_NAME).is_file())
    split_values = {"evaluation": "null", "cv.unseen_targets": "true"}
    for key in ("train_targets", "test_targets"):
        if targets := config.settings["data"][key]:
            split_values[f"data.{key}"] = format_list_value(targets)
    job_overrides = _remove_keys(_get_overrides(job_directory, read_run_config(job_directory)), split_values)
    return [*job_overrides, *(f"{key}={value}" for key, value in split_values.items())]


def build_retrain_command(model_path: Path, corrections_path: Path) -> str:
    """Return the command of the run at `model_path`, with `corrections_path` added and a new run directory.

    A model that was saved from Python has no recorded command, so its training file is a placeholder.
    """
    run_directory = model_path
    if model_path.name == MODEL_DIRECTORY_NAME and (model_path.parent / CONFIG_FILE_NAME).is_file():
        run_directory = model_path.parent
    overrides = ["data=custom", "data.train=YOUR_TRAINING_FILE"]
    correction_paths = []
    if (run_directory / CONFIG_FILE_NAME).is_file():
        config = read_run_config(run_directory)
        overrides = _remove_keys(_get_overrides(run_directory.resolve(), config), [_CORRECTIONS_KEY])
        previous_paths = config.settings["data"].get("corrections") or []
        previous_paths = [previous_paths] if isinstance(previous_paths, str) else previous_paths
        correction_paths = [path for path in previous_paths if Path(path).resolve() != corrections_path.resolve()]
    corrections_value = str(corrections_path)
    if correction_paths:
        corrections_value = format_list_value([*correction_paths, corrections_value])
    new_directory = _get_unused_directory(Path(f"{run_directory.resolve().name}-corrected"))
    return _format_train_command(
        [*overrides, f"{_CORRECTIONS_KEY}={corrections_value}", f"hydra.run.dir={new_directory}"]
    )


def build_initial_train_command(corrections_path: Path, labels: list[str] | None, codebook: str | None) -> str:
    """Return the command that trains a first model on the corrections of zero-shot predictions."""
    arguments = ["data=custom", f"data.train={corrections_path}"]
    if codebook:
        arguments.append(f"data.codebook={codebook}")
    elif labels:
        arguments.append(f"data.labels=[{','.join(map(quote_label, labels))}]")
    return _format_train_command(
        [*arguments, "experiment=best", f"hydra.run.dir={_get_unused_directory(Path('corrected'))}"]
    )
