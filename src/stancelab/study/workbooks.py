"""The workbooks that people code in: posts with a drop-down of labels, and the codebook on a second sheet."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook
from xlsxwriter.utility import xl_col_to_name

from stancelab.core.labels import PREDICTION_COLUMN, LabelSet
from stancelab.core.posts import Posts
from stancelab.core.text_repair import repair_text
from stancelab.errors import StanceError
from stancelab.study.design import MODEL_DRAW, Assignment, DrawRecord, format_record
from stancelab.study.design_file import DESIGN_FILE_NAME, get_draw_name
from stancelab.tables.excel_writer import create_workbook, truncate_cell, write_sheet_rows
from stancelab.tables.overwrite import require_writable_path
from stancelab.tables.read_options import COLUMN_ALIASES, CONTEXT_COLUMN, find_alias_columns, find_columns_by_name
from stancelab.tables.reader import is_path
from stancelab.utils.filesystem import atomic_write, expand_user_path, write_json

# A merged file has such a column for each coder, and for each model.
ANNOTATION_PREFIX = "label by "
PREDICTION_PREFIX = "guess by "

_CODEBOOK_SHEET = "Codebook"
_CODEBOOK_HEADER = ["Code", "Meaning"]
_TARGET_PREFIX = "About "
_COLUMN_WIDTH_CHARACTERS = {
    "id": 12,
    "target": 22,
    CONTEXT_COLUMN: 60,
    "text": 80,
    "stance": 16,
    "notes": 30,
    "draw": 10,
    "copies": 9,
    "record": 11,
}
_MAX_COLUMN_WIDTH_CHARACTERS = 50
_DESIGN_COLUMNS = ("draw", "copies", "record")
_RESERVED_COLUMNS = (*_COLUMN_WIDTH_CHARACTERS, "agreement", PREDICTION_COLUMN)
_MAX_INLINE_LIST_LENGTH = 255
# For labels that no codebook defines, in the order FAVOR, AGAINST, NONE.
_STANCE_DEFINITIONS = (
    "The author supports the target, or that can be inferred from the post.",
    "The author opposes the target, or that can be inferred from the post.",
    "Neither can be inferred: the post is neutral, or is about something else.",
)
_INSTRUCTIONS = (
    "Choose a label for each post in the column stance, off-topic and hard posts too. Work from the top down: then "
    "your labels can be used even if you stop early. Delete no row, and leave the grey columns as they are. They say "
    "how each post was drawn."
)
_CONTEXT_INSTRUCTIONS = (
    f"The column {CONTEXT_COLUMN} has what a post replies to: its parent, after the start of the thread and » if "
    "the parent is a reply too. Use it to understand the post, and label only the post in the column text."
)

Row = dict[str, Any]


def get_shown_column_name(name: str) -> str:
    """Return the header of a --show column, changed if the workbook's reader would give that name a role."""
    has_role = any(any(find_alias_columns(role, [name])) for role in COLUMN_ALIASES)
    has_prefix = name.casefold().startswith((ANNOTATION_PREFIX, PREDICTION_PREFIX))
    return f"shown: {name}" if has_role or has_prefix or find_columns_by_name(name, _RESERVED_COLUMNS) else name


def build_coder_rows(
    posts: Posts,
    shown_cells: Sequence[Mapping[str, str]],
    assignment: Assignment,
    records: Sequence[DrawRecord] | None,
    duplicate_counts: Sequence[int],
    show_context: bool = False,
) -> dict[str, list[Row]]:
    """Return each coder's rows, in the order of `posts`. Posts that a model selected have no `records`."""
    rows_by_coder: list[list[Row]] = [[] for _ in range(assignment.coder_count)]
    has_targets = any(posts.targets)
    for draw_index in range(len(posts)):
        row: Row = {"id": posts.ids[draw_index]}
        if has_targets:
            row["target"] = posts.targets[draw_index]
        if show_context:
            row[CONTEXT_COLUMN] = repair_text(posts.contexts[draw_index])
        row |= {"text": repair_text(posts.texts[draw_index]), **shown_cells[draw_index], "stance": "", "notes": ""}
        for coder_number in assignment.get_coder_numbers(draw_index):
            design_cells: Row = {"draw": MODEL_DRAW}
            if records:
                record = format_record(replace(records[draw_index], coder_number=coder_number))
                design_cells = {
                    "draw": get_draw_name(records[draw_index]),
                    "copies": duplicate_counts[draw_index],
                    "record": record,
                }
            rows_by_coder[coder_number - 1].append(row | design_cells)
    return {f"coder-{coder_number}": rows for coder_number, rows in enumerate(rows_by_coder, 1)}


def require_new_directory(directory: Path) -> None:
    """Raise StanceError unless `directory` can take a new sample. A workbook may hold labels, so none is replaced."""
    if directory.is_file() or directory.suffix.lower() in (".xlsx", ".csv", ".tsv"):
        raise StanceError(f"{directory} is a file's name. Name a directory: it gets a workbook for each coder.")
    if existing_paths := [*sorted(directory.glob("coder-*.xlsx")), *directory.glob(DESIGN_FILE_NAME)]:
        raise StanceError(f"{existing_paths[0]} exists, and may belong to someone's work. Choose another directory.")
    require_writable_path(directory / "coder-1.xlsx")


