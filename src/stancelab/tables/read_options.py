"""The options for reading a table, and the aliases by which the role of a column is detected."""

import codecs
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stancelab.core.labels import PREDICTION_COLUMN, LabelsOption, normalize_labels_option
from stancelab.core.text_repair import repair_text
from stancelab.errors import StanceError, format_list
from stancelab.tables.table import get_cell_text, is_nested

# By role, tiers of space-separated aliases. An earlier tier has priority. Two matches in one tier are ambiguous.
COLUMN_ALIASES = {
    "text": (
        "tweet text 文本 tweettext fulltext posttext tweets texts post posts content body message comment sentence "
        "reply selftext 内容 正文 微博 微博内容 评论",
    ),
    "target": ("target 目标 对象", "targets topic 话题 主题 claim question"),
    "label": ("stance 立场", "label 标签", "labels gold goldlabel stancelabel"),
    "id": ("id 编号", "tweetid postid 序号"),
    "coder": ("coder annotator rater coderid annotatorid raterid workerid",),
    "group": (),
    "context": ("replycontext",),
    "parent": (),
}
# The header of the contexts in coders' files. It is the only name that is detected as a context column.
CONTEXT_COLUMN = "reply context"
# Exports number these columns even if there is only one, as in "Target 1".
_NUMBERED_ROLES = ("target", "label")
MAX_LISTED_TARGETS = 1000


def normalize_header(name: object) -> str:
    """Return a column name in lower case, without whitespace, underscores, hyphens, quotes or a byte order mark."""
    return re.sub(r"[\s_\-\"\ufeff]+", "", get_cell_text(name)).casefold()


def normalize_explicit_target(target: str | None) -> str | None:
    """Return `target` repaired and with single spaces, or None if it is blank."""
    return " ".join(repair_text(target or "").split()) or None


def find_alias_columns(role: str, header: Sequence[object]) -> list[list[int]]:
    """Return the indices of the columns that are named by an alias of `role`, as lists in descending priority.

    Each tier of `COLUMN_ALIASES` gives two lists: its exact matches, and its matches apart from a trailing number.
    """
    names = [normalize_header(name) for name in header]
    names_without_number = [re.sub(r"\d{1,2}$", "", name) for name in names] if role in _NUMBERED_ROLES else []
    index_lists = []
    for tier in COLUMN_ALIASES[role]:
        aliases = tier.split()
        for candidate_names in (names, names_without_number):
            index_lists.append([index for index, name in enumerate(candidate_names) if name in aliases])
    return index_lists


def find_columns_by_name(name: str, header: Sequence[object]) -> list[int]:
    """Return the indices of the columns named exactly `name`, or else of those that differ only in case and spacing."""
    indices = [index for index, cell in enumerate(header) if normalize_header(cell) == normalize_header(name)]
    return [index for index in indices if header[index] == name] or indices


def _is_numbered_header(row: Sequence[object]) -> bool:
    """Return whether `row` counts from 0 or 1, like the header that pandas and `predict` write if there was none."""
    names = list(map(get_cell_text, row))
    column_numbers = list(map(str, range(len(row) + 1)))
    return names in (column_numbers[:-1], column_numbers[1:]) or PREDICTION_COLUMN in names


def _validate_single_value(name: str, value: object) -> str | None:
    if is_nested(value):
        raise StanceError(f"{name} takes one value, got {str(value)[:80]}.")
    return get_cell_text(value) or None


