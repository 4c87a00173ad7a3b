"""Training of the majority baseline."""

import numpy as np

from stancelab.core.learner import BaseLearner, FitRequest, FitResult
from stancelab.core.posts import group_indices_by_value
from stancelab.core.predictor import JOINT_MODEL_KEY, FoldWeights, Weights
from stancelab.models.majority.predictor import MajorityPredictor
from stancelab.models.majority.settings import MajoritySettings


class MajorityLearner(BaseLearner[MajoritySettings]):
    """A learner that counts the training labels of each target."""

    max_workers = 1

    def fit(self, request: FitRequest) -> FitResult:
        """Count the labels of each target, and of all targets together."""
        train_posts = self.task.posts.select_rows(request.split.train_indices)
        validation_posts = self.task.posts.select_rows(request.split.validation_indices)
        indices_by_target = group_indices_by_value(train_posts.targets)
        label_groups = [train_posts.labels[indices] for indices in indices_by_target.values()]
        label_groups.append(train_posts.labels)
        label_counts = np.stack([np.bincount(labels, minlength=len(self.task.labels)) for labels in label_groups])
        weights = Weights({"counts": label_counts}, list(indices_by_target))
        validation_logits = self.create_predictor({JOINT_MODEL_KEY: [weights]}).compute_logits(validation_posts)
        return FitResult([validation_logits], {0: weights})

    def create_predictor(self, fold_weights: FoldWeights) -> MajorityPredictor:
        """Return a predictor with `fold_weights`."""
        return MajorityPredictor(fold_weights, self.task.labels)
