"""The rule for replacing an output: only if the file still holds exactly what the same command wrote.

Each directory of outputs has a manifest with the name, SHA-256 and command of each file that stancelab wrote there.
"""

import hashlib
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stancelab.errors import StanceError
from stancelab.tables.reader import is_path
from stancelab.tables.writer import OutputTable, get_table_writer
from stancelab.utils.filesystem import (
    atomic_write,
    create_temporary_path,
    expand_user_path,
    hold_lock,
    read_json,
    replace_file,
    write_json,
)
from stancelab.utils.hashing import compute_checksum

MANIFEST_NAME = ".stancelab.json"


class _ManifestEntry(NamedTuple):
    name: str
    checksum: str
    # Empty for the files of an output directory, which belong to their page.
    command: str = ""


def _read_manifest(directory: Path) -> set[_ManifestEntry]:
    """Return no entries if the manifest is missing or corrupt, so that every file is protected."""
    try:
        return {_ManifestEntry(*map(str, fields)) for fields in read_json(directory / MANIFEST_NAME)}
    except (OSError, ValueError, TypeError):
        return set()


def _write_manifest(directory: Path, entries: Iterable[_ManifestEntry]) -> None:
    write_json(directory / MANIFEST_NAME, sorted(entries), indent=None)


@contextmanager
def _lock_manifest(directory: Path) -> Iterator[set[_ManifestEntry]]:
    """Yield the entries of the files that still exist, and hold the manifest's lock until the block ends."""
    directory.mkdir(parents=True, exist_ok=True)
    with hold_lock(directory / f"{MANIFEST_NAME}.lock"):
        names = {path.name for path in directory.iterdir()}
        yield {entry for entry in _read_manifest(directory) if entry.name in names}


def _find_conflict(path: Path, command: str, entries: set[_ManifestEntry]) -> str | None:
    """Return why replacing `path` could lose someone's work, or None if it cannot."""
    if not path.exists() or (path.is_file() and path.stat().st_size == 0):
        return None
    checksums = {entry.checksum for entry in entries if entry.name == path.name and entry.command == command}
    if not checksums or not path.is_file():
        return f"{path} exists, and is not a recorded output of this command."
    if compute_checksum(path) not in checksums:
        return f"{path} was edited after stancelab wrote it."
    return None


def _require_no_conflict(path: Path, command: str, entries: set[_ManifestEntry]) -> None:
    if conflict := _find_conflict(path, command, entries):
        raise StanceError(f"{conflict} Rename it, choose another output name, or add --overwrite.")


@dataclass(frozen=True)
class OutputFile:
    """A destination that `prepare_output` has checked."""

    path: Path
    command: str
    overwrite: bool

    @contextmanager
    def replace_atomically(self) -> Iterator[Path]:
        """Yield a temporary path whose file becomes the output if the block succeeds.

        Raises:
            StanceError: The output was edited while the command ran. Both versions are kept.
        """
        with create_temporary_path(self.path) as temporary_path:
            yield temporary_path
            self._commit_file(temporary_path)

    def write_table(self, table: OutputTable) -> None:
        """Write `table` in the format of the output's suffix."""
        write_file = get_table_writer(self.path)
        with self.replace_atomically() as temporary_path:
            write_file(temporary_path, table)

    def write_text(self, text: str) -> None:
        """Write `text` as UTF-8."""
        with self.replace_atomically() as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")

    def _commit_file(self, temporary_path: Path) -> None:
        directory = self.path.parent
        new_entry = _ManifestEntry(self.path.name, compute_checksum(temporary_path), self.command)
        with _lock_manifest(directory) as entries:
            if not self.overwrite and (conflict := _find_conflict(self.path, self.command, entries)):
                fallback_path = self.path.with_stem(f"{self.path.stem}-{uuid.uuid4().hex[:6]}")
                temporary_path.rename(fallback_path)
                raise StanceError(f"{conflict} It is left as it is, and the new output is in {fallback_path}.")
            # Both versions are recorded first, so that a kill at any point leaves a recorded file.
            _write_manifest(directory, entries | {new_entry})
            replace_file(temporary_path, self.path)
            _write_manifest(directory, {entry for entry in entries if entry.name != new_entry.name} | {new_entry})


def require_writable_path(path: Path) -> None:
    """Raise StanceError if `path` is a directory, is part of a finished run or a saved model, or cannot be written."""
    resolved_path = path.resolve()
    if resolved_path.is_dir():
        raise StanceError(f"{path} is a directory. Give the path of a file.")
    directory = resolved_path.parent
    is_run_file = resolved_path.name in ("predictions.tsv", "curves.csv") and (directory / "metrics.json").exists()
    is_model_file = directory.name == "encoder" and (directory.parent.parent / "model.json").exists()
    if resolved_path.exists() and (is_run_file or is_model_file):
        raise StanceError(f"{path} belongs to a finished run. Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.exists():
            path.open("ab").close()  # On Windows, a file that is open in Excel cannot be replaced.
    except OSError as error:
        raise StanceError(f"Cannot write {path}: {error.strerror}.") from error


def prepare_output(path: Path, command: str, *, inputs: Iterable[Any] = (), overwrite: bool = False) -> OutputFile:
    """Check that `command` may write `path`. Call it before the slow part of the command.

    Args:
        path: The output file. Its directory is created.
        command: The command's name. One command never replaces another's output.
        inputs: The command's inputs, which are never replaced. Those that are not paths are ignored.
        overwrite: Also replace a file that was edited, or that `command` did not write.

    Raises:
        StanceError: `path` is an input, is not writable, or holds content that would be lost.
    """
    for input_path in map(expand_user_path, filter(is_path, inputs)):
        if path.exists() and input_path.exists() and path.samefile(input_path):
            raise StanceError(f"The output would overwrite the input, {input_path}. Choose another name.")
    require_writable_path(path)
    if not overwrite:
        with _lock_manifest(path.parent) as entries:
            _require_no_conflict(path, command, entries)
    return OutputFile(path, command, overwrite)


def write_output_directory(directory: Path, text_by_name: Mapping[str, str], overwrite: bool = False) -> None:
    """Write `text_by_name`, keyed by file name, and remove the unedited files of an earlier call.

    Raises:
        StanceError: A file that would be replaced was edited, or is not stancelab's. Nothing is written.
    """
    if directory.is_file():
        raise StanceError(f"{directory} is a file, where a directory is needed. Choose another name for the page.")
    content_by_name = {name: text.encode(errors="backslashreplace") for name, text in text_by_name.items()}
    new_entries = {
        _ManifestEntry(name, hashlib.sha256(content).hexdigest()) for name, content in content_by_name.items()
    }
    with _lock_manifest(directory) as entries:
        if not overwrite:
            for name in content_by_name:
                _require_no_conflict(directory / name, "", entries | new_entries)
        _write_manifest(directory, entries | new_entries)
        for name in {entry.name for entry in entries if not entry.command} - content_by_name.keys():
            if _find_conflict(directory / name, "", entries) is None:
                (directory / name).unlink()
        for name, content in content_by_name.items():
            with atomic_write(directory / name) as temporary_path:
                temporary_path.write_bytes(content)
        _write_manifest(directory, {entry for entry in entries if entry.command} | new_entries)
