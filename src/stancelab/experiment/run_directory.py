"""A run directory: its lock, its files, and the cleanup after an interrupted run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import ValidationError

from stancelab.errors import StanceError, get_first_line
from stancelab.experiment.fingerprint import is_same_run, iterate_input_paths
from stancelab.experiment.records import RunConfig, RunDetails, RunMetrics
from stancelab.inference.manifest import FORMAT_VERSION
from stancelab.inference.migrations import migrate_run_metrics
from stancelab.utils.filesystem import read_json, remove_path, write_json, write_text
from stancelab.utils.validation import Record, describe_schema_error

RecordT = TypeVar("RecordT", bound=Record)

CONFIG_FILE_NAME = "config.json"
# Written last: a run is finished if this file exists.
METRICS_FILE_NAME = "metrics.json"
DETAILS_FILE_NAME = "details.json"
PREDICTIONS_FILE_NAME = "predictions.tsv"
CURVES_FILE_NAME = "curves.csv"
MODEL_DIRECTORY_NAME = "model"
# With `evaluation`, it has the run of each target split.
SPLIT_RUNS_DIRECTORY_NAME = "target_splits"
_OUTPUT_NAMES = (
    DETAILS_FILE_NAME,
    PREDICTIONS_FILE_NAME,
    MODEL_DIRECTORY_NAME,
    CURVES_FILE_NAME,
    SPLIT_RUNS_DIRECTORY_NAME,
)
# Lists the outputs that an unfinished run has started to write. Only those may be removed after it is killed.
_JOURNAL_FILE_NAME = ".writing"
_FIT_CACHE_PREFIX = ".fits-"
# The workers of a killed run hold the lock until they exit, shortly after it.
_LOCK_TIMEOUT_SECONDS = 3


def _read_run_file(path: Path, schema: type[RecordT], migrate: Callable[[Any], Any] | None = None) -> RecordT:
    try:
        content = read_json(path)
        version = content["format_version"]
        if version <= FORMAT_VERSION:
            return schema.model_validate(migrate(content) if migrate else content)
    except (OSError, ValueError, KeyError, TypeError) as error:
        reason = describe_schema_error(error) if isinstance(error, ValidationError) else get_first_line(error)
        raise StanceError(f"{path} is damaged, or isn't from a stancelab run: {reason}") from error
    raise StanceError(f"{path} has format version {version}, which needs a newer stancelab.")


def read_run_config(run_directory: Path) -> RunConfig:
    """Return the config.json of a finished or unfinished run."""
    return _read_run_file(run_directory / CONFIG_FILE_NAME, RunConfig)


def read_run(run_directory: Path) -> tuple[RunConfig, RunMetrics]:
    """Return a finished run's config.json and metrics.json, in the current format."""
    config = read_run_config(run_directory)
    migrate = partial(migrate_run_metrics, settings=config.settings)
    return config, _read_run_file(run_directory / METRICS_FILE_NAME, RunMetrics, migrate)


def read_run_details(run_directory: Path) -> RunDetails:
    """Return a finished run's details.json."""
    return _read_run_file(run_directory / DETAILS_FILE_NAME, RunDetails)


def write_run_file(path: Path, record: Record, indent: int | None = 2) -> None:
    """Write `record` as JSON, with the current format version."""
    write_json(path, {"format_version": FORMAT_VERSION, **record.to_json_dict()}, indent)


def get_fit_cache_directory(run_directory: Path, fingerprint: str) -> Path:
    """Return the directory in which an unfinished run stores its completed fits."""
    return run_directory / f"{_FIT_CACHE_PREFIX}{fingerprint[:16]}"


def is_split_run(run_directory: Path) -> bool:
    """Return whether `run_directory` is one target split of a finished or unfinished run with `evaluation`."""
    owner_directory = run_directory.parent.parent
    return run_directory.parent.name == SPLIT_RUNS_DIRECTORY_NAME and (
        owner_directory.name.startswith(_FIT_CACHE_PREFIX) or (owner_directory / CONFIG_FILE_NAME).exists()
    )


def _find_fit_caches(run_directory: Path) -> list[Path]:
    return list(run_directory.glob(f"{_FIT_CACHE_PREFIX}*"))


def has_fit_cache(run_directory: Path) -> bool:
    """Return whether `run_directory` has completed fits to resume from."""
    return bool(_find_fit_caches(run_directory))


@contextmanager
def lock_run_directory(run_directory: Path, config: RunConfig) -> Iterator[RunMetrics | None]:
    """Lock `run_directory` for the run that `config` describes.

    Yields:
        The metrics if the same run has already finished there, in any version of stancelab. Otherwise None, after
        removing the outputs of an interrupted run and writing config.json.

    Raises:
        StanceError: If the directory is locked, holds a different finished run, or has files that would be overwritten.
    """
    run_directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(run_directory / ".lock")
    try:
        lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise StanceError(f"Another run is using {run_directory}.") from None
    try:
        if (run_directory / METRICS_FILE_NAME).exists():
            finished_config, metrics = read_run(run_directory)
            if not is_same_run(finished_config, metrics.stancelab_version, config):
                raise StanceError(
                    f"{run_directory} contains a finished run with other settings or data. "
                    "Set hydra.run.dir to another directory."
                )
            yield metrics
        else:
            _remove_stale_outputs(run_directory, config)
            write_run_file(run_directory / CONFIG_FILE_NAME, config)
            yield None
    finally:
        lock.release()


def _read_journal(run_directory: Path) -> list[str]:
    """Return the names of the outputs that an unfinished run has registered."""
    path = run_directory / _JOURNAL_FILE_NAME
    if not path.exists():
        return []
    return path.read_text(encoding="utf-8").split()


def _remove_stale_outputs(run_directory: Path, config: RunConfig) -> None:
    """Remove what an interrupted run wrote. Raise `StanceError` if a user's file has the name of an output."""
    output_paths = [run_directory / name for name in _OUTPUT_NAMES if (run_directory / name).exists()]
    input_paths = {path.resolve() for path in iterate_input_paths(config.settings)}
    registered_names = _read_journal(run_directory)
    user_paths = [path for path in output_paths if path.name not in registered_names or path.resolve() in input_paths]
    config_path = run_directory / CONFIG_FILE_NAME
    if config_path.exists() and b'"fingerprint"' not in config_path.read_bytes():
        user_paths.append(config_path)
    if user_paths:
        raise StanceError(f"This run would overwrite {user_paths[0]}. Set hydra.run.dir to another directory.")

    current_fit_cache = get_fit_cache_directory(run_directory, config.fingerprint)
    stale_paths = output_paths + [path for path in _find_fit_caches(run_directory) if path != current_fit_cache]
    if registered_names:
        stale_paths += run_directory.glob(".partial-*")
    stale_paths.append(run_directory / _JOURNAL_FILE_NAME)
    for path in stale_paths:
        remove_path(path)


def register_outputs(run_directory: Path, names: Sequence[str]) -> None:
    """Add `names` to the journal before they are written, so that a later run may remove them after a kill."""
    write_text(run_directory / _JOURNAL_FILE_NAME, "\n".join([*_read_journal(run_directory), *names]))


def finish_run(run_directory: Path, metrics: RunMetrics) -> None:
    """Write metrics.json, which marks the run as finished, and remove the fit caches and the journal."""
    write_run_file(run_directory / METRICS_FILE_NAME, metrics)
    for path in [*_find_fit_caches(run_directory), run_directory / _JOURNAL_FILE_NAME]:
        remove_path(path)
