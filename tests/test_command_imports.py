"""Short commands import no large library that they do not need. Imports take most of their time."""

import sys
from pathlib import Path

import pytest

from stancelab import StanceModel
from stancelab.cli import main
from tests.helpers import run_subprocess

TORCH_LIBRARIES = {"torch", "pytorch_lightning", "torchmetrics", "transformers"}
TRAINING_LIBRARIES = {"hydra", "sklearn", "wandb"}
SVM_OVERRIDES = ["model=svm", "model.c=1", "cv.folds=2", "logger=none", "trainer.workers=1"]


def find_imported_packages(*argv):
    """Run a command in a new process, and return the top-level packages that it imported."""
    stderr = run_subprocess(sys.executable, "-X", "importtime", "-m", "stancelab", *argv).err
    import_lines = [line for line in stderr.splitlines() if line.startswith("import time:")]
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in import_lines}
    assert "numpy" in packages
    return packages


@pytest.fixture
def predict_arguments():
    Path("post.txt").write_text("I love it\n")
    return ["post.txt", "--target", "Remote work"]


@pytest.mark.slow
def test_train_svm_imports_no_torch():
    assert find_imported_packages("train", *SVM_OVERRIDES) & {*TORCH_LIBRARIES, "numba"} == set()


def test_predict_svm_imports_no_scipy(predict_arguments):
    assert main(["train", *SVM_OVERRIDES, "hydra.run.dir=run"]) == 0
    packages = find_imported_packages("predict", "run", *predict_arguments)
    assert packages & {*TORCH_LIBRARIES, *TRAINING_LIBRARIES, "scipy", "xlsxwriter"} == set()


@pytest.mark.slow
def test_predict_one_post_with_encoder_imports_no_torch(tiny_encoder_directory, predict_arguments):
    StanceModel.zero_shot(str(tiny_encoder_directory)).save("model")
    # The first prediction quantizes the weights, which needs torch.
    StanceModel.load("model").predict("I hate it", "Remote work")
    packages = find_imported_packages("predict", "model", *predict_arguments)
    assert "numba" in packages
    assert packages & {*TORCH_LIBRARIES, *TRAINING_LIBRARIES, "huggingface_hub"} == set()
