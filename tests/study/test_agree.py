"""`stancelab agree`, against scikit-learn and the krippendorff package."""

import json
import shutil
from itertools import combinations

import krippendorff
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score, confusion_matrix

import stancelab
from stancelab import StanceError
from tests.helpers import write_rows
from tests.study.study_helpers import draw_coded_sample, fill_workbook, make_posts, read_sheet, to_coded_rows, train_svm


@pytest.fixture(scope="module")
def coded_sample_directory(tmp_path_factory):
    """Two coded workbooks. The second coder sorts the sheet, and labels every NONE post as FAVOR."""
    directory = tmp_path_factory.mktemp("sample")
    truth_by_id = {row["id"]: row["truth"] for row in make_posts()}
    stancelab.sample(make_posts(), 120, coders=2, overlap=60, show="side", output=directory)
    fill_workbook(directory / "coder-1.xlsx", lambda row: truth_by_id[row["id"]])
    fill_workbook(directory / "coder-2.xlsx", lambda row: truth_by_id[row["id"]].replace("NONE", "favor"), sort=True)
    return directory


@pytest.fixture
def workbook_paths(coded_sample_directory):
    """The paths of copies of the coded workbooks, which a test may edit."""
    shutil.copytree(coded_sample_directory, "out")
    return "out/coder-1.xlsx", "out/coder-2.xlsx"


def measure_agreement(annotations, label_count=3):
    """`annotations` is (coders, posts), with -1 for no label."""
    label_names = [f"label{index:02}" for index in range(label_count)]
    tables = [
        [
            {"text": f"post {post_index}", "stance": label_names[label_index]}
            for post_index, label_index in enumerate(label_indices)
            if label_index >= 0
        ]
        for label_indices in annotations
    ]
    return stancelab.agree(*tables, labels=label_names)


def make_annotations(rng, coder_count, post_count, label_count, coded_fraction):
    shape = (coder_count, post_count)
    true_labels = rng.integers(label_count, size=post_count)
    labels = np.where(rng.random(shape) < 0.6, true_labels, rng.integers(label_count, size=shape))
    return np.where(rng.random(shape) < coded_fraction, labels, -1)


def compute_reference_alpha(annotations):
    return krippendorff.alpha(np.where(annotations < 0, np.nan, annotations), level_of_measurement="nominal")


@pytest.mark.slow
@given(st.integers(0, 10**6), st.integers(2, 7))
def test_agree_equals_the_reference_libraries(seed, coder_count):
    annotations = make_annotations(np.random.default_rng(seed), coder_count, 40, 3, 0.9)
    agreement = measure_agreement(annotations)
    assert agreement["alpha"] == pytest.approx(compute_reference_alpha(annotations))
    first_label_indicators = np.where(annotations < 0, -1, annotations == 0)
    assert agreement["by_label"]["label00"]["alpha"] == pytest.approx(compute_reference_alpha(first_label_indicators))
    pairs = [np.array(pair) for pair in combinations(annotations, 2)]
    assert agreement["kappa"] == pytest.approx(
        np.mean([cohen_kappa_score(*pair[:, pair.min(0) >= 0]) for pair in pairs])
    )
    assert agreement["alpha_interval"][0] < agreement["alpha"] < agreement["alpha_interval"][1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("coder_count", "label_count", "coded_fraction"), [(2, 20, 1), (2, 100, 1), (100, 3, 0.08), (100, 100, 0.1)]
)
def test_agree_equals_the_reference_libraries_at_the_limits(coder_count, label_count, coded_fraction):
    annotations = make_annotations(np.random.default_rng(0), coder_count, 200, label_count, coded_fraction)
    agreement = measure_agreement(annotations, label_count)
    assert agreement["alpha"] == pytest.approx(compute_reference_alpha(annotations))
    defined_pairs = [pair for pair in agreement["pairs"] if pair["kappa"] is not None]
    assert agreement["kappa"] == pytest.approx(np.mean([pair["kappa"] for pair in defined_pairs]))
    for pair in defined_pairs[::-40]:
        labels = annotations[[int(coder.removeprefix("coder-")) - 1 for coder in pair["coders"]]]
        labels = labels[:, labels.min(0) >= 0]
        assert pair["kappa"] == pytest.approx(cohen_kappa_score(*labels), abs=1e-9)
        has_confusion_matrix = coder_count * label_count < 10_000
        assert pair["confusion"] == (
            confusion_matrix(*labels, labels=range(label_count)).tolist() if has_confusion_matrix else None
        )


def test_agree_has_a_wide_interval_for_perfect_agreement():
    agreement = measure_agreement([[0, 1] * 10] * 6)
    assert agreement["kappa"] == agreement["alpha"] == 1
    assert 0.5 < agreement["kappa_interval"][0] < 0.8


