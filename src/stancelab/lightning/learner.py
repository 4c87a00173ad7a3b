"""The base class of learners that run each fit of cross-validation under a Lightning Trainer."""

import inspect
import logging
import math
import re
import warnings
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from stancelab.configuration.instantiate import instantiate_config
from stancelab.core.learner import BaseLearner, EpochMetrics, FitRequest, FitResult
from stancelab.core.predictor import Weights
from stancelab.core.settings import GradientModelSettings, InstantiateConfig
from stancelab.core.task import Task
from stancelab.errors import StanceError, get_first_line
from stancelab.evaluation.metrics import METRIC_TITLES
from stancelab.kernels.precision import should_use_bf16
from stancelab.lightning.datamodule import TaskDataModule
from stancelab.lightning.network_module import NetworkModule
from stancelab.utils.console import suppress_logs
from stancelab.utils.devices import resolve_device, seed_torch

SettingsT = TypeVar("SettingsT", bound=GradientModelSettings)

# The Trainer arguments that the user cannot set under cross-validation, with the reason.
_RESERVED_ARGUMENTS = {
    ("logger", "callbacks"): "use the config group of that name",
    ("devices", "num_nodes", "strategy"): "each fit has one device, and trainer.workers runs fits in parallel",
    ("limit_val_batches", "overfit_batches", "fast_dev_run", "barebones"): "every validation row must be scored",
}
# A reserved argument is accepted, and ignored, if it has the value that every fit uses anyway.
_FIXED_ARGUMENT_VALUES: dict[str, Any] = {"devices": 1, "num_nodes": 1, "strategy": "auto"}
_DEFAULT_TRAINER_ARGUMENTS = {
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 1,
}
_LIGHTNING_LOGGER_NAMES = ("pytorch_lightning", "lightning_fabric")


class _BufferLogger(Logger):
    """A logger that buffers the latest metrics of the user's callbacks, to be reported with the epoch's scores."""

    name = ""
    version = ""

    def __init__(self) -> None:
        self.latest_metrics: EpochMetrics = {}

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        pass

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.latest_metrics |= {
            name: value for name, value in metrics.items() if not name.startswith(("train/", "val/", "epoch"))
        }


class _DivergenceError(Exception):
    """A loss or a weight that is not finite in `epoch`."""

    def __init__(self, epoch: int) -> None:
        super().__init__(epoch)
        self.epoch = epoch


def make_divergence_error(task: Task, request: FitRequest, epoch: int) -> StanceError:
    """Create the error for a fit whose loss or weights stopped being finite in `epoch`."""
    learning_rate_key = "optimizer.lr" if (task.training_settings.optimizer or {}).get("lr") else "model.lr"
    return StanceError(f"Training diverged in epoch {epoch} of {request.split.name}. Lower {learning_rate_key}.")


class _FitRecorder(pl.Callback):
    """A callback that builds the `FitResult`, and stops training at the last of `checkpoint_epochs`.

    It records the scores of each epoch, and the validation logits and the weights at each of `checkpoint_epochs`.
    """

    def __init__(self, request: FitRequest, checkpoint_epochs: Sequence[float], metric: str) -> None:
        self.logger = _BufferLogger()
        self._request = request
        self._checkpoint_epochs = checkpoint_epochs
        self._metric = metric
        self._result = FitResult()
        # The weights at the latest validation, or None if they exceed the request's memory limit.
        self._validated_weights: Weights | None = None

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        # The scheduler is built by now, so a fit that stops at an earlier epoch still follows the full schedule.
        trainer.fit_loop.max_epochs = int(self._checkpoint_epochs[-1])

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._request.on_progress(1 / (self._checkpoint_epochs[-1] * trainer.num_training_batches))

    def on_train_epoch_start(self, trainer: pl.Trainer, module: Any) -> None:
        if trainer.current_epoch:
            self._record_epoch(module, trainer.current_epoch)

    def on_validation_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_idx: int, *_: Any) -> None:
        # The module holds the averaged weights during validation, but not at the end of the epoch.
        if batch_idx == 0 and not trainer.sanity_checking:
            byte_count = sum(tensor.nbytes for tensor in module.network.get_saved_tensors().values())
            self._validated_weights = (
                module.network.export_weights() if byte_count < self._request.max_checkpoint_bytes else None
            )

    def _record_epoch(self, module: NetworkModule, epoch: int) -> None:
        """Record and report the scores of the one-based `epoch`, which has just ended."""
        other_metrics = tuple(METRIC_TITLES.keys() - {self._metric})
        epoch_metrics = {"epoch": float(epoch)}
        for logged_name, value in module.scores.items():
            name = logged_name.replace("val/", "held_out_").replace("/", "_")
            if not name.endswith(other_metrics):
                epoch_metrics[name] = value
        if not all(map(math.isfinite, epoch_metrics.values())):
            raise _DivergenceError(epoch)
        self._result.history.append(epoch_metrics)
        self._request.on_epoch_end(epoch_metrics | self.logger.latest_metrics)
        module.scores.clear()
        if "held_out_loss" in epoch_metrics:
            self._record_checkpoints(epoch, module.validation_logits, self._validated_weights)

    def _record_checkpoints(self, last_epoch: float, logits: np.ndarray, weights: Weights | None) -> None:
        """Record this state for every pending checkpoint up to `last_epoch`, including those after an early stop."""
        first_index = len(self._result.validation_logits)
        for checkpoint_index in range(first_index, bisect_right(self._checkpoint_epochs, last_epoch)):
            self._result.validation_logits.append(logits)
            if weights:
                self._result.weights[checkpoint_index] = weights

    def finish_fit(self, trainer: pl.Trainer, module: NetworkModule, data: TaskDataModule) -> FitResult:
        """Record the last epoch and the final weights, and return the result."""
        # Training may have stopped between validations, and a user's callback may change the weights at its end.
        if len(data.split.validation_indices) and not trainer.barebones:
            trainer.validate(module, data.val_dataloader(), verbose=False)
        last_epoch = len(self._result.history) + 1
        self._record_epoch(module, last_epoch)
        final_weights = module.network.export_weights()
        if not all(np.isfinite(array).all() for array in final_weights.arrays.values()):
            raise _DivergenceError(last_epoch)
        final_logits = module.validation_logits.reshape(-1, len(data.labels))
        self._record_checkpoints(self._checkpoint_epochs[-1], final_logits, final_weights)
        self._result.weights[self._request.last_checkpoint_index] = final_weights
        return self._result


