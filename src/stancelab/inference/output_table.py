"""The table that `stancelab predict` writes: each input row unchanged, followed by the prediction columns."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from stancelab.core.labels import IN_TRAINING_COLUMN, PREDICTION_COLUMN
from stancelab.core.predictions import Predictions
from stancelab.errors import StanceError, format_list
from stancelab.inference.batch_prediction import PredictionJob
from stancelab.inference.explanation import WordWeights, select_top_indices
from stancelab.tables.table import NumberedRow
from stancelab.tables.writer import OutputTable
from stancelab.utils.runtime import get_cpu_count

_CONFIDENCE_COLUMN = "confidence"
_EXPLANATION_COLUMNS = ("words_for", "words_against")
_EVIDENCE_COLUMN = "evidence"
_ERROR_COLUMN = "error"
_EXPLANATION_CHUNK_SIZE = 1000
_SLOW_MODEL_EXPLANATIONS_PER_CORE = 8


def _format_top_words(effects: WordWeights, sign: int) -> str:
    return " | ".join(effects[index][0] for index in select_top_indices(effects, sign))


class PredictionTable:
    """The output table of a `PredictionJob`.

    Attributes:
        added_columns: The names of the columns that follow the input's.
        label_counts: The number of rows generated so far, by predicted label. The key "" counts rows without one.
    """

    def __init__(self, job: PredictionJob, include_confidence: bool = False, include_explanation: bool = False) -> None:
        self._job = job
        self._include_confidence = include_confidence
        self._include_explanation = include_explanation
        self._include_evidence = include_explanation and job.model.uses_windows
        self._has_error_column = False
        self.label_counts: Counter[str] = Counter()

        self._numeric_columns = list(job.model.label_set.probability_columns)
        if include_confidence:
            self._numeric_columns.append(_CONFIDENCE_COLUMN)
        self.added_columns = [PREDICTION_COLUMN, *self._numeric_columns]
        if include_explanation:
            self.added_columns += _EXPLANATION_COLUMNS
        if self._include_evidence:
            self._add_unique_column(_EVIDENCE_COLUMN)
        if job.training_row_indices:
            self.added_columns.append(IN_TRAINING_COLUMN)

        table = job.columns.table
        duplicate_columns = [name for name in table.header if name in self.added_columns]
        if duplicate_columns:
            raise StanceError(
                f"{table.source} already has the columns {format_list(duplicate_columns)}. Rename or remove them."
            )

    def add_error_column(self) -> None:
        """Append the `error` column for the server's messages."""
        self._add_unique_column(_ERROR_COLUMN)
        self._has_error_column = True

    def _add_unique_column(self, name: str) -> None:
        """Append the column `name`, with a prefix if the input has a column of that name."""
        while name in self._job.columns.table.header:
            name = f"prediction_{name}"
        self.added_columns.append(name)

    @property
    def max_chunk_rows(self) -> int | None:
        """Return the maximum number of rows in a chunk, or None for the job's default.

        An explanation can cost one prediction per word, so small chunks bound the memory and keep progress visible.
        """
        if not self._include_explanation:
            return None
        is_slow = self._job.model.is_slow
        return _SLOW_MODEL_EXPLANATIONS_PER_CORE * get_cpu_count() if is_slow else _EXPLANATION_CHUNK_SIZE

    def build_output(self, chunks: Iterable[tuple[list[NumberedRow], Predictions]]) -> OutputTable:
        """Return the table to write, whose rows are generated lazily from `chunks`."""
        table = self._job.columns.table
        text_column = self._job.columns.require_column("text")
        header = [*table.header, *self.added_columns]
        return OutputTable(header, self._iterate_rows(chunks), text_column.index, table.schema, self._numeric_columns)

    def _iterate_rows(self, chunks: Iterable[tuple[list[NumberedRow], Predictions]]) -> Iterator[list[Any]]:
        for input_rows, predictions in chunks:
            yield from self._iterate_chunk_rows(input_rows, predictions)

    def _iterate_chunk_rows(self, input_rows: list[NumberedRow], predictions: Predictions) -> Iterator[list[Any]]:
        labels = predictions.predicted_names
        added_cells_by_row = self._build_added_cells(predictions, first_row_index=self.label_counts.total())
        self.label_counts.update(labels)
        empty_cells = [None] * len(self.added_columns)
        rows = zip(input_rows, labels, added_cells_by_row, strict=True)
        for index, ((_, input_cells), label, added_cells) in enumerate(rows):
            if label:
                yield [*input_cells, label, *added_cells]
                continue
            output_row = [*input_cells, *empty_cells]
            if self._has_error_column and index in predictions.failures:
                output_row[-1] = predictions.failures[index].detail
            yield output_row

    def _build_added_cells(self, predictions: Predictions, first_row_index: int) -> list[list[Any]]:
        """Return each row's cells after the predicted label. They are valid only for the rows that have a label."""
        cells_by_row: list[list[Any]] = predictions.probabilities.round(6).tolist()
        if self._include_confidence:
            for cells in cells_by_row:
                cells.append(max(cells))
        if self._include_explanation:
            for cells, effects in zip(cells_by_row, self._job.model.estimate_word_effects(predictions), strict=True):
                cells += [_format_top_words(effects, +1), _format_top_words(effects, -1)]
        if self._include_evidence:
            for cells, passage in zip(cells_by_row, self._job.model.find_passages(predictions), strict=True):
                cells.append(passage or None)
        if self._job.training_row_indices:
            for row_index, cells in enumerate(cells_by_row, first_row_index):
                cells.append("yes" if row_index in self._job.training_row_indices else "no")
        if self._has_error_column:
            for cells in cells_by_row:
                cells.append(None)
        return cells_by_row
