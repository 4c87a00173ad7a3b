"""Slurm jobs work on a cluster that passes them none of the submitter's environment variables."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import read_job_metrics, read_sample_rows, write_rows

pytestmark = pytest.mark.skipif(sys.platform == "win32" or bool(shutil.which("srun")), reason="needs a fake Slurm")

# Runs the array's tasks in the background, as under --export=NONE.
SBATCH_SCRIPT = """#!/bin/bash
cp "$1" submitted.sh
last_task=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
exec 3>&1 > /dev/null 2>&1
echo "Submitted batch job 7" >&3
exec 3>&-
for task in $(seq 0 "${last_task:-0}"); do
  ids=${last_task:+SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task}
  env -i PATH="$PATH" HOME="$PWD" SLURM_EXPORT_ENV=NONE SLURM_JOB_ID=7 SLURM_PROCID=0 $ids bash submitted.sh || true
done > jobs.log 2>&1 && touch finished &
"""
SACCT_SCRIPT = """#!/bin/bash
echo "JobID|State|NodeList"
if [ -e finished ]; then printf '%s|COMPLETED|node\\n' 7 7_0 7_1; fi
"""
SRUN_SCRIPT = """#!/bin/bash
while [[ $1 == --* ]]; do
  if [[ $1 == --output || $1 == --error ]]; then shift; fi
  shift
done
[[ $SLURM_EXPORT_ENV == ALL ]] || unset STANCELAB_CACHE
printenv STANCELAB_CACHE STANCELAB_LLM_KEY >> job_variables.txt
exec "$@"
"""


@pytest.fixture
def cache_directory(monkeypatch):
    """Install the fake Slurm commands, and return a cache directory whose name needs quoting."""
    Path("bin").mkdir()
    for name, script in (("sbatch", SBATCH_SCRIPT), ("srun", SRUN_SCRIPT), ("sacct", SACCT_SCRIPT)):
        Path("bin", name).write_text(script)
        Path("bin", name).chmod(0o755)
    directory = str(Path("my 'cache' ${HOME}").resolve())
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    monkeypatch.setenv("STANCELAB_CACHE", directory)
    monkeypatch.setenv("STANCELAB_LLM_KEY", "secret-key")
    return directory


@pytest.mark.slow
def test_slurm_sweep_needs_no_exported_environment(cli, cache_directory):
    cli_result = cli("train", "launcher=slurm", "model=majority", "logger=none", "hydra.sweep.dir=sweep")
    assert len(read_job_metrics("sweep")) == 1
    assert "The score of each job" in cli_result.out
    assert Path("job_variables.txt").read_text().splitlines() == [cache_directory]
    assert "secret-key" not in Path("submitted.sh").read_text()


@pytest.mark.slow
def test_slurm_predict_needs_no_exported_environment(cli, cache_directory):
    cli("train", "model=majority", "logger=none", "hydra.run.dir=run")
    arguments = ["predict", "run", write_rows("posts.csv", read_sample_rows("test"))]
    assert cli(*arguments, "--slurm", 2).parse_rows() == cli(*arguments).parse_rows()
    assert Path("job_variables.txt").read_text().splitlines() == [cache_directory] * 2
