"""Reads a workbook: .xlsx, .xls, .xlsb or .ods.

calamine reads the values. The number formats, errors and formulas that it omits are parsed from the XML of an .xlsx.
"""

import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring, iterparse

from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported
from xlsxwriter.utility import xl_cell_to_rowcol, xl_rowcol_to_cell

from stancelab.errors import StanceError, format_list
from stancelab.tables.header import HEADER_SEARCH_ROWS, create_numbered_header, find_header
from stancelab.tables.read_options import ReadOptions, create_missing_header_error
from stancelab.tables.table import FormattedCell, NumberedRow, Table, get_cell_text, is_blank, wrap_parse_errors

# By ID, Excel's built-in formats that differ from the default display of a number or date.
_BUILT_IN_NUMBER_FORMATS = {
    1: "0",
    2: "0.00",
    3: "#,##0",
    4: "#,##0.00",
    9: "0%",
    10: "0.00%",
    11: "0.00E+00",
    14: "m/d/yy",
    15: "d-mmm-yy",
    16: "d-mmm",
    17: "mmm-yy",
    18: "h:mm AM/PM",
    20: "h:mm",
    21: "h:mm:ss",
    22: "m/d/yy h:mm",
}
# calamine allocates every cell up to the last row and column, including the empty ones.
_MAX_CELL_COUNT = 100_000_000
# A float represents every integer below this exactly.
_MAX_EXACT_INTEGER = 2**53

# The row index and the column index, from 0.
CellPosition = tuple[int, int]


@dataclass
class _SheetMetadata:
    """The properties of an .xlsx sheet that calamine does not report."""

    number_format_by_position: dict[CellPosition, str] = field(default_factory=dict)
    # Error values, and formulas that have no cached result.
    text_override_by_position: dict[CellPosition, str] = field(default_factory=dict)
    # The non-empty cells with the highest row index, and with the highest column index.
    bottom_position: CellPosition = (0, 0)
    rightmost_position: CellPosition = (0, 0)

    @property
    def row_count(self) -> int:
        return self.bottom_position[0] + 1

    @property
    def column_count(self) -> int:
        return self.rightmost_position[1] + 1


def _parse_xml_member(archive: zipfile.ZipFile, member_name: str) -> Element:
    """Return the root element of the member `member_name`, or an empty element if `archive` has no such member."""
    return fromstring(archive.read(member_name)) if member_name in archive.namelist() else Element("missing")


def _find_sheet_member_name(archive: zipfile.ZipFile, sheet_name: str) -> str:
    sheet_elements = _parse_xml_member(archive, "xl/workbook.xml").iterfind(".//{*}sheet")
    (sheet_element,) = (element for element in sheet_elements if element.get("name") == sheet_name)
    (relationship_id,) = (value for key, value in sheet_element.items() if key.endswith("}id"))
    relationships = _parse_xml_member(archive, "xl/_rels/workbook.xml.rels")
    target_by_id = {relationship.get("Id"): relationship.get("Target", "") for relationship in relationships}
    return posixpath.join("/xl", target_by_id[relationship_id]).lstrip("/")


def _read_number_formats(archive: zipfile.ZipFile) -> dict[str, str]:
    """Return the number format of each style index, except for the default format."""
    styles = _parse_xml_member(archive, "xl/styles.xml")
    format_by_id = dict(_BUILT_IN_NUMBER_FORMATS)
    for element in styles.iterfind("{*}numFmts/{*}numFmt"):
        format_by_id[int(element.attrib["numFmtId"])] = element.attrib["formatCode"]
    format_by_style = {}
    for style_index, element in enumerate(styles.iterfind("{*}cellXfs/{*}xf")):
        number_format = format_by_id.get(int(element.get("numFmtId", 0)))
        if number_format and number_format != "General":
            format_by_style[str(style_index)] = number_format
    return format_by_style


def _iterate_non_empty_cells(sheet_stream: Any) -> Iterator[tuple[CellPosition, Element]]:
    # The attribute "r" is a row's number or a cell's address. Without it, the element follows the previous one.
    row_index = -1
    for _, element in iterparse(sheet_stream):
        if element.tag.endswith("}row"):
            row_index = int(element.get("r", row_index + 2)) - 1
            column_index = -1
            for cell in element:
                column_index = xl_cell_to_rowcol(cell.attrib["r"])[1] if "r" in cell.attrib else column_index + 1
                if len(cell):
                    yield (row_index, column_index), cell
            element.clear()


def _parse_sheet_metadata(archive: zipfile.ZipFile, sheet_name: str) -> _SheetMetadata:
    metadata = _SheetMetadata()
    format_by_style = _read_number_formats(archive)
    with archive.open(_find_sheet_member_name(archive, sheet_name)) as sheet_stream:
        for position, cell in _iterate_non_empty_cells(sheet_stream):
            metadata.bottom_position = position
            if position[1] > metadata.rightmost_position[1]:
                metadata.rightmost_position = position
            # "e" is an error, "n" a number and "d" a date.
            cell_type = cell.get("t", "n")
            if cell_type == "e":
                metadata.text_override_by_position[position] = cell.findtext("{*}v", "")
            elif cell_type == "n" and cell[0].tag.endswith("}f") and not cell.findtext("{*}v"):
                # A formula with no cached result is a text that starts with "=".
                metadata.text_override_by_position[position] = f"={cell[0].text}"
            elif cell_type in ("n", "d") and (number_format := format_by_style.get(cell.get("s", "0"))):
                metadata.number_format_by_position[position] = number_format
    return metadata


