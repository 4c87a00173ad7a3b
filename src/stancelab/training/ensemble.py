"""Trains a model's members and calibrates them into a `StanceModel`. A single model is an ensemble of one."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from stancelab.core.learner import SoftLabels
from stancelab.core.posts import Posts
from stancelab.core.predictions import Cascade, FailureCause, PredictionFailure, combine_logits
from stancelab.core.records import MemberRecord
from stancelab.core.registry import get_learner_class
from stancelab.core.settings import DistillableSettings, ModelSettings
from stancelab.core.task import TRAIN_ONLY_FOLD, Task
from stancelab.errors import StanceError
from stancelab.inference.failures import build_language_profiles, report_failures
from stancelab.inference.stance_model import StanceModel
from stancelab.inference.training_rows import TrainingRows
from stancelab.training.calibration import WeightPrior, fit_cascade, fit_weights
from stancelab.training.cross_validation import CrossValidationResult, cross_validate
from stancelab.training.distillation import compute_soft_labels, make_pseudo_labelled_task
from stancelab.training.executor import TrainingContext
from stancelab.utils.console import log

# With fewer rows, a member that is trained from scratch only adds noise to a zero-shot member.
_MIN_ROWS_FOR_SUPERVISED_MEMBERS = 100
_NO_ROWS_ADVICE = "Set data.train=FILE. experiment=best needs none, for the stances or the labels of a data.codebook."

# A student's task and soft labels, by its teacher's settings as JSON. Members with the same teacher share an entry.
DistillationCache = dict[str, tuple[Task, SoftLabels | None]]


@dataclass
class TrainedEnsemble:
    """The cross-validated members of a model, with their calibration."""

    task: Task
    members: list[CrossValidationResult]
    # True for each label that the model can predict.
    label_mask: np.ndarray
    weights: list[float]
    cascade: Cascade | None
    # (posts, labels), each row from a model that was not trained on it. NaN for a row that is never held out.
    out_of_fold_probabilities: np.ndarray

    def get_member_records(self) -> list[MemberRecord]:
        """Return each member's record, with its weight and its role in a cascade."""
        records = []
        for index, (member, weight) in enumerate(zip(self.members, self.weights, strict=True)):
            record = member.record.model_copy(update={"weight": weight})
            if self.cascade and index >= len(self.cascade.weights):
                record = record.model_copy(update={"cascade_margin": self.cascade.margin})
            records.append(record)
        return records

    def build_model(self, refit: bool) -> StanceModel:
        """Return the final model: from the refits on all rows if `refit`, and otherwise from the fold models."""
        learners = [member.learner for member in self.members]
        is_cross_target = self.task.training_settings.cv.unseen_targets
        accepts_any_target = is_cross_target or all(learner.supports_unseen_targets for learner in learners)
        known_targets = list(
            dict.fromkeys(target for learner in learners for target in learner.task.train_posts.targets)
        )
        training_posts = max((learner.task.train_posts for learner in learners), key=len)
        if soft_labels := next((learner.soft_labels for learner in learners if learner.soft_labels), None):
            training_posts = training_posts + soft_labels.posts.filter_rows(_get_distilled_mask(soft_labels))
        predictors = [member.create_predictor(refit) for member in self.members]
        return StanceModel(
            predictors=predictors,
            weights=self.weights,
            stances=np.array(self.task.labels.names)[self.label_mask].tolist(),
            targets=None if accepts_any_target else known_targets,
            trained_targets=[] if is_cross_target else known_targets,
            training_rows=TrainingRows.from_posts(
                self.task.train_posts, self.out_of_fold_probabilities[: len(self.task.train_posts)]
            ),
            cascade=self.cascade,
            language_profiles=build_language_profiles(predictors, training_posts, self.task.language),
        )


def _get_distilled_mask(soft_labels: SoftLabels) -> np.ndarray:
    """Return a mask of the unlabelled posts for which some teacher gave probabilities."""
    mask: np.ndarray = np.any([probabilities.any(1) for probabilities in soft_labels.probabilities.values()], 0)
    return mask


def needs_labels(settings: ModelSettings, task: Task) -> bool:
    """Return whether the member with `settings` cannot predict without labelled rows."""
    is_supervised: bool = get_learner_class(settings.kind).needs_labels(settings, task)
    return is_supervised


