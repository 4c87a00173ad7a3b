"""The `Posts` table of texts, targets, labels and contexts, and the normalization of texts and targets."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TypeVar

import numpy as np

from stancelab.core.labels import UNLABELLED
from stancelab.core.text_repair import repair_text

Key = TypeVar("Key")

# SemEval's tweets end in this marker, which is not part of the text.
_SEMEVAL_MARKER = "#SemST"
# The placeholders that platforms and spreadsheets write in place of a post's text.
_DELETED_POST_PLACEHOLDER_PATTERN = re.compile(
    r"\[ ?(deleted|removed)( by \w+)? ?\]|#(NAME\?|N/A|REF!|VALUE!|DIV/0!|NUM!|NULL!|ERROR!|SPILL!)", re.IGNORECASE
)
_RETWEET_LINK_OR_MENTION_PATTERN = re.compile(r"(?:\b(?:rt|via) )?@[a-z0-9_]+|(?:https?://|pic\.twitter\.com/)[!-~]*")
_WHITESPACE_OR_PUNCTUATION_PATTERN = re.compile(r"[\s!-/:-@\[-`{-~\u2000-\u206f\u3000-\u303f]+")
_ASCII_NON_ALPHANUMERICS = bytes(code for code in range(128) if not chr(code).isalnum())
# Between the root and the parent in the context of a nested reply.
_THREAD_SEPARATOR = " » "
_MAX_ROOT_CHARACTERS = 150
# Between the names in an entry of `Posts.groups`, if a post is in several groups.
GROUP_SEPARATOR = "\t"


def clean_text(text: str) -> str:
    """Return `text` as model input: repaired, in NFC, with collapsed whitespace. A deleted post gives ""."""
    text = repair_text(text)
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.encode(errors="ignore").decode())
    text = " ".join(text.replace(_SEMEVAL_MARKER, " ").split())
    return "" if _DELETED_POST_PLACEHOLDER_PATTERN.fullmatch(text) else text


def normalize_for_comparison(text: str) -> str:
    """Return a key that is equal for texts that differ only in case and spacing."""
    return clean_text(text).casefold()


def normalize_for_deduplication(text: str, repair: bool = True) -> str:
    """Return a key that `text` shares with its retweets, and with copies that differ in links, mentions or punctuation.

    With `repair=False`, it is the key whose hash is stored in files of formats 1 and 2.
    """
    if repair:
        text = repair_text(text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    text = text.replace(_SEMEVAL_MARKER, " ").casefold()
    content = _RETWEET_LINK_OR_MENTION_PATTERN.sub("", text) if "@" in text or "/" in text else text
    if content.isascii():
        key = content.encode().translate(None, _ASCII_NON_ALPHANUMERICS).decode()
    else:
        key = _WHITESPACE_OR_PUNCTUATION_PATTERN.sub("", content)
    return key or "".join(text.split())


def truncate_text(text: str, max_characters: int) -> str:
    """Return `text`, or a prefix of at most `max_characters` that ends with a whole word if it can, and then "…"."""
    if len(text) <= max_characters:
        return text
    space_index = text.rfind(" ", max_characters // 2, max_characters + 1)
    return text[: max_characters if space_index < 0 else space_index] + "…"


def build_thread_context(root_text: str, parent_text: str) -> str:
    """Return the context of a reply: the start of `root_text`, which is "" if the parent is the root, and the parent.

    Coders' files and saved models store hashes of the result, so its format must not change.
    """
    if not root_text:
        return parent_text
    return truncate_text(root_text, _MAX_ROOT_CHARACTERS) + _THREAD_SEPARATOR + parent_text


def split_context(context: str) -> tuple[str, str]:
    """Return the start of the root, or "" if `context` has none, and the parent. It inverts `build_thread_context`."""
    root_text, separator, parent_text = context.partition(_THREAD_SEPARATOR)
    is_root = len(root_text.removesuffix("…")) <= _MAX_ROOT_CHARACTERS
    # French closes a quotation with the separator's character.
    if separator and is_root and root_text.count("«") <= root_text.count("»"):
        return root_text, parent_text
    return "", context


def get_root_key(text: str) -> str:
    """Return a key that a post shares with its start in the contexts of `build_thread_context`."""
    return normalize_for_deduplication(truncate_text(text.removesuffix("…"), _MAX_ROOT_CHARACTERS))


def normalize_context(context: str) -> str:
    """Return the deduplication key of `context`, or "" if it is empty or a deleted post."""
    return context and normalize_for_deduplication(clean_text(context))


@lru_cache(maxsize=4096)
def normalize_target(target: str) -> str:
    """Return a key that is equal for targets that differ only in case, spacing and Unicode form."""
    return "".join(unicodedata.normalize("NFKC", target).casefold().split())


@dataclass(frozen=True)
class Posts:
    """A table of posts, stored as columns of equal length."""

    ids: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    # Label indices, or `UNLABELLED`.
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    # Posts of one group, such as a thread, are assigned to the same fold. "" means no group.
    groups: list[str] = field(default_factory=list)
    # The text that each post replies to, or "". If the list is omitted, no post has a context.
    contexts: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.contexts:
            object.__setattr__(self, "contexts", [""] * len(self.texts))

    @classmethod
    def from_texts(
        cls,
        texts: Sequence[str],
        targets: Sequence[str],
        labels: Sequence[int] | None = None,
        contexts: Sequence[str] = (),
    ) -> "Posts":
        """Create posts with the IDs 1, 2, 3 and so on, and no groups. Without `labels`, they are unlabelled."""
        ids = list(map(str, range(1, len(texts) + 1)))
        label_indices = np.full(len(texts), UNLABELLED) if labels is None else np.array(labels, int)
        return cls(ids, list(targets), list(texts), label_indices, [""] * len(texts), list(contexts))

    @property
    def has_context(self) -> bool:
        """Whether any post has a context."""
        return any(self.contexts)

    def __len__(self) -> int:
        return len(self.texts)

    def __add__(self, other: "Posts") -> "Posts":
        return Posts(
            ids=self.ids + other.ids,
            targets=self.targets + other.targets,
            texts=self.texts + other.texts,
            labels=np.concatenate([self.labels, other.labels]),
            groups=self.groups + other.groups,
            contexts=self.contexts + other.contexts,
        )

    def __getitem__(self, row_slice: slice) -> "Posts":
        return Posts(
            self.ids[row_slice],
            self.targets[row_slice],
            self.texts[row_slice],
            self.labels[row_slice],
            self.groups[row_slice],
            self.contexts[row_slice],
        )

    def select_rows(self, row_indices: Sequence[int] | np.ndarray) -> "Posts":
        """Return the rows at `row_indices`, in that order."""
        indices = np.asarray(row_indices, int).tolist()

        def select_cells(column: list[str]) -> list[str]:
            return list(map(column.__getitem__, indices))

        return Posts(
            ids=select_cells(self.ids),
            targets=select_cells(self.targets),
            texts=select_cells(self.texts),
            labels=self.labels[indices],
            groups=select_cells(self.groups),
            contexts=select_cells(self.contexts),
        )

    def filter_rows(self, mask: Sequence[bool] | np.ndarray) -> "Posts":
        """Return the rows where `mask` is true."""
        return self.select_rows(np.flatnonzero(mask))

    def clean_texts(self) -> "Posts":
        """Return a copy with `clean_text` applied to each text and each context."""
        contexts = [context and clean_text(context) for context in self.contexts]
        return replace(self, texts=[clean_text(text) for text in self.texts], contexts=contexts)

    def get_input_keys(self) -> list[tuple[str, ...]]:
        """Return all that a prediction depends on, for each post: (text, target) or (text, target, context)."""
        if not self.has_context:
            return list(zip(self.texts, self.targets, strict=True))
        rows = zip(self.texts, self.targets, self.contexts, strict=True)
        return [(text, target, context) if context else (text, target) for text, target, context in rows]

    def drop_labels(self) -> "Posts":
        """Return a copy in which every label is `UNLABELLED`."""
        return replace(self, labels=np.full(len(self), UNLABELLED))

    def has_text(self) -> np.ndarray:
        """Return a boolean mask of the rows whose text is not empty after `clean_text`."""
        return np.array([bool(clean_text(text)) for text in self.texts], bool)

    def compute_fingerprints(self, repair: bool = True) -> np.ndarray:
        """Return a one-way 64-bit hash of each row, which is equal for duplicates with one target and one context."""
        keys: Iterable[str] = (
            f"{normalize_target(target)}\t{normalize_for_deduplication(text, repair)}"
            for target, text in zip(self.targets, self.texts, strict=True)
        )
        if self.has_context:
            keys_and_contexts = zip(keys, map(normalize_context, self.contexts), strict=True)
            keys = (f"{key}\t{context}" if context else key for key, context in keys_and_contexts)
        hashes = b"".join(hashlib.blake2b(key.encode(errors="ignore"), digest_size=8).digest() for key in keys)
        return np.frombuffer(hashes, "<i8")


def canonicalize_targets(*post_sets: Posts) -> list[Posts]:
    """Return copies of `post_sets` in which each target has the spelling of its first occurrence in any of them."""
    target_by_key: dict[str, str] = {}
    canonical_post_sets = []
    for posts in post_sets:
        targets = [target_by_key.setdefault(normalize_target(target), target) for target in posts.targets]
        canonical_post_sets.append(replace(posts, targets=targets))
    return canonical_post_sets


def group_indices_by_value(values: Iterable[Key]) -> dict[Key, np.ndarray]:
    """Return the indices at which each distinct value occurs, with the values in order of first occurrence."""
    indices_by_value: dict[Key, list[int]] = {}
    for index, value in enumerate(values):
        indices_by_value.setdefault(value, []).append(index)
    return {value: np.array(indices) for value, indices in indices_by_value.items()}
