"""Experiment trackers, which log a run's configuration, curves and scores to W&B, CSV or any Lightning logger."""

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from stancelab.configuration.instantiate import instantiate_config
from stancelab.configuration.schema import Settings, WandbSettings
from stancelab.core.learner import EpochMetrics
from stancelab.core.task import Split
from stancelab.errors import StanceError, create_missing_extra_error, get_first_line
from stancelab.evaluation.metrics import MAX_DISPLAYED_TARGETS, METRIC_TITLES
from stancelab.experiment.fingerprint import flatten_settings, format_run_title
from stancelab.experiment.pipeline import EvaluationResult
from stancelab.experiment.records import TrainingMetrics
from stancelab.experiment.run_directory import CURVES_FILE_NAME, register_outputs
from stancelab.tables.formula_escaping import escape_formula
from stancelab.utils.console import log

_MAX_LOGGED_TARGETS = 100
# The fields of W&B's confusion matrix chart.
_WANDB_CONFUSION_FIELDS = ["Actual", "Predicted", "nPredictions"]


def _flatten_final_scores(metrics: TrainingMetrics) -> dict[str, float]:
    """Return a run's final scores under their logged names, such as `cv/f_avg`."""
    flat_scores = {"fit_seconds": metrics.fit_seconds}
    score_names = [*METRIC_TITLES, f"{metrics.metric}_target_mean", "calibration_error"]
    for split, scores in metrics.scores_by_split.items():
        for name in score_names:
            flat_scores[f"{split}/{name}"] = scores[name]
        for target, score in islice(scores["by_target"].items(), _MAX_LOGGED_TARGETS):
            flat_scores[f"{split}/by_target/{target}"] = score
        for source, cell_by_target in islice(scores.get("matrix", {}).items(), MAX_DISPLAYED_TARGETS):
            for target, cell in islice(cell_by_target.items(), MAX_DISPLAYED_TARGETS):
                flat_scores[f"{split}/matrix/{source}/{target}"] = cell[metrics.metric]
        fold_scores = scores.get("by_fold")
        if fold_scores:
            for fold_number, score in enumerate(fold_scores, 1):
                flat_scores[f"cv/by_fold/{fold_number}"] = score
            flat_scores["cv/fold_mean"] = sum(fold_scores) / len(fold_scores)
    return flat_scores


def _build_wandb_panels(metrics: TrainingMetrics) -> dict[str, Any]:
    """Return each split's per-target table and confusion matrix, under their logged names."""
    import wandb

    panels = {}
    for split, scores in metrics.scores_by_split.items():
        target_rows = list(map(list, scores["by_target"].items()))
        panels[f"{split}/targets"] = wandb.Table(["target", metrics.metric], target_rows)
        count_rows = []
        for gold_label, counts in zip(metrics.label_names, scores["confusion"], strict=True):
            for predicted_label, count in zip(metrics.label_names, counts, strict=True):
                count_rows.append([gold_label, predicted_label, count])
        # `wandb.plot.confusion_matrix` builds the same chart, but only from each post's labels.
        panels[f"{split}/confusion_matrix"] = wandb.plot_table(
            "wandb/confusion_matrix/v1",
            wandb.Table(_WANDB_CONFUSION_FIELDS, count_rows),
            fields={name: name for name in _WANDB_CONFUSION_FIELDS},
            string_fields={"title": f"Confusion matrix ({split})"},
        )
    return panels


