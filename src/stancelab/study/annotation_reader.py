"""Reads coded files: workbooks from `sample`, merged files, other tools' exports and a model's predictions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stancelab.core.labels import PREDICTION_COLUMN, UNLABELLED, LabelReader, LabelSet, normalize_label
from stancelab.core.posts import group_indices_by_value
from stancelab.datasets.annotations import LabelCellParser, get_cell_labels, get_majority_label
from stancelab.datasets.loading import expand_glob
from stancelab.errors import StanceError, format_list
from stancelab.study import annotation_checks
from stancelab.study.annotation_checks import SingleCoderAnnotations
from stancelab.study.design import RECORD_PREFIX, RECORD_SEPARATOR, parse_sampling_record
from stancelab.study.design_file import DESIGN_FILE_NAME, DesignFile, restore_records
from stancelab.study.legacy_records import parse_legacy_record
from stancelab.study.record_linkage import AnnotatedPost, AnnotationSet, RecordLinker, get_sampling_record_key
from stancelab.study.workbooks import ANNOTATION_PREFIX, PREDICTION_PREFIX, read_workbook_labels
from stancelab.tables.columns import Column, Columns
from stancelab.tables.dataframes import is_table
from stancelab.tables.read_options import CONTEXT_COLUMN, ReadOptions, find_columns_by_name
from stancelab.tables.reader import is_path, open_table
from stancelab.tables.table import get_cell_text, is_nested, validate_post_text
from stancelab.tables.target_expansion import expand_wide_labels
from stancelab.utils.console import log
from stancelab.utils.filesystem import expand_user_path

# If this fraction of the labels are stances, the rest are treated as typing errors, not as custom labels.
_MIN_STANCE_FRACTION = 0.8
# How R, Excel, pandas, SQL and Stata write a missing value. "None" is a stance.
_MISSING_LABELS = ("na", "n/a", "#n/a", "<na>", "nan", "null")


def _is_dict_of_sources(sources: Any) -> bool:
    return isinstance(sources, Mapping) and all(is_path(source) or is_table(source) for source in sources.values())


def _expand_pattern(pattern: Any) -> list[Path]:
    """Return the files that a path or pattern names, without the ~$ file that Excel keeps beside an open workbook."""
    paths = expand_glob(pattern)
    return [path for path in paths if not path.name.startswith("~$")] or paths


def get_sources_by_name(sources: Any) -> dict[str, Any]:
    """Return each coder's file or table by name, given one of those, a list of them, or a dict of them by name."""
    if _is_dict_of_sources(sources):
        return {str(name): source for name, source in sources.items()}
    is_list_of_rows = is_table(sources) and isinstance(sources, list)
    is_list_of_rows = is_list_of_rows and not all(is_nested(cell) for row in sources for cell in row.values())
    if is_list_of_rows or not isinstance(sources, list | tuple):
        sources = [sources]
    expanded_sources: list[Any] = []
    for source in sources:
        expanded_sources += _expand_pattern(source) if is_path(source) else [source]
    paths = [source.resolve() for source in expanded_sources if is_path(source)]
    if repeated_paths := [path for path, count in Counter(paths).items() if count > 1]:
        raise StanceError(f"{repeated_paths[0]} is named twice.")
    stem_counts = Counter(path.stem for path in paths)

    def get_name(coder_number: int, source: Any) -> str:
        if not is_path(source):
            return f"coder-{coder_number}"
        return str(source.stem if stem_counts[source.resolve().stem] == 1 else source.as_posix())

    return {get_name(number, source): source for number, source in enumerate(expanded_sources, 1)}


def _get_cell_values(column: Column, cells: Sequence[Any]) -> list[str]:
    return get_cell_labels(column.get_value(cells))


