"""Distillation of a teacher's probabilities into a student, with and without labelled rows."""

from dataclasses import replace

import numpy as np
import pytest

import stancelab
from stancelab import StanceError
from stancelab.configuration.compose import compose_settings, load_model_settings
from stancelab.core.learner import FitRequest, SoftLabels
from stancelab.core.posts import Posts
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.splits import make_task
from stancelab.models.entailment.predictor import EntailmentPredictor
from stancelab.models.svm.learner import SvmLearner
from stancelab.training import cross_validation, distillation, ensemble
from tests.helpers import read_metrics, read_sample_rows, write_rows
from tests.training_helpers import TINY_SETTINGS, convert_rows_to_columns, make_separable_rows

STANCES = ("FAVOR", "AGAINST", "NONE")
STUDENT_SETTINGS = TINY_SETTINGS | {"model.teacher": "svm", "trainer.max_epochs": 6, "cv.select": False}
# Only these posts associate "ja" and "nein" with a stance.
UNLABELLED_TEXTS = [f"says {words} {index}" for index in range(100) for words in ("yes ja", "no nein")]
SINGLE_TARGET_ROWS = [row for row in read_sample_rows() if row["Target"] == "Remote work"]
# The teacher's probabilities for a post that starts with the word. NONE is never its most probable label.
TEACHER_PROBABILITIES = {"maybe": [0.4, 0.3, 0.3], "never": [0.05, 0.9, 0.05]}


@pytest.mark.slow
def test_fold_teacher_is_independent_of_fold_labels(monkeypatch):
    """Changing the labels of fold 1 must change the soft labels of every split except fold 1."""
    soft_label_sets = []
    student_learners = []

    def compute_soft_labels_twice(task, *arguments):
        changed_labels = np.where(task.fold_indices == 1, (task.posts.labels + 1) % 3, task.posts.labels)
        changed_task = replace(task, posts=replace(task.posts, labels=changed_labels))
        soft_label_sets.append(distillation.compute_soft_labels(task, *arguments))
        soft_label_sets.append(distillation.compute_soft_labels(changed_task, *arguments))
        return soft_label_sets[0]

    def record_student(learner, context):
        if learner.soft_labels:
            student_learners.append(learner)
        return cross_validation.cross_validate(learner, context)

    monkeypatch.setattr(ensemble, distillation.compute_soft_labels.__name__, compute_soft_labels_twice)
    monkeypatch.setattr(ensemble, "cross_validate", record_student)
    teacher = {"model": "ensemble", "members": ["svm", {"model": "nbow", "epochs": 2}]}
    settings = STUDENT_SETTINGS | {"model.teacher": teacher, "cv.select": True, "trainer.max_epochs": 1}
    unlabelled = {"text": [row["Tweet"] for row in read_sample_rows("test")[:10]]}
    labelled_columns = convert_rows_to_columns(SINGLE_TARGET_ROWS)
    stancelab.train(
        labelled_columns, unlabelled=unlabelled, experiment="student", embeddings="random", settings=settings
    )
    # Both members of the student share one teacher.
    assert [learner.soft_labels is soft_label_sets[0] for learner in student_learners] == [True, True]
    original_by_fold, changed_by_fold = (soft_labels.probabilities for soft_labels in soft_label_sets)
    assert {fold for fold in (0, 1, None) if np.array_equal(original_by_fold[fold], changed_by_fold[fold])} == {1}

    batches = list(student_learners[0].data.at("Remote work", 1).train_dataloader())
    row_indices = np.concatenate([batch.row_indices for batch in batches])
    batch_soft_labels = np.concatenate([batch.soft_labels for batch in batches])
    np.testing.assert_allclose(batch_soft_labels[row_indices.argsort()][-10:], original_by_fold[1], atol=1e-6)


@pytest.mark.parametrize(("model", "overrides"), [("nbow", {"model.lr": 0.01}), ("svm", {})])
def test_student_learns_words_from_unlabelled_posts(model, overrides):
    student = stancelab.train(
        convert_rows_to_columns(make_separable_rows(["cats"], 40)),
        unlabelled={"text": UNLABELLED_TEXTS},
        experiment="student",
        model=model,
        embeddings="random",
        settings=STUDENT_SETTINGS | {"embeddings.width": 64} | overrides,
    )
    ja_probabilities, nein_probabilities = student.predict_proba(["says ja", "says nein"])
    assert ja_probabilities[STANCES.index("AGAINST")] > 0.6
    assert nein_probabilities[STANCES.index("FAVOR")] > 0.6


def test_student_without_unlabelled_posts_is_rejected():
    with pytest.raises(StanceError, match="unlabelled"):
        stancelab.train(
            convert_rows_to_columns(make_separable_rows(["cats"], 40)), experiment="student", settings=STUDENT_SETTINGS
        )


