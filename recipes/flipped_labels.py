"""Precision of the report's label error candidates, when a tenth of SemEval's training labels are flipped at random.

    python recipes/flipped_labels.py experiment=best

Any other argument of `stancelab train` can follow. The test set isn't used.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from stancelab.tables.writer import OutputTable, write_table

FLIPPED_FRACTION = 0.1
TOP_CANDIDATE_COUNT = 100


def write_flipped_rows(path: Path, seed: int) -> set[str]:
    """Write the training rows with `FLIPPED_FRACTION` of their labels changed, and return the changed rows' IDs."""
    corpus = load_corpus(DataSettings(name="semeval"))
    rng = np.random.default_rng(seed)
    posts = corpus.train
    label_names = np.array(corpus.labels.names)
    flipped_indices = rng.choice(len(posts), round(FLIPPED_FRACTION * len(posts)), replace=False)
    label_offsets = rng.integers(1, len(label_names), len(flipped_indices))
    labels = posts.labels.copy()
    labels[flipped_indices] = (labels[flipped_indices] + label_offsets) % len(label_names)
    rows = zip(map(str, range(len(posts))), posts.targets, posts.texts, label_names[labels].tolist(), strict=True)
    write_table(path, OutputTable(["ID", "Target", "Tweet", "Stance"], rows))
    return set(map(str, flipped_indices.tolist()))


def run_command(*argv: str) -> None:
    """Run a stancelab command in a subprocess."""
    subprocess.run([sys.executable, "-m", "stancelab", *argv], check=True, stdout=subprocess.DEVNULL)


def count_detected_flips(overrides: list[str], seed: int) -> int:
    """Return how many of the report's first `TOP_CANDIDATE_COUNT` candidates have a flipped label."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        posts_path = directory / "posts.tsv"
        run_directory = directory / "run"
        flipped_ids = write_flipped_rows(posts_path, seed)
        train_overrides = ["data=custom", f"data.train={posts_path}", *overrides, f"seed={seed}", "logger=none"]
        run_command("train", *train_overrides, f"hydra.run.dir={run_directory}")
        run_command("report", str(run_directory), "-o", str(directory / "report.html"))
        candidates_path = next(directory.glob("report-tables/*-doubtful-labels.csv"))
        with candidates_path.open(encoding="utf-8-sig") as file:
            candidate_ids = [row["ID"] for row in csv.DictReader(file)]
    return len(flipped_ids.intersection(candidate_ids[:TOP_CANDIDATE_COUNT]))


def main() -> None:
    """Print the count for each seed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds, starting from 0 (default: 3)")
    arguments = parser.parse_args()
    for seed in range(arguments.seeds):
        detected_count = count_detected_flips(arguments.overrides, seed)
        print(f"Seed {seed}: {detected_count} of the top {TOP_CANDIDATE_COUNT} were flipped")


if __name__ == "__main__":
    main()
