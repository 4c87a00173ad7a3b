"""`StanceModule` and `StanceDataModule` under two-process DDP on the CPU."""

import os
import sys

import numpy as np
import pytest
import torch

from stancelab import StanceModel
from tests.helpers import REPOSITORY_ROOT, compute_f_avg, run_subprocess
from tests.lightning.distributed_job import DATA_ARGUMENTS
from tests.lightning.helpers import create_datamodule

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback")]


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ddp")
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run_subprocess(sys.executable, "-m", "tests.lightning.distributed_job", cwd=directory, env=environment, timeout=300)
    return directory


@pytest.fixture(scope="module")
def saved_state_by_name(job_directory):
    return {path.stem: torch.load(path) for path in job_directory.glob("*.pt")}


@pytest.fixture(scope="module")
def model(job_directory):
    return StanceModel.load(job_directory / "model")


@pytest.fixture(scope="module")
def datamodule():
    return create_datamodule(**DATA_ARGUMENTS)


def compute_loss(model, posts):
    return -np.log(model.predict_proba(posts.texts)[np.arange(len(posts)), posts.labels]).mean()


def test_ddp_processes_share_each_epoch(saved_state_by_name, datamodule):
    assert len(datamodule.train_dataloader()) % 2 == 1
    for epoch in (0, 1):
        first_rows = set(saved_state_by_name["fit-0"]["rows"][epoch])
        second_rows = set(saved_state_by_name["fit-1"]["rows"][epoch])
        assert first_rows | second_rows == set(datamodule.train_row_indices.tolist())
        # One batch is repeated, so that both processes take the same number of steps.
        assert len(first_rows & second_rows) <= DATA_ARGUMENTS["batch_size"]


def test_ddp_reshuffles_each_epoch(saved_state_by_name):
    rows_by_epoch = saved_state_by_name["fit-0"]["rows"]
    assert set(rows_by_epoch[0]) != set(rows_by_epoch[1])


def test_ddp_returns_trained_weights_to_main_process(saved_state_by_name):
    for name in ("fit-0", "fit-1"):
        torch.testing.assert_close(saved_state_by_name[name]["parameters"], saved_state_by_name["main"]["parameters"])


def test_ddp_scores_each_test_row_once(saved_state_by_name, model, datamodule):
    posts = datamodule.test_posts
    scores = saved_state_by_name["main"]["scores"]
    gold_labels = [model.labels[label_index] for label_index in posts.labels]
    assert scores["test/f_avg"] == pytest.approx(compute_f_avg(gold_labels, model.predict(posts.texts)))
    assert scores["test/loss"] == pytest.approx(compute_loss(model, posts), abs=1e-4)


@pytest.mark.parametrize("state_name", ["fit-0", "fit-1", "main"])
def test_ddp_scores_each_validation_row_once(saved_state_by_name, model, datamodule, state_name):
    posts = datamodule.task.posts.select_rows(datamodule.split.validation_indices)
    assert len(posts) % 2 == 1
    assert saved_state_by_name[state_name]["scores"]["val/loss"] == pytest.approx(compute_loss(model, posts), abs=1e-4)


def test_ddp_predicts_each_row_once(saved_state_by_name, model, datamodule):
    expected = model.predict_proba(datamodule.test_posts.texts)
    for rank in (0, 1):
        rank_predictions = saved_state_by_name[f"predict-{rank}"]
        assert rank_predictions["indices"] == list(range(rank, len(expected), 2))
        np.testing.assert_allclose(rank_predictions["probabilities"], expected[rank::2], atol=1e-3)