@dataclass
class _AnnotationTable:
    """A table, with the roles of its columns."""

    name: str
    source: Any
    columns: Columns
    has_predictions: bool
    # Columns of labels, by coder or model.
    annotation_columns: dict[str, Column] = field(default_factory=dict)
    prediction_columns: dict[str, Column] = field(default_factory=dict)
    adjudicated_label_column: Column | None = None
    coder_column: Column | None = None
    # The values of the coder column.
    coder_names: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        columns = self.columns
        if not (columns.find_column("text") or columns.find_column("id")):
            raise columns.create_missing_column_error("text")
        if self.has_predictions:
            self.prediction_columns = {self.name: columns.get_column(PREDICTION_COLUMN)}
            return
        self.annotation_columns = self._find_prefixed_columns(ANNOTATION_PREFIX)
        self.prediction_columns = self._find_prefixed_columns(PREDICTION_PREFIX)
        if self.annotation_columns:
            self.adjudicated_label_column = columns.find_column("label")
        elif len(label_columns := columns.find_columns("label")) > 1:
            self.annotation_columns = {f"{self.name}: {column.name}": column for column in label_columns}
        else:
            self.annotation_columns = {self.name: columns.require_column("label")}
            self.coder_column = columns.find_column("coder")
        if coder_column := self.coder_column:
            self.coder_names = {
                name for _, cells in columns.table.iterate_rows() for name in _get_cell_values(coder_column, cells)
            }

    def _find_prefixed_columns(self, prefix: str) -> dict[str, Column]:
        return {
            name[len(prefix) :]: Column(name, index)
            for index, name in enumerate(self.columns.table.header)
            if name.casefold().startswith(prefix)
        }

    def _find_column(self, name: str) -> Column | None:
        return next((Column(name, index) for index in find_columns_by_name(name, self.columns.table.header)), None)

    def _find_show_option_columns(self) -> list[Column]:
        """Return the --show columns of a workbook or merged file, which are between the text and the stance."""
        text_column = self._find_column("text")
        stance_column = self._find_column("stance")
        if not (text_column and stance_column and self._find_column("record")):
            return []
        header = self.columns.table.header
        return [Column(header[index], index) for index in range(text_column.index + 1, stance_column.index)]

    def iterate_label_cells(self) -> Iterator[str]:
        """Yield every label as it is written."""
        label_columns = [
            *self.annotation_columns.values(),
            *self.prediction_columns.values(),
            self.adjudicated_label_column,
        ]
        for _, cells in self.columns.table.iterate_rows():
            for column in filter(None, label_columns):
                yield from _get_cell_values(column, cells)

    def read_rows(self, label_reader: LabelReader) -> Iterator[tuple[str, AnnotatedPost]]:
        """Yield each row, with its coder's name if the table has one row for each coder and post."""
        columns = self.columns
        text_column = columns.find_column("text")
        column_by_role = {role: columns.find_column(role) for role in ("target", "id")}
        column_by_role |= {name: self._find_column(name) for name in ("draw", "copies", "record", "notes")}
        # Parent IDs are not followed, since a coded file has only some posts of each thread.
        context_column = self._find_column(CONTEXT_COLUMN) or columns.find_column("context")
        shown_columns = self._find_show_option_columns()
        parser = LabelCellParser(label_reader, _MISSING_LABELS)
        for line_number, cells in columns.table.iterate_rows():
            location = f"{columns.table.source}, line {line_number}"
            value_by_role = {
                name: column.get_normalized_text(cells) if column else "" for name, column in column_by_role.items()
            }
            text = (
                validate_post_text(text_column.get_value(cells), columns.table.source, line_number)
                if text_column
                else ""
            )
            row = AnnotatedPost(value_by_role["id"], value_by_role["target"] or columns.read_options.target or "", text)
            if context_column:
                row.context = validate_post_text(context_column.get_value(cells), columns.table.source, line_number)
            row.sampling_method = normalize_label(value_by_role["draw"])
            # A column of that name in someone else's table is no record.
            if column_by_role["draw"] or _is_sampling_record(value_by_role["record"]):
                _parse_records(value_by_role["record"], row, location)
            if not (row.id or text.strip() or get_sampling_record_key(row)):
                continue
            if normalize_label(value_by_role["copies"]).isdecimal():
                row.duplicate_count = int(normalize_label(value_by_role["copies"])[:12])
            row.notes = [value_by_role["notes"]] if value_by_role["notes"] else []
            row.shown_cells = {column.name: get_cell_text(column.get_value(cells)) for column in shown_columns}
            coder = self._read_labels(row, cells, parser, location)
            # With neither a text nor a label, it is no post, but perhaps a row of totals.
            if text.strip() or row.is_coded or row.predictions or get_sampling_record_key(row) or not text_column:
                yield coder, row

    def _read_labels(self, row: AnnotatedPost, cells: Sequence[Any], parser: LabelCellParser, location: str) -> str:
        """Fill in the row's labels, and return the name of its only coder if a column gives one."""

        def read_column(column: Column, names: Sequence[str]) -> dict[str, int]:
            values = _get_cell_values(column, cells)
            if len(names) == 1:
                names = [names[0], *(f"{names[0]} {number}" for number in range(2, len(values) + 1))]
            elif len(names) != len(values) and any(values):
                raise StanceError(f"{location} has {len(values)} labels and {len(names)} coders. Give one for each.")
            label_index_by_name = {}
            for name, value in zip(names, values, strict=False):
                advice = f". Correct it, or map it like --labels='{value[:40]}:LABEL'."
                label_index = parser.require_label(value, location, advice)
                if label_index != UNLABELLED:
                    label_index_by_name[name] = label_index
            return label_index_by_name

        coders = _get_cell_values(self.coder_column, cells) if self.coder_column and len(self.coder_names) > 1 else []
        for name, column in self.annotation_columns.items():
            row.annotations |= read_column(column, coders if any(coders) else [name])
        for name, column in self.prediction_columns.items():
            row.predictions |= read_column(column, [name])
        if self.adjudicated_label_column:
            label = read_column(self.adjudicated_label_column, [""]).get("", UNLABELLED)
            row.adjudicated_label = UNLABELLED if label == get_majority_label(list(row.annotations.values())) else label
        has_coder_list = self.coder_column and is_nested(self.coder_column.get_value(cells))
        return coders[0] if coders and not has_coder_list else ""


