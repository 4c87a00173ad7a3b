"""Label sets (the three stances, or custom labels), and parsing of labels from table cells and options."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from stancelab.errors import StanceError, format_list

FAVOR = 0
AGAINST = 1
NONE = 2
UNLABELLED = -1
MAX_LABELS = 100
PREDICTION_COLUMN = "predicted_stance"
IN_TRAINING_COLUMN = "in_training"

LabelsOption = list[str] | dict[str, str | None] | None

_ALIASES_BY_STANCE = {
    FAVOR: "favor,favour,in favor,in favour,for,pro,agree,support,supports,支持,赞成,贊成,同意",
    AGAINST: "against,con,anti,disagree,oppose,opposes,反对,反對",
    NONE: "none,neutral,neither,no stance,中立,中性,无,無",
}
_STANCE_BY_ALIAS = {alias: stance for stance, aliases in _ALIASES_BY_STANCE.items() for alias in aliases.split(",")}
_LIST_ITEM_PATTERN = re.compile(r'(?:"[^"]*"|[^,])+')
_KEY_VALUE_PAIR_PATTERN = re.compile(r'(.*)[:=](\s*"[^"]*"\s*|[^"]*)')
_SPACE_AND_QUOTES = " '\""


def normalize_label(value: object) -> str:
    """Return the comparison key of a label, which ignores case, spacing, Unicode form and a final full stop."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split()).rstrip(".。")
    # Spreadsheets and data frames turn 1 into 1.0.
    return text.removesuffix(".0") if text.lstrip("-")[:1].isdigit() else text


@dataclass(frozen=True)
class LabelSet:
    """The labels of a task. A label's index in `names` is its class index."""

    names: tuple[str, ...] = ("FAVOR", "AGAINST", "NONE")
    # From a codebook: the definition of each label, and a one-sentence description of each target.
    definitions: dict[str, str] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 2 <= len(self.names) <= MAX_LABELS:
            raise StanceError(f"labels must have 2 to {MAX_LABELS} names, got {format_list(self.names, 5) or 'none'}.")
        name_counts = Counter(map(normalize_label, self.names))
        invalid_names = [name for name, count in name_counts.items() if count > 1 or not name]
        if invalid_names:
            raise StanceError(
                f"The label {format_list(invalid_names)} is empty or named twice. Labels are case-insensitive."
            )

    @classmethod
    def from_names(cls, names: Iterable[object]) -> "LabelSet":
        """Create a label set from `names`, converted to strings with collapsed whitespace."""
        return cls(tuple(" ".join(str(name).split()) for name in names))

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def stances(self) -> tuple[int, ...] | None:
        """FAVOR, AGAINST or NONE for each label, or None unless each label is an alias of a distinct stance."""
        stances = tuple(_STANCE_BY_ALIAS.get(normalize_label(name), UNLABELLED) for name in self.names)
        return stances if UNLABELLED not in stances and len(set(stances)) == len(stances) else None

    @cached_property
    def polar_label_indices(self) -> list[int]:
        """The indices of the labels that F_avg averages: those that are not aliases of NONE, or else all."""
        indices = [
            index for index, name in enumerate(self.names) if _STANCE_BY_ALIAS.get(normalize_label(name)) != NONE
        ]
        return indices or list(range(len(self)))

    @property
    def no_stance_mask(self) -> list[bool]:
        """For each label, whether it is missing from `polar_label_indices`."""
        return [index not in self.polar_label_indices for index in range(len(self))]

    @property
    def probability_columns(self) -> list[str]:
        """The name of each label's probability column in output tables."""
        return [f"p_{name.lower()}" for name in self.names]


STANCES = LabelSet()


class LabelReader:
    """A parser from cell values to label indices. `mapping` takes precedence over names, and names over aliases."""

    def __init__(self, labels: LabelSet = STANCES, mapping: Mapping[str, str | None] | None = None) -> None:
        self.labels = labels
        default_index_by_value = {"": UNLABELLED, "unknown": UNLABELLED}
        index_by_stance = {stance: index for index, stance in enumerate(labels.stances or ())}
        for alias, stance in _STANCE_BY_ALIAS.items():
            if stance in index_by_stance:
                default_index_by_value[alias] = index_by_stance[stance]
        for index, name in enumerate(labels.names):
            default_index_by_value[normalize_label(name)] = index

        self._index_by_value = dict(default_index_by_value)
        for cell_value, label in (mapping or {}).items():
            # YAML parses an unquoted `null` as None.
            label_key = normalize_label(label or "")
            if label_key not in default_index_by_value:
                raise StanceError(
                    f"The label mapping maps {cell_value!r} to the unknown label {label!r}. "
                    f"Choices: {format_list(labels.names)}, 'UNKNOWN'."
                )
            self._index_by_value[normalize_label(cell_value)] = default_index_by_value[label_key]

    def __call__(self, cell: str) -> int | None:
        """Return the label index of `cell`, `UNLABELLED` if it is blank, or None if it is not recognized."""
        return self._index_by_value.get(normalize_label(cell))


def quote_label(label: str) -> str:
    """Return `label`, in quotes if it has a character that `parse_labels` treats as syntax."""
    return f'"{label}"' if re.search(r"[,:=\[\]{}]", label) else label


def parse_labels(argument: str) -> list[str] | dict[str, str]:
    """Parse the list `a,b,c` or the mapping `1:FAVOR,-1:AGAINST`. Brackets are optional, and quotes escape commas."""
    items = _LIST_ITEM_PATTERN.findall(argument.strip("{}[] "))
    pair_matches = [pair_match for item in items if (pair_match := _KEY_VALUE_PAIR_PATTERN.fullmatch(item))]
    if argument.lstrip().startswith("[") or not pair_matches:
        return [item.strip(_SPACE_AND_QUOTES) for item in items]
    if len(pair_matches) < len(items):
        raise StanceError(f"labels must be a list like a,b,c or a mapping like 1:FAVOR,0:NONE, got {argument!r}.")
    mapping: dict[str, str] = {}
    for pair_match in pair_matches:
        cell_value = pair_match[1].strip(_SPACE_AND_QUOTES)
        label = pair_match[2].strip(_SPACE_AND_QUOTES)
        if mapping.setdefault(cell_value, label) != label:
            raise StanceError(f"The label mapping maps {cell_value!r} to both {mapping[cell_value]!r} and {label!r}.")
    return mapping


def normalize_labels_option(labels: object) -> LabelsOption:
    """Return the `labels` option as a list or a dict of strings. A string is parsed as on the command line."""
    if isinstance(labels, str):
        labels = parse_labels(labels) or None
    if labels is None:
        return None
    if isinstance(labels, Mapping):
        return {str(cell_value): None if label is None else str(label) for cell_value, label in labels.items()}
    # The order of the labels is the order of a model's outputs, and a set's order differs between processes.
    if isinstance(labels, set | frozenset):
        return sorted(map(str, labels))
    if isinstance(labels, bytes) or not isinstance(labels, Iterable):
        raise StanceError(f"labels must be a list like ['yes', 'no'] or a mapping like {{1: 'FAVOR'}}, got {labels!r}.")
    return [str(name) for name in labels]
