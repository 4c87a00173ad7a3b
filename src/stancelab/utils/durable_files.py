"""Writes that have reached the disk when they return, for labels that a person cannot be asked for again."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stancelab.errors import StanceError
from stancelab.utils.filesystem import atomic_write, hold_lock


def _sync_directory(directory: Path) -> None:
    # Windows cannot open a directory.
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def append_durably(path: Path, content: bytes) -> None:
    """Append `content` and flush it to the disk. On an error, such as a full disk, the file is left as it was."""
    with path.open("ab", buffering=0) as file:
        previous_byte_count = file.tell()
        try:
            if file.write(content) != len(content):
                raise OSError(f"Cannot write {path}: the disk is full.")
            os.fsync(file.fileno())
        except OSError:
            file.truncate(previous_byte_count)
            raise
    if not previous_byte_count:
        _sync_directory(path.parent)


def replace_durably(path: Path, write: Callable[[Path], object]) -> None:
    """Replace `path` atomically with the file that `write` creates, and flush it to the disk."""
    with atomic_write(path) as temporary_path:
        write(temporary_path)
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
    _sync_directory(path.parent)


def get_file_version(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes whenever the file is written, or None if it does not exist."""
    try:
        file_stat = path.stat()
    except FileNotFoundError:
        return None
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns


@contextmanager
def hold_writer_lock(path: Path) -> Iterator[None]:
    """Be the only process that writes `path` until the block ends, or raise StanceError."""
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(path.with_name(f".{path.name}.lock"), blocking=False))
        except TimeoutError:
            raise StanceError(f"Another stancelab serve is writing {path}. Use its page, or stop it first.") from None
        yield
