"""Escapes CSV cells, reversibly, so that a spreadsheet does not evaluate them as formulas."""

import re
from collections.abc import Sequence

from stancelab.core.labels import PREDICTION_COLUMN

# A formula that already has leading apostrophes gets one more, so that removing one always restores the cell.
_FORMULA_PREFIX_PATTERN = re.compile(r"'*(?:[\t\r]|\s*[=+\-@])")
_NEGATIVE_NUMBER_PATTERN = re.compile(r"-\d+(?:[.,]\d+)?")


def escape_formula(cell: str, is_text_column: bool = False) -> str:
    """Return `cell` with a leading apostrophe if it starts like a formula.

    A negative number is escaped only if `is_text_column` is set.
    """
    if _FORMULA_PREFIX_PATTERN.match(cell) and (is_text_column or not _NEGATIVE_NUMBER_PATTERN.fullmatch(cell)):
        return "'" + cell
    return cell


def has_generated_column(header: Sequence[str]) -> bool:
    """Return whether `header` has a column that only stancelab writes, so that the cells are escaped."""
    return PREDICTION_COLUMN in header or "agreement" in header or "corrected_at" in header


def unescape_formula(cell: str) -> str:
    """Return `cell` without the apostrophe that `escape_formula` added."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX_PATTERN.match(cell) else cell