def _is_sampling_record(cell: str) -> bool:
    with suppress(ValueError):
        return cell.startswith(RECORD_PREFIX) or bool(parse_legacy_record(cell.split(RECORD_SEPARATOR)[0]))
    return False


def _parse_records(cell: str, row: AnnotatedPost, location: str) -> None:
    try:
        for text in filter(None, cell.split(RECORD_SEPARATOR)):
            if text.startswith(RECORD_PREFIX):
                row.records.append(parse_sampling_record(text))
            else:
                row.legacy_records.append(parse_legacy_record(text))
    except ValueError as error:
        raise StanceError(f"{location}: the record has been changed. Copy it from the original workbook.") from error


def _infer_labels(files: Sequence[_AnnotationTable]) -> LabelSet:
    """Return a workbook's own labels, or else the stances, or else whatever the coders wrote."""
    for file in files:
        if workbook_labels := read_workbook_labels(file.source):
            return workbook_labels
    stance_reader = LabelReader()
    parse_stance = LabelCellParser(stance_reader, _MISSING_LABELS).parse_value
    value_counts = Counter(
        value for file in files for value in file.iterate_label_cells() if parse_stance(value) != UNLABELLED
    )
    stance_count = sum(count for value, count in value_counts.items() if parse_stance(value) is not None)
    if stance_count >= _MIN_STANCE_FRACTION * value_counts.total():
        return stance_reader.labels
    spelling_by_key = {normalize_label(value): value for value, _ in reversed(value_counts.most_common())}
    return LabelSet.from_names(spelling_by_key[key] for key in sorted(spelling_by_key))


def _restore_design_records(
    file: _AnnotationTable, rows: Sequence[AnnotatedPost], design_files: Sequence[DesignFile]
) -> None:
    """Give a file without records those of the named designs, or else of the design.json in its directory."""
    if file.has_predictions or any(map(get_sampling_record_key, rows)):
        return
    is_explicit = bool(design_files)
    if not is_explicit and is_path(file.source):
        with suppress(StanceError):
            design_files = [DesignFile.load(expand_user_path(file.source).parent / DESIGN_FILE_NAME)]
    for design_file in design_files:
        if restored_count := restore_records(rows, design_file, is_explicit):
            log.info("%s: %s rows are drawn posts of %s", file.columns.table.source, restored_count, design_file.path)


def _mark_skipped_rows(rows: Sequence[AnnotatedPost]) -> None:
    last_coded_index = max((index for index, row in enumerate(rows) if row.is_coded), default=0)
    for row in rows[:last_coded_index]:
        row.is_skipped = not row.is_coded


