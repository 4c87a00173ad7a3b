"""The benchmarks' splits and reference scores, and the download of their files."""

import hashlib
import http.server
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from stancelab import StanceError
from stancelab.datasets.benchmarks import BENCHMARKS, Benchmark, BenchmarkFile, download_benchmark
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from tests.helpers import compute_f_avg, read_metrics, read_rows, write_rows

TRAIN_MAJORITY_ARGV = ["train", "model=majority", "logger=none", "hydra.run.dir=run"]


def is_downloaded(benchmark):
    return all(file.path.exists() for file in benchmark.files)


requires_benchmarks = pytest.mark.skipif(
    not all(map(is_downloaded, BENCHMARKS.values())), reason="the benchmark files are not in STANCELAB_DATA"
)


@requires_benchmarks
@pytest.mark.parametrize(
    ("name", "split_sizes", "target_count"),
    [
        ("semeval", [2914, 0, 1249], 5),
        ("semeval_b", [2914, 0, 707], 6),
        ("nlpcc", [2986, 0, 1000], 5),
        ("nlpcc_b", [2986, 0, 400], 7),
    ],
)
def test_shared_task_has_its_official_splits(name, split_sizes, target_count):
    corpus = load_corpus(DataSettings(name=name))
    assert [len(corpus.train), len(corpus.dev), len(corpus.test)] == split_sizes
    assert len({*corpus.train.targets, *corpus.test.targets}) == target_count
    assert not set(corpus.unlabelled.texts) & set(corpus.test.texts)


@requires_benchmarks
@pytest.mark.parametrize(
    ("name", "pooled_f_avg", "target_mean_f_avg"), [("semeval", 65.22, 40.09), ("nlpcc", 45.17, 31.68)]
)
def test_majority_baseline_has_its_reference_scores(cli, name, pooled_f_avg, target_mean_f_avg):
    stderr = cli(*TRAIN_MAJORITY_ARGV, f"data={name}").err
    scores = read_metrics("run")["test"]
    assert round(scores["f_avg"], 2) == pooled_f_avg
    assert round(scores["f_avg_target_mean"], 2) == target_mean_f_avg
    gold_labels = [["FAVOR", "AGAINST", "NONE"][index] for index in load_corpus(DataSettings(name=name)).test.labels]
    predicted_labels = [row["Stance"] for row in read_rows("run/predictions.tsv")]
    assert compute_f_avg(gold_labels, predicted_labels) == pytest.approx(scores["f_avg"])
    assert f"{pooled_f_avg}" in cli("score", BENCHMARKS[name].test[0].path, "run/predictions.tsv").out
    for message in ("14 training rows without", "54 training rows that repeat", "4 unlabelled", "32 test rows"):
        assert (message in stderr) == (name == "nlpcc")


@requires_benchmarks
@pytest.mark.parametrize(
    ("name", "split_sizes", "metric"),
    [
        ("pstance", [17_224, 2193, 2157], "f_avg"),
        ("covid19", [4533, 800, 800], "macro_f1"),
        ("vast", [13_466, 2062, 3006], "macro_f1"),
        ("cstance", [33_418, 7284, 7424], "macro_f1"),
    ],
)
def test_csv_benchmark_follows_its_official_protocol(cli, name, split_sizes, metric):
    summary = cli(*TRAIN_MAJORITY_ARGV, f"data={name}").out
    metrics = read_metrics("run")
    split_counts = metrics["data"]["counts"].values()
    assert [sum(map(sum, counts_by_target.values())) for counts_by_target in split_counts] == split_sizes
    assert metrics["metric"] == metric
    has_dev_set = split_sizes[1] > 0
    assert bool(metrics["dev"]) == has_dev_set
    assert bool(metrics["cv"]) != has_dev_set
    assert ("NONE" in metrics["labels"]) == (name != "pstance")
    assert [scores["rows"] for scores in metrics["test_subsets"].values()] == ([1460] if name == "vast" else [])
    assert len(summary.splitlines()) < 15


@requires_benchmarks
def test_user_file_replaces_a_benchmark_training_set(cli):
    rows = [{"Target": "Atheism", "Words": f"post {index}", "Stance": ["pro", "con"][index % 2]} for index in range(10)]
    write_rows("train.csv", rows)
    overrides = ["+data.train=train.csv", "+data.columns.text=Words", "data.test_targets=Atheism"]
    cli(*TRAIN_MAJORITY_ARGV, "data=semeval", *overrides)
    metrics = read_metrics("run")
    assert metrics["cv"]["rows"] == 10
    assert metrics["test"]["rows"] == 220
    assert metrics["data"]["name"] == "semeval (changed)"


@pytest.fixture
def remote_file(tmp_path, monkeypatch):
    """A benchmark file that a local HTTP server serves from posts.txt."""
    monkeypatch.setenv("STANCELAB_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    Path("posts.txt").write_bytes(b"content")
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    base_url = f"http://127.0.0.1:{server.server_port}/"
    yield BenchmarkFile("example", "posts.txt", base_url, "utf-8", hashlib.sha256(b"content").hexdigest())
    server.shutdown()


def test_download_benchmark_reuses_the_local_copy(remote_file):
    benchmark = Benchmark(train=(remote_file,), test=())
    download_benchmark(benchmark)
    Path("posts.txt").unlink()
    download_benchmark(benchmark)
    assert remote_file.path.read_bytes() == b"content"


def test_download_benchmark_rejects_a_modified_local_copy(remote_file):
    benchmark = Benchmark(train=(remote_file,), test=())
    download_benchmark(benchmark)
    remote_file.path.write_bytes(b"modified")
    with pytest.raises(StanceError, match="wrong checksum"):
        download_benchmark(benchmark)


@pytest.mark.parametrize("invalid_fields", [{"sha256": "0" * 64}, {"name": "missing.txt"}])
def test_download_benchmark_lists_the_missing_files_on_failure(remote_file, invalid_fields):
    files = (replace(remote_file, **invalid_fields), replace(remote_file, name="second.txt"))
    with pytest.raises(StanceError) as error_info:
        download_benchmark(Benchmark(train=files, test=()))
    message = str(error_info.value)
    assert str(remote_file.path.parent) in message
    for file in files:
        assert file.url in message
        assert not file.path.exists()
