"""Classifies one post, with the best request options that the server accepts.

The first request is unconstrained and limited to a few tokens, to get logprobs. If its response has no logprobs or no
label, a request with a JSON schema follows. Servers accept different options, so each request has several variants.
"""

from itertools import product
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

from stancelab.models.llm.client import BadRequestError, ChatClient
from stancelab.models.llm.prompt import Messages, PromptInput, PromptTemplate
from stancelab.models.llm.response import ChatCompletion, parse_label, parse_probabilities
from stancelab.models.llm.settings import LlmRequestSettings

RequestOptions = dict[str, Any]

_UNCONSTRAINED_MAX_TOKENS = 12
_CONSTRAINED_ATTEMPT_COUNT = 2
# The protocol's limit on top_logprobs, and the lower one of some services.
_TOP_LOGPROBS_COUNTS = (20, 5)
# After this many unconstrained responses, all without logprobs, the server is assumed to ignore that option.
_MAX_RESPONSES_WITHOUT_LOGPROBS = 5
# A shorter prompt fits any context window.
_MIN_TRUNCATED_PROMPT_BYTES = 1000
# Any tokenizer makes at least one token of each word.
_PADDING_WORD_COUNT = 16


class Classification(NamedTuple):
    """One post's result."""

    label_index: int
    # None if the server gave none.
    probabilities: np.ndarray | None
    # The server's name for the model that answered, or "".
    served_model: str


class NoLabelError(Exception):
    """The server replied, but the response gives this post no label."""


def _get_length_variants(
    temperature: float | None, max_tokens: int, max_completion_tokens: int
) -> list[RequestOptions]:
    """Return the token limit options, the most common first. Some reasoning models accept only the last."""
    sampling_options = {} if temperature is None else {"temperature": temperature}
    variants = [
        {**sampling_options, "max_tokens": max_tokens},
        {**sampling_options, "max_completion_tokens": max_completion_tokens},
    ]
    return [*variants, {"max_completion_tokens": max_completion_tokens}] if sampling_options else variants


def _combine_variants(
    outer_variants: list[RequestOptions], inner_variants: list[RequestOptions]
) -> list[RequestOptions]:
    """Return the Cartesian product of two lists of variants, with each pair merged."""
    return [outer_variant | inner_variant for outer_variant, inner_variant in product(outer_variants, inner_variants)]


