"""A resumed or repeated run reuses only results that are intact and valid."""

import json
from pathlib import Path

import pytest

from stancelab.models.svm.learner import SvmLearner
from tests.helpers import read_metrics
from tests.training_helpers import read_details

TRAIN_SVM_ARGV = [
    "train",
    "model=svm",
    "cv.folds=2",
    "trainer.workers=1",
    "logger=none",
    "data.train_targets=Remote work",
]


@pytest.mark.parametrize("file_name", ["members.safetensors", "members.json"])
def test_train_refits_fold_with_changed_byte(cli, monkeypatch, file_name):
    arguments = [*TRAIN_SVM_ARGV, "data.test_targets=Remote work"]
    cli(*arguments, "hydra.run.dir=intact")
    with monkeypatch.context() as patch:
        patch.setattr(SvmLearner, "create_predictor", lambda *_: exit("error: interrupted after the folds"))
        cli(*arguments, "hydra.run.dir=run", expect_success=False)
    path = next(Path("run").glob(f".fits-*/0/*/{file_name}"))
    content = bytearray(path.read_bytes())
    # The file stays well-formed: this changes a weight, or a letter of an n-gram.
    offset = len(content) // 2 if path.suffix == ".safetensors" else content.index(b"wor", 100)
    content[offset] ^= 2
    path.write_bytes(content)
    assert "resuming from 1 cached fit(s) of 2" in cli(*arguments, "hydra.run.dir=run").err
    assert read_details("run") == read_details("intact")


def test_train_rejects_finished_run_that_trained_on_held_out_target(cli):
    arguments = [*TRAIN_SVM_ARGV, "data.test_targets=Nuclear power", "cv.unseen_targets=true", "hydra.run.dir=run"]
    cli(*arguments)
    assert "Already finished" in cli(*arguments).err
    metrics = read_metrics("run")
    metrics["data"]["counts"]["train"]["Nuclear power"] = [1, 1, 1]
    Path("run/metrics.json").write_text(json.dumps(metrics), encoding="utf-8")
    assert "trained on the held-out target 'Nuclear power'" in cli(*arguments, expect_success=False).err
