"""Reads JSON Lines, JSON arrays, paginated API responses, and Label Studio's export."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from stancelab.errors import StanceError
from stancelab.tables.delimited import LineIteratorFactory
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.table import NumberedRow, Table, get_nested_field, wrap_parse_errors

Record = dict[str, Any]
# Each call returns a new iterator over a file's top-level JSON values, each with its line number.
ValueIteratorFactory = Callable[[], Iterator[tuple[int, Any]]]

_VALUE_SEPARATOR_PATTERN = re.compile(r"[\s,;]*")
# JSON that is assigned to a JavaScript variable, as in X's archive: window.YTD.tweets.part0 = [
JAVASCRIPT_ASSIGNMENT = re.compile(r'\s*(?:(?:var|let|const) )?[\w.$]+\s*=\s*(?=(?:\[\s*)?\{\s*"[^"]*"\s*:)')
# The keys under which APIs return a page's records.
_PAGE_KEYS = ("data", "feed", "posts", "items", "results", "children", "statuses", "records", "comments", "messages")


def read_json_lines(iterate_lines: LineIteratorFactory, source: str, read_options: ReadOptions) -> Table:
    """Return a JSON Lines file as a table that parses its lines again on each pass."""

    def iterate_values() -> Iterator[tuple[int, Any]]:
        for line_number, line in enumerate(iterate_lines(), 1):
            if line.strip():
                try:
                    yield line_number, json.loads(line)
                except (ValueError, RecursionError):
                    raise StanceError(
                        f"{source}, line {line_number}: not JSON. JSON Lines requires one object per line."
                    ) from None

    return _build_table(iterate_values, source, read_options)


def read_json_document(text: str, source: str, read_options: ReadOptions) -> Table:
    """Return one JSON value, or several consecutive ones, as a table. Record numbers serve as line numbers."""
    assignment_match = JAVASCRIPT_ASSIGNMENT.match(text)
    values = []
    offset = assignment_match.end() if assignment_match else 0
    decoder = json.JSONDecoder()
    try:
        while (offset := _VALUE_SEPARATOR_PATTERN.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
            value, offset = decoder.raw_decode(text, offset)
            values += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise StanceError(f"{source} cannot be read as JSON: {error}") from error
    if assignment_match:
        values = [_unwrap_record(value) for value in values]
    return _build_table(lambda: enumerate(values, 1), source, read_options)


def _unwrap_record(value: Any) -> Any:
    """Return the inner object of a record such as {"tweet": {...}}, and any other value unchanged."""
    if isinstance(value, dict) and len(value) == 1:
        (inner_value,) = value.values()
        return inner_value if isinstance(inner_value, dict) else value
    return value


def _add_retweeted_texts(posts: list[Record], page: Record) -> list[Record]:
    """Return `posts` with a `retweeted_text` for each retweet. X's API v2 puts the original posts in `page`."""
    original_posts = get_nested_field(page, ("includes", "tweets"))
    if not isinstance(original_posts, list):
        return posts
    text_by_id = {}
    for original_post in original_posts:
        text = get_nested_field(original_post, ("note_tweet", "text")) or get_nested_field(original_post, ("text",))
        text_by_id[str(get_nested_field(original_post, ("id",)))] = text
    posts_with_retweeted_text = []
    for post in posts:
        references = post.get("referenced_tweets")
        if isinstance(references, list) and references and get_nested_field(references[0], ("type",)) == "retweeted":
            original_id = str(get_nested_field(references[0], ("id",)))
            post = post | {"retweeted_text": post.get("retweeted_text", text_by_id.get(original_id))}
        posts_with_retweeted_text.append(post)
    return posts_with_retweeted_text


def _extract_page_records(page: Record, read_options: ReadOptions, search_all_keys: bool) -> list[Record] | None:
    """Return the records inside `page`, or None if it is not an API page. Only `_PAGE_KEYS` are searched by default."""
    text_path = (read_options.inherited_columns | read_options.columns).get("text", "").split(".")
    if read_options.score_header(list(page)) or get_nested_field(page, text_path) is not None:
        return None
    keys = [key for key in _PAGE_KEYS if key in page]
    if search_all_keys:
        keys += list(page)
    for key in keys:
        value = page[key]
        is_record_list = isinstance(value, list) and all(isinstance(element, dict) for element in value)
        if is_record_list and (value or key in _PAGE_KEYS):
            return _add_retweeted_texts(value, page)
        if isinstance(value, dict) and key in _PAGE_KEYS:
            nested_records = _extract_page_records(value, read_options, search_all_keys=False)
            if nested_records is not None:
                return nested_records
    return None


def _transpose_columns(document: Record) -> list[Record] | None:
    """Return the rows if each value of `document` is a column: a list, or pandas' mapping from row index to cell."""
    columns = {name: dict(enumerate(value)) if isinstance(value, list) else value for name, value in document.items()}
    for column in columns.values():
        if not isinstance(column, dict) or not all(str(row_key).isdecimal() for row_key in column):
            return None
    if len({tuple(column) for column in columns.values()}) != 1:
        return None
    rows = zip(*(column.values() for column in columns.values()), strict=True)
    return [dict(zip(columns, cells, strict=True)) for cells in rows]


def _flatten_label_studio_task(task: Record) -> Record:
    """Return the task's ID and data fields, and for each question a list of the annotators' choices."""
    choices_by_question: dict[str, list[Any]] = {}
    for annotation in task["annotations"]:
        if annotation.get("was_cancelled") or annotation.get("last_action") in ("rejected", "skipped"):
            continue
        for result in annotation.get("result", ()):
            choices = choices_by_question.setdefault(result.get("from_name", "label"), [])
            choices.extend(result.get("value", {}).get("choices", ()))
    return {"id": task.get("id"), **task["data"], **choices_by_question}


def _build_table(iterate_values: ValueIteratorFactory, source: str, read_options: ReadOptions) -> Table:
    """Return the table of all records in the values. Its header is the union of their keys."""
    values = iterate_values()
    is_single_value = next(values, None) is not None and next(values, None) is None

    def extract_records(line_number: int, value: Any) -> list[Record]:
        if isinstance(value, str):
            return [{"text": value}]
        if not isinstance(value, dict):
            raise StanceError(f"{source}, line {line_number}: not a JSON object.")
        if isinstance(value.get("annotations"), list) and isinstance(value.get("data"), dict):
            with wrap_parse_errors(f"{source}, line {line_number},", "a Label Studio task", AttributeError, TypeError):
                return [_flatten_label_studio_task(value)]
        # A file's only object may have its records under any key, or may consist of columns.
        records = _extract_page_records(value, read_options, search_all_keys=is_single_value)
        if records is None and is_single_value:
            records = _transpose_columns(value)
        return [value] if records is None else records

    def iterate_records() -> Iterator[tuple[int, Record]]:
        for line_number, value in iterate_values():
            for record in extract_records(line_number, value):
                yield line_number, record

    header = list({key: None for _, record in iterate_records() for key in record})
    if not header:
        raise StanceError(f"{source} is empty.")

    def iterate_rows() -> Iterator[NumberedRow]:
        return ((line_number, [record.get(key) for key in header]) for line_number, record in iterate_records())

    return Table(source, header, iterate_rows)