class Tracker:
    """The base class of experiment trackers, which logs nothing."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def log_epoch(self, model_name: str, split: Split, epoch_metrics: EpochMetrics) -> None:
        """Log one epoch of the fit of `model_name` on `split`."""

    def log_result(self, result: EvaluationResult) -> None:
        """Log the final scores of the run."""

    def _get_metric_prefix(self, model_name: str, split: Split) -> str:
        return split.name if model_name == self.settings.model.name else f"{model_name}/{split.name}"


class CsvTracker(Tracker):
    """A tracker that writes one CSV row per epoch."""

    def __init__(self, settings: Settings, file: TextIO) -> None:
        super().__init__(settings)
        metric = settings.metric
        score_columns = ["train_loss", f"train_{metric}", "held_out_loss", f"held_out_{metric}"]
        self._file = file
        self._writer = csv.DictWriter(file, ["model", "target", "fold", "epoch", *score_columns], extrasaction="ignore")
        self._writer.writeheader()
        file.flush()

    def log_epoch(self, model_name: str, split: Split, epoch_metrics: EpochMetrics) -> None:
        """Write and flush one row."""
        fold_number = "" if split.fold is None else split.fold + 1
        row = {
            **epoch_metrics,
            "model": escape_formula(model_name),
            "target": escape_formula(split.target),
            "fold": fold_number,
        }
        self._writer.writerow(row)
        self._file.flush()


class LightningTracker(Tracker):
    """A tracker that forwards to a Lightning logger."""

    def __init__(self, settings: Settings, logger: Any) -> None:
        super().__init__(settings)
        self._logger = logger

    def log_epoch(self, model_name: str, split: Split, epoch_metrics: EpochMetrics) -> None:
        """Log `epoch_metrics`, with the epoch as the step."""
        prefix = self._get_metric_prefix(model_name, split)
        metrics = {f"{prefix}/{name}": value for name, value in epoch_metrics.items() if name != "epoch"}
        self._logger.log_metrics(metrics, step=int(epoch_metrics["epoch"]))

    def log_result(self, result: EvaluationResult) -> None:
        """Log the final scores at step 0."""
        self._logger.log_metrics(_flatten_final_scores(result.metrics), step=0)


class WandbTracker(Tracker):
    """A tracker for a W&B run.

    Fits run concurrently, so each needs its own step metric, which Lightning's `WandbLogger` cannot define.
    """

    def __init__(self, settings: Settings, wandb_run: Any) -> None:
        super().__init__(settings)
        self._wandb_run = wandb_run

    def log_epoch(self, model_name: str, split: Split, epoch_metrics: EpochMetrics) -> None:
        """Log `epoch_metrics` against the fit's own epoch axis."""
        # W&B would interpret a * in a target's name as a glob pattern.
        prefix = self._get_metric_prefix(model_name, split).replace("*", "_")
        if epoch_metrics["epoch"] == 1:
            self._wandb_run.define_metric(f"{prefix}/*", step_metric=f"{prefix}/epoch", summary="none")
        self._wandb_run.log({f"{prefix}/{name}": value for name, value in epoch_metrics.items()})

    def log_result(self, result: EvaluationResult) -> None:
        """Log the final scores with their tables, and with `logger.upload_texts` a table of each split's posts."""
        import wandb

        self._wandb_run.log(_flatten_final_scores(result.metrics) | _build_wandb_panels(result.metrics))
        if not self.settings.logger.arguments["upload_texts"]:
            return
        for split, predictions in result.predictions.items():
            posts = predictions.posts
            # An unlabelled post has the label index -1, which selects "".
            label_names = [*predictions.labels.names, ""]
            gold_labels = [label_names[label_index] for label_index in posts.labels]
            rows = [
                list(row)
                for row in zip(posts.targets, posts.texts, gold_labels, predictions.predicted_names, strict=True)
            ]
            self._wandb_run.log({f"{split}/posts": wandb.Table(["target", "text", "gold", "predicted"], rows)})


def _start_wandb_run(settings: Settings, run_directory: Path, sweep_name: str | None) -> Any:
    import wandb

    wandb_settings = WandbSettings(**settings.logger.arguments)
    is_offline = wandb_settings.mode != "online"
    # An agent's run belongs to the sweep's project, and W&B warns about any that is passed.
    is_agent_run = bool(os.environ.get("WANDB_SWEEP_ID"))
    if is_agent_run and is_offline:
        log.warning("logger.mode is %s, so the W&B sweep does not receive this run's scores.", wandb_settings.mode)
    try:
        return wandb.init(
            project=None if is_agent_run else wandb_settings.project,
            entity=None if is_agent_run else wandb_settings.entity,
            name=format_run_title(settings.model_dump(mode="json")),
            group=sweep_name,
            dir=run_directory.resolve(),  # The W&B service may have another working directory.
            mode=wandb_settings.mode,
            # A W&B sweep sets dotted keys, and those cannot collide with its `model` or `data` parameter.
            config=flatten_settings(settings.model_dump()),
            # Console output can quote posts, so it is not captured.
            settings=wandb.Settings(
                silent=is_offline,
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_stats=is_offline,
                x_disable_meta=is_offline,
            ),
        )
    except wandb.Error as error:
        raise StanceError(
            f"W&B did not start: {get_first_line(error)} Run `wandb login`, or use logger=csv."
        ) from error


def _create_lightning_logger(settings: Settings, run_directory: Path) -> Any:
    from pytorch_lightning.loggers import Logger

    logger_config = settings.logger.arguments
    if str(logger_config["_target_"]).endswith(".TensorBoardLogger") and not find_spec("tensorboard"):
        raise create_missing_extra_error("logger=tensorboard", "tensorboard")
    logger = instantiate_config("logger", logger_config, save_dir=str(run_directory))
    if not isinstance(logger, Logger):
        raise StanceError(f"logger._target_={logger_config['_target_']} is not a Lightning logger.")
    logger.log_hyperparams(flatten_settings(settings.model_dump(exclude={"logger"})))
    return logger


@contextmanager
def open_tracker(settings: Settings, run_directory: Path, sweep_name: str | None) -> Iterator[Tracker]:
    """Yield the tracker that `settings.logger` selects. On exit, finalize it as succeeded or failed."""
    has_failed = True
    if "_target_" in settings.logger.arguments:
        logger = _create_lightning_logger(settings, run_directory)
        try:
            yield LightningTracker(settings, logger)
            has_failed = False
        finally:
            logger.finalize("failed" if has_failed else "success")
    elif settings.logger.name == "wandb":
        wandb_run = _start_wandb_run(settings, run_directory, sweep_name)
        try:
            yield WandbTracker(settings, wandb_run)
            has_failed = False
        finally:
            wandb_run.finish(exit_code=1 if has_failed else 0)
    elif settings.logger.name == "csv":
        register_outputs(run_directory, [CURVES_FILE_NAME])
        with (run_directory / CURVES_FILE_NAME).open("w", encoding="utf-8-sig", newline="") as file:
            yield CsvTracker(settings, file)
    else:
        yield Tracker(settings)
