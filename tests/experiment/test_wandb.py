"""Weights & Biases: the content of offline runs, and the real `wandb sweep` and `wandb agent` with a fake server."""

import json
import os
import re
import struct
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from wandb.proto.wandb_internal_pb2 import Record, RunRecord

from stancelab.core.labels import STANCES
from tests.fake_wandb_server import RUN_ID, SWEEP_ID, FakeWandbServer, ReceivedRun
from tests.helpers import REPOSITORY_ROOT, TRAIN_SCRIPT_COMMAND, read_metrics, read_sample_rows, run_subprocess
from tests.training_helpers import read_details

pytestmark = pytest.mark.slow

SMOKE_OVERRIDES = ["experiment=smoke", "embeddings.width=16", "trainer.workers=1"]
# A .wandb file has LevelDB's log format, which splits a record into fragments at block boundaries.
BLOCK_SIZE = 32768
HEADER_SIZE = 7
FULL_FRAGMENT = 1
LAST_FRAGMENT = 4


class RunLog(NamedTuple):
    """The content of a .wandb file. `history` has the last value of each key."""

    run: RunRecord
    config: dict
    history: dict
    exit_code: int


@pytest.fixture(scope="module", autouse=True)
def isolated_wandb_service():
    """Stop subprocesses from connecting to a W&B service that an earlier test started in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WANDB_SERVICE", raising=False)
        yield


def iterate_records(path):
    content = path.read_bytes()
    offset = HEADER_SIZE
    record_bytes = b""
    while offset + HEADER_SIZE <= len(content):
        bytes_left_in_block = BLOCK_SIZE - offset % BLOCK_SIZE
        if bytes_left_in_block < HEADER_SIZE:
            offset += bytes_left_in_block
            continue
        _, length, fragment_type = struct.unpack_from("<IHB", content, offset)
        offset += HEADER_SIZE
        record_bytes += content[offset : offset + length]
        offset += length
        if fragment_type in (FULL_FRAGMENT, LAST_FRAGMENT):
            yield Record.FromString(record_bytes)
            record_bytes = b""


def read_run_log(path):
    records = list(iterate_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    history = {}
    for record in records:
        for item in record.history.item:
            history[item.key or item.nested_key[0]] = json.loads(item.value_json)
    exit_code = next(record.exit.exit_code for record in records if record.HasField("exit"))
    return RunLog(run, config, history, exit_code)


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    """Return the directory of a sweep whose first job succeeds and whose second diverges."""
    working_directory = tmp_path_factory.mktemp("wandb")
    overrides = [*SMOKE_OVERRIDES, "model=nbow", "model.lr=0.001,1e38", "hydra.sweep.dir=my-sweep"]
    run_subprocess(*TRAIN_SCRIPT_COMMAND, "-m", *overrides, expect_success=False, cwd=working_directory)
    return working_directory / "my-sweep"


@pytest.fixture(scope="module")
def log_by_learning_rate(sweep_directory):
    run_logs = map(read_run_log, sweep_directory.glob("*/wandb/offline-run-*/*.wandb"))
    return {run_log.config["model.lr"]: run_log for run_log in run_logs}


def test_wandb_groups_runs_by_sweep(log_by_learning_rate):
    assert [run_log.run.run_group for run_log in log_by_learning_rate.values()] == ["my-sweep", "my-sweep"]


def test_wandb_marks_failed_job(log_by_learning_rate):
    assert log_by_learning_rate[0.001].exit_code == 0
    assert log_by_learning_rate[1e38].exit_code == 1


def test_wandb_logs_scores(log_by_learning_rate):
    expected_keys = {"Remote work/fold 2/held_out_loss", "电动汽车/fold 1/train_f_avg", "cv/f_avg"}
    assert expected_keys <= set(log_by_learning_rate[0.001].history)


def test_wandb_records_package_versions(sweep_directory):
    assert any(b"torch==" in path.read_bytes() for path in sweep_directory.glob("*/wandb/*/files/requirements.txt"))


def test_wandb_logs_no_text_by_default(sweep_directory):
    logged_bytes = b"".join(path.read_bytes() for path in sweep_directory.glob("*/wandb/**/*") if path.is_file())
    assert logged_bytes
    assert not any(row["Tweet"][:20].encode() in logged_bytes for row in read_sample_rows())


@pytest.fixture(scope="module")
def customized_run_directory(tmp_path_factory):
    """Return the directory of a run with `logger.upload_texts` and the variables that name a project."""
    directory = tmp_path_factory.mktemp("wandb") / "run"
    overrides = ["model=majority", "logger.upload_texts=true", f"hydra.run.dir={directory}"]
    environment = os.environ | {"WANDB_PROJECT": "thesis", "WANDB_ENTITY": "team"}
    run_subprocess(*TRAIN_SCRIPT_COMMAND, *overrides, env=environment, cwd=directory.parent)
    return directory


def test_wandb_logs_texts_with_upload_texts(customized_run_directory):
    logged_texts = []
    for path in customized_run_directory.glob("wandb/offline-run-*/files/**/posts_*.table.json"):
        logged_texts += [row[1] for row in json.loads(path.read_bytes())["data"]]
    assert read_sample_rows("test")[0]["Tweet"] in logged_texts


def test_wandb_run_obeys_project_variables(customized_run_directory):
    [run_log] = map(read_run_log, customized_run_directory.glob("wandb/offline-run-*/*.wandb"))
    assert (run_log.run.project, run_log.run.entity) == ("thesis", "team")


class AgentResult(NamedTuple):
    """The server after an agent has run one trial, and that trial's directory."""

    server: FakeWandbServer
    run_directory: Path

    def read_uploaded_table(self, key):
        return json.loads(self.server.uploaded_files[self.server.run.summary[key]["path"]])


