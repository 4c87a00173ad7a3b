"""`stancelab sample`."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stancelab
from stancelab.study.design import format_record, parse_sampling_record
from tests.helpers import write_rows
from tests.study.study_helpers import (
    TUTORIAL_DIRECTORY,
    make_posts,
    make_retweets,
    read_sheet,
    to_coded_rows,
    train_svm,
)


def test_sample_writes_a_workbook_for_each_coder(cli):
    write_rows("posts.csv", make_posts(stance="FAVOR", predicted_stance="FAVOR"))
    options = ["-n", 50, "--coders", 3, "--overlap", 20, "--codebook", TUTORIAL_DIRECTORY / "codebook.yaml"]
    cli("sample", "posts.csv", "-o", "out", *options)
    sheets = [read_sheet(f"out/coder-{coder_number}.xlsx") for coder_number in (1, 2, 3)]
    assert Counter(Counter(row["id"] for rows in sheets for row in rows).values()) == {3: 20, 1: 30}
    assert list(sheets[0][0]) == ["id", "target", "text", "stance", "notes", "draw", "copies", "record"]
    assert {(row["stance"], row["draw"]) for row in sheets[0]} == {(None, "random")}
    posts_sheet, codebook_sheet = openpyxl.load_workbook("out/coder-1.xlsx").worksheets
    (drop_down,) = posts_sheet.data_validations.dataValidation
    assert (drop_down.formula1, str(drop_down.sqref)) == ('"FAVOR,AGAINST,NONE"', "D2:D31")
    assert posts_sheet["C2"].alignment.wrap_text
    assert posts_sheet.auto_filter.ref == "A1:H31"
    assert "Sarcasm counts" in codebook_sheet["B3"].value


def test_sample_records_its_design_without_any_text():
    rows = stancelab.sample(make_posts(), 60, coders=2, overlap=10, seed=3, output="out")
    design = json.loads(Path("out/design.json").read_bytes())
    assert (design["seed"], design["sample_size"], design["population"][0]["row_count"]) == (3, 60, 1200)
    assert {draw["inclusion_probability"] for draw in design["draws"]} == {0.05}
    assignments = {(f"coder-{number}", draw["id"]) for draw in design["draws"] for number in draw["coders"]}
    assert assignments == {(row["coder"], row["id"]) for row in rows}
    assert not any(row["text"] in json.dumps(design) for row in rows)


def test_sample_depends_only_on_the_seed():
    expected_rows = stancelab.sample(make_posts(), 20)
    assert expected_rows == stancelab.sample(make_posts()[::-1], 20)
    assert expected_rows != stancelab.sample(make_posts(), 20, seed=1)


def test_sample_never_replaces_a_workbook(cli):
    write_rows("posts.csv", make_posts())
    cli("sample", "posts.csv", "-o", "out")
    content = Path("out/coder-1.xlsx").read_bytes()
    assert "Choose another directory" in cli("sample", "posts.csv", "-o", "out", "--seed", 1, expect_success=False).err
    assert Path("out/coder-1.xlsx").read_bytes() == content


@given(st.lists(st.integers(0, 12), min_size=1, max_size=40), st.integers(1, 15), st.integers(0, 99))
def test_sample_shows_each_duplicate_set_once(original_indices, sample_size, seed):
    templates = ["{} & so on", "RT @someone: {} & so on", " {}  &amp; so on", "RT @a: RT @b: {} & so on"]
    texts = [
        templates[index % 4].format(make_posts()[original_index]["text"])
        for index, original_index in enumerate(original_indices)
    ]
    rows = stancelab.sample({"text": [*texts, " "]}, sample_size, seed=seed, target="Trams")
    shown_indices = [original_indices[int(row["id"]) - 1] for row in rows]
    assert len(set(shown_indices)) == len(shown_indices) == min(sample_size, len(set(original_indices)))
    assert [row["copies"] + 1 for row in rows] == [
        original_indices.count(original_index) for original_index in shown_indices
    ]


@pytest.mark.parametrize(
    ("first_text", "second_text"),
    [
        ("Vote YES on the tram referendum this Thursday", "Vote NO on the tram referendum this Thursday"),
        ("As a resident I support the new tram line", "As a resident I do not support the new tram line"),
        ("The tram is coming :)", "The tram is coming :("),
        ("The tram is coming 👍", "The tram is coming 👎"),
        ("Vote @YesToTram", "Vote @StopTheTram"),
        ("Sign this https://example.org/for", "Sign this https://example.org/against"),
    ],
)
def test_sample_shows_each_near_duplicate(first_text, second_text):
    rows = stancelab.sample({"text": [first_text, second_text] * 20}, 10, target="Trams")
    assert {(row["text"], row["copies"]) for row in rows} == {(first_text, 19), (second_text, 19)}


@pytest.mark.parametrize("stratify", [None, "side"])
def test_sample_draws_each_post_with_its_recorded_probability(stratify):
    posts = [{**row, "side": "south" if index % 5 else "north"} for index, row in enumerate(make_posts(60))]
    posts += [*make_retweets(2, side="north"), *make_retweets(3, side="south")]
    draw_counts = Counter()
    probabilities = {}
    for seed in range(500):
        for row in stancelab.sample(posts, 12, seed=seed, stratify=stratify):
            record = parse_sampling_record(row["record"])
            draw_counts[record.post_hash] += 1
            probabilities[record.post_hash] = record.inclusion_probability
    recorded_probabilities = np.array([probabilities[post_hash] for post_hash in draw_counts])
    z_scores = (np.array(list(draw_counts.values())) - 500 * recorded_probabilities) / np.sqrt(
        500 * recorded_probabilities * (1 - recorded_probabilities)
    )
    assert len(z_scores) == 61
    assert abs(z_scores).max() < 3.8


def test_sample_stratify_oversamples_small_groups():
    sides = ["tiny"] * 7 + ["small"] * 100 + ["large"] * 1093
    posts = [{**row, "side": side} for row, side in zip(make_posts(), sides, strict=True)]
    rows = stancelab.sample(posts, 107, stratify="side", show="side")
    assert Counter(row["side"] for row in rows) == {"tiny": 7, "small": 50, "large": 50}
    probabilities = {row["side"]: parse_sampling_record(row["record"]).inclusion_probability for row in rows}
    assert probabilities == pytest.approx({"tiny": 1, "small": 0.5, "large": 50 / 1093})


def test_sample_puts_a_viral_post_first():
    assert stancelab.sample(make_posts() + make_retweets(300), 100)[0]["copies"] == 299


def test_sample_show_adds_columns_that_cannot_be_mistaken_for_a_role(cli):
    write_rows("posts.csv", make_posts(label="=1+1", parent="<p>Trams &amp; buses</p>"))
    cli("sample", "posts.csv", "-n", 5, "--show", "parent", "--show", "label", "-o", "out")
    row = read_sheet("out/coder-1.xlsx")[0]
    assert list(row)[2:6] == ["text", "parent", "shown: label", "stance"]
    assert (row["parent"], row["shown: label"]) == ("Trams & buses", "=1+1")


def test_sample_shows_repaired_text():
    (row,) = stancelab.sample({"text": ["<p>Caf&eacute; tables, <b>at last</b></p>"]}, 1, target="Trams")
    assert row["text"] == "Café tables, at last"


def test_sample_reads_labels_from_a_string():
    stancelab.sample(make_posts(), 5, labels="yes,no", output="out")
    sheet = openpyxl.load_workbook("out/coder-1.xlsx").worksheets[0]
    assert sheet.data_validations.dataValidation[0].formula1 == '"yes,no"'


def test_sample_protects_cells_from_spreadsheet_conversion():
    texts = ["=1+1", "@SUM(A1)", "007", "很好 👍", "<r>x</r>", "long " * 9000]
    stancelab.sample({"id": ["1.28E+18"] * 6, "text": texts}, 6, target="T", output="out", labels=["a, b", "=c"])
    expected = {(str(number), text[:32767]) for number, text in enumerate(texts, 1)}
    assert {(row["id"], row["text"]) for row in read_sheet("out/coder-1.xlsx")} == expected
    sheet = openpyxl.load_workbook("out/coder-1.xlsx").worksheets[0]
    assert "f" not in {cell.data_type for row in sheet for cell in row}
    assert sheet.data_validations.dataValidation[0].formula1 == "Codebook!$A$2:$A$3"


def test_sample_with_a_model_selects_uncertain_posts_that_are_not_coded():
    posts = make_posts()
    trained_model = train_svm(to_coded_rows(posts[:200]))
    retweets = [{**row, "id": f"rt{row['id']}", "text": f"RT @a: {row['text']}"} for row in posts[:400]]
    rows = stancelab.sample(posts + retweets, 40, model=trained_model, coded=to_coded_rows(posts[200:400]))
    assert all(re.fullmatch(r"p\d+", row["id"]) and int(row["id"][1:]) >= 400 for row in rows)
    assert sum(row["text"].startswith("hmm") for row in rows) > 20
    assert {row["draw"] for row in rows} == {"model"}


def test_record_round_trips_with_any_column_name():
    name = "région / 区; 100%"
    (row, *_) = stancelab.sample([{**post, name: post["side"]} for post in make_posts(20)], 6, stratify=name)
    record = parse_sampling_record(row["record"])
    assert (record.design.stratify, format_record(record)) == (name, row["record"])
    assert row["record"].isascii()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("-o out -n 0", "n must be between 1 and 100,000, got 0"),
        ("-o out -n 5 --coders 2 --overlap 6", "got 6"),
        ("-o out --overlap 5", "several coders"),
        ("-o out --seed -1", "0 or more"),
        ("-o out --coded posts.csv", "another --seed"),
        ("-o out --stratify id", "1,200 strata"),
        ("-o out --stratify side --model zero-shot", "cannot be combined"),
        ("-o out --show party", "no column 'party'"),
        ("-o sample.xlsx", "Name a directory"),
    ],
)
def test_sample_rejects_invalid_options(cli, argv, message):
    write_rows("posts.csv", make_posts())
    assert message in cli("sample", "posts.csv", *argv.split(), expect_success=False).err
    assert not list(Path().rglob("*.xlsx"))
