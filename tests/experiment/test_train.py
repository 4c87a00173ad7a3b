"""The `stancelab train` command and the `stancelab.train` function."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import stancelab
from stancelab import StanceModel
from stancelab.lightning.learner import GradientLearner
from tests.helpers import (
    SMOKE_OVERRIDES,
    compute_f_avg,
    read_job_metrics,
    read_metrics,
    read_rows,
    read_sample_rows,
    write_rows,
)
from tests.training_helpers import (
    ONE_TARGET_OVERRIDES,
    TINY_SETTINGS,
    convert_rows_to_columns,
    get_doc_commands,
    make_separable_rows,
    read_probabilities,
    train_on_rows,
)

WORD_MODELS = ["tan", "lstme", "lstm", "nbow", "svm"]
PAPER_OVERRIDES = [
    "experiment=paper",
    "embeddings=random",
    "embeddings.width=8",
    "cv.folds=2",
    "trainer.max_epochs=1",
    "trainer.workers=1",
    "logger=none",
    *ONE_TARGET_OVERRIDES,
]
KEYWORD_BY_RUMOUR_LABEL = {"support": "true", "deny": "false", "query": "really", "comment": "anyway"}


def get_remote_work_rows(split):
    return [row for row in read_sample_rows(split) if row["Target"] == "Remote work"]


def make_rumour_rows(start, stop):
    """Return one row per label for each index from `start` to `stop`. A keyword in the text determines the label."""
    rows = []
    for index in range(start, stop):
        unique_word = "abcdefghij"[index % 10] * (3 + index // 10)
        for label, keyword in KEYWORD_BY_RUMOUR_LABEL.items():
            rows.append({"text": f"{keyword} {unique_word}", "target": "rumour", "label": label})
    return rows


@pytest.mark.slow
def test_multirun_scores_every_word_model(cli):
    model_names = [*WORD_MODELS, "majority"]
    overrides = [
        "experiment=smoke",
        "embeddings.width=16",
        "logger=csv",
        *ONE_TARGET_OVERRIDES,
        "hydra.sweep.dir=sweep",
    ]
    cli_result = cli("train", "-m", f"model={','.join(model_names)}", *overrides)
    metrics_by_job = read_job_metrics("sweep")
    assert {metrics["name"] for metrics in metrics_by_job.values()} == set(model_names)
    gold_labels = [row["Stance"] for row in get_remote_work_rows("test")]
    for job_name, metrics in metrics_by_job.items():
        predicted_labels = [row["Stance"] for row in read_rows(f"sweep/{job_name}/predictions.tsv")]
        assert compute_f_avg(gold_labels, predicted_labels) == pytest.approx(metrics["test"]["f_avg"])
        assert f"{metrics['test']['f_avg']:.2f}" in cli_result.out
        expected_curve_row_count = 0 if metrics["name"] in ("svm", "majority") else 4
        assert len(read_rows(f"sweep/{job_name}/curves.csv", ",")) == expected_curve_row_count


def test_train_is_independent_of_worker_count(cli, tan_run_directory):
    cli("train", *SMOKE_OVERRIDES, "trainer.workers=2", "hydra.run.dir=run")
    assert read_probabilities("run") == read_probabilities(tan_run_directory)


def test_train_depends_on_seed(cli, tan_run_directory):
    cli("train", *SMOKE_OVERRIDES, "seed=1", "hydra.run.dir=run")
    assert read_probabilities("run") != read_probabilities(tan_run_directory)


@pytest.mark.parametrize("model_name", ["tan", "svm"])
def test_train_model_is_independent_of_test_set(cli, model_name):
    test_rows = get_remote_work_rows("test")
    test_rows_by_run = {
        "original": test_rows,
        "other-labels": [row | {"Stance": "NONE"} for row in test_rows],
        "other-texts": [row | {"Tweet": "new words", "Target": row["Target"].upper()} for row in test_rows],
    }
    for run_name, rows in test_rows_by_run.items():
        overrides = [f"model={model_name}", "embeddings=word2vec", f"data.test={write_rows('test.csv', rows)}"]
        train_on_rows(cli, get_remote_work_rows("train"), *overrides, run_directory=run_name)
    assert len({Path(run_name, "model/model.json").read_bytes() for run_name in test_rows_by_run}) == 1
    assert read_probabilities("original") == read_probabilities("other-labels")
    assert read_metrics("original")["test"]["f_avg"] > read_metrics("other-labels")["test"]["f_avg"]


@pytest.mark.parametrize("extra_settings", [{}, {"scheduler": "cosine", "trainer.min_epochs": 6}], ids=str)
def test_retraining_to_best_epoch_matches_stored_checkpoint(monkeypatch, extra_settings):
    original_fit = GradientLearner.fit
    epoch_counts = []

    def record_fit(learner, request):
        epoch_counts.append(request.last_checkpoint_index + 1)
        return original_fit(learner, request)

    def train_nbow():
        # The task is learned in the first epochs, so the best epoch is not the last.
        settings = TINY_SETTINGS | {"trainer.max_epochs": 6, "model.lr": 0.05} | extra_settings
        return stancelab.train(
            convert_rows_to_columns(make_separable_rows(["cats"], 40)),
            model="nbow",
            embeddings="random",
            settings=settings,
        )

    monkeypatch.setattr(GradientLearner, "fit", record_fit)
    checkpoint_model = train_nbow()
    # With no memory for checkpoints, each fold is trained again, up to the best epoch.
    monkeypatch.setattr("stancelab.training.cross_validation._CHECKPOINT_BUDGET_BYTES", 0)
    retrained_model = train_nbow()
    texts = ["says yes", "post"]
    np.testing.assert_array_equal(retrained_model.predict_proba(texts), checkpoint_model.predict_proba(texts))
    best_epoch = checkpoint_model.provenance.members[0].best_checkpoint["epoch"]
    assert best_epoch < 6
    assert epoch_counts == [6, 6, 6, 6, best_epoch, best_epoch]


@pytest.mark.parametrize("model_name", ["lstm", "lstme", "nbow"])
def test_paper_experiment_trains_each_baseline(cli, model_name):
    cli("train", *PAPER_OVERRIDES, f"model={model_name}", "hydra.run.dir=run")
    assert read_metrics("run")["name"] == f"{model_name}-paper"


def test_compare_refit_matches_refit_run(cli):
    cli("train", *PAPER_OVERRIDES, "hydra.run.dir=refit")
    cli("train", *PAPER_OVERRIDES, "cv.final=folds", "cv.compare_refit=true", "hydra.run.dir=comparison")
    assert read_metrics("comparison")["test_refit"] == read_metrics("refit")["test"]
    assert read_probabilities("comparison") != read_probabilities("refit")


@pytest.mark.parametrize(
    ("model_name", "joint"), [("tan", False), ("tan", True), ("lstme", True), ("svm", True), ("nbow", False)]
)
def test_train_learns_two_labels_from_data_frame(model_name, joint):
    settings = TINY_SETTINGS | {
        "model.joint": joint,
        "trainer.max_epochs": 12,
        "cv.select": False,
        "embeddings.width": 24,
    }
    if model_name != "svm":
        settings |= {"model.lr": 0.02, "model.batch_size": 20}
    data_frame = pd.DataFrame(make_separable_rows(["cats", "dogs"], 80))
    model = stancelab.train(data_frame, model=model_name, embeddings="random", settings=settings)
    assert model.metrics["cv"]["f_avg"] > 90
    assert model.predict(["post says yes"] * 2, ["cats", "dogs"]) == ["AGAINST", "FAVOR"]
    assert model.predict_proba("anything", "cats")[0, 2] == 0


@pytest.mark.parametrize("model_name", [*WORD_MODELS, "ensemble"])
def test_docs_example_learns_custom_labels(cli, model_name):
    write_rows("posts.csv", make_rumour_rows(0, 30))
    write_rows("dev.csv", make_rumour_rows(30, 35))
    train_argv, predict_argv = get_doc_commands("configuration.md", "Your own labels")
    cli(*train_argv, f"model={model_name}", "trainer.max_epochs=12", "embeddings.width=32")
    cli(*predict_argv)
    labels = list(KEYWORD_BY_RUMOUR_LABEL)
    metrics = read_metrics("rumours")
    assert metrics["cv"] is None
    assert metrics["dev"]["macro_f1"] == 100
    assert list(metrics["dev"]["by_class"]) == labels
    output_rows = read_rows("labelled.csv", ",")
    assert [row["predicted_stance"] for row in output_rows] == labels * 5
    for row in output_rows:
        assert sum(float(row[f"p_{label}"]) for label in labels) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("model_name", [*WORD_MODELS, "majority"])
def test_unseen_target_error_suggests_working_override(cli, model_name):
    [argv] = get_doc_commands("configuration.md", "Testing on other targets")
    argv += [f"model={model_name}", "hydra.run.dir=run"]
    stderr = cli(*(argument for argument in argv if "unseen" not in argument), expect_success=False).err
    suggested_override = re.search(" add ([^,]+),", stderr)[1]
    assert suggested_override in argv
    cli(*argv)
    assert list(read_metrics("run")["cv"]["by_target"]) == ["Remote work"]
    assert list(read_metrics("run")["test"]["by_target"]) == ["Nuclear power"]
    assert StanceModel.load("run").predict(["a text"], "Anything") != [""]


def test_unseen_targets_generalizes_across_target_folds():
    rows = []
    for target in ("cats", "dogs", "mice"):
        rows += [row | {"text": f"{target} {row['text']}"} for row in make_separable_rows([target], 20)]
    model = stancelab.train(
        convert_rows_to_columns(rows), model="svm", settings=TINY_SETTINGS | {"cv.unseen_targets": True, "cv.folds": 5}
    )
    assert model.metrics["cv"]["by_fold"] == [100] * 3
    assert model.predict(["says yes", "says no"], "birds") == ["AGAINST", "FAVOR"]


@pytest.mark.parametrize(
    ("model_name", "extra_settings"), [("nbow", {"trainer.max_epochs": 3, "model.lr": 0.05}), ("svm", {})]
)
def test_train_accepts_target_without_dev_rows(model_name, extra_settings):
    train_table = convert_rows_to_columns(make_separable_rows(["cats", "dogs"], 40))
    dev_table = convert_rows_to_columns(make_separable_rows(["cats"], 10))
    settings = TINY_SETTINGS | extra_settings
    model = stancelab.train(train_table, dev=dev_table, model=model_name, embeddings="random", settings=settings)
    assert model.metrics["dev"]["by_target"] == {"cats": 100}
    assert model.predict(["says yes"], "dogs") == ["FAVOR"]


@pytest.fixture(params=["many targets", "tiny target"])
def rows_needing_joint_model(request):
    if request.param == "many targets":
        return make_separable_rows([f"t{index}" for index in range(300)], 2)
    return make_separable_rows(["big"], 40) + make_separable_rows(["tiny"], 1)


def test_train_selects_joint_model_for_sparse_targets(cli, rows_needing_joint_model):
    assert "one model for all targets" in train_on_rows(cli, rows_needing_joint_model, "cv.near_copies=false").err
    assert read_metrics("run")["members"][0]["joint"]
    assert read_metrics("run")["test"] is None


def test_train_rejects_joint_model_without_target_input(cli, rows_needing_joint_model):
    assert "model=tan" in train_on_rows(cli, rows_needing_joint_model, "model=lstm", expect_success=False).err


def test_train_accepts_special_characters_in_overrides(cli, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    target = '"été" = 好, [x] ${y} "it\'s"'
    file_name = "数据 é=~(1),'a'.csv"
    write_rows(
        file_name, [{"words": row["text"], "y": int(row["label"] == "pro")} for row in make_separable_rows(["t"], 30)]
    )
    argv = [
        "train",
        *SMOKE_OVERRIDES,
        "data=custom",
        f"data.train=~/{file_name}",
        f"data.target={target}",
        "data.columns.text=words",
        "data.columns.label=y",
    ]
    assert "data.labels='{0:STANCE,1:STANCE}'" in cli(*argv, expect_success=False).err
    cli(*argv, "data.labels={0:AGAINST,1:FAVOR}", "hydra.run.dir=~/结果 a=b")
    assert StanceModel.load("结果 a=b").targets == [target]


def test_train_rejects_single_label(cli):
    assert (
        "two labels"
        in train_on_rows(cli, [row | {"Stance": "FAVOR"} for row in read_sample_rows()], expect_success=False).err
    )


def test_train_limits_fold_count_to_row_count(cli):
    train_on_rows(cli, make_separable_rows(["t"], 3), "cv.folds=5", "cv.near_copies=false")
    assert len(read_metrics("run")["cv"]["by_fold"]) == 3


def test_train_suggests_zero_shot_for_unseen_test_target(cli):
    test_path = write_rows("test.csv", make_separable_rows(["other"], 2))
    assert "zero_shot" in train_on_rows(cli, read_sample_rows(), f"data.test={test_path}", expect_success=False).err
