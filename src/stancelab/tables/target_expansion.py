"""Gives a table a row for each post and target, so that no later step needs to know how its targets were given.

The functions change `Columns` in place: its table becomes a streaming view of the original, and its target role, and
for a wide table its label role, become columns of that view.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from stancelab.core.posts import normalize_target
from stancelab.core.text_repair import repair_text
from stancelab.errors import StanceError, format_list
from stancelab.tables.columns import Column, Columns
from stancelab.tables.read_options import (
    find_columns_by_name,
    normalize_explicit_target,
    normalize_header,
    validate_target_list,
)
from stancelab.tables.table import NumberedRow

TARGET_COLUMN = "target"

# The words that mark a label column in a wide table, in descending priority.
_LABEL_KEYWORDS = ("stance", "立场", "label", "标签")
_NAME_SEPARATORS = " _.:-()[]："
_PREPOSITION_PATTERN = re.compile(r"(on|towards?|about)[ _.]+", re.IGNORECASE)
# Beside a label word, these name the origin of the labels or a property of them, and not a target.
_NON_TARGET_NAME_PATTERN = re.compile(
    r"(by|coder|annotator|rater|worker|round)[ \d].*|(coder|annotator|rater|worker|round)[a-z]?|[a-z]?\d*"
    r"|gold|true|final|majority|original|old|new|manual|human|model|llm|pred|predicted|prediction|corrected"
    r"|id|code|name|text|score|confidence|probability|notes?|reason|explanation|stance|label",
    re.IGNORECASE,
)


def _parse_label_column_name(name: str, label_keyword: str) -> str | None:
    """Return the target in a name such as `masks_stance` or `Stance on masks`, or None if it has another form."""
    boundary = f"[{re.escape(_NAME_SEPARATORS)}]" if label_keyword.isascii() else ""
    pattern = f"{label_keyword}{boundary}(?P<suffix>.+)|(?P<prefix>.+){boundary}{label_keyword}[)\\]]?"
    match = re.fullmatch(pattern, " ".join(name.split()), re.IGNORECASE)
    if not match:
        return None
    target = (match["prefix"] or match["suffix"]).strip(_NAME_SEPARATORS)
    if match["suffix"] and (preposition := _PREPOSITION_PATTERN.match(target)):
        target = target[preposition.end() :]
    return normalize_explicit_target(target.replace("_", " "))


def _detect_label_columns(candidates: Sequence[Column]) -> dict[str, Column]:
    """Return two or more label columns by the target in their names, or else an empty dict."""
    for label_keyword in _LABEL_KEYWORDS:
        target_column_pairs = []
        for column in candidates:
            target = _parse_label_column_name(column.name, label_keyword)
            if target and not _NON_TARGET_NAME_PATTERN.fullmatch(target):
                target_column_pairs.append((target, column))
        distinct_count = len({normalize_target(target) for target, _ in target_column_pairs})
        if distinct_count == len(target_column_pairs) > 1:
            return dict(target_column_pairs)
    return {}


def _match_label_columns(candidates: Sequence[Column], targets: Sequence[str]) -> dict[str, Column]:
    """Return the label column of each of `targets` that exactly one column is named after."""
    name_lists = [[_parse_label_column_name(column.name, word) for column in candidates] for word in _LABEL_KEYWORDS]
    name_lists.append([column.name for column in candidates])
    column_by_target: dict[str, Column] = {}
    for names in name_lists:
        columns_by_key: dict[str, list[Column]] = {}
        for name, column in zip(names, candidates, strict=True):
            columns_by_key.setdefault(normalize_header(name), []).append(column)
        for target in targets:
            matches = columns_by_key.get(normalize_header(target), [])
            if len(matches) == 1:
                column_by_target.setdefault(target, matches[0])
    return {target: column_by_target[target] for target in targets if target in column_by_target}


def _get_unassigned_columns(columns: Columns) -> list[Column]:
    """Return the top-level columns that have no role."""
    columns.find_column("text")
    assigned_columns = {column for role_columns in columns.columns_by_role.values() for column in role_columns}
    return [column for column in columns.top_level_columns if column not in assigned_columns]


def _repeat_rows(
    columns: Columns, targets: Sequence[str], get_label_cells: Callable[[list[Any], int], list[Any]] | None = None
) -> None:
    """Repeat each row for each of `targets`, with the target in a new column.

    `get_label_cells` takes a row and a target's index, and returns cells that follow the target.
    """
    table = columns.table
    target_name = TARGET_COLUMN
    while find_columns_by_name(target_name, table.header):
        target_name = f"stance_{target_name}"

    def iterate_rows() -> Iterator[NumberedRow]:
        for line_number, cells in table.iterate_rows():
            for target_index, target in enumerate(targets):
                label_cells = get_label_cells(cells, target_index) if get_label_cells else ()
                yield line_number, [*cells, target, *label_cells]

    header = [*table.header, target_name]
    columns.table = replace(table, header=header, iterate_rows=iterate_rows, rows_per_post=len(targets))
    columns.columns_by_role["target"] = [Column(target_name, len(table.header))]
    columns.expanded_targets = tuple(targets)


def _require_listed_targets(columns: Columns, target_column: Column, targets: Sequence[str]) -> bool:
    """Return whether `target_column` has any value. If so, raise `StanceError` unless its values are `targets`."""
    row_targets = {target_column.get_normalized_text(cells) for _, cells in columns.table.iterate_rows()} - {""}
    row_target_keys = {normalize_target(repair_text(target)) for target in row_targets}
    if row_targets and row_target_keys != set(map(normalize_target, targets)):
        raise StanceError(
            f"{columns.table.source} names each row's target in the column {target_column.name!r}, which has "
            f"{format_list(sorted(row_targets), 5)}, but --target lists {format_list(targets, 5)}. "
            "Omit --target, or remove that column to get a row for each post and target."
        )
    return bool(row_targets)


def repeat_rows_for_targets(columns: Columns, default_targets: Sequence[str] = ()) -> None:
    """Repeat each row of a table of posts for each target, if there are several and the rows name none.

    Args:
        columns: The table. The targets of its read options have priority.
        default_targets: The targets to use if neither the read options nor a column gives any.

    Raises:
        StanceError: The read options list several targets, and a target column has different ones.
    """
    read_options = columns.read_options
    target_column = columns.find_column("target")
    if read_options.targets:
        if not (target_column and _require_listed_targets(columns, target_column, read_options.targets)):
            _repeat_rows(columns, read_options.targets)
    elif default_targets and not (target_column or read_options.target):
        targets = validate_target_list(default_targets, "The codebook")
        columns.read_options = read_options.with_targets(targets)
        if len(targets) > 1:
            _repeat_rows(columns, targets)


def detect_label_column_targets(columns: Columns) -> list[str]:
    """Return the targets in the names of a wide table's label columns, or an empty list for any other table."""
    return list(_detect_label_columns(_get_unassigned_columns(columns)))