def _get_skip_reason(task: Task) -> str | None:
    """Return why `task` cannot fit the weights of an ensemble or the margin of a cascade, or None if it can."""
    if len(task.train_posts) < _MIN_ROWS_FOR_SUPERVISED_MEMBERS or len(set(task.train_posts.labels.tolist())) < 2:
        return "there are too few labelled rows"
    if not (task.training_settings.cv.enabled or task.has_dev):
        return "cv.enabled=false leaves no validation rows to fit an ensemble's weights on"
    return None


def select_members(settings: ModelSettings, task: Task) -> list[ModelSettings]:
    """Return all members or, if their weights cannot be fitted, the zero-shot ones or else the primary ones."""
    members = settings.get_members(task.language)
    if not _get_skip_reason(task):
        return members
    primary_members = members[: _count_primary_members(settings, task)]
    return [member for member in primary_members if not needs_labels(member, task)] or primary_members


def _count_primary_members(settings: ModelSettings, task: Task) -> int:
    """Return the number of members that predict every post, which excludes a cascade's fallback members."""
    return len(settings.get_members(task.language)) - len(settings.get_fallback_members(task.language))


def train_model(settings: ModelSettings, task: Task, context: TrainingContext) -> TrainedEnsemble:
    """Cross-validate each member, then fit the members' weights and the cascade on the out-of-fold logits."""
    selected_settings = select_members(settings, task)
    skipped_names = [member.name for member in settings.get_members(task.language) if member not in selected_settings]
    if skipped_names:
        log.info("%s: skipping %s, since %s", settings.name, " and ".join(skipped_names), _get_skip_reason(task))
    distillation_cache: DistillationCache = {}
    members = [
        _train_member(member_settings, task, context.with_subdirectory(str(index)), distillation_cache)
        for index, member_settings in enumerate(selected_settings)
    ]
    is_supervised = [needs_labels(member_settings, task) for member_settings in selected_settings]
    if all(is_supervised):
        label_mask = np.any(
            [_get_seen_label_mask(member.learner.task, member.learner.soft_labels) for member in members], 0
        )
    else:
        label_mask = np.ones(len(task.labels), bool)

    if any(member.learner.task.soft_labels is not None for member in members):
        # Agreement with a teacher does not measure accuracy, so there are no out-of-fold predictions.
        student_weights = [_fit_student_weight(member, label_mask) / len(members) for member in members]
        return TrainedEnsemble(task, members, label_mask, student_weights, None, np.empty((0, len(task.labels))))

    logits = np.stack([member.validation_logits for member in members])
    labels = task.posts.labels
    # A dev row may have a label that no training row has.
    calibration_mask = (
        (task.fold_indices != TRAIN_ONLY_FOLD) & label_mask[labels] & ~_get_failed_row_mask(members, task, logits)
    )
    primary_count = _count_primary_members(settings, task)

    def calibrate_on_rows(row_mask: np.ndarray) -> tuple[list[float], Cascade | None]:
        prior = WeightPrior.from_label_requirements(is_supervised)
        weights = fit_weights(logits[:, row_mask], labels[row_mask], label_mask, prior).tolist()
        if len(members) <= primary_count or not row_mask.any():
            return weights, None
        primary_logits = logits[:primary_count, row_mask]
        primary_prior = WeightPrior.from_label_requirements(is_supervised[:primary_count])
        fallback_fraction = settings.get_fallback_fraction()
        return weights, fit_cascade(primary_logits, labels[row_mask], label_mask, primary_prior, fallback_fraction)

    def get_logits(member_slice: slice, row_indices: np.ndarray) -> np.ndarray:
        return logits[member_slice, row_indices]

    final_calibration = calibrate_on_rows(calibration_mask)
    out_of_fold_probabilities = np.full(logits.shape[1:], np.nan)
    for fold in set(task.fold_indices.tolist()) - {TRAIN_ONLY_FOLD}:
        is_in_fold = task.fold_indices == fold
        fold_calibration = final_calibration if task.has_dev else calibrate_on_rows(calibration_mask & ~is_in_fold)
        fold_row_indices = np.flatnonzero(is_in_fold)
        out_of_fold_probabilities[is_in_fold] = combine_logits(
            get_logits, fold_row_indices, *fold_calibration, label_mask
        )
    return TrainedEnsemble(task, members, label_mask, *final_calibration, out_of_fold_probabilities)


def _fit_student_weight(member: CrossValidationResult, label_mask: np.ndarray) -> float:
    """Return the inverse temperature at which a member's out-of-fold probabilities best match its teacher's."""
    task = member.learner.task
    is_validated = task.fold_indices != TRAIN_ONLY_FOLD
    logits = member.validation_logits[None, is_validated]
    prior = WeightPrior.from_label_requirements([True])
    return float(fit_weights(logits, task.label_probabilities[is_validated], label_mask, prior)[0])


