"""design.json: a sample's design beside its workbooks, for coded files that have lost their `record` column."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stancelab.core.posts import Posts, normalize_target
from stancelab.datasets.label_conflicts import normalize_id
from stancelab.errors import StanceError, get_first_line
from stancelab.study.annotation_checks import MISALIGNED_COLUMNS_ADVICE
from stancelab.study.design import RANDOM_DRAW, STRATIFIED_DRAW, DrawRecord, format_record, parse_sampling_record
from stancelab.study.post_index import compute_post_hash, get_text_bits
from stancelab.study.random_sampling import RandomSample
from stancelab.study.record_linkage import AnnotatedPost
from stancelab.utils.filesystem import read_json

DESIGN_FILE_NAME = "design.json"
_FORMAT_VERSION = 3


def get_draw_name(record: DrawRecord) -> str:
    """Return the `draw` cell of a post with this record."""
    return STRATIFIED_DRAW if record.design.stratify else RANDOM_DRAW


def describe_design(sample: RandomSample, posts: Posts, seed: int) -> dict[str, Any]:
    """Return the content of design.json. It holds no post's text."""
    assignment = sample.design.assignment
    frame_by_target = {target: record.frame for target, record in zip(posts.targets, sample.records, strict=True)}
    return {
        "format": _FORMAT_VERSION,
        "seed": seed,
        "sample_size": assignment.sample_size,
        "coder_count": assignment.coder_count,
        "overlap": assignment.overlap,
        "stratify": sample.design.stratify or None,
        "population": [
            {"target": target, "row_count": frame.row_count, "fingerprint": f"{frame.fingerprint:012x}"}
            for target, frame in frame_by_target.items()
        ],
        "draws": [
            {
                "id": post_id,
                "target": target,
                "inclusion_probability": record.inclusion_probability,
                "coders": assignment.get_coder_numbers(record.draw_index),
                "record": format_record(record),
            }
            for post_id, target, record in zip(posts.ids, posts.targets, sample.records, strict=True)
        ],
    }


@dataclass(frozen=True)
class _DesignEntry:
    id: str
    target: str
    record: DrawRecord


@dataclass(frozen=True)
class DesignFile:
    """The drawn posts of one design.json."""

    path: Path
    _entries_by_text_bits: dict[int, list[_DesignEntry]]
    _entries_by_id: dict[str, list[_DesignEntry]]

    @classmethod
    def load(cls, path: Path) -> "DesignFile":
        """Read a design.json, or the one in a directory.

        Raises:
            StanceError: The file is missing or damaged.
        """
        path = path / DESIGN_FILE_NAME if path.is_dir() else path
        design_file = cls(path, {}, {})
        try:
            for draw in read_json(path)["draws"]:
                entry = _DesignEntry(
                    normalize_id(draw["id"]), normalize_target(draw["target"]), parse_sampling_record(draw["record"])
                )
                design_file._entries_by_text_bits.setdefault(get_text_bits(entry.record.post_hash), []).append(entry)
                design_file._entries_by_id.setdefault(entry.id, []).append(entry)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise StanceError(f"{path} is not a design that stancelab sample wrote: {get_first_line(error)}") from error
        return design_file

    def find_records(self, rows: Sequence[AnnotatedPost]) -> dict[AnnotatedPost, DrawRecord]:
        """Return the record of each row that is a drawn post, by its text, or else by its ID."""

        def select_entry(row: AnnotatedPost, entries: Sequence[_DesignEntry]) -> _DesignEntry | None:
            if row.target:
                entries = [entry for entry in entries if entry.target in ("", normalize_target(row.target))]
            return entries[0] if len(entries) == 1 else None

        def find_entry_by_text(row: AnnotatedPost) -> _DesignEntry | None:
            post_hash = compute_post_hash(row.text, row.context)
            entries = self._entries_by_text_bits.get(get_text_bits(post_hash), [])
            if row.context is not None:
                entries = [entry for entry in entries if entry.record.post_hash == post_hash] or entries
            return select_entry(row, entries)

        entry_by_row = {row: find_entry_by_text(row) for row in rows}
        id_mismatch_rows = [
            row for row, entry in entry_by_row.items() if entry and row.id and entry.id != normalize_id(row.id)
        ]
        # Annotation tools number their rows, and then an ID says nothing about the post.
        if not id_mismatch_rows:
            for row in rows:
                entry_by_row[row] = entry_by_row[row] or select_entry(
                    row, self._entries_by_id.get(normalize_id(row.id), ())
                )
        elif len(id_mismatch_rows) > 1 and all(normalize_id(row.id) in self._entries_by_id for row in id_mismatch_rows):
            raise StanceError(
                f"The post {id_mismatch_rows[0].text[:40]!r} has the ID of another post of {self.path}. "
                f"{MISALIGNED_COLUMNS_ADVICE}"
            )
        return {row: entry.record for row, entry in entry_by_row.items() if entry}


def restore_records(rows: Sequence[AnnotatedPost], design_file: DesignFile, is_explicit: bool) -> int:
    """Give the rows that are drawn posts their records, and return their number.

    A design that the user did not name is used only if most rows are in it, since it may be of another sample.
    """
    record_by_row = design_file.find_records(rows)
    if not is_explicit and 2 * len(record_by_row) <= len(rows):
        return 0
    for row, record in record_by_row.items():
        row.records.append(record)
        row.sampling_method = row.sampling_method or get_draw_name(record)
    return len(record_by_row)
