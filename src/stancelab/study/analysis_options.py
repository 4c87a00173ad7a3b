"""The options --cluster, --weight and --per, and the columns that they name."""

import math
import re
import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from stancelab.datasets.label_conflicts import normalize_id
from stancelab.errors import StanceError
from stancelab.study.post_index import ColumnCollector, hash_string
from stancelab.tables.columns import Column, Columns
from stancelab.tables.read_options import find_columns_by_name
from stancelab.tables.table import FormattedCell, get_cell_text
from stancelab.utils.console import log

# As the value of --cluster, it turns the model's default off.
NO_CLUSTER = "none"
# A post with one of these is a cluster of its own: not all deleted accounts are one author.
_MISSING_IDS = {"", "na", "n/a", "#n/a", "nan", "null", "[deleted]", "[removed]"}
_SUFFIX_MULTIPLIERS = {"k": 1e3, "m": 1e6, "万": 1e4}
_WEIGHT_PATTERN = re.compile(r"\+?([\d.,]+(?:e[+-]?\d+)?)([km万]?)")
_NUMBER_PATTERN_BY_DECIMAL_MARK = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d*)?(?:e.*)?"),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?(?:e.*)?"),
}
_MAX_WEIGHT = 1e100
# A column with an integer this large holds counts, and not survey weights.
_MIN_WEIGHT_OF_COUNT_COLUMN = 20


@dataclass
class ClusterCollector:
    """Reads a column of thread or author IDs."""

    column: Column
    _hashes: "array[int]" = field(default_factory=lambda: array("Q"))

    def add_row(self, line_number: int, cells: Sequence[Any]) -> None:
        """Append the value of the next row of the table."""
        value = self.column.get_normalized_text(cells)
        # IDs are case-sensitive, as video IDs are. A missing ID gets its row index as a unique hash.
        is_missing = value.casefold() in _MISSING_IDS
        self._hashes.append(len(self._hashes) if is_missing else hash_string(normalize_id(value)))

    @cached_property
    def cluster_ids(self) -> np.ndarray:
        """Each row's cluster."""
        return np.array(self._hashes)


def _parse_weight(text: str, decimal_mark: str) -> float:
    """Return NaN if `text` is no non-negative number with this decimal mark."""
    match = _WEIGHT_PATTERN.fullmatch(re.sub(r"[\s'’]", "", unicodedata.normalize("NFKC", text)).casefold())
    if not match or not _NUMBER_PATTERN_BY_DECIMAL_MARK[decimal_mark].fullmatch(match[1]):
        return math.nan
    digits = match[1].replace("," if decimal_mark == "." else ".", "").replace(",", ".")
    try:
        weight = float(digits) * _SUFFIX_MULTIPLIERS.get(match[2], 1)
    except ValueError:
        return math.nan
    return weight if weight <= _MAX_WEIGHT else math.nan


