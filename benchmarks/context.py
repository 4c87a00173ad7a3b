"""The context of a benchmark case: its options, input files, temporary paths and trained runs."""

import shutil
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from benchmarks.inputs import write_real_posts, write_synthetic_posts
from benchmarks.measure import Timing, read_metrics, time_command, time_python, use_reported_seconds

# Holds trained models and 8-bit weights, which are slow to make, for later cases and invocations.
REUSED_DIRECTORY = Path("multirun/bench")


@dataclass
class BenchmarkContext:
    """The options and temporary directory of one benchmark case."""

    directory: Path
    repeat_count: int
    device: str
    # Multiplies the sizes that a case passes to `scale_count`.
    scale: float
    # Has a subdirectory for each encoder of the `gpu_encoders` case, on a machine that cannot download them.
    encoder_directory: Path | None = None
    run_directories: list[Path] = field(default_factory=list)
    _path_counter: count = field(default_factory=count)

    @property
    def last_run_directory(self) -> Path:
        """The directory of the most recent training run."""
        return self.run_directories[-1]

    def scale_count(self, count: int, min_count: int = 1) -> int:
        """Return `count` times `scale`, but at least `min_count`."""
        return max(min_count, round(count * self.scale))

    def make_temporary_path(self) -> Path:
        """Return an unused path in the case's directory."""
        return self.directory / str(next(self._path_counter))

    def get_synthetic_posts(self, dataset_name: str, row_count: int, single_target: bool = False) -> Path:
        """Return the path of a file of synthetic posts, writing it on first use."""
        path = self.directory / f"{dataset_name}-{row_count}-{single_target}.csv"
        if not path.exists():
            write_synthetic_posts(path, dataset_name, row_count, 1 if single_target else None)
        return path

    def write_real_posts(self, dataset_name: str, row_count: int, split: str = "test") -> tuple[Path, int]:
        """Write `row_count * scale` benchmark posts, and return the path and that count.

        The default split is "test" because the `fast` cascade is more confident, and so faster, on training posts.
        """
        scaled_count = self.scale_count(row_count)
        path = self.directory / f"{split}-{dataset_name}-{scaled_count}.csv"
        return write_real_posts(path, dataset_name, scaled_count, split), scaled_count

    def time_uncached(self, *argv: object, **environment: str) -> Timing:
        """Time a command with the 8-bit weights of earlier calls, but with no cached prediction."""
        cache_directory = (REUSED_DIRECTORY / "cache").resolve()
        # The "answers" directory is the prediction cache.
        shutil.rmtree(cache_directory / "answers", ignore_errors=True)
        return time_command(*argv, "--device", self.device, STANCELAB_CACHE=str(cache_directory), **environment)

    def time_zero_shot(self, *argv: object, **environment: str) -> Timing:
        """Time the whole process of `predict zero-shot`."""
        return self.time_uncached("predict", "zero-shot", *argv, **environment)

    def prepare_zero_shot(self, *options: str, **environment: str) -> None:
        """Quantize the English encoder and compile the kernels, which happens only once and so is not timed."""
        self.time_zero_shot(self.get_synthetic_posts("semeval", 1), *options, **environment)

    def time_train(self, *overrides: str, **environment: str) -> Timing:
        """Time the whole process of `stancelab train`, in a new run directory."""
        self.run_directories.append(self.make_temporary_path())
        directory_key = "hydra.sweep.dir" if "-m" in overrides else "hydra.run.dir"
        fixed_overrides = ["logger=none", f"trainer={self.device}", f"{directory_key}={self.last_run_directory}"]
        return time_command("train", *overrides, *fixed_overrides, **environment)

    def time_fit(self, *overrides: str) -> Timing:
        """Train, and return the run's `fit_seconds` as the time."""
        timing = self.time_train(*overrides)
        return replace(timing, seconds=read_metrics(self.last_run_directory)["fit_seconds"])

    def time_textbook_fit(self, dataset_name: str, **environment: str) -> Timing:
        """Train the textbook TAN, and return its `fit_seconds` as the time."""
        if self.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        timing = time_python("-m", "benchmarks.textbook_tan", dataset_name, **environment)
        return use_reported_seconds(timing, "fit_seconds")

    def time_report(self, run_directory: Path) -> Timing:
        """Time `stancelab report` on one run."""
        return time_command("report", run_directory, "-o", self.directory / "report.html")

    def train_model(self, *overrides: str) -> Path:
        """Train a model, and return its run directory."""
        self.time_train(*overrides)
        return self.last_run_directory

    def format_cv_scores(self, *_: object) -> str:
        """Return the cross-validated scores of the last run or sweep, against those of the baseline before it."""
        score_lists = []
        for directory in reversed(self.run_directories[-2:]):
            scores = [read_metrics(path.parent)["cv"]["f_avg"] for path in sorted(directory.rglob("metrics.json"))]
            score_lists.append(", ".join(f"{score:.1f}" for score in scores))
        return f"F_avg {' against '.join(score_lists)}"
