"""Language identification, of one post and of a collection."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

from stancelab.errors import StanceError
from stancelab.text.tokenization import has_han, replace_links, tokenize

Item = TypeVar("Item")

# The language code for a mixture of languages, or for a language that the identifier does not support.
OTHER = "other"
# In place of a language code, it gives each post the zero-shot encoder of its own language.
AUTO = "auto"
# A collection is identified from a sample of at most twice this many posts.
SAMPLE_SIZE = 2000

_KANA_PATTERN = re.compile("[\u3041-\u3096]")
# A Han character counts as a word.
_WORD_PATTERN = re.compile(r"[\u4e00-\u9fff]|[^\W\d\u4e00-\u9fff]+")
# Links, mentions, cashtags and ASCII hashtags look alike in every language.
_NON_LINGUISTIC_PATTERN = re.compile(r"(?:https?://|www\.|pic\.twitter\.com/)[!-~]*|[@$#][A-Za-z0-9_]+")
_HASHTAG_PATTERN = re.compile(r"#\w+")
# Full-width and mathematical letters, which NFKC converts to ordinary letters.
_STYLED_LETTER_PATTERN = re.compile("[\uff21-\uff5a\U0001d400-\U0001d7cb]")
# The identifier reads the first 1,000 bytes.
_MAX_IDENTIFIED_CHARACTERS = 1000
# Posts too short to identify individually are concatenated up to this length, and identified together.
_POOL_CHARACTERS = 300
# Unidentified ASCII text shorter than this is assumed to be English, unless English scores poorly.
_MIN_POOL_CHARACTERS = 60
# Scores run from 0 to 1. Text in a language that the identifier lacks scores about 0.3 for its best match.
_MIN_POOL_SCORE = 0.45
# A name or a few short words, as in "van in lane", can put another language this far ahead of English.
_MAX_AMBIGUOUS_SCORE_GAP = 0.1
_MIN_DOMINANT_FRACTION = 0.9
_MIN_IDENTIFIED_FRACTION = 0.8


def is_chinese(text: str) -> bool:
    """Return whether `text` has Han characters and no kana, which would indicate Japanese."""
    return has_han(text) and not _KANA_PATTERN.search(text)


def is_mostly_chinese(text: str) -> bool:
    """Return whether at least a third of the words are Chinese, unlike in a post that only quotes a Chinese name."""
    if not is_chinese(text):
        return False
    words = _WORD_PATTERN.findall(replace_links(text))
    return 2 * sum(map(has_han, words)) >= sum(not has_han(word) for word in words)


@cache
def get_identifier() -> Any:
    """Return a private instance of the ELD language identifier, which other users of eldc cannot reconfigure."""
    import eldc

    eldc.init()
    identifier = eldc.instance()
    identifier.set_scores(eldc.MAX_SCORES)
    return identifier


def parse_language(value: object, option: str = "language") -> str:
    """Return the ISO 639-1 code or `OTHER` that `value` names, as in `en`, `EN`, `en-GB` or `eng`."""
    import eldc

    name = re.split("[-_]", str(value).strip().lower())[0]
    code = dict(zip(eldc.LANGUAGES_ISO2T, eldc.LANGUAGES, strict=True)).get(name, name)
    if code not in (*eldc.LANGUAGES, OTHER):
        raise StanceError(
            f"{option} must be one of {', '.join(eldc.LANGUAGES)}, or {OTHER} for a mixture or any other language; "
            f"got {str(value)[:80]!r}."
        )
    return str(code)


def extract_prose(text: str) -> str:
    """Return the start of a clean `text`, without the tokens that belong to no language."""
    prose = text[:_MAX_IDENTIFIED_CHARACTERS]
    if not prose.isascii() and _STYLED_LETTER_PATTERN.search(prose):
        prose = unicodedata.normalize("NFKC", prose)
    return _NON_LINGUISTIC_PATTERN.sub(" ", prose).strip()


def identify_language(text: str) -> str | None:
    """Return the ISO 639-1 code of one clean post, or None if it is too short or ambiguous to identify."""
    detection = get_identifier().detect_details(extract_prose(text))
    return detection.language if detection.reliable and not _may_be_english(detection) else None


def _may_be_english(detection: Any) -> bool:
    """Return whether the identifier's `detection` names another language, but scores English almost as high."""
    if detection.language == "en" or "en" not in detection.scores:
        return False
    return bool(detection.scores[detection.language] - detection.scores["en"] < _MAX_AMBIGUOUS_SCORE_GAP)


