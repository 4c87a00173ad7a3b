"""Workbooks as the input and the output of `stancelab predict`."""

import datetime
import sys
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

import stancelab
from stancelab.tables.writer import OutputTable, write_table
from tests.helpers import run_subprocess, write_rows
from tests.tables.helpers import HEADER, ROWS, SINGLE_LINE_ROWS, TARGET_OPTION, build_zip, write_file

# A file size limit simulates a full disk. The script prints the exit status for each input.
FULL_DISK_SCRIPT = """
import resource, sys
from stancelab.cli import main
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
for name in ("one.csv", "many.csv"):
    print(main(["predict", sys.argv[1], name, "-o", "out.xlsx"]))
"""


def build_workbook(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


@pytest.fixture
def two_sheet_workbook():
    with pd.ExcelWriter("two.xlsx") as writer:
        for sheet_name, rows in (("May", ROWS[:1]), ("June", ROWS[2:])):
            pd.DataFrame(rows, columns=HEADER).to_excel(writer, sheet_name=sheet_name, index=False)
    return "two.xlsx"


def test_workbook_header_is_found_below_a_title_on_a_later_sheet(read_input_cells):
    with pd.ExcelWriter("posts.xlsx", engine="openpyxl") as writer:
        pd.DataFrame([["notes"]]).to_excel(writer, sheet_name="About", header=False, index=False)
        pd.DataFrame(ROWS, columns=HEADER).to_excel(writer, sheet_name="Posts", startrow=2, index=False)
        writer.sheets["Posts"]["A1"] = "A title"
    assert read_input_cells("posts.xlsx") == ROWS


def test_workbook_with_two_sheets_of_posts_is_ambiguous(run_predict, two_sheet_workbook):
    assert "'May', 'June'" in run_predict(two_sheet_workbook, expect_success=False).err


def test_sheet_option_selects_a_sheet(read_input_cells, two_sheet_workbook):
    assert read_input_cells(two_sheet_workbook, "--sheet", "June") == ROWS[2:]


def test_formula_without_a_cached_result_is_read_as_text(read_input_cells):
    build_workbook([["Text"], ["=hello"], ["hi"]]).save("in.xlsx")
    assert read_input_cells("in.xlsx", *TARGET_OPTION) == [["=hello"], ["hi"]]


def test_unnamed_column_that_starts_below_the_first_rows_is_read(read_input_cells):
    build_workbook([["Text"], *[["hi"]] * 61, ["last", "a note"]]).save("in.xlsx")
    rows = read_input_cells("in.xlsx", *TARGET_OPTION)
    assert rows[0] == ["hi", ""]
    assert rows[-1] == ["last", "a note"]


def test_ods_file_is_read(read_input_cells):
    pd.DataFrame(SINGLE_LINE_ROWS, columns=HEADER).to_excel("posts.ods", index=False)
    assert read_input_cells("posts.ods") == SINGLE_LINE_ROWS


def test_xls_file_is_read(read_input_cells):
    import xlwt

    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("Posts")
    for row_index, row in enumerate([HEADER, *SINGLE_LINE_ROWS]):
        for column_index, cell in enumerate(row):
            sheet.write(row_index, column_index, cell)
    workbook.save("posts.xls")
    assert read_input_cells("posts.xls") == SINGLE_LINE_ROWS


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_merged_cell_is_copied_to_each_of_its_rows(read_input_cells):
    workbook = build_workbook([["Target", "Text"], ["Remote work", "one"], [None, "two"], [None, "three"]])
    workbook.active.merge_cells("A2:A4")
    workbook.save("in.xlsx")
    assert read_input_cells("in.xlsx") == [["Remote work", text] for text in ("one", "two", "three")]


def test_error_cell_is_copied_without_a_prediction(run_predict):
    build_workbook([["Text"], ["one"], ["#NAME?"], ["three"]]).save("in.xlsx")
    rows = run_predict("in.xlsx", *TARGET_OPTION).parse_rows()
    assert [row["Text"] for row in rows] == ["one", "#NAME?", "three"]
    assert [bool(row["predicted_stance"]) for row in rows] == [True, False, True]


@pytest.mark.parametrize(
    "replacements",
    [
        {b'<fill><patternFill patternType="none"/></fill>': b"<fill/>"},
        {
            b"schemas.openxmlformats.org/spreadsheetml/2006/main": b"purl.oclc.org/ooxml/spreadsheetml/main",
            b"schemas.openxmlformats.org/officeDocument/2006/": b"purl.oclc.org/ooxml/officeDocument/",
        },
    ],
    ids=["empty fill", "strict"],
)
def test_workbook_with_nonstandard_xml_is_read(read_input_cells, replacements):
    write_table(Path("standard.xlsx"), OutputTable(HEADER, ROWS))
    with zipfile.ZipFile("standard.xlsx") as archive:
        content_by_name = {name: archive.read(name) for name in archive.namelist()}
    for old_bytes, new_bytes in replacements.items():
        assert any(old_bytes in content for content in content_by_name.values())
        content_by_name = {name: content.replace(old_bytes, new_bytes) for name, content in content_by_name.items()}
    assert read_input_cells(write_file("nonstandard.xlsx", build_zip(content_by_name))) == ROWS


def test_cell_in_the_last_column_leaves_space_for_predictions(run_predict):
    workbook = build_workbook([["Target", "Text"], ["Remote work", "one"]])
    workbook.active["XFD2"] = "isolated"
    workbook.save("in.xlsx")
    run_predict("in.xlsx", "-o", "out.xlsx")
    header, row = openpyxl.load_workbook("out.xlsx").active.values
    assert header[3] == "predicted_stance"
    assert row[2] == "isolated"
    assert sum(row[4:]) == pytest.approx(1, abs=1e-5)


def test_sheet_above_the_cell_limit_names_the_outermost_cell(run_predict):
    workbook = build_workbook([["Target", "Text"], ["Remote work", "one"]])
    workbook.active["XFD2"] = "isolated"
    workbook.active["XFD1000000"] = "isolated"
    workbook.save("in.xlsx")
    assert "XFD1000000" in run_predict("in.xlsx", expect_success=False).err


def test_workbook_output_keeps_number_formats(run_predict):
    value_by_format = {
        "0.0%": 0.125,
        "dd.mm.yyyy": datetime.datetime(2024, 3, 10),
        "[hh]:mm": datetime.timedelta(hours=30),
    }
    workbook = build_workbook([["Share", "Day", "Length", "Text"], [*value_by_format.values(), "hello"]])
    for cell, number_format in zip(workbook.active[2], value_by_format, strict=False):
        cell.number_format = number_format
    workbook.save("in.xlsx")
    run_predict("in.xlsx", *TARGET_OPTION, "-o", "out.xlsx")
    output_cells = openpyxl.load_workbook("out.xlsx").active[2][:3]
    assert {cell.number_format: cell.value for cell in output_cells} == value_by_format


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no RLIMIT_FSIZE")
def test_workbook_output_on_a_full_disk_leaves_no_file(tmp_path_factory):
    # The majority model keeps the subprocess from importing torch.
    model_directory = tmp_path_factory.mktemp("majority") / "model"
    training_columns = {"text": ["yes", "no"], "target": ["Remote work"] * 2, "label": ["FAVOR", "AGAINST"]}
    stancelab.train(training_columns, model="majority", settings={"trainer.workers": 1}).save(model_directory)
    row = {"Target": "Remote work", "Text": "post", "Note": "long " * 2000}
    write_rows("one.csv", [row | {"Note": ""}])
    write_rows("many.csv", [row] * 3)
    result = run_subprocess(sys.executable, "-c", FULL_DISK_SCRIPT, model_directory)
    assert result.out.split() == ["1", "1"]
    assert result.err.count("error: ") == 2
    assert result.err.count("File too large") == 2
    assert {path.name for path in Path().iterdir()} == {"one.csv", "many.csv"}
