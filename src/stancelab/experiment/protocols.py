"""Runs `evaluation=leave_one_target_out` and `evaluation=cross_target`: a run for each target split, then their scores.

Each split is an ordinary run with held-out test targets, so it selects its own checkpoint without them. Until all have
finished, their directories are in the job's fit cache, from which an interrupted job resumes.
"""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stancelab.configuration.schema import Settings
from stancelab.core.learner import EpochMetrics
from stancelab.core.posts import Posts, group_indices_by_value, normalize_target
from stancelab.core.predictions import Predictions
from stancelab.core.records import LearningCurve
from stancelab.core.task import Split
from stancelab.datasets.corpus import Corpus, match_targets
from stancelab.datasets.loading import RawCorpus, get_corpus_name, prepare_corpus
from stancelab.datasets.target_splits import TargetSplit
from stancelab.errors import StanceError
from stancelab.evaluation.cross_target import score_cross_target
from stancelab.evaluation.metrics import Scores, score_predictions
from stancelab.experiment.loggers import Tracker, open_tracker
from stancelab.experiment.pipeline import EvaluationResult
from stancelab.experiment.records import RunConfig, RunDetails, RunMetrics, TargetSplitRecord
from stancelab.experiment.run_directory import (
    SPLIT_RUNS_DIRECTORY_NAME,
    finish_run,
    get_fit_cache_directory,
    lock_run_directory,
    read_run_details,
    register_outputs,
)
from stancelab.experiment.runner import build_corpus_record, run_experiment, write_predictions
from stancelab.utils.console import log
from stancelab.utils.hashing import hash_json

_MAX_DIRECTORY_NAME_LENGTH = 50


class _SplitTracker(Tracker):
    """A tracker that passes one split's epochs to the job's tracker, with the split's name in place of a target."""

    def __init__(self, job_tracker: Tracker, split_name: str) -> None:
        super().__init__(job_tracker.settings)
        self._job_tracker = job_tracker
        self._split_name = split_name

    def log_epoch(self, model_name: str, split: Split, epoch_metrics: EpochMetrics) -> None:
        """Log one epoch in the job's tracker."""
        self._job_tracker.log_epoch(model_name, replace(split, target=self._split_name), epoch_metrics)

    def log_saved_curves(self, curves: Sequence[LearningCurve]) -> None:
        """Log the epochs of a split that finished before the job was interrupted."""
        empty_indices = np.empty(0, int)
        for curve in curves:
            for epoch_metrics in curve.history:
                self.log_epoch(
                    curve.member_name, Split(curve.target, curve.fold, empty_indices, empty_indices, 0), epoch_metrics
                )


@dataclass(frozen=True)
class _SplitRun:
    """The finished run of one split."""

    split: TargetSplit
    directory_name: str
    metrics: RunMetrics
    curves: list[LearningCurve]
    # Under `test`, and `test_refit` with `cv.compare_refit`.
    predictions: dict[str, Predictions]

    def to_record(self) -> TargetSplitRecord:
        """Return the split's entry in the job's metrics.json."""
        return TargetSplitRecord(
            directory=f"{SPLIT_RUNS_DIRECTORY_NAME}/{self.directory_name}",
            source=self.split.source,
            test_targets=self.split.test_targets,
            data=self.metrics.data,
            cv=self.metrics.cv,
            dev=self.metrics.dev,
            members=self.metrics.members,
        )


def _get_split_settings(settings: Settings, split: TargetSplit) -> Settings:
    target_overrides = {"train_targets": split.train_targets, "test_targets": split.test_targets}
    return settings.model_copy(
        update={
            "evaluation": None,
            "data": settings.data.model_copy(update=target_overrides),
            "cv": settings.cv.model_copy(update={"unseen_targets": True}),
        }
    )


def _restore_test_predictions(details: RunDetails, corpus: Corpus) -> dict[str, Predictions]:
    """Return a run's saved test predictions, on the posts of `corpus`, whose texts are not yet cleaned."""
    return {
        name: Predictions(corpus.test, record.restore_probabilities(len(corpus.labels)), corpus.labels)
        for name, record in details.predictions_by_split.items()
        if name.startswith("test")
    }


