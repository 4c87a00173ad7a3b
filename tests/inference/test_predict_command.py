"""The `stancelab predict` command."""

import itertools
import os
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from stancelab import StanceModel
from stancelab.datasets.codebook import read_codebook
from stancelab.datasets.loading import SAMPLE_DIRECTORY
from tests.helpers import read_rows, read_sample_rows, run_subprocess, write_rows

STANCELAB_WITH_IMPORT_LOG = [sys.executable, "-X", "importtime", "-m", "stancelab"]
ZERO_SHOT_OPTIONS = ["--target", "电动汽车", "--describe", "electric cars"]

requires_unix = pytest.mark.skipif(sys.platform == "win32", reason="submitit's local executor needs Unix signals")


def write_post(text="hi", target="Remote work"):
    return write_rows("in.csv", [{"text": text, "target": target}])


def select_columns(rows, column_names):
    return [{name: row[name] for name in column_names} for row in rows]


def get_predicted_labels(cli_result):
    return [row["predicted_stance"] for row in cli_result.parse_rows()]


@pytest.fixture
def irregular_rows():
    """Return rows with unnormalized targets. The third has neither a text nor a target."""
    return [
        {"Note": "000", "Text": "good", "Topic": "remote  WORK"},
        {"Note": "001", "Text": "不好", "Topic": "电动 汽车"},
        {"Note": "002", "Text": " ", "Topic": ""},
        {"Note": "003", "Text": "\u200b", "Topic": "NuclearPower"},
    ]


def test_predict_preserves_input_rows(cli, tan_run_directory, irregular_rows):
    output_rows = cli("predict", tan_run_directory, write_rows("in.csv", irregular_rows)).parse_rows()
    assert select_columns(output_rows, irregular_rows[0]) == irregular_rows


def test_predict_leaves_empty_text_unlabelled(cli, tan_run_directory, irregular_rows):
    cli_result = cli("predict", tan_run_directory, write_rows("in.csv", irregular_rows))
    assert list(cli_result.parse_rows()[2].values())[3:] == [""] * 4
    assert "1 empty" in cli_result.err


def test_predict_writes_most_probable_label(cli, tan_run_directory, irregular_rows):
    output_rows = cli("predict", tan_run_directory, write_rows("in.csv", irregular_rows)).parse_rows()
    for index in (0, 1, 3):
        row = output_rows[index]
        probability_by_label = {label: float(row[f"p_{label.lower()}"]) for label in ("FAVOR", "AGAINST", "NONE")}
        assert row["predicted_stance"] == max(probability_by_label, key=probability_by_label.get)
        assert sum(probability_by_label.values()) == pytest.approx(1, abs=1e-5)


@pytest.fixture(scope="module")
def stdin_result(tan_run_directory):
    """Return the result of predicting standard input in a subprocess that logs its imports."""
    return run_subprocess(
        *STANCELAB_WITH_IMPORT_LOG, "predict", tan_run_directory, "-", "--target", "remote work", input="=one\n第二\n"
    )


@pytest.mark.slow
def test_predict_reads_standard_input(stdin_result):
    assert [row["text"] for row in stdin_result.parse_rows()] == ["=one", "第二"]


@pytest.mark.slow
def test_predict_imports_no_training_library(stdin_result):
    assert " numpy\n" in stdin_result.err
    for module_name in ("pytorch_lightning", "hydra", "wandb", "transformers", "numba"):
        assert f" {module_name}\n" not in stdin_result.err


@pytest.mark.parametrize("argv", [["--help"], ["predict"], ["train", "model=tna"], ["train", "cv.folds=1"]])
def test_cli_help_or_usage_error_does_not_import_torch(argv):
    cli_result = run_subprocess(*STANCELAB_WITH_IMPORT_LOG, *argv, expect_success=argv == ["--help"])
    assert " stancelab.cli\n" in cli_result.err
    assert " torch\n" not in cli_result.err


def test_cli_help_does_not_import_numpy():
    import_log = run_subprocess(*STANCELAB_WITH_IMPORT_LOG, "--help").err
    assert " stancelab.commands.options\n" in import_log
    assert " numpy\n" not in import_log


@pytest.mark.parametrize(
    ("row", "options", "expected_message"),
    [
        ({"text": "hi"}, [], "--target"),
        ({"text": "hi"}, ["--target", "Cats"], "'Nuclear power'"),
        ({"text": "hi", "target": "Cats"}, [], "line 2"),
        ({"text": "hi", "target": "Remote work"}, ["--target", "Nuclear power"], "but --target is"),
    ],
    ids=["missing", "unknown option", "unknown cell", "conflicting"],
)
def test_predict_rejects_invalid_target(cli, tan_run_directory, row, options, expected_message):
    cli_result = cli("predict", tan_run_directory, write_rows("in.csv", [row]), *options, expect_success=False)
    assert expected_message in cli_result.err
    assert cli_result.out == ""