def write_sample_directory(
    directory: Path, rows_by_coder: Mapping[str, list[Row]], labels: LabelSet, design: Mapping[str, Any] | None
) -> None:
    """Write each coder's workbook and the design, or on an error none of them."""
    with ExitStack() as stack:
        for coder, rows in rows_by_coder.items():
            write_workbook(stack.enter_context(atomic_write(directory / f"{coder}.xlsx")), rows, labels)
        if design:
            write_json(directory / DESIGN_FILE_NAME, design, indent=1)


def _get_cell_style(column_name: str) -> dict[str, Any]:
    if column_name in _DESIGN_COLUMNS:
        return {"valign": "top", "font_color": "#767676"}
    if column_name == CONTEXT_COLUMN:
        return {"valign": "top", "text_wrap": True, "italic": True}
    if column_name == "stance":
        return {"valign": "top", "text_wrap": True, "bg_color": "#fff8e1"}
    return {"valign": "top", "text_wrap": True}


def _get_column_width(name: str, rows: Sequence[Row]) -> int:
    return _COLUMN_WIDTH_CHARACTERS.get(name) or min(
        max(len(name), *(len(str(row[name])) for row in rows)) + 4, _MAX_COLUMN_WIDTH_CHARACTERS
    )


def _build_validation(labels: LabelSet) -> dict[str, Any]:
    is_short = len(",".join(labels.names)) <= _MAX_INLINE_LIST_LENGTH
    fits_inline = is_short and not re.search('[,"=]', "".join(labels.names))
    source = list(labels.names) if fits_inline else f"={_CODEBOOK_SHEET}!$A$2:$A${len(labels) + 1}"
    return {"validate": "list", "source": source, "error_message": "Choose a label from the list."}


def _build_codebook_rows(labels: LabelSet) -> list[list[str]]:
    default_definitions = (
        [_STANCE_DEFINITIONS[stance] for stance in labels.stances] if labels.stances else [""] * len(labels)
    )
    label_rows = [
        [name, labels.definitions.get(name, text)] for name, text in zip(labels.names, default_definitions, strict=True)
    ]
    target_rows = [[_TARGET_PREFIX + target, description] for target, description in labels.descriptions.items()]
    return [_CODEBOOK_HEADER, *label_rows, [], *target_rows, ["How to code", _INSTRUCTIONS]]


def write_workbook(path: Path, rows: Sequence[Row], labels: LabelSet) -> None:
    """Write `rows`, which have a `stance` column, and the codebook of `labels`."""
    header = list(rows[0])
    stance_index = header.index("stance")
    with create_workbook(path) as workbook:
        sheet = workbook.add_worksheet("Posts")
        styles = [workbook.add_format(_get_cell_style(name)) for name in header]
        for index, name in enumerate(header):
            # Only the column's own format reaches its empty cells and its numbers.
            sheet.set_column(index, index, _get_column_width(name, rows), styles[index])
        sheet.data_validation(1, stance_index, len(rows), stance_index, _build_validation(labels))
        sheet.autofilter(0, 0, len(rows), len(header) - 1)
        sheet.ignore_errors({"number_stored_as_text": f"A1:{xl_col_to_name(len(header))}{len(rows) + 1}"})
        sheet.set_selection(1, stance_index, 1, stance_index)
        cells = [[truncate_cell(cell) if isinstance(cell, str) else cell for cell in row.values()] for row in rows]
        write_sheet_rows(workbook, sheet, [header, *cells], styles)

        codebook_sheet = workbook.add_worksheet(_CODEBOOK_SHEET)
        codebook_sheet.set_column(0, 0, 28)
        codebook_sheet.set_column(1, 1, 100)
        wrapped_style = workbook.add_format(_get_cell_style(""))
        codebook_rows = _build_codebook_rows(labels)
        if CONTEXT_COLUMN in header:
            codebook_rows.append(["Replies", _CONTEXT_INSTRUCTIONS])
        write_sheet_rows(workbook, codebook_sheet, codebook_rows, [wrapped_style, wrapped_style])


def read_workbook_labels(source: Any) -> LabelSet | None:
    """Return the codebook of a workbook that `write_workbook` wrote, or None for any other source."""
    if not is_path(source) or expand_user_path(source).suffix.lower() not in (".xlsx", ".xls", ".ods"):
        return None
    with suppress(CalamineError, StanceError, IndexError):
        with CalamineWorkbook.from_path(expand_user_path(source)) as workbook:
            sheet = workbook.get_sheet_by_name(_CODEBOOK_SHEET, load_merged_cells=False)
            rows = [list(map(str, row[:2])) for row in sheet.to_python()]
        if rows[0] == _CODEBOOK_HEADER:
            definitions = {row[0]: row[1] for row in takewhile(any, rows[1:])}
            descriptions = {
                name.removeprefix(_TARGET_PREFIX): text
                for name, text in rows[len(definitions) + 1 :]
                if name.startswith(_TARGET_PREFIX)
            }
            return LabelSet(tuple(definitions), definitions, descriptions)
    return None
