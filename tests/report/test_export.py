"""Escaping of arbitrary text in exported tables and charts."""

import csv
import html
import io
from xml.etree import ElementTree

from hypothesis import given
from hypothesis import strategies as st

from stancelab.report.export import ReportTable, format_csv
from stancelab.report.plotting import format_chart_label
from stancelab.tables.formula_escaping import unescape_formula


@given(st.text(st.characters(exclude_characters="\ufffe\uffff")))
def test_format_chart_label_returns_valid_xml_text(name):
    label = format_chart_label(name)
    assert ElementTree.fromstring(f"<text>{html.escape(label)}</text>").text == (label or None)


# Category Cs is the surrogates, which UTF-8 cannot encode.
@given(st.lists(st.lists(st.text(st.characters(exclude_categories=["Cs"])), min_size=2, max_size=2), max_size=4))
def test_format_csv_round_trips_any_cells(rows):
    header = ["a", "b"]
    text = format_csv(ReportTable("", "", header, rows)).removeprefix("\ufeff")
    parsed_rows = [list(map(unescape_formula, row)) for row in csv.reader(io.StringIO(text, newline=""))]
    assert parsed_rows == [header, *rows]