def test_predict_rejects_symlink_to_input_as_output(cli, tan_run_directory):
    input_path = write_post()
    Path("link.csv").symlink_to(input_path)
    assert (
        "overwrite the input"
        in cli("predict", tan_run_directory, input_path, "-o", "link.csv", expect_success=False).err
    )


def test_predict_rejects_run_file_as_output(cli, tan_run_directory):
    assert (
        "finished run"
        in cli(
            "predict",
            tan_run_directory,
            write_post(),
            "-o",
            tan_run_directory / "predictions.tsv",
            expect_success=False,
        ).err
    )


def test_predict_failure_preserves_existing_output(cli, tan_run_directory):
    Path("out.csv").write_text("earlier")
    cli_result = cli(
        "predict", tan_run_directory, write_post(target="Cats"), "-o", "out.csv", "--overwrite", expect_success=False
    )
    assert "'Cats'" in cli_result.err
    assert Path("out.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("last_line", "output_path", "expected_message"),
    [
        ("Cats,hi", "-", "line 12"),
        ("Remote work,a,b", "-", "line 12"),
        ("Remote work," + "a" * 40_000, "out.xlsx", "32,767"),
        ("Remote work,hi", "in.csv/out.csv", "Cannot write"),
    ],
    ids=["target", "ragged", "too long for Excel", "unwritable"],
)
def test_predict_validates_before_first_prediction(
    cli, tan_run_directory, monkeypatch, last_line, output_path, expected_message
):
    monkeypatch.setattr("stancelab.inference.batch_prediction._MAX_CHUNK_CHARACTERS", 1)
    monkeypatch.setattr(
        StanceModel, "predict_posts", lambda *_: pytest.fail("Prediction started before validation ended.")
    )
    Path("in.csv").write_text("Target,Text\n" + "Remote work,fine\n" * 10 + last_line)
    cli_result = cli("predict", tan_run_directory, "in.csv", "-o", output_path, expect_success=False)
    assert expected_message in cli_result.err
    assert cli_result.out == ""


def test_predict_leaves_placeholder_text_unlabelled(cli, tan_run_directory):
    texts = ["[deleted]", "[removed]", "[ Removed by Reddit ]", "#NAME?", "I [deleted] it"]
    input_path = write_rows("in.csv", [{"body": text} for text in texts])
    cli_result = cli("predict", tan_run_directory, input_path, "--target", "Remote work")
    assert list(map(bool, get_predicted_labels(cli_result))) == [False, False, False, False, True]
    assert "4 empty" in cli_result.err


def test_predict_escapes_control_characters_in_error(cli, tan_run_directory):
    assert (
        "\x1b"
        not in cli("predict", tan_run_directory, write_post("\x1b[2Jhi", "\x1b[2JCats"), expect_success=False).err
    )


def test_predict_escapes_control_characters_only_on_terminal(cli, tan_run_directory, monkeypatch):
    input_path = write_post("\x1b[2Jhi")
    assert cli("predict", tan_run_directory, input_path).parse_rows()[0]["text"] == "\x1b[2Jhi"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("predict", tan_run_directory, input_path).parse_rows()[0]["text"] == "\\x1b[2Jhi"