class ChatClassifier:
    """A classifier that records which request options the server accepts. Threads may share it."""

    def __init__(self, template: PromptTemplate, settings: LlmRequestSettings) -> None:
        self._template = template
        self._max_tokens = settings.max_tokens
        short_variants = _get_length_variants(settings.temperature, _UNCONSTRAINED_MAX_TOKENS, settings.max_tokens)
        long_variants = _get_length_variants(settings.temperature, settings.max_tokens, settings.max_tokens)
        top_logprobs_counts = _TOP_LOGPROBS_COUNTS if template.has_distinct_initials else ()
        logprobs_variants = [{"logprobs": True, "top_logprobs": count} for count in top_logprobs_counts]
        schema_variants = _combine_variants(long_variants, [{"response_format": template.build_response_format()}])
        self._unconstrained_variants = _combine_variants(short_variants, logprobs_variants)
        self._constrained_variants = _combine_variants(schema_variants, logprobs_variants)
        self._constrained_variants += [*schema_variants, *long_variants]
        self._accepted_variants: list[RequestOptions] = []
        self._unsupported_variants: list[RequestOptions] = []
        self._has_seen_logprobs = False
        self._unconstrained_response_count = 0
        # The largest sizes of the prompts that the server is known not to have truncated.
        self._max_verified_byte_count = 0
        self._max_verified_token_count = 0

    def classify(self, client: ChatClient, prompt_input: PromptInput) -> Classification:
        """Return one post's classification. Raises `NoLabelError` or `RequestRejectedError` if it gets none."""
        rejected_variants: list[RequestOptions] = []
        result = self._classify_without_constraint(client, prompt_input, rejected_variants)
        result = result or self._classify_with_constraint(client, prompt_input, rejected_variants)
        # The post has proved acceptable, so the fault was with those options.
        self._unsupported_variants += rejected_variants
        return result

    def _classify_without_constraint(
        self, client: ChatClient, prompt_input: PromptInput, rejected_variants: list[RequestOptions]
    ) -> Classification | None:
        if not self._has_seen_logprobs and self._unconstrained_response_count >= _MAX_RESPONSES_WITHOUT_LOGPROBS:
            return None
        messages = self._template.build_messages(prompt_input, as_json=False)
        try:
            response = self._send_first_accepted_variant(
                client, messages, self._unconstrained_variants, rejected_variants
            )
        except BadRequestError:
            if any(variant in self._accepted_variants for variant in self._unconstrained_variants):
                raise
            return None
        if response is None:
            return None
        self._unconstrained_response_count += 1
        if response.tokens:
            self._has_seen_logprobs = True
        result = self._parse_response(response)
        return result if result and result.probabilities is not None else None

    def _classify_with_constraint(
        self, client: ChatClient, prompt_input: PromptInput, rejected_variants: list[RequestOptions]
    ) -> Classification:
        messages = self._template.build_messages(prompt_input, as_json=True)
        for _ in range(_CONSTRAINED_ATTEMPT_COUNT):
            response = self._send_first_accepted_variant(
                client, messages, self._constrained_variants, rejected_variants
            )
            if response and (result := self._parse_response(response)):
                return result
        if response is None:
            raise NoLabelError("the response is not a chat completion, so check the server URL")
        if response.is_truncated:
            raise NoLabelError(f"the answer was not finished after model.max_tokens={self._max_tokens} tokens")
        raise NoLabelError(f"the answer {client.quote_redacted(response.text)} is not a label")

    def _send_first_accepted_variant(
        self,
        client: ChatClient,
        messages: Messages,
        variants: list[RequestOptions],
        rejected_variants: list[RequestOptions],
    ) -> ChatCompletion | None:
        """Return the response to the first accepted variant, and add the rejected ones to `rejected_variants`."""
        errors = []
        for options in variants:
            if options in self._unsupported_variants or options in rejected_variants:
                continue
            try:
                response = client.request_completion(messages, options)
            except BadRequestError as error:
                if options in self._accepted_variants:
                    raise
                rejected_variants.append(options)
                errors.append(str(error))
                continue
            if options not in self._accepted_variants:
                self._accepted_variants.append(options)
            if response:
                self._require_untruncated_prompt(client, messages, options, response.prompt_token_count)
            return response
        # An error that several variants got is about the post or the model, and not about an option.
        raise BadRequestError(mode(errors or ["the server accepts none of the request options"]))

    def _require_untruncated_prompt(
        self, client: ChatClient, messages: Messages, options: RequestOptions, token_count: int
    ) -> None:
        """Raise `NoLabelError` if the server truncated `messages`, of which it reports `token_count` tokens.

        Servers truncate silently, and their tokenizers are unknown. So a prompt that is longer than any verified one is
        sent again with padding in its oldest turn, which is dropped first. An untruncated prompt then has more tokens.
        """
        byte_count = sum(len(message["content"].encode()) for message in messages)
        is_verified = byte_count <= self._max_verified_byte_count and token_count <= self._max_verified_token_count
        if is_verified or not token_count or byte_count < _MIN_TRUNCATED_PROMPT_BYTES:
            return
        system_message, oldest_turn, *later_turns = messages
        padded_turn = oldest_turn | {"content": "a " * _PADDING_WORD_COUNT + "\n" + oldest_turn["content"]}
        response = client.request_completion([system_message, padded_turn, *later_turns], options)
        if response and 0 < response.prompt_token_count < token_count + _PADDING_WORD_COUNT // 2:
            raise NoLabelError(
                f"the server truncated the prompt to {token_count:,} tokens: raise its context length, or lower "
                "model.examples or model.max_characters"
            )
        self._max_verified_byte_count = max(self._max_verified_byte_count, byte_count)
        self._max_verified_token_count = max(self._max_verified_token_count, token_count)

    def _parse_response(self, response: ChatCompletion) -> Classification | None:
        label_index = parse_label(response, self._template)
        if label_index is None:
            return None
        return Classification(label_index, parse_probabilities(response, self._template), response.model or "")