def test_agree_has_no_coefficient_for_one_label():
    agreement = measure_agreement([[0] * 10] * 2)
    assert (agreement["kappa"], agreement["alpha"], agreement["agreement"]) == (None, None, 1)


@pytest.mark.parametrize("missing_label", ["NA", "#N/A", "n/a", "NaN"])
def test_agree_reads_missing_labels(missing_label):
    table = {"text": list("abc"), "ann": [missing_label, "NONE", "FAVOR"], "bo": ["AGAINST", "None", "FAVOR"]}
    agreement = stancelab.agree(table, columns={"label": "ann,bo"})
    assert (agreement["alpha"], agreement["shared"], agreement["labels"]) == (1, 2, ["FAVOR", "AGAINST", "NONE"])


def test_agree_keeps_na_as_a_label_that_the_user_names():
    table = {"text": list("abc"), "ann": ["NA", "EU", "NA"], "bo": ["NA", "EU", "NA"]}
    assert stancelab.agree(table, columns={"label": "ann,bo"}, labels="NA,EU")["shared"] == 3


def test_agree_pairs_a_list_of_coders_with_a_list_of_labels():
    rows = [
        {"text": "a", "label": ["FAVOR", "FAVOR", "NONE"], "coder": ["ann", "bo", "cy"]},
        {"text": "b", "label": ["FAVOR", "AGAINST", "AGAINST"], "coder": ["cy", "bo", "ann"]},
        {"text": "c", "label": ["NONE"], "coder": ["bo"]},
    ]
    agreement = stancelab.agree(rows)
    assert agreement["coders"] == {"ann": 2, "bo": 3, "cy": 2}
    assert [pair["agreement"] for pair in agreement["pairs"]] == [1, 0, 0]


def test_agree_rejects_lists_of_unequal_length():
    with pytest.raises(StanceError, match="3 labels and 2 coders"):
        stancelab.agree([{"text": "a", "label": ["FAVOR"] * 3, "coder": ["ann", "bo"]}])


def test_agree_reads_coders_as_rows_or_as_columns():
    wide_table = pd.DataFrame({"text": list("abcdef"), "ann": list("xxyyzz"), "bo": list("xxyyzX")})
    wide_agreement = stancelab.agree(wide_table, columns={"label": "ann,bo"})
    long_agreement = stancelab.agree(
        wide_table.melt("text", var_name="annotator", value_name="label").reset_index(names="id")
    )
    assert wide_agreement["kappa"] == long_agreement["kappa"] == pytest.approx(0.75)
    assert (long_agreement["labels"], long_agreement["coders"]) == (["x", "y", "z"], {"ann": 6, "bo": 6})


def test_merged_file_puts_ties_first(cli, workbook_paths):
    agreement = json.loads(cli("agree", *workbook_paths, "--json", "-o", "merged.xlsx").out)
    rows = read_sheet("merged.xlsx")
    assert (agreement["shared"], len(rows)) == (60, 120)
    assert 0.5 < agreement["kappa"] < 0.9
    assert agreement["by_label"]["AGAINST"]["agreement"] == 1
    assert agreement["by_label"]["NONE"]["agreement"] == 0
    columns = ("stance", "agreement", "label by coder-1", "label by coder-2", "draw")
    ties = {tuple(map(row.get, columns)) for row in rows[: agreement["outcomes"]["tie"]]}
    assert ties == {(None, "tie", "NONE", "FAVOR", "random")}
    assert {row["side"] for row in rows} == {"north", "south"}


def test_merged_file_keeps_decisions(cli, workbook_paths):
    original_agreement = stancelab.agree(*workbook_paths, output="merged.xlsx")
    assert "Krippendorff's alpha" in cli("agree", *workbook_paths, "-o", "merged.xlsx").out
    fill_workbook("merged.xlsx", lambda row: row["stance"] or "NONE")
    assert "was edited" in cli("agree", *workbook_paths, "-o", "merged.xlsx", expect_success=False).err
    adjudicated_agreement = stancelab.agree("merged.xlsx")
    assert (adjudicated_agreement["kappa"], adjudicated_agreement["outcomes"]["decided"]) == (
        original_agreement["kappa"],
        original_agreement["outcomes"]["tie"],
    )


def test_train_accepts_coded_workbooks(workbook_paths):
    agreement = stancelab.agree(*workbook_paths, output="merged.xlsx")
    assert train_svm("merged.xlsx").metrics["cv"]["rows"] == 120 - agreement["outcomes"]["tie"]
    assert train_svm(workbook_paths[0]).metrics["cv"]["rows"] == 90


