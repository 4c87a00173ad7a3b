"""The custom net of docs/lightning.md, from the command line and under a user's own Trainer."""

import contextlib
import shutil
import sys
from pathlib import Path

import pytest
import torch

from stancelab import StanceError, StanceModel
from stancelab.cli import main
from stancelab.lightning import StanceModule
from tests.helpers import read_job_metrics, read_metrics, read_rows, read_sample_rows, write_rows
from tests.lightning.helpers import create_datamodule, create_trainer, flatten_parameters
from tests.training_helpers import ONE_TARGET_OVERRIDES, get_doc_code_blocks, get_doc_commands

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")

[NET_SOURCE_CODE] = get_doc_code_blocks("lightning.md", "Your own net", "python")
TRAIN_ARGV, PREDICT_ARGV, SWEEP_ARGV, ENSEMBLE_ARGV = get_doc_commands("lightning.md", "Your own net")


@pytest.fixture(autouse=True)
def net_module(write_user_module):
    write_user_module(NET_SOURCE_CODE)


@pytest.fixture(scope="module")
def shared_run_directory(tmp_path_factory):
    """Run the documented training command once, and return its run directory."""
    working_directory = tmp_path_factory.mktemp("custom-net")
    with contextlib.chdir(working_directory), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sys.path.copy())
        Path("mynets.py").write_text(NET_SOURCE_CODE, encoding="utf-8")
        assert main(TRAIN_ARGV) == 0
    del sys.modules["mynets"]
    return working_directory / "maxpool"


@pytest.fixture
def run_directory(shared_run_directory):
    """Copy the run, and the posts that the documented `predict` command reads, to the working directory."""
    write_rows("posts.csv", read_sample_rows("test"))
    return shutil.copytree(shared_run_directory, Path("maxpool"))


def test_predict_does_not_import_untrusted_net(cli, run_directory):
    assert "--trust mynets" in cli("predict", run_directory, "posts.csv", expect_success=False).err
    assert "mynets" not in sys.modules


def test_predict_with_trusted_net_matches_run(cli, run_directory):
    predicted_labels = [row["predicted_stance"] for row in cli(*PREDICT_ARGV).parse_rows()]
    assert predicted_labels == [row["Stance"] for row in read_rows(run_directory / "predictions.tsv")]


def test_explain_uses_custom_attention(run_directory):
    model = StanceModel.load(run_directory, trust="mynets")
    words, weights = zip(*model.explain("a b c", "Remote work"), strict=True)
    assert words == ("a", "b", "c")
    assert sum(weights) == pytest.approx(1)


@pytest.mark.parametrize(("options", "has_hint"), [(["--trust", "mynets"], False), ([], True)])
def test_report_suggests_trust_option_only_if_untrusted(cli, run_directory, options, has_hint):
    cli("report", run_directory, *options, "-o", "report.html")
    assert ("--trust mynets" in Path("report.html").read_text(encoding="utf-8")) == has_hint


def test_train_fingerprint_includes_net_source(cli, run_directory, write_user_module):
    assert "Already finished" in cli(*TRAIN_ARGV).err
    write_user_module(NET_SOURCE_CODE + "# edited\n")
    assert "other settings" in cli(*TRAIN_ARGV, expect_success=False).err


def test_sweep_passes_options_to_custom_net(cli):
    cli(*SWEEP_ARGV, *ONE_TARGET_OVERRIDES, "hydra.sweep.dir=sweep")
    hidden_sizes = set()
    for job_name in read_job_metrics("sweep"):
        model = StanceModel.load(f"sweep/{job_name}", trust="mynets")
        hidden_sizes.add(model.predictors[0].options["hidden"])
    assert hidden_sizes == {50, 200}


def test_ensemble_accepts_custom_net(cli):
    cli(*ENSEMBLE_ARGV, *ONE_TARGET_OVERRIDES, "hydra.run.dir=run")
    assert [member["name"] for member in read_metrics("run")["members"]] == ["svm", "mynets.MaxPool"]
    assert StanceModel.load("run", trust="mynets").explain("a b", by="attention")[1][0] == "b"


def test_load_from_checkpoint_requires_custom_net():
    data = create_datamodule()
    module = StanceModule("mynets.MaxPool", hidden=5)
    trainer = create_trainer(max_epochs=1)
    trainer.fit(module, datamodule=data)
    checkpoint_path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(StanceError, match=r"mynets\.MaxPool"):
        StanceModule.load_from_checkpoint(checkpoint_path)
    loaded_module = StanceModule.load_from_checkpoint(checkpoint_path, net=sys.modules["mynets"].MaxPool)
    torch.testing.assert_close(flatten_parameters(loaded_module), flatten_parameters(module))
