"""The built wheel holds the whole package, and works without the source tree."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY_ROOT

pytestmark = pytest.mark.slow

TRAIN_SCRIPT = """
import json, sys
from stancelab.cli import main

assert main(["train", "model=svm", "cv.folds=2", "logger=none", "trainer.workers=1", "hydra.run.dir=run"]) == 0
module_paths = [module.__file__ for name, module in sys.modules.items() if name.startswith("stancelab")]
json.dump(module_paths, open("module_paths.json", "w"))
"""


def list_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(directory) for path in paths}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A directory into which pip installed a wheel of a copy of the source."""
    directory = tmp_path_factory.mktemp("wheel")
    source_directory = directory / "source"
    for name in ("src", "conf"):
        shutil.copytree(REPOSITORY_ROOT / name, source_directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY_ROOT / name, source_directory)
    pip_command = [sys.executable, "-m", "pip", "--quiet"]
    offline_options = ["--no-deps", "--no-index"]
    subprocess.run(
        [*pip_command, "wheel", *offline_options, "--no-build-isolation", "--wheel-dir", directory, source_directory],
        check=True,
    )
    (wheel_path,) = directory.glob("*.whl")
    subprocess.run(
        [*pip_command, "install", *offline_options, "--no-compile", "--target", directory / "site", wheel_path],
        check=True,
    )
    return directory / "site"


def test_wheel_holds_every_package_file(site_directory):
    configuration_files = {"conf" / path for path in list_files(REPOSITORY_ROOT / "conf")}
    expected = list_files(REPOSITORY_ROOT / "src" / "stancelab") | configuration_files
    assert list_files(site_directory / "stancelab") == expected


def test_train_runs_from_installed_wheel(site_directory):
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    subprocess.run([sys.executable, "-c", TRAIN_SCRIPT], env=environment, check=True)
    module_paths = json.loads(Path("module_paths.json").read_bytes())
    assert str(site_directory / "stancelab" / "cli.py") in module_paths
    assert [path for path in module_paths if not Path(path).is_relative_to(site_directory)] == []
    metrics = json.loads(Path("run/metrics.json").read_bytes())
    assert metrics["test"]["accuracy"] > 45
