"""Knowledge distillation: a teacher model gives soft labels to unlabelled posts, on which a student trains."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from stancelab.core.learner import SoftLabels
from stancelab.core.posts import Posts
from stancelab.core.predictor import JOINT_MODEL_KEY
from stancelab.core.task import TRAIN_ONLY_FOLD, Split, Task
from stancelab.datasets.splits import replace_task_posts
from stancelab.errors import StanceError
from stancelab.utils.console import log

# From (training task, cache subdirectory name, posts) to a newly trained teacher's (posts, labels) probabilities.
FitTeacher = Callable[[Task, str, Posts], np.ndarray]


def _sample_unlabelled_posts(task: Task, max_post_count: int | None) -> Posts:
    known_targets = set(task.train_posts.targets) or set(task.unlabelled_posts.targets) - {""}
    posts = task.unlabelled_posts.filter_rows([target in known_targets for target in task.unlabelled_posts.targets])
    if not len(posts):
        raise StanceError(
            "Distillation needs unlabelled posts about the training targets, and there are none. "
            "Set data.unlabelled=FILE, with a target column or data.target=NAME."
        )
    # The sample does not depend on the run's seed, so that all seeds share the teacher's cached features.
    sampled_indices = np.random.default_rng(0).permutation(len(posts))[:max_post_count]
    posts = posts.select_rows(np.sort(sampled_indices))
    log.info("The teacher labels %s posts", f"{len(posts):,}")
    return posts


def _make_teacher_task(task: Task) -> Task:
    """Return `task` without the training settings that apply only to the student."""
    cv_settings = task.training_settings.cv.model_copy(update={"final": "refit", "compare_refit": False})
    trainer_settings = task.training_settings.trainer.model_copy(update={"max_epochs": None})
    return replace(
        task,
        training_settings=task.training_settings.model_copy(update={"cv": cv_settings, "trainer": trainer_settings}),
    )


def _get_trainable_post_mask(task: Task, split: Split, posts: Posts) -> np.ndarray:
    """Return a mask of the `posts` that a fold's student may train on: none about a target that the fold holds out."""
    if not task.training_settings.cv.unseen_targets:
        return np.ones(len(posts), bool)
    training_targets = set(task.posts.select_rows(split.train_indices).targets)
    return np.array([target in training_targets for target in posts.targets], bool)


def compute_soft_labels(task: Task, max_post_count: int | None, fit_teacher: FitTeacher) -> SoftLabels:
    """Return soft labels for each fold, from a teacher that is trained, tuned and calibrated without that fold."""
    posts = _sample_unlabelled_posts(task, max_post_count)
    teacher_task = _make_teacher_task(task)
    # The key None is for the refit on all training rows.
    probabilities_by_fold: dict[int | None, np.ndarray] = {}
    if not teacher_task.has_dev:
        probabilities_by_fold[None] = fit_teacher(teacher_task, "teacher", posts)
    for fold in sorted(set(teacher_task.fold_indices.tolist()) - {TRAIN_ONLY_FOLD}):
        split = teacher_task.create_split(JOINT_MODEL_KEY, fold)
        is_usable = _get_trainable_post_mask(teacher_task, split, posts)
        fold_task = replace_task_posts(teacher_task, teacher_task.posts.select_rows(split.train_indices))
        # A row of zeros adds nothing to a student's loss.
        probabilities_by_fold[fold] = np.zeros((len(posts), len(task.labels)))
        probabilities_by_fold[fold][is_usable] = fit_teacher(fold_task, f"teacher-{fold}", posts.filter_rows(is_usable))
    return SoftLabels(posts, probabilities_by_fold)


def make_pseudo_labelled_task(task: Task, max_post_count: int | None, fit_teacher: FitTeacher) -> Task:
    """Return the task of a student that has no other labels: the teacher's probabilities are its training set."""
    posts = _sample_unlabelled_posts(task, max_post_count)
    probabilities = fit_teacher(_make_teacher_task(task), "teacher", posts)
    is_predicted = probabilities.sum(1) > 0
    posts = replace(posts, labels=probabilities.argmax(1)).filter_rows(is_predicted)
    return replace(replace_task_posts(task, posts), unlabelled_posts=Posts(), soft_labels=probabilities[is_predicted])
