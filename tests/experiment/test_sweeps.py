"""Multirun sweeps: resuming, failed jobs, launchers and hyperparameter searches."""

import os
import re
import shutil
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import yaml

from stancelab.cli import main
from stancelab.lightning.learner import GradientLearner
from tests.helpers import (
    SMOKE_OVERRIDES,
    TRAIN_SCRIPT_COMMAND,
    read_job_metrics,
    read_rows,
    read_sample_rows,
    run_subprocess,
    write_rows,
)
from tests.training_helpers import ONE_TARGET_OVERRIDES, read_details

TAN_OVERRIDES = ["experiment=smoke", "embeddings.width=16", "model.hidden=8"]
SWEEP_ARGUMENTS = ["-m", *TAN_OVERRIDES, "logger=none", "seed=0,1"]
TRAIN_NBOW_ARGV = ["train", *SMOKE_OVERRIDES, *ONE_TARGET_OVERRIDES, "model=nbow", "hydra.sweep.dir=sweep"]


def read_details_by_job(sweep_directory):
    return {job_name: read_details(Path(sweep_directory, job_name)) for job_name in read_job_metrics(sweep_directory)}


def has_matching_path(pattern):
    return any(Path().glob(pattern))


@pytest.fixture(scope="module")
def expected_details(tmp_path_factory):
    """Return the details.json of each job of an uninterrupted, sequential sweep."""
    sweep_directory = tmp_path_factory.mktemp("sequential")
    assert main(["train", *SWEEP_ARGUMENTS, "trainer.workers=1", f"hydra.sweep.dir={sweep_directory}"]) == 0
    return read_details_by_job(sweep_directory)


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_sweep_resumes_after_signal(cli, expected_details, stop_signal):
    command = [*TRAIN_SCRIPT_COMMAND, *SWEEP_ARGUMENTS, "trainer.workers=2", "hydra.sweep.dir=sweep"]
    process = psutil.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    # Wait until the first job has finished and the second has cached a fit.
    while not (has_matching_path("sweep/*/metrics.json") and has_matching_path("sweep/*seed1*/.fits-*/0/[!.]*")):
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(stop_signal)
    # The pipe closes only when the workers have exited too.
    _, stderr = process.communicate(timeout=60)
    assert not re.search("Traceback|Warning", stderr)
    assert process.returncode in (130, -signal.SIGKILL)

    mtime_by_path = {path: path.stat().st_mtime_ns for path in Path().glob("sweep/*/metrics.json")}
    cli_result = cli("train", *SWEEP_ARGUMENTS, "hydra.sweep.dir=sweep")
    assert cli_result.out.count("kept") == len(mtime_by_path) == 1
    assert "resuming from" in cli_result.err
    assert read_details_by_job("sweep") == expected_details
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in mtime_by_path.items())


def test_resumed_run_trains_only_missing_or_corrupt_folds(cli, expected_details, monkeypatch):
    original_fit = GradientLearner.fit
    fitted_splits = []

    def interrupt_fourth_fit(learner, request):
        fitted_splits.append(request.split.name)
        if len(fitted_splits) == 4:
            raise KeyboardInterrupt
        return original_fit(learner, request)

    monkeypatch.setattr(GradientLearner, "fit", interrupt_fourth_fit)
    argv = ["train", *TAN_OVERRIDES, "logger=csv", "trainer.workers=1", "hydra.run.dir=run"]
    assert "repeat the command with hydra.run.dir=run" in cli(*argv, expect_success=False).err
    next(Path().glob("run/.fits-*/0/*/*.safetensors")).write_bytes(b"cut")
    assert "resuming from 2 cached fit(s) of 8" in cli(*argv).err
    assert len(fitted_splits) == 4 + 6
    assert read_details("run") == next(details for name, details in expected_details.items() if "seed0" in name)
    assert len(read_rows("run/curves.csv", ",")) == 16
    assert not has_matching_path("run/.fits-*")


