"""The interface between cross-validation and each kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from stancelab.core.posts import Posts
from stancelab.core.predictor import BasePredictor, DropCachesOnPickleMixin, FoldWeights, Weights
from stancelab.core.settings import ModelSettings
from stancelab.core.task import Split, Task
from stancelab.utils.console import log
from stancelab.utils.validation import AutoOrBool

SettingsType = TypeVar("SettingsType", bound=ModelSettings)
# The metrics of one epoch, by name.
EpochMetrics = dict[str, float]


def _ignore_event(event: object) -> None:
    pass


@dataclass(frozen=True)
class FitRequest:
    """The arguments of one `BaseLearner.fit` call: the split, the last checkpoint index and the progress callbacks."""

    split: Split
    # The index in `BaseLearner.checkpoints` at which training stops.
    last_checkpoint_index: int
    # The weights of earlier checkpoints need to be returned only if each is smaller than this.
    max_checkpoint_bytes: int = 0
    # Called with each increment of progress, as a fraction of the whole fit.
    on_progress: Callable[[float], None] = _ignore_event
    # Called with the metrics of each epoch.
    on_epoch_end: Callable[[EpochMetrics], None] = _ignore_event


@dataclass
class FitResult:
    """The result of one `BaseLearner.fit` call."""

    # One array of shape (n_validation_rows, n_labels) for each checkpoint up to the last.
    validation_logits: list[np.ndarray] = field(default_factory=list)
    # By checkpoint index. The last checkpoint is always included.
    weights: dict[int, Weights] = field(default_factory=dict)
    history: list[EpochMetrics] = field(default_factory=list)


@dataclass(frozen=True)
class SoftLabels:
    """Unlabelled posts with a teacher model's probabilities, for distillation."""

    posts: Posts
    # By fold, or None for the refit: shape (n_posts, n_labels), from a teacher that was not trained on that fold.
    probabilities: Mapping[int | None, np.ndarray]


class BaseLearner(DropCachesOnPickleMixin, ABC, Generic[SettingsType]):
    """The trainer of one kind of model. It prepares its inputs once, and then fits any split of its task.

    Fits run in worker processes, so they must not mutate the learner.
    """

    # Whether one model serves all targets, instead of one model per target.
    is_joint = True
    # A fit passes through checkpoints, such as epochs. Cross-validation selects one checkpoint for all targets.
    checkpoint_name = "checkpoint"
    checkpoints: Sequence[float | str] = (1,)
    can_stop_early = True
    # Whether an interrupted run reuses its finished fits.
    is_resumable = True
    # Whether the model accepts targets that it was not trained on, even without `cv.unseen_targets`.
    supports_unseen_targets = False
    # A limit for fits that are so fast, or use so much memory, that more worker processes give no speedup.
    max_workers: int | None = None
    # Whether a fit leaves large objects in reference cycles, which only the garbage collector frees.
    leaves_reference_cycles = False

    def __init__(self, settings: SettingsType, task: Task, soft_labels: SoftLabels | None = None) -> None:
        self.settings = settings
        self.task = task
        self.soft_labels = soft_labels
        # Extra keys for the run's member record, such as the source of the embeddings or the encoder.
        self.metadata: dict[str, Any] = {}
        self.prepare_inputs()

    def configure_joint(self, setting: AutoOrBool) -> None:
        """Set `is_joint` from a model's `joint` key, and log the reason if `auto` rules out one model per target."""
        self.is_joint = self.task.is_joint(setting)
        if setting == "auto" and self.is_joint and len(set(self.task.train_posts.targets)) > 1:
            log.info("%s: one model for all targets, since %s", self.settings.name, self.task.get_joint_reason())

    @classmethod
    def needs_labels(cls, settings: SettingsType, task: Task) -> bool:
        """Return whether the model needs labelled rows. If not, it can predict every label zero-shot."""
        return True

    def prepare_inputs(self) -> None:
        """Compute the inputs that all fits share, such as features. The constructor calls this once."""

    @abstractmethod
    def fit(self, request: FitRequest) -> FitResult:
        """Train one model on the training rows of a split.

        Args:
            request: The split, the index of the last checkpoint to train, and the progress callbacks.

        Returns:
            The validation logits of every checkpoint up to `request.last_checkpoint_index`, each of shape
            (len(request.split.validation_indices), n_labels), and the weights of at least the last checkpoint.

        Raises:
            StanceError: The model cannot be trained with these settings or this data.
        """

    @abstractmethod
    def create_predictor(self, fold_weights: FoldWeights) -> BasePredictor:
        """Create the predictor for weights that `fit` returned.

        Args:
            fold_weights: The selected checkpoint's weights of each fold or of one refit, by the keys of `FoldWeights`.

        Returns:
            A predictor that averages the logits of those weights.
        """
