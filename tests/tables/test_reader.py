"""Input files in every supported format, encoding and dialect, read through `stancelab predict`."""

import bz2
import csv
import gzip
import json
import lzma
import sys
from pathlib import Path

import pandas as pd
import pytest
from backports import zstd

from tests.helpers import read_rows, write_rows
from tests.tables.helpers import (
    CP1252_ROWS,
    HEADER,
    ROWS,
    SINGLE_LINE_ROWS,
    TARGET_OPTION,
    build_zip,
    format_csv,
    write_file,
)

RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
CONTENT_BY_FILE_NAME = {
    "commas.csv": format_csv(ROWS),
    "semicolons.csv": format_csv(ROWS, ";"),
    "tabs.tsv": format_csv(ROWS, "\t"),
    "tabs.txt": format_csv(ROWS, "\t"),
    "tabs.csv": format_csv(ROWS, "\t"),
    "all-quoted.tsv": format_csv(ROWS, "\t", quoting=csv.QUOTE_ALL),
    "crlf.csv": format_csv(ROWS, line_ending="\r\n"),
    "cr.csv": format_csv(ROWS, line_ending="\r", quoting=csv.QUOTE_ALL),
    "bom.csv": format_csv(ROWS).encode("utf-8-sig"),
    "utf16.txt": format_csv(ROWS, "\t").encode("utf-16"),
    "gb18030.csv": format_csv(ROWS).encode("gb18030"),
    "blank-rows.csv": "\n\n" + format_csv([ROWS[0], [], ["", "", ""], *ROWS[1:], []]),
    "title.csv": "Posts,,\nexported on Monday\n\n" + format_csv(ROWS),
    "excel-hint.csv": "sep=;\n" + format_csv(ROWS, ";"),
    "other-names.CSV": format_csv(ROWS).replace("ID,Target,Tweet", "id,TOPIC, 文本 "),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)) + "\n\n",
    "array.json": json.dumps(RECORDS),
    "indented-array.txt": json.dumps(RECORDS, indent=1),
    "page.json": json.dumps({"meta": {"count": 5}, "data": RECORDS}, indent=1),
    "pages.jsonl": "\n".join(json.dumps({"cursor": 1, "feed": page}) for page in (RECORDS[:2], [], RECORDS[2:])),
    "from-pandas.json": pd.DataFrame(RECORDS).to_json(),
    "columns.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    "joined.csv": format_csv(ROWS[:2]).encode("utf-8-sig") + format_csv(ROWS[2:]).encode("utf-8-sig"),
    "numbered.csv": format_csv(ROWS).replace("Target", "Target 1", 1),
    "qualtrics.csv": format_csv([["Response ID", "About", "Your view?"], ['{"ImportId":"QID1"}'] * 3, *ROWS]),
    "survey-monkey.csv": format_csv([["", "Response", "Open-Ended Response"], *ROWS]),
    "posts.csv.gz": gzip.compress(format_csv(ROWS).encode()),
    "posts.csv.bz2": bz2.compress(format_csv(ROWS).encode(), 1),
    "posts.tsv.xz": lzma.compress(format_csv(ROWS, "\t").encode("utf-16")),
    "dump.zst": zstd.compress("\n".join(map(json.dumps, RECORDS)).encode()),
    "posts.zip": build_zip({"export/posts.csv": format_csv(ROWS), "__MACOSX/export/._posts.csv": "junk"}),
}
# Each record, with the dotted path of its text.
NESTED_RECORDS = [
    ({"post": {"author": {"description": "me"}, "record": {"text": "hello"}}}, "post.record.text"),
    ({"record": {"text": "hello"}, "replies": [{"id": 1}]}, "record.text"),
    ({"kind": "Listing", "data": {"children": [{"kind": "t1", "data": {"body": "hello"}}]}}, "data.body"),
]


@pytest.mark.parametrize("name", CONTENT_BY_FILE_NAME)
def test_reader_gives_the_same_rows_for_every_format(read_input_cells, name):
    assert read_input_cells(write_file(name, CONTENT_BY_FILE_NAME[name])) == ROWS


