"""Lower-case word tokenization of tweets, Chinese text and any mixture of scripts."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import Any

MENTION_TOKEN = "@user"
LINK_TOKEN = "http"

_HAN_RANGES = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_HAN_CHARACTER_PATTERN = re.compile(f"[{_HAN_RANGES}]")
# Scripts written without spaces, and without a dictionary here, get one token per character.
_UNSPACED_SCRIPTS = r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LINK_PATTERN = re.compile(
    r"(?:https?://|(?<![a-z])www\.(?=[\w-]+\.)|pic\.twitter\.com/)[\w./?&=%#~:+@-]+", re.I | re.ASCII
)
# A Chinese user name must end at a delimiter such as a space or a colon, or it would match the rest of the sentence.
# The @ of an e-mail address does not start a mention.
_MENTION_PATTERN = re.compile(r"@(?<![A-Za-z0-9]@)(?:[\w-]{1,30}(?=[\s:：)）@])|[A-Za-z0-9_]+)")
_HASHTAG_PATTERN = re.compile(r"#(\w+)")
_HASHTAG_WORD_BOUNDARY_PATTERN = re.compile(
    r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=[^\W\d])(?=\d)|(?<=\d)(?=[^\W\d])|_"
)
_ASCII_TOKEN_PATTERN = re.compile(rf"{MENTION_TOKEN}\b|[a-z0-9]+(?:'[a-z]+)?|\S")
_HAN_RUNS_PATTERN = re.compile(f"([{_HAN_RANGES}]+)")


@cache
def _compile_unicode_token_pattern() -> Any:
    import regex

    letter = rf"[[\p{{L}}\p{{N}}]--[{_UNSPACED_SCRIPTS}]]"
    return regex.compile(rf"(?V1){MENTION_TOKEN}\b|{letter}[{letter}\p{{M}}]*(?:'\p{{Latin}}+)?|(?![\s\p{{Cf}}])\X")


def normalize_case(text: str) -> str:
    """Return `text` in lower case and NFKC, which replaces full-width and styled characters, with ASCII apostrophes."""
    return unicodedata.normalize("NFKC", text).lower().replace("’", "'")


@lru_cache(maxsize=65_536)
def _tokenize_non_han(segment: str) -> tuple[str, ...]:
    segment = normalize_case(segment)
    pattern = _ASCII_TOKEN_PATTERN if segment.isascii() else _compile_unicode_token_pattern()
    return tuple(pattern.findall(segment))


def replace_links(text: str) -> str:
    """Return `text` with each URL replaced by `LINK_TOKEN`."""
    return _LINK_PATTERN.sub(LINK_TOKEN, text)


def has_han(text: str) -> bool:
    """Return whether `text` contains a Han character."""
    return bool(_HAN_CHARACTER_PATTERN.search(text))


@lru_cache(maxsize=16_384)
def _split_hashtag(name: str) -> str:
    return f" # {_HASHTAG_WORD_BOUNDARY_PATTERN.sub(' ', name)} "


def tokenize(text: str) -> list[str]:
    """Split `text` into lower-case tokens.

    Links and mentions become placeholder tokens, hashtags are split into words, and each emoji is one token.
    """
    if "/" in text or "w." in text:
        text = _LINK_PATTERN.sub(f" {LINK_TOKEN} ", text)
    if "@" in text:
        text = _MENTION_PATTERN.sub(f" {MENTION_TOKEN} ", text)
    if "#" in text:
        text = _HASHTAG_PATTERN.sub(lambda match: _split_hashtag(match[1]), text)
    if text.isascii():
        return _ASCII_TOKEN_PATTERN.findall(text.lower())

    tokens: list[str] = []
    if not has_han(text):
        for segment in text.split():
            tokens += _tokenize_non_han(segment)
        return tokens

    import rjieba

    # The segments at odd indices are the runs of Han characters.
    for index, segment in enumerate(_HAN_RUNS_PATTERN.split(text)):
        tokens += rjieba.cut(segment) if index % 2 else _tokenize_non_han(segment)
    return tokens
