"""Opens a table of any supported format. Every command reads its tables through `open_table`."""

import codecs
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from stancelab.errors import StanceError
from stancelab.tables import compression, dataframes, json_reader
from stancelab.tables.delimited import allow_long_fields, read_delimited
from stancelab.tables.encoding import detect_encoding, read_lines
from stancelab.tables.formula_escaping import has_generated_column, unescape_formula
from stancelab.tables.header import drop_extra_headers
from stancelab.tables.label_log import LABEL_LOG_SUFFIX, LabelLog, find_label_log
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.table import NumberedRow, Table, check_file_size
from stancelab.utils.filesystem import expand_user_path

STANDARD_INPUT = Path("-")
_MAX_JSON_DOCUMENT_BYTES = 2 * 10**9
_JSON_LINE_PATTERN = re.compile(r'\s*\{\s*".*\}\s*')
# An object's first key, or an array's first string.
_JSON_DOCUMENT_START_PATTERN = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\s*\[\s*"(?:[^"\\]|\\.)*+"\s*(,|\]\s*$)')
_ZIP_MAGIC = b"PK\x03\x04"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"


def is_path(source: object) -> bool:
    """Return whether `source` is a file's path, and not an in-memory table."""
    return isinstance(source, str | os.PathLike)


@contextmanager
def open_table(
    source: Any, read_options: ReadOptions, display_name: str = "the table", apply_label_log: bool = True
) -> Iterator[Table]:
    """Yield `source` as a table, whose rows can be iterated until the block ends.

    Args:
        source: A path, `-` for standard input, or an in-memory table.
        read_options: The column names, encoding and sheet. Those that are unset are detected.
        display_name: What messages call an in-memory table. A file is called by its path.
        apply_label_log: Fill in a workbook from the label log beside it, which `serve --code` writes.

    Raises:
        StanceError: `source` does not exist, exceeds a size limit, or cannot be parsed.
    """
    if not is_path(source):
        yield dataframes.convert_in_memory_table(source, display_name)
        return
    path = expand_user_path(source)
    display_name = "standard input" if path == STANDARD_INPUT else str(path)
    with ExitStack() as stack:
        stack.enter_context(allow_long_fields())

        @cache
        def get_temporary_directory() -> Path:
            return Path(stack.enter_context(tempfile.TemporaryDirectory()))

        if path == STANDARD_INPUT or path.is_fifo():
            pipe = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
            path = compression.copy_stream(pipe, get_temporary_directory() / f"piped{path.suffix}", display_name)
        if path.is_dir():
            raise StanceError(f"{display_name} is a directory, not a file.")
        if not path.is_file():
            raise StanceError(f"{display_name} does not exist.")
        check_file_size(path.stat().st_size, display_name)
        if path.name.endswith(LABEL_LOG_SUFFIX):
            yield LabelLog(path).to_table(display_name)
            return
        label_log_path = find_label_log(path) if apply_label_log else None
        path = _decompress_if_needed(path, display_name, read_options, get_temporary_directory)
        table = _read_file(path, display_name, read_options)
        yield LabelLog(label_log_path).apply(table) if label_log_path else table


def _read_magic_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _decompress_if_needed(
    path: Path, source: str, read_options: ReadOptions, get_temporary_directory: Callable[[], Path]
) -> Path:
    """Return the path of the content of a compressed file or zip archive, and otherwise `path`."""
    magic_bytes = _read_magic_bytes(path)
    if compression_suffix := compression.detect_compression(magic_bytes):
        return compression.decompress_file(path, compression_suffix, get_temporary_directory(), source)
    if magic_bytes.startswith(_ZIP_MAGIC):
        return compression.extract_zip_member(path, get_temporary_directory(), source, read_options.sheet) or path
    return path


def _read_file(path: Path, source: str, read_options: ReadOptions) -> Table:
    magic_bytes = _read_magic_bytes(path)
    suffix = path.suffix.lower()
    if magic_bytes.startswith((_ZIP_MAGIC, _XLS_MAGIC)):
        from stancelab.tables.excel_reader import read_workbook

        return drop_extra_headers(read_workbook(path, source, read_options))
    if magic_bytes.startswith(b"PAR1") or suffix == ".parquet":
        return dataframes.read_parquet(path, source)
    if magic_bytes.startswith((b"$FL2", b"$FL3", b"<stata_dta>")) or suffix == ".dta":
        return dataframes.read_spss_or_stata(path, source, is_stata=not magic_bytes.startswith(b"$FL"))
    return _read_text_file(path, source, read_options)


def _read_text_file(path: Path, source: str, read_options: ReadOptions) -> Table:
    suffix = path.suffix.lower()
    iterate_lines = partial(read_lines, path, detect_encoding(path, source, read_options), source)
    # A JSON document may be a single line, so the usual line length limit does not apply to it.
    first_lines = list(islice(filter(str.strip, iterate_lines(max_length=_MAX_JSON_DOCUMENT_BYTES)), 3))
    prefix = "".join(first_lines)
    is_json = _JSON_DOCUMENT_START_PATTERN.match(prefix) or json_reader.JAVASCRIPT_ASSIGNMENT.match(prefix)
    if is_json or suffix in (".jsonl", ".ndjson", ".json"):
        if len(first_lines) > 1 and _JSON_LINE_PATTERN.fullmatch(first_lines[0]):
            return json_reader.read_json_lines(iterate_lines, source, read_options)
        check_file_size(path.stat().st_size, source, "Convert it to JSON Lines.", _MAX_JSON_DOCUMENT_BYTES)
        text = "".join(iterate_lines(max_length=_MAX_JSON_DOCUMENT_BYTES))
        return json_reader.read_json_document(text, source, read_options)

    table = drop_extra_headers(read_delimited(iterate_lines, source, read_options, suffix))
    if _read_magic_bytes(path).startswith(codecs.BOM_UTF8) and has_generated_column(table.header):
        return _unescape_formulas(table)
    return table


def _unescape_formulas(table: Table) -> Table:
    def iterate_rows() -> Iterator[NumberedRow]:
        return (
            (line_number, [unescape_formula(cell) for cell in cells]) for line_number, cells in table.iterate_rows()
        )

    return Table(table.source, [unescape_formula(name) for name in table.header], iterate_rows)