def validate_target_list(targets: Any, name: str) -> tuple[str, ...]:
    """Return the normalized names in `targets`, which is one name or several. `name` is the option's, for messages."""
    from stancelab.core.posts import normalize_target  # It imports NumPy, which --help does not need.

    is_collection = isinstance(targets, Iterable) and not isinstance(targets, str | bytes)
    # The order of the targets is the order of the output rows, and a set's order differs between processes.
    values = sorted(targets, key=str) if isinstance(targets, set | frozenset) else targets
    target_by_key: dict[str, str] = {}
    for value in values if is_collection else [targets]:
        target = normalize_explicit_target(_validate_single_value(f"Each item of {name}", value))
        if not target:
            raise StanceError(f"{name} lists an empty name.")
        if normalize_target(target) in target_by_key:
            raise StanceError(
                f"{name} lists {target[:80]!r} twice. To give each post its own target, use a target column."
            )
        target_by_key[normalize_target(target)] = target
    if not 1 <= len(target_by_key) <= MAX_LISTED_TARGETS:
        raise StanceError(f"{name} must list from 1 to {MAX_LISTED_TARGETS:,} targets, got {len(target_by_key):,}.")
    return tuple(target_by_key.values())


def validate_columns(columns: object) -> dict[str, str | None]:
    """Return the `columns` option with one string, or None, for each role that it names."""
    if not isinstance(columns, Mapping):
        raise StanceError(f"columns must map roles to column names, like {{'text': 'Reply'}}, got {columns!r}.")
    if unknown_roles := [role for role in columns if role not in COLUMN_ALIASES]:
        raise StanceError(
            f"columns has no column role {format_list(unknown_roles)}. Choices: {format_list(COLUMN_ALIASES)}."
        )
    name_by_role = {}
    for role, value in columns.items():
        if role == "label" and isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        name_by_role[role] = _validate_single_value(f"The {role} column", value)
    return name_by_role


def _validate_encoding(encoding: object) -> str | None:
    name = _validate_single_value("encoding", encoding)
    try:
        codecs.lookup(name or "utf-8")
    except (LookupError, ValueError):
        raise StanceError(f"Unknown encoding {name!r}. Name one such as utf-8, cp1252 or gb18030.") from None
    return name


