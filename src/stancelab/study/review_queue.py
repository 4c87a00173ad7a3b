"""A table's predictions in ascending order of confidence, with a reviewer's corrections."""

import threading
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from stancelab.core.posts import normalize_for_comparison
from stancelab.core.text_repair import repair_text
from stancelab.datasets.correction_file import CorrectionFile, get_correction_key
from stancelab.errors import ConflictError, StanceError
from stancelab.inference.batch_prediction import PredictionJob
from stancelab.tables.read_options import CONTEXT_COLUMN
from stancelab.utils.hashing import hash_json


class ReviewStatus(StrEnum):
    """What a person has done with a prediction."""

    UNREVIEWED = "unreviewed"
    REVIEWED = "reviewed"
    # Reviewed, and given another label than the model's.
    CHANGED = "changed"


@dataclass(frozen=True)
class ReviewFilter:
    """Selects posts. None selects all."""

    target: str | None = None
    prediction: str | None = None
    status: ReviewStatus | None = None
    # Words that the text must all contain, in any case.
    search: str = ""


@dataclass(frozen=True)
class ReviewPost:
    """What a reviewer sees of one post."""

    # The position in the queue.
    index: int
    # Identifies the post, so that a page left open from another file cannot label it.
    key: str
    id: str
    target: str
    text: str
    # What the post replies to, or "".
    context: str
    # The number of rows that have this post.
    row_count: int
    is_in_training: bool
    # None for a post that the model cannot read.
    prediction: str | None
    probabilities: list[float] | None
    correction: str | None


@dataclass(frozen=True)
class ReviewCounts:
    """The post counts of the whole queue, regardless of any filter."""

    post_count: int
    reviewed_count: int
    changed_count: int


@dataclass(frozen=True)
class ReviewPage:
    """Some of the posts that a filter selects."""

    posts: list[ReviewPost]
    match_count: int
    # The `start` that gives the following posts, or None after the last.
    next_start: int | None
    counts: ReviewCounts


class _DistinctPost(NamedTuple):
    """The first row of a post."""

    row_index: int
    id: str
    target: str
    text: str
    context: str
    group: str
    correction_key: Hashable
    search_text: str


def _read_distinct_posts(job: PredictionJob) -> tuple[list[_DistinctPost], list[int], np.ndarray]:
    """Predict the table, and return its distinct posts, their row counts and their (posts, labels) probabilities."""
    id_column = job.columns.find_column("id")
    group_column = job.columns.find_column("group")
    posts: list[_DistinctPost] = []
    row_count_by_key: dict[Hashable, int] = {}
    probabilities = [np.empty((0, len(job.model.labels)))]
    chunk_start = 0
    for rows, predictions in job.predict_chunks():
        prepared_posts = job.model.prepare_posts(predictions.posts)
        first_occurrence_offsets = []
        for offset, (_, cells) in enumerate(rows):
            if not prepared_posts.texts[offset]:
                continue
            # A file can hold no lone surrogate, and the models ignore it.
            text = predictions.posts.texts[offset].encode(errors="ignore").decode()
            target = prepared_posts.targets[offset]
            context = prepared_posts.contexts[offset]
            key = get_correction_key({"target": target, "text": text, CONTEXT_COLUMN: context})
            row_count_by_key[key] = row_count_by_key.get(key, 0) + 1
            if row_count_by_key[key] == 1:
                first_occurrence_offsets.append(offset)
                post_id = id_column.get_normalized_text(cells) if id_column else ""
                group = group_column.get_normalized_text(cells) if group_column else ""
                search_text = prepared_posts.texts[offset].casefold()
                posts.append(
                    _DistinctPost(chunk_start + offset, post_id, target, text, context, group, key, search_text)
                )
        probabilities.append(predictions.probabilities[first_occurrence_offsets])
        chunk_start += len(rows)
    return posts, list(row_count_by_key.values()), np.concatenate(probabilities)


