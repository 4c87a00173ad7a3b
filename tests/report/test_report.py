"""The `report` command: its page and the files in its tables directory."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab import StanceModel
from stancelab.cli import main
from stancelab.core.labels import STANCES
from stancelab.core.posts import Posts
from stancelab.core.predictions import Predictions, softmax
from stancelab.report.runs.label_errors import find_label_error_candidates
from tests.helpers import (
    REPOSITORY_ROOT,
    SMOKE_OVERRIDES,
    read_job_metrics,
    read_metrics,
    read_rows,
    read_sample_rows,
    write_rows,
)

FORMAT_1_RUN_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures" / "format-1"
SVM_OVERRIDES = [*SMOKE_OVERRIDES, "model=svm", "model.c=1"]
TABLES_DIRECTORY = Path("report-tables")
CUSTOM_NET_SOURCE = """
from torch import nn
from stancelab.nets import WordNet
from stancelab.nets.base import masked_softmax, weighted_sum

class AttentionNet(WordNet):
    def __init__(self, width):
        super().__init__(width, 0.0)
        self.score = nn.Linear(width, 1)

    def attention(self, batch):
        return masked_softmax(batch.per_token(self.score).squeeze(-1), batch.mask)

    def represent(self, batch):
        return weighted_sum(self.attention(batch), batch.vectors[batch.ids])
"""


def read_table(name):
    return read_rows(TABLES_DIRECTORY / f"{name}.csv", ",")


def read_exported_file(name):
    return (TABLES_DIRECTORY / name).read_text(encoding="utf-8")


def read_chart_texts(name):
    return list(ElementTree.parse(TABLES_DIRECTORY / f"{name}.svg").getroot().itertext())


def read_page_source():
    return Path("report.html").read_text(encoding="utf-8")


def read_unescaped_page():
    return html.unescape(read_page_source())


def read_embedded_json():
    """Return the JSON that the page embeds for its list of mistakes."""
    return json.loads(re.search('application/json">(.*?)</script>', read_page_source())[1])


def write_custom_data(**rows_by_split):
    """Write each split's rows to SPLIT.csv, and return the overrides that select those files."""
    overrides = ["data=custom"]
    for split, rows in rows_by_split.items():
        overrides.append(f"data.{split}={write_rows(f'{split}.csv', rows)}")
    return overrides


def format_mean_std(scores):
    return f"{np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}"


@pytest.mark.slow
def test_report_averages_a_sweep_over_seeds(cli):
    cli("train", "-m", *SMOKE_OVERRIDES, "model=tan,svm", "seed=0,1", "cv.compare_refit=true", "hydra.sweep.dir=sweep")
    shutil.copytree("sweep", "copy")
    assert "is excluded" not in cli("report", "sweep", "copy").err
    assert [row["Model"] for row in read_table("sample-results")] == ["svm", "tan"]
    for row, label_row in zip(read_table("sample-results"), read_table("sample-by-label"), strict=True):
        seed_metrics = [metrics for metrics in read_job_metrics("sweep").values() if metrics["name"] == row["Model"]]
        assert row["Seeds"] == "2"
        assert row["Pooled"] == format_mean_std([metrics["test"]["f_avg"] for metrics in seed_metrics])
        assert row["Single refit"] == format_mean_std([metrics["test_refit"]["f_avg"] for metrics in seed_metrics])
        recall = np.mean([metrics["test"]["by_class"]["NONE"]["recall"] for metrics in seed_metrics])
        assert label_row["NONE recall"] == f"{recall:.1f}"
    assert len(read_table("sample-significance")) == 1
    assert read_table("sample-data")[-1]["Train rows"] == "320"

    page = read_unescaped_page()
    assert f"Majority baseline: {seed_metrics[0]['majority']['f_avg']:.1f}." in page
    assert "A linear SVM on word and character n-grams" in page
    assert page.count("<img") == 4
    assert not re.search(r'(src|href)="(?!data:|#)', page)

    methods = read_exported_file("sample-methods.md")
    for phrase in ("320 training and 80 test posts", "2-fold", "2 seeds", "random word vectors", "Du, J., Xu, R."):
        assert phrase in methods
    assert "Hochreiter" not in methods


