"""Assigns roles, such as text, target and label, to a table's columns. A column has at most one role."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

from stancelab.core.labels import PREDICTION_COLUMN, normalize_label
from stancelab.core.posts import normalize_target
from stancelab.errors import StanceError, format_list
from stancelab.tables.annotation_status import RejectedLabelFilter, create_label_filter
from stancelab.tables.full_text import FullTextResolver
from stancelab.tables.read_options import (
    ColumnHints,
    ReadOptions,
    find_alias_columns,
    find_columns_by_name,
    format_column_option_advice,
    normalize_header,
)
from stancelab.tables.table import Table, get_cell_text, get_nested_field, is_blank, is_nested, parse_object

_SAMPLE_ROW_COUNT = 200
_MAX_NESTING_DEPTH = 6
# In the result of `find_alias_columns` for the target, the tiers from this index on are of names such as "topic".
_FIRST_GENERIC_TARGET_TIER = 2

# Takes a cell and its row, and returns the cell's replacement.
CellResolver = Callable[[Any, Sequence[Any]], Any]


@dataclass(frozen=True)
class Column:
    """A table's column, or a field nested in one."""

    name: str
    index: int
    # The keys that lead to a field inside a nested cell.
    path: tuple[str, ...] = ()
    # Applied in order, they convert the cell into the value that it stands for.
    resolvers: tuple[CellResolver, ...] = field(default=(), compare=False)

    def get_value(self, cells: Sequence[Any]) -> Any:
        """Return this column's value in the row `cells`."""
        value = get_nested_field(cells[self.index], self.path) if self.path else cells[self.index]
        for resolve_cell in self.resolvers:
            value = resolve_cell(value, cells)
        return value

    def get_normalized_text(self, cells: Sequence[Any]) -> str:
        """Return this column's value in the row `cells` as one line of text, with single spaces."""
        return " ".join(get_cell_text(self.get_value(cells)).split())


def _iterate_nested_columns(column: Column, value: Any) -> Iterator[Column]:
    """Yield a column for each field inside `value`, a cell of `column`, depth first."""
    if len(column.path) >= _MAX_NESTING_DEPTH:
        return
    for key, field_value in (parse_object(value) or {}).items():
        nested_column = Column(f"{column.name}.{key}", column.index, (*column.path, key))
        yield nested_column
        yield from _iterate_nested_columns(nested_column, field_value)


def _get_class_name(class_names: list[str], cell: Any, cells: Sequence[Any]) -> Any:
    if isinstance(cell, list):
        return [_get_class_name(class_names, element, cells) for element in cell]
    if not isinstance(cell, int) or cell >= len(class_names):
        return cell
    # Hugging Face marks a missing label with -1.
    return class_names[cell] if cell >= 0 else None


def _join_column_names(columns: Iterable[Column]) -> str:
    return ",".join(column.name for column in columns)


