"""Reads word vector files. gensim's readers silently misparse several variants of these formats."""

import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import smart_open

from stancelab.embeddings.table import EmbeddingTable
from stancelab.errors import StanceError, get_first_line
from stancelab.tables.table import check_file_size
from stancelab.text.tokenization import normalize_case
from stancelab.utils.filesystem import expand_user_path

_UTF8_BOM = b"\xef\xbb\xbf"
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_PICKLE_MAGIC_PATTERN = re.compile(rb"\x80[\x02-\x05]")
_HEADER_PATTERN = re.compile(rb"\s*(\d+)[ \t]+(\d+)\s*")
_NUMBER_PATTERN = re.compile(rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_DECIMAL_PATTERN = re.compile(rb"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")
_GENSIM_DATA_NAME_PATTERN = re.compile(r"(?:glove|word2vec|fasttext|conceptnet)(?:-[a-z0-9]+)+")
_MAX_FIRST_LINE_BYTES = 1 << 20
_FORMAT_SAMPLE_BYTES = 1 << 16
_BLOCK_BYTES = 1 << 22

# (word, vector) pairs in file order.
Entries = Iterable[tuple[str, np.ndarray]]


def resolve_vector_path(path_or_name: str) -> Path:
    """Return the path of a local vector file, or download a gensim-data model such as glove-twitter-200."""
    path = expand_user_path(path_or_name)
    if path.is_file():
        check_file_size(path.stat().st_size, path_or_name, "Keep only its first words, or gzip it.")
        return path
    if not _GENSIM_DATA_NAME_PATTERN.fullmatch(path_or_name):
        raise StanceError(f"The vector file {path_or_name} does not exist.")
    import gensim.downloader

    try:
        return Path(gensim.downloader.load(path_or_name, return_path=True))
    except (OSError, ValueError) as error:
        raise StanceError(
            f"{path_or_name} is not a file, and downloading it from gensim-data failed: {get_first_line(error)}"
        ) from error


def read_vectors(path: Path, max_word_count: int | None = None) -> EmbeddingTable:
    """Read up to `max_word_count` words from a word2vec, GloVe, fastText or gensim file.

    Words are lowercased, as tokens are. Of several case variants, the lowercase entry is used, or else the first.

    Raises:
        StanceError: The file is empty, damaged or in an unknown format, or has a value that is not finite in fp16.
    """
    row_index_by_token: dict[str, int] = {}
    # The tokens whose vector is from a case variant, and is replaced if the lowercase entry follows.
    replaceable_tokens: set[str] = set()
    vectors: list[np.ndarray] = []
    try:
        for word, vector in _read_entries(path):
            token = _normalize_word(word)
            if token not in row_index_by_token:
                if len(vectors) == max_word_count:
                    break
                row_index_by_token[token] = len(vectors)
                vectors.append(vector.astype(np.float16))
                if word != token:
                    replaceable_tokens.add(token)
            elif word in replaceable_tokens:
                replaceable_tokens.remove(word)
                vectors[row_index_by_token[word]] = vector.astype(np.float16)
    except (OSError, EOFError, zlib.error) as error:
        raise StanceError(f"{path} is damaged: {get_first_line(error)}") from error
    if not vectors:
        raise StanceError(f"{path} contains no vectors.")
    table = EmbeddingTable(list(row_index_by_token), np.stack(vectors))
    invalid_row_indices = np.flatnonzero(~np.isfinite(table.vectors).all(1))
    if len(invalid_row_indices):
        invalid_word = table.words[invalid_row_indices[0]]
        raise StanceError(f"{path}: the vector of {invalid_word!r} has a value that is NaN or too large for fp16.")
    return table


def _normalize_word(word: str) -> str:
    # Unicode folding would turn the special spaces inside a phrase into ASCII spaces, and merge distinct entries.
    folded_word = normalize_case(word)
    return word.lower() if " " in folded_word else folded_word


def _read_entries(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Detect the file's format from its first line, and yield its entries."""
    with smart_open.open(path, "rb") as file:
        initial_line = file.readline(_MAX_FIRST_LINE_BYTES).removeprefix(_UTF8_BOM)
        is_fasttext = initial_line.startswith(_FASTTEXT_MAGIC)
        if is_fasttext or _PICKLE_MAGIC_PATTERN.match(initial_line):
            yield from _read_gensim_entries(path, is_fasttext)
        elif header_match := _HEADER_PATTERN.fullmatch(initial_line):
            yield from _read_word2vec_entries(file, int(header_match[1]), int(header_match[2]), path)
        else:
            embedding_dim = _count_trailing_numbers(initial_line)
            if initial_line.strip() and not embedding_dim:
                raise StanceError(f"{path} is not a word2vec, GloVe, fastText or gensim vector file.")
            yield from _read_text_entries(chain([initial_line], file), embedding_dim, 1, path)


def _count_trailing_numbers(line: bytes) -> int:
    """Count the numeric fields at the end of `line`. The first field is a word even if it is numeric."""
    number_count = 0
    for field in reversed(line.split()[1:]):
        if not _NUMBER_PATTERN.fullmatch(field):
            break
        number_count += 1
    return number_count


def _read_word2vec_entries(file: BinaryIO, expected_count: int, embedding_dim: int, path: Path) -> Entries:
    """Yield the text or binary entries that follow a word2vec header."""
    start_offset = file.tell()
    sample_bytes = file.read(_FORMAT_SAMPLE_BYTES)
    file.seek(start_offset)
    ends_in_number = re.match(rb"[^\n]*\s[-+]?[\d.][-+.\deE]*[ \t\r]*(\n|$)", sample_bytes)
    first_vector_bytes = sample_bytes.partition(b" ")[2][: 4 * embedding_dim]
    has_control_bytes = re.search(rb"[\x00-\x08]", first_vector_bytes)
    if has_control_bytes or not ends_in_number:
        entries = _read_binary_entries(file, embedding_dim, path)
    else:
        entries = _read_text_entries(file, embedding_dim, 2, path)
    entry_count = 0
    for entry in entries:
        entry_count += 1
        yield entry
    if entry_count < expected_count:
        raise StanceError(
            f"{path} is truncated: its header declares {expected_count:,} words, but it has {entry_count:,}."
        )


def _decode_word(word_bytes: bytes) -> str:
    # word2vec truncates long words in the middle of a UTF-8 sequence. The replacement character keeps such a prefix
    # distinct from any real word.
    return word_bytes.decode(errors="replace")


def _read_text_entries(lines: Iterable[bytes], embedding_dim: int, first_line_number: int, path: Path) -> Entries:
    for line_number, line in enumerate(lines, first_line_number):
        # Unlike str.split, bytes.split leaves U+0085, U+00A0 and U+3000 inside their words.
        fields = line.split()
        if not fields:
            continue
        # A word may contain spaces, or be a single space, but an extra vector component is not part of it.
        word_fields = fields[: len(fields) - embedding_dim]
        min_field_count = embedding_dim if line.startswith(b" ") else embedding_dim + 1
        has_extra_component = len(word_fields) > 1 and _is_vector_component(word_fields[-1], fields)
        try:
            if len(fields) < min_field_count or has_extra_component:
                raise ValueError
            yield _decode_word(b" ".join(word_fields) or b" "), np.array(fields[-embedding_dim:], np.float32)
        except ValueError:
            raise StanceError(f"{path}, line {line_number}: expected a word and {embedding_dim} numbers.") from None


def _is_vector_component(field: bytes, line_fields: list[bytes]) -> bool:
    """Return whether `field` is formatted like the line's numbers. Among decimals, the 7 of "windows 7" is not."""
    has_decimals = any(map(_DECIMAL_PATTERN.fullmatch, line_fields[-3:]))
    pattern = _DECIMAL_PATTERN if has_decimals else _NUMBER_PATTERN
    return bool(pattern.fullmatch(field))


def _read_binary_entries(file: BinaryIO, embedding_dim: int, path: Path) -> Entries:
    vector_byte_count = 4 * embedding_dim
    buffer = b""
    offset = 0
    while block := file.read(_BLOCK_BYTES):
        buffer = buffer[offset:] + block
        offset = 0
        while 0 <= (space_index := buffer.find(b" ", offset)) < len(buffer) - vector_byte_count:
            word = _decode_word(buffer[offset:space_index].lstrip(b"\n"))
            yield word, np.frombuffer(buffer, "<f4", embedding_dim, space_index + 1)
            offset = space_index + 1 + vector_byte_count
    if buffer[offset:].strip():
        raise StanceError(
            f"{path} is truncated, or its vectors do not have the dimension in its header, {embedding_dim}."
        )


def _read_gensim_entries(path: Path, is_fasttext: bool) -> Entries:
    from gensim.models.fasttext import load_facebook_vectors
    from gensim.utils import SaveLoad

    try:
        model = load_facebook_vectors(str(path)) if is_fasttext else SaveLoad.load(str(path))
        keyed_vectors = getattr(model, "wv", model)
        return zip(map(str, keyed_vectors.index_to_key), keyed_vectors.vectors, strict=True)
    except Exception as error:  # Unpickling can raise any exception type.
        raise StanceError(f"gensim cannot load {path}: {get_first_line(error)}") from error
