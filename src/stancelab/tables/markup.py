"""Rejects a web page, a document or source code, whose lines would otherwise be read as one post each."""

import re
from collections.abc import Sequence

from stancelab.errors import StanceError

_MARKUP_SUFFIX_PATTERN = re.compile(
    r"\.(x?html?|mht(ml)?|xml|rss|atom|svg|css|[cm]?js|ts|py|r|rmd|php|java|c|cpp|sh|sql|ya?ml|toml|ini|md|rst|tex|bib"
    r"|ris|rtf|pdf|eml|mbox|srt|vtt|ics|warc)"
)
_DOCUMENT_START_PATTERN = re.compile(
    r"\s*(<(!doctype|\?xml|\?php|(html|head|body|table|rss|feed|svg|script)[\s>])|%PDF-|\{\\rtf|\\documentclass|#!/"
    r"|WEBVTT|WARC/\d|BEGIN:V[A-Z]|MIME-Version:|[!(]function\s*\()",
    re.IGNORECASE,
)
_CODE_LINE_PATTERN = re.compile(
    r"""
    [\[\]{}(),;\s]++$                                       # only brackets
    | [\[{\s]*+(["'])[\w.$@-]++\1\s*+:                      # a quoted key
    | (</?[a-zA-Z][^<>]*+>\s*+)++$                          # only tags
    | <(?!(?:p|a|span|div)\b)(\w++)[^<>]*+>.*</\3>$         # an XML element; a post may be an HTML paragraph
    | .*(\{|\w\([^()]*+\);)$                                # opens a block, or ends a call
    | (var|let|const|def|function|class)\s\w++\s*+[=(:]
    | (from\s[\w.]++\s)?import\s[\w.]++(,\s\w++)*+(\sas\s\w++)?$
    | [\w.$]++\s*+(=|<-)\s*+[\w.]*+[\[("']                  # an assignment
    | [a-z][\w.]*+\(.*\)$                                   # a call
    | [^{}]*+\{\s*+[a-z-]++:[^{}]*+\}$                       # a CSS rule
    | (-\s)?[a-z_][\w.]*+:(\s++\S++)?(\s++\#.*)?$           # a YAML key
    | \{[%{]                                                # a template tag
    | (INSERT\sINTO|CREATE\sTABLE)\s
    """,
    re.VERBOSE,
)
# A list of records in a JSONP call or as a Python literal, or a subtitle's time range.
_SERIALIZED_DATA_LINE_PATTERN = re.compile(
    r"""(?:[\w.$]++\()?(?:\{["']\w++["']:\s*+)?\[\s*+\{\s*+["']\w++["']\s*+:.*\},\s*+\{|[\d:]++[,.]\d{3} --> \d"""
)
_MIN_CODE_LINES = 3
_MIN_CODE_LINE_FRACTION = 0.5


def reject_markup(first_lines: Sequence[str], source: str, suffix: str) -> None:
    """Raise StanceError if a file is markup or code, judged by its `suffix` and its first non-blank lines."""
    code_line_count = sum(bool(_CODE_LINE_PATTERN.match(line.strip())) for line in first_lines)
    is_code = code_line_count >= max(_MIN_CODE_LINES, _MIN_CODE_LINE_FRACTION * len(first_lines))
    is_serialized_data = any(_SERIALIZED_DATA_LINE_PATTERN.match(line.strip()) for line in first_lines[:2])
    if (
        is_code
        or is_serialized_data
        or _MARKUP_SUFFIX_PATTERN.fullmatch(suffix)
        or _DOCUMENT_START_PATTERN.match(first_lines[0])
    ):
        raise StanceError(
            f"{source} is markup or code, not a table of posts. It starts with {first_lines[0].strip()[:40]!r}. Export "
            "the posts as CSV, JSON or a workbook. If each line is a post, add the header `text` as the first line."
        )
