"""The LightningModule that trains and scores any network."""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics.classification import MulticlassConfusionMatrix

from stancelab.core.labels import STANCES, LabelSet
from stancelab.core.settings import GradientModelSettings
from stancelab.evaluation.metrics import METRIC_TITLES, compute_metric
from stancelab.lightning.datamodule import TaskDataModule
from stancelab.lightning.dataset import StanceBatch
from stancelab.lightning.optimization import (
    ConfigOrFactory,
    MovingAverage,
    create_optimizer,
    create_scheduler_config,
    disable_fused_step,
)
from stancelab.nets.embedding import Network


class _StepOutput(NamedTuple):
    """The logits, labels and row indices of one batch, which are scored at the end of the epoch."""

    logits: Tensor
    soft_labels: Tensor
    row_indices: Tensor


def _concatenate_outputs(outputs: list[_StepOutput]) -> _StepOutput:
    return _StepOutput(*map(torch.cat, zip(*outputs, strict=True)))


def _gather_outputs(outputs: list[_StepOutput], process_count: int, device: torch.device) -> list[_StepOutput]:
    """Return the `outputs` of all processes, without the rows that were repeated to give each an equal number."""
    outputs_by_rank: list[Any] = [None] * process_count
    cpu_outputs = [_StepOutput(output.logits.cpu(), output.soft_labels.cpu(), output.row_indices) for output in outputs]
    torch.distributed.all_gather_object(outputs_by_rank, cpu_outputs)
    all_outputs = list(chain.from_iterable(outputs_by_rank))
    if not all_outputs:
        return []
    logits, soft_labels, row_indices = _concatenate_outputs(all_outputs)
    first_indices = np.unique(row_indices.numpy(), return_index=True)[1]
    return [
        _StepOutput(logits[first_indices].to(device), soft_labels[first_indices].to(device), row_indices[first_indices])
    ]


