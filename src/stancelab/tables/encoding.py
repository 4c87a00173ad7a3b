"""Detects a text file's encoding, and reads its decoded lines."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from stancelab.errors import StanceError
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.table import MAX_LINE_CHARACTERS
from stancelab.utils.console import log

_CANDIDATE_ENCODINGS = [
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("gb18030", "big5hkscs", "cp932", "cp949"),
    *(f"cp{code_page}" for code_page in range(1250, 1257)),
    "mac-roman",
]
# A sample of a few characters matches several encodings almost equally, so the most common ones get a bonus.
_CONFIDENCE_BONUS_BY_ENCODING: dict[str | None, float] = {"Windows-1252": 0.025, "GB18030": 0.025}
_SAMPLE_LINE_COUNT = 200
_MAX_SAMPLE_LINE_BYTES = 1 << 20
_ENCODING_ADVICE = "Save it as UTF-8, or name the encoding with data.encoding=NAME (train) or --encoding NAME."
_LONE_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


def detect_encoding(path: Path, source: str, read_options: ReadOptions) -> str:
    """Return `read_options.encoding`, or else the detected encoding. A subsequent file in UTF-8 is read as UTF-8."""
    if read_options.encoding and not read_options.is_subsequent_file:
        return read_options.encoding
    import chardet

    with path.open("rb") as file:
        numbered_lines = enumerate(iter(partial(file.readline, _MAX_SAMPLE_LINE_BYTES), b""), 1)
        # An ASCII line is valid in every encoding, so only the other lines are sampled.
        non_ascii_lines = ((line_number, line) for line_number, line in numbered_lines if not line.isascii())
        line_by_number = dict(islice(non_ascii_lines, _SAMPLE_LINE_COUNT))
    sample_bytes = b"".join(line_by_number.values())
    detections = chardet.detect_all(sample_bytes, ignore_threshold=True, include_encodings=_CANDIDATE_ENCODINGS)
    best_detection = max(
        detections,
        key=lambda detection: detection["confidence"] + _CONFIDENCE_BONUS_BY_ENCODING.get(detection["encoding"], 0),
    )
    detected_encoding = best_detection["encoding"] or "utf-8"
    if detected_encoding.lower().startswith("utf-8"):
        return "utf-8"
    _reject_corrupt_utf8(line_by_number, source)
    encoding = read_options.encoding or detected_encoding
    log.info("Reading %s as %s", source, encoding)
    return encoding


def _reject_corrupt_utf8(line_by_number: dict[int, bytes], source: str) -> None:
    """Raise StanceError if a minority of lines are invalid UTF-8. Another encoding would silently corrupt the rest."""
    invalid_line_numbers = [
        line_number for line_number, line in line_by_number.items() if line.decode(errors="ignore").encode() != line
    ]
    if 0 < 2 * len(invalid_line_numbers) < len(line_by_number):
        raise StanceError(
            f"{source}, line {invalid_line_numbers[0]}: not valid utf-8, unlike most lines. Correct or remove it."
        )


def read_lines(path: Path, encoding: str, source: str, max_length: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """Yield the file's lines with their line endings, and without a byte order mark.

    Raises:
        StanceError: A line is invalid in `encoding` or reaches `max_length` characters, or the file is binary.
    """
    try:
        with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
            for line_number, line in enumerate(iter(partial(file.readline, max_length), ""), 1):
                if len(line) >= max_length:
                    raise StanceError(f"{source}, line {line_number}: over the limit of {max_length:,} characters.")
                if not line.isascii() and _LONE_SURROGATE_PATTERN.search(line):
                    raise StanceError(f"{source}, line {line_number}: not valid {encoding}. {_ENCODING_ADVICE}")
                if line_number == 1 and "\0" in line:
                    raise StanceError(
                        f"{source} contains NUL characters, so it is binary or in another encoding. {_ENCODING_ADVICE}"
                    )
                yield line.lstrip("\ufeff") if line_number == 1 else line
    except (UnicodeError, LookupError) as error:
        raise StanceError(f"{source} cannot be read as {encoding} ({error}). {_ENCODING_ADVICE}") from error
