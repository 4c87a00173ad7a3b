"""Benchmark cases for the word-level networks, the SVM and the commands."""

import shutil
from functools import partial
from pathlib import Path

from benchmarks.context import REUSED_DIRECTORY, BenchmarkContext
from benchmarks.inputs import write_long_posts, write_vectors
from benchmarks.measure import (
    Timing,
    compare_timings,
    get_median_seconds,
    read_metrics,
    time_command,
    time_python,
    time_workload,
)
from benchmarks.releases import RELEASE_VERSION, extract_release
from stancelab.encoders.hub import download_encoder, find_encoder

DATASET_NAMES = ("semeval", "nlpcc")
# One epoch suffices, because prediction speed does not depend on the length of training.
SINGLE_TAN_OVERRIDES = ("embeddings=random", "cv.folds=2", "cv.final=refit", "trainer.max_epochs=1")
_STARTUP_REPEAT_COUNT = 3
# The release needs minutes to prepare word vectors, so the cases share them.
_RELEASE_CACHE_DIRECTORY = (REUSED_DIRECTORY / "release-cache").resolve()


def benchmark_tan_training(context: BenchmarkContext) -> None:
    """Time `experiment=yardstick`, which does the same work as the textbook TAN, against that baseline."""
    for dataset_name in DATASET_NAMES:
        compare_timings(
            f"TAN training, {dataset_name}",
            "textbook TAN",
            partial(context.time_fit, "experiment=yardstick", f"data={dataset_name}", "score_test=false"),
            partial(context.time_textbook_fit, dataset_name),
            context.repeat_count,
            lambda *_: f"F_avg {read_metrics(context.last_run_directory)['cv']['f_avg']:.2f}",
        )


def benchmark_default_sweep(context: BenchmarkContext) -> None:
    """Time `-m model=tan,lstme data=nlpcc` against 0.3.0, with an empty cache and then with the cache that it filled.

    The encoder is downloaded beforehand.
    """
    release_environment = extract_release(context.make_temporary_path())
    source = find_encoder("sentence", "zh")
    download_encoder(source.name, source.revision)

    def time_sweep(cache_directory: Path, **environment: str) -> Timing:
        overrides = ("-m", "model=tan,lstme", "data=nlpcc")
        return context.time_train(*overrides, STANCELAB_CACHE=str(cache_directory), **environment)

    time_current = partial(time_sweep, context.make_temporary_path())
    shutil.rmtree(_RELEASE_CACHE_DIRECTORY, ignore_errors=True)
    time_release = partial(time_sweep, _RELEASE_CACHE_DIRECTORY, **release_environment)
    for cache_state, repeat_count in (("empty", 1), ("warm", context.repeat_count)):
        compare_timings(
            f"`train -m model=tan,lstme data=nlpcc`, {cache_state} cache",
            RELEASE_VERSION,
            time_current,
            time_release,
            repeat_count,
            context.format_cv_scores,
        )


def benchmark_paper_settings(context: BenchmarkContext) -> None:
    """Time `experiment=paper` against 0.3.0, with the word vectors cached."""
    release_environment = extract_release(context.make_temporary_path())
    release_environment["STANCELAB_CACHE"] = str(_RELEASE_CACHE_DIRECTORY)
    for dataset_name in DATASET_NAMES:
        for environment in ({}, release_environment):
            context.time_train(f"data={dataset_name}", "model=nbow", "trainer.max_epochs=1", **environment)
        time_paper = partial(context.time_train, "experiment=paper", f"data={dataset_name}")
        compare_timings(
            f"`train experiment=paper`, {dataset_name}",
            RELEASE_VERSION,
            time_paper,
            partial(time_paper, **release_environment),
            context.repeat_count,
            context.format_cv_scores,
        )


def _compare_tan_prediction(
    context: BenchmarkContext, post_noun: str, row_count: int, posts_path: Path, run_directory: Path, dataset_name: str
) -> None:
    compare_timings(
        f"One TAN predicts {row_count:,} {post_noun} from Python, {dataset_name}",
        "textbook TAN",
        partial(time_workload, "stancelab_predict", posts_path, run_directory, context.device),
        partial(time_workload, "textbook_predict", posts_path, dataset_name, context.device),
        context.repeat_count,
        lambda timings, _: f"{row_count / get_median_seconds(timings):,.0f} posts a second",
    )


