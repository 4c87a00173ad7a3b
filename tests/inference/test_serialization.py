"""The files of a saved model, and their integrity checks."""

import shutil
from pathlib import Path

import pytest

from stancelab import StanceError, StanceModel


def truncate_file(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_save_writes_only_json_or_safetensors(tan_run_directory):
    assert {path.suffix for path in (tan_run_directory / "model").rglob("*.*")} == {".json", ".safetensors"}


def test_save_gives_all_files_same_permissions(tan_run_directory):
    assert len({path.stat().st_mode for path in (tan_run_directory / "model").rglob("*.*")}) == 1


@pytest.mark.parametrize("corrupt_file", [truncate_file, flip_bit, Path.unlink])
def test_load_names_corrupt_file(tan_run_directory, corrupt_file):
    shutil.copytree(tan_run_directory / "model", "copy")
    paths = list(Path("copy").rglob("*.*"))
    assert paths
    for path in paths:
        original_content = path.read_bytes()
        corrupt_file(path)
        with pytest.raises(StanceError, match=path.name):
            StanceModel.load("copy")
        path.write_bytes(original_content)


def test_load_rejects_newer_format():
    Path("model.json").write_text('{"format_version": 4}')
    with pytest.raises(StanceError, match="format version 4"):
        StanceModel.load(".")