def test_report_separates_runs_with_different_data_or_settings(cli):
    rows = read_sample_rows()[::4]
    for seed, (train_rows, balance) in enumerate([(rows, 0), (rows[1:], 0), (rows, 1)]):
        overrides = [*write_custom_data(train=train_rows), f"model.balance={balance}", f"seed={seed}"]
        cli("train", *SVM_OVERRIDES, *overrides, f"hydra.run.dir=runs/{seed}")
    cli("report", "runs/0", "runs/1", "runs/2")
    models_by_section = []
    for path in TABLES_DIRECTORY.glob("*-results.csv"):
        models_by_section.append(sorted((row["Model"], row["Seeds"]) for row in read_rows(path, ",")))
    assert sorted(models_by_section) == [[("svm", "1")], [("svm (balance=0.0)", "1"), ("svm (balance=1.0)", "1")]]


@pytest.mark.slow
def test_report_supports_custom_labels_scored_by_mcc_on_a_dev_set(cli):
    def relabel_rows(rows):
        new_labels = {"FAVOR": "yes", "AGAINST": "nay", "NONE": "other"}
        return [
            row | {"Stance": "其他" if index % 25 == 0 else new_labels[row["Stance"]]} for index, row in enumerate(rows)
        ]

    overrides = write_custom_data(
        train=relabel_rows(read_sample_rows("train")), dev=relabel_rows(read_sample_rows("test"))
    )
    overrides += ["data.labels=[yes,nay,other,'其他']", "metric=mcc"]
    cli("train", "-m", *SMOKE_OVERRIDES, *overrides, "model=svm,majority,nbow", "hydra.sweep.dir=sweep")
    cli("report", "sweep")
    mcc_by_model = {metrics["name"]: metrics["dev"]["mcc"] for metrics in read_job_metrics("sweep").values()}
    row_by_model = {row["Model"]: row for row in read_table("custom-train-csv-results")}
    expected_cells = {name: f"{mcc:.2f}" for name, mcc in mcc_by_model.items()}
    assert {name: row["Pooled"] for name, row in row_by_model.items()} == expected_cells
    lower_bound, upper_bound = map(float, row_by_model["svm"]["95% interval"].split(" to "))
    assert lower_bound < mcc_by_model["svm"] < upper_bound
    row_by_pair = {row["Pair"]: row for row in read_table("custom-train-csv-significance")}
    assert row_by_pair["svm over majority"]["p"] == "< 0.001"
    assert "其他 precision" in read_table("custom-train-csv-by-label")[0]
    assert read_embedded_json()["labels"] == ["yes", "nay", "other", "其他"]
    page = read_unescaped_page()
    for title in ("MCC on the dev set", "Dev labels to check", "Learning curves"):
        assert title in page
    assert "FAVOR" not in page
    assert "cross-validation" not in page


def test_report_has_a_section_for_each_metric(cli, svm_run_directory):
    cli("train", *SVM_OVERRIDES, "metric=accuracy", "hydra.run.dir=run")
    cli("report", svm_run_directory, "run")
    assert read_table("sample-F_avg-results")[0]["Pooled"] == f"{read_metrics(svm_run_directory)['test']['f_avg']:.2f}"
    assert read_table("sample-Accuracy-results")[0]["Pooled"] == f"{read_metrics('run')['test']['accuracy']:.2f}"


@pytest.fixture(scope="module")
def shots_sweep_directory(tmp_path_factory, tiny_encoder_directory):
    """The directory of a sweep over `data.shots` and two seeds, with an ensemble that also works with 0 shots."""
    directory = tmp_path_factory.mktemp("shots") / "sweep"
    members = f"model.members=[{{model:entailment,encoder:'{tiny_encoder_directory}'}},svm]"
    overrides = ["model=ensemble", members, "data.shots=0,10,30,null", "seed=0,1"]
    assert main(["train", "-m", *SMOKE_OVERRIDES, *overrides, f"hydra.sweep.dir={directory}"]) == 0
    return directory