def test_changed_run_ignores_cached_fits(cli, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    argv = ["train", *SMOKE_OVERRIDES, *ONE_TARGET_OVERRIDES, "model=svm", "hydra.run.dir=run"]
    with monkeypatch.context() as patch:
        patch.setattr("stancelab.inference.stance_model.StanceModel.save", raise_interrupt)
        cli(*argv, expect_success=False)
    assert len(list(Path().glob("run/.fits-*/0/*"))) == 2
    assert "resuming" not in cli(*argv, "model.balance=1").err


@pytest.mark.parametrize(
    ("overrides", "expected_options"),
    [
        ([], []),
        (["trainer=gpu"], ["--gpus-per-node=1"]),
        (["trainer=gpu", "hydra.launcher.gres=gpu:2"], ["--gres=gpu:2"]),
    ],
)
def test_slurm_launcher_requests_gpu(cli, monkeypatch, overrides, expected_options):
    Path("bin").mkdir()
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text('#!/bin/sh\ncp "$1" submitted.sh\necho "no such partition" >&2\nexit 1\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    assert "no such partition" in cli("train", "launcher=slurm", *overrides, expect_success=False).err
    lines = Path("submitted.sh").read_text().splitlines()
    assert [line.split()[1] for line in lines if line.startswith("#SBATCH --g")] == expected_options


@pytest.mark.skipif(bool(shutil.which("srun")), reason="has Slurm")
def test_slurm_launcher_without_slurm_prints_one_line_error(cli):
    [error_line] = cli("train", "-m", "launcher=slurm", expect_success=False).err.splitlines()
    assert "srun" in error_line


@pytest.mark.slow
def test_parallel_launcher_matches_sequential_sweep(expected_details):
    cli_result = run_subprocess(*TRAIN_SCRIPT_COMMAND, *SWEEP_ARGUMENTS, "launcher=parallel", "hydra.sweep.dir=sweep")
    assert read_details_by_job("sweep") == expected_details
    assert cli_result.out.count("done") == 2


@pytest.mark.slow
def test_submitit_launcher_matches_sequential_sweep(cli):
    arguments = ["-m", *SMOKE_OVERRIDES, *ONE_TARGET_OVERRIDES, "model=svm"]
    cli("train", *arguments, "hydra.sweep.dir=sequential")
    assert (
        "done"
        in run_subprocess(
            *TRAIN_SCRIPT_COMMAND, *arguments, "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep"
        ).out
    )
    assert read_details_by_job("sweep") == read_details_by_job("sequential") != {}


def test_sweep_reruns_job_with_changed_data(cli):
    argv = ["train", "-m", "model=majority", "data=custom", "data.train=posts.csv", "logger=none"]
    for rows in (read_sample_rows(), read_sample_rows()[1:]):
        write_rows("posts.csv", rows)
        assert "kept" not in cli(*argv, "hydra.sweep.dir=sweep").out
    assert len(read_job_metrics("sweep")) == 2


def test_sweep_continues_after_diverged_job(cli):
    cli_result = cli(*TRAIN_NBOW_ARGV, "model.lr=1e38,0.001", "-m", expect_success=False)
    assert "diverged" in cli_result.err
    assert "FAILED" in cli_result.out
    assert len(read_job_metrics("sweep")) == 1


@pytest.mark.parametrize(
    "search_arguments", [["model.lr=0.001,0.01", "-m"], ["optimizer=adam,sgd", "-m"], ["search=grid", "model.lr=0.001"]]
)
def test_search_finishes_jobs_without_test_scores(cli, search_arguments):
    argv = [*TRAIN_NBOW_ARGV, "trainer.max_epochs=1", *search_arguments]
    cli(*argv)
    metrics_by_job = read_job_metrics("sweep")
    assert len(metrics_by_job) > 1
    assert all(metrics["test"] is None for metrics in metrics_by_job.values())
    assert not has_matching_path("**/predictions.tsv")
    # A job without test scores counts as finished, so a repeated search reuses it.
    assert cli(*argv).out.count("kept") == len(metrics_by_job)


OPTUNA_OVERRIDES = [
    *SMOKE_OVERRIDES,
    *ONE_TARGET_OVERRIDES,
    "model=nbow",
    "metric=mcc",
    "search=optuna",
    "hydra.sweeper.n_trials=3",
]


@pytest.fixture(scope="module")
def optuna_sweep(tmp_path_factory):
    sweep_directory = tmp_path_factory.mktemp("optuna")
    assert main(["train", *OPTUNA_OVERRIDES, f"hydra.sweep.dir={sweep_directory}"]) == 0
    return sweep_directory


def test_optuna_maximizes_selected_metric(optuna_sweep):
    scores = {metrics["cv"]["mcc"] for metrics in read_job_metrics(optuna_sweep).values()}
    results = yaml.safe_load((optuna_sweep / "optimization_results.yaml").read_bytes())
    assert len(scores) > 1
    assert results["best_value"] == max(scores)


def test_optuna_does_not_score_test_set(optuna_sweep):
    assert [metrics["test"] for metrics in read_job_metrics(optuna_sweep).values()] == [None] * 3


def test_optuna_reuses_finished_trials(cli, optuna_sweep):
    assert cli("train", *OPTUNA_OVERRIDES, f"hydra.sweep.dir={optuna_sweep}").out.count("kept") == 3


def test_optuna_storage_continues_study_with_new_trials(cli):
    search_overrides = ["search=optuna", "hydra.sweeper.n_trials=2", "trainer.max_epochs=1"]
    storage_overrides = ["hydra.sweeper.storage=sqlite:///search.db", "hydra.sweeper.study_name=mine"]
    for _ in range(2):
        cli(*TRAIN_NBOW_ARGV, *search_overrides, *storage_overrides)
    assert len(read_job_metrics("sweep")) == 4
    assert sqlite3.connect("search.db").execute("SELECT state FROM trials").fetchall() == [("COMPLETE",)] * 4


@pytest.mark.parametrize("storage", ["search.db", "sqlite:///no/such/directory.db"])
def test_optuna_storage_error_is_one_line(cli, storage):
    [error_line] = cli(
        "train", *SMOKE_OVERRIDES, "search=optuna", f"hydra.sweeper.storage={storage}", expect_success=False
    ).err.splitlines()
    assert "Cannot use hydra.sweeper.storage" in error_line
