"""The `score` command and `stancelab.score`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab.core.labels import STANCES
from stancelab.datasets.loading import SAMPLE_DIRECTORY
from tests.helpers import read_metrics, read_rows, read_sample_rows, run_subprocess, write_rows

LABELS = STANCES.names
TEST_SET_PATH = SAMPLE_DIRECTORY / "test.tsv"
# Three annotators' numeric labels, and the options that read them.
ANNOTATED_TABLE = {"words": ["a", "b", "c", "d"], "ann": [1, 0, 1, 1], "bo": [1, 0, 0, 1], "cy": [1, 1, 0, None]}
ANNOTATED_TABLE_OPTIONS = {
    "labels": {1: "FAVOR", 0: "AGAINST"},
    "columns": {"text": "words", "label": ["ann", "bo", "cy"]},
}
PREDICTED_LABELS = ["FAVOR", "AGAINST", "FAVOR", "FAVOR"]


def write_labels(path, labels):
    rows = [
        {"ID": index, "Target": "T", "Tweet": f"post {index}", "Stance": label} for index, label in enumerate(labels)
    ]
    return write_rows(path, rows)


def run_score_command(cli, *argv):
    return json.loads(cli("score", *argv, "--json").out)


def test_score_counts_misclassified_none_rows_as_errors(cli):
    gold_path = write_labels("gold.csv", ["None", "neutral", "pro", "反对"])
    predictions_path = write_labels("predictions.csv", ["FAVOUR", "con", "支持", "against"])
    scores = run_score_command(cli, gold_path, predictions_path)
    assert scores["f_avg"] == pytest.approx(200 / 3)
    assert scores["confusion"] == [[1, 0, 0], [0, 1, 0], [1, 1, 0]]
    assert scores["by_class"]["FAVOR"] == pytest.approx({"precision": 50, "recall": 100, "f1": 200 / 3})


@pytest.mark.parametrize("output_name", ["out.xlsx", "out.csv", "out.jsonl", None])
def test_score_equals_the_run_metrics(cli, tan_run_directory, output_name):
    if output_name:
        cli("predict", tan_run_directory, TEST_SET_PATH, "-o", output_name)
    scores = run_score_command(cli, TEST_SET_PATH, output_name or tan_run_directory / "predictions.tsv")
    for key in ("f_avg", "f_avg_target_mean", "by_target"):
        assert scores[key] == pytest.approx(read_metrics(tan_run_directory)["test"][key])


@pytest.mark.parametrize(
    ("transform_rows", "message"),
    [
        (lambda rows: rows[1:], "80 rows"),
        (lambda rows: rows[::-1], "its ID"),
        (lambda rows: [row | {"Target": "Other"} for row in rows], "its target"),
        (lambda rows: [row | {"Tweet": "other"} for row in rows], "its text"),
        (lambda rows: [rows[0] | {"Stance": ""}, *rows[1:]], "no prediction"),
    ],
)
def test_score_rejects_misaligned_rows(cli, transform_rows, message):
    predictions_path = write_rows("predictions.csv", transform_rows(read_sample_rows("test")))
    assert message in cli("score", TEST_SET_PATH, predictions_path, expect_success=False).err


def test_score_requires_a_mapping_for_numeric_labels(cli):
    gold_path = write_labels("gold.csv", ["1", "-1.0", "0", "UNKNOWN"])
    predictions_path = write_labels("predictions.csv", [*LABELS, "NONE"])
    assert "--labels=" in cli("score", gold_path, predictions_path, expect_success=False).err
    scores = run_score_command(cli, gold_path, predictions_path, "--labels=-1:against,0:none,1:favor")
    assert scores["f_avg"] == 100
    assert scores["skipped"] == 1


def test_score_prints_markup_in_targets_literally(cli):
    Path("gold.csv").write_text("Target,Text,Stance\n[/bold] :smile:,a,FAVOR\n\x1b[2Jwiped,b,FAVOR\n")
    stdout = cli("score", "gold.csv", "gold.csv").out
    assert "[/bold] :smile:" in stdout
    assert "\\x1b[2Jwiped" in stdout


def test_score_does_not_import_torch():
    argv = ["score", TEST_SET_PATH, TEST_SET_PATH, "--json"]
    result = run_subprocess(sys.executable, "-X", "importtime", "-m", "stancelab", *argv)
    assert json.loads(result.out)["f_avg"] == 100
    assert " torch\n" not in result.err


def test_score_matches_ids_written_as_decimals(cli):
    rows = read_sample_rows("test")
    predictions_path = write_rows("predictions.csv", [{**row, "ID": f"{row['ID']}.0"} for row in rows])
    assert run_score_command(cli, write_rows("gold.csv", rows), predictions_path)["f_avg"] == 100


@pytest.mark.parametrize("rounded_id", ["1.8E+18", "1,8E+18", "1800000000000000000"])
def test_score_matches_ids_rounded_by_excel_only_if_the_texts_match(cli, rounded_id):
    rows = [
        {"id": 1_800_000_000_000_000_001 + index, "text": f"post {index}", "stance": LABELS[index % 3]}
        for index in range(6)
    ]
    predictions_path = write_rows("predictions.csv", rows)
    gold_rows = [row | {"id": rounded_id} for row in rows]
    assert run_score_command(cli, write_rows("gold.csv", gold_rows), predictions_path)["f_avg"] == 100
    assert (
        "its text" in cli("score", write_rows("gold.csv", gold_rows[::-1]), predictions_path, expect_success=False).err
    )


def test_score_of_perfect_predictions_ignores_an_absent_label():
    gold_path = write_labels("gold.csv", ["FAVOR", "NONE"] * 3)
    scores = stancelab.score(gold_path, gold_path)
    assert scores["f_avg"] == scores["macro_f1"] == 100


@pytest.fixture
def many_targets_path():
    """A file with 40 targets of one row each."""
    rows = [{"Target": f"claim {index}", "Text": "a", "Stance": LABELS[index % 3]} for index in range(40)]
    return write_rows("gold.csv", rows)


def test_score_target_mean_ignores_the_labels_absent_from_a_target(many_targets_path):
    scores = stancelab.score(many_targets_path, many_targets_path)
    assert scores["f_avg_target_mean"] == scores["macro_f1_target_mean"] == 100


def test_score_omits_target_rows_for_many_targets(cli, many_targets_path):
    stdout = cli("score", many_targets_path, many_targets_path).out
    assert "claim" not in stdout
    assert stdout.index("Pooled") < stdout.index("Target mean")


@pytest.fixture
def training_rows():
    """Thirty of `tan_run_directory`'s training rows, the first as a retweet."""
    rows = read_sample_rows()[:30]
    rows[0]["Tweet"] = f"RT @someone: {rows[0]['Tweet']} https://t.co/x"
    return rows


