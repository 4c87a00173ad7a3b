"""The benchmark case for `estimate` with a slow model on a million posts."""

import csv
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import stancelab
from benchmarks.context import BenchmarkContext
from benchmarks.encoder_cases import get_cached_run
from benchmarks.inputs import write_numbered_posts
from benchmarks.measure import Timing, compare_timings, time_workload
from benchmarks.releases import RELEASE_VERSION, extract_release

_ROW_COUNT = 1_000_000
_CODED_COUNT = 300
# 0.3.0 would take hours, so its rate is measured on this many of the posts.
_RATE_ROW_COUNT = 400


def _write_coded_sample(posts_path: Path, coded_path: Path) -> Path:
    """Draw a sample of `posts_path`, and label it from that file's own labels."""
    with posts_path.open(encoding="utf-8", newline="") as file:
        label_by_id = {row["ID"]: row["Stance"] for row in csv.DictReader(file)}
    rows = stancelab.sample(posts_path, _CODED_COUNT)
    with coded_path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({**row, "stance": label_by_id[row["id"]]} for row in rows)
    return coded_path


def _format_predicted_count(timings: Sequence[Timing], _: Sequence[Timing]) -> str:
    match = re.search(r"predicted ([\d,]+) of", timings[-1].output)
    return f"{match[1] if match else 'All'} posts predicted"


def benchmark_estimate(context: BenchmarkContext) -> None:
    """Time the whole process of `estimate` against the time that 0.3.0 needs to predict every post, extrapolated."""
    row_count = context.scale_count(_ROW_COUNT)
    release_environment = extract_release(context.make_temporary_path())
    train_path, _ = context.write_real_posts("semeval", round(100 / context.scale), "train")
    # The model's rate does not depend on the number of its training rows.
    context.time_train("experiment=best", "data=custom", f"data.train={train_path}", **release_environment)
    release_run_directory = context.last_run_directory
    run_directory = get_cached_run("best")
    context.prepare_zero_shot()
    posts_path = write_numbered_posts(context.directory / "posts.csv", row_count)
    rate_path = write_numbered_posts(context.directory / "rate.csv", _RATE_ROW_COUNT)
    coded_path = _write_coded_sample(posts_path, context.directory / "coded.csv")

    def time_release() -> Timing:
        timing = time_workload(
            "stancelab_predict", rate_path, release_run_directory, context.device, **release_environment
        )
        return replace(timing, seconds=timing.seconds * row_count / _RATE_ROW_COUNT)

    compare_timings(
        f"`estimate` with `best`, {row_count:,} posts on five targets, {_CODED_COUNT} coded",
        f"{RELEASE_VERSION}, extrapolated from its rate on {_RATE_ROW_COUNT:,} posts",
        partial(context.time_uncached, "estimate", run_directory, posts_path, "--coded", coded_path),
        time_release,
        1,
        _format_predicted_count,
    )


# By command-line name.
CASES = {"estimate": benchmark_estimate}
