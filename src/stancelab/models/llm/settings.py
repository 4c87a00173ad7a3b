"""Settings of `kind: llm`, and validation of the URL and the API key, which no error message here includes."""

import os
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from stancelab.core.settings import ModelSettings
from stancelab.errors import StanceError
from stancelab.utils.validation import BaseSettings, NonNegativeFiniteFloat, PositiveFiniteFloat

# Not OPENAI_API_KEY, which must not be sent to any server but OpenAI's.
API_KEY_VARIABLE = "STANCELAB_LLM_KEY"
EXAMPLE_URL = "http://localhost:11434/v1"


def _is_printable_without_spaces(text: str) -> bool:
    return text.isprintable() and " " not in text


def get_api_key() -> str:
    """Return the API key, or "". It is read from the environment on each use, so that no model object stores it."""
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and _is_printable_without_spaces(key)):
        raise StanceError(f"{API_KEY_VARIABLE} must contain only printable ASCII characters, with no whitespace.")
    return key


def _is_http_url(url: str) -> bool:
    try:
        parsed_url = urlsplit(url)
        host = (parsed_url.hostname or "").encode("idna")
        return (
            parsed_url.scheme in ("http", "https")
            and bool(host)
            and parsed_url.port != 0
            and _is_printable_without_spaces(url)
        )
    except ValueError:
        return False


def validate_url(raw_value: object) -> str:
    """Return the base URL, to which `/chat/completions` is appended.

    Raises:
        StanceError: If `raw_value` is not an HTTP URL, or if it may contain credentials.
    """
    url = str(raw_value).strip()
    if any(delimiter in url for delimiter in "@?#;"):
        raise StanceError(
            "The server URL must contain no user name, password or query, because a run records it. "
            f"Put the key in the environment variable {API_KEY_VARIABLE}."
        )
    if not _is_http_url(url):
        raise StanceError(f"The server URL is not a valid HTTP URL. Example: {EXAMPLE_URL}")
    return url.rstrip("/").removesuffix("/chat/completions")


def _require_url(value: Any) -> str:
    if not value:
        raise StanceError(f"model=llm requires a server URL, such as model.url={EXAMPLE_URL}")
    return validate_url(value)


def _require_model_name(value: Any) -> Any:
    if not value:
        raise StanceError("model=llm requires the model's name on the server: model.llm=NAME")
    return value


class LlmRequestSettings(BaseSettings):
    """The settings that a saved model stores. They exclude the URL."""

    # The model's name on the server.
    llm: Annotated[str, BeforeValidator(_require_model_name)]
    # The maximum number of few-shot examples in a prompt.
    examples: NonNegativeInt
    # The task description at the start of the prompt. None uses the default one.
    instructions: str | None
    # The length to which a post is truncated.
    max_characters: PositiveInt
    # The token limit of a schema-constrained response, including any reasoning.
    max_tokens: PositiveInt
    # None uses the server's default.
    temperature: NonNegativeFiniteFloat | None
    # Passed to the server, such as `none` or `low`. None omits the parameter.
    reasoning_effort: str | None
    # The maximum number of concurrent requests.
    parallel: Annotated[int, Field(ge=1, le=256)]
    # The maximum number of retries after a lost connection, a timeout, a rate limit or a server error.
    retries: NonNegativeInt
    # The seconds without a response after which a request fails.
    timeout: PositiveFiniteFloat


class LlmSettings(LlmRequestSettings, ModelSettings):
    """The request settings, with the server's URL."""

    # Averaging folds would send each post once for each fold's examples.
    always_refit = True
    unquoted_string_keys = ("url", "llm")

    # The base URL of an OpenAI-compatible server.
    url: Annotated[str, BeforeValidator(_require_url)]

    def to_request_settings(self) -> LlmRequestSettings:
        """Return these settings without the URL."""
        return LlmRequestSettings(**self.model_dump(include=set(LlmRequestSettings.model_fields)))
