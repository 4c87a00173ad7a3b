"""The label log: an append-only JSON Lines file beside a workbook, which the reader applies to that workbook.

Each line is a whole row of the workbook, so the log can also be read alone. A post's last line wins.
"""

import json
import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from stancelab.errors import StanceError
from stancelab.tables.read_options import find_columns_by_name
from stancelab.tables.table import NumberedRow, Table, get_cell_text
from stancelab.utils.console import log
from stancelab.utils.durable_files import append_durably

LABEL_LOG_SUFFIX = ".label-log.jsonl"
EDITABLE_COLUMNS = ("stance", "notes")
_IDENTIFYING_COLUMNS = ("id", "target", "text")

Row = dict[str, str]


@dataclass(frozen=True)
class _Entry:
    """One line of the log."""

    row: Row
    # The workbook's values of `EDITABLE_COLUMNS` when the entry was written. The field names are stored keys.
    replaces: Row
    time: str

    def __post_init__(self) -> None:
        if not all(isinstance(cell, str) for cell in (*self.row.values(), *self.replaces.values())):
            raise TypeError("Every cell must be a string.")


def get_label_log_path(workbook_path: Path) -> Path:
    """Return the path of a workbook's label log, which need not exist."""
    return workbook_path.with_name(workbook_path.stem + LABEL_LOG_SUFFIX)


def find_label_log(path: Path) -> Path | None:
    """Return the label log of `path`, if that is a workbook and has one."""
    if path.suffix.lower() == ".xlsx" and get_label_log_path(path).is_file():
        return get_label_log_path(path)
    return None


def _get_post_key(row: Mapping[str, str]) -> Hashable:
    return tuple(row.get(name, "") for name in _IDENTIFYING_COLUMNS)


class LabelLog:
    """The last entry of each post in one log."""

    def __init__(self, path: Path) -> None:
        """Read a log. A missing file is an empty log.

        Raises:
            StanceError: A line was edited, and is no entry.
        """
        self.path = path
        self._entries_by_post: dict[Hashable, _Entry] = {}
        self._entries_by_sampling_record: dict[str, _Entry] = {}
        # The byte offset of a last line that an interrupted write truncated. Its label was never acknowledged.
        self._truncated_line_offset: int | None = None
        content = path.read_bytes() if path.exists() else b""
        lines = content.split(b"\n")
        self._needs_line_break = False
        for line_number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            is_unterminated = line_number == len(lines)
            try:
                self._add_entry(_Entry(**json.loads(line)))
                self._needs_line_break = is_unterminated
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                if not is_unterminated:
                    raise StanceError(f"{path}, line {line_number}: not an entry of a label log.") from error
                self._truncated_line_offset = len(content) - len(line)

    def _add_entry(self, entry: _Entry) -> None:
        self._entries_by_post[_get_post_key(entry.row)] = entry
        if sampling_record := entry.row.get("record"):
            self._entries_by_sampling_record[sampling_record] = entry

    def _find_entry(self, workbook_row: Row) -> _Entry | None:
        if sampling_record := workbook_row.get("record"):
            return self._entries_by_sampling_record.get(sampling_record)
        return self._entries_by_post.get(_get_post_key(workbook_row))

    def append(self, workbook_row: Row, cells: Row) -> None:
        """Record new `cells` of `EDITABLE_COLUMNS` for a row as the workbook has it. They are on disk on return."""
        entry = _Entry(
            row=workbook_row | cells,
            replaces={name: workbook_row.get(name, "") for name in EDITABLE_COLUMNS},
            time=datetime.now(UTC).isoformat(timespec="seconds"),
        )
        line = json.dumps(asdict(entry), ensure_ascii=False) + "\n"
        if self._needs_line_break:
            line = "\n" + line
        if self._truncated_line_offset is not None:
            os.truncate(self.path, self._truncated_line_offset)
            self._truncated_line_offset = None
        append_durably(self.path, line.encode())
        self._needs_line_break = False
        self._add_entry(entry)

    def get_logged_cells(self, workbook_row: Row) -> Row:
        """Return the cells that override those of `workbook_row`. A cell edited after its entry is not overridden."""
        entry = self._find_entry(workbook_row)
        if entry is None:
            return {}
        unedited_names = [name for name, cell in entry.replaces.items() if workbook_row.get(name, "") == cell]
        return {name: entry.row.get(name, "") for name in unedited_names}

    def to_table(self, source: str) -> Table:
        """Return the logged rows, without the workbook."""
        rows = [entry.row for entry in self._entries_by_post.values()]
        if not rows:
            raise StanceError(f"{source} is empty.")
        header = list({name: None for row in rows for name in row})
        return Table(source, header, lambda: enumerate(([row.get(name, "") for name in header] for row in rows), 1))

    def apply(self, table: Table) -> Table:
        """Return the workbook's `table` with the logged cells filled in."""
        column_index_by_name = find_log_columns(table)
        if "stance" not in column_index_by_name:
            log.warning("%s has no column stance, so the labels in %s are not read.", table.source, self.path)
            return table

        def read_rows() -> Iterator[tuple[NumberedRow, Row]]:
            for line_number, cells in table.iterate_rows():
                yield (
                    (line_number, cells),
                    {name: get_cell_text(cells[index]) for name, index in column_index_by_name.items()},
                )

        def fill_rows() -> Iterator[NumberedRow]:
            for (line_number, cells), row in read_rows():
                logged_cells = {
                    column_index_by_name.get(name): cell for name, cell in self.get_logged_cells(row).items()
                }
                yield line_number, [logged_cells.get(index, cell) for index, cell in enumerate(cells)]

        matched_keys = {_get_post_key(entry.row) for _, row in read_rows() if (entry := self._find_entry(row))}
        log.info("%s: %s rows are filled in from %s", table.source, f"{len(matched_keys):,}", self.path.name)
        if unmatched_count := len(self._entries_by_post) - len(matched_keys):
            log.warning("%s posts of %s are not in %s, and are left out.", unmatched_count, self.path, table.source)
        return replace(table, iterate_rows=fill_rows)


def find_log_columns(table: Table) -> dict[str, int]:
    """Return the index of each column that a log matches or fills in, by the name that `sample` gave it."""
    names = (*_IDENTIFYING_COLUMNS, "record", *EDITABLE_COLUMNS)
    return {name: indices[0] for name in names if (indices := find_columns_by_name(name, table.header))}
