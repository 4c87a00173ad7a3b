"""Time and memory measurement of subprocesses, and their comparison as rows of a Markdown table."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import psutil

_MEMORY_SAMPLE_INTERVAL_SECONDS = 0.5
TABLE_HEADER = (
    "| Work | Against | Seconds | Baseline's | Speed ratio (range) | Peak MB | Note |\n|---|---|--:|--:|--:|--:|---|"
)


@dataclass(frozen=True)
class Timing:
    """The duration, peak memory and output of one subprocess."""

    seconds: float
    peak_megabytes: float
    output: str


# Returns the "Note" cell, given the timings of the measured work and of its baseline.
NoteFormatter = Callable[[Sequence[Timing], Sequence[Timing]], str]


def _sample_memory(pid: int, stop_event: threading.Event, byte_count_samples: list[int]) -> None:
    """Periodically append the total bytes of a process and its workers. On Linux, shared pages count once."""
    while not stop_event.wait(_MEMORY_SAMPLE_INTERVAL_SECONDS):
        with suppress(psutil.Error):
            parent = psutil.Process(pid)
            if workers := parent.children(recursive=True):
                memory_infos = [process.memory_full_info() for process in (parent, *workers)]
                byte_count_samples.append(
                    sum(getattr(memory_info, "pss", memory_info.rss) for memory_info in memory_infos)
                )


def time_python(*argv: object, **environment: str) -> Timing:
    """Time a Python subprocess from start to exit. If it fails, raise `ChildProcessError` with its output."""
    with tempfile.TemporaryFile("w+") as output_file:
        start_time = time.perf_counter()
        command = [sys.executable, *map(str, argv)]
        process = subprocess.Popen(command, stdout=output_file, stderr=output_file, env=os.environ | environment)
        stop_event = threading.Event()
        memory_samples: list[int] = []
        threading.Thread(target=_sample_memory, args=(process.pid, stop_event, memory_samples), daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        stop_event.set()
        output_file.seek(0)
        if status:
            raise ChildProcessError(f"{' '.join(command)} failed:\n{output_file.read()}")
        # `ru_maxrss` is in bytes on macOS, and in KiB on Linux.
        max_rss_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 2**10)
        return Timing(seconds, max([max_rss_bytes, *memory_samples]) / 2**20, output_file.read())


def time_command(*argv: object, **environment: str) -> Timing:
    """Time the whole process of a `stancelab` command."""
    return time_python("-m", "stancelab", *argv, **environment)


def use_reported_seconds(timing: Timing, key: str = "seconds") -> Timing:
    """Replace a timing's duration with the value of `key` in the last JSON line that the process printed."""
    json_line = next(line for line in reversed(timing.output.splitlines()) if line.startswith("{"))
    return replace(timing, seconds=json.loads(json_line)[key])


def time_workload(name: str, *arguments: object, **environment: str) -> Timing:
    """Time one of `benchmarks.timed.WORKLOADS` in a subprocess, excluding its imports and setup."""
    return use_reported_seconds(time_python("-m", "benchmarks.timed", name, *arguments, **environment))


def read_metrics(run_directory: Path) -> dict:
    """Read a run's metrics.json."""
    return json.loads((run_directory / "metrics.json").read_bytes())


def get_median_seconds(timings: Sequence[Timing]) -> float:
    """Return the median duration."""
    return median(timing.seconds for timing in timings)


def print_table_row(cells: Sequence[str]) -> None:
    """Print one row of the Markdown table."""
    print(f"| {' | '.join(cells)} |", flush=True)


def compare_timings(
    description: str,
    baseline_name: str,
    time_work: Callable[[], Timing],
    time_baseline: Callable[[], Timing],
    repeat_count: int,
    format_note: NoteFormatter | None = None,
) -> None:
    """Time the baseline and the work alternately, and print a row. A ratio above 1 means that the work is faster."""
    timings = []
    baseline_timings = []
    speed_ratios = []
    for _ in range(repeat_count):
        baseline_timings.append(time_baseline())
        timings.append(time_work())
        speed_ratios.append(baseline_timings[-1].seconds / timings[-1].seconds)
    print_table_row(
        [
            description,
            baseline_name,
            f"{get_median_seconds(timings):.2f}",
            f"{get_median_seconds(baseline_timings):.2f}",
            f"{median(speed_ratios):.2f} ({min(speed_ratios):.2f} to {max(speed_ratios):.2f})",
            f"{max(timing.peak_megabytes for timing in timings):.0f}",
            format_note(timings, baseline_timings) if format_note else "",
        ]
    )
