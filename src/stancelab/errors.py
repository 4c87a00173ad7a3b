"""The user-facing exception, and helpers that format its messages."""

import re
from collections.abc import Iterable

_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class StanceError(ValueError):
    """An error that the user can fix, such as invalid input. The command line prints it without a traceback."""


class NotFoundError(StanceError):
    """A request names a post or a job that does not exist."""


class ConflictError(StanceError):
    """A request assumes a state that no longer holds, as when another tab has changed a label."""


class OverloadError(StanceError):
    """Too much work is waiting. The same request may succeed later."""


def format_list(names: Iterable[object], max_count: int = 30) -> str:
    """Return the first `max_count` of `names`, quoted and comma-separated, and the number of those omitted."""
    quoted_names = [repr(str(name)[:80]) for name in names]
    suffix = f" and {len(quoted_names) - max_count} more" if len(quoted_names) > max_count else ""
    return ", ".join(quoted_names[:max_count]) + suffix


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def escape_control_characters(text: str) -> str:
    """Return `text` with terminal control characters and bidirectional overrides replaced by escape sequences."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def create_missing_extra_error(feature: str, extra: str) -> StanceError:
    """Return the error for a `feature` whose optional dependencies, the package extra `extra`, are not installed."""
    return StanceError(f"{feature} requires the {extra} extra. In the repository, run: pip install '.[{extra}]'")
