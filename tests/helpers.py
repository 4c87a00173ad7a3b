"""Test helpers that run commands, and read and write tables and metrics."""

import csv
import io
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from stancelab.datasets.loading import SAMPLE_DIRECTORY

REPOSITORY_ROOT = Path(__file__).parent.parent
TRAIN_SCRIPT_COMMAND = [sys.executable, str(REPOSITORY_ROOT / "src" / "train.py")]
SMOKE_OVERRIDES = ["experiment=smoke", "logger=none", "trainer.workers=1", "embeddings.width=16"]
FAST_SETTINGS = {"cv.folds": 2, "trainer.max_epochs": 2, "trainer.workers": 1}


@dataclass
class CommandResult:
    """The exit code of a command, and its standard output and standard error, named as in pytest's `capsys`."""

    exit_code: int
    out: str
    err: str

    def parse_rows(self):
        """Parse the standard output as CSV, into a dict per row."""
        return list(csv.DictReader(io.StringIO(self.out, newline="")))


def run_subprocess(*argv, expect_success=True, **subprocess_options):
    """Run a subprocess, and assert that it prints no traceback and succeeds or, with `expect_success=False`, fails."""
    process = subprocess.run(list(map(str, argv)), capture_output=True, encoding="utf-8", **subprocess_options)
    assert (process.returncode == 0) == expect_success, process.stderr
    assert "Traceback" not in process.stderr
    return CommandResult(process.returncode, process.stdout, process.stderr)


def read_rows(path, delimiter="\t"):
    """Read a delimited file, into a dict per row."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def read_sample_rows(split="train"):
    """Read a split of the bundled sample, into a dict per row."""
    return read_rows(SAMPLE_DIRECTORY / f"{split}.tsv")


def read_sample_columns(split="train"):
    """Read a split of the bundled sample, into a list per column name."""
    rows = read_sample_rows(split)
    return {name: [row[name] for row in rows] for name in rows[0]}


def write_rows(path, rows):
    """Write a list of dicts as CSV, and return `path`."""
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_metrics(run_directory):
    """Read the metrics.json of a run."""
    return json.loads((Path(run_directory) / "metrics.json").read_text(encoding="utf-8"))


def read_job_metrics(sweep_directory):
    """Read the metrics.json of each job of a sweep, by the name of the job's directory."""
    metrics_paths = sorted(Path(sweep_directory).glob("*/metrics.json"))
    return {path.parent.name: read_metrics(path.parent) for path in metrics_paths}


def compute_f_avg(gold_labels, predicted_labels):
    """Compute F_avg, the mean F1 of FAVOR and AGAINST in percent, independently of the package."""
    label_pairs = list(zip(gold_labels, predicted_labels, strict=True))
    f_avg = 0
    for label in ("FAVOR", "AGAINST"):
        true_positive_count = label_pairs.count((label, label))
        # Half of this label's F1.
        f_avg += 100 * true_positive_count / max(1, gold_labels.count(label) + predicted_labels.count(label))
    return f_avg


def find_clipped_elements(page):
    """Return the text of each table or cell in a browser page that overflows its container or the viewport."""
    return page.evaluate("""() => [...document.querySelectorAll('table, td')].filter((element) =>
        element.getBoundingClientRect().right > element.closest('div').getBoundingClientRect().right + 1
        || element.getBoundingClientRect().right > innerWidth || element.scrollWidth > element.clientWidth + 1
    ).map((element) => element.innerText.slice(0, 60))""")