def _run_split(
    settings: Settings,
    raw_corpus: RawCorpus,
    split: TargetSplit,
    directory: Path,
    job_tracker: Tracker,
    fingerprint: str,
) -> _SplitRun:
    """Train and test the model of `split` in `directory`, unless it has already finished there."""
    split_settings = _get_split_settings(settings, split)
    corpus = prepare_corpus(raw_corpus, split_settings.data, split_settings.seed, split_settings.cv)
    config = RunConfig(fingerprint=fingerprint, overrides=[], settings=split_settings.model_dump(mode="json"))
    tracker = _SplitTracker(job_tracker, split.name)
    with lock_run_directory(directory, config) as saved_metrics:
        metrics = saved_metrics or run_experiment(split_settings, corpus, directory, fingerprint, nullcontext(tracker))
    details = read_run_details(directory)
    if saved_metrics:
        log.info("Already finished: %s", split.name)
        tracker.log_saved_curves(details.curves)
    curves = [curve.model_copy(update={"target": split.name}) for curve in details.curves]
    return _SplitRun(split, directory.name, metrics, curves, _restore_test_predictions(details, corpus))


@dataclass(frozen=True)
class _PooledPredictions:
    """The test predictions of all splits, with each row's source target under `cross_target`."""

    predictions: Predictions
    sources: list[str] | None

    def compute_scores(self, metric: str) -> Scores:
        """Score the rows that have a label and a prediction."""
        is_scorable = self.predictions.get_scorable_mask()
        scorable_predictions = self.predictions.filter_rows(is_scorable)
        if self.sources is None:
            return score_predictions(scorable_predictions, metric)
        sources = [self.sources[row_index] for row_index in np.flatnonzero(is_scorable)]
        return score_cross_target(scorable_predictions, sources, metric)


def _list_row_keys(posts: Posts) -> list[tuple[str, str, str]]:
    return list(zip(posts.ids, map(normalize_target, posts.targets), posts.texts, strict=True))


def _find_file_row_indices(posts: Posts, posts_in_file_order: Posts) -> list[int]:
    """Return each post's index in `posts_in_file_order`. Rows with equal IDs, targets and texts match in order."""
    indices_by_key = group_indices_by_value(_list_row_keys(posts_in_file_order))
    index_iterator_by_key = {key: iter(indices) for key, indices in indices_by_key.items()}
    return [next(index_iterator_by_key[key]) for key in _list_row_keys(posts)]


def _pool_predictions(
    split_prediction_pairs: Sequence[tuple[TargetSplit, Predictions]], posts_in_file_order: Posts
) -> _PooledPredictions:
    """Concatenate the splits' predictions: by source, or else in the order of the rows in `posts_in_file_order`."""
    posts = sum((predictions.posts for _, predictions in split_prediction_pairs), Posts())
    probabilities = np.concatenate([predictions.probabilities for _, predictions in split_prediction_pairs])
    labels = split_prediction_pairs[0][1].labels
    sources = [
        split.source
        for split, predictions in split_prediction_pairs
        if split.source
        for _ in range(len(predictions.posts))
    ]
    if sources:
        return _PooledPredictions(Predictions(posts, probabilities, labels), sources)
    sorted_indices = np.argsort(_find_file_row_indices(posts, posts_in_file_order))
    return _PooledPredictions(
        Predictions(posts.select_rows(sorted_indices), probabilities[sorted_indices], labels), None
    )


def _get_baseline_predictions(run: _SplitRun) -> Predictions:
    """Return the majority baseline's predictions. It predicts one label for all targets that it was not trained on."""
    assert run.metrics.baseline_test is not None
    predictions = run.predictions["test"].select_scorable_rows()
    probabilities = np.zeros_like(predictions.probabilities)
    probabilities[:, np.sum(run.metrics.baseline_test["confusion"], 0).argmax()] = 1
    return replace(predictions, probabilities=probabilities)


def _select_job_corpus(corpus: Corpus, settings: Settings) -> Corpus:
    """Return the rows that any split may use, for the job's data statistics."""
    data_settings = settings.data
    train_targets = data_settings.train_targets
    if train_targets and not len(corpus.test):
        train_targets = [*train_targets, *data_settings.test_targets] if data_settings.test_targets else None
    corpus = replace(
        corpus.filter_test_rows(match_targets(corpus.test, data_settings.test_targets)),
        train=corpus.train.filter_rows(match_targets(corpus.train, train_targets)),
        dev=corpus.dev.filter_rows(match_targets(corpus.dev, data_settings.train_targets)),
    ).clean_splits()
    return corpus if data_settings.shots is None else corpus.sample_shots(data_settings.shots, settings.seed)


