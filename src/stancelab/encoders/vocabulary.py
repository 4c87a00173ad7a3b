"""Detects from its vocabulary whether an encoder is multilingual."""

from stancelab.encoders.tokenizer import Tokenizer

# "The government should" in Russian, Arabic, Hindi and Greek.
_PROBE_TEXTS = ("правительство должно", "الحكومة يجب", "सरकार चाहिए", "κυβέρνηση πρέπει")
# On these texts, the ratio is 1.8 for English DeBERTa-v3, 3.6 for mDeBERTa-v3 and 7.3 for XLM-R.
_MIN_CHARACTERS_PER_TOKEN = 2.5


def has_multilingual_vocabulary(tokenizer: Tokenizer) -> bool:
    """Return whether `tokenizer` has words in several scripts, where a monolingual one has only their letters."""
    token_ids = [token_id for text_ids in tokenizer.tokenize_texts(_PROBE_TEXTS) for token_id in text_ids]
    if not token_ids or tokenizer.info.unknown_id in token_ids:
        return False
    character_count = sum(map(len, _PROBE_TEXTS))
    return character_count >= _MIN_CHARACTERS_PER_TOKEN * len(token_ids)
