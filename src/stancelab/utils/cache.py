"""On-disk caches: checksummed directories and a key-value store. Corrupt content is treated as a cache miss."""

import os
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self

import platformdirs

from stancelab.utils.filesystem import atomic_write, read_json, remove_path, write_json
from stancelab.utils.hashing import compute_crc, hash_json

_CHECKSUMS_FILE_NAME = "checksums.json"
_CRC_BYTES = 4
_WRITE_BATCH_SIZE = 1000
_LOCK_TIMEOUT_SECONDS = 600


def get_data_directory() -> Path:
    """Return the directory of downloaded data sets: $STANCELAB_DATA, or `data` in the user's cache directory."""
    return Path(os.environ.get("STANCELAB_DATA") or platformdirs.user_cache_path("stancelab") / "data").expanduser()


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of $STANCELAB_CACHE or of the user's cache directory, and create it if needed."""
    cache_root = Path(os.environ.get("STANCELAB_CACHE") or platformdirs.user_cache_path("stancelab")).expanduser()
    (cache_root / name).mkdir(parents=True, exist_ok=True)
    return cache_root / name


def get_or_build_directory(namespace: str, version: int, key: object, build: Callable[[Path], None]) -> Path:
    """Return the cache directory for `key`. If it is missing or corrupt, call `build` on an empty directory to fill it.

    Concurrent callers wait for the build. Increment `version` whenever `build` changes its output for the same `key`.
    """
    from filelock import FileLock

    directory = get_cache_directory(namespace) / hash_json([version, key])[:32]
    with FileLock(directory.with_suffix(".lock")):
        if not verify_checksums(directory):
            remove_path(directory)
            with atomic_write(directory) as temporary_directory:
                temporary_directory.mkdir()
                build(temporary_directory)
                write_checksums(temporary_directory)
    return directory


def write_checksums(directory: Path) -> None:
    """Record the CRC of each file in `directory`, for `verify_checksums`."""
    write_json(directory / _CHECKSUMS_FILE_NAME, {file.name: compute_crc(file) for file in directory.iterdir()})


def verify_checksums(directory: Path) -> bool:
    """Return whether `directory` holds the files that `write_checksums` recorded, unchanged."""
    try:
        crc_by_name = read_json(directory / _CHECKSUMS_FILE_NAME)
        return all(compute_crc(directory / name) == expected_crc for name, expected_crc in crc_by_name.items())
    except (OSError, ValueError):
        return False


def _compute_crc_bytes(value: bytes) -> bytes:
    return zlib.crc32(value).to_bytes(_CRC_BYTES)


class KeyValueCache:
    """A persistent mapping from strings to bytes, in one SQLite file. It is not thread-safe.

    `key` selects the file, and must cover everything that all values depend on. Increment `version` whenever the same
    `key` would give other values, or their encoding changes.
    """

    def __init__(self, namespace: str, version: int, key: object) -> None:
        self.path = get_cache_directory(namespace) / f"{hash_json([version, key])[:32]}.db"
        self._connection = sqlite3.connect(self.path, _LOCK_TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._connection.close()

    def _execute_many(self, statement: str, parameter_rows: list[tuple[object, ...]]) -> list[tuple[str, bytes]]:
        """Run `statement` for each of `parameter_rows`, and return all result rows. A corrupt file is recreated."""

        def run_transaction() -> list[tuple[str, bytes]]:
            rows: list[tuple[str, bytes]] = []
            with self._connection as connection:
                connection.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB)")
                for parameters in parameter_rows:
                    rows += connection.execute(statement, parameters)
            return rows

        try:
            return run_transaction()
        except sqlite3.OperationalError as error:  # For example, a full disk.
            raise OSError(f"Cannot use the cache {self.path}: {error}") from error
        except sqlite3.DatabaseError:
            self._connection.close()
            remove_path(self.path)
            self._connection = sqlite3.connect(self.path, _LOCK_TIMEOUT_SECONDS)
            return run_transaction()

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Return the stored values of `keys`. A key that is missing, or whose value fails its CRC, is omitted."""
        value_by_key = {}
        for key, blob in self._execute_many("SELECT key, value FROM entries WHERE key = ?", [(key,) for key in keys]):
            value = blob[_CRC_BYTES:]
            if blob[:_CRC_BYTES] == _compute_crc_bytes(value):
                value_by_key[key] = value
        return value_by_key

    def put(self, value_by_key: Mapping[str, bytes]) -> None:
        """Store `value_by_key` in one transaction, each prefixed with its CRC."""
        self._execute_many(
            "REPLACE INTO entries VALUES (?, ?)",
            [(key, _compute_crc_bytes(value) + value) for key, value in value_by_key.items()],
        )

    def get_or_compute(
        self, keys: Iterable[str], compute: Callable[[set[str]], Iterable[Mapping[str, bytes]]]
    ) -> dict[str, bytes]:
        """Return the values of `keys`. `compute` gets the missing keys, and yields batches of their values.

        The batches are stored as they come, so an interrupted job keeps its work. A key that `compute` leaves out is
        missing from the result.
        """
        distinct_keys = set(keys)
        value_by_key = self.get(distinct_keys)
        unsaved_value_by_key: dict[str, bytes] = {}
        try:
            for batch in compute(distinct_keys - value_by_key.keys()):
                value_by_key |= batch
                unsaved_value_by_key |= batch
                if len(unsaved_value_by_key) >= _WRITE_BATCH_SIZE:
                    self.put(unsaved_value_by_key)
                    unsaved_value_by_key.clear()
        finally:
            self.put(unsaved_value_by_key)
        return value_by_key
