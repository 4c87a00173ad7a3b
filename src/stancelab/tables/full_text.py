"""Finds a post's full text if its cell has a list of spans, a truncated text, or nothing because it is a repost."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from stancelab.core.text_repair import repair_text
from stancelab.tables.table import Table, get_cell_text, is_nested
from stancelab.utils.console import log

_MAX_NESTING_DEPTH = 16
# Under these keys Mastodon, X, Misskey, VK and Reddit store the post that a record reposts.
_REPOST_KEYS = ("reblog", "retweeted_status", "renote", "copy_history", "crosspost_parent_list")
# X truncates a long post near 280 characters without an ellipsis, and stores the full text under one of these keys.
_LONG_POST_KEYS = ("note_tweet", "extended_tweet")
_MIN_TRUNCATED_LONG_POST_CHARACTERS = 100
# An ellipsis as an entity, an escape or mojibake, or three dots before a link's tags.
_ENCODED_ELLIPSIS_PATTERN = re.compile(r"&hellip;|&#8230;|[xu+]2026|[€\x80]¦|Ä¶|80>?[<\\]x?a6|(?:…|\.\.\.) ?<")
_TRUNCATION_MARKER_PATTERN = re.compile(
    r"\[?(?:…|\.\.\.)\]?\s*+(?:(?:see |read |show )?more|(?:展开)?全文|\[\+\d+ chars\])?\s*+(?:https?://\S++\s*+)?$",
    re.I,
)
_MAX_MARKER_CHARACTERS = 100
_TRAILING_LINK_PATTERN = re.compile(r"\shttps?://\S++$")
_LEADING_MENTIONS_PATTERN = re.compile(r"(?:RT )?(?:@\w++:? )*+")
# A shorter text could be the prefix of another field by chance.
_MIN_PREFIX_BYTES = 30
# Truncation may have split a link or an entity, so the last characters before it are not compared.
_IGNORED_SUFFIX_CHARACTERS = 8


def _parse_json_cell(cell: Any) -> Any:
    """Return the object or list that was written into a cell as JSON or as a Python literal, or else the cell."""
    if isinstance(cell, str) and cell.startswith(('{"', '["', '[{"')):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    # pandas writes a nested value to CSV with repr().
    if isinstance(cell, str) and cell.startswith(("{'", "['", "[{'", '["')):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    return cell


def _join_fragments(fragments: Any) -> str | None:
    """Return the text of a list of strings and styled spans, as Telegram writes it, or None for any other value."""
    if isinstance(fragments, dict) or not is_nested(fragments):
        return None
    spans = [fragment for fragment in fragments if not isinstance(fragment, str)]
    # A list of strings alone may be tokens or several posts, and so may a list of records with IDs.
    if len(fragments) and not spans:
        return None
    if not all(isinstance(span, dict) and isinstance(span.get("text"), str) and "id" not in span for span in spans):
        return None
    return "".join(fragment if isinstance(fragment, str) else fragment["text"] for fragment in fragments)


def _iterate_strings(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield each string inside `value` with its dotted path, in which list indices are left out."""
    value = _parse_json_cell(value)
    if isinstance(value, str):
        yield name, value
    elif is_nested(value) and depth < _MAX_NESTING_DEPTH:
        if isinstance(value, dict):
            for key, field_value in value.items():
                yield from _iterate_strings(f"{name}.{key}", field_value, depth + 1)
        else:
            for element in value:
                yield from _iterate_strings(name, element, depth + 1)


def _may_have_encoded_ellipsis(text: str) -> bool:
    """Return whether repair may reveal an ellipsis. The substring tests skip the regex for most texts."""
    has_escape_character = "<" in text or "&" in text or "\\" in text or "¦" in text or "¶" in text
    return has_escape_character and bool(_ENCODED_ELLIPSIS_PATTERN.search(text))