@pytest.mark.slow
def test_report_draws_a_sweep_over_shots_as_one_curve(cli, shots_sweep_directory):
    cli("report", shots_sweep_directory)
    assert read_unescaped_page().count("<section") == 1
    rows = read_table("sample-shots")
    assert [(row["Model"], row["Shots"], row["Training rows"]) for row in rows] == [
        ("ensemble", "0", "0"),
        ("ensemble", "10", "40"),
        ("ensemble", "30", "120"),
        ("ensemble", "all", "320"),
    ]
    for row, shots in zip(rows, (0, 10, 30, None), strict=True):
        seed_metrics = [
            metrics for metrics in read_job_metrics(shots_sweep_directory).values() if metrics["data"]["shots"] == shots
        ]
        assert row["Pooled"] == format_mean_std([metrics["test"]["f_avg"] for metrics in seed_metrics])
    assert {"0", "10", "30", "80"} <= set(read_chart_texts("sample-shots"))


@pytest.mark.slow
def test_report_describes_a_run_without_training_rows(cli, shots_sweep_directory):
    job_name = next(
        name for name, metrics in read_job_metrics(shots_sweep_directory).items() if metrics["data"]["shots"] == 0
    )
    cli("report", shots_sweep_directory / job_name)
    assert "It saw no labelled training posts." in read_unescaped_page()
    assert "labels to check" not in read_unescaped_page()


def test_report_does_not_pair_few_shot_runs_without_a_test_set(cli):
    overrides = [*write_custom_data(train=read_sample_rows()), "data.shots=10,30", "seed=0,1"]
    cli("train", "-m", *SVM_OVERRIDES, *overrides, "hydra.sweep.dir=sweep")
    cli("report", "sweep")
    assert [row["Seeds"] for row in read_table("custom-train-csv-shots")] == ["2", "2"]
    assert "95% interval" not in read_table("custom-train-csv-results")[0]
    assert not list(TABLES_DIRECTORY.glob("*significance*"))


def test_report_omits_target_rows_for_many_targets(cli):
    def assign_40_targets(rows):
        return [row | {"Target": f"claim {index % 40}"} for index, row in enumerate(rows)]

    overrides = write_custom_data(
        train=assign_40_targets(read_sample_rows()), test=assign_40_targets(read_sample_rows("test"))
    )
    cli("train", *SVM_OVERRIDES, *overrides, "hydra.run.dir=run")
    cli("report", "run")
    assert [row["Target"] for row in read_table("custom-train-csv-data")] == ["All 40 targets"]
    assert not list(TABLES_DIRECTORY.glob("*by-target*"))
    assert len(read_embedded_json()["models"][0]["matrices"]) == 1


def test_report_describes_unseen_test_targets(cli):
    overrides = ["data.train_targets='Remote work'", "data.test_targets='Nuclear power'", "cv.unseen_targets=true"]
    cli("train", *SVM_OVERRIDES, *overrides, "hydra.run.dir=run")
    cli("report", "run")
    assert [row["Target"] for row in read_table("sample-changed-by-target")] == ["Nuclear power"]
    assert [row["Test rows"] for row in read_table("sample-changed-data")] == ["0", "20", "20"]
    assert "1 had no training rows" in read_unescaped_page()


def test_report_has_a_column_for_each_test_subset(cli, svm_run_directory):
    shutil.copytree(svm_run_directory, "run")
    metrics = read_metrics("run")
    metrics["test_subsets"] = {"short posts": metrics["cv"]}
    Path("run/metrics.json").write_text(json.dumps(metrics))
    cli("report", "run")
    assert read_table("sample-results")[0]["On short posts"] == f"{metrics['cv']['f_avg']:.2f}"


def test_report_lists_flipped_labels_first(cli):
    cue_by_label = {"FAVOR": "splendid", "AGAINST": "dreadful", "NONE": "whatever"}
    flipped_labels = {"FAVOR": "AGAINST", "AGAINST": "NONE", "NONE": "FAVOR"}
    flipped_ids = {"7", "100", "200", "301"}
    rows = read_sample_rows()
    for row in rows:
        row["Tweet"] += f" {cue_by_label[row['Stance']]}"
        if row["ID"] in flipped_ids:
            row["Stance"] = flipped_labels[row["Stance"]]
    cli("train", "-m", *SMOKE_OVERRIDES, *write_custom_data(train=rows), "model=svm,majority", "hydra.sweep.dir=sweep")
    cli("report", "sweep")
    top_rows = read_table("custom-train-csv-doubtful-labels")[: len(flipped_ids)]
    assert {row["ID"] for row in top_rows} == flipped_ids
    for row in top_rows:
        assert row["Text"].endswith(cue_by_label[row["Likelier label"]])
        assert row["Text"] in read_unescaped_page()