@dataclass(frozen=True)
class ColumnHints:
    """The column roles of a model's training file, which the model stores to read later files in the same way."""

    column_by_role: dict[str, str] = field(default_factory=dict)
    # The other columns that could be detected as the text or the target.
    ignored_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading a table. Those that are unset are detected. `from_arguments` validates user input."""

    # By role: a column's name, a dotted path into it, or its number. The label may list several, one per coder.
    columns: dict[str, str] = field(default_factory=dict)
    encoding: str | None = None
    sheet: str | None = None
    # The explicit target, for rows that name none.
    target: str | None = None
    # In place of `target`: two or more explicit targets, for each of which a row is repeated.
    targets: tuple[str, ...] = ()
    # By role, the columns of an earlier file, such as the training file. Each is used if this file has it too.
    inherited_columns: dict[str, str] = field(default_factory=dict)
    # The earlier file's other columns, which are never detected as the text or the target.
    ignored_columns: tuple[str, ...] = ()
    # Whether the options were given for an earlier file. An `encoding` or `sheet` that does not apply is then detected.
    is_subsequent_file: bool = False
    # Whether a header may have an ID column in place of a text column.
    allow_missing_text: bool = False
    # The labels' names, or a mapping from cell values to labels.
    labels: LabelsOption = None
    # A codebook's path, or its content as a dict.
    codebook: Any = None

    @classmethod
    def from_arguments(
        cls,
        *,
        columns: Any = None,
        encoding: Any = None,
        sheet: Any = None,
        target: Any = None,
        labels: Any = None,
        codebook: Any = None,
    ) -> "ReadOptions":
        """Validate the options of a command, a Python function or the `data.*` keys.

        Args:
            columns: For each role, a column's name, dotted path or number from 1. The label may have a list of them.
            encoding: The name of a text encoding.
            sheet: A workbook's sheet, or a file in a zip archive.
            target: The target of rows that name none, or a list of targets, each of which applies to every row.
            labels: A list of names, a mapping from cell values to labels, or either as a string: "a,b" or "1:FAVOR".
            codebook: A YAML file's path, or its content as a dict.

        Raises:
            StanceError: An option has the wrong type, or an unknown role or encoding.
        """
        column_names = validate_columns({} if columns is None else columns)
        read_options = cls(
            columns={role: name for role, name in column_names.items() if name},
            encoding=_validate_encoding(encoding),
            sheet=_validate_single_value("sheet", sheet),
            labels=normalize_labels_option(labels),
            codebook=codebook,
        )
        if is_nested(target):
            return read_options.with_targets(validate_target_list(target, "target"))
        return replace(read_options, target=normalize_explicit_target(get_cell_text(target)))

    @property
    def explicit_targets(self) -> tuple[str, ...]:
        """`targets`, or `target` alone, or an empty tuple if neither is set."""
        return (self.target,) if self.target else self.targets

    def with_targets(self, targets: Sequence[str]) -> "ReadOptions":
        """Return these options with `targets`, of any length, as the explicit targets."""
        if len(targets) == 1:
            return replace(self, target=targets[0], targets=())
        return replace(self, target=None, targets=tuple(targets))

    def apply_hints(self, hints: ColumnHints) -> "ReadOptions":
        """Return these options for a file like the one that `hints` are from."""
        return replace(self, inherited_columns=hints.column_by_role, ignored_columns=hints.ignored_columns)

    def get_next_file_options(self) -> "ReadOptions":
        """Return the options for a command's next file, in which `columns` are preferred but not required."""
        return replace(
            self, columns={}, inherited_columns=self.inherited_columns | self.columns, is_subsequent_file=True
        )

    @property
    def selects_text_column_by_position(self) -> bool:
        """Whether the text column is given as a number, so that the file may have no header.

        A number from a model's hints does not count, because it is too weak evidence that a header is absent.
        """
        selectors = self.inherited_columns | self.columns if self.is_subsequent_file else self.columns
        return selectors.get("text", "").isdecimal()

    def score_header(self, row: Sequence[object]) -> int:
        """Return the number of roles that `row` names, plus 2 if it has `predicted_stance`.

        Roles count only if `row` names a text column or, with `allow_missing_text`, an ID column.
        """

        def has_role(role: str) -> bool:
            selector = self.columns.get(role) or self.inherited_columns.get(role)
            # Outside a numbered header, a cell such as 2 is an ID or a label, and not a column name.
            if (
                selector
                and find_columns_by_name(selector, row)
                and (not selector.isdecimal() or _is_numbered_header(row))
            ):
                return True
            return (role not in self.columns or self.columns[role].isdecimal()) and any(find_alias_columns(role, row))

        score = 2 if PREDICTION_COLUMN in row else 0
        if has_role("text") or (self.allow_missing_text and has_role("id")):
            score += sum(map(has_role, COLUMN_ALIASES))
        return score


def format_column_option_advice(role: str, example_name: str = "NAME") -> str:
    """Return a sentence for error messages that names the options which select the column of `role`."""
    return (
        f"Name it with data.columns.{role}={example_name} (train) or --{role}-column {example_name} (other commands)."
    )


def create_missing_header_error(
    source: str, rows: Iterable[Sequence[object]], read_options: ReadOptions
) -> StanceError:
    """Return the error for a file that has no header among its first `rows`. It quotes the row with the most cells."""
    non_blank_rows = ([cell for cell in row if get_cell_text(cell).strip()] for row in rows)
    longest_row = max(non_blank_rows, key=len, default=[])
    if not longest_row:
        return StanceError(f"{source} is empty.")
    if "text" in read_options.columns:
        return StanceError(
            f"{source} has no column {read_options.columns['text']!r}. It starts with: {format_list(longest_row)}."
        )
    return StanceError(
        f"{source} has no header with a text column such as Text or Tweet. It starts with: {format_list(longest_row)}. "
        f"{format_column_option_advice('text')} In a file with no header, give the column's number."
    )