def benchmark_tan_prediction(context: BenchmarkContext) -> None:
    """Time one TAN's prediction against the textbook TAN's."""
    for dataset_name in DATASET_NAMES:
        run_directory = context.train_model(f"data={dataset_name}", *SINGLE_TAN_OVERRIDES)
        for row_count in (10_000, 100_000):
            posts_path = context.get_synthetic_posts(dataset_name, row_count, single_target=True)
            _compare_tan_prediction(context, "posts", row_count, posts_path, run_directory, dataset_name)


def benchmark_long_posts(context: BenchmarkContext) -> None:
    """Time TAN on input unlike the benchmark data sets: one target, and posts of 1 to 7 tweets."""
    data_directory = context.make_temporary_path()
    train_path = write_long_posts(data_directory, 400, 4)
    data_overrides = ("data=custom", f"data.train={train_path}")
    compare_timings(
        "TAN training, 400 long posts",
        "textbook TAN",
        partial(context.time_fit, "experiment=yardstick", *data_overrides),
        partial(context.time_textbook_fit, "semeval", STANCELAB_DATA=str(data_directory)),
        context.repeat_count,
    )
    run_directory = context.train_model(*data_overrides, *SINGLE_TAN_OVERRIDES)
    posts_path = write_long_posts(context.make_temporary_path(), 5000, 4)
    _compare_tan_prediction(context, "long posts", 5000, posts_path, run_directory, "semeval")


def benchmark_startup(context: BenchmarkContext) -> None:
    """Time `predict` on one post, and `--help`, against `import torch`."""
    time_torch_import = partial(time_python, "-c", "import torch")
    repeat_count = context.scale_count(_STARTUP_REPEAT_COUNT)
    # The sample mixes languages, so it uses the multilingual embeddings, which are the largest.
    for dataset_name in (*DATASET_NAMES, "sample"):
        run_directory = context.train_model(f"data={dataset_name}", "embeddings=distilled", "trainer.max_epochs=1")
        compare_timings(
            f"`predict` on one post, default TAN, {dataset_name}",
            "`import torch`",
            partial(time_command, "predict", run_directory, context.get_synthetic_posts(dataset_name, 1)),
            time_torch_import,
            repeat_count,
        )
    time_help = partial(time_command, "--help")
    compare_timings("`stancelab --help`", "`import torch`", time_help, time_torch_import, repeat_count)


def benchmark_svm(context: BenchmarkContext) -> None:
    """Time the SVM's cross-validation and prediction against a scikit-learn pipeline."""
    for row_count in (context.scale_count(3_000, 100), context.scale_count(30_000, 1_000)):
        posts_path = context.get_synthetic_posts("semeval", row_count)
        compare_timings(
            f"SVM: cross-validate and predict {row_count:,} posts",
            "scikit-learn pipeline",
            partial(time_workload, "stancelab_svm", posts_path),
            partial(time_workload, "sklearn_svm", posts_path),
            context.repeat_count,
        )


def benchmark_vector_loading(context: BenchmarkContext) -> None:
    """Time the loading of a word2vec text file against gensim."""
    for word_count in (10_000, 100_000):
        vectors_path = write_vectors(context.make_temporary_path(), word_count)
        compare_timings(
            f"Load {word_count:,} text vectors",
            "gensim",
            partial(time_workload, "stancelab_vectors", vectors_path),
            partial(time_workload, "gensim_vectors", vectors_path),
            context.repeat_count,
        )


def benchmark_parallel_sweep(context: BenchmarkContext) -> None:
    """Time a sweep with `launcher=parallel` against the sequential launcher."""
    time_sweep = partial(context.time_train, "-m", "model=tan,lstm", "seed=0,1,2")
    time_parallel_sweep = partial(time_sweep, "launcher=parallel")
    description = "A sweep of six sample jobs, in parallel"
    compare_timings(description, "in turn", time_parallel_sweep, time_sweep, context.repeat_count)


# By command-line name.
CASES = {
    "startup": benchmark_startup,
    "sweeps": benchmark_parallel_sweep,
    "svm": benchmark_svm,
    "vectors": benchmark_vector_loading,
    "predict": benchmark_tan_prediction,
    "long_posts": benchmark_long_posts,
    "yardstick": benchmark_tan_training,
    "default_sweep": benchmark_default_sweep,
    "paper": benchmark_paper_settings,
}
