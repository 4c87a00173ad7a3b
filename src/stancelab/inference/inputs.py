"""Converts the inputs of a prediction, Python arguments or table rows, into texts, targets and contexts."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stancelab.core.posts import Posts, normalize_target
from stancelab.core.text_repair import repair_text
from stancelab.errors import StanceError
from stancelab.tables.columns import Columns
from stancelab.tables.dataframes import convert_column_to_list, convert_in_memory_table, is_table
from stancelab.tables.read_options import ColumnHints, ReadOptions, find_columns_by_name, validate_target_list
from stancelab.tables.table import NumberedRow, get_cell_text, is_nested, validate_post_text
from stancelab.tables.threads import get_context_reader
from stancelab.utils.console import log

# A table row, its text, its target and its context.
InputRow = tuple[NumberedRow, str, str, str]

# The default target of a table whose targets the caller passes separately. It never reaches a model.
_PLACEHOLDER_TARGET = "each"
# With a table, a `context` of this form selects a column, so that a misspelled name is an error and not a context.
_COLUMN_NAME_PATTERN = re.compile(r"\w+([.-]\w+)*", re.ASCII)


def convert_to_posts(
    texts: Any, target: Any, column_hints: ColumnHints, context: Any = None, targets: Any = None
) -> Posts:
    """Convert the `texts`, `target`, `context` and `targets` arguments of `StanceModel.predict` to `Posts`."""
    if targets is None:
        return _read_posts(texts, target, column_hints, context)
    if target is not None:
        raise StanceError("Give only one of target and targets.")
    target_names = list(validate_target_list(targets, "targets"))
    posts = _read_posts(texts, None, column_hints, context, ignore_target_column=True)
    repeated_posts = posts.select_rows(np.repeat(np.arange(len(posts)), len(target_names)))
    return replace(repeated_posts, targets=target_names * len(posts))


def _read_posts(
    texts: Any, target: Any, column_hints: ColumnHints, context: Any, ignore_target_column: bool = False
) -> Posts:
    has_target_per_post = not (target is None or isinstance(target, str))
    if is_table(texts):
        table = convert_in_memory_table(texts, "the table")
        read_options = ReadOptions(target=_PLACEHOLDER_TARGET if has_target_per_post else target)
        if isinstance(context, str) and _is_column_selector(context, table.header):
            read_options = replace(read_options, columns={"context": context})
            context = None
        columns = Columns(table, read_options.apply_hints(column_hints))
        if has_target_per_post or ignore_target_column:
            columns.ignore_role("target")
        input_rows = list(iterate_input_rows(columns))
        log.info("%s", columns.describe_roles())
        post_texts = [text for _, text, _, _ in input_rows]
        post_targets = [row_target for _, _, row_target, _ in input_rows]
        contexts = [row_context for _, _, _, row_context in input_rows]
    else:
        raw_texts = [texts] if isinstance(texts, str) else convert_column_to_list(texts)
        post_texts = [validate_post_text(raw_text) for raw_text in raw_texts]
        post_targets = [target if isinstance(target, str) else ""] * len(post_texts)
        contexts = []
    if has_target_per_post:
        post_targets = list(map(get_cell_text, convert_column_to_list(target)))
    if len(post_targets) != len(post_texts):
        raise StanceError(
            f"target must be one name or one name per text, got {len(post_texts)} texts and "
            f"{len(post_targets)} targets. To predict each text for each target, pass targets= instead."
        )
    if context is not None:
        contexts = _convert_contexts(context, len(post_texts))
    return Posts.from_texts(post_texts, post_targets, contexts=contexts)


def _is_column_selector(context: str, header: Sequence[str]) -> bool:
    return bool(context and (find_columns_by_name(context, header) or _COLUMN_NAME_PATTERN.fullmatch(context)))


def _convert_contexts(context: Any, post_count: int) -> list[str]:
    """Return one context for each of `post_count` posts, from one value for all of them or a column of values."""
    if isinstance(context, str) or not (is_nested(context) or isinstance(context, Iterable)):
        return [validate_post_text(context)] * post_count
    contexts = [validate_post_text(raw_context) for raw_context in convert_column_to_list(context)]
    if len(contexts) != post_count:
        raise StanceError(
            f"context must be one string or one string per text, got {post_count} texts and {len(contexts)} contexts."
        )
    return contexts


def iterate_input_rows(columns: Columns, rows: Iterable[NumberedRow] | None = None) -> Iterator[InputRow]:
    """Yield each of `rows`, by default all the table's, with its text, its target and its context.

    The default target is that of the read options.
    """
    source = columns.table.source
    explicit_target = columns.read_options.target or ""
    text_column = columns.require_column("text")
    target_column = columns.find_column("target")
    context_reader = get_context_reader(columns)
    for row in columns.table.iterate_rows() if rows is None else rows:
        line_number, cells = row
        row_target = target_column.get_normalized_text(cells) if target_column else ""
        if (
            explicit_target
            and row_target
            and normalize_target(repair_text(row_target)) != normalize_target(explicit_target)
        ):
            raise StanceError(
                f"{source}, line {line_number}: the row's target is {row_target!r}, but --target is "
                f"{explicit_target!r}. Omit --target, or remove the target column."
            )
        text = validate_post_text(text_column.get_value(cells), source, line_number)
        context = context_reader.get_context(cells, line_number) if context_reader else ""
        yield row, text, row_target or explicit_target, context
