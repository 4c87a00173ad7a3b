"""Writes .xlsx cells, so that a string never becomes a formula, and numbers and dates keep their display format."""

import datetime
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from stancelab.errors import StanceError
from stancelab.tables.table import FormattedCell, serialize_cell

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
MAX_CELL_CHARACTERS = 32_767
# Excel rounds a number with more digits, so that is written as a string.
_MAX_SIGNIFICANT_DIGITS = 15
_NUMBER_FORMAT_BY_TIME_TYPE = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


@contextmanager
def create_workbook(path: Path) -> Iterator[Any]:
    """Yield a streaming XlsxWriter workbook, which is saved to `path` if the block succeeds."""
    import xlsxwriter

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        options = {"constant_memory": True, "use_zip64": True, "tmpdir": temporary_directory}
        workbook = xlsxwriter.Workbook(path, options)
        yield workbook
        try:
            workbook.close()
        except xlsxwriter.exceptions.XlsxFileError as error:
            raise OSError(f"The workbook could not be written: {error}") from error


def count_utf16_units(text: str) -> int:
    """Return the length of `text` as Excel counts it: an emoji, like any character above U+FFFF, counts twice."""
    return len(text) if text.isascii() else len(_encode_cell(text)) // 2


def truncate_cell(text: str) -> str:
    """Return the longest prefix of `text` that fits in a cell, without splitting a character."""
    return _encode_cell(text)[: 2 * MAX_CELL_CHARACTERS].decode("utf-16-le", "ignore")


def _encode_cell(text: str) -> bytes:
    # A lone surrogate cannot be encoded, so it is written as its escape sequence.
    return text.encode("utf-16-le", "backslashreplace")


def check_excel_limits(row_count: int, column_count: int, max_cell_length: int) -> None:
    """Raise StanceError if `row_count`, `column_count` or `max_cell_length` exceeds Excel's limit."""
    limit_checks = (
        ("rows", row_count, MAX_ROWS),
        ("columns", column_count, MAX_COLUMNS),
        ("characters in a cell (an emoji counts as two)", max_cell_length, MAX_CELL_CHARACTERS),
    )
    for unit_name, actual_count, max_count in limit_checks:
        if actual_count > max_count:
            raise StanceError(
                f"Excel holds at most {max_count:,} {unit_name}, and this has {actual_count:,}. Write .csv or .parquet."
            )


def write_sheet_rows(workbook: Any, sheet: Any, rows: Iterable[Sequence[Any]], text_styles: Sequence[Any] = ()) -> None:
    """Write `rows`, the first of which is the header. `text_styles` has a format for each leading column's strings."""

    @cache
    def get_number_style(number_format: str | None) -> Any:
        return workbook.add_format({"num_format": number_format}) if number_format else None

    header_style = workbook.add_format({"bold": True})

    def get_text_style(row_index: int, column_index: int) -> Any:
        if row_index == 0:
            return header_style
        return text_styles[column_index] if column_index < len(text_styles) else None

    sheet.freeze_panes(1, 0)
    for row_index, row in enumerate(rows):
        check_excel_limits(row_index + 1, len(row), 0)
        for column_index, value in enumerate(row):
            number_format = None
            if isinstance(value, FormattedCell):
                number_format = value.number_format
                value = value.value
            if isinstance(value, int | float) and math.isfinite(value) and abs(value) < 10**_MAX_SIGNIFICANT_DIGITS:
                sheet.write(row_index, column_index, value, get_number_style(number_format))
            elif type(value) in _NUMBER_FORMAT_BY_TIME_TYPE and not getattr(value, "tzinfo", None):
                style = get_number_style(number_format or _NUMBER_FORMAT_BY_TIME_TYPE[type(value)])
                sheet.write_datetime(row_index, column_index, value, style)
            else:
                text = serialize_cell(value).encode(errors="backslashreplace").decode()
                _write_text(sheet, row_index, column_index, text, get_text_style(row_index, column_index))


def _write_text(sheet: Any, row_index: int, column_index: int, text: str, style: Any) -> None:
    if len(text) > MAX_CELL_CHARACTERS // 2:
        check_excel_limits(0, 0, count_utf16_units(text))
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would insert such a string into the sheet's XML unescaped, so it is split into fragments.
        sheet.write_rich_string(row_index, column_index, text[0], text[1], text[2:], *filter(None, [style]))
    elif text:
        sheet.write_string(row_index, column_index, text, style)
