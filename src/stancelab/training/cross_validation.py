"""Cross-validation and checkpoint selection for one learner of any model kind."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from stancelab.core.learner import BaseLearner, FitRequest, FitResult
from stancelab.core.predictor import BasePredictor, FoldWeights, Weights
from stancelab.core.records import LearningCurve, MemberRecord
from stancelab.core.task import TRAIN_ONLY_FOLD, Split, Task
from stancelab.errors import StanceError
from stancelab.evaluation.metrics import compute_confusion_matrix, compute_metric
from stancelab.training.executor import TrainingContext, run_fits

# The memory budget for holding every checkpoint until one is selected. Larger models are retrained up to that one.
_CHECKPOINT_BUDGET_BYTES = 700 * 2**20


@dataclass
class CrossValidationResult:
    """A learner with its out-of-fold logits and its weights at the selected checkpoint."""

    learner: BaseLearner[Any]
    # (posts, labels), each row from the model of the fold that held it out.
    validation_logits: np.ndarray
    fold_weights: FoldWeights
    # From training on all rows.
    refit_weights: FoldWeights
    fit_seconds: float
    record: MemberRecord
    curves: list[LearningCurve]

    def create_predictor(self, refit: bool) -> BasePredictor:
        """Return a predictor with the refit weights if `refit` or if they are the only ones, else the fold weights."""
        use_refit = self.refit_weights and (refit or not self.fold_weights)
        return self.learner.create_predictor(self.refit_weights if use_refit else self.fold_weights)


def _score_checkpoints(task: Task, logits: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
    """Return each checkpoint's score on the rows in `row_mask`. `logits` is (checkpoints, posts, labels)."""
    y_true = task.posts.labels[row_mask]
    confusion_matrices = [
        compute_confusion_matrix(y_true, checkpoint_logits[row_mask].argmax(1), task.labels)
        for checkpoint_logits in logits
    ]
    return compute_metric(task.training_settings.metric, np.stack(confusion_matrices), task.labels)


def _select_logits_by_other_folds(task: Task, logits: np.ndarray) -> np.ndarray:
    """Return each fold's logits at the checkpoint that is best on the other folds, which avoids selection bias."""
    selected_logits = np.empty_like(logits[0])
    for fold in np.unique(task.fold_indices):
        is_in_fold = task.fold_indices == fold
        best_checkpoint_index = int(np.argmax(_score_checkpoints(task, logits, ~is_in_fold)))
        selected_logits[is_in_fold] = logits[best_checkpoint_index, is_in_fold]
    return selected_logits


def _rescale_checkpoints(logits: np.ndarray, reference_index: int) -> np.ndarray:
    """Give each checkpoint's logits the standard deviation of the reference's, so that one temperature suits all."""
    std = (logits - logits.mean(-1, keepdims=True)).std((1, 2), keepdims=True) + 1e-12
    scaled_logits: np.ndarray = logits * std[reference_index] / std
    return scaled_logits


def _get_checkpoint_weights(splits: list[Split], results: list[FitResult], checkpoint_index: int) -> dict[str, Weights]:
    """Return the weights at `checkpoint_index` by split name, for the results that retained that checkpoint."""
    return {
        split.name: result.weights[checkpoint_index]
        for split, result in zip(splits, results, strict=True)
        if checkpoint_index in result.weights
    }


def _group_weights_by_target(splits: list[Split], weights_by_split: dict[str, Weights]) -> FoldWeights:
    weights_by_target: FoldWeights = {}
    for split in splits:
        weights_by_target.setdefault(split.target, []).append(weights_by_split[split.name])
    return weights_by_target


def _get_learning_curves(member_name: str, splits: list[Split], results: list[FitResult]) -> list[LearningCurve]:
    return [
        LearningCurve(member_name=member_name, target=split.target, fold=split.fold, history=result.history)
        for split, result in zip(splits, results, strict=True)
        if result.history
    ]


def cross_validate(learner: BaseLearner[Any], context: TrainingContext) -> CrossValidationResult:
    """Fit every fold, select one checkpoint for all targets, and train the final weights at that checkpoint.

    Raises:
        StanceError: If a target has too few distinct texts to leave training rows in each fold.
    """
    task = learner.task
    cv_settings = task.training_settings.cv
    last_checkpoint_index = len(learner.checkpoints) - 1
    start_time = time.perf_counter()
    fold_splits = task.create_fold_splits(learner.is_joint)
    if small_target := next((split.target for split in fold_splits if not len(split.train_indices)), None):
        raise StanceError(f"The target {small_target!r} has too few distinct texts for folds. Set model.joint=true.")
    # With a dev set, the model of the single fold is already trained on every training row.
    can_refit = not task.has_dev
    is_final_refit = can_refit and (cv_settings.final == "refit" or learner.settings.always_refit or not fold_splits)
    final_fold_splits = [] if is_final_refit else fold_splits
    refit_splits = (
        task.create_refit_splits(learner.is_joint)
        if is_final_refit or (can_refit and cv_settings.compare_refit)
        else []
    )

    selects_checkpoint = cv_settings.select and learner.can_stop_early and len(fold_splits) > 0
    max_checkpoint_bytes = 0
    if selects_checkpoint and final_fold_splits:
        max_checkpoint_bytes = _CHECKPOINT_BUDGET_BYTES // (len(fold_splits) * len(learner.checkpoints))
    fold_requests = [FitRequest(split, last_checkpoint_index, max_checkpoint_bytes) for split in fold_splits]
    fold_results = run_fits(learner, fold_requests, context)
    logits = np.zeros((len(learner.checkpoints), len(task.posts), len(task.labels)), np.float32)
    for split, result in zip(fold_splits, fold_results, strict=True):
        logits[:, split.validation_indices] = result.validation_logits
    scores = _score_checkpoints(task, logits, task.fold_indices != TRAIN_ONLY_FOLD)
    best_checkpoint_index = int(np.argmax(scores)) if selects_checkpoint else last_checkpoint_index
    record = MemberRecord(
        name=learner.settings.name,
        kind=learner.settings.kind,
        is_joint=learner.is_joint,
        best_checkpoint={learner.checkpoint_name: learner.checkpoints[best_checkpoint_index]}
        if last_checkpoint_index
        else {},
        score_by_checkpoint=scores.tolist() if fold_splits else [],
        **learner.metadata,
    )
    curves = _get_learning_curves(learner.settings.name, fold_splits, fold_results)

    weights_by_split = _get_checkpoint_weights(fold_splits, fold_results, best_checkpoint_index)
    del fold_results  # Frees the other checkpoints before the final fits.
    missing_splits = [split for split in [*final_fold_splits, *refit_splits] if split.name not in weights_by_split]
    final_requests = [FitRequest(split, best_checkpoint_index) for split in missing_splits]
    final_results = run_fits(learner, final_requests, context.without_epoch_callback())
    weights_by_split |= _get_checkpoint_weights(missing_splits, final_results, best_checkpoint_index)
    if selects_checkpoint and task.has_folds:
        validation_logits = _select_logits_by_other_folds(task, _rescale_checkpoints(logits, best_checkpoint_index))
    else:
        validation_logits = logits[best_checkpoint_index]
    fold_weights = _group_weights_by_target(final_fold_splits, weights_by_split)
    refit_weights = _group_weights_by_target(refit_splits, weights_by_split)
    fit_seconds = time.perf_counter() - start_time
    return CrossValidationResult(learner, validation_logits, fold_weights, refit_weights, fit_seconds, record, curves)
