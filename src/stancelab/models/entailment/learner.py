"""Validation of a zero-shot model. Labels only score it, and select an offset to the logit of the no-stance label."""

import numpy as np

from stancelab.core.learner import BaseLearner, FitRequest, FitResult
from stancelab.core.predictor import FoldWeights, Weights
from stancelab.core.task import Task
from stancelab.encoders.encoder import Encoder
from stancelab.encoders.hub import find_encoder
from stancelab.models.entailment.predictor import EntailmentPredictor, build_zero_shot_components
from stancelab.models.entailment.replies import compute_zero_shot_logits
from stancelab.models.entailment.settings import EntailmentSettings
from stancelab.models.entailment.window_pooling import WindowPooler

# The last value is used when checkpoint selection is off.
_NO_STANCE_SHIFTS = (-1.0, -0.5, 0.5, 1.0, 2.0, 0.0)
_MIN_ROWS_TO_SELECT_SHIFT = 100


class EntailmentLearner(BaseLearner[EntailmentSettings]):
    """A learner whose checkpoints are offsets to the logit of the no-stance label."""

    checkpoint_name = "no_stance_shift"
    supports_unseen_targets = True
    max_workers = 1

    @classmethod
    def needs_labels(cls, settings: EntailmentSettings, task: Task) -> bool:
        """Return False, since the model is zero-shot."""
        return False

    def prepare_inputs(self) -> None:
        """Compute the zero-shot logits of all posts."""
        task = self.task
        encoder = Encoder.from_trainer_settings(
            find_encoder(self.settings.encoder, task.language), task.training_settings.trainer
        )
        self.checkpoints = _NO_STANCE_SHIFTS if len(task.posts) >= _MIN_ROWS_TO_SELECT_SHIFT else (0.0,)
        self.hypothesis_encoder, self.zero_shot_model = build_zero_shot_components(encoder, task.labels)
        self.hypothesis_encoder.feature_extractor.use_cache = True
        self.metadata = self.create_predictor({}).metadata
        self.zero_shot_logits = np.zeros((0, len(task.labels)))
        if len(task.posts):
            features = WindowPooler(self.hypothesis_encoder, self.zero_shot_model)(task.posts)
            self.zero_shot_logits = compute_zero_shot_logits(
                self.hypothesis_encoder, self.zero_shot_model, features, task.posts
            )

    def fit(self, request: FitRequest) -> FitResult:
        """Return the bias and the validation logits of each shift."""
        result = FitResult()
        for checkpoint_index, shift in enumerate(self.checkpoints[: request.last_checkpoint_index + 1]):
            bias = float(shift) * np.array(self.task.labels.no_stance_mask)
            result.weights[checkpoint_index] = Weights({"bias": bias})
            result.validation_logits.append(self.zero_shot_logits[request.split.validation_indices] + bias)
        return result

    def create_predictor(self, fold_weights: FoldWeights) -> EntailmentPredictor:
        """Return a predictor with `fold_weights`."""
        return EntailmentPredictor(fold_weights, self.task.labels, self.hypothesis_encoder, self.zero_shot_model)
