"""A run never overwrites a finished run or a user's files."""

import json
import shutil
from pathlib import Path

from tests.helpers import REPOSITORY_ROOT, read_metrics, read_sample_rows
from tests.training_helpers import train_on_rows


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*.*")}


def test_train_does_not_overwrite_finished_run(cli):
    rows = read_sample_rows()
    train_on_rows(cli, rows, "model=majority")
    original_files = read_files("run")
    assert "Already finished" in train_on_rows(cli, rows, "model=majority").err
    assert "finished run" in train_on_rows(cli, rows, "model=svm", expect_success=False).err
    assert "finished run" in train_on_rows(cli, rows[1:], "model=majority", expect_success=False).err
    assert read_files("run") == original_files


def test_train_does_not_overwrite_user_directory_in_failed_run(cli):
    rows = read_sample_rows()
    train_on_rows(cli, rows[:1], expect_success=False)
    Path("run/model").mkdir()
    assert "would overwrite" in train_on_rows(cli, rows, expect_success=False).err


def test_train_does_not_overwrite_run_of_earlier_release(cli):
    shutil.copytree(REPOSITORY_ROOT / "tests" / "fixtures" / "format-1", "run")
    overrides = [*json.loads(Path("run/config.json").read_bytes())["overrides"], "hydra.run.dir=run"]
    original_files = read_files("run")
    cli_result = cli("train", *overrides)
    assert "Already finished, by stancelab 0." in cli_result.err
    assert f"{read_metrics('run')['test']['f_avg']:.2f}" in cli_result.out
    assert "other settings" in cli("train", *overrides, "seed=1", expect_success=False).err
    assert read_files("run").items() >= original_files.items()
