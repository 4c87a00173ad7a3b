"""Trains a model on a corpus and scores it. The test set is not predicted until the model is final."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stancelab import __version__
from stancelab.configuration.compose import load_model_settings
from stancelab.configuration.schema import Settings
from stancelab.core.labels import UNLABELLED
from stancelab.core.posts import Posts
from stancelab.core.predictions import FailureCause, PredictionFailure, Predictions
from stancelab.core.predictor import warn_context_is_ignored
from stancelab.core.records import LearningCurve, MemberRecord
from stancelab.core.registry import BASELINE_MODEL_NAME, get_learner_class
from stancelab.core.task import TRAIN_ONLY_FOLD, Task
from stancelab.datasets.corpus import Corpus
from stancelab.datasets.splits import make_task
from stancelab.errors import StanceError, format_list
from stancelab.evaluation.metrics import Scores, compute_scores, score_predictions
from stancelab.experiment.records import TrainingMetrics
from stancelab.inference.failures import report_failures
from stancelab.inference.manifest import Provenance
from stancelab.inference.stance_model import StanceModel
from stancelab.training.cross_validation import cross_validate
from stancelab.training.ensemble import TrainedEnsemble, needs_labels, select_members, train_model
from stancelab.training.executor import TrainingContext
from stancelab.utils.console import log


@dataclass
class EvaluationResult:
    """A run's scores, predictions and learning curves."""

    metrics: TrainingMetrics
    # By split: `cv` or `dev`, `test` and `test_refit`.
    predictions: dict[str, Predictions]
    curves: list[LearningCurve]


@dataclass
class ExperimentResult(EvaluationResult):
    """A trained model with its evaluation."""

    model: StanceModel


def train_and_evaluate(
    settings: Settings, corpus: Corpus, context: TrainingContext | None = None, run_directory: Path | None = None
) -> ExperimentResult:
    """Train the model of `settings` on `corpus`, and score it and the baseline on the validation and test rows."""
    if settings.trainer.accelerator != "cpu":
        from stancelab.utils.devices import resolve_device

        resolve_device(settings.trainer.accelerator)
    task = make_task(corpus, settings, run_directory)
    test_posts = corpus.test if settings.score_test else Posts()
    _require_known_targets(settings, task, test_posts)
    start_time = time.perf_counter()
    ensemble = train_model(settings.model, task, context or TrainingContext())
    predictions, scores = _score_validation_rows(ensemble, settings.metric)
    model = _build_final_model(ensemble, settings, corpus, scores)
    if not model.uses_context and (task.posts.has_context or test_posts.has_context):
        warn_context_is_ignored(settings.model.name)
    train_seconds = time.perf_counter() - start_time

    test_models = {"test": model} if len(test_posts) else {}
    if len(test_posts) and settings.cv.compare_refit:
        test_models["test_refit"] = ensemble.build_model(refit=True)
    for split, test_model in test_models.items():
        predictions[split] = _predict_test_set(test_model, test_posts, corpus.language)
        if len(predictions[split].select_scorable_rows().posts):
            scores[split] = _score_predicted_rows(predictions[split], settings.metric, split)
    test_predictions = predictions["test"] if "test" in scores else None
    # metrics.json has these keys only where they apply.
    optional_metrics: dict[str, Any] = _score_baseline(task, test_predictions)
    if test_predictions:
        optional_metrics["test_subsets"] = _score_subsets(test_predictions, corpus, settings.metric)
    metrics = TrainingMetrics(
        metric=settings.metric,
        label_names=list(task.labels.names),
        language=task.language,
        members=ensemble.get_member_records(),
        fit_seconds=sum(member.fit_seconds for member in ensemble.members),
        train_seconds=train_seconds,
        **{"cv": None, "dev": None, "test": None, **scores, **optional_metrics},
    )
    for predictor in model.predictors:
        predictor.disable_feature_cache()
    curves = []
    for member in ensemble.members:
        curves += member.curves
    return ExperimentResult(metrics, predictions, curves, model)


def _predict_test_set(model: StanceModel, test_posts: Posts, explicit_language: str | None) -> Predictions:
    """Predict the test rows. A labelled one is predicted in any language, so all models score the same rows."""
    predictions = model.copy_without_language_check().predict_posts(test_posts)
    failures = dict(predictions.failures)
    prepared_posts = model.prepare_posts(test_posts)
    unreadable_count = 0
    for row_index, (text, target) in enumerate(zip(prepared_posts.texts, prepared_posts.targets, strict=True)):
        unreadable_language = model.find_unreadable_language(text, target) if explicit_language is None else None
        if not unreadable_language:
            continue
        if test_posts.labels[row_index] == UNLABELLED:
            predictions.probabilities[row_index] = np.nan
            failures[row_index] = PredictionFailure(FailureCause.LANGUAGE, unreadable_language)
        else:
            unreadable_count += 1
    if unreadable_count:
        log.warning(
            "%s labelled test row(s) are in a language that the model cannot read, and are scored too.",
            f"{unreadable_count:,}",
        )
    report_failures(predictions.probabilities, failures, "data.language")
    return replace(predictions, failures=failures)


