"""Posts that get no prediction: a minority is logged as a warning, and a majority raises an error."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stancelab.core.posts import Posts, group_indices_by_value
from stancelab.core.predictions import FailureCause, PredictionFailure
from stancelab.core.predictor import JOINT_MODEL_KEY, BasePredictor
from stancelab.errors import StanceError
from stancelab.text.language_profile import LanguageProfile
from stancelab.utils.console import log

_MAX_FAILED_FRACTION = 0.5
_MAX_LISTED_DETAILS = 5
_LANGUAGE_REMEDY = (
    "Train on posts in that language, or use a multilingual encoder, as zero-shot does for the language `other`."
)


def _format_counts(counts: Counter[str], separator: str = ", ") -> str:
    return separator.join(f"{detail} ({count:,})" for detail, count in counts.most_common(_MAX_LISTED_DETAILS))


def build_language_profiles(
    predictors: Sequence[BasePredictor], training_posts: Posts, language: str
) -> dict[str, LanguageProfile]:
    """Return the readable languages, by target or under JOINT_MODEL_KEY: `language`, and those of `training_posts`.

    The result is empty if a predictor is multilingual.
    """
    if any(predictor.is_multilingual for predictor in predictors):
        return {}
    if any(JOINT_MODEL_KEY in predictor.fold_weights for predictor in predictors):
        return {JOINT_MODEL_KEY: LanguageProfile.from_texts(training_posts.texts, language)}
    return {
        target: LanguageProfile.from_texts(training_posts.select_rows(row_indices).texts, language)
        for target, row_indices in group_indices_by_value(training_posts.targets).items()
    }


def require_readable_language(
    profiles: Mapping[str, LanguageProfile], posts: Posts, language: str | None, option_name: str
) -> None:
    """Raise `StanceError` if `profiles` exclude the declared `language` or else most of the prepared `posts`."""
    posts = posts.filter_rows(list(map(bool, posts.texts)))
    unreadable_counts: Counter[str] = Counter()
    readable_languages: dict[str, None] = {}
    profile_keys = [JOINT_MODEL_KEY] * len(posts) if JOINT_MODEL_KEY in profiles else posts.targets
    for profile_key, row_indices in group_indices_by_value(profile_keys).items():
        profile = profiles.get(profile_key, LanguageProfile([], []))
        if language is None:
            counts = profile.count_unreadable_languages(posts.select_rows(row_indices).texts)
        elif profile.includes(language):
            continue
        else:
            raise StanceError(
                f"{option_name} is {language}, but this model reads only {profile.describe()}. {_LANGUAGE_REMEDY}"
            )
        if counts:
            unreadable_counts += counts
            readable_languages[profile.describe()] = None
    if unreadable_counts.total() > _MAX_FAILED_FRACTION * len(posts):
        scope_phrase = "" if JOINT_MODEL_KEY in profiles or len(profiles) == 1 else " for their target"
        raise StanceError(
            f"This model reads only {' or '.join(readable_languages)}{scope_phrase}, but "
            f"{unreadable_counts.total():,} of the {len(posts):,} posts checked are in other languages: "
            f"{_format_counts(unreadable_counts)}. "
            f"{_LANGUAGE_REMEDY} If the posts are misidentified, set {option_name} to their language."
        )


@dataclass
class FailureCounter:
    """A running count of a job's failed posts."""

    # The number of posts that have a text.
    post_count: int = 0
    # The number of failures by cause, and then by `PredictionFailure.detail`.
    counts: dict[FailureCause, Counter[str]] = field(
        default_factory=lambda: {cause: Counter() for cause in FailureCause}
    )

    @property
    def failure_count(self) -> int:
        """The number of failed posts, of any cause."""
        return sum(counts.total() for counts in self.counts.values())

    def add(self, probabilities: np.ndarray, failures: Mapping[int, PredictionFailure]) -> None:
        """Add the posts and the failures of one chunk."""
        self.post_count += int(np.sum(~np.isnan(probabilities[:, 0]))) + len(failures)
        for failure in failures.values():
            self.counts[failure.cause][failure.detail] += 1

    def report(self, language_option: str | None = None) -> None:
        """Log the counts. Raise `StanceError` if the server failed on most posts."""
        language_counts = self.counts[FailureCause.LANGUAGE]
        if language_counts:
            hint = f" If they are misidentified, set {language_option}." if language_option else ""
            log.warning(
                "%s of %s posts have no prediction, since the model cannot read their language: %s.%s",
                f"{language_counts.total():,}",
                f"{self.post_count:,}",
                _format_counts(language_counts),
                hint,
            )
        error_counts = self.counts[FailureCause.SERVER]
        if error_counts:
            summary = f"The language model gave no label for {error_counts.total():,} of {self.post_count:,} posts"
            details = "\n  " + _format_counts(error_counts, "\n  ")
            if error_counts.total() > _MAX_FAILED_FRACTION * self.post_count:
                raise StanceError(f"{summary}. The other labels are cached for the next run.{details}")
            log.warning("%s, which have no prediction.%s", summary, details)


def report_failures(
    probabilities: np.ndarray, failures: Mapping[int, PredictionFailure], language_option: str | None = None
) -> None:
    """Count and report the failures of a job that has one chunk."""
    counter = FailureCounter()
    counter.add(probabilities, failures)
    counter.report(language_option)