def test_report_lists_no_label_errors_for_the_majority_baseline(cli, majority_run_directory):
    cli("report", majority_run_directory)
    assert "none can detect label errors" in read_unescaped_page()
    assert not list(TABLES_DIRECTORY.glob("*doubtful*"))


@given(st.integers(0, 2**32 - 1), st.integers(1, 30))
def test_find_label_error_candidates_sorts_all_mistakes_by_gold_probability(seed, row_count):
    rng = np.random.default_rng(seed)
    y_true = rng.integers(3, size=row_count)
    probabilities = softmax(rng.normal(size=(row_count, 3)))
    posts = Posts.from_texts(["text"] * row_count, ["target"] * row_count, y_true)
    candidates = find_label_error_candidates(Predictions(posts, probabilities, STANCES))
    mistake_indices = np.flatnonzero(probabilities.argmax(1) != y_true)
    # The default IDs count from 1.
    expected = sorted((probabilities[index, y_true[index]], index + 1) for index in mistake_indices)
    assert [(candidate.gold_probability, int(candidate.id)) for candidate in candidates] == expected


def test_report_has_heat_maps_for_a_custom_net_only_if_it_is_trusted(cli):
    Path("attention_nets.py").write_text(CUSTOM_NET_SOURCE)
    cli("train", *SMOKE_OVERRIDES, "model.net=attention_nets.AttentionNet", "hydra.run.dir=run")
    assert "--trust attention_nets" in cli("report", "run").err
    assert "--trust attention_nets" in read_unescaped_page()
    assert not any(mistake["tokens"] for mistake in read_embedded_json()["models"][0]["mistakes"])

    cli("report", "run", "--trust", "attention_nets")
    assert '<span style="--weight' in read_unescaped_page()
    assert "The net attention_nets.AttentionNet" in read_unescaped_page()
    embedded_json = read_embedded_json()
    mistake = embedded_json["models"][0]["mistakes"][0]
    post = embedded_json["posts"][mistake["postIndex"]]
    model = StanceModel.load("run", trust="attention_nets")
    expected = [[token, round(100 * weight)] for token, weight in model.explain(post["text"], post["target"])]
    assert [[token, percent] for token, percent, _ in mistake["tokens"]] == expected


def test_report_reads_a_format_1_run(cli):
    metrics = read_metrics(FORMAT_1_RUN_DIRECTORY)
    cli("report", FORMAT_1_RUN_DIRECTORY)
    (row,) = read_table("sample-results")
    assert row["Pooled"] == f"{metrics['test']['f_avg']:.2f}"
    assert row["Target mean"] == f"{metrics['test']['f_avg_target_mean']:.2f}"
    assert row["Cross-validated"] == f"{metrics['cv']['f_avg']:.2f}"
    assert '<span style="--weight' in read_unescaped_page()


def test_report_distinguishes_a_format_1_run_by_its_version(cli, tan_run_directory):
    cli("report", FORMAT_1_RUN_DIRECTORY, tan_run_directory)
    model_names = [row["Model"] for row in read_table("sample-results")]
    assert len(model_names) == 2
    assert sum("version=0.1.0" in name for name in model_names) == 1
    assert not any("near_copies" in name for name in model_names)


def test_report_warns_about_a_duplicate_run_with_different_scores(cli, svm_run_directory):
    shutil.copytree(svm_run_directory, "rerun")
    metrics = read_metrics("rerun")
    metrics["test"]["confusion"][0][0] += 1
    Path("rerun/metrics.json").write_text(json.dumps(metrics))
    assert "has different scores for the same settings and seed" in cli("report", svm_run_directory, "rerun").err


