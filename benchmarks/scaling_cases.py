"""Scaling benchmarks: the time for an input with ten times the rows, post length, targets or jobs."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.context import BenchmarkContext
from benchmarks.core_cases import DATASET_NAMES, SINGLE_TAN_OVERRIDES
from benchmarks.encoder_cases import get_cached_run
from benchmarks.inputs import write_long_posts, write_synthetic_posts
from benchmarks.measure import Timing, compare_timings, time_command, time_workload


def _format_scaling(large_timings: Sequence[Timing], small_timings: Sequence[Timing]) -> str:
    time_ratio = median(
        large_timing.seconds / small_timing.seconds
        for large_timing, small_timing in zip(large_timings, small_timings, strict=True)
    )
    peak_megabytes = max(timing.peak_megabytes for timing in small_timings)
    return f"{time_ratio:.1f} times as long; the smaller took {peak_megabytes:.0f} MB"


def _compare_sizes(
    context: BenchmarkContext, description_template: str, input_size: int, time_at_size: Callable[[int], Timing]
) -> None:
    """Compare the times at `input_size` and at a tenth of it. `description_template` has a {} field for the size."""
    compare_timings(
        description_template.format(f"{input_size:,}"),
        "a tenth of that",
        partial(time_at_size, input_size),
        partial(time_at_size, input_size // 10),
        context.repeat_count,
        _format_scaling,
    )


def benchmark_row_scaling(context: BenchmarkContext) -> None:
    """Time each command as the number of rows grows."""
    run_by_dataset = {name: context.train_model(f"data={name}", *SINGLE_TAN_OVERRIDES) for name in DATASET_NAMES}
    run_by_row_count: dict[int, Path] = {}

    def get_predictions_path(dataset_name: str, row_count: int) -> Path:
        return context.directory / f"predictions-{dataset_name}-{row_count}.csv"

    def time_train(row_count: int) -> Timing:
        data_overrides = ("data=custom", f"data.train={context.get_synthetic_posts('semeval', row_count)}")
        timing = context.time_fit(*data_overrides, "experiment=yardstick", "trainer.max_epochs=2")
        run_by_row_count[row_count] = context.last_run_directory
        return timing

    def time_report(row_count: int) -> Timing:
        return context.time_report(run_by_row_count[row_count])

    def time_predict(dataset_name: str, row_count: int) -> Timing:
        posts_path = context.get_synthetic_posts(dataset_name, row_count)
        output_path = get_predictions_path(dataset_name, row_count)
        return time_command("predict", run_by_dataset[dataset_name], posts_path, "-o", output_path)

    def time_score(row_count: int) -> Timing:
        posts_path = context.get_synthetic_posts("semeval", row_count)
        return time_command("score", posts_path, get_predictions_path("semeval", row_count))

    def time_sample(row_count: int) -> Timing:
        posts_path = context.get_synthetic_posts("semeval", row_count)
        return time_command("sample", posts_path, "-n", 500, "-o", context.make_temporary_path())

    def time_estimate(row_count: int) -> Timing:
        posts_path = context.get_synthetic_posts("semeval", row_count)
        coded_path = context.directory / f"coded-{row_count}.csv"
        header, *lines = posts_path.read_bytes().splitlines(keepends=True)
        coded_path.write_bytes(b"".join([header, *random.Random(0).sample(lines, 500)]))
        return time_command("estimate", run_by_dataset["semeval"], posts_path, "--coded", coded_path)

    _compare_sizes(context, "Train TAN on {} rows", 30_000, time_train)
    _compare_sizes(context, "`report` on {} rows", 30_000, time_report)
    _compare_sizes(context, "`predict` {} rows", 100_000, partial(time_predict, "semeval"))
    _compare_sizes(context, "`predict` {} rows", 1_000_000, partial(time_predict, "semeval"))
    _compare_sizes(context, "`predict` {} Chinese rows", 100_000, partial(time_predict, "nlpcc"))
    _compare_sizes(context, "`score` {} rows", 100_000, time_score)
    _compare_sizes(context, "`sample` from {} rows", 100_000, time_sample)
    _compare_sizes(context, "`estimate` on {} rows", 100_000, time_estimate)


def benchmark_length_scaling(context: BenchmarkContext) -> None:
    """Time prediction as the posts grow longer."""

    def time_predict(model_name: str, row_count: int, tweets_per_post: int) -> Timing:
        posts_path = write_long_posts(context.make_temporary_path(), row_count, tweets_per_post)
        return time_workload("stancelab_predict", posts_path, get_cached_run(model_name), context.device)

    for model_name, row_count, tweets_per_post in (("tan", 500, 100), ("svm", 500, 100), ("best", 40, 10)):
        description_template = f"`{model_name}` predicts {row_count} posts of about {{}} tweets"
        _compare_sizes(context, description_template, tweets_per_post, partial(time_predict, model_name, row_count))


def benchmark_target_scaling(context: BenchmarkContext) -> None:
    """Time each command as the number of targets grows. Each target has two posts, so the rows grow too."""
    run_by_target_count: dict[int, Path] = {}

    def write_posts(target_count: int) -> Path:
        path = context.directory / f"targets-{target_count}.csv"
        return write_synthetic_posts(path, "semeval", 2 * target_count, target_count)

    def time_train(model_name: str, target_count: int) -> Timing:
        data_overrides = ("data=custom", f"data.train={write_posts(target_count)}")
        timing = context.time_train(*data_overrides, f"model={model_name}", "embeddings=random")
        run_by_target_count[target_count] = context.last_run_directory
        return timing

    def time_predict(target_count: int) -> Timing:
        return time_command("predict", run_by_target_count[target_count], write_posts(target_count))

    def time_report(target_count: int) -> Timing:
        return context.time_report(run_by_target_count[target_count])

    for model_name in ("svm", "tan"):
        _compare_sizes(context, f"`train model={model_name}` on {{}} targets", 3000, partial(time_train, model_name))
    _compare_sizes(context, "`predict` on {} targets", 3000, time_predict)
    _compare_sizes(context, "`report` on {} targets", 3000, time_report)


def benchmark_job_scaling(context: BenchmarkContext) -> None:
    """Time a sweep as the number of jobs grows."""

    def time_sweep(job_count: int) -> Timing:
        return context.time_train("-m", "experiment=smoke", f"seed=range({job_count})")

    _compare_sizes(context, "A sweep of {} smoke jobs", context.scale_count(30, 10), time_sweep)


# By command-line name.
CASES = {
    "many_rows": benchmark_row_scaling,
    "longer_posts": benchmark_length_scaling,
    "many_targets": benchmark_target_scaling,
    "many_jobs": benchmark_job_scaling,
}
