"""Atomic writes, locks, and JSON and safetensors files."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stancelab.utils.hashing import hash_json


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~/` to the home directory. Unlike `Path.expanduser`, accept a file name such as `~draft.csv`."""
    return Path(os.path.expanduser(path))


def remove_path(path: Path) -> None:
    """Delete the file or directory tree at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def hold_lock(lock_path: Path, blocking: bool = True) -> Iterator[None]:
    """Hold an inter-process lock, and remove its file afterwards. The system releases a killed process's lock.

    Raises:
        TimeoutError: `blocking` is false, and another process or thread holds the lock.
    """
    from filelock import FileLock

    with FileLock(lock_path, blocking=blocking):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot remove an open file: there filelock does it on release.
                lock_path.unlink()


@contextmanager
def create_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused path beside `path`, with its suffix, and remove whatever is there after the block.

    Each writer holds a lock while it runs. The stale temporary files of killed writers of `path` are therefore removed
    here, and those of running writers are not.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".partial-{hash_json(path.name)[:8]}-"
    for existing_path in list(path.parent.glob(f"{prefix}*")):
        writer_id = existing_path.name.removeprefix(prefix).partition(".")[0]
        # TimeoutError means that the writer is alive. Another user's stale files may not be removable.
        with suppress(OSError), hold_lock(path.with_name(f"{prefix}{writer_id}.writer.lock"), blocking=False):
            if existing_path.suffixes[-2:] != [".writer", ".lock"]:
                remove_path(existing_path)
    stem = f"{prefix}{uuid.uuid4().hex[:8]}"
    temporary_path = path.with_name(f"{stem}{path.suffix}")
    with hold_lock(path.with_name(f"{stem}.writer.lock")):
        try:
            yield temporary_path
        finally:
            remove_path(temporary_path)


def replace_file(source: Path, destination: Path) -> None:
    """Move `source` to `destination` atomically, and keep the permissions of a file that it replaces."""
    if destination.is_file():
        shutil.copymode(destination, source)
    source.replace(destination)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, for a file or a directory, that becomes `path` if the block succeeds."""
    with create_temporary_path(path) as temporary_path:
        yield temporary_path
        replace_file(temporary_path, path)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    """Write `value` to `path` atomically, as JSON."""
    write_text(path, json.dumps(value, ensure_ascii=False, indent=indent) + "\n")


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write `arrays` to the safetensors file `path`."""
    import numpy as np
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    # safetensors creates a file that only its owner can read, regardless of the umask.
    path.touch()
    default_mode = path.stat().st_mode
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path)
    except SafetensorError as error:  # For example, a full disk.
        raise OSError(f"Cannot write {path}: {error}") from error
    path.chmod(default_mode)


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`."""
    return json.loads(path.read_bytes())