def _validate_trainer_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's additional `trainer.*` keys to pass to the Trainer, or raise `StanceError` for a bad one."""
    valid_arguments = {}
    for key, value in arguments.items():
        if key in _FIXED_ARGUMENT_VALUES and value == _FIXED_ARGUMENT_VALUES[key]:
            continue
        for reserved_keys, reason in _RESERVED_ARGUMENTS.items():
            if key in reserved_keys:
                raise StanceError(f"trainer.{key} cannot be set: {reason}.")
        if key not in inspect.signature(pl.Trainer).parameters:
            raise StanceError(f"trainer.{key} is not an argument of Lightning's Trainer.")
        valid_arguments[key] = value
    validation_interval = valid_arguments.get("check_val_every_n_epoch", 1)
    if not isinstance(validation_interval, int) or validation_interval < 1:
        raise StanceError(f"trainer.check_val_every_n_epoch must be a positive integer, got {validation_interval!r}.")
    return valid_arguments


def _instantiate_argument(key: str, value: Any) -> Any:
    """Instantiate any `_target_` configs in a Trainer argument, such as a profiler or a list of plugins."""
    if isinstance(value, list):
        return [_instantiate_argument(key, element) for element in value]
    return instantiate_config(key, value) if isinstance(value, dict) and "_target_" in value else value


