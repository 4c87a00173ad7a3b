"""Removes the labels that an annotation tool's export marks as rejected, skipped or withdrawn."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stancelab.errors import StanceError
from stancelab.tables.read_options import normalize_header
from stancelab.tables.table import get_cell_text, is_blank, is_nested

_REJECTED_STATUSES = frozenset(
    ("reject", "rejected", "withdrawn", "retracted", "discarded", "cancelled", "canceled", "skipped")
)
_REJECTED_OR_UNFINISHED_STATUSES = _REJECTED_STATUSES | {
    "ignore",
    "ignored",
    "draft",
    "deleted",
    "expired",
    "returned",
    "timedout",
}
_TRUE_VALUES = frozenset(("true", "1", "1.0", "yes", "y", "x"))
# Prodigy's decision on a suggested label. In other files, a column of this name may contain anything.
_PRODIGY_COLUMN = "answer"
_PRODIGY_ANSWERS = frozenset(("accept", "reject", "ignore", ""))
# By normalised column name, the values that reject a row's label. `assignmentstatus` is MTurk's, `assignment:status`
# Toloka's, and the last two Label Studio's.
_REJECTING_VALUES_BY_COLUMN = {
    "labelstatus": _REJECTED_OR_UNFINISHED_STATUSES,
    "annotationstatus": _REJECTED_OR_UNFINISHED_STATUSES,
    "annotationstate": _REJECTED_OR_UNFINISHED_STATUSES,
    "responsestatus": _REJECTED_OR_UNFINISHED_STATUSES,
    "reviewstatus": _REJECTED_STATUSES,
    "assignmentstatus": _REJECTED_OR_UNFINISHED_STATUSES,
    "assignment:status": _REJECTED_OR_UNFINISHED_STATUSES,
    "lastaction": _REJECTED_STATUSES,
    "wascancelled": _TRUE_VALUES,
    "labelrejected": _TRUE_VALUES,
    "labelwithdrawn": _TRUE_VALUES,
}
# These may be about the label, or about the post, as in a list of petitions.
_AMBIGUOUS_STATUS_COLUMNS = ("status", "state", "review", "approval", "approvalstatus")
_AMBIGUOUS_FLAG_COLUMNS = ("rejected", "isrejected", "withdrawn", "iswithdrawn")
# The name of an object that holds one annotation, and not the post.
_ANNOTATION_OBJECT_PATTERN = re.compile("annotation|response|label|review|answer", re.IGNORECASE)

CellGetter = Callable[[Sequence[Any]], Any]


@dataclass
class RejectedLabelFilter:
    """A cell resolver that replaces a rejected label with None. In a list of labels, indices are preserved."""

    source: str
    status_name: str
    get_status: CellGetter
    rejecting_values: frozenset[str]
    # Whether the status may describe the post and not the label. A rejecting value is then an error.
    is_ambiguous: bool = False
    # Accumulated over all calls.
    rejected_count: int = 0

    def __call__(self, label: Any, cells: Sequence[Any]) -> Any:
        """Return `label`, a cell of the row `cells`, with None for each label that the row's status rejects."""
        status = self.get_status(cells)
        if not is_nested(status):
            return self._filter_label(label, status)
        if is_nested(label) and len(label) == len(status):
            return [self._filter_label(*pair) for pair in zip(label, status, strict=True)]
        return label

    def _filter_label(self, label: Any, status: Any) -> Any:
        if normalize_header(status) not in self.rejecting_values or is_blank([label]):
            return label
        if self.is_ambiguous:
            suffix = "rejected" if self.rejecting_values == _TRUE_VALUES else "status"
            raise StanceError(
                f"{self.source} has labelled rows whose {self.status_name!r} is {get_cell_text(status)!r}. "
                f"If that rejects "
                f"the label, rename the column to label_{suffix}, and those labels are ignored. If it is about the "
                f"post, rename it to post_{suffix}."
            )
        self.rejected_count += 1
        return None


def create_label_filter(
    source: str,
    label_name: str,
    status_name: str,
    get_status: CellGetter,
    sample_rows: Sequence[Sequence[Any]],
    has_coder: bool,
) -> RejectedLabelFilter | None:
    """Return a filter for the column `label_name` if the column `status_name` has its status, and otherwise None.

    Args:
        source: The table's name, for messages.
        label_name: The label column's name.
        status_name: The name of the candidate status column.
        get_status: Returns that column's cell of a row.
        sample_rows: The table's first rows.
        has_coder: Whether the table has a coder column, so that each row is one annotation.
    """
    # A nested label's status is in the same object, as response.status is beside response.value.
    label_parent_path = label_name.rpartition(".")[0]
    is_sibling = bool(label_parent_path) and status_name.rpartition(".")[0] == label_parent_path
    normalized_name = normalize_header(status_name.rpartition(".")[2] if is_sibling else status_name).replace(".", "")
    if normalized_name in _REJECTING_VALUES_BY_COLUMN:
        return RejectedLabelFilter(source, status_name, get_status, _REJECTING_VALUES_BY_COLUMN[normalized_name])
    # Argilla has label.responses.status beside label.responses.
    if normalize_header(status_name).replace(".", "") == normalize_header(f"{label_name}status").replace(".", ""):
        return RejectedLabelFilter(source, status_name, get_status, _REJECTED_OR_UNFINISHED_STATUSES)
    if normalized_name == _PRODIGY_COLUMN and all(
        normalize_header(get_status(cells)) in _PRODIGY_ANSWERS for cells in sample_rows
    ):
        return RejectedLabelFilter(source, status_name, get_status, _REJECTED_OR_UNFINISHED_STATUSES)
    is_ambiguous = not (has_coder or (is_sibling and _ANNOTATION_OBJECT_PATTERN.search(label_parent_path)))
    if normalized_name in _AMBIGUOUS_STATUS_COLUMNS:
        return RejectedLabelFilter(source, status_name, get_status, _REJECTED_STATUSES, is_ambiguous)
    if normalized_name in _AMBIGUOUS_FLAG_COLUMNS:
        return RejectedLabelFilter(source, status_name, get_status, _TRUE_VALUES, is_ambiguous)
    return None
