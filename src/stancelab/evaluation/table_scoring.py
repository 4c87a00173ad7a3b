"""Scoring of a table of predictions against a table of gold labels."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from stancelab.core.labels import IN_TRAINING_COLUMN, PREDICTION_COLUMN, STANCES, UNLABELLED, LabelReader, LabelSet
from stancelab.core.posts import Posts, canonicalize_targets, normalize_for_comparison, normalize_target
from stancelab.datasets.annotations import RowCounts, read_posts, read_votes
from stancelab.datasets.codebook import create_label_reader
from stancelab.errors import StanceError, format_list
from stancelab.evaluation import metrics
from stancelab.tables.columns import Columns
from stancelab.tables.dataframes import convert_column_to_list, is_table
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.reader import is_path, open_table
from stancelab.tables.target_expansion import expand_wide_labels
from stancelab.utils.console import log

# Excel keeps 15 significant digits of a number, and fewer when it writes scientific notation such as 1.8E+18.
_EXCEL_SIGNIFICANT_DIGITS = 15
_NUMBER_PATTERN = re.compile(r"(?P<integer>\d+)(?:[.,](?P<fraction>\d+))?(?:[eE]\+?(?P<exponent>\d{1,2}))?")


class _CellMismatch(NamedTuple):
    """A cell whose value differs between the gold table and the prediction table."""

    row_index: int
    column_name: str
    gold_value: str
    predicted_value: str


def _get_rounding_step(number_match: re.Match[str]) -> float:
    """Return the value of the last digit that Excel would have preserved in a number."""
    if number_match["exponent"]:
        return 10 ** (int(number_match["exponent"]) - len(number_match["fraction"] or ""))
    return 10 ** (len(number_match["integer"]) - _EXCEL_SIGNIFICANT_DIGITS)


def _is_same_id(first_id: str, second_id: str) -> bool:
    """Compare IDs, allowing for pandas converting 321 to 321.0 and for Excel rounding a long number."""
    first_match = _NUMBER_PATTERN.fullmatch(first_id)
    second_match = _NUMBER_PATTERN.fullmatch(second_id)
    if not first_match or not second_match:
        return first_id == second_id
    difference = Decimal(first_id.replace(",", ".")) - Decimal(second_id.replace(",", "."))
    return abs(difference) < max(_get_rounding_step(first_match), _get_rounding_step(second_match))


def _is_same_target(first_target: str, second_target: str) -> bool:
    """Compare normalized targets. An empty target matches any target."""
    return len({normalize_target(first_target), normalize_target(second_target)} - {""}) <= 1


def _normalize_text(text: str) -> str:
    # Tools quote text differently, and quotation marks do not identify a post.
    return "".join(normalize_for_comparison(text).replace('"', "").replace("'", "").split())


def _is_same_text(first_text: str, second_text: str) -> bool:
    return _normalize_text(first_text) == _normalize_text(second_text)


def _find_mismatches(gold_posts: Posts, predicted_posts: Posts, compare_ids: bool) -> Iterator[_CellMismatch]:
    """Yield the first mismatch in each column that has one."""
    columns: list[tuple[str, list[str], list[str], Callable[[str, str], bool]]] = []
    if compare_ids:
        columns.append(("ID", gold_posts.ids, predicted_posts.ids, _is_same_id))
    columns.append(("target", gold_posts.targets, predicted_posts.targets, _is_same_target))
    columns.append(("text", gold_posts.texts, predicted_posts.texts, _is_same_text))
    for column_name, gold_values, predicted_values, is_equivalent in columns:
        for row_index, (gold_value, predicted_value) in enumerate(zip(gold_values, predicted_values, strict=True)):
            if gold_value != predicted_value and not is_equivalent(gold_value, predicted_value):
                yield _CellMismatch(row_index, column_name, gold_value, predicted_value)
                break


def _check_alignment(gold_posts: Posts, predicted_posts: Posts, compare_ids: bool) -> None:
    """Raise `StanceError` unless both tables have the same rows in the same order."""
    if len(gold_posts) != len(predicted_posts):
        raise StanceError(
            f"Row count mismatch: the gold table has {len(gold_posts):,} rows, but there are "
            f"{len(predicted_posts):,} predictions."
        )
    if mismatches := list(_find_mismatches(gold_posts, predicted_posts, compare_ids)):
        row_index, column_name, gold_value, predicted_value = min(mismatches, key=lambda mismatch: mismatch.row_index)
        raise StanceError(
            f"Row {row_index + 1} is misaligned: its {column_name} is {gold_value[:60]!r} in the gold table and "
            f"{predicted_value[:60]!r} in the predictions. Both need the same rows in the same order."
        )


def _get_scorable_mask(gold_posts: Posts, predicted_posts: Posts) -> np.ndarray:
    """Return a mask of the rows that have both a gold label and a prediction."""
    lacks_prediction = predicted_posts.labels == UNLABELLED
    is_scorable: np.ndarray = (gold_posts.labels != UNLABELLED) & (~lacks_prediction | gold_posts.has_text())
    missing_indices = np.flatnonzero(is_scorable & lacks_prediction)
    if len(missing_indices):
        raise StanceError(
            f"{len(missing_indices):,} labelled row(s) have no prediction. The first is row {missing_indices[0] + 1}."
        )
    if not is_scorable.any():
        raise StanceError("The gold table has no labelled rows.")
    return is_scorable


def _infer_label_set(columns: Columns) -> LabelSet:
    """Infer the label set of the model that wrote a table from the table's `p_<label>` columns."""
    header = columns.table.header
    output_columns = header[header.index(PREDICTION_COLUMN) :] if PREDICTION_COLUMN in header else []
    label_names = [name.removeprefix("p_") for name in output_columns if name.startswith("p_")]
    if len(label_names) < 2 or {name.upper() for name in label_names} <= set(STANCES.names):
        return STANCES
    # The column names are in lower case, so the predicted values supply the original case.
    prediction_column = columns.get_column(PREDICTION_COLUMN)
    predicted_names = {prediction_column.get_normalized_text(cells) for _, cells in columns.table.iterate_rows()}
    name_by_lower_case = {name.lower(): name for name in predicted_names}
    return LabelSet.from_names(name_by_lower_case.get(name, name) for name in label_names)


