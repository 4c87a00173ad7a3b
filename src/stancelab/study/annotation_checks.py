"""Detects damage to coded files: repeated rows, columns sorted apart, and a stray copy of a coder's file."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, pairwise

from stancelab.errors import StanceError
from stancelab.study.design import ALL_CODERS
from stancelab.study.post_index import compute_normalized_text_hash, compute_post_hash, get_text_bits
from stancelab.study.record_linkage import AnnotatedPost, get_sampling_record_key
from stancelab.utils.console import log

MISALIGNED_COLUMNS_ADVICE = (
    "Some columns were sorted or moved without the others, so labels may be beside the wrong posts. "
    "Go back to a copy from before that."
)
_MAX_RUNS_Z_SCORE = 5.5
# Two files of one workbook that agree this often are taken for one person's work.
_MIN_AGREEMENT_OF_COPY = 0.9
# What Windows, macOS, browsers and sync services add to the name of a copy.
_COPY_MARKER_PATTERN = re.compile(
    r"(?:copy|copie|copia|kopie|副本|backup)(?: of| de| von| \d+)?|\(\d+\)", re.IGNORECASE
)
_MIN_ROWS_FOR_SAME_ORDER = 20


def drop_repeated_rows(rows: Sequence[AnnotatedPost], source: str) -> list[AnnotatedPost]:
    """Return one coder's rows, with those that repeat a record merged into the first.

    Raises:
        StanceError: Such rows have different labels.
    """
    row_by_key: dict[Hashable, AnnotatedPost] = {}
    for index, row in enumerate(rows):
        first_row = row_by_key.setdefault(get_sampling_record_key(row) or index, row)
        if first_row is row:
            continue
        both_annotations = (first_row.annotations, row.annotations)
        has_conflict = any(
            both_annotations[0][coder] != both_annotations[1][coder]
            for coder in both_annotations[0].keys() & both_annotations[1].keys()
        )
        if has_conflict or (first_row.is_coded and row.is_coded and first_row.label != row.label):
            raise StanceError(
                f"{source} has the post {(row.text or row.id)[:40]!r} twice, with different labels. Delete one row."
            )
        first_row.merge_row(row)
    return list(row_by_key.values())


def require_texts_aligned_with_records(rows: Sequence[AnnotatedPost], source: str) -> None:
    """Raise StanceError if a row has the text of a post whose record is on another row."""
    recorded_text_bits = {get_text_bits(record.post_hash) for row in rows for record in row.records}
    normalized_text_hashes = {record.draws[0].normalized_text_hash for row in rows for record in row.legacy_records}
    for row in rows:
        is_moved = False
        if row.records:
            text_bits = get_text_bits(compute_post_hash(row.text))
            own_text_bits = [get_text_bits(record.post_hash) for record in row.records]
            is_moved = text_bits in recorded_text_bits and text_bits not in own_text_bits
        elif row.legacy_records:
            text_hash = compute_normalized_text_hash(row.text)
            recorded_hashes = [record.draws[0].normalized_text_hash for record in row.legacy_records]
            is_moved = text_hash in normalized_text_hashes and text_hash not in recorded_hashes
        if row.text and is_moved:
            raise StanceError(
                f"{source}: the post {row.text[:40]!r} is no longer on its own row. {MISALIGNED_COLUMNS_ADVICE}"
            )


def require_labels_in_random_order(rows: Sequence[AnnotatedPost], source: str) -> None:
    """Raise StanceError if one workbook's labels form long runs in the drawn order, as they do when sorted alone."""
    drawn_rows = [row for row in rows if row.records and len(row.annotations) == 1]
    drawn_rows.sort(key=lambda row: (row.records[0].design.salt, row.records[0].draw_index))
    labels = [row.label for row in drawn_rows]
    if len(set(labels)) < 2:
        return
    # A runs test: in a random order, two neighbours differ with this probability.
    shares = [count / len(labels) for count in Counter(labels).values()]
    collision_probability = sum(share**2 for share in shares)
    triple_probability = sum(share**3 for share in shares)
    expected_change_count = len(labels) * (1 - collision_probability)
    variance = len(labels) * (collision_probability * (1 + collision_probability) - 2 * triple_probability)
    change_count = sum(label != next_label for label, next_label in pairwise(labels))
    if expected_change_count - change_count > _MAX_RUNS_Z_SCORE * math.sqrt(variance + 1):
        raise StanceError(
            f"{source}: the label changes only {change_count:,} times in the order of the draw, where about "
            f"{expected_change_count:,.0f} times are expected. {MISALIGNED_COLUMNS_ADVICE}"
        )


