"""An output is replaced only if it still holds what the same command wrote."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openpyxl
import pytest

from stancelab import StanceError
from stancelab.tables.overwrite import MANIFEST_NAME, prepare_output
from stancelab.utils.filesystem import atomic_write
from tests.helpers import read_rows, write_rows

KILLED_WRITER_SCRIPT = """
import os, pathlib
from stancelab.utils.filesystem import atomic_write
with atomic_write(pathlib.Path("out.csv")) as path:
    path.write_text("half")
    os._exit(0)
"""


@pytest.fixture
def predict_to_file(run_predict):
    """Return a function that runs `stancelab predict` on one post, with its first argument as the output path."""
    input_path = write_rows("in.csv", [{"text": "hi", "target": "Remote work"}])
    return lambda *arguments, expect_success=True: run_predict(
        input_path, "-o", *arguments, expect_success=expect_success
    )


def list_file_names():
    return {path.name for path in Path().iterdir()}


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.jsonl", "out.parquet"])
def test_predict_replaces_its_unedited_output(predict_to_file, name):
    predict_to_file(name, "--confidence")
    previous_content = Path(name).read_bytes()
    predict_to_file(name)
    assert Path(name).read_bytes() != previous_content
    assert list_file_names() == {"in.csv", name, MANIFEST_NAME}


def test_predict_keeps_a_corrected_cell(predict_to_file):
    predict_to_file("out.csv")
    corrected_rows = [row | {"predicted_stance": "corrected"} for row in read_rows("out.csv", ",")]
    write_rows("out.csv", corrected_rows)
    assert "out.csv was edited" in predict_to_file("out.csv", expect_success=False).err
    assert read_rows("out.csv", ",") == corrected_rows


def test_predict_keeps_an_added_sheet(predict_to_file):
    predict_to_file("out.xlsx")
    workbook = openpyxl.load_workbook("out.xlsx")
    workbook.create_sheet("Notes")["A1"] = "mine"
    workbook.save("out.xlsx")
    assert "--overwrite" in predict_to_file("out.xlsx", expect_success=False).err
    assert "Notes" in openpyxl.load_workbook("out.xlsx").sheetnames


def test_predict_replaces_any_file_with_overwrite(predict_to_file):
    Path("out.csv").write_text("mine")
    assert "not a recorded output" in predict_to_file("out.csv", expect_success=False).err
    predict_to_file("out.csv", "--overwrite")
    assert read_rows("out.csv", ",")[0]["text"] == "hi"


@pytest.mark.parametrize("manifest", ["", "{", "[1]", '{"a": 1}', '[["out.csv"]]'])
def test_prepare_output_fails_if_the_manifest_is_corrupt(manifest):
    prepare_output(Path("out.csv"), "predict").write_text("first")
    Path(MANIFEST_NAME).write_text(manifest)
    with pytest.raises(StanceError, match="--overwrite"):
        prepare_output(Path("out.csv"), "predict")


def test_prepare_output_rejects_the_output_of_another_command():
    prepare_output(Path("out.csv"), "agree").write_text("merged")
    with pytest.raises(StanceError, match="not a recorded output of this command"):
        prepare_output(Path("out.csv"), "predict")


def test_prepare_output_recognizes_a_moved_directory():
    prepare_output(Path("old/out.csv"), "predict").write_text("first")
    Path("old").rename("new")
    prepare_output(Path("new/out.csv"), "predict").write_text("second")
    assert Path("new/out.csv").read_text() == "second"


def test_output_file_edited_during_the_command_keeps_both_versions():
    prepare_output(Path("out.csv"), "predict").write_text("first")
    output_file = prepare_output(Path("out.csv"), "predict")
    Path("out.csv").write_text("edited")
    with pytest.raises(StanceError, match="the new output is in out-"):
        output_file.write_text("second")
    assert Path("out.csv").read_text() == "edited"
    assert [path.read_text() for path in Path().glob("out-*.csv")] == ["second"]


def test_output_files_written_in_parallel_are_all_recorded():
    def write_output_repeatedly(index):
        for iteration in range(3):
            prepare_output(Path(f"{index % 3}.csv"), "predict").write_text(f"{index} {iteration}")

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(write_output_repeatedly, range(6)))
    assert list_file_names() == {"0.csv", "1.csv", "2.csv", MANIFEST_NAME}


def test_atomic_write_keeps_the_temporary_file_of_a_running_writer():
    with atomic_write(Path("out.csv")) as first_path:
        first_path.write_text("first")
        with atomic_write(Path("out.csv")) as second_path:
            second_path.write_text("second")
    assert Path("out.csv").read_text() == "first"
    assert list_file_names() == {"out.csv"}


def test_atomic_write_removes_the_temporary_file_of_a_killed_writer():
    subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT], check=True)
    assert [path.read_text() for path in Path().glob(".partial-*.csv")] == ["half"]
    with atomic_write(Path("out.csv")) as path:
        path.write_text("whole")
    assert list_file_names() == {"out.csv"}
