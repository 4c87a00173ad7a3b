"""Sample rows, and functions that build table files and read them through `stancelab predict`."""

import csv
import io
import zipfile
from pathlib import Path

HEADER = ["ID", "Target", "Tweet"]
# Every character of these rows can be encoded in Windows-1252.
CP1252_ROWS = [
    ["007", "Remote work", 'She said "no", then; left'],
    ["1234567890123456789", "Nuclear power", "Señor, café “crème”\twith a tab\nand a line"],
    ["3", "Remote work", "NA"],
    ["4", "Remote work", "null"],
]
ROWS = [*CP1252_ROWS, ["5", "电动汽车", "我很喜欢电动汽车，真的很省钱"]]
SINGLE_LINE_ROWS = [row for row in ROWS if "\n" not in row[2]]
TARGET_OPTION = ["--target", "Remote work"]
# predicted_stance and three probabilities.
PREDICTION_COLUMN_COUNT = 4


def format_csv(rows, separator=",", line_ending="\n", **writer_options):
    """Return `HEADER` and `rows` as delimited text."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator=line_ending, **writer_options).writerows([HEADER, *rows])
    return buffer.getvalue()


def build_zip(content_by_name):
    """Return the bytes of a zip archive with these members."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in content_by_name.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def write_file(name, content):
    """Write bytes, or a string as UTF-8, and return `name`."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name