def test_svm_student_follows_confidence_of_its_fold_teacher():
    settings = compose_settings({"data": "custom", **TINY_SETTINGS}, {})
    task = make_task(
        load_corpus(settings.data, {"train": convert_rows_to_columns(make_separable_rows(["cats"], 40))}), settings
    )
    unlabelled_posts = Posts.from_texts([f"post says yes {index}" for index in range(60)], ["cats"] * 60)

    def compute_favor_logit(*p_favor_by_fold):
        """Return the mean FAVOR logit on fold 0, given the FAVOR probability of each fold's teacher."""
        probabilities_by_fold = {
            fold: np.tile([p_favor, 1 - p_favor, 0], (60, 1)) for fold, p_favor in enumerate(p_favor_by_fold)
        }
        learner = SvmLearner(load_model_settings("svm", {}), task, SoftLabels(unlabelled_posts, probabilities_by_fold))
        return learner.fit(FitRequest(task.create_split("cats", 0), 0)).validation_logits[0][:, 0].mean()

    assert compute_favor_logit(0.55, 0) < compute_favor_logit(0.75, 0) < compute_favor_logit(0.95, 0)
    assert compute_favor_logit(0.75, 0) == compute_favor_logit(0.75, 1)


def test_teacher_without_distillable_member_is_rejected():
    with pytest.raises(StanceError, match="No member of student can learn from a teacher"):
        stancelab.train(
            convert_rows_to_columns(SINGLE_TARGET_ROWS), experiment="student", settings={"model.members": ["majority"]}
        )


def test_student_trains_with_target_in_single_fold():
    labelled_columns = convert_rows_to_columns(
        [*make_separable_rows(["cats"], 40), {"text": "something else", "target": "dogs", "label": "pro"}]
    )
    unlabelled = {"text": UNLABELLED_TEXTS[:20], "target": ["cats", "dogs"] * 10}
    settings = STUDENT_SETTINGS | {"trainer.max_epochs": 1}
    student = stancelab.train(
        labelled_columns, unlabelled=unlabelled, experiment="student", embeddings="random", settings=settings
    )
    assert student.targets == ["cats", "dogs"]
    assert student.metrics["cv"]["rows"] == 41


@pytest.fixture
def unlabelled_run_arguments():
    """The command line of a student without training labels, except for its teacher."""
    write_rows("unlabelled.csv", [{"text": text, "target": "cats"} for text in UNLABELLED_TEXTS])
    label_by_text = {"says yes ja again": "con", "says no nein again": "pro"}
    write_rows("test.csv", [{"text": text, "target": "cats", "label": label} for text, label in label_by_text.items()])
    data_overrides = ["data=custom", "data.unlabelled=unlabelled.csv", "data.test=test.csv"]
    student_overrides = [f"{key}={value}" for key, value in STUDENT_SETTINGS.items() if key != "model.teacher"]
    return ["train", "experiment=student", "embeddings=random", "logger=none", *data_overrides, *student_overrides]


def test_student_of_zero_shot_teacher_needs_no_labels(
    cli, monkeypatch, tiny_encoder_directory, unlabelled_run_arguments
):
    # The encoder is random, so its logits are replaced with learnable ones.
    def get_teacher_logits(predictor, posts):
        return 4 * np.eye(3)[[int("yes" in text) for text in posts.texts]]

    monkeypatch.setattr(EntailmentPredictor, "compute_logits", get_teacher_logits)
    teacher_override = f"model.teacher={{model:entailment,encoder:'{tiny_encoder_directory}'}}"
    cli(*unlabelled_run_arguments, teacher_override, "hydra.run.dir=run")
    metrics = read_metrics("run")
    # Agreement with the teacher is not reported as a score.
    assert metrics["cv"] is None
    assert metrics["test"]["f_avg"] == 100
    assert [predictor.kind for predictor in stancelab.StanceModel.load("run").predictors] == ["word_net", "svm"]
    assert [member["teacher"] for member in metrics["members"]] == ["entailment"] * 2


def test_supervised_teacher_without_labels_is_rejected(cli, unlabelled_run_arguments):
    assert "svm needs rows" in cli(*unlabelled_run_arguments, "model.teacher=svm", expect_success=False).err


@pytest.mark.parametrize(
    ("model", "settings"),
    [("svm", {}), ("nbow", {"model.lr": 0.02, "trainer.max_epochs": 10, "embeddings.width": 32})],
)
def test_student_without_labels_matches_teacher_probabilities(monkeypatch, tiny_encoder_directory, model, settings):
    def get_teacher_logits(predictor, posts):
        return np.log([TEACHER_PROBABILITIES[text.split()[0]] for text in posts.texts])

    monkeypatch.setattr(EntailmentPredictor, "compute_logits", get_teacher_logits)
    endings = ["we will", "they can", "it is so", "you do", "i think"]
    texts = [f"{word} {endings[index % 5]} {index}" for index in range(100) for word in TEACHER_PROBABILITIES]
    teacher = {"model": "entailment", "encoder": str(tiny_encoder_directory)}
    settings = {"model.teacher": teacher, "cv.folds": 2, "cv.near_copies": False, "trainer.workers": 1, **settings}
    student = stancelab.train(
        None, unlabelled={"text": texts}, model=model, embeddings="random", target="cats", settings=settings
    )
    probabilities = student.predict_proba(["maybe we will 7", "never they can 8"])
    np.testing.assert_allclose(probabilities, list(TEACHER_PROBABILITIES.values()), atol=0.1)