class GradientLearner(BaseLearner[SettingsT]):
    """A learner that trains a network by gradient descent. A subclass sets `data` in `prepare`."""

    checkpoint_name = "epoch"
    # A Lightning trainer is a reference cycle that holds the fit's tensors.
    leaves_reference_cycles = True
    checkpoints: list[int]
    data: TaskDataModule
    # The Trainer's argument of this name, unless the user sets `trainer.accumulate_grad_batches`.
    accumulate_grad_batches = 1

    def prepare_inputs(self) -> None:
        """Resolve the device, validate the Trainer arguments, and list the epochs that can be selected."""
        trainer_settings = self.task.training_settings.trainer
        self.device = resolve_device(trainer_settings.accelerator)
        self.metadata = {"device": self.device.type}
        self._user_arguments = _validate_trainer_arguments(trainer_settings.model_extra or {})
        epoch_count = trainer_settings.max_epochs or self.settings.epochs
        # Only an epoch that is validated can be selected.
        validation_interval = self._user_arguments.get("check_val_every_n_epoch", 1)
        self.checkpoints = [*range(validation_interval, epoch_count, validation_interval), epoch_count]

    @property
    def is_customized(self) -> bool:
        """Return whether the user set callbacks, an optimizer, a scheduler or additional Trainer arguments."""
        settings = self.task.training_settings
        return bool(settings.callbacks or settings.optimizer or settings.scheduler or self._user_arguments)

    @abstractmethod
    def create_module(self, optimizer: InstantiateConfig | None, scheduler: InstantiateConfig | None) -> NetworkModule:
        """Create the LightningModule of one fit.

        Args:
            optimizer: The user's optimizer config, or None for the network's default.
            scheduler: The user's scheduler config, or None for the network's default.

        Returns:
            A module with a new network, which shares no trainable parameters with another fit.
        """

    def _create_callbacks(self, has_validation: bool) -> list[pl.Callback]:
        callbacks = []
        for name, config in (self.task.training_settings.callbacks or {}).items():
            if not config:
                continue
            # A refit has no validation rows, so it has no `val/` metric to monitor.
            if not has_validation and str(config.get("monitor")).startswith("val/"):
                continue
            callback = instantiate_config(f"callbacks.{name}", config)
            if not isinstance(callback, pl.Callback):
                raise StanceError(f"callbacks.{name} is not a Lightning callback, got {type(callback).__name__}.")
            callbacks.append(callback)
        return callbacks

    def _build_trainer_arguments(
        self, request: FitRequest, logger: Logger, callbacks: list[pl.Callback]
    ) -> dict[str, Any]:
        """Return the Trainer arguments that depend on the user's `callbacks` and `trainer.*` keys."""
        # A barebones Trainer is faster, and suffices if nothing logs or calls back.
        if not (callbacks or self._user_arguments or self.task.training_settings.scheduler):
            return {"barebones": True}
        user_arguments = {
            key: _instantiate_argument(f"trainer.{key}", value) for key, value in self._user_arguments.items()
        }
        default_root_directory = (self.task.run_directory or Path()) / "lightning_logs"
        root_directory = user_arguments.pop("default_root_dir", None) or default_root_directory
        fit_name = re.sub(r"\W+", "-", f"{self.settings.name}-{request.split.name}")
        return {
            **_DEFAULT_TRAINER_ARGUMENTS,
            "logger": logger,
            "enable_checkpointing": any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks),
            "enable_progress_bar": any(isinstance(callback, pl.callbacks.ProgressBar) for callback in callbacks),
            "default_root_dir": Path(root_directory, fit_name),
            **user_arguments,
        }

    def _create_trainer(self, request: FitRequest, recorder: _FitRecorder) -> pl.Trainer:
        has_validation = len(request.split.validation_indices) > 0
        callbacks = self._create_callbacks(has_validation)
        arguments = self._build_trainer_arguments(request, recorder.logger, callbacks)
        # A fit is a single process, so Lightning must not detect a distributed job from Slurm's variables.
        arguments.setdefault("plugins", [LightningEnvironment()])
        arguments.setdefault("accumulate_grad_batches", self.accumulate_grad_batches)
        precision: Any = self.task.training_settings.trainer.precision
        if precision in ("auto", "fp32", "bf16"):
            precision = "bf16-mixed" if should_use_bf16(precision, self.device) else "32-true"
        return pl.Trainer(
            accelerator=self.device.type,
            devices=1,
            precision=precision,
            max_epochs=int(self.checkpoints[-1]),
            limit_val_batches=1.0 if has_validation else 0,
            callbacks=[recorder, *callbacks],
            **arguments,
        )

    def _run_trainer(self, request: FitRequest) -> FitResult:
        training_settings = self.task.training_settings
        data = self.data.at(request.split.target, request.split.fold)
        recorder = _FitRecorder(
            request, self.checkpoints[: request.last_checkpoint_index + 1], training_settings.metric
        )
        module = self.create_module(training_settings.optimizer, training_settings.scheduler)
        trainer = self._create_trainer(request, recorder)
        try:
            trainer.fit(module, datamodule=data)
        except SystemExit:
            # Lightning converts KeyboardInterrupt to SystemExit, which would be reported as a failure.
            if trainer.interrupted:
                raise KeyboardInterrupt from None
            raise
        return recorder.finish_fit(trainer, module, data)

    def fit(self, request: FitRequest) -> FitResult:
        """Train on `request.split`. Raise `StanceError` on divergence, or if the user's Lightning settings fail."""
        # A profiler prints its report through Lightning's loggers, so they are not suppressed then.
        loggers = () if "profiler" in self._user_arguments else map(logging.getLogger, _LIGHTNING_LOGGER_NAMES)
        with seed_torch(request.split.seed, self.device.type), suppress_logs(*loggers), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
            try:
                return self._run_trainer(request)
            except _DivergenceError as error:
                raise make_divergence_error(self.task, request, error.epoch) from None
            except (MisconfigurationException, RuntimeError, TypeError, ValueError, ArithmeticError) as error:
                if isinstance(error, StanceError) or not self.is_customized:
                    raise
                raise StanceError(f"Lightning's Trainer failed: {get_first_line(error)}") from error
