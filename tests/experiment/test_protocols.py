"""`evaluation=leave_one_target_out` and `evaluation=cross_target`."""

import shlex
from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab.cli import main
from stancelab.datasets import target_splits
from stancelab.datasets.loading import read_corpus
from stancelab.datasets.settings import DataSettings
from stancelab.experiment import protocols
from stancelab.experiment.retraining import build_retrain_command
from stancelab.experiment.run_directory import read_run_config
from tests.helpers import SMOKE_OVERRIDES, compute_f_avg, read_metrics, read_rows, write_rows
from tests.training_helpers import convert_rows_to_columns, read_details, read_probabilities, train_on_rows

TARGETS = ["Taxes", "Trams", "Tolls"]
LEAVE_ONE_OUT = "evaluation=leave_one_target_out"
SVM_OVERRIDES = ["model=svm", "model.c=[1,3]"]
CROSS_TARGET = "evaluation=cross_target"


def make_rows(row_count, seed, targets=TARGETS):
    """Return rows with interleaved targets, whose texts are unique and mostly contain their label's keyword."""
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(row_count):
        label = rng.choice(["FAVOR", "AGAINST", "NONE"])
        keyword = label.lower() if rng.random() < 0.7 else "perhaps"
        text = f"{keyword} {rng.bytes(6).hex()} {rng.bytes(6).hex()}"
        rows.append({"id": f"{seed}-{index}", "text": text, "target": targets[index % len(targets)], "label": label})
    return rows


TRAIN_ROWS = make_rows(60, seed=0)
TEST_ROWS = make_rows(30, seed=1)


def train_with_test_file(cli, *overrides, rows=TRAIN_ROWS, test_rows=TEST_ROWS, **options):
    write_rows("test.csv", test_rows)
    return train_on_rows(cli, rows, *SVM_OVERRIDES, "data.test=test.csv", *overrides, **options)


@pytest.fixture(scope="module")
def leave_one_out_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("protocol")
    train_path = write_rows(directory / "train.csv", TRAIN_ROWS)
    test_path = write_rows(directory / "test.csv", TEST_ROWS)
    overrides = [*SMOKE_OVERRIDES, *SVM_OVERRIDES, "data=custom", f"data.train={train_path}", f"data.test={test_path}"]
    assert main(["train", *overrides, LEAVE_ONE_OUT, f"hydra.run.dir={directory / 'run'}"]) == 0
    return directory / "run"


def create_splits(evaluation, test_rows=TEST_ROWS, **data_settings):
    tables = {"train": convert_rows_to_columns(TRAIN_ROWS), "test": convert_rows_to_columns(test_rows)}
    settings = DataSettings(**data_settings)
    return target_splits.create_target_splits(evaluation, read_corpus(settings, tables).corpus, settings)


def compute_submission_f_avg(submitted_rows, gold_rows):
    label_by_id = {row["id"]: row["label"] for row in gold_rows}
    return compute_f_avg([label_by_id[row["ID"]] for row in submitted_rows], [row["Stance"] for row in submitted_rows])


def test_leave_one_target_out_scores_the_whole_test_file_in_order(leave_one_out_run):
    submitted_rows = read_rows(leave_one_out_run / "predictions.tsv")
    assert [row["ID"] for row in submitted_rows] == [row["id"] for row in TEST_ROWS]
    scores = read_metrics(leave_one_out_run)["test"]
    assert scores["f_avg"] == pytest.approx(compute_submission_f_avg(submitted_rows, TEST_ROWS))
    for target in TARGETS:
        target_rows = [row for row in submitted_rows if row["Target"] == target]
        assert scores["by_target"][target] == pytest.approx(compute_submission_f_avg(target_rows, TEST_ROWS))


def test_leave_one_target_out_keeps_the_order_of_repeated_posts(cli):
    test_rows = [{**row, "target": target} for target in ("Trams", "TAXES", "Trams") for row in TEST_ROWS[:3]]
    train_with_test_file(cli, "model.c=1", LEAVE_ONE_OUT, test_rows=test_rows)
    submitted_keys = [(row["ID"], row["Target"].upper()) for row in read_rows("run/predictions.tsv")]
    assert submitted_keys == [(row["id"], row["target"].upper()) for row in test_rows]


