"""Output files keep their cells' values and types, and never contain a formula."""

import codecs
import tempfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab.tables.read_options import ReadOptions
from stancelab.tables.reader import open_table
from stancelab.tables.writer import OutputTable, write_table
from tests.helpers import read_rows
from tests.tables.helpers import TARGET_OPTION, format_csv, write_file

FORMULA_TEXTS = ["=1+1", "+1", "-2", "@user hi", "'=quoted"]
# The last two look like an escape sequence and like markup in a workbook's XML.
SPECIAL_TEXTS = [*FORMULA_TEXTS, "中文 _x000D_", "<r>a & b</r>"]
# A float cannot represent this integer.
LARGE_ID = 2**62 + 1


@pytest.fixture
def special_text_file():
    return write_file("in.csv", format_csv([["-1", "Remote work", text] for text in SPECIAL_TEXTS]))


@pytest.fixture
def typed_parquet_file():
    timestamps = pd.to_datetime(["2020-01-02 03:04:05.123456789Z"])
    pd.DataFrame({"id": [LARGE_ID], "time": timestamps, "text": ["hello"], "tags": [["a"]]}).to_parquet("in.parquet")
    return "in.parquet"


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx", "out.tsv"])
def test_special_texts_survive_a_round_trip(run_predict, special_text_file, name):
    run_predict(special_text_file, "-o", name)
    with open_table(Path(name), ReadOptions()) as table:
        assert [cells[2] for _, cells in table.iterate_rows()] == SPECIAL_TEXTS


def test_csv_output_starts_with_a_byte_order_mark(run_predict, special_text_file):
    run_predict(special_text_file, "-o", "out.csv")
    assert Path("out.csv").read_bytes().startswith(codecs.BOM_UTF8)


def test_csv_output_escapes_formulas_but_not_negative_ids(run_predict, special_text_file):
    run_predict(special_text_file, "-o", "out.csv")
    rows = read_rows("out.csv", ",")[: len(FORMULA_TEXTS)]
    assert [(row["ID"], row["Tweet"]) for row in rows] == [("-1", f"'{text}") for text in FORMULA_TEXTS]


def test_workbook_output_stores_formulas_as_strings(run_predict, special_text_file):
    run_predict(special_text_file, "-o", "out.xlsx")
    assert {row[2].data_type for row in openpyxl.load_workbook("out.xlsx").active.iter_rows()} == {"s"}


def test_tsv_output_does_not_escape_formulas(run_predict, special_text_file):
    run_predict(special_text_file, "-o", "out.tsv")
    assert [row["Tweet"] for row in read_rows("out.tsv")] == SPECIAL_TEXTS


def test_parquet_output_keeps_the_input_types(run_predict, typed_parquet_file):
    run_predict(typed_parquet_file, *TARGET_OPTION, "-o", "out.parquet")
    expected_frame = pd.read_parquet(typed_parquet_file)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet")[expected_frame.columns], expected_frame)


def test_workbook_output_stores_a_large_integer_as_a_string(run_predict, typed_parquet_file):
    run_predict(typed_parquet_file, *TARGET_OPTION, "-o", "out.xlsx")
    assert openpyxl.load_workbook("out.xlsx").active["A2"].value == str(LARGE_ID)


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_parquet_durations_are_written_in_every_format(run_predict, unit):
    durations = pd.to_timedelta(["90s", None]).as_unit(unit)
    frame = pd.DataFrame({"text": ["a", "b"], "duration": durations, "category": pd.Categorical(["x", None])})
    frame.to_parquet("in.parquet")
    for suffix in ("parquet", "xlsx", "csv", "jsonl"):
        run_predict("in.parquet", *TARGET_OPTION, "-o", f"out.{suffix}")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet").iloc[:, :3], pd.read_parquet("in.parquet"))
    assert [row["duration"][-5:] for row in read_rows("out.csv", ",")] == ["01:30", ""]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
@given(st.lists(st.text(st.sampled_from("\"'\t\n\r,;=-@ aé中😀\\_"), min_size=1), min_size=1, max_size=4))
def test_write_table_round_trips_any_text(suffix, texts):
    rows = [[text, "FAVOR"] for text in texts]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / f"table{suffix}"
        write_table(path, OutputTable(["text", "predicted_stance"], rows, text_column_index=0))
        with open_table(path, ReadOptions()) as table:
            assert [cells for _, cells in table.iterate_rows()] == rows
