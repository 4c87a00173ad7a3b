"""Decompresses a file or extracts it from a zip archive, to disk, because reading a table takes several passes."""

import bz2
import gzip
import lzma
import re
import zipfile
import zlib
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from backports import zstd

from stancelab.errors import StanceError, format_list
from stancelab.tables.table import check_file_size, wrap_parse_errors

_COPY_CHUNK_BYTES = 1 << 22
# Reddit's dumps are compressed with a window above zstd's default limit.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
# An Office Open XML workbook has the first member, and an OpenDocument workbook has the second.
_WORKBOOK_MEMBER_NAMES = {"[Content_Types].xml", "mimetype"}


class _CompressionFormat(NamedTuple):
    magic_pattern: bytes
    open_file: Any


_FORMAT_BY_SUFFIX = {
    ".gz": _CompressionFormat(rb"\x1f\x8b", gzip.open),
    ".zst": _CompressionFormat(rb"\x28\xb5\x2f\xfd", partial(zstd.open, options=_ZSTD_OPTIONS)),
    ".xz": _CompressionFormat(rb"\xfd7zXZ", lzma.open),
    ".bz2": _CompressionFormat(rb"BZh\d1AY&SY", bz2.open),
}


def detect_compression(magic_bytes: bytes) -> str | None:
    """Return the suffix of the compression format whose files start with `magic_bytes`, or None."""
    for suffix, compression_format in _FORMAT_BY_SUFFIX.items():
        if re.match(compression_format.magic_pattern, magic_bytes):
            return suffix
    return None


def copy_stream(stream: IO[bytes], path: Path, source: str) -> Path:
    """Copy `stream` to `path` and return `path`. Raise StanceError as soon as it exceeds `MAX_FILE_BYTES`."""
    with path.open("wb") as file:
        while chunk := stream.read(_COPY_CHUNK_BYTES):
            file.write(chunk)
            check_file_size(file.tell(), f"The decompressed size of {source}")
    return path


def decompress_file(path: Path, compression_suffix: str, output_directory: Path, source: str) -> Path:
    """Decompress `path` into `output_directory`, and return the new file's path, which keeps the inner suffix."""
    error_types = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
    inner_suffix = Path(path.name.removesuffix(compression_suffix)).suffix
    with (
        wrap_parse_errors(source, f"a {compression_suffix} file", *error_types),
        _FORMAT_BY_SUFFIX[compression_suffix].open_file(path) as stream,
    ):
        return copy_stream(stream, output_directory / f"decompressed{inner_suffix}", source)


def extract_zip_member(path: Path, output_directory: Path, source: str, member_name: str | None) -> Path | None:
    """Extract `member_name`, or else the archive's only file, and return its path. Return None for a workbook."""
    error_types = (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, UnicodeError)
    with wrap_parse_errors(source, "a workbook or zip file", *error_types), zipfile.ZipFile(path) as archive:
        check_file_size(sum(member.file_size for member in archive.infolist()), f"The decompressed size of {source}")
        if _WORKBOOK_MEMBER_NAMES & set(archive.namelist()):
            return None
        member_names = list(filter(_is_visible_file, archive.namelist()))
        member_names = [
            name for name in member_names if member_name in (name, PurePosixPath(name).name)
        ] or member_names
        if len(member_names) != 1:
            raise StanceError(
                f"{source} contains {format_list(member_names) or 'no file'}. "
                "Select one with data.sheet=NAME (train) or --sheet NAME."
            )
        with archive.open(member_names[0]) as stream:
            return copy_stream(stream, output_directory / f"extracted{PurePosixPath(member_names[0]).suffix}", source)


def _is_visible_file(member_name: str) -> bool:
    return not member_name.endswith("/") and not PurePosixPath(member_name).name.startswith(".")
