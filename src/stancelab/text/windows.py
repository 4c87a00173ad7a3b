"""Splits a long text into windows: runs of consecutive sentences with a bounded token count."""

import math
import re
from collections.abc import Callable, Iterator, Sequence

from stancelab.text.tokenization import has_han, tokenize

# Returns the token count of each text.
TokenCounter = Callable[[Sequence[str]], list[int]]

# The end of a sentence, with any closing quotes and the following space. A false boundary costs little, since
# consecutive sentences are joined again.
_SENTENCE_END_PATTERN = re.compile(
    r"""
    (?<!\b\w)(?<!\b[A-Z][a-z])(?<!\b(?:Mrs|Gov|Sen|Rep|Gen))\.["'”’»)]*\s  # Not after an initial or a title.
    | [!?…؟۔।։።]["'”’»)]*\s
    | [。！？][”’」』）]*\s?
    """,
    re.VERBOSE,
)
# Words that share a prefix of this length count as inflections of one word.
_STEM_LENGTH = 6
# English words that are common in targets, and say nothing about their topic.
_FUNCTION_WORD_PATTERN = re.compile(
    r"the|an|and|of|in|on|to|for|is|are|be|we|it|not|should|must|will|would|does|have|been|were|that|this|there|with"
    r"|from|than|more|about"
)


def split_sentences(text: str) -> list[str]:
    """Split `text` into sentences, whose concatenation is `text`."""
    sentences = []
    start = 0
    for match in _SENTENCE_END_PATTERN.finditer(text):
        sentences.append(text[start : match.end()])
        start = match.end()
    if start < len(text):
        sentences.append(text[start:])
    return sentences


def _split_evenly(text: str, piece_count: int) -> Iterator[str]:
    """Yield about `piece_count` pieces of similar length, which end at a space where there is one nearby."""
    piece_length = math.ceil(len(text) / piece_count)
    start = 0
    while start < len(text):
        end = start + piece_length
        if end < len(text):
            end = text.find(" ", end - 1, end + piece_length // 2) + 1 or end
        yield text[start:end]
        start = end


def split_windows(text: str, count_tokens: TokenCounter, window_tokens: int) -> list[str]:
    """Split `text` into consecutive windows of whole sentences, each of at most `window_tokens` tokens.

    A longer sentence is a window by itself. Above twice `window_tokens`, as in a transcript without punctuation, it is
    split into pieces of about `window_tokens` tokens.
    """
    sentences = split_sentences(text)
    windows: list[str] = []
    remaining_token_count = -1
    for sentence, token_count in zip(sentences, count_tokens(sentences), strict=True):
        if token_count > 2 * window_tokens:
            windows += _split_evenly(sentence, math.ceil(token_count / window_tokens))
            remaining_token_count = -1
        elif token_count <= remaining_token_count:
            windows[-1] += sentence
            remaining_token_count -= token_count
        else:
            windows.append(sentence)
            remaining_token_count = window_tokens - token_count
    return [window.strip() for window in windows if not window.isspace()]


def _is_content_word(token: str) -> bool:
    # Devanagari and other scripts have combining vowels, for which `isalnum` is false.
    return len(token) > 1 and token[0].isalnum() and not _FUNCTION_WORD_PATTERN.fullmatch(token)


def compute_mention_scores(target: str, windows: Sequence[str]) -> list[float]:
    """Return, for each of `windows`, the fraction of the words of `target` that occur in it, in any inflection."""
    words = [token for token in tokenize(target) if _is_content_word(token)]
    # Short words are mostly function words, unless they are Chinese or the target has no others.
    long_words = [word for word in words if len(word) > 3 or has_han(word)]
    stems = {word.removesuffix("s").removesuffix("'")[:_STEM_LENGTH] for word in long_words}
    if not words:
        return [0.0] * len(windows)
    # A Chinese stem may be inside a token, since segmentation depends on the surrounding characters.
    patterns = [stem if has_han(stem) else f" {stem}" for stem in stems] or [f" {word} " for word in words]
    scores = []
    for window in windows:
        spaced_tokens = f" {' '.join(tokenize(window))} "
        scores.append(sum(pattern in spaced_tokens for pattern in patterns) / len(patterns))
    return scores
