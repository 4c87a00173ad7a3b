"""The file in which a review keeps its corrections, for `data.corrections`. It has one row for each post."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from stancelab.core.labels import UNLABELLED, LabelReader, LabelSet
from stancelab.core.posts import normalize_context
from stancelab.datasets.label_conflicts import get_post_key
from stancelab.errors import StanceError, format_list
from stancelab.tables.overwrite import require_writable_path
from stancelab.tables.read_options import CONTEXT_COLUMN, ReadOptions, normalize_header
from stancelab.tables.reader import open_table
from stancelab.tables.table import serialize_cell
from stancelab.tables.writer import OutputTable, get_table_writer
from stancelab.utils.durable_files import get_file_version, hold_writer_lock, replace_durably

# As a label, it withdraws the post from training.
WITHDRAWN_LABEL = "UNKNOWN"
# The `draw` column holds the sampling method. `estimate` excludes rows with this one, which are not a random sample.
_REVIEW_SAMPLING_METHOD = "review"
_TIME_COLUMN = "corrected_at"
_COLUMNS = ("id", "target", "text", "stance", "draw", _TIME_COLUMN)
_COLUMN_BY_NORMALIZED_NAME = {normalize_header(name): name for name in (*_COLUMNS, CONTEXT_COLUMN)}
# Formats that hold nothing but the table, so that a rewrite loses nothing.
_SUPPORTED_SUFFIXES = (".csv", ".tsv", ".jsonl")

Row = dict[str, str]


def get_correction_key(row: Mapping[str, str]) -> Hashable:
    """Return a key that is equal for rows that `data.corrections` treats as the same post."""
    return *get_post_key(row.get("target", ""), row.get("text", "")), normalize_context(row.get(CONTEXT_COLUMN, ""))


class CorrectionFile:
    """The corrections in one file. Use it from one thread at a time.

    The file is replaced atomically at each change. Appending could not undo a correction: a further row with UNKNOWN
    would also withdraw the post's training label.
    """

    def __init__(self, path: Path, label_set: LabelSet) -> None:
        """Read `path` if it exists, or raise StanceError if it holds anything but corrections with these labels."""
        self.path = path
        self._label_set = label_set
        self._load()

    def _load(self) -> None:
        file_version = get_file_version(self.path)
        header = list(_COLUMNS)
        keyed_rows: list[tuple[Hashable, Row]] = []
        label_by_key: dict[Hashable, str] = {}
        if file_version and self.path.stat().st_size:
            with open_table(self.path, ReadOptions()) as table:
                file_header = [_COLUMN_BY_NORMALIZED_NAME.get(normalize_header(name), name) for name in table.header]
                self._validate_header(file_header)
                header = list(dict.fromkeys([*file_header, *_COLUMNS]))
                parse_label = LabelReader(self._label_set)
                for line_number, cells in table.iterate_rows():
                    row = dict(zip(file_header, map(serialize_cell, cells), strict=True))
                    key = get_correction_key(row)
                    keyed_rows.append((key, row))
                    if row["stance"].strip():
                        label_by_key[key] = self._get_label_name(parse_label(row["stance"]), row, line_number)
        self._header = header
        self._keyed_rows = keyed_rows
        self.label_by_key = label_by_key
        self._file_version = file_version

    def _validate_header(self, header: list[str]) -> None:
        has_unrelated_columns = _TIME_COLUMN not in header and not set(header) <= set(_COLUMNS)
        if has_unrelated_columns or len(set(header)) < len(header) or not {"target", "text", "stance"} <= set(header):
            raise StanceError(
                f"{self.path} has the columns {format_list(header)}, and not {format_list(_COLUMNS)}. "
                "Name a new file with --corrections: data.corrections takes several."
            )

    def _get_label_name(self, label_index: int | None, row: Row, line_number: int) -> str:
        if label_index is None:
            raise StanceError(
                f"{self.path}, line {line_number}: the label {row['stance'][:80]!r} is not one of the model's, "
                f"{format_list(self._label_set.names)}. Correct it, or name a new file with --corrections."
            )
        return WITHDRAWN_LABEL if label_index == UNLABELLED else self._label_set.names[label_index]

    def reload_if_changed(self) -> None:
        """Read the file again if another program has saved or removed it."""
        if get_file_version(self.path) != self._file_version:
            self._load()

    def set_label(self, post_cells: Row, label: str | None) -> None:
        """Save the label of the post with these cells, or with None remove its correction. It is on disk on return."""
        allowed_labels = [*self._label_set.names, WITHDRAWN_LABEL]
        if label is not None and label not in allowed_labels:
            raise StanceError(f"label must be one of {format_list(allowed_labels)}, got {label[:80]!r}.")
        self.reload_if_changed()
        key = get_correction_key(post_cells)
        keyed_rows = [(row_key, row) for row_key, row in self._keyed_rows if row_key != key]
        if label is not None:
            # A column that the user has added, such as a comment, keeps its cell.
            previous_row = dict(self._keyed_rows).get(key, {})
            timestamp = datetime.now(UTC).isoformat(timespec="seconds")
            review_cells = {"stance": label, "draw": _REVIEW_SAMPLING_METHOD, _TIME_COLUMN: timestamp}
            keyed_rows.append((key, previous_row | post_cells | review_cells))
        header = list(dict.fromkeys([*self._header, *post_cells]))
        table = OutputTable(
            header, ([row.get(name, "") for name in header] for _, row in keyed_rows), header.index("text")
        )
        replace_durably(self.path, lambda temporary_path: get_table_writer(self.path)(temporary_path, table))
        self._header = header
        self._keyed_rows = keyed_rows
        self._file_version = get_file_version(self.path)
        if label is None:
            self.label_by_key.pop(key, None)
        else:
            self.label_by_key[key] = label


@contextmanager
def lock_correction_file(path: Path, posts_path: Path) -> Iterator[None]:
    """Check that corrections of `posts_path` can be written to `path`, and be its only writer until the block ends."""
    if path.suffix.lower() not in _SUPPORTED_SUFFIXES:
        raise StanceError(f"--corrections must end in one of {format_list(_SUPPORTED_SUFFIXES)}, got {path}.")
    if path.exists() and posts_path.exists() and path.samefile(posts_path):
        raise StanceError(f"--corrections names the file of posts, {posts_path}. Choose another name.")
    require_writable_path(path)
    with hold_writer_lock(path):
        yield
