"""Benchmark cases for the encoders and the recommended models."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from benchmarks.context import REUSED_DIRECTORY, BenchmarkContext
from benchmarks.measure import (
    NoteFormatter,
    Timing,
    compare_timings,
    get_median_seconds,
    print_table_row,
    time_command,
    time_python,
    time_workload,
    use_reported_seconds,
)
from benchmarks.releases import RELEASE_VERSION, extract_release
from benchmarks.runtimes import RUNTIME_LOADERS, find_large_encoder
from stancelab import __version__
from stancelab.encoders.hub import ENCODERS_BY_ROLE, find_encoder

_OVERRIDE_BY_MODEL = {
    "best": "experiment=best",
    "fast": "experiment=fast",
    "student": "experiment=student",
    "tan": "model=tan",
    "svm": "model=svm",
}
_LANGUAGE_BY_DATASET = {"semeval": "en", "nlpcc": "zh"}
# Only NLPCC has unlabelled posts for distillation.
_MODELS_BY_DATASET = {"semeval": ["best", "fast", "tan", "svm"], "nlpcc": ["best", "fast", "student", "tan", "svm"]}
# The number of posts on which to time the models with a transformer encoder, and the other models.
_ENCODER_ROW_COUNTS = {"semeval": 500, "nlpcc": 250}
_NON_ENCODER_ROW_COUNT = 20_000
# The pipeline would take over half an hour on all posts.
_PIPELINE_ROW_COUNT = 200


def _format_throughput(row_count: int, timings: Sequence[Timing]) -> str:
    return f"{row_count / get_median_seconds(timings):,.1f} posts a second"


def _make_throughput_formatter(row_count: int) -> NoteFormatter:
    return lambda timings, _: _format_throughput(row_count, timings)


def benchmark_zero_shot(context: BenchmarkContext) -> None:
    """Time the whole process of `predict zero-shot` against transformers' zero-shot pipeline, extrapolated."""
    posts_path, row_count = context.write_real_posts("semeval", 2000)
    pipeline_path, pipeline_row_count = context.write_real_posts("semeval", _PIPELINE_ROW_COUNT)
    context.prepare_zero_shot()

    def time_pipeline() -> Timing:
        timing = time_python(
            "-m", "benchmarks.timed", "transformers_pipeline", pipeline_path, find_large_encoder().path, context.device
        )
        # The start-up counts once.
        seconds_per_post = use_reported_seconds(timing).seconds / pipeline_row_count
        return replace(timing, seconds=timing.seconds + seconds_per_post * (row_count - pipeline_row_count))

    compare_timings(
        f"`predict zero-shot`, whole process, {row_count:,} tweets",
        f"transformers' zero-shot pipeline, extrapolated from {pipeline_row_count}",
        partial(context.time_zero_shot, posts_path),
        time_pipeline,
        context.repeat_count,
        _make_throughput_formatter(row_count),
    )


def benchmark_runtimes(context: BenchmarkContext) -> None:
    """Time the large English encoder against its ONNX export in each runtime."""
    posts_path, row_count = context.write_real_posts("semeval", 200)
    time_workload("export_onnx")
    for runtime_name in RUNTIME_LOADERS:
        compare_timings(
            f"The large English encoder, {row_count} tweets",
            runtime_name,
            partial(time_workload, "stancelab_zero_shot", posts_path, "en", "cpu"),
            partial(time_workload, "runtime_features", posts_path, runtime_name),
            context.repeat_count,
            _make_throughput_formatter(row_count),
        )


def benchmark_gpu_encoders(context: BenchmarkContext) -> None:
    """Time zero-shot prediction against transformers in fp16. Without `--device gpu`, do nothing."""
    if context.device != "gpu":
        return
    for dataset_name, language in _LANGUAGE_BY_DATASET.items():
        row_count = round(50_000 * context.scale)
        posts_path = context.get_synthetic_posts(dataset_name, row_count)
        encoder = ENCODERS_BY_ROLE["nli"][language]
        if context.encoder_directory:
            encoder = str(context.encoder_directory / encoder.rpartition("/")[2])
        compare_timings(
            f"Zero-shot, {row_count:,} posts, {dataset_name}",
            "transformers in fp16",
            partial(time_workload, "stancelab_zero_shot", posts_path, language, "gpu", encoder),
            partial(time_workload, "transformers_fp16", posts_path, encoder),
            context.repeat_count,
            _make_throughput_formatter(row_count),
        )