def _score_predicted_rows(predictions: Predictions, metric: str, split: str) -> Scores:
    """Score the labelled rows that have a prediction, and count the others as `failed_rows`."""
    scorable_predictions = predictions.select_scorable_rows()
    scores = score_predictions(scorable_predictions, metric)
    labelled_count = int(np.sum((predictions.posts.labels != UNLABELLED) & predictions.posts.has_text()))
    failed_count = labelled_count - len(scorable_predictions.posts)
    if failed_count:
        log.warning("The %s score excludes %s row(s) that have no prediction.", split, f"{failed_count:,}")
        scores["failed_rows"] = failed_count
    return scores


def _score_validation_rows(ensemble: TrainedEnsemble, metric: str) -> tuple[dict[str, Predictions], dict[str, Scores]]:
    """Return the out-of-fold predictions and their scores, under `cv` or `dev`. Both are empty without such rows."""
    task = ensemble.task
    if not (task.has_dev or task.has_folds):
        return {}, {}
    split = "dev" if task.has_dev else "cv"
    all_predictions = Predictions(task.posts, ensemble.out_of_fold_probabilities, task.labels)
    predictions = all_predictions.filter_rows(task.fold_indices != TRAIN_ONLY_FOLD)
    scores = _score_predicted_rows(predictions, metric, split)
    if task.has_folds:
        predictions_by_fold = [
            all_predictions.filter_rows(task.fold_indices == fold).select_scorable_rows()
            for fold in np.unique(task.fold_indices)
        ]
        scores["by_fold"] = [score_predictions(fold, metric)[metric] for fold in predictions_by_fold if len(fold.posts)]
    return {split: predictions}, {split: scores}


def _score_subsets(test_predictions: Predictions, corpus: Corpus, metric: str) -> dict[str, Scores]:
    """Return the scores of each named subset of the test set that has scorable rows."""
    subsets = {
        name: test_predictions.filter_rows(mask).select_scorable_rows()
        for name, mask in corpus.test_subset_masks.items()
    }
    return {name: score_predictions(subset, metric) for name, subset in subsets.items() if len(subset.posts)}


def _build_final_model(
    ensemble: TrainedEnsemble, settings: Settings, corpus: Corpus, validation_scores: dict[str, Scores]
) -> StanceModel:
    """Return the model that `cv.final` selects, with its scores and provenance."""
    task = ensemble.task
    members = [
        record.model_dump(exclude={"score_by_checkpoint"}, exclude_unset=True)
        for record in ensemble.get_member_records()
    ]
    provenance = Provenance(
        name=settings.name,
        stancelab_version=__version__,
        seed=settings.seed,
        metric=settings.metric,
        training_row_count=len(task.train_posts),
        fold_count=len(set(task.fold_indices.tolist())) if task.has_folds else 0,
        settings=settings.model.model_dump(mode="json"),
        members=list(map(MemberRecord.model_validate, members)),
    )
    return replace(
        ensemble.build_model(settings.cv.final == "refit"),
        metrics={"cv": None, **validation_scores},
        column_hints=corpus.column_hints,
        target_aliases=corpus.target_aliases,
        provenance=provenance,
    )


def _score_baseline(task: Task, test_predictions: Predictions | None) -> dict[str, Scores]:
    """Return the validation and test scores of always predicting a target's most frequent training label."""
    if not len(task.train_posts):
        return {}
    settings = load_model_settings(BASELINE_MODEL_NAME, {})
    baseline = cross_validate(get_learner_class(settings.kind)(settings, task), TrainingContext())
    metric = task.training_settings.metric
    scores = {}
    validation_mask = task.fold_indices != TRAIN_ONLY_FOLD
    if validation_mask.any():
        predicted_labels = baseline.validation_logits[validation_mask].argmax(1)
        scores["baseline_validation"] = compute_scores(
            task.posts.filter_rows(validation_mask), predicted_labels, task.labels, metric
        )
    if test_predictions:
        test_posts = test_predictions.select_scorable_rows().posts
        predicted_labels = baseline.create_predictor(refit=True).compute_logits(test_posts).argmax(1)
        scores["baseline_test"] = compute_scores(test_posts, predicted_labels, task.labels, metric)
    return scores


def _require_known_targets(settings: Settings, task: Task, test_posts: Posts) -> None:
    """Raise `StanceError` if a supervised model would be scored on a target that it has no training rows for."""
    has_teacher = any(member.get_teacher() for member in settings.model.get_members(task.language))
    training_targets = task.train_posts.targets
    if not training_targets and has_teacher:
        training_targets = task.unlabelled_posts.targets
    known_targets = dict.fromkeys(filter(None, training_targets))
    if settings.cv.unseen_targets or not known_targets:
        return
    posts_by_split = {"dev": task.posts[len(task.train_posts) :], "test": test_posts.filter_rows(test_posts.has_text())}
    for split, posts in posts_by_split.items():
        unseen_targets = [target for target in dict.fromkeys(posts.targets) if target not in known_targets]
        if unseen_targets and any(needs_labels(member, task) for member in select_members(settings.model, task)):
            raise StanceError(
                f"The {split} set has targets with no labelled training rows: {format_list(unseen_targets, 10)}. "
                f"Training has {format_list(known_targets, 10)}. "
                "For unseen targets, add cv.unseen_targets=true, or use experiment=zero_shot."
            )
