"""Optimizers and schedulers, from a Hydra configuration or a factory function, and weight averaging."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from stancelab.configuration.instantiate import instantiate_config
from stancelab.core.settings import InstantiateConfig
from stancelab.nets.embedding import Network

# An optimizer or a scheduler as the user specifies it. None selects the network's default.
ConfigOrFactory = InstantiateConfig | Callable[..., Any] | None

# The parameters in which the schedulers of torch and transformers take the duration of training.
_DURATION_KEYS = ("T_max", "total_steps", "total_iters", "num_training_steps")


def create_optimizer(optimizer: ConfigOrFactory, network: Network, learning_rate: float) -> Any:
    """Create the optimizer of `network`. A factory function, or an `lr` in the config, overrides `learning_rate`."""
    if optimizer is None:
        return network.create_default_optimizer(learning_rate)
    parameter_groups = network.get_parameter_groups()
    if callable(optimizer):
        return optimizer(parameter_groups)
    config = {key: value for key, value in optimizer.items() if value is not None}
    if "weight_decay" in config:
        # A group's `weight_decay`, which the network sets, would override the user's.
        parameter_groups = [dict(group) for group in parameter_groups]
        for group in parameter_groups:
            group.pop("weight_decay", None)
    return instantiate_config("optimizer", {"lr": learning_rate, **config}, parameter_groups)


def disable_fused_step(optimizer: Any) -> Any:
    """Return `optimizer` with `fused=False`, since Lightning cannot clip a fused one under mixed precision."""
    if not optimizer.defaults.get("fused"):
        return optimizer
    return type(optimizer)([group | {"fused": False} for group in optimizer.param_groups])


def create_scheduler_config(
    scheduler: ConfigOrFactory, optimizer: torch.optim.Optimizer, step_count: int, epoch_count: int
) -> dict[str, Any]:
    """Create Lightning's `lr_scheduler` dict. As in Lightning, the default `interval` is one epoch.

    In a config, a duration that is None means all of training, and makes the default `interval` one step.
    A `num_warmup_steps` below 1 is a fraction of the training duration.
    """
    # `strict` is off because a refit has no validation rows, so the monitored metric may be missing.
    step_options = {"interval": "epoch", "monitor": "val/loss", "strict": False}
    if callable(scheduler):
        factory_result = scheduler(optimizer)
        return step_options | (factory_result if isinstance(factory_result, dict) else {"scheduler": factory_result})
    config = dict(scheduler or {})
    unset_duration_keys = [key for key in _DURATION_KEYS if key in config and config[key] is None]
    step_options["interval"] = config.pop("interval", "step" if unset_duration_keys else "epoch")
    step_options["monitor"] = config.pop("monitor", step_options["monitor"])
    duration = step_count if step_options["interval"] == "step" else epoch_count
    config |= dict.fromkeys(unset_duration_keys, duration)
    if 0 < config.get("num_warmup_steps", 0) < 1:
        config["num_warmup_steps"] = round(config["num_warmup_steps"] * duration)
    return {"scheduler": instantiate_config("scheduler", config, optimizer), **step_options}


def get_averaging_rate(update_count: int, window_steps: float) -> float:
    """Return the weight of the newest parameters in a moving average over about `window_steps` steps."""
    # The rate is higher in the first steps, so that the initial weights decay quickly.
    return min(1, max(1 / window_steps, 2 / (update_count + 2)))


class MovingAverage(pl.callbacks.WeightAveraging):
    """A moving average of the weights over about `window_epochs`, for validation, checkpoints and the final weights.

    Lightning checkpoints store this callback's state under its class name.
    """

    _average_model: Any

    def __init__(self, window_epochs: float) -> None:
        super().__init__(use_buffers=False, multi_avg_fn=self._update_averages)
        self._window_epochs = window_epochs
        self._window_steps = 1.0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Build the module's network, which must exist before the base class copies it."""
        pl_module.setup(stage)
        super().setup(trainer, pl_module, stage)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Move the averaged copy to the module's device and dtype."""
        if self._average_model:
            self._average_model.to(next(pl_module.parameters()))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Convert the window from epochs to optimizer steps."""
        self._window_steps = self._window_epochs * trainer.num_training_batches / trainer.accumulate_grad_batches

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Discard the averaged copy, whose weights the module now has."""
        # Otherwise it would replace the weights of any checkpoint that is validated later.
        self._average_model = None

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Restore the unaveraged weights only to resume training. Evaluation uses the averaged ones."""
        if trainer.state.fn == "fit":
            super().on_load_checkpoint(trainer, pl_module, checkpoint)

    def _update_averages(self, averages: list[Tensor], weights: list[Tensor], update_count: Tensor) -> None:
        rate = get_averaging_rate(int(update_count), self._window_steps)
        for average, weight in zip(averages, weights, strict=True):
            average.lerp_(weight, rate)
