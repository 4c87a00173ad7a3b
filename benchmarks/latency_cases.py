"""Benchmark cases that time a command's whole process against the previous release."""

from functools import partial
from pathlib import Path

from benchmarks.context import BenchmarkContext
from benchmarks.measure import Timing, compare_timings, time_command
from benchmarks.releases import RELEASE_VERSION, extract_release

# These commands take seconds, so they are repeated more often than others.
_MIN_SHORT_REPEAT_COUNT = 5


def _compare_zero_shot(
    context: BenchmarkContext, description: str, posts_path: Path, repeat_count: int, *options: str
) -> None:
    release_environment = extract_release(context.make_temporary_path())
    for environment in ({}, release_environment):
        context.prepare_zero_shot(*options, **environment)
    time_predict = partial(context.time_zero_shot, posts_path, *options)
    time_release = partial(time_predict, **release_environment)
    compare_timings(description, RELEASE_VERSION, time_predict, time_release, repeat_count)


def benchmark_short_commands(context: BenchmarkContext) -> None:
    """Time `predict zero-shot` on one post, and `train model=svm` on the sample with the default logger."""
    repeat_count = max(context.repeat_count, context.scale_count(_MIN_SHORT_REPEAT_COUNT))
    posts_path = context.get_synthetic_posts("semeval", 1)
    _compare_zero_shot(context, "`predict zero-shot` on one post", posts_path, repeat_count)

    def time_train(**environment: str) -> Timing:
        run_override = f"hydra.run.dir={context.make_temporary_path()}"
        return time_command("train", "model=svm", run_override, WANDB_MODE="offline", **environment)

    time_release = partial(time_train, **extract_release(context.make_temporary_path()))
    # The untimed call caches the release's bytecode.
    time_release()
    compare_timings("`train model=svm` on the sample", RELEASE_VERSION, time_train, time_release, repeat_count)


def benchmark_explanations(context: BenchmarkContext) -> None:
    """Time `predict zero-shot --explain`."""
    posts_path, row_count = context.write_real_posts("semeval", 50)
    description = f"`predict zero-shot --explain`, {row_count} tweets"
    _compare_zero_shot(context, description, posts_path, context.repeat_count, "--explain")


def benchmark_zero_shot_release(context: BenchmarkContext) -> None:
    """Time `predict zero-shot` on a file."""
    posts_path, row_count = context.write_real_posts("semeval", 300)
    _compare_zero_shot(context, f"`predict zero-shot`, {row_count} tweets", posts_path, context.repeat_count)


# By command-line name.
CASES = {
    "short_commands": benchmark_short_commands,
    "explain": benchmark_explanations,
    "zero_shot_release": benchmark_zero_shot_release,
}
