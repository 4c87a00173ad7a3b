"""The languages and scripts that a model supports, and detection of posts in any others."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

from stancelab.text.language import OTHER, count_languages, extract_prose, get_identifier, take_systematic_sample

# A language or script is readable if this fraction of the training posts has it, or this many of them.
_MIN_POST_FRACTION = 0.05
_MIN_POST_COUNT = 100
# If the listed languages cover less of the training posts, the identifier does not know their language.
_MIN_COVERAGE_FRACTION = 0.7
# Fewer distinct letters of another script are an emoticon or a symbol.
_MIN_FOREIGN_LETTERS = 2
# Identifier scores run from 0 to 1. Slang, and related languages such as Russian and Ukrainian, stay within this gap.
_MIN_SCORE_GAP = 0.3
# From this many posts on, a collection's short posts are also identified together.
_MIN_POOLED_POST_COUNT = 20
_LATIN_SCRIPT = "LATIN"


@cache
def _get_script(character: str) -> str:
    """Return the first word of a letter's Unicode name, such as LATIN or CJK, or "" for any other character."""
    normalized_character = unicodedata.normalize("NFKC", character)[0]
    return unicodedata.name(normalized_character, "").partition(" ")[0] if normalized_character.isalpha() else ""


def _select_frequent_keys(counts: Counter[str], post_count: int) -> set[str]:
    return {name for name, count in counts.items() if count >= min(_MIN_POST_FRACTION * post_count, _MIN_POST_COUNT)}


@dataclass(frozen=True)
class LanguageProfile:
    """The languages and scripts that a non-multilingual model supports. An empty list imposes no restriction."""

    # ISO 639-1 codes.
    languages: list[str]
    # First words of Unicode character names.
    scripts: list[str]

    @classmethod
    def from_texts(cls, texts: Sequence[str], language: str = OTHER) -> Self:
        """Build the profile of clean training `texts`. It includes `language`, which chose the model's encoder."""
        sample_texts = take_systematic_sample(texts)
        language_counts = count_languages(sample_texts)
        languages = (_select_frequent_keys(language_counts, language_counts.total()) | {language}) - {OTHER}
        if sum(language_counts[code] for code in languages) < _MIN_COVERAGE_FRACTION * language_counts.total():
            languages = set()
        script_counts: Counter[str] = Counter()
        for text in sample_texts:
            script_counts.update(set(map(_get_script, extract_prose(text))))
        scripts = _select_frequent_keys(script_counts, len(sample_texts)) - {""}
        if language == "en":
            scripts.add(_LATIN_SCRIPT)
        return cls(sorted(languages), sorted(scripts))

    def describe(self) -> str:
        """Return the languages, or else the scripts, for a message."""
        return ", ".join(self.languages or [f"{script.lower()} script" for script in self.scripts])

    def includes(self, language: str) -> bool:
        """Return whether posts declared to be in `language` are readable. `OTHER` is all but English or Chinese."""
        if language == OTHER:
            return self.languages not in (["en"], ["zh"])
        return not self.languages or language in self.languages

    def find_unreadable_language(self, text: str) -> str | None:
        """Return the language or script of a clean `text` if it is clearly unreadable, and otherwise None.

        The result depends on this post alone. A short or ambiguous post counts as readable.
        """
        identifier = get_identifier()
        prose = extract_prose(text)
        foreign_script = self._find_foreign_script(prose)
        # This fast path accepts nearly every readable post without computing scores.
        if not foreign_script and (not self.languages or identifier.detect_mt(prose) in self.languages):
            return None
        detection = identifier.detect_details(prose)
        if foreign_script:
            return detection.language if detection.reliable else f"{foreign_script.lower()} script"
        if not detection.reliable:
            return None
        # Only the highest scores are listed.
        unlisted_score = min(detection.scores.values())
        readable_score = max(detection.scores.get(language, unlisted_score) for language in self.languages)
        return detection.language if detection.scores[detection.language] - readable_score > _MIN_SCORE_GAP else None

    def count_unreadable_languages(self, texts: Sequence[str]) -> Counter[str]:
        """Count the unreadable posts among clean `texts` by language, including those that only pooling identifies."""
        languages = list(map(self.find_unreadable_language, texts))
        counts = Counter(filter(None, languages))
        remaining_texts = [text for text, language in zip(texts, languages, strict=True) if language is None]
        if self.languages and len(remaining_texts) >= _MIN_POOLED_POST_COUNT:
            pooled_counts = count_languages(remaining_texts)
            counts.update({code: count for code, count in pooled_counts.items() if code not in self.languages})
        return counts

    def _find_foreign_script(self, prose: str) -> str | None:
        """Return the commonest script of `prose` if most of its letters are in scripts that the profile lacks."""
        if prose.isascii() and _LATIN_SCRIPT in self.scripts:
            return None
        readable_scripts = {"", *self.scripts}
        if not self.scripts or readable_scripts.issuperset(map(_get_script, prose)):
            return None
        script_counts = Counter(filter(None, map(_get_script, prose)))
        if 2 * sum(script_counts[script] for script in self.scripts) >= script_counts.total():
            return None
        script = next(script for script, _ in script_counts.most_common() if script not in readable_scripts)
        letter_count = sum(_get_script(letter) == script for letter in set(prose))
        return script if letter_count >= _MIN_FOREIGN_LETTERS else None