def test_report_escapes_user_text_in_every_format(cli):
    # Text repair strips common tags such as <img> before the report is written, but not <svg>.
    markup = "</script><svg onload=alert(1)>"
    target = f"=$x_{{ {markup} | 100%"
    rows = [row | {"Tweet": markup + row["Tweet"], "Target": target} for row in read_sample_rows()]
    overrides = [*write_custom_data(train=rows), "model=tan,svm", "name='$<b>'"]
    cli("train", "-m", *SMOKE_OVERRIDES, *overrides, "hydra.sweep.dir=sweep")
    cli("report", "sweep")
    assert target in read_unescaped_page()
    assert markup in read_embedded_json()["posts"][0]["text"]
    assert not re.search(r"<svg onload|\$<b>", read_page_source())
    assert read_table("custom-train-csv-data")[0]["Target"].startswith("'=")
    assert read_table("custom-train-csv-doubtful-labels")[0]["Target"].startswith("'=")
    assert r"\$x\_\{" in read_exported_file("custom-train-csv-data.tex")
    assert r"\<svg" in read_exported_file("custom-train-csv-data.md")
    assert any(text.startswith("$<b>") for text in read_chart_texts("custom-train-csv-models"))


def test_report_prints_a_command_that_reruns_the_best_trial(cli):
    overrides = ["data=custom", f"data.train={write_rows('my posts é.csv', read_sample_rows())}", "metric=accuracy"]
    cli("train", "-m", *SMOKE_OVERRIDES, *overrides, "model=nbow", "model.lr=0.0001,0.03", "hydra.sweep.dir=sweep")
    cli("report", "sweep")
    _, *argv = shlex.split(re.search("<pre>(.*)</pre>", read_unescaped_page())[1])
    cli(*argv, "hydra.run.dir=best")
    best_accuracy = max(metrics["cv"]["accuracy"] for metrics in read_job_metrics("sweep").values())
    assert read_metrics("best")["cv"]["accuracy"] == best_accuracy
    assert read_table("custom-my-posts-é-csv-search-nbow")[0]["Cross-validated"] == f"{best_accuracy:.2f}"


def test_report_removes_only_its_own_unedited_files(cli, svm_run_directory, majority_run_directory):
    cli("report", svm_run_directory, majority_run_directory)
    (TABLES_DIRECTORY / "notes.md").write_text("user notes")
    shutil.copy(TABLES_DIRECTORY / "sample-results.csv", TABLES_DIRECTORY / "final-results.csv")
    (TABLES_DIRECTORY / "sample-significance.tex").write_text("edited")
    cli("report", svm_run_directory)
    assert [path.name for path in TABLES_DIRECTORY.glob("*significance*")] == ["sample-significance.tex"]
    assert read_exported_file("notes.md") == "user notes"
    assert len(read_table("final-results")) == 2

    # The edited file is still protected after a report that did not write it.
    previous_page = read_unescaped_page()
    assert (
        "sample-significance.tex was edited"
        in cli("report", svm_run_directory, majority_run_directory, expect_success=False).err
    )
    assert read_exported_file("sample-significance.tex") == "edited"
    assert read_unescaped_page() == previous_page
    cli("report", svm_run_directory, majority_run_directory, "--overwrite")
    assert "svm over majority" in read_exported_file("sample-significance.tex")


def test_report_replaces_an_unrelated_page_only_with_overwrite(cli, svm_run_directory):
    Path("index.html").write_text("<title>Mine</title>")
    assert "--overwrite" in cli("report", svm_run_directory, "-o", "index.html", expect_success=False).err
    assert Path("index.html").read_text() == "<title>Mine</title>"
    assert not Path("index-tables").exists()
    cli("report", svm_run_directory, "-o", "index.html", "--overwrite")
    assert "stancelab report" in Path("index.html").read_text(encoding="utf-8")


def test_report_rejects_a_directory_without_runs(cli):
    assert "no finished run" in cli("report", ".", expect_success=False).err


def test_report_rejects_a_damaged_run(cli):
    shutil.copytree(FORMAT_1_RUN_DIRECTORY, "run")
    Path("run/details.json").write_text("{")
    assert "details.json is damaged" in cli("report", "run", expect_success=False).err