def _combine_runs(
    settings: Settings, raw_corpus: RawCorpus, runs: Sequence[_SplitRun], fingerprint: str
) -> tuple[RunMetrics, EvaluationResult, list[str] | None]:
    """Return the job's metrics, its predictions and curves, and each test row's source under `cross_target`.

    The job has no validation score: one split validates on the targets that another one is tested on.
    """
    corpus = raw_corpus.corpus
    posts_in_file_order = corpus.test if len(corpus.test) else corpus.train
    pooled_by_name = {
        name: _pool_predictions([(run.split, run.predictions[name]) for run in runs], posts_in_file_order)
        for name in runs[0].predictions
    }
    scores: dict[str, Any] = {
        name: pooled_predictions.compute_scores(settings.metric) for name, pooled_predictions in pooled_by_name.items()
    }
    if failed_count := sum(run.metrics.scores_by_split["test"].get("failed_rows", 0) for run in runs):
        scores["test"]["failed_rows"] = failed_count
    if all(run.metrics.baseline_test for run in runs):
        baseline = _pool_predictions([(run.split, _get_baseline_predictions(run)) for run in runs], posts_in_file_order)
        scores["baseline_test"] = baseline.compute_scores(settings.metric)

    pooled_test_predictions = pooled_by_name["test"]
    corpus_record = build_corpus_record(_select_job_corpus(corpus, settings), settings.data.shots)
    test_hash = hash_json([[run.split.source, run.metrics.data.test_hash] for run in runs])
    member_by_name = {member.name: member for run in runs for member in run.metrics.members}
    # These fields differ by split, so the job's members have no value for them.
    cleared_fit_fields: dict[str, Any] = {"weight": None, "best_checkpoint": {}, "score_by_checkpoint": []}
    first_metrics = runs[0].metrics
    metrics = RunMetrics(
        name=settings.name,
        seed=settings.seed,
        evaluation=settings.evaluation,
        metric=settings.metric,
        label_names=first_metrics.label_names,
        cv=None,
        dev=None,
        **scores,
        members=[member.model_copy(update=cleared_fit_fields) for member in member_by_name.values()],
        fit_seconds=sum(run.metrics.fit_seconds for run in runs),
        train_seconds=sum(run.metrics.train_seconds or 0 for run in runs),
        data=corpus_record.model_copy(
            update={"name": get_corpus_name(raw_corpus, settings.data), "test_hash": test_hash}
        ),
        target_splits=[run.to_record() for run in runs],
        versions=first_metrics.versions,
        hardware=first_metrics.hardware,
        fingerprint=fingerprint,
    )
    predictions = {name: pooled_predictions.predictions for name, pooled_predictions in pooled_by_name.items()}
    curves = [curve for run in runs for curve in run.curves]
    return metrics, EvaluationResult(metrics, predictions, curves), pooled_test_predictions.sources


def run_protocol(
    settings: Settings,
    raw_corpus: RawCorpus,
    splits: Sequence[TargetSplit],
    run_directory: Path,
    fingerprint: str,
    sweep_name: str | None,
) -> RunMetrics:
    """Run all `splits`, write the job to the locked `run_directory`, and return its metrics."""
    split_runs_directory = get_fit_cache_directory(run_directory, fingerprint) / SPLIT_RUNS_DIRECTORY_NAME
    with open_tracker(settings, run_directory, sweep_name) as tracker:
        runs = []
        for split_number, split in enumerate(splits, 1):
            log.info("Model %d of %d: %s", split_number, len(splits), split.name)
            directory_name = re.sub(r"\W+", "-", f"{split_number} {split.name}")[:_MAX_DIRECTORY_NAME_LENGTH].strip("-")
            directory = split_runs_directory / directory_name
            split_fingerprint = hash_json([fingerprint, split.name])
            try:
                runs.append(_run_split(settings, raw_corpus, split, directory, tracker, split_fingerprint))
            except StanceError as error:
                raise StanceError(
                    f"In the split {split.name!r} of evaluation={settings.evaluation}: {error}"
                ) from error
            if not runs[-1].metrics.test:
                raise StanceError(f"In the split {split.name!r}, no labelled test row got a prediction.")
        metrics, result, sources = _combine_runs(settings, raw_corpus, runs, fingerprint)
        write_predictions(run_directory, result, sources)
        tracker.log_result(result)
    register_outputs(run_directory, [SPLIT_RUNS_DIRECTORY_NAME])
    split_runs_directory.rename(run_directory / SPLIT_RUNS_DIRECTORY_NAME)
    finish_run(run_directory, metrics)
    return metrics
