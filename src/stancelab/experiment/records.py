"""The schemas of a run's config.json, metrics.json and details.json, apart from each file's `format_version`."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from stancelab.core.records import LearningCurve, MemberRecord
from stancelab.datasets.target_splits import Evaluation
from stancelab.evaluation.metrics import Scores
from stancelab.utils.validation import Record, create_field_alias

# Added to the saved predicted label's probability, so that argmax reproduces it after rounding.
# It is smaller than the last digit of a saved probability.
_TIE_BREAK_EPSILON = 1e-9


class RunConfig(Record):
    """The content of config.json."""

    fingerprint: str
    # The overrides on the command line.
    overrides: list[str]
    # The whole configuration, with the keys of the version that wrote it.
    settings: dict[str, Any]


class CorpusRecord(Record):
    """The hashes and row counts of a run's data."""

    name: str
    # Hashes of the labelled rows, and of the test rows alone.
    labelled_hash: Annotated[str, create_field_alias("identity")]
    test_hash: Annotated[str, create_field_alias("test_identity")]
    shots: int | None
    checksum_by_file: Annotated[dict[str, str], create_field_alias("checksums")]
    # By split and target, the number of rows of each label.
    label_counts: Annotated[dict[str, dict[str, list[int]]], create_field_alias("counts")]
    unlabelled_count: Annotated[int, create_field_alias("unlabelled")]
    unlabelled_hash: Annotated[str, create_field_alias("unlabelled_identity")]
    # How many rows were skipped, merged or changed, by reason.
    row_counts: Annotated[dict[str, int], create_field_alias("notes")]


class TrainingMetrics(Record):
    """The fields of metrics.json that come from training and scoring."""

    metric: str
    label_names: Annotated[list[str], create_field_alias("labels")]
    language: str | None = None
    cv: Scores | None
    dev: Scores | None
    test: Scores | None
    test_refit: Scores | None = None
    test_subsets: dict[str, Scores] = Field(default_factory=dict)
    # The majority baseline, on the validation rows and on the test set.
    baseline_validation: Annotated[Scores | None, create_field_alias("majority_cv")] = None
    baseline_test: Annotated[Scores | None, create_field_alias("majority")] = None
    members: list[MemberRecord]
    fit_seconds: float
    train_seconds: float | None = None

    @property
    def scores_by_split(self) -> dict[str, Scores]:
        """Return the scores under `cv`, `dev`, `test` and `test_refit`, omitting the splits that were not scored."""
        all_scores = {"cv": self.cv, "dev": self.dev, "test": self.test, "test_refit": self.test_refit}
        return {split: scores for split, scores in all_scores.items() if scores}

    @property
    def validation_scores(self) -> Scores | None:
        """Return the cross-validated scores, or those of the dev set."""
        return self.cv or self.dev


class TargetSplitRecord(Record):
    """One model of a run with `evaluation`, which is itself a run in the subdirectory `directory`."""

    directory: str
    # The only training target, under `cross_target`.
    source: str | None
    test_targets: list[str]
    data: CorpusRecord
    cv: Scores | None
    dev: Scores | None
    members: list[MemberRecord]


class RunMetrics(TrainingMetrics):
    """The content of metrics.json."""

    name: str
    seed: int
    data: CorpusRecord
    # The versions of stancelab, Python and the main libraries.
    versions: dict[str, str]
    hardware: str
    fingerprint: str
    evaluation: Evaluation | None = None
    target_splits: list[TargetSplitRecord] = Field(default_factory=list)

    @property
    def stancelab_version(self) -> str:
        """Return the version that ran the job."""
        return self.versions["stancelab"]


class PredictionsRecord(Record):
    """One split's rows, as columns. A row without a prediction has zeros as its probabilities."""

    # Format 1 stored no IDs.
    ids: list[str] | None = None
    targets: list[str]
    texts: list[str]
    # Stored only if a post has one.
    contexts: list[str] = Field(default_factory=list)
    gold_labels: Annotated[list[int], create_field_alias("labels")]
    predicted_labels: Annotated[list[int], create_field_alias("guesses")]
    probabilities: list[list[float]]
    # Under `evaluation=cross_target`, the training target of the model that predicted each row.
    sources: list[str] | None = None

    def restore_probabilities(self, label_count: int) -> np.ndarray:
        """Return probabilities of shape (rows, label_count) whose argmax is the saved label, or NaN without one."""
        probabilities = np.array(self.probabilities, float).reshape(-1, label_count)
        probabilities[~probabilities.any(1)] = np.nan
        probabilities[np.arange(len(probabilities)), self.predicted_labels] += _TIE_BREAK_EPSILON
        return probabilities


class RunDetails(Record):
    """The content of details.json."""

    curves: list[LearningCurve]
    predictions_by_split: Annotated[dict[str, PredictionsRecord], create_field_alias("predictions")]


class JobResult(Record):
    """The result of one job. It has `metrics` and `run_directory`, or else `error`."""

    # The status that the summary table prints: `done`, `kept` for a reused finished run, or `FAILED`.
    status: str
    overrides: list[str]
    metrics: RunMetrics | None = None
    run_directory: str | None = None
    error: str | None = None
