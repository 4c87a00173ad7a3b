"""Ridge regression on the residuals of the zero-shot scores, so that few labels change those scores only slightly."""

from itertools import product

import numpy as np

from stancelab.core.labels import LabelSet
from stancelab.core.learner import BaseLearner, FitRequest, FitResult
from stancelab.core.posts import group_indices_by_value
from stancelab.core.predictor import FoldWeights, Weights
from stancelab.core.task import MAX_SEPARATE_TARGETS, Task, compute_row_weights
from stancelab.encoders.encoder import Encoder, Pooling
from stancelab.encoders.features import FeatureExtractor
from stancelab.encoders.hub import EncoderSource, find_encoder
from stancelab.encoders.hypotheses import HypothesisEncoder, get_upper_layer_groups
from stancelab.models.entailment import zero_shot
from stancelab.models.entailment.predictor import build_zero_shot_components
from stancelab.models.entailment.replies import ReplyFeatures, append_reply_features
from stancelab.models.entailment.window_pooling import WindowPooler
from stancelab.models.entailment.zero_shot import LOGIT_SCALE
from stancelab.models.frozen.predictor import REPLY_MEAN_KEY, FrozenPredictor, compute_head_logits
from stancelab.models.frozen.ridge import solve_ridge
from stancelab.models.frozen.settings import FrozenSettings

# The prior variance of a bias, relative to a coefficient's. A few labels are weak evidence of the label frequencies.
_BIAS_VARIANCE = 0.05
_MAX_CONCURRENT_FIT_BYTES = 2 * 2**30
# With fewer rows, selecting `no_stance_shift` would mostly fit noise.
_MIN_ROWS_TO_SELECT_SHIFT = 500
# With fewer rows, `l2_multipliers` is ignored. A larger `l2` has helped only on VAST, which has 13,466 training rows.
_MIN_ROWS_TO_MULTIPLY_L2 = 5000
# The weight of a feature's prior variance, in rows.
_PRIOR_VARIANCE_ROW_COUNT = 30
# With a smaller fraction of replies, their features would mostly dilute those of the posts.
_MIN_REPLY_FRACTION = 0.2


def _uses_zero_shot(settings: FrozenSettings, source: EncoderSource, labels: LabelSet) -> bool:
    return settings.zero_shot and "favor" in settings.hypotheses and zero_shot.is_supported(source, labels)


