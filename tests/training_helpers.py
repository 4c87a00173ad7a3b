"""Test helpers for training: synthetic data sets with known labels, readers of run files, and the docs' examples."""

import json
import re
import shlex
from pathlib import Path

from tests.helpers import REPOSITORY_ROOT, SMOKE_OVERRIDES, write_rows

# Settings for fast training. Near-duplicate grouping is off, since the synthetic texts differ only in a number.
TINY_SETTINGS = {"cv.folds": 2, "cv.near_copies": False, "trainer.workers": 1, "embeddings.width": 16}
ONE_TARGET_OVERRIDES = ["data.train_targets=[Remote work]", "data.test_targets=[Remote work]"]


def make_separable_rows(targets, rows_per_target):
    """Return rows whose label is determined by one word, with the opposite mapping for every second target."""
    rows = []
    for target_index, target in enumerate(targets):
        for row_index in range(rows_per_target):
            keyword = "yes" if row_index % 2 else "no"
            label = "con" if (row_index + target_index) % 2 else "pro"
            rows.append({"text": f"post {row_index} says {keyword}", "target": target, "label": label})
    return rows


def convert_rows_to_columns(rows):
    """Convert a list of row dicts to a dict of columns."""
    return {name: [row[name] for row in rows] for name in rows[0]}


def train_on_rows(cli, rows, *overrides, run_directory="run", expect_success=True):
    """Write `rows` to train.csv, and run `stancelab train` on it with the smoke-test settings."""
    train_path = write_rows("train.csv", rows)
    return cli(
        "train",
        *SMOKE_OVERRIDES,
        "data=custom",
        f"data.train={train_path}",
        f"hydra.run.dir={run_directory}",
        *overrides,
        expect_success=expect_success,
    )


def read_details(run_directory):
    """Read the details.json of a run."""
    return json.loads(Path(run_directory, "details.json").read_bytes())


def read_probabilities(run_directory, split="test"):
    """Read a run's predicted probabilities for `split`."""
    return read_details(run_directory)["predictions"][split]["probabilities"]


def get_doc_code_blocks(page_name, heading, language):
    """Return the code blocks in `language` under a second-level `heading` of docs/`page_name`."""
    page = (REPOSITORY_ROOT / "docs" / page_name).read_text(encoding="utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    code_blocks = re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)
    assert code_blocks
    return code_blocks


def get_doc_commands(page_name, heading):
    """Yield the argv of each shell command under `heading`. `train` also gets any unset smoke-test overrides."""
    for line in "".join(get_doc_code_blocks(page_name, heading, "sh")).splitlines():
        _, command, *arguments = shlex.split(line, comments=True)
        if command == "train":
            overridden_sections = {re.split("[.=]", argument)[0] for argument in arguments}
            arguments += [
                override for override in SMOKE_OVERRIDES if override.partition("=")[0] not in overridden_sections
            ]
        yield [command, *arguments]
