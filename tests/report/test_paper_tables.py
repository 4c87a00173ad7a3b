"""The tables for a paper, the source-by-target heat map, the methods' LaTeX and BibTeX, and `stancelab.report`."""

import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab.cli import main
from stancelab.core.references import OTHER_AUTHORS, Reference
from stancelab.report.export import ReportTable, export_paper_table
from stancelab.report.runs.grouping import build_sections
from stancelab.report.runs.loading import find_runs
from stancelab.report.runs.methods import build_methods_blocks
from stancelab.report.runs.paper_tables import build_target_table_blocks
from stancelab.report.runs.resampling import resample_scores
from tests.helpers import REPOSITORY_ROOT, SMOKE_OVERRIDES, read_job_metrics, read_rows
from tests.training_helpers import get_doc_code_blocks, get_doc_commands

ENGLISH_TARGETS = ["Remote work", "Nuclear power"]
NET_NAME = "mynets.TargetQuery"


@pytest.fixture(scope="module")
def paper_directory(tmp_path_factory):
    """The working directory after the commands of docs/paper.md, on the English targets, with fewer seeds and nets."""
    directory = tmp_path_factory.mktemp("paper")
    [net_source_code] = get_doc_code_blocks("paper.md", "Write the net", "python")
    (directory / "mynets.py").write_text(net_source_code, encoding="utf-8")
    target_overrides = [f"data.{key}=[{','.join(ENGLISH_TARGETS)}]" for key in ("train_targets", "test_targets")]
    with contextlib.chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sys.path.copy())
        for argv in get_doc_commands("paper.md", "Run the experiments"):
            if argv[0] == "train":
                seeds = "seed=0,1" if "model=svm" in argv else "seed=0"
                argv = [seeds if argument.startswith("seed=") else argument for argument in argv] + target_overrides
            if any(argument.startswith("evaluation=") for argument in argv):
                argv = [argument.removesuffix(",tan") for argument in argv]
            assert main(argv) == 0
    del sys.modules["mynets"]
    # Selecting targets adds this word to the data set's name.
    for path in directory.glob("paper-tables/sample-changed-*"):
        path.rename(path.with_name(path.name.replace("-changed", "")))
    return directory


def read_table(paper_directory, name):
    return read_rows(paper_directory / "paper-tables" / f"{name}.csv", ",")


def read_test_scores(paper_directory, name, evaluation=None):
    """Return the test scores of each seed of a model."""
    jobs = read_job_metrics(paper_directory / "paper").values()
    return [job["test"] for job in jobs if (job["name"], job.get("evaluation")) == (name, evaluation)]


def test_paper_page_lists_existing_files(paper_directory):
    page = (REPOSITORY_ROOT / "docs" / "paper.md").read_text(encoding="utf-8")
    file_names = re.findall(r"^\| `([\w.-]+\.\w+)` \|", page, re.MULTILINE)
    assert len(file_names) == 6
    assert [name for name in file_names if not (paper_directory / "paper-tables" / name).exists()] == []


def test_dataset_table_has_pooled_scores_and_protocol_means(paper_directory):
    row_by_model = {row["Model"]: row for row in read_table(paper_directory, "all-data-sets-paper")}
    assert set(row_by_model) == {NET_NAME, "tan", "svm"}
    svm_scores = [scores["f_avg"] for scores in read_test_scores(paper_directory, "svm")]
    expected_cell = f"{np.mean(svm_scores):.1f} ± {np.std(svm_scores, ddof=1):.1f}"
    assert row_by_model["svm"]["sample (changed)"].rstrip("†") == expected_cell
    assert row_by_model["svm"]["sample (changed), cross-target"] == "–"
    [net_scores] = read_test_scores(paper_directory, NET_NAME, "leave_one_target_out")
    net_cell = row_by_model[NET_NAME]["sample (changed), leave-one-target-out"]
    assert net_cell.rstrip("†") == f"{net_scores['f_avg_target_mean']:.1f}"


def test_target_table_of_protocol_has_each_target_and_the_mean(paper_directory):
    [row] = (
        row for row in read_table(paper_directory, "sample-leave-one-target-out-paper") if row["Model"] == NET_NAME
    )
    [scores] = read_test_scores(paper_directory, NET_NAME, "leave_one_target_out")
    expected = {**scores["by_target"], "Pooled": scores["f_avg"], "Target mean": scores["f_avg_target_mean"]}
    assert {name: cell.rstrip("†") for name, cell in row.items() if name != "Model"} == {
        name: f"{score:.1f}" for name, score in expected.items()
    }


def format_target_table_rows(runs):
    [block] = build_target_table_blocks(*build_sections(runs))
    return block.files[".md"].splitlines()[2 : 2 + len(runs)]


def test_target_table_marks_best_and_significantly_worse(svm_run_directory, majority_run_directory):
    svm_line, majority_line = format_target_table_rows(find_runs([svm_run_directory, majority_run_directory]))
    assert re.fullmatch(r"\| svm .* \*\*[\d.]+\*\* \|", svm_line)
    assert "†" not in svm_line
    assert majority_line.endswith("† |")


def test_target_table_does_not_mark_equal_models(svm_run_directory):
    runs = [*find_runs([svm_run_directory]), *find_runs([svm_run_directory])]
    runs[1].name = "copy"
    assert [(line.count("**"), line.count("†")) for line in format_target_table_rows(runs)] == [(12, 0), (12, 0)]