def take_systematic_sample(items: Iterable[Item]) -> list[Item]:
    """Return up to twice `SAMPLE_SIZE` evenly spaced items, in one pass."""
    sample: list[Item] = []
    step = 1
    for index, item in enumerate(items):
        if index % step == 0:
            sample.append(item)
        if len(sample) > 2 * SAMPLE_SIZE:
            sample = sample[::2]
            step *= 2
    return sample


def count_languages(texts: Sequence[str]) -> Counter[str]:
    """Count a sample of clean `texts` by ISO 639-1 code or `OTHER`. Posts with no letters are left out."""
    language_counts: Counter[str] = Counter()
    pools: list[list[str]] = [[]]
    for text in take_systematic_sample(texts):
        if language := identify_language(text):
            language_counts[language] += 1
            continue
        prose = extract_prose(text)
        if not _WORD_PATTERN.search(prose):
            # The tokenizer can still extract words from a post that has only hashtags.
            prose = " ".join(tokenize(" ".join(_HASHTAG_PATTERN.findall(text))))
        if _WORD_PATTERN.search(prose):
            if sum(map(len, pools[-1])) >= _POOL_CHARACTERS:
                pools.append([])
            pools[-1].append(prose)
    for pool in filter(None, pools):
        language_counts[_identify_pool(" ".join(pool))] += len(pool)
    return language_counts


def _identify_pool(text: str) -> str:
    detection = get_identifier().detect_details(text)
    score = detection.scores.get(detection.language, 0)
    if not detection.reliable and len(text) < _MIN_POOL_CHARACTERS and "".join(_WORD_PATTERN.findall(text)).isascii():
        # A single slang word can match any language by chance.
        is_one_word = len(_WORD_PATTERN.findall(text)) < 2
        return "en" if is_one_word or detection.scores.get("en", 0) > max(score, _MIN_POOL_SCORE) / 2 else OTHER
    if score < _MIN_POOL_SCORE:
        return OTHER
    return "en" if _may_be_english(detection) else detection.language


def get_dominant_language(language_counts: Counter[str]) -> str:
    """Return the language of at least nine in ten identified posts, or `OTHER` if there is none."""
    identified_count = language_counts.total() - language_counts[OTHER]
    # Some slang is unidentified in any collection. More than that is a language that the identifier lacks.
    if not language_counts or identified_count < _MIN_IDENTIFIED_FRACTION * language_counts.total():
        return OTHER
    language, count = language_counts.most_common(1)[0]
    return language if count >= _MIN_DOMINANT_FRACTION * identified_count else OTHER


def resolve_language(texts: Sequence[str], explicit_language: str | None, option: str) -> tuple[str, str]:
    """Return the language of clean `texts` unless `explicit_language` overrides it, and a sentence for the log."""
    if explicit_language is not None:
        language = parse_language(explicit_language, option)
        return language, f"Language: {language} (set by {option})."
    language_counts = count_languages(texts)
    language = get_dominant_language(language_counts)
    percentages = {code: round(100 * count / language_counts.total()) for code, count in language_counts.most_common(4)}
    distribution = ", ".join(f"{percentage}% {code}" for code, percentage in percentages.items() if percentage)
    return language, f"Language: {language} (identified: {distribution or 'no words'}). To override it, set {option}."