def test_encoding_is_detected_after_many_ascii_lines(read_input_cells):
    rows = [["1", "Remote work", "plain words " * 20]] * 500 + CP1252_ROWS
    assert read_input_cells(write_file("late.csv", format_csv(rows).encode("cp1252"))) == rows


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "cp1252") for text in ("café", "Señor Peña", "it’s “fine”", "Größe über alles", "£5 – no…", "não é")),
        *((text, "gb18030") for text in ("支持", "我反对", "太贵了，不买", "iPhone很好")),
        *((text, "utf-8") for text in ("é", "😀😀😀", "好", "Привет", "مرحبا", "¯\\_(ツ)_/¯ ░▒▓", "it’s")),
        *((text, "cp1252") for text in ("perché è così", "på tide å gå")),
        ("Jestem przeciwko ścieżkom, są złe", "cp1250"),
        ("Я против этих дорожек", "cp1251"),
        ("Bisiklet yolları çok güzel değil", "cp1254"),
        ("この政策には反対です", "cp932"),
        ("자전거 도로에 찬성합니다", "cp949"),
        ("我贊成自行車道，這樣比較安全", "big5"),
    ],
)
def test_encoding_is_detected_in_a_short_file(read_input_cells, text, encoding):
    rows = [["1", "Remote work", text]]
    path = write_file("short.csv", format_csv(rows).encode(encoding))
    assert read_input_cells(path, "--language", "en") == rows


def test_encoding_stays_utf8_despite_one_invalid_line(run_predict):
    valid_content = format_csv([["1", "Remote work", "don’t café 😀"]] * 20).encode()
    path = write_file("truncated.csv", valid_content + b"2,Remote work,\xe2\x80\n")
    assert "line 22: not valid utf-8" in run_predict(path, expect_success=False).err


def test_score_applies_read_options_only_to_the_gold_file(cli, run_predict):
    write_file("gold.csv", "Words,Target,Stance\n@a 贊成,Remote work,贊成\n".encode("big5"))
    options = ["--encoding", "big5", "--text-column", "Words"]
    run_predict("gold.csv", "-o", "out.csv", "--language", "en", *options)
    write_file("submission.tsv", "Target\tTweet\tStance\nRemote work\t@a 贊成\tFAVOR\n")
    for predictions_path in (Path("out.csv").rename("out"), "submission.tsv"):
        assert json.loads(cli("score", "gold.csv", predictions_path, "--json", *options).out)["rows"] == 1


