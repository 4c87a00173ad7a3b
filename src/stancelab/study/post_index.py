"""An index of a table of posts, built in one pass. It keeps a few numbers for each row, and no text."""

import hashlib
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

import numpy as np

from stancelab.core.posts import Posts, clean_text, normalize_context, normalize_for_deduplication, normalize_target
from stancelab.datasets.label_conflicts import normalize_id
from stancelab.errors import StanceError
from stancelab.inference.inputs import iterate_input_rows
from stancelab.tables.columns import Columns
from stancelab.tables.table import validate_post_text
from stancelab.tables.threads import get_context_reader

# The index of a target or post that the table lacks, and the target index and post index of a row without a text.
MISSING_INDEX = -1
NORMALIZED_TEXT_HASH_BYTES = 6
# A reply's context changes only this many low bytes of its hash.
_CONTEXT_HASH_BYTES = 4
_RANDOM_KEY_SEED = "subsample\t"
_RETWEET_PREFIX_PATTERN = re.compile(r"(?:RT @\w+:? )+")


def hash_string(value: str, byte_count: int = 8) -> int:
    """Return a hash of `value` that is the same in every process and version. Coders' files store these."""
    return int.from_bytes(hashlib.blake2b(value.encode(errors="ignore"), digest_size=byte_count).digest())


def mix_hashes(first_hashes: np.ndarray, second_hashes: np.ndarray | int) -> np.ndarray:
    """Combine unsigned 64-bit hashes elementwise, with the finalizer of SplitMix64."""
    state = first_hashes * np.uint64(0x9E3779B97F4A7C15) + np.asarray(second_hashes, np.uint64)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed_hashes: np.ndarray = state ^ (state >> np.uint64(31))
    return mixed_hashes


def convert_to_uniform(hashes: np.ndarray) -> np.ndarray:
    """Convert unsigned 64-bit hashes to floats from 0 to below 1."""
    return (hashes >> np.uint64(11)) / 2**53


def normalize_post(text: str) -> str:
    """Return the repaired text without a retweet's prefix. Only posts that are equal in this share a label."""
    cleaned_text = clean_text(text)
    prefix = _RETWEET_PREFIX_PATTERN.match(cleaned_text)
    return cleaned_text[prefix.end() :] if prefix else cleaned_text


def _add_context(text_hash: int, context_key: str) -> int:
    return text_hash ^ hash_string(context_key, _CONTEXT_HASH_BYTES) if context_key else text_hash


def compute_post_hash(text: str, context: str | None = None) -> int:
    """Return the identity of a post, which its exact duplicates and its retweets share if their contexts are equal."""
    return _add_context(hash_string(normalize_post(text)), normalize_post(context or ""))


def get_text_bits(post_hash: int) -> int:
    """Return the part of a `compute_post_hash` value that does not depend on the context."""
    return post_hash >> 8 * _CONTEXT_HASH_BYTES


def compute_normalized_text_hash(text: str, context: str | None = None) -> int:
    """Return a hash of the unrepaired text that ignores case, links, mentions and punctuation, as 0.3.0 stored it."""
    text_hash = hash_string(normalize_for_deduplication(text, repair=False), NORMALIZED_TEXT_HASH_BYTES)
    return _add_context(text_hash, normalize_context(context or ""))


class ColumnCollector(Protocol):
    """Reads one column's cells while the index is built."""

    def add_row(self, line_number: int, cells: Sequence[Any]) -> None:
        """Take the next row of the table."""


class ValueIndex:
    """Maps a value to the indices at which an array holds it."""

    def __init__(self, values: np.ndarray) -> None:
        self._sort_order = np.argsort(values, kind="stable")
        self._sorted_values = values[self._sort_order]

    def find_indices(self, value: int) -> np.ndarray:
        """Return the indices of `value`, in ascending order."""
        cast_value = self._sorted_values.dtype.type(value)
        start = self._sorted_values.searchsorted(cast_value)
        return self._sort_order[start : self._sorted_values.searchsorted(cast_value, "right")]


@dataclass(frozen=True)
class DistinctPosts:
    """A partition of the rows into sets of duplicates about one target."""

    # For each row, the index of its post, or MISSING_INDEX.
    post_indices: np.ndarray
    # For each post.
    first_row_indices: np.ndarray
    copy_counts: np.ndarray

    @classmethod
    def from_hashes(cls, hashes: np.ndarray, target_indices: np.ndarray) -> "DistinctPosts":
        """Group the rows that have equal hashes and targets."""
        row_indices = np.flatnonzero(target_indices != MISSING_INDEX)
        keys = mix_hashes(hashes[row_indices], target_indices[row_indices].astype(np.uint64))
        _, first_indices, inverse_indices, copy_counts = np.unique(keys, True, True, True)
        post_indices = np.full(len(hashes), MISSING_INDEX)
        post_indices[row_indices] = inverse_indices
        return cls(post_indices, row_indices[first_indices], copy_counts)

    def __len__(self) -> int:
        return len(self.first_row_indices)

    def find_row_indices(self, post_mask: np.ndarray) -> np.ndarray:
        """Return the row indices of the posts that `post_mask` selects, in ascending order."""
        return np.flatnonzero(post_mask[self.post_indices] & (self.post_indices != MISSING_INDEX))


