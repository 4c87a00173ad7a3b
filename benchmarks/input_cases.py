"""Benchmark cases for replies, long texts and several targets, each against the same text in its simplest form."""

from functools import partial
from pathlib import Path

from benchmarks.context import BenchmarkContext
from benchmarks.inputs import load_posts, write_rows
from benchmarks.measure import compare_timings

_TWEETS_PER_LONG_TEXT = 100
_TARGET = "Hillary Clinton"


def _compare_zero_shot(
    context: BenchmarkContext, description: str, baseline_name: str, argv: list[object], baseline_argv: list[object]
) -> None:
    context.prepare_zero_shot()
    compare_timings(
        f"`predict zero-shot`, {description}",
        baseline_name,
        partial(context.time_zero_shot, *argv),
        partial(context.time_zero_shot, *baseline_argv),
        context.repeat_count,
    )


def _write_texts(context: BenchmarkContext, texts: list[str]) -> Path:
    return write_rows(context.make_temporary_path().with_suffix(".csv"), ["text"], ([text] for text in texts))


def benchmark_replies(context: BenchmarkContext) -> None:
    """Time MT-CSD's replies with their context against the replies alone."""
    posts = load_posts("mtcsd", "test")
    rows = [row for row in zip(posts.texts, posts.contexts, posts.targets, strict=True) if row[1]]
    for row_count in (context.scale_count(10), context.scale_count(150)):
        posts_path = write_rows(context.directory / "replies.csv", ["text", "earlier", "target"], rows[:row_count])
        argv = [posts_path, "--context-column", "earlier"]
        _compare_zero_shot(context, f"{row_count} replies with context", "the replies alone", argv, [posts_path])


def benchmark_long_texts(context: BenchmarkContext) -> None:
    """Time texts that join many tweets against the same tweets as separate posts."""
    for text_count in (1, context.scale_count(5, 2)):
        tweets = load_posts("semeval", "test").texts[: text_count * _TWEETS_PER_LONG_TEXT]
        long_texts = [" ".join(tweets[index::text_count]) for index in range(text_count)]
        _compare_zero_shot(
            context,
            f"{text_count} text(s) of {_TWEETS_PER_LONG_TEXT} tweets",
            "the tweets as separate posts",
            [_write_texts(context, long_texts), "--target", _TARGET],
            [_write_texts(context, tweets), "--target", _TARGET],
        )


def benchmark_several_targets(context: BenchmarkContext) -> None:
    """Time every post against each of SemEval's five targets, and against one."""
    posts = load_posts("semeval", "test")
    target_options = [f"--target={target}" for target in dict.fromkeys(posts.targets)]
    for row_count in (context.scale_count(10), context.scale_count(100)):
        posts_path = _write_texts(context, posts.texts[:row_count])
        description = f"{row_count} tweets on {len(target_options)} targets"
        baseline_argv: list[object] = [posts_path, "--target", _TARGET]
        _compare_zero_shot(context, description, "one target", [posts_path, *target_options], baseline_argv)


# By command-line name.
CASES = {"replies": benchmark_replies, "long_texts": benchmark_long_texts, "several_targets": benchmark_several_targets}