def test_predict_logs_progress_without_terminal(cli, tan_run_directory, monkeypatch):
    monkeypatch.setattr("stancelab.utils.console._LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("stancelab.inference.batch_prediction._MAX_CHUNK_CHARACTERS", 2000)
    stderr = cli("predict", tan_run_directory, SAMPLE_DIRECTORY / "test.tsv").err
    post_counts = re.findall(r"Labelling: (\d+) of 80 posts, \d+:\d+ left", stderr)
    assert int(post_counts[0]) < int(post_counts[-1]) == 80


def test_predict_resumes_slow_model_from_cache(cli, tan_run_directory, monkeypatch):
    argv = ["predict", tan_run_directory, SAMPLE_DIRECTORY / "test.tsv"]
    expected_labels = get_predicted_labels(cli(*argv))
    original_predict = StanceModel.predict_posts
    predicted_texts = []
    call_indices = itertools.count()

    def interrupt_third_call(model, posts):
        if next(call_indices) == 2:
            raise KeyboardInterrupt
        predicted_texts.extend(posts.texts)
        return original_predict(model, posts)

    monkeypatch.setattr(StanceModel, "is_slow", True)
    monkeypatch.setattr(StanceModel, "predict_posts", interrupt_third_call)
    monkeypatch.setattr("stancelab.inference.batch_prediction.get_max_chunk_rows", lambda *_: 30)
    cli(*argv, expect_success=False)
    assert len(predicted_texts) == 60
    assert get_predicted_labels(cli(*argv)) == expected_labels
    assert len(predicted_texts) == 80


@pytest.mark.slow
@requires_unix
def test_predict_slurm_array_matches_single_process(cli, tan_run_directory):
    rows = [*read_sample_rows()[:2], read_sample_rows()[0] | {"Tweet": ""}, *read_sample_rows("test")[::10]]
    argv = ["predict", tan_run_directory, write_rows("in.csv", rows), "--confidence"]
    expected = pd.DataFrame(cli(*argv).parse_rows())
    actual = pd.DataFrame(cli(*argv, "--slurm", 2, "--slurm-option", "cluster=local").parse_rows())
    numeric_columns = ["p_favor", "p_against", "p_none", "confidence"]
    pd.testing.assert_frame_equal(actual.drop(columns=numeric_columns), expected.drop(columns=numeric_columns))
    np.testing.assert_allclose(
        actual[numeric_columns].apply(pd.to_numeric), expected[numeric_columns].apply(pd.to_numeric), atol=1e-5
    )
    assert os.listdir() == ["in.csv"]


@requires_unix
@pytest.mark.parametrize(
    "options",
    [["--slurm-option", "cluster=nowhere"], ["--slurm-option", "cluster=local", "--slurm-option", "no_such=1"]],
)
def test_predict_rejects_invalid_slurm_option(cli, tan_run_directory, options):
    input_path = write_rows("in.csv", read_sample_rows()[:2])
    assert (
        "The Slurm array failed"
        in cli("predict", tan_run_directory, input_path, "--slurm", 2, *options, expect_success=False).err
    )
    assert os.listdir() == ["in.csv"]


@pytest.mark.slow
def test_predict_preserves_wide_rows_across_chunks(cli, tan_run_directory):
    rows = [{"Text": f"post {index}", "Page": f"{index:<100000}."} for index in range(450)]
    cli("predict", tan_run_directory, write_rows("in.csv", rows), "--target", "Remote work", "-o", "out.csv")
    assert select_columns(read_rows("out.csv", ","), rows[0]) == rows


@pytest.mark.slow
def test_predict_works_without_numba_cache(tan_run_directory):
    # This locator accepts only modules in a zip file, so Numba finds no cache directory.
    environment = {**os.environ, "NUMBA_CACHE_LOCATOR_CLASSES": "ZipCacheLocator"}
    command = [sys.executable, "-m", "stancelab", "predict", tan_run_directory, "--target", "Remote work"]
    assert len(run_subprocess(*command, input="one post\n" * 40, env=environment).parse_rows()) == 40


def test_predict_passes_options_to_zero_shot_model(cli, tan_run_directory, monkeypatch):
    calls = []

    def create_fake_zero_shot(encoder, language, device, labels, codebook):
        calls.append((language, read_codebook(codebook)))
        return StanceModel.load(tan_run_directory)

    monkeypatch.setattr(StanceModel, "zero_shot", create_fake_zero_shot)
    Path("posts.txt").write_text("我支持\n太贵了\n", encoding="utf-8")
    assert (
        len(cli("predict", "zero-shot", "posts.txt", *ZERO_SHOT_OPTIONS, "--labels", "FAVOR,AGAINST").parse_rows()) == 2
    )
    [(language, label_set)] = calls
    assert language == "zh"
    assert label_set.names == ("FAVOR", "AGAINST")
    assert label_set.descriptions == {"电动汽车": "electric cars"}


def test_predict_rejects_description_for_trained_model(cli, tan_run_directory):
    Path("posts.txt").write_text("我支持\n太贵了\n", encoding="utf-8")
    assert (
        "is for zero-shot"
        in cli("predict", tan_run_directory, "posts.txt", *ZERO_SHOT_OPTIONS, expect_success=False).err
    )


def test_predict_accepts_file_after_option(cli, tan_run_directory):
    input_path = write_rows("posts.csv", [{"text": "hello"}])
    assert len(cli("predict", tan_run_directory, "--target", "Remote work", input_path).parse_rows()) == 1
