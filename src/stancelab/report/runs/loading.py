"""Discovery and loading of finished runs."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts
from stancelab.core.predictions import Predictions
from stancelab.core.records import LearningCurve
from stancelab.errors import StanceError
from stancelab.evaluation.cross_target import score_cross_target
from stancelab.evaluation.metrics import Scores, compute_metric, score_predictions
from stancelab.experiment.records import PredictionsRecord, RunConfig, RunMetrics, TargetSplitRecord
from stancelab.experiment.run_directory import (
    CONFIG_FILE_NAME,
    METRICS_FILE_NAME,
    is_split_run,
    read_run,
    read_run_details,
)
from stancelab.report.model_description import MemberMetadata, is_always_refitted, merge_member_settings
from stancelab.utils.hashing import hash_json


def _to_scorable_predictions(record: PredictionsRecord, labels: LabelSet) -> tuple[Predictions, list[str]]:
    """Return the saved rows that have a gold label, a text and a prediction, and their sources under `cross_target`."""
    # The runs of a sweep have the same texts, so interning stores each text once.
    targets = list(map(sys.intern, record.targets))
    texts = list(map(sys.intern, record.texts))
    contexts = list(map(sys.intern, record.contexts))
    empty_column = [""] * len(texts)
    posts = Posts(record.ids or empty_column, targets, texts, np.array(record.gold_labels, int), empty_column, contexts)
    predictions = Predictions(posts, record.restore_probabilities(len(labels)), labels)
    row_mask = predictions.get_scorable_mask() & np.array(list(map(bool, texts)), bool)
    return predictions.filter_rows(row_mask), list(compress(record.sources or (), row_mask))


@dataclass(frozen=True)
class _RunDetails:
    """The contents of a run's details.json, which is read only on demand."""

    predictions_by_split: dict[str, Predictions]
    sources_by_split: dict[str, list[str]]
    curves: list[LearningCurve]


@dataclass(eq=False)
class Run:
    """A finished training run, read from its directory."""

    directory: Path
    config: RunConfig
    metrics: RunMetrics
    _score_cache: dict[str, Scores] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name = self.metrics.name
        self.seed = self.metrics.seed
        self.metric = self.metrics.metric
        self.version = self.metrics.stancelab_version
        self.labels = LabelSet.from_names(self.metrics.label_names)
        self.evaluation = self.metrics.evaluation
        self.data = self.metrics.data
        self.shots = self.data.shots
        self.settings = self.config.settings
        self.is_test_scored: bool = self.settings["score_test"]
        # "cv", "dev", or "" if the run had too few training rows for cross-validation.
        self.validation_split = next((split for split in ("cv", "dev") if split in self.metrics.scores_by_split), "")

    @cached_property
    def members(self) -> list[MemberMetadata]:
        """The settings and training record of each member of the model."""
        records = [record.to_json_dict() for record in self.metrics.members]
        return merge_member_settings(records, self.settings["model"])

    @property
    def trained_models(self) -> Sequence[RunMetrics | TargetSplitRecord]:
        """The data, validation scores and members of each target split's model, or of the run's only model."""
        return self.metrics.target_splits or [self.metrics]

    @cached_property
    def targets(self) -> list[str]:
        """The distinct targets of all splits."""
        label_counts = self.data.label_counts.values()
        return list(dict.fromkeys(target for counts_by_target in label_counts for target in counts_by_target))

    @cached_property
    def data_source_hash(self) -> str:
        """A hash shared by the runs that sampled their shots from the same rows, and the runs on all those rows."""
        data_settings = self.settings["data"]
        read_keys = ("train_targets", "target", "columns", "labels", "sheet")
        read_settings = {key: data_settings.get(key) for key in read_keys}
        return hash_json([self.data.test_hash, list(self.data.checksum_by_file.values()), read_settings])

    @property
    def final_model_strategy(self) -> str:
        """The value of `cv.final` ("folds" or "refit"), or "" if that setting had no effect."""
        if not self.trained_models[0].cv or all(map(is_always_refitted, self.members)):
            return ""
        return self.settings["cv"]["final"]

    @cached_property
    def _details(self) -> _RunDetails:
        details = read_run_details(self.directory)
        predictions_by_split = {}
        sources_by_split = {}
        for split, record in details.predictions_by_split.items():
            predictions_by_split[split], sources_by_split[split] = _to_scorable_predictions(record, self.labels)
        return _RunDetails(predictions_by_split, sources_by_split, details.curves)

    @property
    def learning_curves(self) -> list[LearningCurve]:
        """The training history of each fit."""
        return self._details.curves

    def count_rows(self, split: str) -> int:
        """Return the number of labelled rows in the "train", "dev" or "test" split."""
        return sum(map(sum, self.data.label_counts.get(split, {}).values()))

    def get_predictions(self, split: str) -> Predictions:
        """Return the predictions for the rows of `split` that have a gold label and a text."""
        return self._details.predictions_by_split[split]

    def get_sources(self, split: str) -> list[str]:
        """Return the training target behind each row of `get_predictions`. It is empty except under `cross_target`."""
        return self._details.sources_by_split[split]

    def get_scores(self, split: str) -> Scores:
        """Return scores recomputed from the predictions, so that all versions and the bootstrap use one definition."""
        if split not in self._score_cache:
            predictions = self.get_predictions(split)
            if sources := self.get_sources(split):
                self._score_cache[split] = score_cross_target(predictions, sources, self.metric)
            else:
                self._score_cache[split] = score_predictions(predictions, self.metric)
        return self._score_cache[split]

    def get_saved_score(self, split: str) -> float:
        """Return the pooled score in metrics.json, which avoids reading the predictions."""
        return self.metrics.scores_by_split[split][self.metric]

    def get_baseline_score(self, split: str) -> float | None:
        """Return the score of always predicting each target's most frequent training label, if it was saved."""
        scores = self.metrics.baseline_test if split == "test" else self.metrics.baseline_validation
        if not scores:
            return None
        return float(compute_metric(self.metric, np.array(scores["confusion"]), self.labels))


def _load_run(directory: Path) -> Run:
    try:
        return Run(directory, *read_run(directory))
    except (KeyError, TypeError) as error:
        raise StanceError(f"The run in {directory} is damaged: a field is missing or invalid: {error}.") from error


def find_runs(directories: Iterable[Path]) -> list[Run]:
    """Load every finished run under `directories`, once each. A run with `evaluation` stands for its splits' runs.

    Raises:
        StanceError: If a path is not a directory, contains no finished run, or contains a damaged run.
    """
    run_by_directory: dict[Path, Run] = {}
    for directory in directories:
        if not directory.is_dir():
            raise StanceError(f"{directory} is not a directory.")
        metrics_paths = sorted(directory.rglob(METRICS_FILE_NAME))
        run_directories = [path.parent for path in metrics_paths if (path.parent / CONFIG_FILE_NAME).exists()]
        run_directories = [
            path for path in run_directories if directory in (path, path.parent) or not is_split_run(path)
        ]
        if not run_directories:
            raise StanceError(
                f"{directory} contains no finished run: "
                f"no directory in it has {METRICS_FILE_NAME} and {CONFIG_FILE_NAME}."
            )
        for run_directory in run_directories:
            run_by_directory[run_directory.resolve()] = _load_run(run_directory)
    return list(run_by_directory.values())
