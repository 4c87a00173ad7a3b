"""Reads CSV, TSV and plain text, and detects their separator, header row and quoting."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from stancelab.core.labels import PREDICTION_COLUMN
from stancelab.errors import StanceError
from stancelab.tables.header import HEADER_SEARCH_ROWS, HeaderMatch, create_numbered_header, find_header
from stancelab.tables.markup import reject_markup
from stancelab.tables.read_options import ReadOptions, create_missing_header_error, find_alias_columns
from stancelab.tables.table import MAX_LINE_CHARACTERS, NumberedRow, Table, is_blank, validate_rows
from stancelab.utils.console import log

# Each call returns a new iterator: over all lines of a file, or over the numbered lines below its header.
LineIteratorFactory = Callable[[], Iterator[str]]
BodyIteratorFactory = Callable[[], Iterator[tuple[int, str]]]

_SEPARATORS = "\t,;|"
# A control character that texts do not contain, so that each line is one cell.
_SINGLE_COLUMN_SEPARATOR = "\x1f"
_QUOTED_CELL_PATTERN = re.compile(r'"((?:[^"]|"")*+)"')
# R adds .1, .2 and so on to the number of a repeated row.
_R_ROW_NAME_PATTERN = re.compile(r"\d+(?:\.\d+)?")


@contextmanager
def allow_long_fields() -> Iterator[None]:
    """Set the csv module's field size limit to `MAX_LINE_CHARACTERS`. The limit is process-wide, so it is restored."""
    previous_limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def read_delimited(iterate_lines: LineIteratorFactory, source: str, read_options: ReadOptions, suffix: str) -> Table:
    """Return a delimited or plain text file as a table.

    Raises:
        StanceError: The file is empty, is markup or code, has no header, or has ambiguous quoting.
    """
    non_blank_lines = ((line_number, line) for line_number, line in enumerate(iterate_lines(), 1) if line.strip())
    sample_lines = list(islice(non_blank_lines, HEADER_SEARCH_ROWS))
    if not sample_lines:
        raise create_missing_header_error(source, [], read_options)
    rows_by_separator = {
        separator: [_split_line(line, separator) for _, line in sample_lines] for separator in _SEPARATORS
    }
    separator, header_match = _detect_separator(rows_by_separator, read_options)
    if (not header_match.score or header_match.row_index > 0) and not read_options.selects_text_column_by_position:
        reject_markup([line for _, line in sample_lines], source, suffix)
    header_line_number, header_text = sample_lines[header_match.row_index]
    if r_table := _read_r_table(iterate_lines, header_line_number, header_text, source, read_options):
        return r_table
    may_be_plain_text = suffix not in (".csv", ".tsv") and "text" not in read_options.columns
    if may_be_plain_text and _is_plain_text(rows_by_separator, separator, header_match):
        log.info("%s has no header, so each line is read as a post", source)
        return Table(source, ["text"], lambda: _iterate_plain_text_rows(iterate_lines()))

    if header_match.score:
        # A quoted column name may span several lines.
        header_lines = islice(iterate_lines(), header_line_number - 1, header_line_number + HEADER_SEARCH_ROWS)
        reader = csv.reader(header_lines, delimiter=separator)
        header = next(reader)
        skipped_line_count = header_line_number + reader.line_num - 1
        is_header_quoted = '"' in header_text
    elif read_options.selects_text_column_by_position:
        separator = max(_SEPARATORS, key=lambda candidate: _count_consistent_rows(rows_by_separator[candidate]))
        sample_rows = rows_by_separator[separator]
        header = create_numbered_header(len(sample_rows[0]) if _count_consistent_rows(sample_rows) else 1, source)
        skipped_line_count = 0
        is_header_quoted = False
    else:
        raise create_missing_header_error(source, chain(*rows_by_separator.values()), read_options)
    iterate_body = partial(_skip_lines, iterate_lines, skipped_line_count)
    return _read_body(iterate_body, header, separator, is_header_quoted, suffix == ".csv", source)


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator))


def _skip_lines(iterate_lines: LineIteratorFactory, line_count: int) -> Iterator[tuple[int, str]]:
    """Return the numbered lines after the first `line_count`."""
    return islice(enumerate(iterate_lines(), 1), line_count, None)


def _detect_separator(
    rows_by_separator: dict[str, list[list[str]]], read_options: ReadOptions
) -> tuple[str, HeaderMatch]:
    """Return the separator whose header has the highest score, and then the most columns, with that header's match."""
    match_by_separator = {separator: find_header(rows, read_options) for separator, rows in rows_by_separator.items()}

    def get_sort_key(separator: str) -> tuple[int, int]:
        header_match = match_by_separator[separator]
        return header_match.score, len(rows_by_separator[separator][header_match.row_index])

    best_separator = max(_SEPARATORS, key=get_sort_key)
    return best_separator, match_by_separator[best_separator]