@dataclass(frozen=True)
class PostIndex:
    """The identity of each row of a table of posts."""

    columns: Columns
    targets: list[str]
    # Gives a target's canonical spelling, or raises StanceError for an unknown target.
    match_target: Callable[[str], str]
    # For each row.
    target_indices: np.ndarray
    post_hashes: np.ndarray
    id_hashes: np.ndarray
    # Whether the table has contexts and the hashes include them.
    uses_context: bool = False

    @property
    def source(self) -> str:
        """The table's name in messages."""
        return self.columns.table.source

    @cached_property
    def post_row_indices(self) -> np.ndarray:
        """The indices of the rows that have a text."""
        return np.flatnonzero(self.target_indices != MISSING_INDEX)

    @cached_property
    def row_counts(self) -> np.ndarray:
        """The number of rows about each target."""
        return np.bincount(self.target_indices[self.post_row_indices], minlength=len(self.targets))

    @cached_property
    def distinct_posts(self) -> DistinctPosts:
        """The sets of exact duplicates and retweets."""
        return DistinctPosts.from_hashes(self.post_hashes, self.target_indices)

    @cached_property
    def random_keys(self) -> np.ndarray:
        """For each row, a uniform hash from 0 to 1 of its post and target, independent of every draw of `sample`."""
        salts = np.array(
            [hash_string(_RANDOM_KEY_SEED + normalize_target(target)) for target in self.targets], np.uint64
        )
        return convert_to_uniform(mix_hashes(self.post_hashes, salts[self.target_indices]))

    @cached_property
    def normalized_text_hashes(self) -> np.ndarray:
        """Each row's `compute_normalized_text_hash`. The table is read again for it."""
        input_rows = iterate_input_rows(self.columns)
        return np.fromiter(
            (self.compute_normalized_text_hash(text, context) for _, text, _, context in input_rows), np.uint64
        )

    def compute_post_hash(self, text: str, context: str | None) -> int:
        """Return the entry that a post would have in `post_hashes`."""
        return compute_post_hash(text, context if self.uses_context else None)

    def compute_normalized_text_hash(self, text: str, context: str | None) -> int:
        """Return the entry that a post would have in `normalized_text_hashes`."""
        return compute_normalized_text_hash(text, context if self.uses_context else None)

    @cached_property
    def has_unique_ids(self) -> bool:
        """Whether an ID column tells each target's rows apart. IDs that Excel has rounded do not."""
        keys = self.id_hashes[self.post_row_indices] + self.target_indices[self.post_row_indices]
        return self.columns.find_column("id") is not None and len(np.unique(keys)) == len(keys)

    @cached_property
    def _target_index_by_key(self) -> dict[str, int]:
        return {normalize_target(target): index for index, target in enumerate(self.targets)}

    def find_target_index(self, name: str) -> int | None:
        """Return the index of a coded row's target: None for any target, and MISSING_INDEX if no row is about it."""
        if not name:
            return 0 if len(self.targets) == 1 else None
        try:
            return self._target_index_by_key.get(normalize_target(self.match_target(name)), MISSING_INDEX)
        except StanceError:
            return MISSING_INDEX

    @cached_property
    def _row_indices_by_post_hash(self) -> ValueIndex:
        return ValueIndex(self.post_hashes)

    @cached_property
    def _row_indices_by_normalized_text_hash(self) -> ValueIndex:
        return ValueIndex(self.normalized_text_hashes)

    @cached_property
    def _row_indices_by_id_hash(self) -> ValueIndex:
        return ValueIndex(self.id_hashes)

    def find_row_indices_by_post_hash(self, post_hash: int, target_index: int | None) -> np.ndarray:
        """Return the row indices of one post about one target, or about any target for None."""
        return self._filter_by_target(self._row_indices_by_post_hash.find_indices(post_hash), target_index)

    def find_row_indices_by_normalized_text_hash(
        self, normalized_text_hash: int, target_index: int | None
    ) -> np.ndarray:
        """Return the row indices with this normalized-text hash about one target, or about any target for None."""
        return self._filter_by_target(
            self._row_indices_by_normalized_text_hash.find_indices(normalized_text_hash), target_index
        )

    def find_row_indices_by_id(self, post_id: str, target_index: int | None) -> np.ndarray:
        """Return the row indices with this ID about one target, or about any target for None."""
        return self._filter_by_target(
            self._row_indices_by_id_hash.find_indices(hash(normalize_id(post_id))), target_index
        )

    def _filter_by_target(self, row_indices: np.ndarray, target_index: int | None) -> np.ndarray:
        row_indices = row_indices[self.target_indices[row_indices] != MISSING_INDEX]
        return row_indices if target_index is None else row_indices[self.target_indices[row_indices] == target_index]

    def restrict(self, row_mask: np.ndarray) -> "PostIndex":
        """Return an index in which only the selected rows are posts."""
        return replace(self, target_indices=np.where(row_mask, self.target_indices, MISSING_INDEX))

    def read_cells(self, row_indices: Iterable[int]) -> list[list[Any]]:
        """Read the cells of `row_indices` again, in that order."""
        requested_indices = list(map(int, row_indices))
        cells_by_row_index: dict[int, list[Any]] = {row_index: [] for row_index in requested_indices}
        table_rows = islice(self.columns.table.iterate_rows(), max(requested_indices, default=-1) + 1)
        for row_index, (_, cells) in enumerate(table_rows):
            if row_index in cells_by_row_index:
                cells_by_row_index[row_index] = cells
        return [cells_by_row_index[row_index] for row_index in requested_indices]

    def to_posts(self, row_indices: Sequence[int] | np.ndarray, row_cells: Sequence[Sequence[Any]]) -> Posts:
        """Return the posts of `row_indices`, given their cells. Without unique IDs, a row's number is its ID."""
        text_column = self.columns.require_column("text")
        texts = [validate_post_text(text_column.get_value(cells)) for cells in row_cells]
        context_reader = get_context_reader(self.columns)
        contexts = [context_reader.get_context(cells) for cells in row_cells] if context_reader else []
        posts = Posts.from_texts(
            texts, [self.targets[self.target_indices[row_index]] for row_index in row_indices], contexts=contexts
        )
        if self.has_unique_ids:
            posts.ids[:] = map(self.columns.require_column("id").get_normalized_text, row_cells)
        else:
            posts.ids[:] = [str(self.columns.table.get_source_row_number(row_index)) for row_index in row_indices]
        return posts

    def read_posts(self, row_indices: Sequence[int] | np.ndarray) -> Posts:
        """Read the posts of `row_indices` again, in that order."""
        return self.to_posts(row_indices, self.read_cells(row_indices))


