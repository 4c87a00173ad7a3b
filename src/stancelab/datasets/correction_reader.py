"""Reads a file of `data.corrections`: a table of labels, or an output of `predict` that someone has corrected."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from stancelab.core.labels import IN_TRAINING_COLUMN, PREDICTION_COLUMN, UNLABELLED, LabelReader, normalize_label
from stancelab.core.text_repair import repair_text
from stancelab.datasets.annotations import LabelCellParser, get_cell_labels, get_majority_label
from stancelab.errors import StanceError, format_list
from stancelab.tables.columns import Column, Columns
from stancelab.tables.read_options import find_columns_by_name, normalize_header
from stancelab.tables.table import validate_post_text
from stancelab.tables.threads import get_context_reader
from stancelab.utils.console import log

_CORRECTION_COLUMN_PATTERN = re.compile("corrections?|corrected|correct(ed)?(stance|label)")
_PROBABILITY_COLUMN_PATTERN = re.compile(r"p[_ ](.+)", re.IGNORECASE)
# A spreadsheet may have rounded the probabilities to two decimals.
_ROUNDING_TOLERANCE = 0.015


@dataclass(frozen=True)
class Correction:
    """One post's corrected label. `post_id`, `target`, `text`, `group` and `context` may be empty."""

    # The file and line, for messages.
    location: str
    post_id: str
    target: str
    text: str
    group: str
    # UNLABELLED withdraws the post's label.
    label: int
    # Whether it is from a label column that `predict` copied from its input, where most rows correct nothing.
    is_copied: bool = False
    context: str = ""


class _PredictionEditDetector:
    """A detector of edited `predicted_stance` cells. An unedited cell has the label of highest probability."""

    def __init__(self, columns: Columns, label_reader: LabelReader) -> None:
        self._source = columns.table.source
        self._label_reader = label_reader
        self.column = columns.get_column(PREDICTION_COLUMN)
        self.probability_columns = []
        self._label_names = []
        for index, name in enumerate(columns.table.header):
            match = _PROBABILITY_COLUMN_PATTERN.fullmatch(name.strip())
            # The model may have a stance that the training data now lacks. A p_value column is not a probability.
            if match and (label_reader(match[1]) is not None or LabelReader()(match[1]) is not None):
                self.probability_columns.append(Column(name, index))
                self._label_names.append(match[1])

    @property
    def has_probabilities(self) -> bool:
        """Whether the table has the probability columns that are needed to detect an edit."""
        return len(self.probability_columns) > 1

    def is_edited(self, line_number: int, cells: Sequence[Any]) -> bool:
        """Return whether the `predicted_stance` in the row `cells` contradicts the row's probabilities."""
        predicted_label = self.column.get_normalized_text(cells)
        if not predicted_label or not self.has_probabilities:
            return False
        cell_texts = [column.get_normalized_text(cells) for column in self.probability_columns]
        if not any(cell_texts):
            return True
        probabilities = self._parse_probabilities(line_number, cell_texts)
        # The user may have deleted the predicted label's column, whose probability is then the remainder.
        if not any(self._is_same_label(predicted_label, name) for name in self._label_names):
            return 1 - sum(probabilities) < max(probabilities) - _ROUNDING_TOLERANCE
        if 1 - sum(probabilities) > max(probabilities) + _ROUNDING_TOLERANCE:
            return True
        pairs = zip(self._label_names, probabilities, strict=True)
        top_names = [name for name, probability in pairs if probability == max(probabilities)]
        return not any(self._is_same_label(predicted_label, name) for name in top_names)

    def _is_same_label(self, first_name: str, second_name: str) -> bool:
        if first_name.lower() == second_name.lower():
            return True
        first_label = self._label_reader(first_name)
        return first_label is not None and first_label == self._label_reader(second_name)

    def _parse_probabilities(self, line_number: int, cell_texts: list[str]) -> list[float]:
        """Parse `cell_texts`, which a spreadsheet may have rounded, or written with decimal commas or percentages."""
        try:
            values = [float(text.rstrip("%").replace(",", ".")) / (100 if "%" in text else 1) for text in cell_texts]
        except ValueError:
            values = []
        if not 0.5 < sum(values) < 1.5:
            raise StanceError(
                f"{self._source}, line {line_number}: the probabilities {format_list(cell_texts, 5)} do not sum to 1, "
                f"so an edited {PREDICTION_COLUMN} cannot be detected. Remove the p_ columns, and put the "
                "corrected labels in a column named correction."
            )
        return values


