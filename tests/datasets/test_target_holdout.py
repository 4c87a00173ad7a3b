"""A held-out target, and any text that it shares with another target, never reaches training."""

import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stancelab
from stancelab.configuration.compose import compose_settings
from stancelab.core.labels import STANCES
from stancelab.core.posts import Posts
from stancelab.datasets.corpus import Corpus
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.splits import make_task
from stancelab.lightning import StanceDataModule
from stancelab.training.distillation import compute_soft_labels
from tests.helpers import read_metrics, write_rows
from tests.training_helpers import convert_rows_to_columns

UNSEEN_TARGET_OVERRIDES = {"cv.unseen_targets": True, "trainer.workers": 1}
HELD_OUT_OVERRIDES = UNSEEN_TARGET_OVERRIDES | {"data.test_targets": "D"}
UNSEEN_TARGET_SETTINGS = compose_settings({"data": "custom", **UNSEEN_TARGET_OVERRIDES}, {})


def make_rows(text_count, targets_per_text=1, seed=0):
    """Return random texts, each with one random label under several of the targets A to D."""
    generator = random.Random(seed)
    rows = []
    for _ in range(text_count):
        text = " ".join("".join(generator.choices("abcdefghijklmnop", k=6)) for _ in range(8))
        label = generator.choice(STANCES.names)
        rows += [{"text": text, "target": name, "label": label} for name in generator.sample("ABCD", targets_per_text)]
    return rows


def load_corpus_from_rows(overrides, **rows_by_split):
    settings = compose_settings({"data": "custom", **overrides}, {})
    tables = {split: convert_rows_to_columns(rows) for split, rows in rows_by_split.items()}
    return load_corpus(settings.data, tables, cv=settings.cv)


@pytest.mark.parametrize("test_split", [{}, {"test": make_rows(20, seed=3)}], ids=["no test file", "test file"])
@pytest.mark.parametrize(
    "overrides",
    [
        HELD_OUT_OVERRIDES,
        UNSEEN_TARGET_OVERRIDES | {"data.test_targets": " d"},
        {"data.train_targets": ["A", "B", "C"], "data.test_targets": "D"},
    ],
)
def test_load_corpus_removes_held_out_target_from_every_training_split(overrides, test_split):
    unlabelled = [*make_rows(40, seed=2), {"text": "a post with no target", "target": "", "label": ""}]
    corpus = load_corpus_from_rows(
        overrides, train=make_rows(40), dev=make_rows(40, seed=1), unlabelled=unlabelled, **test_split
    )
    assert [set(posts.targets) for posts in (corpus.train, corpus.dev, corpus.unlabelled)] == [set("ABC")] * 3
    assert set(corpus.test.targets) == {"D"}


def test_load_corpus_trains_on_test_target_without_unseen_targets():
    corpus = load_corpus_from_rows({"data.test_targets": "D"}, train=make_rows(40), test=make_rows(20, seed=3))
    assert set(corpus.train.targets) == set("ABCD")


def test_load_corpus_rejects_unseen_target_among_train_targets():
    with pytest.raises(stancelab.StanceError, match="both name 'D'"):
        load_corpus_from_rows(HELD_OUT_OVERRIDES | {"data.train_targets": ["A", "D"]}, train=make_rows(40))


def test_load_corpus_rejects_test_rows_linked_to_all_training_rows():
    rows = [row | {"author": "ann"} for row in make_rows(40)]
    with pytest.raises(stancelab.StanceError, match=r"Cannot hold out data\.test_targets"):
        load_corpus_from_rows(HELD_OUT_OVERRIDES | {"data.columns.group": "author"}, train=rows)


def test_train_command_holds_out_target_of_bundled_test_file(cli):
    overrides = ["data.test_targets=Remote work", "cv.unseen_targets=true", "model=majority", "logger=none"]
    assert (
        "training rows removed for being about a held-out target" in cli("train", *overrides, "hydra.run.dir=run").err
    )
    counts = read_metrics("run")["data"]["counts"]
    assert list(counts["test"]) == ["Remote work"]
    assert len(counts["train"]) == 3
    assert "Remote work" not in counts["train"]


def test_datamodule_holds_out_test_target():
    datamodule = StanceDataModule(
        convert_rows_to_columns(make_rows(40)),
        test=convert_rows_to_columns(make_rows(20, seed=3)),
        embeddings="random",
        settings=HELD_OUT_OVERRIDES,
    )
    assert set(datamodule.targets) == set("ABC")