def run_sweep_and_agent(directory, sweep_name, trial_parameters, user_environment):
    """Run `wandb sweep` on a file of multirun/, and then the `wandb agent` command that it prints."""
    (directory / "src").symlink_to(REPOSITORY_ROOT / "src")
    sample_parameters = {"data": "sample", "experiment": "smoke", "embeddings.width": 16, "trainer.workers": 1}
    with FakeWandbServer(sample_parameters | trial_parameters) as server:
        environment = {
            **os.environ,
            # The agent starts `python`.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "NETRC": str(directory / "netrc"),
            "NO_PROXY": "127.0.0.1",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_BASE_URL": server.url,
            "WANDB_ERROR_REPORTING": "false",
            **user_environment,
        }
        options = {"cwd": directory, "env": environment, "timeout": 300}
        sweep_path = REPOSITORY_ROOT / "multirun" / f"{sweep_name}.yaml"
        sweep_result = run_subprocess(sys.executable, "-m", "wandb", "sweep", sweep_path, **options)
        sweep_id = re.search(r"wandb agent (\S+)", sweep_result.err)[1]
        run_subprocess(sys.executable, "-m", "wandb", "agent", "--count", 1, sweep_id, **options)
    [metrics_path] = directory.glob("outputs/*/*/metrics.json")
    return AgentResult(server, metrics_path.parent)


@pytest.fixture(scope="module")
def online_agent_result(tmp_path_factory):
    single_target_parameters = {"data.train_targets": ["Remote work"], "data.test_targets": ["Remote work"]}
    return run_sweep_and_agent(tmp_path_factory.mktemp("agent"), "hyperparameters", single_target_parameters, {})


@pytest.fixture(scope="module")
def offline_agent_result(tmp_path_factory):
    user_environment = {"WANDB_MODE": "offline", "WANDB_PROJECT": "thesis"}
    return run_sweep_and_agent(tmp_path_factory.mktemp("agent"), "baselines", {"model": "majority"}, user_environment)


def test_wandb_sweeps_and_runs_share_a_project(online_agent_result, log_by_learning_rate):
    server = online_agent_result.server
    assert {server.sweep_project, server.run.project, log_by_learning_rate[0.001].run.project} == {"stancelab"}


def test_wandb_agent_reports_objective(online_agent_result):
    run = online_agent_result.server.run
    objective_name = online_agent_result.server.sweep_config["metric"]["name"]
    assert (run.sweep_id, run.exit_code) == (SWEEP_ID, 0)
    assert run.summary[objective_name] == pytest.approx(read_metrics(online_agent_result.run_directory)["cv"]["f_avg"])
    assert run.summary["cv/fold_mean"] == pytest.approx((run.summary["cv/by_fold/1"] + run.summary["cv/by_fold/2"]) / 2)


def test_wandb_agent_applies_trial_parameters(online_agent_result):
    settings = json.loads((online_agent_result.run_directory / "config.json").read_bytes())["settings"]
    assert settings["model"]["lr"] == online_agent_result.server.run.config["model.lr"] == 0.0003


def test_wandb_search_does_not_score_test_set(online_agent_result):
    assert "test/f_avg" not in online_agent_result.server.run.summary


def test_wandb_agent_uploads_per_target_table(online_agent_result):
    table = online_agent_result.read_uploaded_table("cv/targets")
    assert table["columns"] == ["target", "f_avg"]
    assert dict(table["data"]) == pytest.approx(read_metrics(online_agent_result.run_directory)["cv"]["by_target"])


def test_wandb_agent_uploads_confusion_matrix(online_agent_result):
    cv_predictions = read_details(online_agent_result.run_directory)["predictions"]["cv"]
    label_pairs = zip(cv_predictions["labels"], cv_predictions["guesses"], strict=True)
    expected = Counter((STANCES.names[gold], STANCES.names[predicted]) for gold, predicted in label_pairs)
    rows = online_agent_result.read_uploaded_table("cv/confusion_matrix_table")["data"]
    assert {(gold, predicted): count for gold, predicted, count in rows if count} == expected
    assert "cv/confusion_matrix" in online_agent_result.server.run.config["_wandb"]["visualize"]


def test_wandb_agent_obeys_offline_mode(offline_agent_result):
    assert offline_agent_result.server.run == ReceivedRun()
    assert offline_agent_result.server.uploaded_files == {}
    [run_log] = map(read_run_log, offline_agent_result.run_directory.glob("wandb/offline-run-*/*.wandb"))
    assert (run_log.run.run_id, run_log.run.sweep_id) == (RUN_ID, SWEEP_ID)
    assert "test/f_avg" in run_log.history


def test_wandb_sweep_obeys_project_variable(offline_agent_result):
    [run_log] = map(read_run_log, offline_agent_result.run_directory.glob("wandb/offline-run-*/*.wandb"))
    assert offline_agent_result.server.sweep_project == run_log.run.project == "thesis"
