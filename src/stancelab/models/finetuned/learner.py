"""Fine-tuning of an encoder with Lightning."""

import math
from functools import partial
from typing import cast

from stancelab.core.predictor import FoldWeights
from stancelab.core.settings import InstantiateConfig
from stancelab.encoders.encoder import Encoder
from stancelab.encoders.hub import find_encoder
from stancelab.lightning.datamodule import TaskDataModule
from stancelab.lightning.learner import GradientLearner
from stancelab.lightning.network_module import NetworkModule
from stancelab.models.finetuned.classifier import MeanPoolingClassifier, NliClassifier
from stancelab.models.finetuned.collator import PairCollator
from stancelab.models.finetuned.frozen_layers import can_split_encoder
from stancelab.models.finetuned.lora import require_peft
from stancelab.models.finetuned.parallel_linear import parallelize_linear_layers
from stancelab.models.finetuned.predictor import FinetunedPredictor
from stancelab.models.finetuned.settings import FinetunedSettings

# Each worker holds a copy of the encoder, with its gradients and optimizer state.
_MAX_CPU_WORKERS = 2
# The most hidden-state values to cache, which take 4 GiB. With more, the frozen layers run in every step.
_MAX_CACHED_VALUE_COUNT = 2**31
# A padding token costs an encoder as much as any other, so a batch has nearly equal lengths.
_LENGTH_NOISE = 0.03
# `epochs: auto` trains on at least this many rows in total, in at most this many epochs.
_MIN_TRAINED_ROW_COUNT = 1200
_MAX_AUTO_EPOCH_COUNT = 10


class FinetunedLearner(GradientLearner[FinetunedSettings]):
    """A learner that trains an `EncoderClassifier` for each split."""

    # The learning rate reaches zero only at the last epoch, so an earlier checkpoint has not converged.
    can_stop_early = False

    def prepare_inputs(self) -> None:
        """Load the encoder, and build the data module."""
        if self.settings.epochs == "auto":
            self.settings = self.settings.model_copy(update={"epochs": self._choose_epoch_count()})
        super().prepare_inputs()
        if self.settings.lora_rank:
            require_peft()
        self.accumulate_grad_batches = self.settings.accumulate_grad_batches
        trainer_settings = self.task.training_settings.trainer
        source = find_encoder(self.settings.encoder, self.task.language)
        precision = "bf16" if trainer_settings.precision == "auto" else trainer_settings.precision
        self.encoder = Encoder.from_source(source, trainer_settings.accelerator, precision)
        self.has_nli_head = self.settings.zero_shot and NliClassifier.is_applicable(source, self.task.labels)
        trained_layer_count = self.settings.train_layers
        self.metadata |= {
            **self.encoder.metadata,
            "has_nli_head": self.has_nli_head,
            "epochs": self.checkpoints[-1],
            "train_layers": trained_layer_count and min(trained_layer_count, source.layer_count),
        }
        self.max_workers = _MAX_CPU_WORKERS if trainer_settings.accelerator == "cpu" else 1
        make_collator = partial(PairCollator, self.encoder, self.task.labels)
        self.data = TaskDataModule(self.task, self.settings.batch_size, make_collator, self.soft_labels)
        self.data.length_noise = _LENGTH_NOISE
        self._cached_layer_count = self._count_cacheable_layers()
        if self._cached_layer_count:
            cast(PairCollator, self.data.source).cache_hidden_states(self.encoder, self._cached_layer_count)

    def _choose_epoch_count(self) -> int:
        """Return the value of `epochs: auto`. In one epoch, a few hundred rows make too few optimizer steps."""
        row_count = len(self.task.train_posts) + (len(self.soft_labels.posts) if self.soft_labels else 0)
        return min(_MAX_AUTO_EPOCH_COUNT, math.ceil(_MIN_TRAINED_ROW_COUNT / max(1, row_count)))

    def _count_cacheable_layers(self) -> int:
        """Return the number of frozen layers, or 0 if their output cannot be cached."""
        if not (self.settings.train_layers and can_split_encoder(self.encoder)):
            return 0
        source = self.encoder.source
        if self.data.source.lengths.sum() * source.config["hidden_size"] > _MAX_CACHED_VALUE_COUNT:
            return 0
        return max(0, source.layer_count - self.settings.train_layers)

    def create_module(self, optimizer: InstantiateConfig | None, scheduler: InstantiateConfig | None) -> NetworkModule:
        """Return a Lightning module around a newly loaded classifier."""
        settings = self.settings
        net_class = NliClassifier if self.has_nli_head else MeanPoolingClassifier
        net = net_class(self.encoder.source, self.task.labels, settings.dropout, settings.weight_decay)
        net.select_trainable_parameters(settings.train_layers, settings.lora_rank, settings.lora_alpha)
        if can_split_encoder(self.encoder):
            net.prune_encoder(self._cached_layer_count)
        parallelize_linear_layers(net)
        # transformers loads a model in evaluation mode, and Lightning keeps each module's mode.
        return NetworkModule(net.train(), settings, optimizer, scheduler)

    def create_predictor(self, fold_weights: FoldWeights) -> FinetunedPredictor:
        """Return a predictor with `fold_weights`."""
        return FinetunedPredictor(fold_weights, self.task.labels, self.encoder)
