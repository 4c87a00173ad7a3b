"""The inputs that determine a run's result, which name a job, identify a finished run and group runs in a report."""

import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stancelab import __version__
from stancelab.configuration.schema import get_class_keys, get_path_keys
from stancelab.datasets.loading import SAMPLE_DIRECTORY, expand_glob
from stancelab.experiment.records import RunConfig
from stancelab.tables.label_log import find_label_log
from stancelab.tables.table import MAX_FILE_BYTES
from stancelab.utils.hashing import compute_checksum_with_arrays, hash_json
from stancelab.utils.runtime import allow_imports_from_working_directory

_MAX_TITLE_TARGETS_LENGTH = 30
# A file name must fit in 255 bytes.
_MAX_TITLE_BYTES = 200


def flatten_settings(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings to the dotted keys of the command line. A list of dicts is keyed by index."""
    if isinstance(settings, list) and settings and isinstance(settings[0], dict):
        settings = dict(enumerate(settings))
    if not isinstance(settings, dict):
        return {prefix[:-1]: settings}
    flat_settings: dict[str, Any] = {}
    for key, value in settings.items():
        flat_settings |= flatten_settings(value, f"{prefix}{key}.")
    return flat_settings


def _is_result_key(key: str) -> bool:
    """Return whether `key` can change a result, which the keys for logging and for the worker count cannot."""
    return key.partition(".")[0] != "logger" and key != "trainer.workers"


def get_result_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return, under dotted keys, those `settings` of a config.json that can change the result."""
    return {key: value for key, value in flatten_settings(settings).items() if _is_result_key(key)}


def iterate_input_paths(settings: dict[str, Any]) -> Iterator[Path]:
    """Yield the files and directories that a run reads, including the module of a custom net."""
    path_keys = get_path_keys()
    class_keys = get_class_keys()
    for key, value in get_result_settings(settings).items():
        leaf_key = key.rpartition(".")[2]
        if leaf_key in path_keys and value:
            patterns = value if isinstance(value, list) else [value]
            for pattern in patterns:
                yield from expand_glob(pattern)
        elif leaf_key in class_keys and "." in str(value):
            with (
                allow_imports_from_working_directory(),
                suppress(ImportError, ValueError, AttributeError, TypeError, SyntaxError),
            ):
                module_name = value.rpartition(".")[0]
                yield Path(find_spec(module_name).origin)  # type: ignore[union-attr, arg-type]
    if settings["data"]["name"] == "sample":
        yield SAMPLE_DIRECTORY


def compute_fingerprint(settings: dict[str, Any], version: str = __version__) -> str:
    """Return a hash of the result's `settings`, the content of their input files, and stancelab's `version`."""
    paths = list(iterate_input_paths(settings))
    paths += [log_path for log_path in map(find_label_log, paths) if log_path]
    # A file over MAX_FILE_BYTES is rejected later, so it is not read here.
    checksums = [
        compute_checksum_with_arrays(path)
        for path in paths
        if path.is_dir() or (path.is_file() and path.stat().st_size <= MAX_FILE_BYTES)
    ]
    # A pipe can be read only once and cannot be hashed here, so a nonce makes its fingerprint unique.
    has_pipe = any(str(path) == "-" or path.is_fifo() for path in paths)
    nonce = uuid.uuid4().hex if has_pipe else False
    return hash_json([version, get_result_settings(settings), checksums, nonce])


def _get_result_overrides(config: RunConfig) -> set[str]:
    """Return the command-line overrides that can change the result, without Hydra's `+` prefix."""
    overrides = (override.lstrip("+") for override in config.overrides)
    return {override for override in overrides if _is_result_key(override.partition("=")[0])}


def is_same_run(finished_config: RunConfig, finished_version: str, config: RunConfig) -> bool:
    """Return whether `config` repeats the run that stancelab `finished_version` finished with `finished_config`.

    Another version has other keys and defaults, so its overrides and input files are compared instead of its settings.
    """
    if finished_version == __version__:
        return finished_config.fingerprint == config.fingerprint
    has_same_files = compute_fingerprint(finished_config.settings, finished_version) == finished_config.fingerprint
    return has_same_files and _get_result_overrides(finished_config) == _get_result_overrides(config)


def format_run_title(settings: dict[str, Any]) -> str:
    """Return a run's model and data, its protocol and selection of rows if it has any, and its seed."""
    data_settings = settings["data"]
    title_fields = [settings["name"][:40], data_settings["name"]]
    if settings["evaluation"]:
        title_fields.append(settings["evaluation"])
    for key, prefix in (("train_targets", "from"), ("test_targets", "to")):
        if data_settings[key]:
            title_fields.append(f"{prefix}-{'+'.join(data_settings[key])[:_MAX_TITLE_TARGETS_LENGTH]}")
    if data_settings["shots"] is not None:
        title_fields.append(f"shots{data_settings['shots']}")
    return "-".join([*title_fields, f"seed{settings['seed']}"])


def format_job_name(settings: dict[str, Any], fingerprint: str) -> str:
    """Return a job's directory name. It includes `fingerprint`, so a sweep reuses only its unchanged jobs."""
    title = format_run_title(settings).encode(errors="replace")[:_MAX_TITLE_BYTES].decode(errors="ignore")
    return re.sub(r"[^\w.+-]+", "_", f"{title}-{fingerprint[:10]}")