class ReviewQueue:
    """The distinct posts of a table by ascending confidence. Its methods may be called from several threads."""

    def __init__(self, job: PredictionJob, corrections: CorrectionFile) -> None:
        """Predict the whole table of `job`, or raise StanceError if it has no posts."""
        self.source = job.columns.table.source
        self.labels = job.model.labels
        self.corrections = corrections
        posts, row_counts, probabilities = _read_distinct_posts(job)
        if not posts:
            raise StanceError(f"{self.source} has no posts.")
        # NaN sorts last, and with it the posts that have no prediction.
        sorted_indices = np.argsort(probabilities.max(1), kind="stable")
        self._posts = [posts[index] for index in sorted_indices]
        self._row_counts = np.take(row_counts, sorted_indices)
        self._probabilities = probabilities[sorted_indices]
        label_indices = np.where(np.isnan(self._probabilities[:, 0]), -1, self._probabilities.argmax(1))
        self._predictions = np.array([*self.labels, None], object)[label_indices]
        self._post_targets = np.array([post.target for post in self._posts], object)
        self.targets = sorted(set(self._post_targets))
        self._index_by_key = {post.correction_key: index for index, post in enumerate(self._posts)}
        self._training_row_indices = job.training_row_indices
        group_column = job.columns.find_column("group")
        self._group_column_name = group_column.name if group_column else None
        self._lock = threading.Lock()

    def _compute_post_key(self, index: int) -> str:
        return hash_json([str(self.corrections.path.resolve()), self._posts[index].correction_key])[:32]

    def _build_review_post(self, index: int) -> ReviewPost:
        post = self._posts[index]
        prediction = self._predictions[index]
        return ReviewPost(
            index=index,
            key=self._compute_post_key(index),
            id=post.id,
            target=post.target,
            text=repair_text(post.text),
            context=post.context,
            row_count=int(self._row_counts[index]),
            is_in_training=post.row_index in self._training_row_indices,
            prediction=prediction,
            probabilities=self._probabilities[index].tolist() if prediction else None,
            correction=self.corrections.label_by_key.get(post.correction_key),
        )

    def _find_reviewed_indices(self) -> tuple[list[int], list[int]]:
        """Return the indices of the posts that have a correction, and of those whose correction is a change."""
        label_by_key = self.corrections.label_by_key
        label_by_index = {
            self._index_by_key[key]: label for key, label in label_by_key.items() if key in self._index_by_key
        }
        changed_indices = [index for index, label in label_by_index.items() if label != self._predictions[index]]
        return list(label_by_index), changed_indices

    def _count_posts(self) -> ReviewCounts:
        reviewed_indices, changed_indices = self._find_reviewed_indices()
        return ReviewCounts(len(self._posts), len(reviewed_indices), len(changed_indices))

    def _select_indices(self, post_filter: ReviewFilter) -> Sequence[int]:
        is_selected = np.ones(len(self._posts), bool)
        if post_filter.status:
            reviewed_indices, changed_indices = self._find_reviewed_indices()
            is_selected[changed_indices if post_filter.status == ReviewStatus.CHANGED else reviewed_indices] = False
            if post_filter.status != ReviewStatus.UNREVIEWED:
                is_selected = ~is_selected
        if post_filter.target is not None:
            is_selected &= self._post_targets == post_filter.target
        if post_filter.prediction is not None:
            is_selected &= self._predictions == post_filter.prediction
        indices: list[int] = np.flatnonzero(is_selected).tolist()
        for word in set(normalize_for_comparison(post_filter.search).split()):
            indices = [index for index in indices if word in self._posts[index].search_text]
        return indices

    def find_posts(self, post_filter: ReviewFilter, start: int, limit: int) -> ReviewPage:
        """Return the first `limit` posts that `post_filter` selects among those whose index is at least `start`."""
        with self._lock:
            self.corrections.reload_if_changed()
            indices = self._select_indices(post_filter)
            position = bisect_left(indices, start)
            posts = [self._build_review_post(index) for index in indices[position : position + limit]]
            next_start = indices[position + limit] if position + limit < len(indices) else None
            return ReviewPage(posts, len(indices), next_start, self._count_posts())

    def set_correction(
        self, index: int, key: str, label: str | None, previous_label: str | None
    ) -> tuple[ReviewPost, ReviewCounts]:
        """Save a post's correction, and return the post and the new counts once it is on disk.

        Args:
            index: The post's position in the queue.
            key: The `key` of the post that the reviewer saw.
            label: One of the model's labels, UNKNOWN to withdraw the post from training, or None for no correction.
            previous_label: The correction that the reviewer saw.

        Raises:
            ConflictError: The post or its correction is not what the reviewer saw.
            StanceError: `label` is unknown.
        """
        with self._lock:
            if not 0 <= index < len(self._posts) or key != self._compute_post_key(index):
                raise ConflictError("The server now has other posts or another model, so nothing was saved.")
            self.corrections.reload_if_changed()
            post = self._posts[index]
            current_label = self.corrections.label_by_key.get(post.correction_key)
            if current_label not in (previous_label, label):
                raise ConflictError(
                    f"This post was changed elsewhere, to {current_label or 'no correction'}, so nothing was saved."
                )
            # A correction with an ID applies to that row alone, and one without to all duplicates of its post.
            post_id = post.id if self._row_counts[index] == 1 else ""
            cells = {"id": post_id, "target": post.target, "text": post.text}
            if post.context:
                cells[CONTEXT_COLUMN] = post.context
            if self._group_column_name:
                cells[self._group_column_name] = post.group
            self.corrections.set_label(cells, label)
            return self._build_review_post(index), self._count_posts()
