"""Prediction of many posts in worker processes."""

import json
import os
import sys

import numpy as np
import pytest

from stancelab import StanceModel
from stancelab.cli import main
from tests.helpers import SMOKE_OVERRIDES, read_sample_columns, run_subprocess

# For each [texts, targets] on standard input, prints the number of forks and the probabilities or the error message.
PREDICT_SCRIPT = """
import json, os, sys, torch
from stancelab import StanceError, StanceModel

torch.set_num_threads(3)
forks = []
os.register_at_fork(before=lambda: forks.append(1))
model = StanceModel.load(sys.argv[1])
for texts, targets in json.load(sys.stdin):
    forks.clear()
    try:
        result = {"probabilities": model.predict_proba(texts, targets).tolist()}
    except StanceError as error:
        result = {"error": str(error)}
    print(json.dumps({"fork_count": len(forks), **result}))
"""
TEXTS = [*read_sample_columns()["Tweet"], "", None]
TARGETS = [*read_sample_columns()["Target"], "", ""]
# This many copies are enough posts for two workers.
REPEAT_COUNT = 29


@pytest.fixture(scope="module")
def ensemble_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("ensemble") / "run"
    assert (
        main(["train", *SMOKE_OVERRIDES, "model=ensemble", "model.members=[tan,svm]", f"hydra.run.dir={run_directory}"])
        == 0
    )
    return run_directory


@pytest.fixture(scope="module")
def forked_results(ensemble_run):
    """Return the results of `PREDICT_SCRIPT` for valid posts, and for posts of which one has an unknown target."""
    if sys.platform != "linux":
        pytest.skip("only Linux forks")
    texts = TEXTS * REPEAT_COUNT
    valid_targets = TARGETS * REPEAT_COUNT
    invalid_targets = valid_targets.copy()
    # The warm-up in the parent process does not reach this row.
    invalid_targets[len(TARGETS)] = "Cats"
    stdin = json.dumps([[texts, valid_targets], [texts, invalid_targets]])
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    cli_result = run_subprocess(sys.executable, "-c", PREDICT_SCRIPT, ensemble_run, input=stdin, env=environment)
    return dict(zip(["valid", "invalid"], map(json.loads, cli_result.out.splitlines()), strict=True))


@pytest.mark.slow
def test_forked_workers_match_single_process(ensemble_run, forked_results):
    result = forked_results["valid"]
    expected = StanceModel.load(ensemble_run).predict_proba(TEXTS, TARGETS)
    assert result["fork_count"] == 2
    np.testing.assert_allclose(result["probabilities"], np.tile(expected, (REPEAT_COUNT, 1)), atol=1e-5)


@pytest.mark.slow
def test_forked_workers_propagate_error(forked_results):
    result = forked_results["invalid"]
    assert result["fork_count"] == 2
    assert "Unknown target 'Cats'" in result["error"]


def test_predict_falls_back_to_single_process_if_fork_fails(tan_run_directory, monkeypatch):
    fork_attempts = []

    def fail_fork():
        fork_attempts.append(1)
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr(os, "fork", fail_fork)
    monkeypatch.setattr("stancelab.inference.parallel.get_cpu_count", lambda: 2)
    monkeypatch.setattr("stancelab.utils.process_pool.can_fork", lambda: True)
    model = StanceModel.load(tan_run_directory)
    assert model.predict(["I love it"] * 6000, "Remote work") == model.predict("I love it", "Remote work") * 6000
    assert fork_attempts
