"""`stancelab serve` against `StanceModel.predict`, on the same posts."""

import csv
import http.client
import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from benchmarks.context import BenchmarkContext
from benchmarks.measure import Timing, compare_timings, time_workload

CLIENT_COUNT = 16
# The post counts are for a few seconds of work or more.
_POST_COUNT_BY_ENCODER = {"nli": 400, "sentence-transformers/all-MiniLM-L6-v2": 4000}


def _send_posts(port: int, rows: list[dict[str, str]]) -> None:
    """Send one post a request, from `CLIENT_COUNT` connections that each wait for their response."""
    thread_state = threading.local()

    def send_post(row: dict[str, str]) -> None:
        if not hasattr(thread_state, "connection"):
            thread_state.connection = http.client.HTTPConnection("127.0.0.1", port)
        body = json.dumps({"texts": [row["Tweet"]], "target": row["Target"]}).encode()
        thread_state.connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
        response = thread_state.connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise ChildProcessError(f"POST /predict gave status {response.status}: {content}")

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(send_post, rows))


def _time_server(posts_path: Path, run_directory: Path, device: str) -> Timing:
    with posts_path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    command = [sys.executable, "-m", "stancelab", "serve", run_directory, "--port", "0", "--device", device]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = (int(match[1]) for line in process.stderr if (match := re.search(r"127\.0\.0\.1:(\d+)", line)))
            port = next(ports, None)
            if port is None:
                raise ChildProcessError(f"`stancelab serve {run_directory}` exited before it listened.")
            _send_posts(port, rows[:CLIENT_COUNT])
            start_time = time.perf_counter()
            _send_posts(port, rows)
            seconds = time.perf_counter() - start_time
            return Timing(seconds, psutil.Process(process.pid).memory_info().rss / 2**20, "")
        finally:
            process.terminate()


def benchmark_serve(context: BenchmarkContext) -> None:
    """Time single-post requests from concurrent clients. The ratio is the fraction of `predict`'s throughput."""
    training_path, _ = context.write_real_posts("semeval", 200, "train")
    for encoder, unscaled_count in _POST_COUNT_BY_ENCODER.items():
        run_directory = context.train_model(
            "data=custom", f"data.train={training_path}", "model=frozen", f"model.encoder={encoder}"
        )
        posts_path, post_count = context.write_real_posts("semeval", unscaled_count)
        compare_timings(
            f"`serve`, {CLIENT_COUNT} clients, {post_count:,} tweets, `model.encoder={encoder}`",
            "`predict` from Python",
            partial(_time_server, posts_path, run_directory, context.device),
            partial(time_workload, "stancelab_predict", posts_path, run_directory, context.device),
            context.repeat_count,
            lambda timings, _, count=post_count: f"{count / timings[0].seconds:,.1f} posts a second",
        )


# By command-line name.
CASES = {"serve": benchmark_serve}
