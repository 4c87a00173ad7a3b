"""A post with each coder's label, and the linking of one post's rows across coders' files."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np
from rapidfuzz import fuzz
from rapidfuzz.distance import Indel

from stancelab.core.labels import UNLABELLED, LabelSet
from stancelab.core.posts import (
    normalize_context,
    normalize_for_comparison,
    normalize_for_deduplication,
    normalize_target,
)
from stancelab.datasets.annotations import get_majority_label
from stancelab.datasets.label_conflicts import normalize_id
from stancelab.study.design import ASSUMED_RANDOM_DRAW, RANDOM_DRAW, STRATIFIED_DRAW, DrawRecord
from stancelab.study.legacy_records import LegacyRecord
from stancelab.study.post_index import compute_post_hash, get_text_bits, normalize_post

_MIN_SIMILARITY_PERCENT = 70
# If a post's rows differ in their `draw`, the first of these wins.
_SAMPLING_METHOD_PRECEDENCE = (ASSUMED_RANDOM_DRAW, STRATIFIED_DRAW, RANDOM_DRAW)


@dataclass(eq=False)
class AnnotatedPost:
    """One row of a coded file, or the rows of one post in several."""

    # Each is "" if the file has none.
    id: str
    target: str
    text: str
    # The cell of the `draw` column.
    sampling_method: str = ""
    # One for each sample that drew the post.
    records: list[DrawRecord] = field(default_factory=list)
    legacy_records: list[LegacyRecord] = field(default_factory=list)
    duplicate_count: int = 0
    # Label indices by coder, and by model. Predictions are compared with the annotations, and never decide a label.
    annotations: dict[str, int] = field(default_factory=dict)
    predictions: dict[str, int] = field(default_factory=dict)
    # The label that someone wrote in a merged file in place of the majority's.
    adjudicated_label: int = UNLABELLED
    notes: list[str] = field(default_factory=list)
    # The cells of the --show columns, by column.
    shown_cells: dict[str, str] = field(default_factory=dict)
    # The post's text in its other rows, where it differs.
    other_texts: list[str] = field(default_factory=list)
    # Whether a row of it has no label although a later row of that coder has one.
    is_skipped: bool = False
    # None if the file has no context column.
    context: str | None = None

    @property
    def label(self) -> int:
        """The adjudicated label, or else the majority's label. UNLABELLED for a tie."""
        return (
            self.adjudicated_label
            if self.adjudicated_label != UNLABELLED
            else get_majority_label(list(self.annotations.values()))
        )

    @property
    def was_drawn_as_reply(self) -> bool:
        """Whether it has a record whose hash includes a context."""
        if not self.records:
            return False
        text_hash = compute_post_hash(self.text)
        record_hash = self.records[0].post_hash
        return record_hash != text_hash and get_text_bits(record_hash) == get_text_bits(text_hash)

    @property
    def is_coded(self) -> bool:
        """Whether anyone has given the post a label."""
        return bool(self.annotations) or self.adjudicated_label != UNLABELLED

    def get_label_distribution(self, label_count: int) -> np.ndarray:
        """Return the one-hot label. A tie is split between its labels, since dropping hard posts biases a share."""
        label_indices = [self.label] if self.label != UNLABELLED else list(self.annotations.values())
        label_counts = np.bincount(label_indices, minlength=label_count)
        is_most_frequent = label_counts == label_counts.max()
        distribution: np.ndarray = is_most_frequent / is_most_frequent.sum()
        return distribution

    def merge_row(self, row: "AnnotatedPost") -> None:
        """Add what another row of the same post says."""
        self.id = self.id or row.id
        self.target = self.target or row.target
        self.text = self.text or row.text
        if not self.context and row.context is not None:
            self.context = row.context
        if row.text and row.text != self.text and row.text not in self.other_texts:
            self.other_texts.append(row.text)
        self.sampling_method = next(
            (method for method in _SAMPLING_METHOD_PRECEDENCE if method in (self.sampling_method, row.sampling_method)),
            self.sampling_method or row.sampling_method,
        )
        self.records = list(dict.fromkeys(self.records + row.records))
        self.legacy_records = list(dict.fromkeys(self.legacy_records + row.legacy_records))
        self.duplicate_count = max(self.duplicate_count, row.duplicate_count)
        self.annotations |= row.annotations
        self.predictions |= row.predictions
        if row.adjudicated_label != UNLABELLED:
            self.adjudicated_label = row.adjudicated_label
        self.notes = list(dict.fromkeys(self.notes + row.notes))
        self.shown_cells = row.shown_cells | self.shown_cells
        self.is_skipped |= row.is_skipped


@dataclass(frozen=True)
class AnnotationSet:
    """The posts of some coded files."""

    posts: list[AnnotatedPost]
    labels: LabelSet

    @property
    def coders(self) -> list[str]:
        """The names of the coders who gave a label."""
        return list(dict.fromkeys(coder for post in self.posts for coder in post.annotations))

    @property
    def models(self) -> list[str]:
        """The names of the models that gave a prediction."""
        return list(dict.fromkeys(model for post in self.posts for model in post.predictions))


def is_edited_copy(first_text: str, second_text: str) -> bool:
    """Return whether two texts with one ID can be one post: one is missing, truncated or slightly changed."""
    first_key = normalize_for_deduplication(first_text)
    second_key = normalize_for_deduplication(second_text)
    if first_key.startswith(second_key) or second_key.startswith(first_key):
        return True
    return fuzz.ratio(first_key, second_key) >= _MIN_SIMILARITY_PERCENT