@pytest.mark.parametrize(
    "texts",
    [['"unclosed', "plain"], ['"opens here', "between", 'closes here"'], ['"Quoted" start', '"whole"'], ['"whole"']],
)
def test_unquoted_tsv_keeps_quotes_as_text(read_input_cells, texts):
    rows = [[str(index), "Remote work", text] for index, text in enumerate(texts)]
    content = "\n".join("\t".join(row) for row in [HEADER, *rows])
    assert read_input_cells(write_file("unquoted.tsv", content)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("long.csv", "Target,Text\nRemote work,fine\nRemote work,one, two\n", "line 3: 3 cells"),
        ("short.tsv", 'Target\tText\nRemote work\t"open\nlonely\n', "line 3: 1 cells"),
        ("merged-rows.tsv", 'Target\tText\nRemote work\t"a\nRemote work\tb"\nRemote work\tc\td\n', "line 4: 3 cells"),
        ("unclosed.csv", 'Target,Text\nRemote work,"open\nRemote work,next\n', "line 2"),
        ("empty.csv", "", "is empty"),
        ("no-text.csv", "a,b\n1,2\n", "--text-column"),
        ("headless.txt", "1\tRemote work\thello\n2\tRemote work\tagain\n", "no header"),
        ("data-not-header.csv", "words,type\nI love it,post\nI hate it,comment\n", "no header"),
        ("one-column.tsv", 'Text\n"one\ntwo"\nthree\n', "open on one line"),
        ("twice.csv", "Target,Text,Tweet\nRemote work,a,b\n", "could each be"),
        ("bad.jsonl", '{"text": "a"}\n[1]\n', "line 2"),
        ("cut.json", '[{"text": "a"}, {"te', "cannot be read as JSON"),
        ("lists.jsonl", '{"text": "a"}\n{"text": ["b"]}\n', "line 2: the text is a list"),
        ("tasks.json", '[{"data": {"text": "a"}, "annotations": [1]}]', "Label Studio"),
        ("cut.csv.gz", gzip.compress(format_csv(ROWS).encode())[:-20], "cannot be read as a .gz file"),
        ("two.zip", build_zip({"a.csv": "text\na", "b.csv": "text\nb"}), "'a.csv', 'b.csv'. Select one"),
        ("bad.sav", "$FL2 broken", "cannot be read"),
        ("bad.xls", b"\xd0\xcf\x11\xe0 broken", "cannot be read"),
        ("bad.xlsx", "PK\x03\x04 broken", "cannot be read"),
        ("bad.parquet", "PAR1 broken", "cannot be read"),
        ("huge.csv", "Target,Text\nRemote work," + "a" * 100_001, "limit is 100,000"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_invalid_file_fails_with_its_cause_before_any_output(run_predict, name, content, message):
    assert message in run_predict(write_file(name, content), *TARGET_OPTION, "-o", "out.csv", expect_success=False).err
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.parametrize(
    ("name", "content", "expected_rows"),
    [
        ("csv.txt", 'text,author\n"one\ntwo",bob\n', [["one\ntwo", "bob"]]),
        ("multiline-header.csv", 'Text,"Notes\n(internal)"\nhi,x\n', [["hi", "x"]]),
        ("tabs.tsv", 'A\tText\tB\na\t"a\tb\nc\td\te"\tb\n', [["a", "a\tb\nc\td\te", "b"]]),
        ("one-column.csv", 'Text\nyes, really\n"a\nb"\n', [["yes, really"], ["a\nb"]]),
    ],
    ids=lambda value: str(value)[:12],
)
def test_quoted_cell_keeps_its_line_breaks(read_input_cells, name, content, expected_rows):
    assert read_input_cells(write_file(name, content), *TARGET_OPTION) == expected_rows


def test_plain_text_has_one_post_per_line(read_input_cells):
    lines = ['text, me "later"', "", '"open', "a\tb"]
    path = write_file("posts.txt", "\n".join(lines) + "\n\n")
    assert read_input_cells(path, *TARGET_OPTION) == [[line] for line in lines]


def test_parquet_file_is_read(read_input_cells):
    pd.DataFrame(ROWS, columns=HEADER).to_parquet("posts.parquet")
    assert read_input_cells("posts.parquet") == ROWS


def test_stata_file_is_read(read_input_cells):
    pd.DataFrame(SINGLE_LINE_ROWS, columns=HEADER).to_stata("posts.dta", write_index=False, version=118)
    assert read_input_cells("posts.dta") == SINGLE_LINE_ROWS


def test_spss_file_is_read_with_its_value_labels(read_input_cells):
    import pyreadstat

    frame = pd.DataFrame(SINGLE_LINE_ROWS, columns=HEADER)
    target_by_code = dict(enumerate(frame["Target"]))
    frame["Target"] = list(target_by_code)
    pyreadstat.write_sav(frame, "posts.sav", variable_value_labels={"Target": target_by_code})
    assert read_input_cells("posts.sav") == SINGLE_LINE_ROWS


def test_spss_file_without_pyreadstat_names_the_extra(run_predict, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    assert "'.[stats]'" in run_predict(write_file("posts.sav", "$FL2"), expect_success=False).err


@pytest.mark.parametrize(("record", "text_path"), NESTED_RECORDS)
def test_nested_text_is_suggested_in_the_error(run_predict, record, text_path):
    path = write_file("in.jsonl", f"{json.dumps(record)}\n" * 2)
    assert f"--text-column {text_path} " in run_predict(path, *TARGET_OPTION, expect_success=False).err


@pytest.mark.parametrize(("record", "text_path"), NESTED_RECORDS)
def test_nested_text_is_read_by_its_dotted_path(run_predict, record, text_path):
    path = write_file("in.jsonl", f"{json.dumps(record)}\n" * 2)
    # The second run replaces the output of the first.
    for _ in range(2):
        run_predict(path, *TARGET_OPTION, "--text-column", text_path, "-o", "out.csv")
    (expected_row,) = run_predict(write_rows("flat.csv", [{"text": "hello"}]), *TARGET_OPTION).parse_rows()
    assert [row["p_favor"] for row in read_rows("out.csv", ",")] == [expected_row["p_favor"]] * 2


def test_column_of_json_objects_is_not_the_text_column(run_predict):
    path = write_rows("in.csv", [{"target": "Remote work", "post": json.dumps({"record": {"text": "hello"}})}])
    assert "--text-column post.record.text" in run_predict(path, expect_success=False).err


@pytest.mark.parametrize("indent", [None, 1])
def test_json_array_of_strings_has_one_post_per_element(read_input_cells, indent):
    path = write_file("posts.txt", json.dumps(["one", 'a "second"'], indent=indent))
    assert read_input_cells(path, *TARGET_OPTION) == [["one"], ['a "second"']]


def test_survey_question_row_is_skipped(read_input_cells):
    path = write_file("survey.csv", "StartDate,Q1\nStart Date,What do you think?\n2025-01-01,Fine\n")
    assert read_input_cells(path, "--text-column", "Q1", *TARGET_OPTION) == [["2025-01-01", "Fine"]]


@pytest.mark.parametrize(
    ("header_line", "text_column", "target_column"),
    [("", "3", "2"), ("0,1,2\n", "2", "1")],
    ids=["no header", "numbered header"],
)
def test_columns_are_selected_by_number(read_input_cells, header_line, text_column, target_column):
    rows = [["2", "Remote work", "one, or two"], ["3", "Remote work", "three"]]
    path = write_file("in.csv", header_line + format_csv(rows).partition("\n")[2])
    assert read_input_cells(path, "--text-column", text_column, "--target-column", target_column) == rows
