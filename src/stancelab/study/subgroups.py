"""Finds the subgroup of a table, such as one area's posts, that a further round of coding may have been drawn from."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stancelab.core.labels import normalize_label
from stancelab.study.post_index import PostIndex
from stancelab.tables.table import get_cell_text

# Fewer posts share a value too easily by chance.
_MIN_POST_COUNT = 20


@dataclass(frozen=True)
class Subgroup:
    """The rows that have given values in some columns."""

    description: str
    row_mask: np.ndarray


def iterate_common_subgroups(index: PostIndex, row_indices: np.ndarray) -> Iterator[Subgroup]:
    """Yield the subgroups that contain all `row_indices`: by one column, largest first, then by all columns."""
    distinct_posts = index.distinct_posts
    # A post with copies can be in several subgroups.
    row_indices = row_indices[distinct_posts.copy_counts[distinct_posts.post_indices[row_indices]] == 1]
    if len(row_indices) < _MIN_POST_COUNT:
        return
    common_value_by_column_index = {}
    for column_index, cells in enumerate(zip(*index.read_cells(row_indices), strict=True)):
        if len(values := {normalize_label(get_cell_text(cell)) for cell in cells}) == 1:
            common_value_by_column_index[column_index] = values.pop()
    row_matches = [
        [
            normalize_label(get_cell_text(cells[column_index])) == value
            for column_index, value in common_value_by_column_index.items()
        ]
        for _, cells in index.columns.table.iterate_rows()
    ]
    subgroups = [
        Subgroup(f"{value[:40]!r} in the column {index.columns.table.header[column_index]!r}", row_mask)
        for (column_index, value), row_mask in zip(
            common_value_by_column_index.items(), np.array(row_matches, bool).T, strict=True
        )
        if not row_mask[index.post_row_indices].all()
    ]
    yield from sorted(subgroups, key=lambda subgroup: -subgroup.row_mask.sum())
    if len(subgroups) > 1:
        description = " and ".join(subgroup.description for subgroup in subgroups)
        yield Subgroup(description, np.all([subgroup.row_mask for subgroup in subgroups], 0))