def _read_body(
    iterate_body: BodyIteratorFactory,
    header: list[str],
    separator: str,
    is_header_quoted: bool,
    is_csv: bool,
    source: str,
) -> Table:
    """Return the table of the lines below `header`, parsed with or without quoting as the file requires."""
    column_count = len(header)
    if column_count == 1:
        separator = _SINGLE_COLUMN_SEPARATOR  # A comma or a tab then belongs to the text.
    # A TSV that `predict` wrote always uses quoting.
    is_quoting_ambiguous = column_count == 1 or (separator == "\t" and PREDICTION_COLUMN not in header)
    if not is_quoting_ambiguous:
        skip_initial_space = all(name.startswith(" ") for name in header[1:])
        if skip_initial_space:
            header = [name.strip() for name in header]
        parse_rows = partial(_parse_quoted_rows, iterate_body, separator, source, skip_initial_space)
    elif _detect_quoting(iterate_body, separator, column_count, is_header_quoted, is_csv, source):
        parse_rows = partial(_parse_quoted_rows, iterate_body, separator, source, tsv_column_count=column_count)
    else:
        parse_rows = partial(_parse_unquoted_rows, iterate_body, separator)
    return Table(source, header, lambda: validate_rows(parse_rows(), column_count, source))


def _read_r_table(
    iterate_lines: LineIteratorFactory,
    header_line_number: int,
    header_text: str,
    source: str,
    read_options: ReadOptions,
) -> Table | None:
    """Return the table if R's write.table wrote it in a way that no other program does, and otherwise None.

    By default R separates cells with spaces, escapes a quote with a backslash, and starts each row with a row name
    that has no cell in the header. That column gets an empty name, as R's write.csv gives it.
    """
    is_quoted = header_text.startswith('"')
    iterate_body = partial(_skip_lines, iterate_lines, header_line_number)

    def iterate_body_with_csv_escapes() -> Iterator[tuple[int, str]]:
        return ((line_number, line.replace('\\"', '""')) for line_number, line in iterate_body())

    def parse_rows(separator: str) -> Iterator[NumberedRow]:
        if is_quoted:
            return _parse_quoted_rows(iterate_body_with_csv_escapes, separator, source)
        return _parse_unquoted_rows(iterate_body, separator)

    def iterate_rows(separator: str, column_count: int) -> Iterator[NumberedRow]:
        return validate_rows(parse_rows(separator), column_count, source)

    # Without quotes, any separator but a tab may occur inside a text.
    separators = "\t,; " if is_quoted else "\t"
    for separator in separators:
        header = _split_line(header_text, separator)
        if (is_quoted and '"' in "".join(header)) or not read_options.score_header(header):
            continue
        try:
            first_rows = [
                cells for _, cells in islice(parse_rows(separator), HEADER_SEARCH_ROWS) if not is_blank(cells)
            ]
        except StanceError:
            continue
        if _has_row_names(header, first_rows):
            header = ["", *header]
        elif separator != " " or len(header) == 1:
            continue
        return Table(source, header, partial(iterate_rows, separator, len(header)))
    return None


def _has_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """Return whether every row starts with a row number that `header` has no cell for."""
    if not all(len(cells) == len(header) + 1 and _R_ROW_NAME_PATTERN.fullmatch(cells[0]) for cells in rows):
        return False
    # The numbers may be the first column's values, with a trailing separator or an unnamed cell ending each row.
    if any(find_alias_columns("id", header[:1])) and any(" " in cells[1] for cells in rows):
        return False
    last_named_index = max(index for index, name in enumerate(header) if name.strip())
    return not is_blank(cells[last_named_index + 1] for cells in rows)


def _count_consistent_rows(rows: list[list[str]]) -> int:
    """Return how many `rows` have as many cells as the first, or 0 if the first has only one."""
    return sum(len(row) == len(rows[0]) > 1 for row in rows)


def _is_plain_text(rows_by_separator: dict[str, list[list[str]]], separator: str, header_match: HeaderMatch) -> bool:
    """Return whether each line is one post: there is no credible header, and no constant number of tabs per line."""
    if header_match.score > 1:
        return False
    if header_match.score == 1:
        header = rows_by_separator[separator][header_match.row_index]
        if len(header) == 1:
            return header_match.row_index > 0
        # A sentence has a space after a comma, and a header does not.
        return any(name.startswith(" ") for name in header)
    tab_separated_rows = rows_by_separator["\t"]
    cell_counts = {len(row) for row in tab_separated_rows}
    return len(cell_counts) > 1 or cell_counts == {1} or len(tab_separated_rows) == 1