def _map_targets_to_label_columns(columns: Columns, explicit_label_columns: Sequence[Column]) -> dict[str, Column]:
    """Return the label column of each target of the read options, or an empty dict if the table has no labels.

    Columns that the user names are paired with the targets by name, and those that remain by order.
    """
    targets = columns.read_options.targets
    if explicit_label_columns and len(explicit_label_columns) != len(targets):
        raise StanceError(
            f"{columns.table.source}: each of the {len(targets)} targets {format_list(targets, 5)} needs one label "
            f"column, got {len(explicit_label_columns)}: "
            f"{format_list(column.name for column in explicit_label_columns)}."
        )
    column_by_target = _match_label_columns(explicit_label_columns or _get_unassigned_columns(columns), targets)
    unmatched_targets = [target for target in targets if target not in column_by_target]
    if explicit_label_columns:
        unmatched_columns = [column for column in explicit_label_columns if column not in column_by_target.values()]
        column_by_target |= dict(zip(unmatched_targets, unmatched_columns, strict=True))
        return {target: column_by_target[target] for target in targets}
    has_labels = column_by_target or detect_label_column_targets(columns) or columns.find_column("label")
    if unmatched_targets and has_labels:
        raise StanceError(
            f"{columns.table.source} has no target column, and no label column named after "
            f"{format_list(unmatched_targets, 5)}, among {format_list(columns.table.header)}. Add a target column, or "
            "name a label column for each target, in their order, with "
            "data.columns.label=A,B (train) or --label-column A,B (other commands)."
        )
    return column_by_target


def _find_wide_columns(columns: Columns, default_targets: Sequence[str], require_target: bool) -> dict[str, Column]:
    """Return the label columns by target, or an empty dict if the table is not wide."""
    read_options = columns.read_options
    explicit_label_columns = columns.columns_by_role.get("label", [])
    if read_options.targets:
        return _map_targets_to_label_columns(columns, explicit_label_columns)
    if explicit_label_columns:
        # Several label columns are several coders, unless the table could then not be read for lack of a target.
        if read_options.target or not require_target or len(explicit_label_columns) == 1:
            return {}
        candidates = explicit_label_columns
    elif columns.has_detectable_column("label"):
        return {}
    else:
        candidates = _get_unassigned_columns(columns)
    if read_options.target:
        return _match_label_columns(candidates, [read_options.target])
    column_by_target = _match_label_columns(candidates, default_targets)
    if not default_targets or len(column_by_target) < len(default_targets):
        column_by_target = _detect_label_columns(candidates) or column_by_target
    return {} if len(column_by_target) < len(explicit_label_columns) else column_by_target


def expand_wide_labels(columns: Columns, default_targets: Sequence[str] = (), require_target: bool = False) -> bool:
    """Convert a wide table, which has a label column for each target, to a row for each post and target.

    Args:
        columns: The table. One that has a target column is left as it is.
        default_targets: The targets to look for, if the read options give none. If one of them has no column, the
            targets are taken from names such as `masks_stance`, or else are those that have a column.
        require_target: Whether the caller rejects a table without targets.

    Returns:
        Whether the table is wide.

    Raises:
        StanceError: The read options list several targets, and the table's labels cannot be paired with them.
    """
    if columns.has_detectable_column("target"):
        return False
    column_by_target = _find_wide_columns(columns, default_targets, require_target)
    if not column_by_target:
        return False
    columns.columns_by_role["label"] = list(column_by_target.values())
    label_columns = columns.find_columns("label")
    columns.find_column("target")
    _repeat_rows(columns, list(column_by_target), lambda cells, index: [label_columns[index].get_value(cells)])
    label_name = ",".join(column.name for column in label_columns)
    columns.columns_by_role["label"] = [Column(label_name, len(columns.table.header))]
    columns.table.header.append(label_name)
    return True