@dataclass
class Columns:
    """The columns of a table, by role.

    The columns that `read_options` names are assigned first. Any other role is detected when it is first requested.
    """

    table: Table
    read_options: ReadOptions
    columns_by_role: dict[str, list[Column]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sample_rows = [cells for _, cells in islice(self.table.iterate_rows(), _SAMPLE_ROW_COUNT)]
        self.top_level_columns = [self._create_column(name, index) for index, name in enumerate(self.table.header)]
        self._nested_columns = self._discover_nested_columns()
        self._all_columns = [*self.top_level_columns, *self._nested_columns]
        self._requested_roles: list[str] = []
        self.label_filters: list[RejectedLabelFilter] = []
        # The targets for which `target_expansion` has repeated each row.
        self.expanded_targets: tuple[str, ...] = ()
        # The cache of `threads.get_context_reader`.
        self.context_reader: Any = None
        self._assign_explicit_columns()
        self._assign_inherited_columns()

    def _create_column(self, name: str, index: int) -> Column:
        class_names = self.table.class_names.get(name)
        return Column(name, index, resolvers=(partial(_get_class_name, class_names),) if class_names else ())

    def _discover_nested_columns(self) -> list[Column]:
        """Return the distinct nested fields of the sample rows, in order of first appearance."""
        nested_columns: list[Column] = []
        for cells in self._sample_rows:
            for column in self.top_level_columns:
                nested_columns.extend(_iterate_nested_columns(column, column.get_value(cells)))
        return list(dict.fromkeys(nested_columns))

    def _assign_explicit_columns(self) -> None:
        for role, selector in self.read_options.columns.items():
            columns = self._resolve_selector(selector, role) or [self.get_column(selector)]
            for other_role, other_columns in self.columns_by_role.items():
                if set(columns) & set(other_columns):
                    raise StanceError(
                        f"{self.table.source}: {selector!r} cannot be both the {other_role} and the {role}."
                    )
            self.columns_by_role[role] = columns

    def _assign_inherited_columns(self) -> None:
        for role, selector in self.read_options.inherited_columns.items():
            if role in self.columns_by_role:
                continue
            if columns := self._filter_unassigned(self._resolve_selector(selector, role)):
                self.columns_by_role[role] = columns

    def _resolve_selector(self, selector: str, role: str = "") -> list[Column]:
        """Return the column whose name, dotted path or number is `selector`. For the label, `a,b,c` selects several."""
        indices = find_columns_by_name(selector, [column.name for column in self._all_columns])
        if len(indices) > 1:
            column_numbers = format_list(index + 1 for index in indices)
            raise StanceError(
                f"{self.table.source} has several columns {selector!r}. Select one by its number: {column_numbers}."
            )
        if indices:
            return [self._all_columns[indices[0]]]
        is_explicit_number = selector.isdecimal() and selector in self.read_options.columns.values()
        if is_explicit_number and 1 <= int(selector) <= len(self.top_level_columns):
            return [self.top_level_columns[int(selector) - 1]]
        if role != "label":
            return []
        matches = [self._resolve_selector(name.strip(" '\"")) for name in selector.strip("[]").split(",")]
        return [columns[0] for columns in matches] if all(matches) else []

    def get_column(self, selector: str) -> Column:
        """Return the column whose name, dotted path or number is `selector`, or raise StanceError."""
        columns = self._resolve_selector(selector)
        if not columns:
            names = format_list(column.name for column in self._all_columns)
            raise StanceError(f"{self.table.source} has no column {selector!r}. Its columns: {names}.")
        return columns[0]

    def _filter_unassigned(self, columns: list[Column]) -> list[Column]:
        """Return the `columns` that have no role yet."""
        column_lists = self.columns_by_role.values()
        return [column for column in columns if not any(column in role_columns for role_columns in column_lists)]

    def _contains_text(self, column: Column) -> bool:
        values = [column.get_value(cells) for cells in self._sample_rows]
        texts = [get_cell_text(value).strip() for value in values if not is_nested(value)]
        return any(text and not text.isdecimal() for text in texts)

    def _contains_only_objects(self, column: Column) -> bool:
        values = [column.get_value(cells) for cells in self._sample_rows if not is_blank([column.get_value(cells)])]
        return bool(values) and all(parse_object(value) is not None for value in values)

    def _contains_explicit_target(self, column: Column) -> bool:
        target_keys = {normalize_target(column.get_normalized_text(cells)) for cells in self._sample_rows}
        return not target_keys.isdisjoint(map(normalize_target, self.read_options.explicit_targets))

    def _detect_columns(self, role: str) -> list[Column]:
        """Return the candidates for `role`, from the first tier of aliases that has any."""
        is_text_or_target = role in ("text", "target")
        ignored_names = set(map(normalize_header, self.read_options.ignored_columns)) if is_text_or_target else set()
        for tier_index, indices in enumerate(find_alias_columns(role, self.table.header)):
            candidates = self._filter_unassigned([self.top_level_columns[index] for index in indices])
            candidates = [column for column in candidates if normalize_header(column.name) not in ignored_names]
            if role == "target" and self.read_options.explicit_targets and tier_index >= _FIRST_GENERIC_TARGET_TIER:
                # An explicit target overrides a column named Topic or the like, unless that column contains it.
                candidates = list(filter(self._contains_explicit_target, candidates))
            if role == "text":
                candidates = [column for column in candidates if not self._contains_only_objects(column)]
            if len(candidates) > 1 and is_text_or_target:
                candidates = list(filter(self._contains_text, candidates)) or candidates
            if candidates:
                return candidates[:1] if role in ("id", "coder") else candidates
        return []

    def has_detectable_column(self, role: str) -> bool:
        """Return whether any column has or could have `role`, without assigning it or rejecting an ambiguity."""
        return bool(self.columns_by_role[role] if role in self.columns_by_role else self._detect_columns(role))

    def find_columns(self, role: str) -> list[Column]:
        """Return the columns of `role`, or raise StanceError if it is ambiguous. Only the label may have several."""
        if role not in self.columns_by_role:
            candidates = self._detect_columns(role)
            if len(candidates) > 1:
                raise self._create_ambiguity_error(role, candidates)
            self.columns_by_role[role] = candidates
        if role not in self._requested_roles:
            self._requested_roles.append(role)
            self.columns_by_role[role] = [self._add_resolvers(column, role) for column in self.columns_by_role[role]]
        return self.columns_by_role[role]

    def _create_ambiguity_error(self, role: str, candidates: list[Column]) -> StanceError:
        names = [column.name for column in candidates]
        advice = format_column_option_advice(role)
        message = f"{self.table.source}: the columns {format_list(names)} could each be the {role}. {advice}"
        if role == "label":
            message += f" If each is one coder's labels, list them all, as {','.join(names)}, for a majority vote."
        return StanceError(message)

    def _add_resolvers(self, column: Column, role: str) -> Column:
        if role == "text":
            return replace(column, resolvers=(*column.resolvers, FullTextResolver(self.table, column.name)))
        if role != "label" or column.name == PREDICTION_COLUMN:
            return column
        # Numeric labels in `read_options.labels` override the file's class names.
        if any(normalize_label(label).isdecimal() for label in self.read_options.labels or ()):
            column = replace(column, resolvers=())
        has_coder = bool(self.columns_by_role.get("coder") or any(find_alias_columns("coder", self.table.header)))
        label_filters = []
        for other_column in self._filter_unassigned(self._all_columns):
            label_filter = create_label_filter(
                self.table.source, column.name, other_column.name, other_column.get_value, self._sample_rows, has_coder
            )
            if label_filter:
                label_filters.append(label_filter)
        self.label_filters += label_filters
        return replace(column, resolvers=(*column.resolvers, *label_filters))

    def find_column(self, role: str) -> Column | None:
        """Return the first column of `role`, or None if the table has none."""
        return next(iter(self.find_columns(role)), None)

    def require_column(self, role: str) -> Column:
        """Return the first column of `role`, or raise StanceError if the table has none."""
        if column := self.find_column(role):
            return column
        raise self.create_missing_column_error(role)

    def has_context(self) -> bool:
        """Return whether the table has a context column or a parent column."""
        return any([self.find_column("context"), self.find_column("parent")])

    def create_missing_column_error(self, role: str, advice: str = "") -> StanceError:
        """Return the error for a table with no column of `role`, which suggests any nested fields that match it."""
        suggestions = []
        for indices in find_alias_columns(role, [column.path[-1] for column in self._nested_columns]):
            candidates = [self._nested_columns[index] for index in indices]
            suggestions += [column.name for column in candidates if self._contains_text(column)]
        message = f"{self.table.source} has no {role} column among {format_list(self.table.header)}."
        if suggestions:
            message += f" Matching nested fields: {format_list(suggestions)}."
        if inherited_name := self.read_options.inherited_columns.get(role):
            message += f" The training file or an earlier file used the column {inherited_name!r}."
        example_name = suggestions[0] if suggestions else "NAME"
        return StanceError(f"{message} {advice}{format_column_option_advice(role, example_name)}")

    def use_prediction_column(self) -> None:
        """Give the label role to the `predicted_stance` column, if the table has one."""
        if PREDICTION_COLUMN in self.table.header:
            self.columns_by_role["label"] = [self.get_column(PREDICTION_COLUMN)]

    def ignore_role(self, role: str) -> None:
        """Treat the table as having no column of `role`."""
        self.columns_by_role[role] = []

    def get_names_by_role(self) -> dict[str, str]:
        """Return the column name of each role that was requested and has a column."""
        roles = [role for role in self._requested_roles if self.columns_by_role[role]]
        return {role: _join_column_names(self.columns_by_role[role]) for role in roles}

    def describe_roles(self) -> str:
        """Return a log message that names the column of each requested role."""
        name_by_role = self.get_names_by_role()
        if self.expanded_targets:
            name_by_role.pop("target", None)
        clauses = [f"{role} from {name!r}" for role, name in name_by_role.items()]
        if self.expanded_targets:
            noun = "target" if len(self.expanded_targets) == 1 else "each of the targets"
            clauses.append(f"a row for {noun} {format_list(self.expanded_targets, 10)}")
        if self.read_options.target and not self.columns_by_role.get("target"):
            clauses.insert(1, f"target {self.read_options.target!r} as given")
        status_names = {label_filter.status_name for label_filter in self.label_filters if label_filter.rejected_count}
        if status_names:
            clauses.append(f"without the labels rejected in {format_list(sorted(status_names))}")
        return f"Read {self.table.source}: {', '.join(clauses)}"

    def get_next_file_options(self) -> ReadOptions:
        """Return the options for a command's next file, in which columns selected by number are looked up by name."""
        next_options = self.read_options.get_next_file_options()
        inherited_columns = dict(next_options.inherited_columns)
        for role, columns in self.columns_by_role.items():
            if columns and role in (*self.read_options.columns, "text", "target"):
                inherited_columns[role] = _join_column_names(columns)
        return replace(next_options, inherited_columns=inherited_columns)

    def get_hints(self) -> ColumnHints:
        """Return the hints for reading a later file that has the same columns."""
        name_by_role = self.get_names_by_role()
        hinted_roles = ["text", "target", "group", "context"]
        if "parent" in name_by_role:
            hinted_roles += ["parent", "id"]
        column_by_role = {role: name for role, name in name_by_role.items() if role in hinted_roles}
        other_names = [name for name in self.table.header if name not in column_by_role.values()]
        ignored_indices: set[int] = set()
        for role in ("text", "target"):
            ignored_indices.update(*find_alias_columns(role, other_names))
        return ColumnHints(column_by_role, tuple(other_names[index] for index in sorted(ignored_indices)))