def test_leave_one_target_out_split_equals_a_run_that_holds_out_its_target(cli, leave_one_out_run):
    train_with_test_file(cli, "data.test_targets=Trams", "cv.unseen_targets=true", run_directory="single")
    assert read_probabilities(leave_one_out_run / "target_splits/2-without-Trams") == read_probabilities("single")


@pytest.mark.parametrize(
    ("evaluation", "split_name"), [(LEAVE_ONE_OUT, "1-without-Taxes"), (CROSS_TARGET, "2-from-Trams")]
)
def test_protocol_predictions_do_not_depend_on_held_out_labels(cli, evaluation, split_name):
    def relabel_taxes(rows):
        return [{**row, "label": "AGAINST"} if row["target"] == "Taxes" else row for row in rows[3:]] + rows[:3]

    def train(run_directory, transform):
        write_rows("dev.csv", transform(make_rows(30, seed=2)))
        rows_by_split = {"rows": transform(TRAIN_ROWS), "test_rows": transform(TEST_ROWS)}
        train_with_test_file(cli, evaluation, "data.dev=dev.csv", run_directory=run_directory, **rows_by_split)
        return read_probabilities(f"{run_directory}/target_splits/{split_name}")

    assert train("relabelled", relabel_taxes) == train("original", lambda rows: rows[3:] + rows[:3])


def test_leave_one_target_out_without_test_file_scores_every_training_row(cli):
    train_on_rows(cli, TRAIN_ROWS, "model=majority", LEAVE_ONE_OUT)
    metrics = read_metrics("run")
    assert [row["ID"] for row in read_rows("run/predictions.tsv")] == [row["id"] for row in TRAIN_ROWS]
    assert metrics["majority"]["by_target"] == metrics["test"]["by_target"]
    assert metrics["cv"] is None


def test_create_target_splits_shares_one_model_among_targets_without_training_rows():
    splits = create_splits("leave_one_target_out", make_rows(30, 1, ["Zoos", "TAXES", "Dams"]))
    assert [split.test_targets for split in splits] == [["Taxes"], ["Zoos", "Dams"]]


def test_create_target_splits_obeys_target_lists():
    splits = create_splits("leave_one_target_out", train_targets=["Taxes", "Trams"], test_targets=["Trams", "Tolls"])
    assert [(split.train_targets, split.test_targets) for split in splits] == [
        (["Taxes"], ["Trams"]),
        (["Taxes", "Trams"], ["Tolls"]),
    ]


def test_cross_target_matrix_has_each_pair_of_distinct_targets(cli):
    output = train_with_test_file(cli, CROSS_TARGET).out
    submitted_rows = read_rows("run/predictions.tsv")
    scores = read_metrics("run")["test"]
    assert "Trained on" in output
    assert list(scores["matrix"]) == TARGETS
    for source, cell_by_target in scores["matrix"].items():
        assert list(cell_by_target) == [target for target in TARGETS if target != source]
        for target, cell in cell_by_target.items():
            cell_rows = [row for row in submitted_rows if (row["Source"], row["Target"]) == (source, target)]
            assert list(cell) == ["f_avg", "macro_f1", "accuracy", "mcc"]
            assert cell["f_avg"] == pytest.approx(compute_submission_f_avg(cell_rows, TEST_ROWS))
    taxes_scores = [scores["matrix"][source]["Taxes"]["f_avg"] for source in ("Trams", "Tolls")]
    assert scores["by_target"]["Taxes"] == pytest.approx(np.mean(taxes_scores))
    assert scores["f_avg_target_mean"] == pytest.approx(np.mean(list(scores["by_target"].values())))


