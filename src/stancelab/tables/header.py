"""Finds the header among a file's first rows, and removes additional header rows from the data."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from stancelab.tables.read_options import ReadOptions, normalize_header
from stancelab.tables.table import NumberedRow, Table, get_cell_text, is_blank
from stancelab.utils.console import log

HEADER_SEARCH_ROWS = 50
# Cells below the header start with these in exports from Qualtrics and SurveyMonkey, respectively.
_SURVEY_HEADER_PREFIXES = ('{"ImportId"', "Open-Ended Response")
# Qualtrics's row of questions repeats these column names.
_QUALTRICS_COLUMN_NAMES = {"startdate", "enddate", "recordeddate", "responseid"}


class HeaderMatch(NamedTuple):
    """The best candidate for a table's header row."""

    # From `ReadOptions.score_header`. 0 means that no row is a header.
    score: int
    row_index: int


def find_header(rows: Sequence[Sequence[object]], read_options: ReadOptions) -> HeaderMatch:
    """Return the score and index of the first of `rows` that has the highest header score."""
    best_match = HeaderMatch(score=0, row_index=0)
    max_previous_cell_count = 0
    for row_index, row in enumerate(rows):
        score = read_options.score_header(row)
        cell_count = sum(not is_blank([cell]) for cell in row)
        # A single match, such as "post" or "comment", is a data value unless all previous rows are short like titles.
        if score > best_match.score and (score > 1 or max_previous_cell_count < max(2, cell_count)):
            best_match = HeaderMatch(score, row_index)
        max_previous_cell_count = max(max_previous_cell_count, cell_count)
    return best_match


def create_numbered_header(column_count: int, source: str) -> list[str]:
    """Return the column numbers from 1 as the header of a file that has none."""
    log.info("%s is read as having no header", source)
    return [str(column_number) for column_number in range(1, column_count + 1)]


def drop_extra_headers(table: Table) -> Table:
    """Return `table` without a survey's second and third header rows, or the repeated headers of concatenated files."""
    header = table.header
    normalized_names = [normalize_header(name) for name in header]

    def is_survey_header(cells: list[object]) -> bool:
        repeated_names = {
            name for cell, name in zip(cells, normalized_names, strict=True) if normalize_header(cell) == name
        }
        if repeated_names & _QUALTRICS_COLUMN_NAMES:
            return True
        return any(get_cell_text(cell).startswith(_SURVEY_HEADER_PREFIXES) for cell in cells)

    skipped_row_count = 0
    for row_number, (_, cells) in enumerate(list(islice(table.iterate_rows(), 2)), 1):
        if is_survey_header(cells):
            skipped_row_count = row_number
    if skipped_row_count:
        log.info("%s: %d more header row(s) skipped", table.source, skipped_row_count)
    header_with_bom = ["\ufeff" + header[0], *header[1:]]

    def iterate_data_rows() -> Iterator[NumberedRow]:
        rows = islice(table.iterate_rows(), skipped_row_count, None)
        # In a single column, a row that equals the header may be a post whose text is "text".
        if len(header) == 1:
            return rows
        return (row for row in rows if row[1] != header and row[1] != header_with_bom)

    return Table(table.source, header, iterate_data_rows, table.schema, table.class_names)
