"""Parses a chat completion into a label and label probabilities. An ambiguous response gives None."""

import json
import re
from bisect import bisect_right
from itertools import accumulate
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from stancelab.core.labels import UNLABELLED, LabelReader, normalize_label
from stancelab.models.llm.prompt import LABEL_FIELD, PromptTemplate

# Models are overconfident, and some servers send -9999 for "not computed".
_MIN_PROBABILITY = 1e-6
_END_OF_REASONING = "</think>"
_QUOTES_AND_EMPHASIS = "\"'`*"
# The last two are the characters that tokenizers use for a space.
_WORD_DELIMITERS = _QUOTES_AND_EMPHASIS + " \t\r\n.,:{}▁Ġ"


def _validate_or_none(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


def _join_text_parts(content: Any) -> Any:
    """Return the text of a content that is a list of typed parts, without its thinking parts."""
    if not isinstance(content, list):
        return content
    return "".join(
        str(part.get("text", "")) for part in content if isinstance(part, dict) and part.get("type") == "text"
    )


class _TokenLogprob(BaseModel):
    token: str
    logprob: Annotated[float, Field(le=1e-3)]  # Rounding may leave it just above 0.


class _Token(_TokenLogprob):
    top_logprobs: list[_TokenLogprob] | None = None


class _Logprobs(BaseModel):
    content: list[_Token] | None = None


class _Message(BaseModel):
    content: Annotated[str | None, BeforeValidator(_join_text_parts)] = None
    # A thinking model's reasoning, under either name.
    reasoning_content: Annotated[str | None, WrapValidator(_validate_or_none)] = None
    reasoning: Annotated[str | None, WrapValidator(_validate_or_none)] = None


class _Usage(BaseModel):
    prompt_tokens: int


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    logprobs: Annotated[_Logprobs | None, WrapValidator(_validate_or_none)] = None


class ChatCompletion(BaseModel):
    """The fields of a chat completion that classification uses."""

    choices: Annotated[list[_Choice], Field(min_length=1)]
    model: str | None = None
    usage: Annotated[_Usage | None, WrapValidator(_validate_or_none)] = None

    @property
    def text(self) -> str:
        """Return the content or, if a server put everything under the reasoning, the end of that."""
        message = self.choices[0].message
        if message.content and message.content.strip():
            return message.content
        reasoning = (message.reasoning_content or message.reasoning or "").strip().removesuffix("```").strip()
        if reasoning.endswith("}") and "{" in reasoning:
            return reasoning[reasoning.rindex("{") :]
        return reasoning.rpartition("\n")[2]

    @property
    def prompt_token_count(self) -> int:
        """Return how many tokens of the prompt the server read, or 0 if it does not say."""
        return self.usage.prompt_tokens if self.usage else 0

    @property
    def tokens(self) -> list[_Token]:
        """Return the generated tokens with their logprobs, or [] if the server sent none."""
        logprobs = self.choices[0].logprobs
        return (logprobs.content or []) if logprobs else []

    @property
    def is_truncated(self) -> bool:
        """Return whether generation stopped at the token limit."""
        return self.choices[0].finish_reason == "length"

    @property
    def is_complete(self) -> bool:
        """Return whether generation finished normally."""
        return self.choices[0].finish_reason not in ("length", "content_filter", "error", "abort")


def _extract_answer(text: str) -> str:
    """Return `text` without the reasoning before the answer, and the code fence, JSON or emphasis around it."""
    answer = text.rpartition(_END_OF_REASONING)[2].strip().removeprefix("```json").strip("`").strip()
    if not answer.startswith("{"):
        return answer.rstrip(".").strip(_QUOTES_AND_EMPHASIS).rstrip(".")
    try:
        values = [value for name, value in json.loads(answer, object_pairs_hook=list) if name == LABEL_FIELD]
    except (ValueError, RecursionError):
        return ""
    return values[0].strip() if len(values) == 1 and isinstance(values[0], str) else ""


def parse_label(response: ChatCompletion, template: PromptTemplate) -> int | None:
    """Return the label index, or None unless the entire answer is a label: "not AGAINST" gives None."""
    if not response.is_complete:
        return None
    answer = normalize_label(_extract_answer(response.text))
    verbalizers = list(map(normalize_label, template.verbalizers))
    label_index = verbalizers.index(answer) if answer in verbalizers else LabelReader(template.labels)(answer)
    return None if label_index == UNLABELLED else label_index


def _find_first_answer_token(answer: str, tokens: list[_Token]) -> _Token | None:
    """Return the token that starts the last occurrence of `answer`. The reasoning may contain earlier ones."""
    token_texts = [token.token.replace("Ġ", " ") for token in tokens]
    matches = list(re.finditer(rf"(?<!\w){re.escape(answer)}(?!\w)", "".join(token_texts)))
    if not matches:
        return None
    token_end_offsets = list(accumulate(map(len, token_texts)))
    return tokens[bisect_right(token_end_offsets, matches[-1].start())]


def _find_label_by_prefix(token: str, template: PromptTemplate) -> int | None:
    """Return the index of the label whose verbalizer starts with `token`, if any."""
    prefix = token.strip(_WORD_DELIMITERS).lower()
    if not prefix:
        return None
    for label_index, verbalizer in enumerate(template.verbalizers):
        if verbalizer.lower().startswith(prefix):
            return label_index
    return None


def parse_probabilities(response: ChatCompletion, template: PromptTemplate) -> np.ndarray | None:
    """Return the label probabilities, or None if the logprobs are missing or ambiguous.

    A label's probability is the sum over the candidate tokens that start its verbalizer, normalized over all labels.
    """
    label_index = parse_label(response, template)
    if label_index is None or not template.has_distinct_initials:
        return None
    answer = _extract_answer(response.text)
    if normalize_label(answer) != normalize_label(template.verbalizers[label_index]):
        return None
    first_token = _find_first_answer_token(answer, response.tokens)
    if first_token is None or _find_label_by_prefix(first_token.token, template) != label_index:
        return None
    candidates = first_token.top_logprobs or []
    if first_token.token not in [candidate.token for candidate in candidates]:
        candidates = [*candidates, first_token]
    token_probabilities = np.exp([candidate.logprob for candidate in candidates])
    label_probability_sums = np.zeros(len(template.verbalizers))
    for candidate, probability in zip(candidates, token_probabilities, strict=True):
        candidate_label_index = _find_label_by_prefix(candidate.token, template)
        if candidate_label_index is not None:
            label_probability_sums[candidate_label_index] += probability
    if label_probability_sums[label_index] == 0:
        return None
    is_unlisted = label_probability_sums == 0
    if is_unlisted.any():
        # An unlisted label is less probable than any listed token, and they share at most the remaining mass.
        remaining_mass_per_label = (1 - token_probabilities.sum()) / is_unlisted.sum()
        label_probability_sums[is_unlisted] = max(0, min(token_probabilities.min() / 2, remaining_mass_per_label))
    clipped_probabilities = np.maximum(label_probability_sums / label_probability_sums.sum(), _MIN_PROBABILITY)
    probabilities: np.ndarray = clipped_probabilities / clipped_probabilities.sum()
    return probabilities