def _split_by_coder(
    file: _AnnotationTable, coder_row_pairs: list[tuple[str, AnnotatedPost]]
) -> list[list[AnnotatedPost]]:
    """Return each coder's rows, checked for damage."""
    source = file.columns.table.source
    rows = [row for _, row in coder_row_pairs]
    annotation_checks.require_texts_aligned_with_records(rows, source)
    indices_by_coder = group_indices_by_value(coder for coder, _ in coder_row_pairs)
    has_row_ids = len(indices_by_coder) > 1 and len({row.id for row in rows}) * file.columns.table.rows_per_post == len(
        rows
    )
    if has_row_ids and file.columns.find_column("text") and not any(map(get_sampling_record_key, rows)):
        # These IDs number the rows, and not the posts.
        for row in rows:
            row.id = ""
    rows_by_coder = []
    for indices in indices_by_coder.values():
        coder_rows = annotation_checks.drop_repeated_rows([rows[index] for index in indices], source)
        if not file.adjudicated_label_column:
            annotation_checks.require_labels_in_random_order(coder_rows, source)
        _mark_skipped_rows(coder_rows)
        rows_by_coder.append(coder_rows)
    return rows_by_coder


def read_annotations(
    sources: Any,
    read_options: ReadOptions,
    label_reader: LabelReader | None,
    design_paths: Sequence[Any] = (),
    accept_predictions: bool = False,
    default_targets: Sequence[str] = (),
) -> AnnotationSet:
    """Read coded files, and link the rows of each post.

    Args:
        sources: A path, pattern or table, a list of those, or a dict of them by coder's name.
        read_options: They describe the first file. The others follow it where they can.
        label_reader: Turns cells into labels. With None, the labels are inferred.
        design_paths: Paths of design.json files, for sources without a `record` column.
        accept_predictions: Take a table with a `predicted_stance` column for a model's predictions.
        default_targets: The targets whose label columns a wide table may have. The default is the codebook's.

    Raises:
        StanceError: A file cannot be read, has an unknown label, is damaged, or is a copy of another.
    """
    design_files = [DesignFile.load(expand_user_path(path)) for path in design_paths]
    read_options = replace(read_options, allow_missing_text=True)
    if label_reader and not default_targets:
        default_targets = list(label_reader.labels.descriptions)
    linker = RecordLinker()
    coder_files = []
    with ExitStack() as stack:
        files = []
        for name, source in get_sources_by_name(sources).items():
            table = stack.enter_context(open_table(source, read_options, f"the table {name}"))
            has_predictions = accept_predictions and PREDICTION_COLUMN in table.header
            columns = Columns(table, read_options)
            if not has_predictions:
                expand_wide_labels(columns, default_targets)
            files.append(_AnnotationTable(name, source, columns, has_predictions))
            read_options = read_options.get_next_file_options()
        label_reader = label_reader or LabelReader(_infer_labels(files))

        for file in sorted(files, key=lambda file: file.has_predictions):
            add_new_posts = not (file.has_predictions and linker.posts)
            coder_row_pairs = [
                pair for pair in file.read_rows(label_reader) if add_new_posts or linker.has_candidate(pair[1])
            ]
            _restore_design_records(file, [row for _, row in coder_row_pairs], design_files)
            rows_by_coder = _split_by_coder(file, coder_row_pairs)
            if (
                len(rows_by_coder) == 1
                and list(file.annotation_columns) == [file.name]
                and not file.adjudicated_label_column
            ):
                explicit_name = file.name if _is_dict_of_sources(sources) else min(file.coder_names, default="")
                coder_files.append(
                    SingleCoderAnnotations.from_rows(
                        rows_by_coder[0], file.columns.table.source, file.name, explicit_name
                    )
                )
            for rows in rows_by_coder:
                linker.add_rows(rows, add_new_posts)
            log.info("%s", file.columns.describe_roles())
    annotation_checks.require_distinct_coders(coder_files)
    if design_files and not any(post.records for post in linker.posts):
        raise StanceError(
            f"No coded post is in {format_list(file.path for file in design_files)}, by its text or its ID."
        )
    return AnnotationSet(linker.posts, label_reader.labels)
