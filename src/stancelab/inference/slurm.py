"""Batch prediction on a Slurm job array, with one shard of the file's rows per task."""

import shutil
import tempfile
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from stancelab.errors import StanceError, create_missing_extra_error, get_first_line
from stancelab.inference.batch_prediction import (
    LANGUAGE_OPTION,
    PredictionJob,
    TablePredictions,
    concatenate_predictions,
    get_max_chunk_rows,
    iterate_chunks,
)
from stancelab.inference.inputs import iterate_input_rows
from stancelab.inference.parallel import interleave_shards
from stancelab.inference.prediction_cache import cache_predictions
from stancelab.inference.stance_model import StanceModel
from stancelab.tables.columns import Columns
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.reader import open_table
from stancelab.tables.target_expansion import repeat_rows_for_targets
from stancelab.utils.console import Progress, log
from stancelab.utils.filesystem import expand_user_path
from stancelab.utils.runtime import configure_cli_process, get_slurm_setup_commands

_DEFAULT_RESOURCES = {"timeout_min": 240, "cpus_per_task": 4, "mem_gb": 8}


def _predict_shard(
    model: StanceModel, path: Path, read_options: ReadOptions, device: str, task_index: int, task_count: int
) -> TablePredictions:
    """Predict the rows `[task_index::task_count]` of the file, in an array task."""
    configure_cli_process()
    with open_table(path, read_options) as table, cache_predictions(model, device, (task_index, task_count)) as predict:
        columns = Columns(table, read_options)
        repeat_rows_for_targets(columns)
        input_rows = islice(iterate_input_rows(columns), task_index, None, task_count)
        chunks = iterate_chunks(input_rows, get_max_chunk_rows(model, device))
        results = (predict(posts) for _, posts in chunks)
        return concatenate_predictions((predictions for predictions, _ in results), len(model.labels))


def _run_job_array(
    job: PredictionJob, path: Path, task_count: int, user_parameters: Mapping[str, Any]
) -> list[TablePredictions]:
    """Submit the array, wait for it, and return each task's predictions."""
    try:
        import submitit
    except ImportError as error:
        raise create_missing_extra_error("A Slurm array", "slurm") from error

    # The working directory may be the only one that the compute nodes can access.
    log_directory = Path(tempfile.mkdtemp(prefix="stancelab-jobs-", dir=Path.cwd()))
    parameters: dict[str, Any] = dict(_DEFAULT_RESOURCES)
    if job.device != "cpu":
        parameters["gpus_per_node"] = 1
    parameters.update(user_parameters)
    tasks = []
    try:
        executor = submitit.AutoExecutor(log_directory, cluster=parameters.pop("cluster", "slurm"))
        if executor.cluster == "slurm":
            # --slurm-option gives one command, and submitit takes a list.
            user_setup = [parameters["slurm_setup"]] if "slurm_setup" in parameters else []
            parameters["slurm_setup"] = [*get_slurm_setup_commands(), *user_setup]
        executor.update_parameters(name="stancelab", **parameters)
        with executor.batch():
            arguments = (job.model, path, job.columns.read_options, job.device)
            tasks = [executor.submit(_predict_shard, *arguments, index, task_count) for index in range(task_count)]
        log.info("Submitted %d tasks. Their logs are in %s", task_count, log_directory)
        with Progress("Labelling", task_count, "tasks") as progress:
            for _ in submitit.helpers.as_completed(tasks, poll_frequency=1):
                progress.update()
        shards = [task.result() for task in tasks]
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        if not tasks:
            shutil.rmtree(log_directory)
        hint = f" See {log_directory}, and repeat the command to resume." if tasks else ""
        raise StanceError(f"The Slurm array failed: {get_first_line(error)}{hint}") from error
    except BaseException:
        for task in tasks:
            task.cancel(check=False)
        raise
    shutil.rmtree(log_directory, ignore_errors=True)
    return shards


def predict_on_job_array(
    job: PredictionJob, path: str, task_count: int, parameters: Mapping[str, Any]
) -> TablePredictions:
    """Return the same as `job.predict_all()`, from at most `task_count` array tasks. `parameters` go to submitit."""
    resolved_path = expand_user_path(path).resolve()
    if not resolved_path.is_file():
        raise StanceError(f"--slurm needs a regular file that every node can read, not a pipe, got {path}.")
    shards = _run_job_array(job, resolved_path, min(task_count, max(1, job.row_count)), parameters)
    failures = {}
    for task_index, shard in enumerate(shards):
        for index_in_shard, failure in shard.failures.items():
            failures[index_in_shard * len(shards) + task_index] = failure
    predictions = TablePredictions(interleave_shards([shard.probabilities for shard in shards]), failures)
    job.failure_counter.add(predictions.probabilities, failures)
    job.failure_counter.report(LANGUAGE_OPTION)
    return predictions
