"""`data.corrections`, and training files that give one post different labels."""

import json
from pathlib import Path

import openpyxl
import pytest

import stancelab
from stancelab import StanceError
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from tests.helpers import read_metrics, read_sample_rows, write_rows

TRAIN_ROWS = [
    {"id": "1", "target": "Lanes", "text": "Build more 😀", "stance": "FAVOR"},
    {"id": "2", "target": "Lanes", "text": "Rip them out", "stance": "FAVOR"},
    {"id": "3", "target": "Lanes", "text": "The council meets", "stance": "NONE"},
]
TRAIN_ARGV = ["train", "data=custom", "cv.folds=2", "trainer.workers=1", "logger=none"]


def load_corpus_with_corrections(corrections=None, train=TRAIN_ROWS, **tables):
    return load_corpus(DataSettings(), {"train": train, "corrections": corrections, **tables})


def get_training_labels(corpus):
    return [corpus.labels.names[label] for label in corpus.train.labels]


def make_prediction_row(text, predicted_label, **cells):
    """Return a row of predict's output in which FAVOR has the highest probability."""
    return {"text": text, **cells, "predicted_stance": predicted_label, "p_favor": 0.7, "p_against": 0.2, "p_none": 0.1}


@pytest.mark.parametrize(
    "row",
    [
        {"id": "2", "stance": "AGAINST"},
        {"id": "2.0", "correction": "oppose"},
        {"text": " rip them OUT", "stance": "AGAINST"},
        {"id": "2", "text": "Rip them out ?", "target": "lanes", "stance": "AGAINST"},
        {"id": "1", "text": "<p>Rip them out</p>", "stance": "AGAINST"},
        make_prediction_row("Rip them out", "AGAINST"),
        make_prediction_row("Rip them out", "against", stance="FAVOR"),
        make_prediction_row("Rip them out", "FAVOR", stance="AGAINST"),
        make_prediction_row("Rip them out", "FAVOR", stance="FAVOR", corrected="AGAINST"),
        make_prediction_row("Rip them out", "AGAINST") | {"p_favor": "70%", "p_against": "0,2"},
        {
            name.upper(): cell
            for name, cell in reversed(make_prediction_row("Rip them out", "AGAINST", p_value=9).items())
        },
    ],
)
def test_correction_replaces_the_training_label(row):
    assert get_training_labels(load_corpus_with_corrections(write_rows("corrections.csv", [row]))) == [
        "FAVOR",
        "AGAINST",
        "NONE",
    ]


def test_unedited_predictions_are_not_labels():
    rows = [make_prediction_row(text, "FAVOR") for text in ("The council meets", "A new post")]
    assert get_training_labels(load_corpus_with_corrections(rows)) == ["FAVOR", "FAVOR", "NONE"]


def test_correction_of_a_new_post_adds_a_row():
    corpus = load_corpus_with_corrections([make_prediction_row("A new post", "AGAINST")])
    assert corpus.train.texts[3:] == ["A new post"]
    assert corpus.train.targets[3:] == ["Lanes"]
    assert get_training_labels(corpus)[3:] == ["AGAINST"]


def test_last_correction_of_a_post_wins():
    rows = []
    for label in ("AGAINST", "NONE", ""):
        rows += [{"text": text, "stance": label} for text in ("Rip them out", "A new post")]
    assert get_training_labels(load_corpus_with_corrections(rows)) == ["FAVOR", "NONE", "NONE", "NONE"]


def test_copied_training_label_does_not_undo_a_correction():
    write_rows("1.csv", [{"id": "2", "stance": "AGAINST"}])
    write_rows("2.csv", [make_prediction_row("Rip them out", "FAVOR", stance="FAVOR")])
    assert get_training_labels(load_corpus_with_corrections("?.csv")) == ["FAVOR", "AGAINST", "NONE"]


def test_correction_to_unknown_withdraws_the_label():
    corpus = load_corpus_with_corrections([{"id": "2", "stance": "UNKNOWN"}])
    assert corpus.unlabelled.texts == ["Rip them out"]
    assert len(corpus.train) == 2


