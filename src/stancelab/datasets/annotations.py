"""Reads a table's rows as posts, and combines the labels of several coders by majority vote."""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from stancelab.core.labels import PREDICTION_COLUMN, UNLABELLED, LabelReader, normalize_label, quote_label
from stancelab.core.posts import (
    GROUP_SEPARATOR,
    Posts,
    group_indices_by_value,
    normalize_context,
    normalize_for_comparison,
    normalize_target,
)
from stancelab.core.text_repair import repair_text
from stancelab.errors import StanceError, format_list
from stancelab.tables.columns import Column, Columns
from stancelab.tables.read_options import format_column_option_advice
from stancelab.tables.table import get_cell_text, is_blank, is_nested, validate_post_text
from stancelab.tables.threads import get_context_reader

# By reason, the number of rows that were skipped, moved or merged. The keys are stored in metrics.json.
RowCounts = Counter[str]

# Above these limits, a column probably contains no labels, so an error does not suggest its values as labels.
_MAX_SUGGESTED_LABEL_COUNT = 20
_MAX_SUGGESTED_LABEL_CHARACTERS = 80


class MissingTargetError(StanceError):
    """The table has no target column, and the options give no target."""


def get_cell_labels(cell: Any) -> list[str]:
    """Return the labels in a cell as text: one, or several if an annotation tool wrote a list."""
    values = cell if is_nested(cell) and not isinstance(cell, dict) else [cell]
    return [get_cell_text(value).strip() for value in values]


class LabelCellParser:
    """A converter from label cells to label indices, which parses each distinct value once.

    A value that is one of `missing_values`, and is not a label, counts as blank.
    """

    def __init__(self, label_reader: LabelReader, missing_values: Collection[str] = ()) -> None:
        self.label_reader = label_reader
        self._missing_values = missing_values
        # In order of first appearance. None marks an unknown label.
        self.label_by_value: dict[str, int | None] = {}

    def parse_value(self, value: str) -> int | None:
        """Return the label index of one value of a cell, UNLABELLED for a blank, or None if it is unknown."""
        if value not in self.label_by_value:
            label = self.label_reader(value)
            is_missing = label is None and normalize_label(value) in self._missing_values
            self.label_by_value[value] = UNLABELLED if is_missing else label
        return self.label_by_value[value]

    def require_label(self, value: str, location: str, advice: str) -> int:
        """Return what `parse_value` does, or raise `StanceError` with the choices and `advice` for an unknown label."""
        label = self.parse_value(value)
        if label is None:
            choices = format_list(self.label_reader.labels.names)
            raise StanceError(f"{location}: unknown label {value[:40]!r}. Choices: {choices}{advice}")
        return label


def get_majority_label(votes: Sequence[int]) -> int:
    """Return the label with the most `votes`, or UNLABELLED if there are none or they are tied."""
    if len(votes) == 1:
        return votes[0]
    top_counts = Counter(votes).most_common(2)
    is_tie = len(top_counts) == 2 and top_counts[0][1] == top_counts[1][1]
    return UNLABELLED if is_tie or not top_counts else top_counts[0][0]


def _resolve_target_column(columns: Columns, require_target: bool) -> Column | None:
    """Return the column to read targets from, or None.

    An explicit target fills the blank cells of a detected column. If there are none, it replaces the column.
    """
    column = columns.find_column("target")
    explicit_target = columns.read_options.target
    if column is None and not explicit_target and require_target:
        advice = (
            "If it has a label column for each target, list the targets in data.targets. "
            "If all its posts are about one target, set data.target=NAME. "
        )
        raise MissingTargetError(str(columns.create_missing_column_error("target", advice)))
    if column is None or not explicit_target or "target" in columns.read_options.columns:
        return column
    target_keys = {
        normalize_target(repair_text(column.get_normalized_text(cells)))
        for _, cells in columns.table.iterate_rows()
        if not is_blank(cells)
    }
    if "" in target_keys:
        return column
    if normalize_target(explicit_target) in target_keys and len(target_keys) > 1:
        raise StanceError(
            f"{columns.table.source} has other targets than {explicit_target!r} in its column {column.name!r}. "
            "To use every target, omit data.target. "
            "To use only that target's rows, set data.train_targets and data.test_targets instead."
        )
    columns.ignore_role("target")
    return None