def _iterate_plain_text_rows(lines: Iterator[str]) -> Iterator[NumberedRow]:
    """Yield a row for each line. Blank lines between posts are kept, so that output rows align with input lines."""
    previous_line_number = 0
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            for blank_line_number in range(previous_line_number + 1, line_number):
                yield blank_line_number, [""]
            yield line_number, [line.rstrip("\r\n")]
            previous_line_number = line_number


def _parse_quoted_rows(
    iterate_body: BodyIteratorFactory,
    separator: str,
    source: str,
    skip_initial_space: bool = False,
    tsv_column_count: int = 0,
) -> Iterator[NumberedRow]:
    """Yield rows parsed with CSV quoting, each numbered by its first line.

    With `tsv_column_count`, a multi-line row is an error if each of its lines has that many cells by itself.
    """
    row_lines: list[tuple[int, str]] = []

    def iterate_and_buffer_lines() -> Iterator[str]:
        for numbered_line in iterate_body():
            row_lines.append(numbered_line)
            yield numbered_line[1]

    try:
        for cells in csv.reader(
            iterate_and_buffer_lines(), delimiter=separator, strict=True, skipinitialspace=skip_initial_space
        ):
            is_multiline_tsv_row = tsv_column_count > 1 and len(row_lines) > 1
            if is_multiline_tsv_row and all(line.count("\t") == tsv_column_count - 1 for _, line in row_lines):
                raise csv.Error("the quoted cell would include the following rows")
            yield row_lines[0][0], cells
            row_lines.clear()
    except csv.Error as error:
        raise StanceError(
            f'{source}, line {row_lines[0][0]}: a cell opens with " and has no valid closing quote ({error}).'
        ) from error


def _parse_unquoted_rows(iterate_body: BodyIteratorFactory, separator: str) -> Iterator[NumberedRow]:
    """Return a row for each non-blank line, in which quotes are ordinary characters."""
    return ((line_number, line.rstrip("\r\n").split(separator)) for line_number, line in iterate_body() if line.strip())


@dataclass
class _QuotingEvidence:
    """The result of scanning a file with each line as a row, and quotes as ordinary characters."""

    # The first line whose cell count differs from the header's.
    first_ragged_line_number: int | None = None
    # Whether every cell that starts with a quote also ends with one.
    all_quotes_closed: bool = True
    # Whether every such cell is empty, or contains a character that requires quoting.
    all_quotes_required: bool = True


def _collect_quoting_evidence(iterate_body: BodyIteratorFactory, separator: str, column_count: int) -> _QuotingEvidence:
    evidence = _QuotingEvidence()
    for line_number, cells in _parse_unquoted_rows(iterate_body, separator):
        if len(cells) != column_count and evidence.first_ragged_line_number is None:
            unexpected_cells = cells if len(cells) < column_count else cells[column_count:]
            if not is_blank(unexpected_cells):
                evidence.first_ragged_line_number = line_number
        for cell in cells:
            if cell.startswith('"'):
                match = _QUOTED_CELL_PATTERN.fullmatch(cell)
                evidence.all_quotes_closed &= match is not None
                evidence.all_quotes_required &= match is not None and _requires_quotes(match[1])
    return evidence


def _requires_quotes(content: str) -> bool:
    return not content or any(character in content for character in '",;')


def _detect_quoting(
    iterate_body: BodyIteratorFactory,
    separator: str,
    column_count: int,
    is_header_quoted: bool,
    is_csv: bool,
    source: str,
) -> bool:
    """Return whether the quotes in a TSV or a single column are CSV syntax, and not text. It scans the whole file.

    1. If every quoted cell closes on its line, they are syntax if a CSV writer would have produced them: it quotes
       either every text, header included, or only those that require it.
    2. Otherwise, if every line has `column_count` cells, they are text.
    3. Otherwise the interpretation that parses more lines is used. If it fails too, its error names the line.
    """
    evidence = _collect_quoting_evidence(iterate_body, separator, column_count)
    if evidence.all_quotes_closed:
        return is_header_quoted or evidence.all_quotes_required or (column_count == 1 and is_csv)
    ragged_line_number = evidence.first_ragged_line_number
    if ragged_line_number is None and column_count > 1:
        return False
    last_valid_line_number = 0
    try:
        rows = _parse_quoted_rows(iterate_body, separator, source, tsv_column_count=column_count)
        for line_number, _ in validate_rows(rows, column_count, source):
            last_valid_line_number = line_number
    except StanceError:
        return ragged_line_number is not None and last_valid_line_number >= ragged_line_number
    if column_count == 1 and not is_csv:
        raise StanceError(
            f"{source} has quotes that open on one line and close on another. If they enclose one post, name "
            "the file .csv. If each line is a post, remove the header and name it .txt."
        )
    return True
