"""Compares the tokenizer with transformers', and checks its text normalization."""

from pathlib import Path

import pytest

from stancelab.encoders.encodings import POST_SEGMENT
from stancelab.encoders.tokenizer import Tokenizer
from tests.encoders.helpers import (
    HYPOTHESIS,
    OVERLONG_TEXT,
    TEXTS,
    make_character_tokenizer,
    save_bertweet_encoder,
    save_random_encoder,
    save_t5_encoder,
)


@pytest.mark.parametrize("has_pairs", [False, True])
def test_tokenizer_matches_transformers(has_pairs):
    source = save_random_encoder(Path("encoder"))
    texts = [*TEXTS, OVERLONG_TEXT]
    text_pairs = [HYPOTHESIS] * len(texts) if has_pairs else None
    expected = source.load_pretrained("AutoTokenizer")(texts, text_pairs, truncation=True, max_length=510)
    actual = Tokenizer(source)(texts, text_pairs)
    assert [token_ids.tolist() for token_ids in actual.split(actual.token_ids)] == expected["input_ids"]
    assert [type_ids.tolist() for type_ids in actual.split(actual.type_ids)] == expected["token_type_ids"]


def test_tokenizer_lowercases_text_for_lowercase_vocabulary():
    tokenizer = Tokenizer(save_random_encoder(Path("encoder"), "bert", make_character_tokenizer(lowercase=False)))
    mixed_case_ids, lowercase_ids = tokenizer.tokenize_texts(["iPhone SE", "iphone se"])
    assert mixed_case_ids == lowercase_ids
    assert tokenizer.info.unknown_id not in mixed_case_ids


@pytest.mark.parametrize("save_encoder", [save_t5_encoder, save_bertweet_encoder, save_random_encoder])
def test_tokenizer_does_not_parse_special_tokens_in_text(save_encoder):
    tokenizer = Tokenizer(save_encoder(Path("encoder")))
    inputs = tokenizer(["a </s> b [SEP] c <s> <pad>"], ["d"])
    post_ids = set(inputs.token_ids[inputs.segments == POST_SEGMENT])
    assert post_ids & set(tokenizer.info.special_ids) <= {tokenizer.info.unknown_id}
