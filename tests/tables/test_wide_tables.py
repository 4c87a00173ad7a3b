"""A table with a label column for each target is read like one with a row for each post and target."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stancelab
from stancelab import StanceError
from stancelab.core.labels import STANCES
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from tests.helpers import read_metrics, read_rows, write_rows

TEXTS = ["Masks work, and jabs do not", "Take the masks off"]
MASK_LABELS = ["FAVOR", "AGAINST"]
VACCINE_LABELS = ["AGAINST", "NONE"]
EXPECTED_ROWS = [
    (TEXTS[0], "masks", "FAVOR"),
    (TEXTS[0], "covid vaccines", "AGAINST"),
    (TEXTS[1], "masks", "AGAINST"),
    (TEXTS[1], "covid vaccines", "NONE"),
]


def make_wide_table(masks_name="masks_stance", vaccines_name="covid_vaccines_stance", **other_columns):
    return {"text": TEXTS, masks_name: MASK_LABELS, vaccines_name: VACCINE_LABELS, **other_columns}


def get_text_target_label_rows(posts):
    labels = [STANCES.names[label] for label in posts.labels]
    return list(zip(posts.texts, posts.targets, labels, strict=True))


def read_training_rows(table, codebook=None, **settings):
    return get_text_target_label_rows(
        load_corpus(DataSettings(**settings), {"train": table, "codebook": codebook}).train
    )


@pytest.mark.parametrize("template", ["{}_stance", "Stance: {}", "stance on {}", "STANCE ({})", "label.{}", "{}立场"])
def test_load_corpus_takes_targets_from_column_names(template):
    table = make_wide_table(template.format("masks"), template.format("covid vaccines"))
    assert read_training_rows(table) == EXPECTED_ROWS


def test_load_corpus_ignores_other_annotations_of_a_target():
    table = make_wide_table(masks_argument=[2, 0], stance_confidence=[0.9, 0.8], spam_label=["no", "no"])
    assert read_training_rows(table) == EXPECTED_ROWS


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["masks", "covid vaccines"]},
        {"codebook": {"targets": ["masks", "covid vaccines"]}},
        {"targets": ["masks", "covid vaccines"], "columns": {"label": "Covid-Vaccines,Masks"}},
    ],
)
def test_load_corpus_finds_columns_named_after_listed_targets(options):
    assert read_training_rows(make_wide_table("Masks", "Covid-Vaccines"), **options) == EXPECTED_ROWS


def test_load_corpus_pairs_other_named_columns_by_order():
    table = make_wide_table("q2", "q1")
    assert read_training_rows(table, targets=["masks", "covid vaccines"], columns={"label": "q2,q1"}) == EXPECTED_ROWS


def test_load_corpus_completes_a_truncated_text():
    full_text = "Masks work in every school and shop of this town, and jabs do not"
    table = make_wide_table(original=[full_text, ""]) | {"text": [full_text[:50] + "…", TEXTS[1]]}
    assert read_training_rows(table)[1][0] == full_text


def test_load_corpus_selects_the_column_of_one_target():
    assert read_training_rows(make_wide_table(), target="masks") == EXPECTED_ROWS[::2]


@given(st.lists(st.lists(st.sampled_from([*STANCES.names, ""]), min_size=3, max_size=3), max_size=6))
def test_load_corpus_reads_wide_and_long_tables_alike(label_rows):
    targets = ["trams", "buses", "cars"]
    wide_rows = []
    long_rows = []
    for index, labels in enumerate([["FAVOR"] * 3, *label_rows]):
        text = f"post number {index}"
        wide_rows.append({"text": text})
        for target, label in zip(targets, labels, strict=True):
            wide_rows[-1][f"{target}_stance"] = label
            long_rows.append({"text": text, "target": target, "stance": label})
    assert read_training_rows(wide_rows) == read_training_rows(long_rows)


def test_load_corpus_merges_the_coders_of_a_wide_table():
    table = {name: [cells[0]] * 3 for name, cells in make_wide_table().items()}
    table |= {"id": [1, 2, 3], "coder": ["ann", "bo", "cy"], "masks_stance": ["NONE", "FAVOR", "FAVOR"]}
    assert read_training_rows(table) == EXPECTED_ROWS[:2]


def test_load_corpus_applies_wide_corrections():
    corrections = {"text": TEXTS[:1], "masks_stance": [""], "covid_vaccines_stance": ["FAVOR"]}
    corpus = load_corpus(DataSettings(), {"train": make_wide_table(), "corrections": corrections})
    assert [label for _, _, label in get_text_target_label_rows(corpus.train)] == ["FAVOR", "FAVOR", "AGAINST", "NONE"]


def test_load_corpus_gives_unlabelled_test_posts_the_training_targets():
    corpus = load_corpus(DataSettings(), {"train": make_wide_table(), "test": {"text": ["New", "Newer"]}})
    assert corpus.test.targets == ["masks", "covid vaccines"] * 2
    assert corpus.test.ids == ["1", "1", "2", "2"]


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (make_wide_table("coder1_stance", "coder2_stance"), {}, "has no target column"),
        (make_wide_table("masks", "vaccines"), {}, "data.targets"),
        (make_wide_table(), {"targets": ["masks", "schools"]}, "no label column named after 'schools'"),
        (make_wide_table("q1", "q2"), {"targets": ["a", "b", "c"], "columns": {"label": "q1,q2"}}, "got 2"),
        ({"text": TEXTS, "stance": MASK_LABELS}, {"targets": ["a", "b"]}, "no label column named after 'a', 'b'"),
        ({"text": TEXTS, "target": ["a", "c"], "stance": MASK_LABELS}, {"targets": ["a", "b"]}, "data.train_targets"),
        (make_wide_table(), {"target": "masks", "targets": ["a", "b"]}, "only one of data.target and data.targets"),
        (make_wide_table() | {"masks_stance": [2, -1]}, {}, "unknown labels '2', '-1'"),
    ],
)
def test_load_corpus_rejects_ambiguous_labels(table, settings, message):
    with pytest.raises(StanceError, match=message):
        read_training_rows(table, **settings)


def test_agree_treats_explicit_label_columns_as_coders():
    table = make_wide_table("ann_stance", "bo_stance")
    assert stancelab.agree(table, columns={"label": "ann_stance,bo_stance"})["shared"] == 2


def test_agree_compares_wide_tables_by_target():
    other_table = make_wide_table() | {"masks_stance": ["FAVOR", "NONE"]}
    statistics = stancelab.agree({"ann": make_wide_table(), "bo": other_table})
    assert (statistics["shared"], statistics["agreement"]) == (4, 0.75)


def test_score_follows_the_target_order_of_the_predictions():
    rows = [EXPECTED_ROWS[index] for index in (1, 0, 3, 2)]
    predictions = pd.DataFrame(rows, columns=["text", "target", "predicted_stance"])
    scores = stancelab.score(make_wide_table(), predictions)
    assert (scores["rows"], scores["accuracy"]) == (4, 100)


def test_train_predict_and_score_read_numeric_wide_files(cli):
    cue_by_value = {2: "love", 0: "hate", -1: "saw"}
    rows = []
    for index in range(27):
        values = [list(cue_by_value)[index % 3], list(cue_by_value)[index // 3 % 3]]
        text = f"{cue_by_value[values[0]]}masks {cue_by_value[values[1]]}jabs {index * 7919}"
        rows.append({"text": text, "masks_stance": values[0], "masks_argument": 1, "jabs_stance": values[1]})
    write_rows("wide.csv", rows)
    mapping = "{2:FAVOR,0:AGAINST,-1:NONE}"
    overrides = ["model=svm", "model.c=1", "cv.folds=2", "logger=none", "trainer.workers=1", "hydra.run.dir=run"]
    cli("train", "data=custom", "data.train=wide.csv", f"data.labels={mapping}", *overrides)
    assert list(read_metrics("run")["cv"]["by_target"]) == ["masks", "jabs"]
    cli("predict", "run", "wide.csv", "-o", "predictions.csv")
    assert [row["target"] for row in read_rows("predictions.csv", ",")] == ["masks", "jabs"] * 27
    scores = stancelab.score("wide.csv", "predictions.csv", labels=mapping, keep_training_rows=True)
    assert scores["rows"] == 54
    assert scores["accuracy"] > 90


def test_load_corpus_does_not_count_wide_columns_of_a_prediction_file_as_coders():
    table = {"text": TEXTS, "first": ["FAVOR", ""], "second": ["", "NONE"]}
    corrections = {name: cells * 2 for name, cells in table.items()} | {
        "target": ["masks", "masks", "jabs", "jabs"],
        "correction": ["AGAINST", "", "", ""],
    }
    settings = DataSettings(targets=["masks", "jabs"], columns={"label": "first,second"})
    corpus = load_corpus(settings, {"train": table, "corrections": corrections})
    assert get_text_target_label_rows(corpus.train) == [(TEXTS[0], "masks", "AGAINST"), (TEXTS[1], "jabs", "NONE")]


@pytest.mark.parametrize("column_name", ["predicted_stance", "Correction"])
def test_load_corpus_rejects_wide_corrections_of_an_unknown_target(column_name):
    corrections = make_wide_table(**{column_name: ["NONE", ""]}, p_favor=[0.9, 0.9], p_none=[0.1, 0.1])
    with pytest.raises(StanceError, match="could be about any of the targets"):
        load_corpus(DataSettings(), {"train": make_wide_table(), "corrections": corrections})


def test_load_corpus_reads_test_labels_of_one_training_target():
    test_table = {"text": ["Wear one"], "masks_stance": ["FAVOR"]}
    corpus = load_corpus(DataSettings(), {"train": make_wide_table(), "test": test_table})
    assert get_text_target_label_rows(corpus.test) == [("Wear one", "masks", "FAVOR")]