def _get_failed_row_mask(members: list[CrossValidationResult], task: Task, logits: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that a server gave no label, and report them. `logits` is (members, rows, labels)."""
    failure_by_row_index = {}
    for member, member_logits in zip(members, logits, strict=True):
        for row_index in np.flatnonzero(np.isnan(member_logits[:, 0])).tolist():
            if error := member.create_predictor(refit=True).get_error(
                task.posts.targets[row_index], task.posts.texts[row_index]
            ):
                failure_by_row_index[row_index] = PredictionFailure(FailureCause.SERVER, error)
    report_failures(logits.sum(0)[task.fold_indices != TRAIN_ONLY_FOLD], failure_by_row_index)
    return np.isin(np.arange(len(task.posts)), list(failure_by_row_index))


def _get_seen_label_mask(task: Task, soft_labels: SoftLabels | None) -> np.ndarray:
    """Return a mask of the labels that occur in the training rows or in the teacher's predictions."""
    if task.soft_labels is not None:
        return np.asarray(task.soft_labels.any(0))
    label_arrays = [task.train_posts.labels]
    if soft_labels:
        for probabilities in soft_labels.probabilities.values():
            label_arrays.append(probabilities[probabilities.any(1)].argmax(1))
    is_seen: np.ndarray = np.bincount(np.concatenate(label_arrays), minlength=len(task.labels)) > 0
    return is_seen


def _prepare_distillation(
    teacher_settings: ModelSettings, max_post_count: int | None, task: Task, context: TrainingContext
) -> tuple[Task, SoftLabels | None]:
    """Train the teacher, and return the student's task and soft labels."""

    def fit_teacher(teacher_task: Task, directory_name: str, posts: Posts) -> np.ndarray:
        teacher_context = context.without_epoch_callback().with_subdirectory(directory_name)
        teacher = train_model(teacher_settings, teacher_task, teacher_context).build_model(refit=True)
        # A target whose rows are all in one fold is unknown to that fold's teacher. Its zeros add nothing to the loss.
        is_known = np.array([teacher.targets is None or target in teacher.targets for target in posts.targets], bool)
        probabilities = np.zeros((len(posts), len(teacher_task.labels)))
        predictions = teacher.predict_posts(posts.filter_rows(is_known))
        report_failures(predictions.probabilities, predictions.failures)
        probabilities[is_known] = np.nan_to_num(predictions.probabilities)
        return probabilities

    if len(task.train_posts):
        return task, compute_soft_labels(task, max_post_count, fit_teacher)
    return make_pseudo_labelled_task(task, max_post_count, fit_teacher), None


def _require_two_labels(model_name: str, task: Task, soft_labels: SoftLabels | None) -> None:
    is_seen = _get_seen_label_mask(task, soft_labels)
    requirement = f"{model_name} needs rows of at least two labels"
    if not is_seen.any():
        raise StanceError(f"{requirement}, and the data has no labelled rows. {_NO_ROWS_ADVICE}")
    if is_seen.sum() == 1:
        raise StanceError(f"{requirement}, and the data has only {task.labels.names[is_seen.argmax()]} rows.")


def _train_member(
    settings: ModelSettings, task: Task, context: TrainingContext, distillation_cache: DistillationCache
) -> CrossValidationResult:
    member_task = task
    soft_labels = None
    teacher_metadata = {}
    if isinstance(settings, DistillableSettings) and settings.teacher:
        cache_key = settings.model_dump_json(include={"teacher", "max_taught"})
        if cache_key not in distillation_cache:
            distillation_cache[cache_key] = _prepare_distillation(settings.teacher, settings.max_taught, task, context)
        member_task, soft_labels = distillation_cache[cache_key]
        teacher_metadata = {"teacher": settings.teacher.name}
    if needs_labels(settings, task):
        _require_two_labels(settings.name, member_task, soft_labels)
    learner = get_learner_class(settings.kind)(settings, member_task, soft_labels)
    if not learner.is_resumable:
        context = replace(context, cache_directory=None)
    elif teacher_metadata:
        # A resumed run reuses a student's fits only if its teacher still gives the same probabilities.
        probabilities = list(soft_labels.probabilities.values()) if soft_labels else [member_task.label_probabilities]
        checksum = zlib.crc32(np.concatenate(probabilities).round(4).tobytes())
        context = context.with_subdirectory(f"{checksum:08x}")
    result = cross_validate(learner, context)
    result.record = result.record.model_copy(update=teacher_metadata)
    return result
