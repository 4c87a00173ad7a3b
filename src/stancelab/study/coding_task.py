"""One coder's work on a sample, post by post. The workbook is only read, and the labels go to its label log."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stancelab.core.labels import UNLABELLED, LabelReader
from stancelab.errors import ConflictError, NotFoundError, StanceError, format_list
from stancelab.study.annotation_reader import read_annotations
from stancelab.study.design import format_record
from stancelab.study.workbooks import read_workbook_labels, write_workbook
from stancelab.tables.label_log import LabelLog, Row, find_log_columns, get_label_log_path
from stancelab.tables.overwrite import require_writable_path
from stancelab.tables.read_options import CONTEXT_COLUMN, ReadOptions
from stancelab.tables.reader import open_table
from stancelab.tables.table import get_cell_text
from stancelab.utils.console import log, suppress_logs
from stancelab.utils.durable_files import get_file_version, hold_writer_lock
from stancelab.utils.hashing import hash_json


@dataclass(frozen=True)
class CodingPost:
    """What a coder sees of one post."""

    index: int
    # Identifies the post and the coder, so that a page left open from another task cannot label it.
    key: str
    target: str
    target_description: str
    text: str
    # What the post replies to, or "".
    context: str
    # The cells of the extra columns that `sample --show` added, by column name.
    shown_cells: dict[str, str]
    label: str | None
    notes: str


@dataclass(frozen=True)
class CodingProgress:
    """The number of posts that the coder has labelled, and the next post to label."""

    post_count: int
    labelled_count: int
    # The index of the first post without a label, or None if all have one.
    next_index: int | None


def find_workbook(directory: Path, coder: str | None) -> Path:
    """Return the workbook of `coder`, such as "1" or "coder-1". The only workbook of a sample needs no `coder`."""
    path_by_coder = {path.stem.removeprefix("coder-"): path for path in directory.glob("coder-*.xlsx")}
    if not path_by_coder:
        raise StanceError(f"{directory} is no directory with a workbook such as coder-1.xlsx. Run stancelab sample.")
    if coder is None and len(path_by_coder) == 1:
        return next(iter(path_by_coder.values()))
    if coder is None or coder.removeprefix("coder-") not in path_by_coder:
        received_clause = "" if coder is None else f", got {coder!r}"
        raise StanceError(
            f"--coder must be one of {format_list(sorted(path_by_coder))} for {directory}{received_clause}."
        )
    return path_by_coder[coder.removeprefix("coder-")]


def _read_rows(path: Path) -> list[Row]:
    """Return the workbook's own rows in the drawn order, even if someone has sorted them."""
    with open_table(path, ReadOptions(), apply_label_log=False) as table:
        column_index_by_name = find_log_columns(table)
        header = list(table.header)
        for name, index in column_index_by_name.items():
            header[index] = name
        if missing_names := {"text", "stance"} - column_index_by_name.keys():
            raise StanceError(f"{path} has no column {format_list(sorted(missing_names))}.")
        rows = [dict(zip(header, map(get_cell_text, cells), strict=True)) for _, cells in table.iterate_rows()]
    rows = [row for row in rows if row["text"].strip()]
    if not rows:
        raise StanceError(f"{path} has no posts.")
    # This refuses a damaged workbook now, and not after the coder's work.
    unlabelled_rows = [row | {"stance": ""} for row in rows]
    with suppress_logs(log):
        posts = read_annotations({str(path): unlabelled_rows}, ReadOptions(), LabelReader()).posts
    # Workbooks of 0.3.0, and posts that a model selected, have no recorded order.
    if not all(post.records for post in posts):
        return rows
    draw_index_by_sampling_record = {
        format_record(record): record.draw_index for post in posts for record in post.records
    }
    row_by_sampling_record = {row["record"].strip(): row for row in reversed(rows)}
    return [
        row_by_sampling_record[record]
        for record in sorted(row_by_sampling_record, key=lambda record: draw_index_by_sampling_record.get(record, 0))
    ]