def read_votes(
    columns: Columns, label_reader: LabelReader | None, require_target: bool = True
) -> tuple[Posts, list[list[int]]]:
    """Return a post for each row, and the label indices in each row. With `label_reader=None`, labels are ignored.

    Raises:
        StanceError: A required column is missing, a label is unknown, or a required target is empty.
    """
    source = columns.table.source
    explicit_target = columns.read_options.target or ""
    text_column = columns.require_column("text")
    target_column = _resolve_target_column(columns, require_target)
    id_column = columns.find_column("id")
    label_columns = columns.find_columns("label") if label_reader else []
    if label_reader and not label_columns:
        advice = "Give a corrected output of predict as data.corrections. "
        raise columns.create_missing_column_error("label", advice if PREDICTION_COLUMN in columns.table.header else "")
    group_column = columns.find_column("group")
    context_reader = get_context_reader(columns)
    ids = []
    targets = []
    texts = []
    groups = []
    contexts = []
    votes_by_row = []
    cell_parser = LabelCellParser(label_reader or LabelReader())
    first_unknown_line_number = None
    for row_index, (line_number, cells) in enumerate(columns.table.iterate_rows()):
        text = validate_post_text(text_column.get_value(cells), source, line_number)
        target = (repair_text(target_column.get_normalized_text(cells)) if target_column else "") or explicit_target
        if not target and require_target and text.strip():
            raise StanceError(
                f"{source}, line {line_number}: the target is empty. Fill it in, or set data.target=NAME."
            )
        texts.append(text)
        targets.append(target)
        row_number = columns.table.get_source_row_number(row_index)
        ids.append(id_column.get_normalized_text(cells) if id_column else str(row_number))
        groups.append(group_column.get_normalized_text(cells) if group_column else "")
        if context_reader:
            contexts.append(context_reader.get_context(cells, line_number))
            if context_reader.threads and (root_id := context_reader.threads.get_root_id(cells)):
                groups[-1] += f"{GROUP_SEPARATOR}thread {root_id}"
        row_labels: list[int | None] = []
        for column in label_columns:
            row_labels.extend(map(cell_parser.parse_value, get_cell_labels(column.get_value(cells))))
        if first_unknown_line_number is None and None in row_labels:
            first_unknown_line_number = line_number
        votes_by_row.append([label for label in row_labels if label is not None and label != UNLABELLED])
    if first_unknown_line_number is not None:
        raise _create_unknown_labels_error(f"{source}, line {first_unknown_line_number}", cell_parser)
    return Posts(ids, targets, texts, _get_majority_labels(votes_by_row), groups, contexts), votes_by_row


def _get_majority_labels(vote_lists: Sequence[Sequence[int]]) -> np.ndarray:
    return np.array([get_majority_label(votes) for votes in vote_lists], int)


def _create_unknown_labels_error(location: str, cell_parser: LabelCellParser) -> StanceError:
    """Return an error that suggests options to paste, unless the column appears to contain no labels at all."""
    unknown_values = [value for value, label in cell_parser.label_by_value.items() if label is None]
    problem = f"{location}: unknown labels {format_list(unknown_values, 10)}."
    value_by_normalized_value = {normalize_label(value): value for value in cell_parser.label_by_value}
    suggested_labels = sorted(value for key, value in value_by_normalized_value.items() if key not in ("", "unknown"))
    has_long_value = max(map(len, unknown_values)) > _MAX_SUGGESTED_LABEL_CHARACTERS
    if len(suggested_labels) > _MAX_SUGGESTED_LABEL_COUNT or has_long_value:
        advice = "If these are labels, list them in data.labels (train) or --labels (other commands)."
        return StanceError(f"{problem} Is this the label column? {format_column_option_advice('label')} {advice}")
    label_set = cell_parser.label_reader.labels
    placeholder = "STANCE" if label_set.stances else "LABEL"
    mapping_entries = [f"{quote_label(value)}:{placeholder}" for value in sorted(unknown_values)]
    mapping_argument = shlex.quote("{" + ",".join(mapping_entries) + "}")
    list_argument = shlex.quote(f"[{','.join(map(quote_label, suggested_labels))}]")
    return StanceError(
        f"{problem} Map each to {', '.join(label_set.names)} or UNKNOWN, as in data.labels={mapping_argument} (train) "
        f"or --labels={mapping_argument} (other commands). "
        f"Or use labels of your own: data.labels={list_argument} or --labels={list_argument}."
    )


def _group_coder_rows(posts: Posts, has_ids: bool, rows_per_post: int) -> list[np.ndarray]:
    """Return the row indices of each post in a table with one row per coder. Unique IDs identify rows, not posts."""
    ids = posts.ids if has_ids and len(set(posts.ids)) * rows_per_post < len(posts) else [""] * len(posts)
    unquoted_string_keys = map(normalize_for_comparison, posts.texts)
    keys = zip(
        ids,
        map(normalize_target, posts.targets),
        unquoted_string_keys,
        map(normalize_context, posts.contexts),
        strict=True,
    )
    return list(group_indices_by_value(keys).values())


def read_posts(
    columns: Columns, label_reader: LabelReader | None, row_counts: RowCounts, require_target: bool = True
) -> Posts:
    """Return one row per post, with the majority label of its coders, who may be columns, list elements or rows.

    The numbers of merged rows, ignored labels and conflicts are added to `row_counts`.
    """
    posts, vote_lists = read_votes(columns, label_reader, require_target)
    if label_reader and columns.find_column("coder"):
        row_indices_by_post = _group_coder_rows(
            posts, columns.find_column("id") is not None, columns.table.rows_per_post
        )
        vote_lists = [
            list(chain.from_iterable(vote_lists[row_index] for row_index in row_indices))
            for row_indices in row_indices_by_post
        ]
        row_counts["rows merged with another coder's row of the same post"] += len(posts) - len(row_indices_by_post)
        first_row_indices = [row_indices[0] for row_indices in row_indices_by_post]
        posts = replace(posts.select_rows(first_row_indices), labels=_get_majority_labels(vote_lists))
    rejected_count = sum(label_filter.rejected_count for label_filter in columns.label_filters)
    row_counts["labels ignored for being marked rejected, skipped or withdrawn"] += rejected_count
    has_conflict = np.array([len(set(votes)) > 1 for votes in vote_lists], bool)
    has_label = posts.labels != UNLABELLED
    row_counts["conflicts between coders, settled by majority"] += int(np.sum(has_conflict & has_label))
    row_counts["conflicts between coders that are ties, left unlabelled"] += int(np.sum(has_conflict & ~has_label))
    return posts