def _reject_unread_label_columns(
    columns: Columns, label_reader: LabelReader, prediction_column: Column, used_columns: Sequence[Column]
) -> None:
    """Raise StanceError if a column that was added after `prediction_column` contains only labels, and is not read."""
    used_indices = {column.index for column in used_columns}
    later_indices = range(prediction_column.index + 1, len(columns.table.header))
    added_columns = [Column(columns.table.header[index], index) for index in later_indices if index not in used_indices]
    generated_names = (IN_TRAINING_COLUMN, "words_for", "words_against")
    candidates = [
        column
        for column in added_columns
        if normalize_header(column.name) not in map(normalize_header, generated_names)
    ]
    non_empty_columns: set[Column] = set()
    for _, cells in columns.table.iterate_rows():
        text_by_column = {column: column.get_normalized_text(cells) for column in candidates}
        candidates = [
            column for column, value in text_by_column.items() if not value or label_reader(value) is not None
        ]
        non_empty_columns.update(column for column in candidates if text_by_column[column])
        if not candidates:
            return
    if names := [column.name for column in candidates if column in non_empty_columns]:
        raise StanceError(
            f"{columns.table.source}: the column {names[0]!r} contains labels, but is not read as corrections. "
            "Rename it to correction if its labels should be applied, or else remove it."
        )


def require_target_of_edits(columns: Columns) -> None:
    """Raise StanceError if a wide table has a correction or prediction column, which would apply to all its targets."""
    if len(columns.expanded_targets) < 2:
        return
    for name in columns.table.header:
        key = normalize_header(name)
        if key == normalize_header(PREDICTION_COLUMN) or _CORRECTION_COLUMN_PATTERN.fullmatch(key):
            raise StanceError(
                f"{columns.table.source}: the column {name!r} could be about any of the targets "
                f"{format_list(columns.expanded_targets, 5)}. Add a target column to the corrections."
            )


def read_corrections(columns: Columns, label_reader: LabelReader) -> Iterator[Correction]:
    """Yield a correction for each row that has one, in order.

    A row's label is the first that is filled in of: a column named `correction` or the like, an edited
    `predicted_stance`, and the label column. A prediction that nobody edited is not a label.

    Raises:
        StanceError: The table has no column that identifies posts, none that contains labels, an unknown label, or
            labels in an added column of another name.
    """
    source = columns.table.source
    header = columns.table.header
    text_column = columns.find_column("text")
    id_column = columns.find_column("id")
    if not (text_column or id_column):
        raise columns.create_missing_column_error("text")
    target_column = columns.find_column("target")
    group_column = columns.find_column("group")
    if not (text_column and id_column):
        # Inherited parent IDs cannot be resolved then.
        columns.ignore_role("parent")
    context_reader = get_context_reader(columns)
    correction_columns = [
        columns.get_column(name) for name in header if _CORRECTION_COLUMN_PATTERN.fullmatch(normalize_header(name))
    ]
    edit_detector = (
        _PredictionEditDetector(columns, label_reader) if find_columns_by_name(PREDICTION_COLUMN, header) else None
    )
    label_columns = columns.find_columns("label")
    if not (correction_columns or label_columns or (edit_detector and edit_detector.has_probabilities)):
        raise StanceError(
            f"{source} has no column of corrected labels among {format_list(header)}. Name one stance or correction. "
            f"In an output of predict, keep the p_ columns: they show which {PREDICTION_COLUMN} cells were edited."
        )
    if edit_detector and not edit_detector.has_probabilities:
        log.warning("%s: %s is ignored, since no p_ columns show which cells were edited", source, PREDICTION_COLUMN)
    if edit_detector and not correction_columns:
        used_columns = list(chain.from_iterable(columns.columns_by_role.values()))
        _reject_unread_label_columns(
            columns, label_reader, edit_detector.column, [*used_columns, *edit_detector.probability_columns]
        )
    cell_parser = LabelCellParser(label_reader)

    def read_label(line_number: int, cells: Sequence[Any], source_columns: Sequence[Column]) -> int | None:
        """Return the label of these columns, or None if they are blank or tied."""
        votes = []
        location = f"{source}, line {line_number}"
        for column in source_columns:
            for value in get_cell_labels(column.get_value(cells)):
                label = cell_parser.require_label(value, location, ", or 'UNKNOWN' to withdraw a label.")
                if normalize_label(value):
                    votes.append(label)
        label = get_majority_label(votes)
        return label if label != UNLABELLED or UNLABELLED in votes else None

    for line_number, cells in columns.table.iterate_rows():
        label = read_label(line_number, cells, correction_columns) if correction_columns else None
        if label is None and edit_detector and edit_detector.is_edited(line_number, cells):
            label = read_label(line_number, cells, [edit_detector.column])
        is_copied = label is None and bool(edit_detector or correction_columns)
        if label is None and label_columns:
            label = read_label(line_number, cells, label_columns)
        if label is not None:
            yield Correction(
                location=f"{source}, line {line_number}",
                post_id=id_column.get_normalized_text(cells) if id_column else "",
                target=repair_text(target_column.get_normalized_text(cells)) if target_column else "",
                text=validate_post_text(text_column.get_value(cells), source, line_number) if text_column else "",
                group=group_column.get_normalized_text(cells) if group_column else "",
                label=label,
                is_copied=is_copied,
                context=context_reader.get_context(cells, line_number) if context_reader else "",
            )
