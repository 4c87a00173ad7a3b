"""A persistent cache of each prompt's label probabilities, keyed by the model name that the server reports."""

from collections.abc import Iterable

import numpy as np

from stancelab.models.llm.settings import LlmRequestSettings
from stancelab.utils.cache import KeyValueCache
from stancelab.utils.hashing import hash_json

# Increment it when the parsing of responses changes.
_CACHE_VERSION = 2
_LAST_MODEL_KEY = "last served model"


class ResponseCache(KeyValueCache):
    """The cache of one server URL, requested model and sampling settings. It holds no text."""

    def __init__(self, url: str, settings: LlmRequestSettings) -> None:
        super().__init__("llm", _CACHE_VERSION, [url, settings.llm, settings.reasoning_effort, settings.temperature])

    def get_last_model(self) -> str:
        """Return the name that the server last answered with, or ""."""
        return self.get([_LAST_MODEL_KEY]).get(_LAST_MODEL_KEY, b"").decode()

    def set_last_model(self, served_model: str) -> None:
        """Record the name that the server answers with."""
        self.put({_LAST_MODEL_KEY: served_model.encode()})

    def get_probabilities(self, served_model: str, prompt_keys: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the probabilities that `served_model` gave, for those of `prompt_keys` that are cached."""
        entry_key_by_prompt_key = {prompt_key: hash_json([served_model, prompt_key]) for prompt_key in prompt_keys}
        bytes_by_entry_key = self.get(entry_key_by_prompt_key.values())
        return {
            prompt_key: np.frombuffer(bytes_by_entry_key[entry_key], "<f8")
            for prompt_key, entry_key in entry_key_by_prompt_key.items()
            if entry_key in bytes_by_entry_key
        }

    def put_probabilities(self, served_model: str, prompt_key: str, probabilities: np.ndarray) -> None:
        """Store one post's probabilities."""
        self.put({hash_json([served_model, prompt_key]): probabilities.astype("<f8").tobytes()})