@pytest.mark.parametrize("targets_per_text", [2, 4])
def test_cross_validation_scores_chance_on_shared_texts_with_random_labels(targets_per_text):
    rows = make_rows(150, targets_per_text)
    scores = stancelab.train(
        convert_rows_to_columns(rows), model="svm", settings=UNSEEN_TARGET_OVERRIDES | {"model.c": 1.0}
    ).metrics["cv"]
    assert scores["rows"] == len(rows)
    assert 20 < scores["accuracy"] < 46


@pytest.mark.parametrize(("targets_per_text", "test_fraction"), [(2, 1.0), (4, 0.5)])
def test_held_out_target_scores_chance_on_shared_texts_with_random_labels(targets_per_text, test_fraction):
    rows = make_rows(200, targets_per_text)
    scores = stancelab.train(
        convert_rows_to_columns(rows), model="svm", settings=HELD_OUT_OVERRIDES | {"model.c": 1.0}
    ).metrics["test"]
    assert scores["rows"] == pytest.approx(test_fraction * sum(row["target"] == "D" for row in rows), abs=2)
    assert scores["accuracy"] < 48


@given(st.lists(st.tuples(st.integers(0, 11), st.sampled_from("ABCD"), st.sampled_from(["", "", "", "x", "y"]))))
def test_task_folds_share_no_target_text_or_group_with_training(rows):
    rows = [(20, "A", ""), (21, "B", ""), *rows]
    texts = [f"post {index}" for index, _, _ in rows]
    targets = [target for _, target, _ in rows]
    groups = [group for _, _, group in rows]
    posts = Posts(texts, targets, texts, np.zeros(len(rows), int), groups)
    task = make_task(Corpus("custom", STANCES, posts, Posts(), Posts(), Posts()), UNSEEN_TARGET_SETTINGS)
    for split in task.create_fold_splits(is_joint=True):
        assert len(split.train_indices)
        for column in (texts, targets, groups):
            assert {column[row] for row in split.train_indices} & {column[row] for row in split.validation_indices} <= {
                ""
            }


def test_distillation_hides_validation_targets_and_texts_from_fold_teacher():
    task = make_task(
        load_corpus_from_rows(UNSEEN_TARGET_OVERRIDES, train=make_rows(40, 2), unlabelled=make_rows(40, seed=2)),
        UNSEEN_TARGET_SETTINGS,
    )
    teacher_texts = {}

    def predict_with_teacher(teacher_task, name, posts):
        teacher_texts[name] = set(teacher_task.posts.texts)
        return np.full((len(posts), 3), 1 / 3)

    soft_labels = compute_soft_labels(task, None, predict_with_teacher)
    assert len(task.create_fold_splits(is_joint=True)) == 4
    for split in task.create_fold_splits(is_joint=True):
        validation_posts = task.posts.select_rows(split.validation_indices)
        assert teacher_texts[f"teacher-{split.fold}"].isdisjoint(validation_posts.texts)
        distilled_targets = soft_labels.posts.filter_rows(soft_labels.probabilities[split.fold].any(1)).targets
        assert set(distilled_targets) == set("ABCD") - set(validation_posts.targets)


def test_report_methods_state_that_test_targets_were_trained_on(cli):
    overrides = [
        f"data.train={write_rows('a.csv', make_rows(40))}",
        f"data.test={write_rows('b.csv', make_rows(20, 1, 3))}",
    ]
    cli(
        "train",
        "data=custom",
        *overrides,
        "model=majority",
        "cv.unseen_targets=true",
        "logger=none",
        "hydra.run.dir=run",
    )
    cli("report", "run", "-o", "report.html")
    assert "Every target of the test set also had training rows." in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("target_argument", ["Oil & gas", "Oil &amp; gas"])
def test_load_corpus_holds_out_target_whose_name_is_escaped(target_argument):
    train = make_rows(10) + [row | {"target": "Oil &amp; gas"} for row in make_rows(5, seed=1)]
    test = [row | {"target": "Oil & gas"} for row in make_rows(5, seed=2)]
    corpus = load_corpus_from_rows(
        UNSEEN_TARGET_OVERRIDES | {"data.test_targets": target_argument}, train=train, test=test
    )
    assert len(corpus.train) == 10
    assert len(corpus.test) == 5
