"""Reads columnar tables: Parquet, SPSS and Stata files, and in-memory tables such as data frames."""

import datetime
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from stancelab.errors import StanceError, create_missing_extra_error
from stancelab.tables.table import NumberedRow, Table, is_nested, wrap_parse_errors

_PARQUET_BATCH_SIZE = 8192
_STATA_DATE_FORMAT_PATTERN = re.compile(r"%-?(t[cCdwmqh]|d)")
_STATA_EPOCH = datetime.datetime(1960, 1, 1)
_STATA_PERIODS_PER_YEAR = {"w": 52, "m": 12, "q": 4, "h": 2}


def _build_table(source: str, name_column_pairs: Sequence[tuple[object, Sequence[Any]]]) -> Table:
    header = [str(name) for name, _ in name_column_pairs]
    columns = [column for _, column in name_column_pairs]
    if len(set(map(len, columns))) > 1:
        raise StanceError(f"The columns of {source} differ in length.")

    def iterate_rows() -> Iterator[NumberedRow]:
        return enumerate(map(list, zip(*columns, strict=True)), 1)

    return Table(source, header, iterate_rows)


def _convert_arrow_column(column: Any) -> list[Any]:
    # Python's time types have microsecond resolution, so nanosecond values stay Arrow scalars and are written back.
    if "[ns" in str(column.type):
        return [scalar if scalar.is_valid else None for scalar in column]
    return column.to_pylist()


def _read_class_names(schema: Any) -> dict[str, list[str]]:
    """Return the names of each ClassLabel column, or list of them, that Hugging Face stored in an Arrow schema."""
    class_names_by_column = {}
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            element_feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if element_feature.get("_type") == "ClassLabel":
                class_names_by_column[name] = [str(class_name) for class_name in element_feature["names"]]
    return class_names_by_column


def read_parquet(path: Path, source: str) -> Table:
    """Return a Parquet file as a table that streams its rows in batches."""
    import pyarrow
    import pyarrow.parquet

    def iterate_cell_lists() -> Iterator[list[Any]]:
        with (
            wrap_parse_errors(source, "a Parquet file", pyarrow.ArrowException, OSError, OverflowError),
            pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            for batch in file.iter_batches(_PARQUET_BATCH_SIZE):
                yield from map(list, zip(*map(_convert_arrow_column, batch.columns), strict=True))

    def iterate_rows() -> Iterator[NumberedRow]:
        return enumerate(iterate_cell_lists(), 1)

    with wrap_parse_errors(source, "a Parquet file", pyarrow.ArrowException, OSError):
        schema = pyarrow.parquet.read_schema(path)
    return Table(source, schema.names, iterate_rows, schema, _read_class_names(schema))


def _convert_stata_date(period_count: Any, unit_code: str) -> Any:
    """Return the date `period_count` periods after 1960. pyreadstat does this only for default display formats."""
    if not isinstance(period_count, int | float) or math.isnan(period_count):
        return period_count
    if unit_code == "c":
        return _STATA_EPOCH + datetime.timedelta(milliseconds=period_count)
    if unit_code == "d":
        return _STATA_EPOCH.date() + datetime.timedelta(days=period_count)
    periods_per_year = _STATA_PERIODS_PER_YEAR[unit_code]
    year_offset, period_index = divmod(int(period_count), periods_per_year)
    if unit_code == "w":
        return datetime.date(_STATA_EPOCH.year + year_offset, 1, 1) + datetime.timedelta(weeks=period_index)
    return datetime.date(_STATA_EPOCH.year + year_offset, 1 + period_index * 12 // periods_per_year, 1)


def read_spss_or_stata(path: Path, source: str, is_stata: bool) -> Table:
    """Return an SPSS or Stata file as a table, in which value labels replace their numeric codes."""
    try:
        import pyreadstat
    except ImportError as error:
        raise create_missing_extra_error(f"{source} is an SPSS or Stata file. Reading it", "stats") from error

    read_file: Any = pyreadstat.read_dta if is_stata else pyreadstat.read_sav
    with wrap_parse_errors(source, "an SPSS or Stata file", pyreadstat.ReadstatError, pyreadstat.PyreadstatError):
        columns, metadata = read_file(str(path), output_format="dict")

    def decode_column(name: str) -> list[Any]:
        value_labels = metadata.variable_value_labels.get(name, {})
        values = [value_labels.get(value, value) for value in columns[name]]
        if is_stata and (
            date_format_match := _STATA_DATE_FORMAT_PATTERN.match(metadata.original_variable_types.get(name) or "")
        ):
            unit_code = date_format_match[1][-1].lower()
            with wrap_parse_errors(source, f"a Stata file with dates in {name!r}", OverflowError, ValueError):
                values = [_convert_stata_date(value, unit_code) for value in values]
        return [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]

    return _build_table(source, [(name, decode_column(name)) for name in columns])


def is_table(value: object) -> bool:
    """Return whether `value` is a pandas, polars, Arrow or Hugging Face table, a dict of columns or a list of dicts."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(row, Mapping) for row in value)
    if isinstance(value, Mapping):
        return True
    has_columns = any(hasattr(type(value), name) for name in ("columns", "column_names", "iloc"))
    return has_columns and getattr(value, "ndim", 2) == 2


def convert_in_memory_table(table: Any, source: str) -> Table:
    """Convert an in-memory `table`, which messages call `source`. Raise StanceError unless `is_table` accepts it."""
    if not is_table(table):
        raise StanceError(
            f"{source.capitalize()} must be a pandas, polars, Arrow or Hugging Face table, a dict of columns, "
            "a list of dicts or a file's path."
        )
    if isinstance(table, list):
        return _convert_records(table, source)
    if hasattr(table, "items"):  # A dict or a pandas data frame.
        if any(is_table(column) and not isinstance(column, list) for _, column in table.items()):
            raise StanceError(f"{source.capitalize()} contains several tables. Pass one, such as data['train'].")
        return _build_table(source, [(name, convert_column_to_list(column)) for name, column in table.items()])
    if hasattr(type(table), "features"):
        return _convert_hugging_face_dataset(table, source)
    if hasattr(type(table), "collect"):  # A polars lazy frame.
        table = table.collect()
    column_names = getattr(table, "column_names", None) or table.columns
    converted_table = _build_table(source, [(name, convert_column_to_list(table[name])) for name in column_names])
    return replace(converted_table, class_names=_read_class_names(getattr(table, "schema", None)))


def _convert_records(records: list[Mapping[Any, Any]], source: str) -> Table:
    column_names = dict.fromkeys(name for record in records for name in record)
    return _build_table(source, [(name, [record.get(name) for record in records]) for name in column_names])


def _convert_hugging_face_dataset(dataset: Any, source: str) -> Table:
    """Convert `dataset`, and replace the indices in each ClassLabel column with their class names."""
    columns = dict(dataset.with_format(None)[:])
    for name, feature in dataset.features.items():
        if hasattr(feature, "names"):
            columns[name] = [
                feature.names[index] if index is not None and index >= 0 else None for index in columns[name]
            ]
    return _build_table(source, list(columns.items()))


def convert_column_to_list(column: Any) -> list[Any]:
    """Return the values of a column of any library as a list, or raise StanceError if `column` is a scalar."""
    if isinstance(column, str | bytes) or not (is_nested(column) or hasattr(column, "__iter__")):
        raise StanceError(f"Expected a list or a column, got {str(column)[:60]!r}.")
    return column.to_pylist() if hasattr(column, "to_pylist") else list(column)
