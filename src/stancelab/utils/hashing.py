"""Hashes of files and of JSON values."""

import glob
import hashlib
import json
import zlib
from functools import cache
from pathlib import Path
from typing import Any

_LARGE_FILE_BYTES = 50 * 10**6


def compute_crc(path: Path) -> int:
    """Return the CRC-32 of the file `path`."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def hash_json(value: Any) -> str:
    """Return the hexadecimal SHA-256 of `value` as JSON with sorted keys. Other types are converted with `str`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def compute_checksum_with_arrays(path: Path) -> str:
    """Return a checksum of `path` and of the NAME.*.npy or .npz files in which gensim stores a large model's arrays."""
    array_paths = sorted(path.parent.glob(f"{glob.escape(path.name)}.*.np[yz]"))
    return (
        hash_json([compute_checksum(file) for file in (path, *array_paths)]) if array_paths else compute_checksum(path)
    )


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of a file, or a hash of the non-hidden files directly inside a directory."""
    if path.is_dir():
        return hash_json(
            {file.name: compute_checksum(file) for file in path.iterdir() if file.is_file() and file.name[0] != "."}
        )
    stat = path.stat()
    # Each job needs the checksum of a large embedding file or encoder twice, so it is cached. That of a small file is
    # not, since the file could change within the resolution of its timestamps.
    if stat.st_size <= _LARGE_FILE_BYTES:
        return _hash_file(path)
    return _hash_file_cached(path, (stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns, stat.st_mtime_ns))


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _hash_file_cached(path: Path, file_version: tuple[int, ...]) -> str:
    """Return the SHA-256 of `path`. `file_version` is only part of the cache key."""
    return _hash_file(path)
