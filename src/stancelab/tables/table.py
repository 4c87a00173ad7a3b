"""The streaming `Table` that every reader returns, and the conversion and validation of its cells."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from stancelab.errors import StanceError, get_first_line

MAX_FILE_BYTES = 20 * 10**9
MAX_TEXT_CHARACTERS = 100_000
MAX_LINE_CHARACTERS = 10_000_000

# A row's line number, counted from 1, and its cells.
NumberedRow = tuple[int, list[Any]]


@dataclass
class Table:
    """A header and a stream of rows."""

    # The name of the file or Python table, for messages.
    source: str
    header: list[str]
    # Each call returns a new iterator, which starts at the first data row.
    iterate_rows: Callable[[], Iterator[NumberedRow]]
    # The Arrow schema of a Parquet file, so that its column types can be written back.
    schema: Any = None
    # By column name, the class names that the column's integers stand for.
    class_names: dict[str, list[str]] = field(default_factory=dict)
    # The number of consecutive rows that each row of the source became, one for each target.
    rows_per_post: int = 1

    def get_source_row_number(self, row_index: int) -> int:
        """Return the number, counted from 1, of the source's data row that the row at `row_index` comes from."""
        return row_index // self.rows_per_post + 1


@dataclass(frozen=True)
class FormattedCell:
    """A workbook's number or date, with its display format."""

    value: Any
    number_format: str

    def __str__(self) -> str:
        return str(self.value)


def get_cell_text(cell: object) -> str:
    """Return `cell` as a string, which is empty for a missing value. "NA", "null" and "None" are not missing."""
    if isinstance(cell, str):
        return cell
    # A data frame marks a missing value with NaN, or with pandas' NA or NaT.
    if cell is None or (isinstance(cell, float) and cell != cell) or type(cell).__name__ in ("NAType", "NaTType"):
        return ""
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def serialize_cell(cell: object) -> str:
    """Return `cell` as a string for an output file: JSON for a dict or a list, and otherwise as `get_cell_text`."""
    if isinstance(cell, str):
        return cell
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, dict | list) else get_cell_text(cell)


def parse_object(cell: object) -> dict[str, Any] | None:
    """Return the fields of `cell` if it is a dict or a string that encodes a JSON object, and otherwise None."""
    if isinstance(cell, str) and cell.startswith('{"'):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return cell if isinstance(cell, dict) else None


def get_nested_field(cell: Any, path: Iterable[str]) -> Any:
    """Return the value under the keys `path` in `cell`, or None if a key is missing."""
    for key in path:
        cell = (parse_object(cell) or {}).get(key)
    return cell


def is_nested(cell: object) -> bool:
    """Return whether `cell` is a collection or an array."""
    return isinstance(cell, dict | list | tuple | set) or getattr(cell, "ndim", 0) > 0


def validate_post_text(cell: object, source: str = "", line_number: int = 0) -> str:
    """Return `cell` as a post's text, or raise StanceError if it is nested or exceeds `MAX_TEXT_CHARACTERS`."""
    if not isinstance(cell, str) and is_nested(cell):
        problem = f"is a {type(cell).__name__}, not a string: {str(cell)[:60]}"
    elif len(text := get_cell_text(cell)) > MAX_TEXT_CHARACTERS:
        problem = f"has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}."
    else:
        return text
    raise StanceError(f"{source}, line {line_number}: the text {problem}" if source else f"A text {problem}")


def check_file_size(byte_count: int, source: str, advice: str = "Split it.", max_bytes: int = MAX_FILE_BYTES) -> None:
    """Raise StanceError, naming `source` and ending with `advice`, if `byte_count` exceeds `max_bytes`."""
    if byte_count > max_bytes:
        raise StanceError(f"{source} is over the limit of {max_bytes // 10**9} GB. {advice}")


def is_blank(cells: Iterable[object]) -> bool:
    """Return whether every cell is missing or whitespace."""
    return not any(map(str.strip, map(get_cell_text, cells)))


def validate_rows(rows: Iterable[NumberedRow], column_count: int, source: str) -> Iterator[NumberedRow]:
    """Yield the non-blank `rows`, and raise StanceError for one that does not have `column_count` cells."""
    for line_number, cells in rows:
        # In a one-column file, a row of one empty string is a post with no text.
        if is_blank(cells) and not (column_count == 1 and cells == [""]):
            continue
        if len(cells) != column_count:
            if len(cells) < column_count or not is_blank(cells[column_count:]):
                raise StanceError(
                    f"{source}, line {line_number}: {len(cells)} cells, but the header has {column_count}. "
                    "Look for a missing cell, or for an unquoted separator or line break in a text."
                )
            del cells[column_count:]
        yield line_number, cells


@contextmanager
def wrap_parse_errors(source: str, format_name: str, *error_types: type[Exception]) -> Iterator[None]:
    """Convert `error_types` into a StanceError that says that `source` cannot be read as `format_name`."""
    try:
        yield
    except StanceError:
        raise
    except error_types as error:
        raise StanceError(f"{source} cannot be read as {format_name}: {get_first_line(error)}") from error