def test_agree_compares_a_model_without_counting_its_votes(cli, workbook_paths, biased_model):
    biased_model.save("run")
    cli("predict", "run", write_rows("posts.csv", make_posts()), "-o", "model.csv")
    agreement = stancelab.agree("model.csv", *workbook_paths)
    pairs = [(pair["coders"][1], pair["posts"]) for pair in agreement["pairs"]]
    assert pairs == [("coder-2", 60), ("model", 90), ("model", 90)]
    coder_agreement = stancelab.agree(*workbook_paths)
    labels = [{(row["id"], row["stance"]) for row in result["merged"]} for result in (agreement, coder_agreement)]
    assert labels[0] == labels[1]
    assert agreement["outcomes"]["model differs"] > 10
    assert agreement["alpha"] < coder_agreement["alpha"]


@pytest.mark.parametrize("column", ["text", "stance"])
def test_agree_rejects_a_column_sorted_alone(workbook_paths, column):
    rows = read_sheet(workbook_paths[0])
    rows = [{**row, column: cell} for row, cell in zip(rows, sorted(row[column] for row in rows), strict=True)]
    with pytest.raises(StanceError, match="sorted or moved without the others"):
        stancelab.agree(rows, workbook_paths[1])


def test_agree_rejects_a_duplicate_workbook(cli, workbook_paths):
    shutil.copy(workbook_paths[0], "out/monday.xlsx")
    fill_workbook("out/monday.xlsx", lambda row: row["stance"] if row["side"] == "north" else None, sort=True)
    assert "copies of one coder's file" in cli("agree", "out/*.xlsx", expect_success=False).err


def test_agree_rejects_a_duplicate_file_without_a_design():
    paths = [write_rows(name, to_coded_rows(make_posts(30))) for name in ("ann.csv", "ann - Copy.csv")]
    with pytest.raises(StanceError, match="copies of one coder's file"):
        stancelab.agree(*paths)


def test_agree_accepts_a_second_download_of_another_coders_file():
    paths = [write_rows(name, to_coded_rows(make_posts(30))) for name in ("ann.csv", "bo (1).csv")]
    assert stancelab.agree(*paths)["kappa"] == 1


def test_agree_accepts_two_named_coders_of_one_workbook():
    rows = draw_coded_sample(make_posts(), 30)
    assert stancelab.agree(*([{**row, "coder": name} for row in rows] for name in ("ann", "bo")))["kappa"] == 1


@pytest.mark.parametrize(
    "transform_row",
    [
        lambda row: {"ID": row["id"], "Label": row["stance"].lower()},
        lambda row: {"Tweet": row["text"].upper(), "Stance": row["stance"]},
        lambda row: {"Tweet": f"RT @a: {row['text']} https://example.org", "Stance": row["stance"]},
        lambda row: {**row, "id": "other-" + row["id"]},
        lambda row: {**row, "text": row["text"][:-3] + "???", "target": "TRAMS"},
    ],
)
def test_agree_links_rows_by_id_or_text(transform_row):
    rows = to_coded_rows(make_posts(30))
    agreement = stancelab.agree(rows, write_rows("other.csv", [transform_row(row) for row in rows[::-1]]))
    assert (agreement["kappa"], agreement["shared"], agreement["posts"]) == (1, 30, 30)


@pytest.mark.parametrize(
    ("first_rows", "second_rows"),
    [
        (to_coded_rows(make_posts(30)), to_coded_rows(make_posts(30, seed=5))),
        (to_coded_rows(make_posts(30)), to_coded_rows(make_posts(30, target="Buses"))),
        ([{"text": "Vote @YesToTram", "stance": "FAVOR"}], [{"text": "Vote @StopTheTram", "stance": "AGAINST"}]),
        ([{"text": "Trams :)", "stance": "FAVOR"}], [{"text": "Trams :(", "stance": "AGAINST"}]),
    ],
)
def test_agree_does_not_link_different_posts(first_rows, second_rows):
    with pytest.raises(StanceError, match="No post has labels by two coders"):
        stancelab.agree(first_rows, second_rows)


def test_agree_rejects_invalid_arguments(cli, workbook_paths):
    assert "two coders" in cli("agree", workbook_paths[0], expect_success=False).err
    assert "named twice" in cli("agree", workbook_paths[0], workbook_paths[0], expect_success=False).err
    assert "overwrite the input" in cli("agree", *workbook_paths, "-o", workbook_paths[0], expect_success=False).err
    fill_workbook(workbook_paths[1], lambda row: "FAVR")
    assert "line 2: unknown label 'FAVR'" in cli("agree", *workbook_paths, expect_success=False).err