def _read_predictions(columns: Columns, reader: LabelReader) -> tuple[Posts, np.ndarray]:
    """Return the posts with their predicted labels, and a mask of the rows that the model was trained on."""
    columns.use_prediction_column()
    predicted_posts, _ = read_votes(columns, reader, require_target=False)
    if IN_TRAINING_COLUMN not in columns.table.header:
        return predicted_posts, np.zeros(len(predicted_posts), bool)
    flag_column = columns.get_column(IN_TRAINING_COLUMN)
    training_flags = [
        flag_column.get_normalized_text(cells).lower() == "yes" for _, cells in columns.table.iterate_rows()
    ]
    return predicted_posts, np.array(training_flags, bool)


def _build_prediction_table(predicted_labels: Sequence[Any], gold_columns: Columns) -> dict[str, list[Any]]:
    """Combine a list of predicted labels with the gold table's texts into a table."""
    expand_wide_labels(gold_columns)
    texts = [gold_columns.require_column("text").get_value(cells) for _, cells in gold_columns.table.iterate_rows()]
    if len(texts) != len(predicted_labels):
        raise StanceError(
            f"Row count mismatch: the gold table has {len(texts):,} rows, but there are "
            f"{len(predicted_labels):,} predictions."
        )
    return {"text": texts, PREDICTION_COLUMN: list(predicted_labels)}


def _create_reader(read_options: ReadOptions, prediction_columns: Columns) -> LabelReader:
    """Return a reader for the user's label set or codebook, or else for the prediction table's label set."""
    labels = read_options.labels
    if read_options.codebook or not (labels is None or isinstance(labels, Mapping)):
        return create_label_reader(labels, read_options.codebook)
    return LabelReader(_infer_label_set(prediction_columns), labels)