@dataclass
class WeightCollector:
    """Reads a column of non-negative numbers, such as 1234, 1,234, 0,5 or 1.2K."""

    column: Column
    source: str
    # Each distinct cell's index and first line. A cell that holds a number, and not a text, is stored as a float.
    _index_and_line_by_value: dict[str | float, tuple[int, int]] = field(default_factory=dict)
    _value_indices: "array[int]" = field(default_factory=lambda: array("i"))

    def add_row(self, line_number: int, cells: Sequence[Any]) -> None:
        """Append the value of the next row of the table."""
        cell = self.column.get_value(cells)
        cell = cell.value if isinstance(cell, FormattedCell) else cell
        value = cell if isinstance(cell, float) and 0 <= cell <= _MAX_WEIGHT else get_cell_text(cell)
        index, _ = self._index_and_line_by_value.setdefault(value, (len(self._index_and_line_by_value), line_number))
        self._value_indices.append(index)

    def _describe_value(self, index: int) -> str:
        value, (_, line_number) = list(self._index_and_line_by_value.items())[index]
        return f"{self.source}, line {line_number}: the weight {str(value)[:40]!r} in the column {self.column.name!r}"

    def _parse_values(self, decimal_mark: str) -> np.ndarray:
        values = (
            _parse_weight(value, decimal_mark) if isinstance(value, str) else value
            for value in self._index_and_line_by_value
        )
        return np.fromiter(values, float)

    def get_weights(self, post_row_indices: np.ndarray) -> np.ndarray:
        """Return each row's weight, with one decimal mark for the whole column.

        Raises:
            StanceError: A post's weight is invalid, the decimal mark is ambiguous, or all weights are 0.
        """
        value_indices = np.array(self._value_indices)
        used_indices = np.unique(value_indices[post_row_indices])
        candidate_values = [self._parse_values(decimal_mark) for decimal_mark in ".,"]
        valid_candidates = [values for values in candidate_values if not np.isnan(values[used_indices]).any()]
        if not valid_candidates:
            values = min(candidate_values, key=lambda candidate: np.isnan(candidate[used_indices]).sum())
            invalid_index = used_indices[np.isnan(values[used_indices])][0]
            raise StanceError(f"{self._describe_value(invalid_index)} is not a number of 0 or more. Correct it.")
        values = valid_candidates[0]
        # Where both marks fit, the point is taken if the other cells make it plausible: 1,234 among counts, or 1.234
        # among survey weights.
        differences = (values - valid_candidates[-1])[used_indices]
        has_counts = values[used_indices][differences == 0].max(initial=0) >= _MIN_WEIGHT_OF_COUNT_COLUMN
        is_ambiguous = differences < 0 if has_counts else differences > 0
        if is_ambiguous.any():
            raise StanceError(
                f"{self._describe_value(used_indices[is_ambiguous][0])} could have a decimal mark or a thousands "
                "separator. Write the column without thousands separators, or with four decimals."
            )
        if not values[used_indices].any():
            raise StanceError(f"{self.source}: every weight in the column {self.column.name!r} is 0.")
        return values[value_indices]


@dataclass(frozen=True)
class AnalysisOptions:
    """Which population the shares are about: how posts are weighted, and which of them are dependent."""

    cluster: ClusterCollector | None = None
    weight: WeightCollector | None = None
    per: ClusterCollector | None = None

    @classmethod
    def from_arguments(
        cls, columns: Columns, cluster: str | None, weight: str | None, per: str | None
    ) -> "AnalysisOptions":
        """Look up the named columns. Without `cluster`, the column that grouped the model's folds is used."""
        if weight and per:
            raise StanceError(f"Give either weight or per, got weight={weight!r} and per={per!r}.")
        if cluster is None:
            cluster_column = columns.find_column("group")
            if cluster_column:
                log.info(
                    "Clustering by %r, the model's group column. --cluster none turns it off.", cluster_column.name
                )
        elif cluster.casefold() in ("", NO_CLUSTER) and not find_columns_by_name(NO_CLUSTER, columns.table.header):
            cluster_column = None
        else:
            cluster_column = columns.get_column(cluster)
        return cls(
            cluster=ClusterCollector(cluster_column) if cluster_column else None,
            weight=WeightCollector(columns.get_column(weight), columns.table.source) if weight else None,
            per=ClusterCollector(columns.get_column(per)) if per else None,
        )

    @property
    def collectors(self) -> list[ColumnCollector]:
        """The collectors that `build_post_index` must fill."""
        return [collector for collector in (self.cluster, self.weight, self.per) if collector]

    @property
    def clusterings(self) -> list[ClusterCollector]:
        """The columns within whose values posts are dependent. One author's posts are, if each author counts once."""
        collector_by_column = {collector.column: collector for collector in (self.cluster, self.per) if collector}
        return list(collector_by_column.values())


def compute_per_weights(cluster_ids: np.ndarray) -> np.ndarray:
    """Return weights that add up to 1 within each cluster."""
    _, cluster_indices, row_counts = np.unique(cluster_ids, return_inverse=True, return_counts=True)
    weights: np.ndarray = 1 / row_counts[cluster_indices]
    return weights
