"""Columns that divide the posts into groups: those of --by and --stratify."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stancelab.core.labels import normalize_label
from stancelab.errors import StanceError, format_list
from stancelab.study.date_parsing import DATE_ORDERS, PERIOD_FORMATTERS, parse_dates, strip_time
from stancelab.tables.columns import Column, Columns
from stancelab.tables.read_options import find_columns_by_name
from stancelab.utils.console import log

MAX_GROUP_COUNT = 20_000
# The group of the empty cells.
MISSING_VALUE_GROUP_NAME = "(none)"


def require_group_limit(group_count: int, source_description: str) -> None:
    """Raise StanceError if `source_description` makes more than MAX_GROUP_COUNT groups."""
    if group_count > MAX_GROUP_COUNT:
        raise StanceError(
            f"{source_description} makes over {MAX_GROUP_COUNT:,} groups. Use fewer, or for dates COLUMN:month."
        )


def _get_natural_sort_key(name: str) -> tuple[bool, list[Any]]:
    """Order numbers by value, so that 9 comes before 10."""
    tokens = re.split(r"((?:^-)?\d+(?:\.\d+)?)", name.casefold())
    return name == MISSING_VALUE_GROUP_NAME, [
        float(token) if index % 2 else token for index, token in enumerate(tokens)
    ]


@dataclass(frozen=True)
class Grouping:
    """The groups of one column."""

    column: Column
    # A key of PERIOD_FORMATTERS if the column holds dates.
    period: str | None
    group_names: list[str]
    # For each row.
    group_indices: np.ndarray

    @property
    def argument(self) -> str:
        """The grouping as --by and --stratify take it."""
        return f"{self.column.name}:{self.period}" if self.period else self.column.name


@dataclass
class GroupCollector:
    """Reads a column's cells row by row, and then makes a `Grouping` of them."""

    column: Column
    source: str
    period: str | None = None
    date_order: str | None = None
    _index_by_value: dict[str, int] = field(default_factory=dict)
    _first_line_by_value: dict[str, int] = field(default_factory=dict)
    _value_indices: "array[int]" = field(default_factory=lambda: array("i"))

    @classmethod
    def from_argument(cls, columns: Columns, argument: str, date_order: str | None) -> "GroupCollector":
        """Parse `COLUMN` or `COLUMN:PERIOD`."""
        if date_order not in (None, *DATE_ORDERS):
            raise StanceError(f"dates must be one of {format_list(DATE_ORDERS)}, got {date_order!r}.")
        name, colon, period = argument.rpartition(":")
        period = period.strip().casefold()
        if not colon or find_columns_by_name(argument, columns.table.header):
            collector = cls(columns.get_column(argument), columns.table.source)
        elif period in PERIOD_FORMATTERS:
            collector = cls(columns.get_column(name), columns.table.source, period, date_order)
        else:
            raise StanceError(
                f"Cannot group by {argument!r}. The period must be one of {format_list(PERIOD_FORMATTERS)}."
            )
        if collector.column == columns.find_column("text"):
            raise StanceError(f"Posts cannot be grouped by their text, the column {collector.column.name!r}.")
        return collector

    def add_row(self, line_number: int, cells: Sequence[Any]) -> None:
        """Take the next row of the table."""
        value = strip_time(self.column.get_value(cells)) if self.period else self.column.get_normalized_text(cells)
        if value not in self._index_by_value:
            self._index_by_value[value] = len(self._index_by_value)
            self._first_line_by_value[value] = line_number
            require_group_limit(len(self._index_by_value), f"The column {self.column.name!r}")
        self._value_indices.append(self._index_by_value[value])

    def _parse_periods(self, period: str) -> list[str]:
        location = f"{self.source}, column {self.column.name!r}"
        dates = parse_dates(self._first_line_by_value, period, self.date_order, location)
        if dates:
            log.info("%s: dates from %s to %s", location, min(dates.values()), max(dates.values()))
        return [PERIOD_FORMATTERS[period](dates[value]) if value else "" for value in self._index_by_value]

    def build_grouping(self) -> Grouping:
        """Return the groups in natural order. Values that differ in case or spacing take their commonest spelling."""
        values = self._parse_periods(self.period) if self.period else list(self._index_by_value)
        value_indices = np.array(self._value_indices)
        spelling_by_key: dict[str, str] = {}
        for index in np.argsort(-np.bincount(value_indices), kind="stable"):
            spelling_by_key.setdefault(normalize_label(values[index]), values[index])
        names = [spelling_by_key[normalize_label(value)] or MISSING_VALUE_GROUP_NAME for value in values]
        group_names = sorted(dict.fromkeys(names), key=_get_natural_sort_key)
        index_by_name = {name: index for index, name in enumerate(group_names)}
        group_indices = np.array([index_by_name[name] for name in names], np.int32)[value_indices]
        return Grouping(self.column, self.period, group_names, group_indices)


def create_by_collectors(columns: Columns, arguments: Sequence[str], date_order: str | None) -> list[GroupCollector]:
    """Return a collector for each --by column. The target's column is dropped, as shares are always by target."""
    collectors = [GroupCollector.from_argument(columns, argument, date_order) for argument in arguments]
    if len({collector.column for collector in collectors}) < len(collectors):
        raise StanceError(f"--by {format_list(arguments)} names one column twice.")
    return [collector for collector in collectors if collector.column != columns.find_column("target")]


def find_combinations(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of some columns of indices, sorted, and each row's index among them."""
    combination_indices = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        keys = combination_indices * (column.max() + 1) + column
        _, first_positions, combination_indices = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([column[first_positions] for column in columns], 1), combination_indices


def split_by_group(group_indices: np.ndarray, group_count: int) -> list[np.ndarray]:
    """Return, for each group, the ascending indices at which `group_indices` holds it. Negative values are in none."""
    sort_order = np.argsort(group_indices, kind="stable")
    return np.split(sort_order, group_indices[sort_order].searchsorted(np.arange(group_count)))[1:]
