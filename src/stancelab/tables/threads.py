"""Reads the context of replies: from a column that holds it, or from parent IDs that refer to rows of the table."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from stancelab.core.posts import build_thread_context, clean_text
from stancelab.errors import StanceError
from stancelab.tables.columns import Column, Columns
from stancelab.tables.table import validate_post_text
from stancelab.utils.console import log

# Reddit writes a parent as `t1_ID` or `t3_ID`. A data frame writes `ID.0` in a column that has a missing value.
_ID_AFFIXES_PATTERN = re.compile(r"^t[13]_|\.0$")
# The values that exports give as the parent of a root. They count as IDs only if a row has that ID.
_NO_PARENT_VALUES = frozenset(["0", "-1", "-", "na", "n/a", "nan", "nil", "none", "null", "root", "false", "\\n"])
_MAX_REPORTED_CYCLE_LENGTH = 6


def _read_id(column: Column, cells: Sequence[Any]) -> str:
    return _ID_AFFIXES_PATTERN.sub("", column.get_normalized_text(cells))


def find_root_ids(parent_by_id: Mapping[str, str], source: str) -> dict[str, str]:
    """Map each ID to the ID of its thread's root, which need not be a key of `parent_by_id`, in linear time.

    Raises:
        StanceError: A post is its own ancestor.
    """
    root_by_id: dict[str, str] = {}
    for first_id in parent_by_id:
        # An insertion-ordered set.
        visited_ids: dict[str, None] = {}
        post_id = first_id
        while post_id not in root_by_id and parent_by_id.get(post_id):
            if post_id in visited_ids:
                raise _create_cycle_error(list(visited_ids), post_id, source)
            visited_ids[post_id] = None
            post_id = parent_by_id[post_id]
        root_id = root_by_id.setdefault(post_id, post_id)
        root_by_id.update(dict.fromkeys(visited_ids, root_id))
    return root_by_id


def _create_cycle_error(visited_ids: list[str], repeated_id: str, source: str) -> StanceError:
    cycle = [repr(post_id[:40]) for post_id in visited_ids[visited_ids.index(repeated_id) :]]
    if len(cycle) > _MAX_REPORTED_CYCLE_LENGTH:
        cycle[_MAX_REPORTED_CYCLE_LENGTH:] = ["..."]
    return StanceError(
        f"{source}: the parent IDs form a cycle, {' -> '.join([*cycle, cycle[0]])}. "
        "Leave the parent empty for the first post of a thread."
    )


class Threads:
    """The reply trees of a table that has an ID column and a parent column. It keeps only the parents' texts."""

    def __init__(self, columns: Columns) -> None:
        self._table = columns.table
        self._text_column = columns.require_column("text")
        self._parent_column = columns.require_column("parent")
        id_column = columns.find_column("id")
        if id_column is None:
            raise columns.create_missing_column_error("id", f"The column {self._parent_column.name!r} refers to it. ")
        self._id_column = id_column
        parent_by_id, self._parent_ids = self._read_parent_ids()
        self._root_by_id = find_root_ids(parent_by_id, self._table.source)
        self._text_by_id = self._read_parent_texts()
        if self._parent_ids and not self._text_by_id:
            log.warning(
                "%s: no value of the parent column %r, such as %r, occurs in the ID column %r.",
                self._table.source,
                self._parent_column.name,
                min(self._parent_ids)[:40],
                id_column.name,
            )

    def _read_parent_ids(self) -> tuple[dict[str, str], set[str]]:
        """Return the parent of each ID, and the set of all parents, including those of rows without an ID."""
        parent_by_id: dict[str, str] = {}
        parent_ids = set()
        for _, cells in self._table.iterate_rows():
            post_id = _read_id(self._id_column, cells)
            parent_id = _read_id(self._parent_column, cells)
            parent_ids.add(parent_id)
            if post_id and not parent_by_id.get(post_id):
                parent_by_id[post_id] = parent_id
        no_parent_values = {value for value in parent_ids if value.lower() in _NO_PARENT_VALUES} - parent_by_id.keys()
        for post_id, parent_id in parent_by_id.items():
            if parent_id in no_parent_values:
                parent_by_id[post_id] = ""
        return parent_by_id, parent_ids - no_parent_values - {""}

    def _read_parent_texts(self) -> dict[str, str]:
        """Return the cleaned text of each row that is a parent. An ID may repeat, such as once for each target."""
        text_by_id: dict[str, str] = {}
        source = self._table.source
        for line_number, cells in self._table.iterate_rows():
            post_id = _read_id(self._id_column, cells)
            if post_id not in self._parent_ids:
                continue
            text = clean_text(validate_post_text(self._text_column.get_value(cells), source, line_number))
            earlier_text = text_by_id.get(post_id)
            if text and earlier_text and text != earlier_text:
                raise StanceError(
                    f"{source}, line {line_number}: the ID {post_id[:40]!r} is a parent, and an earlier row has that "
                    "ID with another text. Remove one of the rows. If a spreadsheet rounded the IDs, export them again."
                )
            text_by_id[post_id] = earlier_text or text
        return text_by_id

    def get_context(self, cells: Sequence[Any]) -> str:
        """Return the context of the row `cells`, or "" if it is a root or its parent is missing or deleted."""
        parent_id = _read_id(self._parent_column, cells)
        parent_text = self._text_by_id.get(parent_id)
        if not parent_text:
            return ""
        root_id = self._root_by_id[parent_id]
        return build_thread_context("" if root_id == parent_id else self._text_by_id.get(root_id, ""), parent_text)

    def get_root_id(self, cells: Sequence[Any]) -> str:
        """Return the ID that identifies the thread of the row `cells`, or "" if it has neither an ID nor a parent."""
        parent_id = _read_id(self._parent_column, cells)
        post_id = parent_id if parent_id in self._parent_ids else _read_id(self._id_column, cells)
        return self._root_by_id.get(post_id, post_id)


class ContextReader:
    """The reader of each row's context. If a table has both columns, the parent IDs fill the empty context cells."""

    def __init__(self, columns: Columns) -> None:
        self._source = columns.table.source
        self._context_column = columns.find_column("context")
        self.threads = Threads(columns) if columns.find_column("parent") else None

    def get_context(self, cells: Sequence[Any], line_number: int = 0) -> str:
        """Return the context of the row `cells`, or "" if it has none."""
        context = ""
        if self._context_column:
            context = validate_post_text(self._context_column.get_value(cells), self._source, line_number)
        if self.threads and not context.strip():
            return self.threads.get_context(cells)
        return context


def get_context_reader(columns: Columns) -> ContextReader | None:
    """Return the reader of a table's contexts, or None if it has none. The threads are read once for each table."""
    if columns.context_reader is None and columns.has_context():
        columns.context_reader = ContextReader(columns)
    context_reader: ContextReader | None = columns.context_reader
    return context_reader
