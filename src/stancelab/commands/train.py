"""`stancelab train`: pass the command line to Hydra, and print a summary table after a sweep."""

import os
import shutil
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stancelab.errors import StanceError, create_missing_extra_error
from stancelab.utils.console import log
from stancelab.utils.filesystem import read_json

_EXTRA_BY_HYDRA_PLUGIN = {"optuna": "optuna", "submitit": "slurm"}
_MULTIRUN_FLAGS = ("-m", "--multirun")


def add_parser(subparsers: Any) -> None:
    """Add the command's parser to `subparsers`."""
    subparsers.add_parser("train", help="train, cross-validate and test a model, or sweep with -m")


def _reject_repeated_data_keys(arguments: Sequence[str]) -> None:
    """Reject a repeated `data.*` key. Hydra would keep its last value, and silently drop a file or a target."""
    value_by_key: dict[str, str] = {}
    for argument in arguments:
        key, _, value = argument.lstrip("+").partition("=")
        if key.startswith("data.") and value_by_key.setdefault(key, value) != value:
            raise StanceError(
                f"{key} may be given only once, got {value_by_key[key]!r} and {value!r}. "
                "A key that takes several files or targets takes a list, like data.train='[a.csv,b.csv]'."
            )


def _is_multirun_argument(argument: str) -> bool:
    # Hydra ignores the launcher of a single run, so launcher=slurm would otherwise train on the cluster's login node.
    return argument in _MULTIRUN_FLAGS or argument == "launcher=slurm" or argument.startswith("search=")


def run_command(arguments: Sequence[str]) -> None:
    """Run one training job or a sweep, with `arguments` as Hydra's command line."""
    _reject_repeated_data_keys(arguments)

    import hydra
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    from stancelab.configuration.compose import CONFIG_MODULE, CONFIG_NAME, convert_hydra_error
    from stancelab.configuration.overrides import escape_override, expand_sweep_arguments
    from stancelab.experiment.hydra_job import SweepCallback, run_job

    is_multirun = any(map(_is_multirun_argument, arguments))
    hydra_arguments = [
        escape_override(argument, is_multirun) for argument in arguments if argument not in _MULTIRUN_FLAGS
    ]
    # With this variable, Hydra raises its errors instead of printing them and exiting.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    SweepCallback.results_directory = None
    try:
        if is_multirun:
            hydra_arguments = ["--multirun", *expand_sweep_arguments(hydra_arguments)]
        sys.argv = ["stancelab train", *hydra_arguments]
        hydra.main(f"pkg://{CONFIG_MODULE}", CONFIG_NAME, version_base="1.3")(run_job)()
    except (HydraException, OmegaConfBaseException) as error:
        for plugin, extra_name in _EXTRA_BY_HYDRA_PLUGIN.items():
            if plugin in (getattr(error, "missing_cfg_file", None) or ""):
                raise create_missing_extra_error(f"The Hydra plugin for {plugin}", extra_name) from error
        raise convert_hydra_error(error) from error
    except Exception as error:
        reason = " ".join(str(error).split())[:600]
        if _is_raised_in(error, ("sqlalchemy", "alembic", "optuna.storages")):
            raise _create_storage_error(reason) from error
        if not _is_raised_in(error, ("submitit", "joblib")):
            raise
        raise StanceError(
            f"The launcher failed. Repeat the command to resume from the finished jobs. {reason}"
        ) from error
    finally:
        job_errors = _finish_sweep(SweepCallback.results_directory)
    if job_errors:
        raise StanceError(f"{len(job_errors)} job(s) failed. First error: {job_errors[0]}")


def _is_raised_in(error: Exception, packages: tuple[str, ...]) -> bool:
    """Return whether one of `packages` defines the class of `error`, or raised it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raising_module_name = frames[-1].f_globals.get("__name__", "")
    return type(error).__module__.startswith(packages) or raising_module_name.startswith(packages)


def _create_storage_error(reason: str) -> StanceError:
    from importlib.metadata import version

    if int(version("sqlalchemy").partition(".")[0]) >= 2 and version("optuna").startswith("2."):
        return StanceError(
            f"hydra.sweeper.storage needs SQLAlchemy 1 under Optuna 2, but {version('sqlalchemy')} is installed. "
            "Run: pip install '.[optuna]'"
        )
    return StanceError(f"Cannot use hydra.sweeper.storage, which takes a URL such as sqlite:///search.db: {reason}")


def _finish_sweep(results_directory: Path | None) -> list[str]:
    """Show the sweep's table, remove `results_directory`, and return the failed jobs' errors."""
    from stancelab.experiment.records import JobResult
    from stancelab.experiment.summary import show_sweep

    if not results_directory:
        return []
    result_paths = sorted(results_directory.glob("[0-9]*.json"))
    job_results = [JobResult.model_validate(read_json(path)) for path in result_paths]
    shutil.rmtree(results_directory, ignore_errors=True)
    if job_results:
        show_sweep(job_results)
        log.info("The sweep directory is %s", results_directory.parent)
    return [job_result.error for job_result in job_results if job_result.error is not None]
