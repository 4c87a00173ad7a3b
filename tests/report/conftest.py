"""Runs that several report tests read. Tests that modify one must copy it first."""

import pytest

from stancelab.cli import main
from tests.helpers import SMOKE_OVERRIDES


@pytest.fixture(scope="session")
def svm_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("svm") / "run"
    assert main(["train", *SMOKE_OVERRIDES, "model=svm", f"hydra.run.dir={directory}"]) == 0
    return directory


@pytest.fixture(scope="session")
def majority_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("majority") / "run"
    assert main(["train", *SMOKE_OVERRIDES, "model=majority", f"hydra.run.dir={directory}"]) == 0
    return directory