@dataclass(frozen=True)
class SingleCoderAnnotations:
    """A snapshot of a file that holds one coder's labels."""

    source: str
    name: str
    # The name that the user gave the coder, in a column or as a dict's key, or "".
    explicit_name: str
    # The samples' salts and the coder numbers of the workbooks that its rows come from.
    workbook_keys: frozenset[Hashable]
    has_legacy_records: bool
    # By post, in the file's order.
    label_by_post_key: dict[Hashable, int]

    @classmethod
    def from_rows(
        cls, rows: Sequence[AnnotatedPost], source: str, name: str, explicit_name: str
    ) -> "SingleCoderAnnotations":
        """Take the snapshot, before the rows are linked to those of other files."""
        workbook_keys = frozenset(
            (record.design, record.coder_number)
            for row in rows
            for record in row.records
            if record.coder_number != ALL_CODERS
        )
        label_by_post_key = {
            get_sampling_record_key(row) or (row.id, row.target, row.text): row.label for row in rows if row.is_coded
        }
        return cls(
            source, name, explicit_name, workbook_keys, any(row.legacy_records for row in rows), label_by_post_key
        )


def _is_copy(first_file: SingleCoderAnnotations, second_file: SingleCoderAnnotations) -> bool:
    is_same_workbook = bool(first_file.workbook_keys & second_file.workbook_keys)
    has_copy_name = _COPY_MARKER_PATTERN.sub("", first_file.name).strip(" -_") == _COPY_MARKER_PATTERN.sub(
        "", second_file.name
    ).strip(" -_")
    has_copy_name = has_copy_name and not all(
        _COPY_MARKER_PATTERN.search(file.name) for file in (first_file, second_file)
    )
    # 0.3.0 numbered no workbook, but gave each its own order.
    leading_post_keys = [
        list(islice(file.label_by_post_key, _MIN_ROWS_FOR_SAME_ORDER)) for file in (first_file, second_file)
    ]
    has_same_order = (
        len(leading_post_keys[0]) == _MIN_ROWS_FOR_SAME_ORDER and leading_post_keys[0] == leading_post_keys[1]
    )
    if not (is_same_workbook or has_copy_name or (has_same_order and first_file.has_legacy_records)):
        return False
    shared_post_keys = first_file.label_by_post_key.keys() & second_file.label_by_post_key.keys()
    agreement_count = sum(
        first_file.label_by_post_key[post_key] == second_file.label_by_post_key[post_key]
        for post_key in shared_post_keys
    )
    is_copy = bool(shared_post_keys) and agreement_count >= _MIN_AGREEMENT_OF_COPY * len(shared_post_keys)
    if is_same_workbook and shared_post_keys and not is_copy:
        log.warning("%s and %s come from one workbook, and count as two coders.", first_file.source, second_file.source)
    return is_copy


def require_distinct_coders(files: Sequence[SingleCoderAnnotations]) -> None:
    """Raise StanceError if one file is a copy of another, which would count as a coder who always agrees."""
    for first_file, second_file in combinations(files, 2):
        have_different_names = (
            first_file.explicit_name
            and second_file.explicit_name
            and first_file.explicit_name != second_file.explicit_name
        )
        if not have_different_names and _is_copy(first_file, second_file):
            raise StanceError(
                f"{first_file.source} and {second_file.source} seem to be copies of one coder's file. Leave one out. "
                "If two people coded them, give each file a column coder with that person's name."
            )
