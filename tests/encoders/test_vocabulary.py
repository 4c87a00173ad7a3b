"""Detects a multilingual encoder from its tokenizer's vocabulary."""

import shutil

import pytest
from transformers import BertTokenizer

from stancelab.encoders.hub import find_encoder
from stancelab.encoders.tokenizer import Tokenizer
from stancelab.encoders.vocabulary import _PROBE_TEXTS, has_multilingual_vocabulary

MULTILINGUAL_WORDS = " ".join(_PROBE_TEXTS).split()
CHARACTER_TOKENS = [prefix + letter for letter in sorted(set("".join(MULTILINGUAL_WORDS))) for prefix in ("", "##")]


@pytest.mark.parametrize(
    ("tokens", "expected"), [(MULTILINGUAL_WORDS, True), (CHARACTER_TOKENS, False), (MULTILINGUAL_WORDS[:2], False)]
)
def test_has_multilingual_vocabulary_requires_words_in_several_scripts(tiny_encoder_directory, tokens, expected):
    shutil.copytree(tiny_encoder_directory, "encoder", ignore=shutil.ignore_patterns("tokenizer*", "vocab.*"))
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", *tokens]
    token_ids = {token: index for index, token in enumerate(vocabulary)}
    BertTokenizer(vocab=token_ids, do_lower_case=False).save_pretrained("encoder")
    assert has_multilingual_vocabulary(Tokenizer(find_encoder("encoder", "en"))) == expected
