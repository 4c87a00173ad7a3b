"""The HTTP client for the user's URL. It retries failed requests, then raises an error with a one-line message."""

import ssl
from functools import cache
from typing import Any

from pydantic import ValidationError

from stancelab.errors import StanceError, create_missing_extra_error, get_first_line
from stancelab.models.llm.prompt import Messages
from stancelab.models.llm.response import ChatCompletion
from stancelab.models.llm.settings import API_KEY_VARIABLE, LlmRequestSettings, get_api_key

# Bad request, too large, unprocessable, not implemented.
_BAD_REQUEST_STATUSES = (400, 413, 422, 501)
_MAX_QUOTE_CHARACTERS = 200
_KEY_PREFIX_LENGTH = 8
_KEY_SUFFIX_LENGTH = 4


class RequestRejectedError(Exception):
    """The server rejected this request with an HTTP error, and may accept it for another post."""


class BadRequestError(RequestRejectedError):
    """The rejection may be about the request's options, and not its post."""


@cache
def _get_ssl_context() -> ssl.SSLContext:
    """Return a context with the system's certificates, or those in SSL_CERT_FILE. They are slow to load."""
    return ssl.create_default_context()


class ChatClient:
    """A connection to an OpenAI-compatible chat completions endpoint."""

    def __init__(self, url: str, settings: LlmRequestSettings) -> None:
        try:
            import openai
        except ImportError as error:
            raise create_missing_extra_error("A language model", "llm") from error
        self._url = url
        self._settings = settings
        self._api_key = get_api_key()
        # A proxy from the environment, or a redirect, would send the posts to a URL that the user did not set.
        http_client = openai.DefaultHttpxClient(
            trust_env=False,
            follow_redirects=False,
            verify=_get_ssl_context(),
            event_hooks={"request": [self._set_headers]},
        )
        self._client = openai.OpenAI(
            base_url=url,
            api_key="unused",
            timeout=settings.timeout,
            max_retries=settings.retries,
            http_client=http_client,
        )

    def close(self) -> None:
        """Close the connection pool."""
        self._client.close()

    def _set_headers(self, request: Any) -> None:
        """Replace all headers, since the openai client adds account IDs and secrets from OPENAI_* variables."""
        request.headers.clear()
        request.headers["Host"] = request.url.netloc.decode()
        request.headers["User-Agent"] = "stancelab"
        request.headers["Accept"] = "application/json"
        request.headers["Content-Type"] = "application/json"
        request.headers["Content-Length"] = str(len(request.content))
        if self._api_key:
            request.headers["Authorization"] = f"Bearer {self._api_key}"

    def quote_redacted(self, text: str) -> str:
        """Return the server's `text` quoted and truncated, without any word that has the API key's prefix or suffix."""
        key_fragments = (
            (self._api_key[:_KEY_PREFIX_LENGTH], self._api_key[-_KEY_SUFFIX_LENGTH:]) if self._api_key else ()
        )
        words = []
        for word in text.split():
            is_secret = any(fragment in word for fragment in key_fragments)
            words.append("[key]" if is_secret else word)
        return repr(" ".join(words)[:_MAX_QUOTE_CHARACTERS])

    def request_completion(self, messages: Messages, options: dict[str, Any]) -> ChatCompletion | None:
        """Send one request, and return its response, or None if the body is not a chat completion.

        Raises:
            RequestRejectedError: If the server rejects this request, and may accept others.
            StanceError: If the server is unreachable, times out, or rejects requests in general.
        """
        import openai

        body = {"model": self._settings.llm, "messages": messages, **options}
        if self._settings.reasoning_effort:
            body["reasoning_effort"] = self._settings.reasoning_effort
        try:
            return ChatCompletion.model_validate_json(self._client.post("/chat/completions", body=body, cast_to=bytes))
        except ValidationError:
            return None
        except openai.APIStatusError as error:
            failure = self._make_status_error(error.status_code, _extract_error_message(error.body))
        except openai.APITimeoutError:
            failure = StanceError(
                f"{self._url} timed out after {self._settings.timeout:g} seconds. "
                "Raise model.timeout or lower model.parallel."
            )
        except openai.APIConnectionError as error:
            cause = self.quote_redacted(get_first_line(error.__cause__ or error))
            failure = StanceError(f"Cannot reach {self._url}: {cause}. Is the server running?")
        # Outside the handlers, so that no traceback shows the client's error, which may hold the key.
        raise failure

    def _make_status_error(self, status: int, error_message: str) -> Exception:
        prefix = f"{self._url} returned status {status}"
        if status in _BAD_REQUEST_STATUSES or (status == 403 and "logprobs" in error_message):
            return BadRequestError(f"status {status}: {self.quote_redacted(error_message)}")
        key_advice = f"check the key in {API_KEY_VARIABLE}" if self._api_key else f"put its key in {API_KEY_VARIABLE}"
        if status == 401:
            return StanceError(f"{prefix}, and denies access: {key_advice}.")
        # A content filter gives 403 or 451. Some servers give 500 for a post that is too long or unparsable.
        if status == 403:
            return RequestRejectedError(
                f"status 403: {self.quote_redacted(error_message)}. If all posts get this, {key_advice}"
            )
        if status in (451, 500):
            return RequestRejectedError(f"status {status}: {self.quote_redacted(error_message)}")
        if 300 <= status < 400:
            return StanceError(f"{prefix}, a redirect. Redirects are not followed: set the new URL explicitly.")
        advice = {
            404: f" Check that the URL is complete (most end in /v1), and that it serves {self._settings.llm!r}.",
            429: " Try again later, or lower model.parallel.",
        }.get(status, "")
        return StanceError(f"{prefix}: {self.quote_redacted(error_message)}.{advice}")


def _extract_error_message(body: object) -> str:
    return str(body.get("message", body) if isinstance(body, dict) else body or "")