class NetworkModule(pl.LightningModule):
    """A module that trains `network` on a `TaskDataModule`. A subclass that passes None builds it in `prepare`."""

    def __init__(
        self,
        network: Network | None,
        settings: GradientModelSettings,
        optimizer: ConfigOrFactory = None,
        scheduler: ConfigOrFactory = None,
    ) -> None:
        super().__init__()
        self.network: Any = network
        self.settings: Any = settings
        self.labels = STANCES
        self._user_optimizer = optimizer
        self._user_scheduler = scheduler
        self._outputs_by_stage: dict[str, list[_StepOutput]] = {"train": [], "val": [], "test": []}
        self._loss_weights: Tensor | None = None
        # The latest scores, by their logged names.
        self.scores: dict[str, float] = {}
        # The logits of the latest validation, of shape (row_count, label_count), sorted by row index.
        self.validation_logits = np.empty((0, 0))

    def setup(self, stage: str) -> None:
        """Call `prepare` with the Trainer's datamodule, if it has one."""
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, TaskDataModule):
            self.prepare(data)

    def prepare(self, data: TaskDataModule) -> None:
        """Take the labels and the loss weights from `data`. A Trainer calls this for its datamodule."""
        self.set_labels(data.labels)
        balance = self.settings.balance
        self._loss_weights = torch.from_numpy(data.compute_loss_weights(balance)) if balance else None

    def set_labels(self, labels: LabelSet) -> None:
        """Set the labels of the network's output columns."""
        self.labels = labels
        # In distributed training, each process already scores the rows of all of them.
        self.confusion = MulticlassConfusionMatrix(len(labels), validate_args=False, sync_on_compute=False)

    def configure_callbacks(self) -> list[pl.Callback]:
        """Return the moving average of the weights, unless `averaging` is 0 or the Trainer already averages them."""
        callbacks = getattr(self.trainer, "callbacks", ())
        has_averaging = any(isinstance(callback, pl.callbacks.WeightAveraging) for callback in callbacks)
        return [MovingAverage(self.settings.averaging)] if self.settings.averaging and not has_averaging else []

    def configure_optimizers(self) -> Any:
        """Return the user's optimizer and scheduler, or the network's defaults."""
        optimizer = create_optimizer(self._user_optimizer, self.network, self.settings.lr)
        if self.trainer.gradient_clip_val:
            optimizer = disable_fused_step(optimizer)
        scheduler = self._user_scheduler or self.network.default_scheduler
        if not scheduler:
            return optimizer
        step_count = int(self.trainer.estimated_stepping_batches)
        epoch_count = self.trainer.max_epochs or 1
        scheduler_config = create_scheduler_config(scheduler, optimizer, step_count, epoch_count)
        return {"optimizer": optimizer, "lr_scheduler": scheduler_config}

    def transfer_batch_to_device(self, batch: StanceBatch, device: torch.device, dataloader_idx: int) -> StanceBatch:
        """Move `batch` to `device`."""
        return batch if device.type == "cpu" else batch.to(device)

    def forward(self, batch: StanceBatch) -> Tensor:
        """Return float32 logits of shape (batch_size, label_count)."""
        logits: Tensor = self.network(batch.inputs)
        return logits.float()

    def _run_step(self, stage: str, batch: StanceBatch) -> Tensor:
        """Return the logits of `batch`, and store them for the scores of `stage`."""
        logits = self(batch)
        self._outputs_by_stage[stage].append(_StepOutput(logits.detach(), batch.soft_labels, batch.row_indices))
        return logits

    def training_step(self, batch: StanceBatch) -> Tensor:
        """Return the cross-entropy of `batch`, with any class-balancing weights."""
        soft_labels = batch.soft_labels
        if self._loss_weights is not None:
            soft_labels = soft_labels * self._loss_weights[batch.row_indices, None].to(soft_labels.device)
        return cross_entropy(self._run_step("train", batch), soft_labels)

    def validation_step(self, batch: StanceBatch) -> None:
        """Store the logits of `batch` for the `val/` scores."""
        self._run_step("val", batch)

    def test_step(self, batch: StanceBatch) -> None:
        """Store the logits of `batch` for the `test/` scores."""
        self._run_step("test", batch)

    def predict_step(self, batch: StanceBatch) -> Tensor:
        """Return probabilities of shape (batch_size, label_count)."""
        probabilities: Tensor = self(batch).softmax(1)
        return probabilities

    def _log_epoch_scores(self, stage: str) -> None:
        """Score and log the stored outputs of `stage`. Scoring each step would take longer than a small net does."""
        outputs = self._outputs_by_stage[stage]
        self._outputs_by_stage[stage] = []
        if self.trainer.world_size > 1:
            outputs = _gather_outputs(outputs, self.trainer.world_size, self.device)
        if not outputs:
            return
        logits, soft_labels, row_indices = _concatenate_outputs(outputs)
        if stage == "val":
            self.validation_logits = logits.cpu()[row_indices.argsort()].numpy()
        self.confusion.reset()
        self.confusion.update(logits.argmax(1), soft_labels.argmax(1))
        confusion_matrix = self.confusion.compute().cpu().numpy()
        scores = {
            f"{stage}/{name}": float(compute_metric(name, confusion_matrix, self.labels)) for name in METRIC_TITLES
        }
        scores[f"{stage}/loss"] = cross_entropy(logits, soft_labels).item()
        self.scores |= scores
        if not self.trainer.barebones:
            for name, value in scores.items():
                self.log(name, value, prog_bar=name in ("train/loss", "val/f_avg"), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        """Log the `train/` scores."""
        self._log_epoch_scores("train")

    def on_validation_epoch_end(self) -> None:
        """Log the `val/` scores."""
        self._log_epoch_scores("val")

    def on_test_epoch_end(self) -> None:
        """Log the `test/` scores."""
        self._log_epoch_scores("test")
