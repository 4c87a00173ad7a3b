"""Streams a table to standard output, or to a file in the format of its suffix."""

import csv
import io
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from stancelab.errors import StanceError, escape_control_characters, format_list
from stancelab.tables.formula_escaping import escape_formula
from stancelab.tables.table import FormattedCell, serialize_cell
from stancelab.utils.filesystem import atomic_write

_PARQUET_BATCH_SIZE = 16_384
_TEXT_COLUMN_WIDTH_CHARACTERS = 80


@dataclass
class OutputTable:
    """A table to write, whose rows are iterated once."""

    header: Sequence[str]
    rows: Iterable[Sequence[Any]]
    text_column_index: int | None = None
    # The Arrow schema of the leading columns, if they were read from a Parquet file.
    schema: Any = None
    # The names of the other columns that contain numbers.
    numeric_columns: Sequence[str] = ()


def _get_unformatted_value(cell: object) -> object:
    return cell.value if isinstance(cell, FormattedCell) else cell


def _open_text_file(path: Path, encoding: str = "utf-8") -> io.TextIOWrapper:
    # JSON input can contain a lone surrogate, which cannot be encoded, so it is written as its escape sequence.
    return path.open("w", encoding=encoding, errors="backslashreplace", newline="")


def _write_csv(path: Path, table: OutputTable) -> None:
    def format_row(row: Sequence[Any]) -> list[Any]:
        # Most cells are probabilities, which cannot start a formula.
        return [
            cell
            if type(cell) is float and cell > 0
            else escape_formula(serialize_cell(cell), index == table.text_column_index)
            for index, cell in enumerate(row)
        ]

    # Excel detects UTF-8 only by a byte order mark.
    with _open_text_file(path, "utf-8-sig") as file:
        csv.writer(file).writerows(map(format_row, chain([table.header], table.rows)))


def _quote_tsv_field(text: str) -> str:
    # Minimal quoting suits both the TSV parsers that interpret quotes and those that do not.
    if text.startswith('"') or "\t" in text or "\n" in text or "\r" in text:
        return '"' + text.replace('"', '""') + '"'
    return text


def _write_tsv(path: Path, table: OutputTable) -> None:
    with _open_text_file(path) as file:
        for row in chain([table.header], table.rows):
            file.write("\t".join([_quote_tsv_field(serialize_cell(cell)) for cell in row]) + "\n")


def _require_unique_names(header: Sequence[str]) -> None:
    if duplicate_names := {name for name in header if header.count(name) > 1}:
        raise StanceError(f"The column name {format_list(duplicate_names)} is repeated. Write .csv, .tsv or .xlsx.")


def _write_json_lines(path: Path, table: OutputTable) -> None:
    _require_unique_names(table.header)
    with _open_text_file(path) as file:
        for row in table.rows:
            # JSON has no NaN or infinity.
            values = [
                None if isinstance(cell, float) and not math.isfinite(cell) else _get_unformatted_value(cell)
                for cell in row
            ]
            record = dict(zip(table.header, values, strict=True))
            file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")


def _to_arrow_string(cell: object) -> str | None:
    return None if cell is None else serialize_cell(cell).encode(errors="backslashreplace").decode()


def _write_parquet(path: Path, table: OutputTable) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    _require_unique_names(table.header)
    input_fields = list(table.schema or [])
    added_names = table.header[len(input_fields) :]
    added_fields = [(name, pa.float64() if name in table.numeric_columns else pa.string()) for name in added_names]
    schema = pa.schema(input_fields + added_fields, metadata=table.schema.metadata if input_fields else None)

    def build_array(arrow_type: Any, cells: Sequence[Any]) -> Any:
        if arrow_type == pa.string():
            return pa.array([_to_arrow_string(cell) for cell in cells], arrow_type)
        return pa.array(cells, arrow_type)

    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for rows in _iterate_batches(table.rows, _PARQUET_BATCH_SIZE):
            columns = zip(*rows, strict=True)
            arrays = [build_array(field.type, cells) for field, cells in zip(schema, columns, strict=True)]
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _iterate_batches(rows: Iterable[Any], batch_size: int) -> Iterator[list[Any]]:
    row_iterator = iter(rows)
    while batch := list(islice(row_iterator, batch_size)):
        yield batch


def _write_workbook(path: Path, table: OutputTable) -> None:
    from stancelab.tables.excel_writer import create_workbook, write_sheet_rows

    with create_workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        if table.text_column_index is not None:
            sheet.set_column(table.text_column_index, table.text_column_index, _TEXT_COLUMN_WIDTH_CHARACTERS)
        write_sheet_rows(workbook, sheet, chain([table.header], table.rows))


_WRITER_BY_SUFFIX: dict[str, Callable[[Path, OutputTable], None]] = {
    ".csv": _write_csv,
    ".tsv": _write_tsv,
    ".txt": _write_tsv,
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}


def check_output_format(path: Path) -> None:
    """Raise StanceError unless the suffix of `path` names a supported output format."""
    if path.suffix.lower() not in _WRITER_BY_SUFFIX:
        raise StanceError(f"Unknown output format for {path}. End its name with {format_list(_WRITER_BY_SUFFIX)}.")


def get_table_writer(path: Path) -> Callable[[Path, OutputTable], None]:
    """Return the function that writes a table in the format of the suffix of `path`."""
    check_output_format(path)
    return _WRITER_BY_SUFFIX[path.suffix.lower()]


def write_table(path: Path, table: OutputTable) -> None:
    """Write `table` atomically, replacing any file at `path`. For a path that a user names, use `prepare_output`."""
    write_file = get_table_writer(path)
    with atomic_write(path) as temporary_path:
        write_file(temporary_path, table)


def _serialize_cell_for_terminal(cell: object) -> str:
    return escape_control_characters(serialize_cell(cell))


def print_table(table: OutputTable) -> None:
    """Write `table` to standard output as UTF-8 CSV. Control characters are escaped only on a terminal."""
    format_cell = _serialize_cell_for_terminal if sys.stdout.isatty() else serialize_cell
    row_iterator = iter(table.rows)
    # The first row is computed before the header is printed, so that an early error leaves no output.
    first_rows = list(islice(row_iterator, 1))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    rows = chain([table.header], first_rows, row_iterator)
    csv.writer(sys.stdout).writerows([format_cell(cell) for cell in row] for row in rows)
    sys.stdout.flush()
