"""Prediction with a linear head on a frozen encoder's features, added to the zero-shot scores if there are any."""

from collections.abc import Sequence

import numpy as np

from stancelab.core.posts import Posts, group_indices_by_value
from stancelab.core.predictor import JOINT_MODEL_KEY, Weights
from stancelab.models.entailment.predictor import EntailmentPredictor
from stancelab.models.entailment.replies import ReplyFeatures, append_reply_features
from stancelab.models.entailment.zero_shot import LOGIT_SCALE

# The stored array of a head that was trained on the features of replies too: their mean.
REPLY_MEAN_KEY = "reply_mean"


def _get_target_coefficients(weights: Weights, target_index: int) -> np.ndarray:
    coefficients = weights.arrays["slopes"]
    target_coefficients: np.ndarray = coefficients[min(target_index, len(coefficients) - 1)]
    return target_coefficients


def compute_head_logits(weights: Weights, features: np.ndarray, targets: Sequence[str]) -> np.ndarray:
    """Return the (posts, labels) logits of the linear head, which are zero if it had no training rows.

    The stored arrays `slopes` (the coefficients) and `bias` have one row for each leading training target, and a last
    row for all other targets.
    """
    bias = weights.arrays["bias"]
    target_to_index = {target: index for index, target in enumerate(weights.words)}
    logits = np.zeros((len(targets), bias.shape[1]))
    if not target_to_index:
        return logits
    for target, row_indices in group_indices_by_value(targets).items():
        target_index = target_to_index.get(target, -1)
        target_coefficients = _get_target_coefficients(weights, target_index)
        centered_features = features[row_indices].reshape(len(row_indices), -1).astype(float) - weights.arrays["mean"]
        logits[row_indices] = centered_features @ target_coefficients + bias[target_index]
    return logits


class FrozenPredictor(EntailmentPredictor):
    """A predictor that averages the folds' linear heads, over one encoder pass."""

    kind = "frozen"

    @property
    def _reply_mean(self) -> np.ndarray | None:
        """The mean that centers the reply features, which all folds share, or None if the heads don't take them."""
        return self.fold_weights[JOINT_MODEL_KEY][0].arrays.get(REPLY_MEAN_KEY)

    @property
    def uses_context(self) -> bool:
        """Return whether the heads or the zero-shot scores depend on the context of a reply."""
        return self._reply_mean is not None or super().uses_context

    def get_coefficients(self, target: str) -> np.ndarray:
        """Return the (hypotheses, features, labels) derivatives of the logits' linear terms for `target`."""
        coefficients = super().get_coefficients(target)
        fold_weights = self.fold_weights[JOINT_MODEL_KEY]
        for weights in fold_weights:
            if weights.words:
                target_index = weights.words.index(target) if target in weights.words else -1
                head_coefficients = _get_target_coefficients(weights, target_index).reshape(-1, *coefficients.shape[1:])
                # Any further rows are those of the reply features.
                coefficients += head_coefficients[: len(coefficients)] / len(fold_weights)
        return coefficients

    def compute_logits_from_features(self, model_key: str, features: np.ndarray, posts: Posts) -> np.ndarray:
        """Return the (posts, labels) logits for the encoder's `features` of `posts`."""
        encoder = self.hypothesis_encoder
        reply_features = ReplyFeatures.from_posts(posts, encoder) if self.uses_context else None
        head_features = features
        if self._reply_mean is not None:
            head_features = append_reply_features(features, reply_features, self._reply_mean)
        fold_logits = [
            compute_head_logits(weights, head_features, posts.targets) for weights in self.fold_weights[model_key]
        ]
        logits: np.ndarray = np.mean(fold_logits, 0)
        if self.zero_shot_model:
            logits = logits + LOGIT_SCALE * self.zero_shot_model.compute_regression_outputs(encoder, features)
            if reply_features:
                logits += LOGIT_SCALE * reply_features.compute_score_offsets(encoder, self.zero_shot_model, features)
        return logits