def test_correction_changes_only_its_own_target():
    train = TRAIN_ROWS + [row | {"target": "Trams"} for row in TRAIN_ROWS]
    corpus = load_corpus_with_corrections([{"id": "2", "target": "Trams", "stance": "AGAINST"}], train)
    assert get_training_labels(corpus) == ["FAVOR", "FAVOR", "NONE", "FAVOR", "AGAINST", "NONE"]


def test_correction_of_a_test_post_reaches_neither_set():
    test = [{"target": "Lanes", "text": "A test post", "stance": "NONE"}]
    corpus = load_corpus_with_corrections([{"text": "RT @ann: A test post", "stance": "AGAINST"}], test=test)
    assert len(corpus.train) == 3
    assert corpus.test.labels.tolist() == [2]
    assert corpus.row_counts["corrections skipped for being test posts or their near duplicates"] == 1


def test_correction_without_text_or_id_is_counted():
    corpus = load_corpus_with_corrections([{"text": "[deleted]", "stance": "AGAINST"}])
    assert corpus.row_counts["corrections skipped for having no text"] == 1


def test_corrections_alone_are_a_training_set():
    assert get_training_labels(load_corpus_with_corrections(TRAIN_ROWS, train=None)) == ["FAVOR", "FAVOR", "NONE"]


def test_output_of_predict_as_training_file_is_rejected():
    with pytest.raises(StanceError, match=r"as data\.corrections"):
        load_corpus_with_corrections(train=[make_prediction_row("A new post", "FAVOR", target="Lanes")])


def test_training_pattern_excludes_the_corrections():
    write_rows("train.csv", TRAIN_ROWS)
    write_rows("corrections.csv", [{"id": "2", "stance": "AGAINST"}])
    assert get_training_labels(load_corpus_with_corrections("corrections.csv", "*.csv")) == ["FAVOR", "AGAINST", "NONE"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": "9", "stance": "NONE"}, "line 2: no training or dev row has the ID '9'"),
        ({"id": "2", "stance": "NONE"}, "line 2: the post has rows for the targets 'Lanes', 'Trams'"),
        ({"id": "3", "target": "Lanes", "stance": "NONE"}, "several training posts have the ID '3'"),
        ({"text": "A new post", "stance": "NONE"}, "line 2: the post has no target"),
        ({"id": "1", "stance": "AGIANST"}, "line 2: unknown label 'AGIANST'"),
        ({"text": "Rip them out", "predicted_stance": "AGAINST"}, "keep the p_ columns"),
        (make_prediction_row("Rip them out", "NONE") | {"p_favor": "700.000"}, "do not sum to 1"),
    ],
)
def test_ambiguous_correction_is_rejected(row, message):
    train = [*TRAIN_ROWS, TRAIN_ROWS[1] | {"target": "Trams"}, TRAIN_ROWS[2] | {"text": "Another post"}]
    with pytest.raises(StanceError, match=message):
        load_corpus_with_corrections(write_rows("corrections.csv", [row]), train)


@pytest.mark.slow
def test_train_accepts_a_corrected_workbook_of_predict(cli):
    write_rows("train.csv", read_sample_rows())
    write_rows("new.csv", [{"Target": row["Target"], "Tweet": row["Tweet"]} for row in read_sample_rows("test")])
    cli(*TRAIN_ARGV, "model=svm", "data.train=train.csv", "hydra.run.dir=first")
    cli("predict", "first", "new.csv", "--confidence", "-o", "my labels.xlsx")
    workbook = openpyxl.load_workbook("my labels.xlsx")
    for address in ("C2", "C3"):
        workbook.active[address] = "NONE" if workbook.active[address].value == "FAVOR" else "FAVOR"
    workbook.save("my labels.xlsx")
    cli(
        *TRAIN_ARGV, "model=majority", "data.train=train.csv", "data.corrections=my labels.xlsx", "hydra.run.dir=second"
    )
    assert read_metrics("second")["data"]["notes"]["training rows added by data.corrections"] == 2


