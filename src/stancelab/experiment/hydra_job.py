"""The function that Hydra calls for each job, in the submitting process or in a launcher's worker."""

import traceback
from pathlib import Path
from typing import Any, ClassVar, cast

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from stancelab.configuration.compose import to_settings
from stancelab.configuration.schema import Settings
from stancelab.datasets.loading import load_corpus, read_corpus
from stancelab.datasets.target_splits import create_target_splits
from stancelab.errors import StanceError, escape_control_characters, format_list
from stancelab.experiment.fingerprint import compute_fingerprint, format_job_name
from stancelab.experiment.records import JobResult, RunConfig, RunMetrics
from stancelab.experiment.run_directory import has_fit_cache, lock_run_directory
from stancelab.experiment.summary import show_run
from stancelab.utils.console import log
from stancelab.utils.filesystem import write_json
from stancelab.utils.runtime import configure_cli_process, get_slurm_setup_commands


class SweepCallback(Callback):
    """The Hydra callback that prepares a multirun in the submitting process.

    Each job writes its result into the sweep's subdirectory `results_name`, for the summary table. It reads that name
    from its own configuration, since a cluster may pass it no environment variables.
    """

    # The results directory of the multirun that this process has started, if any.
    results_directory: ClassVar[Path | None] = None

    def __init__(self, results_name: str) -> None:
        self._results_name = results_name

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Record the results directory, and add this process's settings to a Slurm launcher's script."""
        SweepCallback.results_directory = Path(config.hydra.sweep.dir).resolve() / self._results_name
        launcher = config.hydra.launcher
        if "setup" in launcher:
            # Hydra would read ${...} in a variable's value as an interpolation. The shell joins the quoted parts again.
            commands = [command.replace("${", "$''{") for command in get_slurm_setup_commands()]
            launcher.setup = [*commands, *(launcher.setup or ())]


def run_job(config: DictConfig) -> float:
    """Run one job, and return the objective of a hyperparameter search: the cross-validated or dev score, or 0."""
    configure_cli_process()
    hydra_config = HydraConfig.get()
    if hydra_config.mode == RunMode.MULTIRUN:
        job_result = _run_sweep_job(config, hydra_config)
    else:
        job_result = _run_single_job(config, hydra_config)
    metrics = job_result.metrics
    return float(metrics.validation_scores[metrics.metric]) if metrics and metrics.validation_scores else 0.0


def _get_task_overrides(hydra_config: HydraConf) -> list[str]:
    """Return the job's overrides verbatim. Iterating over them would unescape a literal `${`."""
    return cast(list[str], OmegaConf.to_container(hydra_config.overrides.task, resolve=False))


def _run_single_job(config: DictConfig, hydra_config: HydraConf) -> JobResult:
    """Run a job outside a sweep and print its scores, or exit with a one-line error."""
    run_directory = Path(hydra_config.run.dir)
    try:
        job_result = _run_or_reuse(config, run_directory, _get_task_overrides(hydra_config), sweep_name=None)
    except (StanceError, OSError) as error:
        # Hydra would append its own message to any other exception.
        raise SystemExit(escape_control_characters(f"error: {error}")) from error
    except KeyboardInterrupt:
        if has_fit_cache(run_directory):
            log.info(
                "To resume from the finished folds, repeat the command with hydra.run.dir=%s", hydra_config.run.dir
            )
        raise
    assert job_result.metrics is not None
    show_run(job_result.metrics)
    log.info("The run is in %s", job_result.run_directory)
    return job_result


def _run_sweep_job(config: DictConfig, hydra_config: HydraConf) -> JobResult:
    """Run one job of a sweep, and write its result, even a failure, to the sweep's results directory."""
    overrides = _get_task_overrides(hydra_config)
    job_index = hydra_config.job.num
    log.info("Job %d: %s", job_index + 1, " ".join(overrides))
    sweep_directory = Path(hydra_config.sweep.dir)
    sweep_name = sweep_directory.resolve().name
    subdirectory = str(hydra_config.sweep.subdir)
    try:
        job_result = _run_or_reuse(
            config, sweep_directory / subdirectory, overrides, sweep_name, append_job_name=not subdirectory
        )
    except Exception as error:  # One job's failure must not stop the others.
        is_user_error = isinstance(error, StanceError | OSError)
        log.error("Job %d failed: %s", job_index + 1, error if is_user_error else traceback.format_exc())
        job_result = JobResult(status="FAILED", overrides=overrides, error=str(error))
    results_directory = sweep_directory / hydra_config.callbacks["sweep"].results_name
    write_json(results_directory / f"{job_index:06}.json", job_result.to_json_dict())
    return job_result


def _reject_leaked_run(settings: Settings, metrics: RunMetrics, run_directory: Path) -> None:
    """Raise `StanceError` for a run that an earlier version finished with a held-out target among its training rows."""
    if settings.evaluation or not (settings.cv.unseen_targets and settings.data.test_targets):
        return
    label_counts = metrics.data.label_counts
    leaked_targets = [target for target in label_counts["test"] if target in label_counts["train"]]
    if leaked_targets:
        raise StanceError(
            f"{run_directory} contains a run of stancelab {metrics.stancelab_version} that trained on the held-out "
            f"target {format_list(leaked_targets)}, so its test scores are too high. "
            f"Repeat it in another hydra.run.dir."
        )


def _load_and_run(settings: Settings, run_directory: Path, fingerprint: str, sweep_name: str | None) -> RunMetrics:
    """Load the data, and run the job in the locked `run_directory`."""
    # The imports load torch, so they are deferred until the command and the data are validated.
    if settings.evaluation:
        raw_corpus = read_corpus(settings.data)
        splits = create_target_splits(settings.evaluation, raw_corpus.corpus, settings.data)
        from stancelab.experiment.protocols import run_protocol

        return run_protocol(settings, raw_corpus, splits, run_directory, fingerprint, sweep_name)
    corpus = load_corpus(settings.data, seed=settings.seed, cv=settings.cv)
    if sweep_name and not (settings.score_test or settings.cv.enabled or len(corpus.dev)):
        raise StanceError("With cv.enabled=false, a search has no validation score. Remove it, or set data.dev=FILE.")
    from stancelab.experiment.loggers import open_tracker
    from stancelab.experiment.runner import run_experiment

    tracker_context = open_tracker(settings, run_directory, sweep_name)
    return run_experiment(settings, corpus, run_directory, fingerprint, tracker_context)


def _run_or_reuse(
    config: DictConfig, directory: Path, overrides: list[str], sweep_name: str | None, append_job_name: bool = False
) -> JobResult:
    """Run the job in `directory`, or in a subdirectory with `append_job_name`, unless it has already finished there."""
    settings = to_settings(config)
    json_settings = settings.model_dump(mode="json")
    fingerprint = compute_fingerprint(json_settings)
    run_directory = directory / format_job_name(json_settings, fingerprint) if append_job_name else directory
    run_config = RunConfig(fingerprint=fingerprint, overrides=overrides, settings=json_settings)
    with lock_run_directory(run_directory, run_config) as metrics:
        if metrics:
            _reject_leaked_run(settings, metrics, run_directory)
            log.info("Already finished, by stancelab %s: %s", metrics.stancelab_version, run_directory)
            return JobResult(status="kept", overrides=overrides, metrics=metrics, run_directory=str(run_directory))
        metrics = _load_and_run(settings, run_directory, fingerprint, sweep_name)
        return JobResult(status="done", overrides=overrides, metrics=metrics, run_directory=str(run_directory))
