"""Tokenizes posts and text pairs for an encoder. Once a tokenizer is cached, transformers is not imported."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from stancelab.encoders.encodings import PAIR_SEGMENT, POST_SEGMENT, SPECIAL_SEGMENT, Encodings
from stancelab.encoders.hub import EncoderSource
from stancelab.errors import StanceError
from stancelab.text.tokenization import replace_links
from stancelab.utils.cache import get_or_build_directory
from stancelab.utils.console import log
from stancelab.utils.filesystem import read_json, write_json
from stancelab.utils.hashing import hash_json
from stancelab.utils.validation import Record

MAX_TOKENS = 512
# The input of `Tokenizer.checksum`. A library version that tokenizes it differently would change a model's predictions.
_PROBE_TEXT = "I'm NOT for it…  #NoWay @you 1,000€ naïve ﬁne😀 我不支持iPhone SE！ Нет, Straße ｆｕｌｌ"
_CACHE_VERSION = 1
_TOKENIZER_FILE_NAME = "tokenizer.json"
_INFO_FILE_NAME = "info.json"
# The segments of an input's five spans: prefix, post, separator, second sentence and suffix.
_SPAN_SEGMENTS = (SPECIAL_SEGMENT, POST_SEGMENT, SPECIAL_SEGMENT, PAIR_SEGMENT, SPECIAL_SEGMENT)


class TokenizerInfo(Record):
    """The properties of a transformers tokenizer, cached so that later runs need not import transformers."""

    # The special tokens before and after one sentence; and before, between and after two.
    single_special_ids: list[list[int]]
    pair_special_ids: list[list[int]]
    # The token type of a second sentence, or None if the encoder takes no types.
    pair_type_id: int | None
    max_length: int
    padding_id: int
    unknown_id: int | None
    special_ids: list[int]
    vocabulary_size: int
    # Whether the vocabulary is lowercase although the tokenizer does not lowercase its input.
    lacks_capitals: bool


def _export_tokenizer(source: EncoderSource, directory: Path) -> None:
    """Load the tokenizer in transformers, and write its `TokenizerInfo` and any tokenizer.json to `directory`."""
    tokenizer = source.load_pretrained("AutoTokenizer")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 2:
        raise StanceError(f"Cannot load the encoder {source.name}: its tokenizer files are missing.")
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_padding()
        backend.no_truncation()
        backend.save(str(directory / _TOKENIZER_FILE_NAME), pretty=False)
    sentence_length = len(tokenizer("a", add_special_tokens=False)["input_ids"])

    def find_special_ids(*sentences: str) -> list[list[int]]:
        """Return the special tokens before, between and after `sentences`."""
        encoding = tokenizer(*sentences, return_special_tokens_mask=True)
        token_ids = encoding["input_ids"]
        text_indices = [index for index, is_special in enumerate(encoding["special_tokens_mask"]) if not is_special]
        prefix = token_ids[: text_indices[0]]
        suffix = token_ids[text_indices[-1] + 1 :]
        if len(sentences) == 1:
            return [prefix, suffix]
        separator = token_ids[text_indices[sentence_length - 1] + 1 : text_indices[sentence_length]]
        return [prefix, separator, suffix]

    def has_unknown_token(text: str) -> bool:
        return tokenizer.unk_token_id in tokenizer(text, add_special_tokens=False)["input_ids"]

    # RoBERTa-like models reserve two positions for padding.
    position_count = source.config.get("max_position_embeddings", 514) - 2
    info = TokenizerInfo(
        single_special_ids=find_special_ids("a"),
        pair_special_ids=find_special_ids("a", "a"),
        pair_type_id=tokenizer("a", "a").get("token_type_ids", [None])[-1],
        max_length=min(MAX_TOKENS, tokenizer.model_max_length, position_count),
        padding_id=tokenizer.pad_token_id or 0,
        unknown_id=tokenizer.unk_token_id,
        special_ids=tokenizer.all_special_ids,
        vocabulary_size=len(tokenizer),
        lacks_capitals=has_unknown_token("The") and not has_unknown_token("the"),
    )
    write_json(directory / _INFO_FILE_NAME, info.to_json_dict())


class Tokenizer:
    """An encoder's tokenizer.

    Args:
        source: The encoder's files.
        normalize: Whether to shorten links, lowercase the text if the vocabulary has no capitals, and replace special
            tokens that occur in the text by the unknown token.
        use_threads: Whether to tokenize in the library's threads. They make forking unsafe, but a process that uses a
            GPU cannot fork anyway.
    """

    def __init__(self, source: EncoderSource, normalize: bool = True, use_threads: bool = False) -> None:
        self.normalize = normalize
        self.use_threads = use_threads
        cache_key = [source.revision, version("transformers"), tokenizers.__version__]
        cache_directory = get_or_build_directory(
            "tokenizers", _CACHE_VERSION, cache_key, partial(_export_tokenizer, source)
        )
        self.info = TokenizerInfo.model_validate(read_json(cache_directory / _INFO_FILE_NAME))
        # Some tokenizers, such as BERTweet's, are implemented in Python and have no tokenizer.json.
        json_path = cache_directory / _TOKENIZER_FILE_NAME
        self.json_path = json_path if json_path.exists() else None
        self._backend: Any
        if self.json_path:
            self._backend = tokenizers.Tokenizer.from_file(str(self.json_path))
            self._backend.encode_special_tokens = True
        else:
            self._backend = source.load_pretrained("AutoTokenizer")
        self.checksum = hash_json([self.tokenize_texts([_PROBE_TEXT]), self.info.pair_special_ids])[:16]

    def tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token IDs, without added special tokens or truncation."""
        if not self.normalize:
            return self._run_backend(texts)
        texts = [replace_links(text.lower() if self.info.lacks_capitals else text) for text in texts]
        special_ids = set(self.info.special_ids)
        unknown_id = self.info.unknown_id or 0
        sequences = self._run_backend(texts)
        for index, token_ids in enumerate(sequences):
            if not special_ids.isdisjoint(token_ids):
                sequences[index] = [unknown_id if token_id in special_ids else token_id for token_id in token_ids]
        return sequences

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return each text's token count, without added special tokens or truncation."""
        return list(map(len, self.tokenize_texts(texts)))

    def _run_backend(self, texts: Sequence[str]) -> list[list[int]]:
        if not self.json_path:
            return list(self._backend(list(texts), add_special_tokens=False, split_special_tokens=True)["input_ids"])
        if self.use_threads:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(list(texts), add_special_tokens=False)]
        return [self._backend.encode(text, add_special_tokens=False).ids for text in texts]

    def __call__(self, texts: Sequence[str], text_pairs: Sequence[str] | None = None) -> Encodings:
        """Encode each text, followed by its entry in `text_pairs` if that is given."""
        post_token_ids = self.tokenize_texts(texts)
        if not text_pairs:
            return self.encode_token_ids(post_token_ids)
        distinct_pairs = list(dict.fromkeys(text_pairs))
        ids_by_pair = dict(zip(distinct_pairs, self.tokenize_texts(distinct_pairs), strict=True))
        return self.encode_token_ids(post_token_ids, [ids_by_pair[pair] for pair in text_pairs])

    def encode_token_ids(
        self, post_token_ids: Sequence[list[int]], pair_token_ids: Sequence[list[int]] | None = None
    ) -> Encodings:
        """Add the special tokens to tokenized posts and their second sentences, and truncate to the encoder's limit."""
        if pair_token_ids is None:
            prefix_ids, separator_ids = self.info.single_special_ids
            suffix_ids = []
        else:
            prefix_ids, separator_ids, suffix_ids = self.info.pair_special_ids
        max_length = self.info.max_length
        max_text_length = max_length - len(prefix_ids) - len(separator_ids) - len(suffix_ids)
        token_ids: list[int] = []
        span_lengths = []
        truncated_count = 0
        for post_ids, pair_ids in zip(post_token_ids, pair_token_ids or [[]] * len(post_token_ids), strict=True):
            if len(post_ids) + len(pair_ids) > max_text_length:
                pair_ids = pair_ids[: max(max_text_length // 2, max_text_length - len(post_ids))]
                if len(post_ids) + len(pair_ids) > max_text_length:
                    truncated_count += 1
                    post_ids = post_ids[: max_text_length - len(pair_ids)]
            token_ids += prefix_ids + post_ids + separator_ids + pair_ids + suffix_ids
            span_lengths += [len(prefix_ids), len(post_ids), len(separator_ids), len(pair_ids), len(suffix_ids)]
        if truncated_count:
            log.warning(
                "Truncated %d post(s) to the encoder's maximum length of %d tokens.", truncated_count, max_length
            )
        lengths = np.array(span_lengths, int)
        pair_type_id = self.info.pair_type_id or 0
        type_ids = np.repeat(np.tile([0, 0, 0, pair_type_id, pair_type_id], len(post_token_ids)), lengths)
        segments = np.repeat(np.tile(_SPAN_SEGMENTS, len(post_token_ids)), lengths)
        offsets = np.concatenate([[0], lengths.reshape(-1, len(_SPAN_SEGMENTS)).sum(1).cumsum()])
        return Encodings(np.array(token_ids, int), type_ids, segments, offsets)