@pytest.mark.slow
def test_edited_corrections_create_a_new_run(cli):
    write_rows("train.csv", read_sample_rows())
    arguments = [
        *TRAIN_ARGV,
        "model=majority",
        "-m",
        "data.train=train.csv",
        "data.corrections=corrections.csv",
        "hydra.sweep.dir=sweep",
    ]
    for label in ("FAVOR", "AGAINST"):
        write_rows("corrections.csv", [{"Target": "Remote work", "Tweet": "A new post", "Stance": label}])
        cli(*arguments)
    assert len(list(Path("sweep").glob("*/metrics.json"))) == 2


def test_python_train_accepts_corrections():
    corrections = [{"Target": "Remote work", "Tweet": "A new post", "Stance": "NONE"}]
    model = stancelab.train(
        read_sample_rows(), corrections=corrections, model="majority", settings={"trainer.workers": 1}
    )
    assert model.provenance.training_row_count == len(read_sample_rows()) + 1


@pytest.mark.parametrize("columns", [["ID", "Target", "Tweet", "Stance"], ["Target", "Tweet", "Stance"]])
def test_relabelled_post_does_not_train_with_both_labels(cli, columns):
    rows = read_sample_rows()
    write_rows("a.csv", rows)
    relabelled_row = rows[0] | {"Stance": "NONE" if rows[0]["Stance"] == "FAVOR" else "FAVOR"}
    write_rows("b.csv", [{name: relabelled_row[name] for name in columns}])
    result = cli(*TRAIN_ARGV, "model=majority", "data.train=[a.csv,b.csv]", "hydra.run.dir=run")
    assert "Conflicting labels for 1 post(s)" in result.err
    assert "data.corrections" in result.err
    assert json.loads(Path("run/model/model.json").read_text())["provenance"]["training_rows"] == len(rows) - 1


def test_conflict_among_three_files_takes_the_majority():
    write_rows("1.csv", TRAIN_ROWS)
    for name in ("2.csv", "3.csv"):
        write_rows(name, [TRAIN_ROWS[1] | {"stance": "AGAINST"}])
    assert get_training_labels(load_corpus_with_corrections(train="?.csv")) == ["FAVOR", "AGAINST", "NONE"]


def test_files_that_number_their_own_rows_do_not_conflict():
    write_rows("1.csv", TRAIN_ROWS)
    write_rows("2.csv", [TRAIN_ROWS[0] | {"text": "Another post", "stance": "AGAINST"}])
    assert get_training_labels(load_corpus_with_corrections(train="?.csv")) == ["FAVOR", "FAVOR", "NONE", "AGAINST"]


@pytest.mark.parametrize("predicted_label", ["FAVOR", "AGAINST"])
def test_deleted_probability_column_does_not_hide_or_invent_an_edit(predicted_label):
    row = {"text": "A new post", "predicted_stance": predicted_label, "p_against": 0.35, "p_none": 0.2}
    assert get_training_labels(load_corpus_with_corrections([row]))[3:] == (
        [] if predicted_label == "FAVOR" else ["AGAINST"]
    )


def test_added_label_column_of_another_name_is_rejected():
    rows = [make_prediction_row("A new post", "FAVOR") | {"my label": label} for label in ("", "against")]
    with pytest.raises(StanceError, match="'my label' contains labels"):
        load_corpus_with_corrections(rows)


def test_added_column_of_notes_is_ignored():
    rows = [
        make_prediction_row("A new post", "AGAINST") | {"notes": note, "checked": ""} for note in ("none", "sarcasm")
    ]
    assert get_training_labels(load_corpus_with_corrections(rows))[3:] == ["AGAINST"]


def test_corrections_leave_a_test_set_from_the_training_file_unchanged():
    train = [*TRAIN_ROWS, {"id": "4", "target": "Trams", "text": "More trams", "stance": "FAVOR"}]
    corrections = [
        {"target": "Trams", "text": "More trams", "stance": "NONE"},
        {"target": "Trams", "text": "A new post", "stance": "NONE"},
        {"target": "Lanes", "text": "Rip them out", "stance": "AGAINST"},
    ]
    corpus = load_corpus(DataSettings(test_targets=["Trams"]), {"train": train, "corrections": corrections})
    assert corpus.test.texts == ["More trams"]
    assert corpus.labels.names[corpus.test.labels[0]] == "FAVOR"
    assert get_training_labels(corpus) == ["FAVOR", "AGAINST", "NONE"]