def test_protocol_resumes_from_finished_splits(cli, monkeypatch):
    overrides = ["model=nbow", "logger=csv", LEAVE_ONE_OUT, "data.test_targets=[Taxes,Trams]"]
    train_on_rows(cli, TRAIN_ROWS, *overrides, run_directory="unbroken")
    run_experiment = protocols.run_experiment
    started_splits = []

    def interrupt_second_split(settings, *arguments):
        started_splits.append(settings.data.test_targets)
        if len(started_splits) == 2:
            raise KeyboardInterrupt
        return run_experiment(settings, *arguments)

    monkeypatch.setattr(protocols, "run_experiment", interrupt_second_split)
    train_on_rows(cli, TRAIN_ROWS, *overrides, expect_success=False)
    assert "no finished run" in cli("report", "run", expect_success=False).err
    train_on_rows(cli, TRAIN_ROWS, *overrides)
    assert started_splits == [["Taxes"], ["Trams"], ["Trams"]]
    assert read_details("run") == read_details("unbroken")
    assert read_rows("run/curves.csv", ",") == read_rows("unbroken/curves.csv", ",")


def test_protocol_reuses_a_finished_job(cli):
    overrides = ["model=majority", LEAVE_ONE_OUT, "data.test_targets=Taxes", "cv.unseen_targets=true"]
    train_on_rows(cli, TRAIN_ROWS, *overrides)
    assert "Already finished" in train_on_rows(cli, TRAIN_ROWS, *overrides).err


def test_load_names_a_split_of_a_protocol_run(leave_one_out_run):
    with pytest.raises(stancelab.StanceError, match=r"such as .*1-without-Taxes"):
        stancelab.StanceModel.load(leave_one_out_run)


@pytest.mark.parametrize(
    ("evaluation", "options", "expected_message"),
    [
        ("leave_one_target_out", {"train_targets": "Taxes"}, "other than the test target 'Taxes'"),
        ("cross_target", {"train_targets": "Taxes", "test_targets": "Taxes"}, "other than the test target 'Taxes'"),
        ("cross_target", {"test_targets": "Tax"}, "data.test_targets names 'Tax'"),
        ("cross_target", {"test_rows": [{"text": "Lower them", "target": "Taxes"}]}, "needs labelled test rows"),
        ("cross_target", {}, "would train 3 models, and the limit is 2"),
    ],
)
def test_create_target_splits_rejects_unsuitable_data(monkeypatch, evaluation, options, expected_message):
    monkeypatch.setattr(target_splits, "MAX_TARGET_SPLITS", 2)
    with pytest.raises(stancelab.StanceError, match=expected_message):
        create_splits(evaluation, **options)


def test_protocol_is_rejected_in_a_search(cli):
    result = cli("train", LEAVE_ONE_OUT, "score_test=false", expect_success=False)
    assert "the search would select settings on those targets" in result.err


def test_protocol_error_names_the_split(cli):
    rows = [{**row, "label": "NONE"} if row["target"] == "Taxes" else row for row in TRAIN_ROWS]
    assert "'from Taxes'" in train_on_rows(cli, rows, "model=svm", CROSS_TARGET, expect_success=False).err


def test_train_function_rejects_evaluation():
    with pytest.raises(stancelab.StanceError, match="needs the command `stancelab train`"):
        stancelab.train(write_rows("train.csv", TRAIN_ROWS), settings={"evaluation": "cross_target"})


@pytest.mark.parametrize("evaluation", [LEAVE_ONE_OUT, CROSS_TARGET])
def test_retrain_command_of_a_split_trains_that_split(cli, evaluation):
    targets = ["Taxes", "Trams, and buses"]
    write_rows("train.csv", make_rows(30, seed=0, targets=targets))
    cli(
        "train",
        *SMOKE_OVERRIDES,
        "model=majority",
        "data=custom",
        "data.train=train.csv",
        evaluation,
        "hydra.run.dir=job",
    )
    split_directory = min(Path("job/target_splits").iterdir())
    corrections_path = write_rows("fixes.csv", make_rows(2, seed=2, targets=targets))
    cli(*shlex.split(build_retrain_command(split_directory / "model", Path(corrections_path)))[1:])
    settings = read_run_config(Path(f"{split_directory.name}-corrected")).settings
    expected = read_run_config(split_directory).settings
    assert settings["data"].pop("corrections") != expected["data"].pop("corrections")
    assert settings == expected
