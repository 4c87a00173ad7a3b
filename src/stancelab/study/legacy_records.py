"""The `record` cells that 0.3.0 wrote: which draws of which sample a post's label represents."""

import re
from dataclasses import dataclass

from stancelab.study.post_index import NORMALIZED_TEXT_HASH_BYTES

_DRAW_PATTERN = rf"([0-9a-f]{{{2 * NORMALIZED_TEXT_HASH_BYTES}}})(?:\*([1-9]\d{{0,11}})/([1-9]\d{{0,11}}))?"
_RECORD_PATTERN = re.compile(rf"s([0-9a-f]+)/([1-9]\d{{0,11}}):((?: {_DRAW_PATTERN})+)")


@dataclass(frozen=True)
class LegacyDraw:
    """Of the `row_count` rows with this normalized-text hash, `draw_count` were drawn."""

    normalized_text_hash: int
    draw_count: int
    row_count: int


@dataclass(frozen=True)
class LegacyRecord:
    """One shown post of a sample that 0.3.0 drew."""

    # A hash of the shuffled table. Of two samples with one such hash, the smaller is part of the larger.
    permutation_hash: str
    # The number of rows about this target.
    population_size: int
    # The shown post, and then its near duplicates, which were drawn and not shown.
    draws: tuple[LegacyDraw, ...]

    @property
    def draw_count(self) -> int:
        """The number of drawn rows that the post represents."""
        return sum(draw.draw_count for draw in self.draws)


def format_legacy_record(record: LegacyRecord) -> str:
    """Return the record's text, for a merged file."""
    tokens = [f"s{record.permutation_hash}/{record.population_size}:"]
    for draw in record.draws:
        count_suffix = f"*{draw.draw_count}/{draw.row_count}" if draw.row_count > 1 else ""
        tokens.append(f"{draw.normalized_text_hash:0{2 * NORMALIZED_TEXT_HASH_BYTES}x}{count_suffix}")
    return " ".join(tokens)


def parse_legacy_record(text: str) -> LegacyRecord:
    """Read one record.

    Raises:
        ValueError: The text is no such record.
    """
    if not (match := _RECORD_PATTERN.fullmatch(text)):
        raise ValueError(f"{text!r} is no record.")
    draws = tuple(
        LegacyDraw(int(normalized_text_hash, 16), int(draw_count or 1), int(row_count or 1))
        for normalized_text_hash, draw_count, row_count in re.findall(_DRAW_PATTERN, match[3])
    )
    return LegacyRecord(match[1], int(match[2]), draws)