def test_matrix_has_sources_as_rows_and_the_mean(paper_directory):
    rows = read_table(paper_directory, "sample-cross-target-matrix-mynets-TargetQuery")
    [scores] = read_test_scores(paper_directory, NET_NAME, "cross_target")
    assert [row["Trained on"] for row in rows] == [*ENGLISH_TARGETS, "Mean"]
    assert rows[0]["Remote work"] == ""
    assert rows[0]["Nuclear power"] == f"{scores['matrix']['Remote work']['Nuclear power']['f_avg']:.1f}"
    assert rows[-1]["Mean"] == f"{scores['f_avg_target_mean']:.1f}"


def test_resample_scores_draws_a_post_from_all_sources_together(cli):
    # The majority model predicts the same label from every source, so further sources add no information.
    def get_std(source_count):
        sources = ["Nuclear power", "电动汽车", "学生穿校服"][:source_count]
        overrides = [f"data.train_targets=[{','.join(sources)}]", "data.test_targets=Remote work", "metric=accuracy"]
        directory = Path(f"sources-{source_count}")
        cli(
            "train",
            *SMOKE_OVERRIDES,
            "model=majority",
            "evaluation=cross_target",
            *overrides,
            f"hydra.run.dir={directory}",
        )
        return resample_scores([find_runs([directory])], "test").std()

    assert get_std(3) == pytest.approx(get_std(1))


def test_methods_give_hyperparameters_and_protocol(paper_directory):
    text = (paper_directory / "paper-tables" / "sample-leave-one-target-out-methods.md").read_text(encoding="utf-8")
    assert "trained with Adam at a learning rate of 0.004, in batches of 50, for at most 2 epochs (validation" in text
    assert "chose the number of epochs" in text
    assert "The evaluation was leave-one-target-out" in text


def test_methods_follow_optimizer_overrides(tan_run_directory):
    [run] = find_runs([tan_run_directory])
    run.settings["optimizer"] = {"_target_": "torch.optim.SGD", "lr": 2e-5}
    run.settings["cv"]["select"] = False
    [block] = build_methods_blocks(*build_sections([run]))
    assert "with SGD at a learning rate of 0.00002, in batches of 50, for 2 epochs." in block.files[".md"]


def test_bibtex_has_exactly_the_cited_keys(paper_directory):
    tables_directory = paper_directory / "paper-tables"
    latex = "".join(path.read_text(encoding="utf-8") for path in tables_directory.glob("*-methods.tex"))
    keys = re.findall(r"^@\w+\{(\w+),", (tables_directory / "references.bib").read_text(encoding="utf-8"), re.MULTILINE)
    assert "du2017stance" in keys
    assert sorted(keys) == sorted(set(re.findall(r"\\(?:citep|citealp|nocite)\{(\w+)\}", latex)))


def test_reference_formats_text_and_bibtex():
    reference = Reference("article", ["Doe, J.", OTHER_AUTHORS], 2001, "On NLI", "A & B", "3", "4", "5-6")
    assert reference.format_text() == "Doe, J., et al. (2001). On NLI. A & B, 3(4), 5–6."
    assert " ".join(reference.format_bibtex().split()) == (
        r"@article{doe2001nli, author = {Doe, J. and others}, title = {{On NLI}}, journal = {A \& B}, volume = {3}, "
        "number = {4}, pages = {5--6}, year = {2001}, }"
    )


def test_export_paper_table_escapes_names():
    table = ReportTable("paper", "", ["Model", "50% & #1 of $_{x}"], [[r"\input{x}", "1.0†"]], "a_b", {(0, 1)})
    latex = export_paper_table(table, "My {data}")[".tex"]
    assert r"50\% \& \#1 of \\ \$\_\{x\}" in latex
    assert r"\textbackslash{}input\{x\} & \textbf{1.0\rlap{$^\dagger$}}" in latex
    assert r"\caption{a\_b}" in latex
    assert r"\label{tab:my-data}" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(paper_directory):
    [document] = get_doc_code_blocks("paper.md", "Paste the tables", "latex")
    (paper_directory / "main.tex").write_text(document, encoding="utf-8")
    for command in (["pdflatex", "-halt-on-error", "main"], ["bibtex", "main"]):
        process = subprocess.run(command, cwd=paper_directory, capture_output=True, stdin=subprocess.DEVNULL)
        assert process.returncode == 0, process.stdout


def test_section_titles_name_the_differing_data_settings(majority_run_directory):
    runs = [*find_runs([majority_run_directory]), *find_runs([majority_run_directory])]
    for run, target in zip(runs, ["Taxes", "Trams"], strict=True):
        run.settings["data"]["test_targets"] = [target]
        run.data = run.data.model_copy(update={"labelled_hash": target})
    titles = [section.title for section in build_sections(runs)]
    assert titles == ["sample, test_targets=Taxes", "sample, test_targets=Trams"]


def test_job_names_have_the_protocol_and_targets(paper_directory):
    titles = [name.rpartition("-")[0] for name in read_job_metrics(paper_directory / "paper")]
    targets = "Remote_work+Nuclear_power"
    assert f"{NET_NAME}-sample-cross_target-from-{targets}-to-{targets}-seed0" in titles


def test_report_function_returns_the_page(majority_run_directory):
    assert stancelab.report(str(majority_run_directory), output="mine.html") == Path("mine.html")
    assert Path("mine-tables/references.bib").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [([[]], "non-empty list"), ([None], "got NoneType"), (["missing"], "not a directory"), ([".", "a.pdf"], ".html")],
)
def test_report_function_rejects_invalid_arguments(arguments, expected_message):
    with pytest.raises(stancelab.StanceError, match=expected_message):
        stancelab.report(*arguments)