@cache
def get_cached_run(model_name: str, dataset_name: str = "semeval") -> Path:
    """Return the run directory of a recommended model. `train` reuses a finished run that is already there."""
    run_directory = REUSED_DIRECTORY / __version__ / f"{model_name}-{dataset_name}"
    overrides = [f"data={dataset_name}", _OVERRIDE_BY_MODEL[model_name], "logger=none"]
    if model_name == "student":
        # A student's speed hardly depends on the number of posts that its teacher labelled.
        overrides.append("model.max_taught=500")
    time_command("train", *overrides, f"hydra.run.dir={run_directory}")
    return run_directory


def _print_throughput(model_title: str, dataset_name: str, row_count: int, timing: Timing) -> None:
    """Print a table row whose baseline cells are empty."""
    description = f"`{model_title}` predicts {row_count:,} posts, {dataset_name}"
    throughput = _format_throughput(row_count, [timing])
    print_table_row([description, "", f"{timing.seconds:.2f}", "", "", f"{timing.peak_megabytes:.0f}", throughput])


def benchmark_models(context: BenchmarkContext) -> None:
    """Print the prediction throughput of each recommended model."""
    for dataset_name, language in _LANGUAGE_BY_DATASET.items():
        real_posts_path, real_row_count = context.write_real_posts(dataset_name, _ENCODER_ROW_COUNTS[dataset_name])
        timing = time_workload("stancelab_zero_shot", real_posts_path, language, context.device)
        _print_throughput("zero-shot", dataset_name, real_row_count, timing)
        for model_name in _MODELS_BY_DATASET[dataset_name]:
            if model_name in ("best", "fast"):
                row_count = real_row_count
                posts_path = real_posts_path
            else:
                row_count = _NON_ENCODER_ROW_COUNT
                posts_path = context.get_synthetic_posts(dataset_name, row_count)
            run_directory = get_cached_run(model_name, dataset_name)
            timing = time_workload("stancelab_predict", posts_path, run_directory, context.device)
            _print_throughput(_OVERRIDE_BY_MODEL[model_name], dataset_name, row_count, timing)


def benchmark_cold_training(context: BenchmarkContext) -> None:
    """Time `train experiment=best` with an empty cache, which includes int8 quantization, against the release."""
    release_environment = extract_release(context.make_temporary_path())

    def time_cold_training(train_path: Path, **environment: str) -> Timing:
        overrides = ("experiment=best", "data=custom", f"data.train={train_path}")
        return context.time_train(*overrides, STANCELAB_CACHE=str(context.make_temporary_path()), **environment)

    for dataset_name, unscaled_row_count in (("semeval", 300), ("nlpcc", 150)):
        train_path, row_count = context.write_real_posts(dataset_name, unscaled_row_count, "train")
        compare_timings(
            f"`train experiment=best`, empty cache, {row_count:,} posts, {dataset_name}",
            RELEASE_VERSION,
            partial(time_cold_training, train_path),
            partial(time_cold_training, train_path, **release_environment),
            context.repeat_count,
            context.format_cv_scores,
        )


def benchmark_finetuning(context: BenchmarkContext) -> None:
    """Time the whole process of one fine-tuning epoch against a training loop on the stock transformers model."""
    for unscaled_row_count in (50, 250):
        train_path, row_count = context.write_real_posts("semeval", unscaled_row_count, "train")
        overrides = ("model=finetuned", "model.epochs=1", "cv.enabled=false", "data=custom", f"data.train={train_path}")
        baseline_argv = ("transformers_finetuning", train_path, find_encoder("nli-base", "en").path, context.device)
        compare_timings(
            f"`train model=finetuned`, one epoch of {row_count} tweets",
            "transformers, training the same layers",
            partial(context.time_train, *overrides),
            partial(time_python, "-m", "benchmarks.timed", *baseline_argv),
            context.repeat_count,
        )


# By command-line name.
CASES = {
    "zero_shot": benchmark_zero_shot,
    "runtimes": benchmark_runtimes,
    "gpu_encoders": benchmark_gpu_encoders,
    "cold_training": benchmark_cold_training,
    "finetuning": benchmark_finetuning,
    "models": benchmark_models,
}