def _differs_by_deletions(first_text: str, second_text: str) -> bool:
    """Return whether one text is the other with characters removed, as when links are stripped or become "?"."""
    texts = [normalize_post(text).casefold().replace("?", "") for text in (first_text, second_text)]
    return Indel.distance(texts[0], texts[1]) == abs(len(texts[0]) - len(texts[1]))


def get_sampling_record_key(row: AnnotatedPost) -> Hashable:
    """Return what identifies a drawn post whatever was done to its other cells, or "" if it has no record."""
    if row.records:
        return row.records[0].frame.target_hash, row.records[0].post_hash
    return row.legacy_records[0] if row.legacy_records else ""


def _get_id_and_text_key(row: AnnotatedPost) -> Hashable:
    return row.id and row.text and (normalize_id(row.id), normalize_for_comparison(row.text))


def _get_text_and_context_key(row: AnnotatedPost) -> Hashable:
    return row.context and row.text and (normalize_for_comparison(row.text), normalize_context(row.context))


def _get_text_key(row: AnnotatedPost) -> Hashable:
    return normalize_for_comparison(row.text)


def _get_normalized_text_key(row: AnnotatedPost) -> Hashable:
    return normalize_for_deduplication(row.text)


def _get_id_key(row: AnnotatedPost) -> Hashable:
    return normalize_id(row.id)


_KeyFunction = Callable[[AnnotatedPost], Hashable]
# From the most reliable to the least. An empty key matches nothing.
_KEY_FUNCTIONS: tuple[_KeyFunction, ...] = (
    get_sampling_record_key,
    _get_id_and_text_key,
    _get_text_and_context_key,
    _get_text_key,
    _get_normalized_text_key,
    _get_id_key,
)


def _is_same_post(row: AnnotatedPost, post: AnnotatedPost, get_key: _KeyFunction, is_key_repeated: bool) -> bool:
    if get_key is get_sampling_record_key:
        return True
    if row.records and post.records and row.records[0].post_hash != post.records[0].post_hash:
        return False
    has_other_context = (
        row.context and post.context and normalize_context(row.context) != normalize_context(post.context)
    )
    if has_other_context and get_key is not _get_id_and_text_key:
        return False
    if get_key is _get_id_key:
        return not is_key_repeated and is_edited_copy(row.text, post.text)
    if get_key is _get_normalized_text_key and not _differs_by_deletions(row.text, post.text):
        return False
    # A text that repeats under several IDs is several posts. A model predicts the same for all of them.
    return get_key is _get_id_and_text_key or not (is_key_repeated and row.id and post.id) or bool(row.predictions)


class RecordLinker:
    """Gathers coders' rows into one `AnnotatedPost` for each post, whatever their order."""

    def __init__(self) -> None:
        self.posts: list[AnnotatedPost] = []
        self._posts_by_key: dict[_KeyFunction, dict[Hashable, list[AnnotatedPost]]] = {
            get_key: {} for get_key in _KEY_FUNCTIONS
        }

    def has_candidate(self, row: AnnotatedPost) -> bool:
        """Return whether `row` could be linked to one of the posts."""
        return any(get_key(row) in self._posts_by_key[get_key] for get_key in (_get_normalized_text_key, _get_id_key))

    def add_rows(self, rows: list[AnnotatedPost], add_new_posts: bool = True) -> None:
        """Add one coder's rows. No two of them are linked to the same post."""
        linked_posts: set[AnnotatedPost] = set()
        for get_key in _KEY_FUNCTIONS:
            rows = self._link_rows(rows, get_key, linked_posts)
        for post in linked_posts:
            self._index_post(post, is_new=False)
        if add_new_posts:
            self.posts += rows
            for post in rows:
                self._index_post(post, is_new=True)

    def _index_post(self, post: AnnotatedPost, is_new: bool) -> None:
        for get_key, posts_by_key in self._posts_by_key.items():
            if (key := get_key(post)) and (is_new or key not in posts_by_key):
                posts_by_key.setdefault(key, []).append(post)

    def _find_candidates(self, row: AnnotatedPost, get_key: _KeyFunction) -> Iterator[AnnotatedPost]:
        # A record holds its target.
        ignores_target = not row.target or (get_key is get_sampling_record_key and row.records)
        for post in self._posts_by_key[get_key].get(get_key(row), ()):
            if ignores_target or not post.target or normalize_target(row.target) == normalize_target(post.target):
                yield post

    def _link_rows(
        self, rows: list[AnnotatedPost], get_key: _KeyFunction, linked_posts: set[AnnotatedPost]
    ) -> list[AnnotatedPost]:
        """Return the rows that this key leaves unlinked."""
        if not self.posts:
            return rows
        keys = [(get_key(row), normalize_target(row.target)) for row in rows]
        key_counts = Counter(keys)
        candidates_by_key: dict[Hashable, deque[AnnotatedPost]] = {}
        unlinked_rows = []
        for row, key in zip(rows, keys, strict=True):
            if key not in candidates_by_key:
                candidates_by_key[key] = deque(
                    post for post in self._find_candidates(row, get_key) if post not in linked_posts
                )
                key_counts[key] = max(key_counts[key], len(candidates_by_key[key]))
            candidates = candidates_by_key[key]
            is_available = candidates and candidates[0] not in linked_posts
            if is_available and _is_same_post(row, candidates[0], get_key, key_counts[key] > 1):
                post = candidates.popleft()
                post.merge_row(row)
                linked_posts.add(post)
            else:
                unlinked_rows.append(row)
        return unlinked_rows