class FrozenLearner(BaseLearner[FrozenSettings]):
    """A learner whose checkpoints are the combinations of `settings.l2` and `settings.no_stance_shift`."""

    checkpoint_name = "l2, no_stance_shift"

    @classmethod
    def needs_labels(cls, settings: FrozenSettings, task: Task) -> bool:
        """Return whether the model has no zero-shot scores to start from."""
        return not _uses_zero_shot(settings, find_encoder(settings.encoder, task.language), task.labels)

    def prepare_inputs(self) -> None:
        """Encode all posts, and compute their zero-shot scores."""
        settings = self.settings
        task = self.task
        encoder = Encoder.from_trainer_settings(
            find_encoder(settings.encoder, task.language), task.training_settings.trainer
        )
        shifts = settings.no_stance_shift
        if len(task.train_posts) < _MIN_ROWS_TO_SELECT_SHIFT:
            shifts = shifts[-1:]
        multipliers = settings.l2_multipliers if len(task.train_posts) >= _MIN_ROWS_TO_MULTIPLY_L2 else [1]
        self.l2_values = [l2 * multiplier for l2, multiplier in product(settings.l2, multipliers)]
        self.hyperparameter_grid = list(product(range(len(self.l2_values)), shifts))
        self.checkpoints = [f"{self.l2_values[l2_index]:g}, {shift:g}" for l2_index, shift in self.hyperparameter_grid]
        self.supports_unseen_targets = _uses_zero_shot(settings, encoder.source, task.labels)
        self.zero_shot_model: zero_shot.ZeroShotModel | None = None
        if self.supports_unseen_targets:
            self.hypothesis_encoder, self.zero_shot_model = build_zero_shot_components(
                encoder, task.labels, settings.hypotheses
            )
        else:
            feature_extractor = FeatureExtractor(encoder, Pooling(get_upper_layer_groups(encoder.source.layer_count)))
            self.hypothesis_encoder = HypothesisEncoder(feature_extractor, list(settings.hypotheses), task.labels)
        self.hypothesis_encoder.feature_extractor.use_cache = True
        self.metadata = self.create_predictor({}).metadata
        if not len(task.posts):
            return
        self.features = WindowPooler(self.hypothesis_encoder, self.zero_shot_model)(task.posts)
        self.zero_shot_scores: np.ndarray | None = None
        if self.zero_shot_model:
            self.zero_shot_scores = self.zero_shot_model.compute_regression_outputs(
                self.hypothesis_encoder, self.features
            )
        self.reply_arrays: dict[str, np.ndarray] = {}
        if reply_features := ReplyFeatures.from_posts(task.posts, self.hypothesis_encoder):
            self._add_reply_features(reply_features)
        # A fit holds two fp32 copies of its fp16 features.
        self.max_workers = max(1, _MAX_CONCURRENT_FIT_BYTES // (4 * self.features.nbytes))

    def _add_reply_features(self, reply_features: ReplyFeatures) -> None:
        """Add the stance that replies inherit to the zero-shot scores, and their features to the head's inputs."""
        if self.zero_shot_model:
            offsets = reply_features.compute_score_offsets(self.hypothesis_encoder, self.zero_shot_model, self.features)
            self.zero_shot_scores = self.zero_shot_scores + offsets
        if len(reply_features.row_indices) >= _MIN_REPLY_FRACTION * len(self.features):
            reply_mean = reply_features.concatenate().mean(0, dtype=np.float32)
            self.reply_arrays = {REPLY_MEAN_KEY: reply_mean}
            self.features = append_reply_features(self.features, reply_features, reply_mean)

    def fit(self, request: FitRequest) -> FitResult:
        """Fit the linear head for every checkpoint."""
        posts = self.task.posts
        split = request.split
        label_count = len(self.task.labels)
        if not len(split.train_indices):
            empty_head = {"slopes": np.zeros((1, 0, label_count)), "bias": np.zeros((1, label_count))}
            return FitResult(
                [np.zeros((0, label_count))] * (request.last_checkpoint_index + 1),
                {request.last_checkpoint_index: Weights(empty_head)},
            )
        indices_by_target = group_indices_by_value(posts.targets[index] for index in split.train_indices)
        targets = sorted(indices_by_target, key=lambda target: -len(indices_by_target[target]))
        row_indices = split.train_indices[np.concatenate([indices_by_target[target] for target in targets])]
        train_features = self.features[row_indices].reshape(len(row_indices), -1).astype(np.float32)
        mean, scale = self._fit_standardization(train_features)
        train_features -= mean
        train_features *= scale

        sample_weights = compute_row_weights(posts, row_indices, self.settings.balance)
        one_hot_labels = np.eye(label_count)[posts.labels[row_indices]]
        if self.zero_shot_scores is None:
            intercept = np.average(one_hot_labels, 0, sample_weights)
            residuals = one_hot_labels - intercept
        else:
            intercept = np.zeros(label_count)
            residuals = one_hot_labels - self.zero_shot_scores[row_indices]
        # All values of `l2` are solved together, since reading the features dominates the cost.
        regression_targets = np.tile(residuals, len(self.l2_values)).astype(np.float32)
        penalties = (np.repeat(self.l2_values, label_count) / sample_weights[:, None]).astype(np.float32)
        target_row_counts = [len(indices_by_target[target]) for target in targets]
        # Per-target coefficients do not transfer to unseen targets.
        separate_target_count = 0 if self.task.training_settings.cv.unseen_targets else MAX_SEPARATE_TARGETS
        solution = solve_ridge(
            train_features, regression_targets, penalties, target_row_counts, separate_target_count, _BIAS_VARIANCE
        )

        result = FitResult()
        validation_targets = posts.select_rows(split.validation_indices).targets
        no_stance_mask = np.array(self.task.labels.no_stance_mask)
        for checkpoint_index, (l2_index, shift) in enumerate(
            self.hyperparameter_grid[: request.last_checkpoint_index + 1]
        ):
            column_slice = slice(label_count * l2_index, label_count * (l2_index + 1))
            coefficients = solution.coefficients[..., column_slice] * scale[:, None]
            bias = solution.bias[:, column_slice] + intercept
            arrays = {
                "mean": mean,
                "slopes": LOGIT_SCALE * coefficients,
                "bias": LOGIT_SCALE * bias + shift * no_stance_mask,
                **self.reply_arrays,
            }
            weights = Weights(arrays, targets)
            validation_logits = compute_head_logits(
                weights, self.features[split.validation_indices], validation_targets
            )
            if self.zero_shot_scores is not None:
                validation_logits = validation_logits + LOGIT_SCALE * self.zero_shot_scores[split.validation_indices]
            result.weights[checkpoint_index] = weights
            result.validation_logits.append(validation_logits)
        return result

    def _fit_standardization(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features' means, and the scales that give a row a squared norm of about 0.5."""
        variance = features.var(0)
        general_head = self.zero_shot_model.head if self.zero_shot_model else None
        # The stored array `spread` holds the standard deviations.
        prior_variance = np.resize(general_head["spread"], len(variance)) ** 2 if general_head else np.median(variance)
        sum_of_squares = len(features) * variance + _PRIOR_VARIANCE_ROW_COUNT * prior_variance
        pooled_variance = sum_of_squares / (len(features) + _PRIOR_VARIANCE_ROW_COUNT)
        return features.mean(0), 1 / ((np.sqrt(pooled_variance) + 1e-4) * (2 * features.shape[1]) ** 0.5)

    def create_predictor(self, fold_weights: FoldWeights) -> FrozenPredictor:
        """Return a predictor with `fold_weights`."""
        return FrozenPredictor(fold_weights, self.task.labels, self.hypothesis_encoder, self.zero_shot_model)