def score_tables(
    gold: Any,
    predictions: Any,
    read_options: ReadOptions,
    metric: str,
    keep_training_rows: bool,
) -> dict[str, Any]:
    """Score predictions against gold labels, row by row.

    Args:
        gold: A path or an in-memory table with the gold labels.
        predictions: A path, an in-memory table or a sequence of labels, in the same row order as `gold`.
        read_options: The columns, labels and codebook with which to read the tables.
        metric: The key of `METRIC_TITLES` to use for the `by_target` scores.
        keep_training_rows: Whether to also score the rows that `predictions` marks as training rows.

    Returns:
        The keys of `Scores`, plus `metric`, `labels`, and the row counts `skipped` and `training_rows`.

    Raises:
        StanceError: If `metric` is unknown, the rows are misaligned, or no row can be scored.
    """
    if metric not in metrics.METRIC_TITLES:
        raise StanceError(f"Unknown metric {metric!r}. Choices: {format_list(metrics.METRIC_TITLES)}.")
    row_counts: RowCounts = Counter()
    with open_table(gold, read_options, "the gold table") as gold_table:
        gold_columns = Columns(gold_table, read_options)
        prediction_options = gold_columns.get_next_file_options()
        if not is_path(predictions) and not is_table(predictions):
            predictions = _build_prediction_table(convert_column_to_list(predictions), gold_columns)
        with open_table(predictions, prediction_options, "the prediction table") as prediction_table:
            prediction_columns = Columns(prediction_table, prediction_options)
            reader = _create_reader(read_options, prediction_columns)
            predicted_posts, is_training_row = _read_predictions(prediction_columns, reader)
        expand_wide_labels(gold_columns, list(dict.fromkeys(filter(None, predicted_posts.targets))))
        gold_posts = read_posts(gold_columns, reader, row_counts, require_target=False)
        if len(gold_posts) != len(predicted_posts) and gold_columns.find_column("coder"):
            # The predictions have one row per annotation, so the coders' rows must not be merged.
            gold_posts, _ = read_votes(gold_columns, reader, require_target=False)
            row_counts.clear()
    compare_ids = bool(gold_columns.find_column("id") and prediction_columns.find_column("id"))
    log.info("%s", gold_columns.describe_roles())
    log.info("%s", prediction_columns.describe_roles())

    _check_alignment(gold_posts, predicted_posts, compare_ids)
    is_scorable = _get_scorable_mask(gold_posts, predicted_posts)
    is_scored = is_scorable if keep_training_rows else is_scorable & ~is_training_row
    if not is_scored.any():
        raise StanceError(
            f"All {is_scorable.sum():,} labelled rows are training rows of this model, so none can be scored. "
            "Its run has their cross-validated score. To score them anyway, add --keep-training-rows."
        )
    skipped_count = int(np.sum(~is_scorable))
    training_row_count = int(np.sum(is_scorable & ~is_scored))
    row_counts["row(s) not scored for having no gold label or no text"] = skipped_count
    row_counts["training row(s) of this model left out"] = training_row_count
    for description, count in row_counts.items():
        if count > 0:
            log.warning("%s %s", f"{count:,}", description)

    targets = [
        gold_target or predicted_target or "(no target)"
        for gold_target, predicted_target in zip(gold_posts.targets, predicted_posts.targets, strict=True)
    ]
    (gold_posts,) = canonicalize_targets(replace(gold_posts, targets=targets))
    scores = metrics.compute_scores(
        gold_posts.filter_rows(is_scored), predicted_posts.labels[is_scored], reader.labels, metric
    )
    return {
        **scores,
        "metric": metric,
        "labels": list(reader.labels.names),
        "skipped": skipped_count,
        "training_rows": training_row_count,
    }
