"""Options are validated once, in the same way for the command line and for Python."""

import numpy as np
import pytest

import stancelab
from stancelab import StanceError
from stancelab.tables.read_options import ReadOptions
from tests.helpers import read_sample_rows


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("yes,no", ["yes", "no"]),
        ("1:FAVOR,-1:AGAINST", {"1": "FAVOR", "-1": "AGAINST"}),
        ({1: "FAVOR", 0: None}, {"1": "FAVOR", "0": None}),
        (np.array([0, 1]), ["0", "1"]),
        ({"yes", "no"}, ["no", "yes"]),
        ("", None),
    ],
)
def test_from_arguments_normalizes_labels(labels, expected):
    assert ReadOptions.from_arguments(labels=labels).labels == expected


def test_from_arguments_normalizes_columns():
    read_options = ReadOptions.from_arguments(columns={"text": 2, "label": ["ann", "bo"], "id": None})
    assert read_options.columns == {"text": "2", "label": "ann,bo"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"txt": "a"}}, "no column role 'txt'"),
        ({"columns": "text"}, "columns must map roles"),
        ({"columns": {"text": ["a", "b"]}}, "text column takes one value"),
        ({"target": [["A", "B"]]}, "target takes one value"),
        ({"target": list(range(1001))}, "from 1 to 1,000 targets"),
        ({"encoding": "utf-9"}, "Unknown encoding 'utf-9'"),
        ({"labels": 3}, "labels must be a list"),
        ({"labels": "1:FAVOR,1:AGAINST"}, "maps '1' to both"),
    ],
)
def test_from_arguments_rejects_invalid_options(options, message):
    with pytest.raises(StanceError, match=message):
        ReadOptions.from_arguments(**options)


@pytest.mark.parametrize("columns", [{"txt": "Tweet"}, {"text": ["Tweet", "Target"]}])
def test_invalid_columns_give_the_same_error_in_every_function(columns):
    with pytest.raises(StanceError) as train_error:
        stancelab.train(read_sample_rows(), columns=columns, model="majority")
    with pytest.raises(StanceError) as score_error:
        stancelab.score(read_sample_rows(), read_sample_rows(), columns=columns)
    assert str(train_error.value) == str(score_error.value)


def test_score_parses_a_string_of_labels():
    gold = {"text": ["a", "b"], "label": ["yes", "no"]}
    assert stancelab.score(gold, ["yes", "no"], labels="yes,no")["labels"] == ["yes", "no"]


@pytest.mark.parametrize(
    "arguments",
    [
        "predict run posts.csv -o a.csv --output b.csv",
        "predict run --text-column A posts.csv --text-column=B",
        "predict run posts.csv --slurm 2 --slurm-option mem_gb=1 --slurm-option mem_gb=2",
        "score gold.csv predictions.csv --metric mcc --metric accuracy",
        "report run -o a.html -o b.html",
        "agree a.csv b.csv --sheet A --sheet B",
        "train data=custom data.train=a.csv data.train=b.csv",
        "train data=custom data.target=A +data.target=B",
    ],
)
def test_repeated_single_value_option_is_an_error(cli, arguments):
    assert "may be given only once" in cli(*arguments.split(), expect_success=False).err