def read_workbook(path: Path, source: str, read_options: ReadOptions) -> Table:
    """Return the sheet `read_options.sheet`, or else the sheet whose header has the highest score, as a table.

    Raises:
        StanceError: The workbook is corrupt, lacks the sheet or a header, or has several sheets of equal score.
    """
    rows_by_sheet = _read_sheets(path, source, read_options)
    sample_rows_by_sheet = {
        name: [cells for _, cells in rows[:HEADER_SEARCH_ROWS]] for name, rows in rows_by_sheet.items() if rows
    }
    match_by_sheet = {
        name: find_header(sample_rows, read_options) for name, sample_rows in sample_rows_by_sheet.items()
    }
    max_score = max((header_match.score for header_match in match_by_sheet.values()), default=0)
    if not max_score and not (read_options.selects_text_column_by_position and sample_rows_by_sheet):
        raise create_missing_header_error(source, chain(*sample_rows_by_sheet.values()), read_options)
    sheet_names = [name for name, header_match in match_by_sheet.items() if header_match.score == max_score]
    if len(sheet_names) > 1:
        raise StanceError(
            f"{source} has posts on the sheets {format_list(sheet_names)}. "
            "Select one with data.sheet=NAME (train) or --sheet NAME."
        )
    (sheet_name,) = sheet_names
    rows = rows_by_sheet[sheet_name][match_by_sheet[sheet_name].row_index :]
    _, first_cells = rows[0]
    if max_score:
        header = [get_cell_text(cell) for cell in first_cells]
        del rows[0]
    else:
        header = create_numbered_header(len(first_cells), source)

    def iterate_row_copies() -> Iterator[NumberedRow]:
        return ((line_number, list(cells)) for line_number, cells in rows)

    return Table(source, header, iterate_row_copies)


def _read_sheets(path: Path, source: str, read_options: ReadOptions) -> dict[str, list[NumberedRow]]:
    """Return, by sheet name, the rows of `read_options.sheet`, or else those of every worksheet."""
    error_types = (CalamineError, zipfile.BadZipFile, zlib.error, SyntaxError, KeyError, ValueError)
    with wrap_parse_errors(source, "a workbook", *error_types), path.open("rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
        sheet_names = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == type(sheet.typ).WorkSheet]
        if read_options.sheet and read_options.sheet not in sheet_names and not read_options.is_subsequent_file:
            raise StanceError(f"{source} has no sheet {read_options.sheet!r}. Its sheets: {format_list(sheet_names)}.")
        selected_names = [name for name in sheet_names if name == read_options.sheet] or sheet_names
        return {
            name: _read_sheet_rows(workbook, name, _read_sheet_metadata(path, name, source)) for name in selected_names
        }


def _read_sheet_metadata(path: Path, sheet_name: str, source: str) -> _SheetMetadata:
    """Return the metadata of an .xlsx sheet, or none for another format. Raise StanceError above `_MAX_CELL_COUNT`."""
    if not zipfile.is_zipfile(path):
        return _SheetMetadata()
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return _SheetMetadata()
        metadata = _parse_sheet_metadata(archive, sheet_name)
    if metadata.row_count * metadata.column_count > _MAX_CELL_COUNT:
        positions = dict.fromkeys([metadata.rightmost_position, metadata.bottom_position])
        addresses = format_list(xl_rowcol_to_cell(*position) for position in positions)
        raise StanceError(
            f"{source}: the sheet {sheet_name!r} spans over {_MAX_CELL_COUNT:,} cells, up to {addresses}. "
            "Delete that cell if it is not data, or save the sheet as CSV."
        )
    return metadata


def _normalize_cell(cell: Any) -> Any:
    """Return an int for a whole float, None for an empty string, and any other cell unchanged."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < _MAX_EXACT_INTEGER:
        return int(cell)
    return None if cell == "" else cell


def _apply_metadata(grid: list[list[Any]], metadata: _SheetMetadata) -> None:
    """Pad `grid` to the size in `metadata`, and apply its text overrides and number formats, in place."""
    grid += [[] for _ in range(metadata.row_count - len(grid))]
    column_count = max(len(grid[0]), metadata.column_count)
    for cells in grid:
        cells += [None] * (column_count - len(cells))
    for (row_index, column_index), text in metadata.text_override_by_position.items():
        grid[row_index][column_index] = text
    for (row_index, column_index), number_format in metadata.number_format_by_position.items():
        value = grid[row_index][column_index]
        # A format of zeros pads an integer: "000" displays 7 as 007.
        if type(value) is int and len(number_format) > 1 and not number_format.strip("0"):
            grid[row_index][column_index] = str(value).zfill(len(number_format))
        else:
            grid[row_index][column_index] = FormattedCell(value, number_format)


def _read_sheet_rows(workbook: CalamineWorkbook, sheet_name: str, metadata: _SheetMetadata) -> list[NumberedRow]:
    """Return the sheet's non-blank rows, without its empty columns."""
    try:
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # Raised for .ods.
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
        merged_ranges = []
    grid = [[_normalize_cell(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
    _apply_metadata(grid, metadata)
    column_count = len(grid[0])
    rows = [(line_number, cells) for line_number, cells in enumerate(grid, 1) if not is_blank(cells)]
    # The value of a vertically merged cell is copied to each of its rows.
    for (first_row_index, column_index), (last_row_index, _) in merged_ranges:
        if column_index < column_count:
            for cells in grid[first_row_index + 1 : last_row_index + 1]:
                cells[column_index] = grid[first_row_index][column_index]
    column_indices = [index for index in range(column_count) if any(cells[index] is not None for _, cells in rows)]
    return [(line_number, [cells[index] for index in column_indices]) for line_number, cells in rows]