def build_post_index(
    columns: Columns,
    collectors: Sequence[ColumnCollector] = (),
    match_target: Callable[[str], str] = str,
    use_context: bool = True,
) -> PostIndex:
    """Index a table in one pass, in which each of `collectors` also gets every row.

    With `use_context=False`, equal replies to different posts are duplicates.

    Raises:
        StanceError: The table has no post, or `match_target` rejects one of its targets.
    """
    id_column = columns.find_column("id")
    target_indices = array("i")
    post_hashes = array("Q")
    id_hashes = array("q")
    targets: list[str] = []
    target_index_by_key: dict[str, int] = {}
    target_index_by_spelling: dict[str, int] = {}
    for row_index, ((line_number, cells), text, target, context) in enumerate(iterate_input_rows(columns)):
        post_text = normalize_post(text)
        if post_text and target not in target_index_by_spelling:
            try:
                canonical_target = match_target(target)
            except StanceError as error:
                raise StanceError(f"{columns.table.source}, line {line_number}: {error}") from error
            target_index_by_spelling[target] = target_index_by_key.setdefault(
                normalize_target(canonical_target), len(targets)
            )
            if len(target_index_by_key) > len(targets):
                targets.append(canonical_target)
        target_indices.append(target_index_by_spelling[target] if post_text else MISSING_INDEX)
        post_hash = hash_string(post_text)
        post_hashes.append(_add_context(post_hash, normalize_post(context)) if context and use_context else post_hash)
        row_number = columns.table.get_source_row_number(row_index)
        id_hashes.append(hash(normalize_id(id_column.get_normalized_text(cells)) if id_column else str(row_number)))
        for collector in collectors:
            collector.add_row(line_number, cells)
    if not targets:
        raise StanceError(f"{columns.table.source} has no posts.")
    return PostIndex(
        columns=columns,
        targets=targets,
        match_target=match_target,
        target_indices=np.array(target_indices),
        post_hashes=np.array(post_hashes),
        id_hashes=np.array(id_hashes),
        uses_context=use_context and columns.has_context(),
    )