class CodingTask:
    """The posts of one workbook, with their current labels. Its methods may be called from several threads."""

    def __init__(self, workbook_path: Path) -> None:
        """Read the workbook and its label log, or raise StanceError if either is damaged."""
        self.workbook_path = workbook_path
        self.log_path = get_label_log_path(workbook_path)
        self._lock = threading.RLock()
        self._load()

    def _get_file_versions(self) -> list[object]:
        return [get_file_version(self.workbook_path), get_file_version(self.log_path)]

    def _load(self) -> None:
        file_versions = self._get_file_versions()
        self._rows = _read_rows(self.workbook_path)
        label_set = read_workbook_labels(self.workbook_path)
        if label_set is None:
            raise StanceError(f"{self.workbook_path} has no sheet Codebook, which stancelab sample writes.")
        self.label_set = label_set
        self._parse_label = LabelReader(label_set)
        self._label_log = LabelLog(self.log_path)
        self._labels = [self._read_label(index) for index in range(len(self._rows))]
        self._file_versions = file_versions

    @contextmanager
    def _lock_current_state(self) -> Iterator[None]:
        """Exclude other threads, and first read any changes that a spreadsheet has saved."""
        with self._lock:
            if self._get_file_versions() != self._file_versions:
                self._load()
            yield

    def _get_current_row(self, index: int) -> Row:
        return self._rows[index] | self._label_log.get_logged_cells(self._rows[index])

    def _read_label(self, index: int) -> str | None:
        """Return the post's label. A cell that is no label counts as blank, so the coder is asked again."""
        label_index = self._parse_label(self._get_current_row(index)["stance"])
        if label_index is None or label_index == UNLABELLED:
            return None
        return self.label_set.names[label_index]

    def get_progress(self) -> CodingProgress:
        """Return the counts, and the post to code next."""
        with self._lock_current_state():
            unlabelled_count = self._labels.count(None)
            next_index = self._labels.index(None) if unlabelled_count else None
            return CodingProgress(len(self._labels), len(self._labels) - unlabelled_count, next_index)

    def get_post(self, index: int) -> CodingPost:
        """Return the post at `index` in the drawn order, or raise NotFoundError."""
        with self._lock_current_state():
            if not 0 <= index < len(self._rows):
                raise NotFoundError(f"index must be between 0 and {len(self._rows) - 1}, got {index}.")
            row = self._get_current_row(index)
            names = list(row)
            shown_names = names[names.index("text") + 1 : names.index("stance")]
            target = row.get("target", "")
            return CodingPost(
                index=index,
                key=hash_json([str(self.workbook_path.resolve()), row.get("id"), target, row["text"]])[:32],
                target=target,
                target_description=self.label_set.descriptions.get(target, ""),
                text=row["text"],
                context=row.get(CONTEXT_COLUMN, ""),
                shown_cells={name.removeprefix("shown: "): row[name] for name in shown_names if row[name]},
                label=self._labels[index],
                notes=row.get("notes", ""),
            )

    def set_label(
        self, index: int, key: str, label: str | None, previous_label: str | None, notes: str | None = None
    ) -> CodingPost:
        """Save a post's label, and return the post once the label is on disk.

        Args:
            index: The post's position in the drawn order.
            key: The `key` of the post that the coder saw.
            label: One of the codebook's labels, or None to remove the label.
            previous_label: The label that the coder saw.
            notes: The post's notes, or None to keep them.

        Raises:
            ConflictError: The post or its label is not what the coder saw, or an earlier post has no label.
            StanceError: `label` is not in the codebook.
        """
        with self._lock_current_state():
            post = self.get_post(index)
            if label is not None and label not in self.label_set.names:
                raise StanceError(f"label must be one of {format_list(self.label_set.names)}, got {label[:80]!r}.")
            if key != post.key:
                raise ConflictError("The page showed a post of another workbook, so nothing was saved.")
            if post.label not in (previous_label, label):
                raise ConflictError(
                    f"Post {index + 1} was changed elsewhere, to {post.label or 'no label'}, so nothing was saved."
                )
            # A coder who picks posts leaves a sample that is not random.
            if label and not post.label and (next_index := self._labels.index(None)) < index:
                raise ConflictError(f"Post {next_index + 1} has no label yet. Posts are coded in the drawn order.")
            cells = {"stance": label or "", "notes": post.notes if notes is None else notes}
            self._label_log.append(self._rows[index], cells)
            self._labels[index] = label
            self._file_versions[1] = get_file_version(self.log_path)
            return self.get_post(index)

    def export_workbook(self, path: Path) -> None:
        """Write a copy of the workbook with the labels and notes filled in."""
        with self._lock_current_state():
            rows = [self._get_current_row(index) for index in range(len(self._rows))]
        write_workbook(path, [row | {"notes": row.get("notes", "")} for row in rows], self.label_set)


@contextmanager
def open_coding_task(directory: Path, coder: str | None) -> Iterator[CodingTask]:
    """Open the task of `coder` in a directory that `sample` wrote, as the only writer of its label log."""
    workbook_path = find_workbook(directory, coder)
    require_writable_path(get_label_log_path(workbook_path))
    with hold_writer_lock(get_label_log_path(workbook_path)):
        yield CodingTask(workbook_path)