def _normalize_for_comparison(text: str) -> str:
    """Return `text` repaired, with single spaces, and without its leading retweet marker and mentions."""
    return _LEADING_MENTIONS_PATTERN.sub("", " ".join(repair_text(text).split()), count=1)


class FullTextResolver:
    """A cell resolver that returns the full text for the column `column_name`. It does not modify the row."""

    def __init__(self, table: Table, column_name: str) -> None:
        self._table = table
        parent, dot, key = column_name.rpartition(".")
        self._repost_names = {f"{parent}{dot}{repost_key}.{key}" for repost_key in _REPOST_KEYS}
        self._may_have_long_posts = bool(parent) or any(name.startswith(_LONG_POST_KEYS) for name in table.header)
        self._has_logged_field = False

    def __call__(self, cell: Any, cells: Sequence[Any]) -> Any:
        """Return the full text of `cell`, whose row is `cells`, or `cell` itself if the row has no longer version."""
        if not isinstance(cell, str) or not cell or cell[0] == "[":
            joined_text = _join_fragments(_parse_json_cell(cell))
            if joined_text is not None:
                cell = joined_text
            if not is_nested(cell) and not get_cell_text(cell):
                return self._find_reposted_text(cells) or cell
            if not isinstance(cell, str):
                return cell
        text = repair_text(cell) if _may_have_encoded_ellipsis(cell) else cell
        if "…" in text or "..." in text:
            marker_match = _TRUNCATION_MARKER_PATTERN.search(text, len(text) - _MAX_MARKER_CHARACTERS)
            if marker_match:
                return self._find_longer_text(text[: marker_match.start()], cells) or cell
        if self._may_have_long_posts and len(cell) >= _MIN_TRUNCATED_LONG_POST_CHARACTERS:
            return self._find_longer_text(_TRAILING_LINK_PATTERN.sub("", cell), cells, _LONG_POST_KEYS) or cell
        return cell

    def _iterate_fields(self, cells: Sequence[Any]) -> Iterator[tuple[str, str]]:
        # A row that is repeated for each target has more cells than the header of the original table.
        for name, cell in zip(self._table.header, cells, strict=False):
            yield from _iterate_strings(name, cell)

    def _find_reposted_text(self, cells: Sequence[Any]) -> str | None:
        for name, text in self._iterate_fields(cells):
            if text and name in self._repost_names:
                self._log_field_once(name)
                return text
        return None

    def _find_longer_text(self, prefix: str, cells: Sequence[Any], keys: Sequence[str] = ("",)) -> str | None:
        """Return the row's longest text that continues `prefix`, under a path that contains one of `keys`."""
        fields = [(name, text) for name, text in self._iterate_fields(cells) if any(key in name for key in keys)]
        min_length = len(prefix) // 2 + 1
        fields = [
            (name, text) for name, text in fields if len(text) >= min_length and not _is_truncated_copy(text, prefix)
        ]
        if not fields:
            return None
        normalized_prefix = _normalize_for_comparison(prefix)
        if len(normalized_prefix.encode(errors="ignore")) < _MIN_PREFIX_BYTES:
            return None
        for name, text in sorted(fields, key=lambda field: -len(field[1])):
            candidate = _normalize_for_comparison(text)
            if len(candidate) <= len(normalized_prefix) or _is_truncated_copy(candidate, normalized_prefix):
                continue
            if candidate.startswith(normalized_prefix[:-_IGNORED_SUFFIX_CHARACTERS]):
                self._log_field_once(name)
                return text
        return None

    def _log_field_once(self, name: str) -> None:
        if not self._has_logged_field:
            log.info("%s: empty or truncated texts are read from other fields, such as %r", self._table.source, name)
        self._has_logged_field = True


def _is_truncated_copy(text: str, prefix: str) -> bool:
    """Return whether `text` repeats `prefix` with its ellipsis, and so does not continue it."""
    return text.startswith(prefix) and text[len(prefix) :].lstrip(" [").startswith(("…", "..."))