def test_score_excludes_the_rows_marked_as_training_rows(cli, tan_run_directory, training_rows):
    gold_path = write_rows("gold.csv", training_rows + read_sample_rows("test"))
    assert "trained on 30 of them" in cli("predict", tan_run_directory, gold_path, "-o", "out.csv").err
    assert [row["in_training"] for row in read_rows("out.csv", ",")] == ["yes"] * 30 + ["no"] * 80
    result = cli("score", gold_path, "out.csv", "--json")
    assert "30 training row(s) of this model left out" in result.err
    assert json.loads(result.out)["confusion"] == read_metrics(tan_run_directory)["test"]["confusion"]
    assert stancelab.score(gold_path, "out.csv", keep_training_rows=True)["rows"] == 110


def test_score_rejects_a_file_of_only_training_rows(cli, tan_run_directory, training_rows):
    cli("predict", tan_run_directory, write_rows("gold.csv", training_rows), "-o", "out.xlsx")
    result = cli("score", "gold.csv", "out.xlsx", expect_success=False)
    assert "All 30 labelled rows are training rows" in result.err
    assert result.out == ""


@pytest.mark.parametrize(
    "predictions",
    [PREDICTED_LABELS, np.array([1, 0, 1, 1]), {"words": ANNOTATED_TABLE["words"], "stance": PREDICTED_LABELS}],
    ids=["list", "array", "table"],
)
def test_score_accepts_in_memory_predictions(predictions):
    scores = stancelab.score(ANNOTATED_TABLE, predictions, **ANNOTATED_TABLE_OPTIONS)
    assert scores["confusion"] == [[2, 0, 0], [1, 1, 0], [0, 0, 0]]


def test_score_rejects_a_list_of_the_wrong_length():
    with pytest.raises(stancelab.StanceError, match="4 rows, but there are 3 predictions"):
        stancelab.score(ANNOTATED_TABLE, PREDICTED_LABELS[:3], **ANNOTATED_TABLE_OPTIONS)


def test_score_rejects_an_unknown_metric():
    with pytest.raises(stancelab.StanceError, match="Unknown metric"):
        stancelab.score(ANNOTATED_TABLE, PREDICTED_LABELS, metric="f1", **ANNOTATED_TABLE_OPTIONS)


def test_score_rejects_an_unknown_column_role():
    with pytest.raises(stancelab.StanceError, match="columns"):
        stancelab.score(ANNOTATED_TABLE, PREDICTED_LABELS, columns={"txt": "words"})
