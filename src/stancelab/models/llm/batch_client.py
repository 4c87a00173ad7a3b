"""Classifies many posts: from the response cache where possible, and otherwise with concurrent requests."""

import random
from collections.abc import Mapping, Sequence
from contextlib import closing
from multiprocessing.pool import ThreadPool

import numpy as np

from stancelab.core.labels import LabelSet
from stancelab.errors import StanceError
from stancelab.models.llm.chat_classifier import ChatClassifier, Classification, NoLabelError
from stancelab.models.llm.client import ChatClient, RequestRejectedError
from stancelab.models.llm.prompt import PromptInput, PromptTemplate
from stancelab.models.llm.response_cache import ResponseCache
from stancelab.models.llm.settings import EXAMPLE_URL, LlmRequestSettings
from stancelab.utils.console import Progress, log
from stancelab.utils.hashing import hash_json

ClassificationOrError = Classification | NoLabelError | RequestRejectedError

# The probability of a label that has no logprobs. Calibration replaces it with the accuracy of such labels.
_NOMINAL_PROBABILITY = 0.9
# The job stops at this many failures if no post has had a label, and at the second number if most have failed.
_MAX_INITIAL_FAILURES = 10
_MIN_FAILURES_FOR_MAJORITY_CHECK = 50
# After this many HTTP errors, a control request tells rejected posts from a server that rejects everything.
_CONTROL_REQUEST_INTERVAL = 10


class BatchClient:
    """A classifier of batches of posts. It holds no connection and no API key, so it can be pickled and forked."""

    def __init__(self, labels: LabelSet, settings: LlmRequestSettings, url: str | None) -> None:
        self.labels = labels
        self.settings = settings
        # Why a post got no label, by target and text.
        self.errors: dict[tuple[str, str], str] = {}
        self._url = url
        self._template = PromptTemplate(labels, settings)
        self._classifier = ChatClassifier(self._template, settings)
        self._logged_warnings: set[str] = set()
        # The model whose labels this object has returned so far.
        self._served_model: str | None = None
        # An input that the server has labelled before.
        self._control_input: PromptInput | None = None
        self._post_count = 0
        self._failure_count = 0
        self._unverified_rejection_count = 0

    def predict_probabilities(self, prompt_inputs: Sequence[PromptInput]) -> np.ndarray:
        """Return (inputs, labels) probabilities, all from one served model. A row of NaN is explained in `errors`.

        Raises `StanceError` if the server fails as a whole, or on most posts. The cache keeps the labels so far.
        """
        if self._url is None:
            raise StanceError(
                f"This model uses the language model {self.settings.llm!r}, and posts are sent only to a URL that you "
                f"set. Add --url URL, or in Python url=URL, such as {EXAMPLE_URL}"
            )
        lengths = (max(len(prompt_input.text), len(prompt_input.context)) for prompt_input in prompt_inputs)
        if any(length > self.settings.max_characters for length in lengths):
            self._warn_once(f"Long posts are truncated to model.max_characters={self.settings.max_characters}.")
        keys = [hash_json(self._template.build_messages(prompt_input, as_json=False)) for prompt_input in prompt_inputs]
        try:
            with ResponseCache(self._url, self.settings) as cache:
                probabilities_by_key = self._classify_all(self._url, dict(zip(keys, prompt_inputs, strict=True)), cache)
        except StanceError:
            # The caller's job ends here, so its next one starts afresh.
            self._served_model = None
            self._post_count = 0
            self._failure_count = 0
            raise
        missing_row = np.full(len(self.labels), np.nan)
        probability_rows = [probabilities_by_key.get(key, missing_row) for key in keys]
        return self._smooth_one_hot_rows(np.reshape(probability_rows, (len(keys), len(self.labels))))

    def _classify_all(
        self, url: str, input_by_key: Mapping[str, PromptInput], cache: ResponseCache
    ) -> dict[str, np.ndarray]:
        """Return the probabilities of the `input_by_key` that get a label, by key."""
        self._post_count += len(input_by_key)
        cached_model = cache.get_last_model() if self._served_model is None else self._served_model
        probabilities_by_key = cache.get_probabilities(cached_model, input_by_key)
        if probabilities_by_key:
            self._control_input = input_by_key[next(iter(probabilities_by_key))]
        # A server that ignores model.llm answers under another name, and may have loaded a different model since.
        is_model_known = self._served_model is not None or cached_model in ("", self.settings.llm)
        if not input_by_key:
            return probabilities_by_key
        if len(probabilities_by_key) == len(input_by_key) and is_model_known:
            self._served_model = cached_model
            return probabilities_by_key

        with closing(ChatClient(url, self.settings)) as client:
            pending_inputs = {
                key: prompt_input for key, prompt_input in input_by_key.items() if key not in probabilities_by_key
            }
            attempted_keys, served_model = self._request_until_success(client, pending_inputs, cache)
            if served_model is None:
                served_model = self._send_control_request(client)
            if served_model is None and not probabilities_by_key:
                return probabilities_by_key
            served_model = cached_model if served_model is None else served_model
            self._set_served_model(client, served_model, cache)
            if probabilities_by_key and served_model != cached_model:
                self._warn_once(
                    f"The cached labels are from {cached_model!r}, "
                    f"so {client.quote_redacted(served_model)} labels all posts."
                )
            probabilities_by_key = cache.get_probabilities(served_model, input_by_key)
            finished_keys = probabilities_by_key.keys() | attempted_keys
            pending_inputs = {
                key: prompt_input for key, prompt_input in input_by_key.items() if key not in finished_keys
            }
            probabilities_by_key |= self._request_in_parallel(client, pending_inputs, cache)
            if self._unverified_rejection_count:
                self._send_control_request(client)
        return probabilities_by_key

    def _request_until_success(
        self, client: ChatClient, input_by_key: Mapping[str, PromptInput], cache: ResponseCache
    ) -> tuple[set[str], str | None]:
        """Send single requests until one shows which options the server accepts, and which model it has loaded.

        Returns the keys that were sent, and that model's name, or None if no post got a label.
        """
        keys = list(input_by_key)
        # In a sorted file, the posts that a content filter rejects may all come first.
        keys[1:] = random.Random(0).sample(keys[1:], len(keys[1:]))
        for attempt_count, key in enumerate(keys, 1):
            result = self._try_classify(client, input_by_key[key])
            self._record_result(client, key, input_by_key[key], result, cache)
            if isinstance(result, Classification):
                return set(keys[:attempt_count]), result.served_model
        return set(keys), None

    def _request_in_parallel(
        self, client: ChatClient, input_by_key: Mapping[str, PromptInput], cache: ResponseCache
    ) -> dict[str, np.ndarray]:
        def classify_key(key: str) -> tuple[str, ClassificationOrError]:
            return key, self._try_classify(client, input_by_key[key])

        probabilities_by_key: dict[str, np.ndarray] = {}
        if not input_by_key:
            return probabilities_by_key
        # Unlike an executor's threads, these don't make Ctrl-C wait for the requests that are in flight.
        with (
            ThreadPool(min(self.settings.parallel, len(input_by_key))) as pool,
            Progress(f"Querying {self.settings.llm[:30]}", len(input_by_key)) as progress,
        ):
            for key, result in pool.imap_unordered(classify_key, input_by_key):
                self._record_result(client, key, input_by_key[key], result, cache)
                if isinstance(result, Classification):
                    probabilities_by_key[key] = self._get_probabilities(result)
                progress.update()
            pool.close()
            pool.join()
        return probabilities_by_key

    def _try_classify(self, client: ChatClient, prompt_input: PromptInput) -> ClassificationOrError:
        try:
            return self._classifier.classify(client, prompt_input)
        except (NoLabelError, RequestRejectedError) as error:
            return error

    def _get_probabilities(self, result: Classification) -> np.ndarray:
        return np.eye(len(self.labels))[result.label_index] if result.probabilities is None else result.probabilities

    def _record_result(
        self,
        client: ChatClient,
        key: str,
        prompt_input: PromptInput,
        result: ClassificationOrError,
        cache: ResponseCache,
    ) -> None:
        """Cache a label, or count a failure. Raises `StanceError` if the job should stop."""
        if isinstance(result, Classification):
            cache.put_probabilities(result.served_model, key, self._get_probabilities(result))
            self._set_served_model(client, result.served_model, cache)
            self._control_input = prompt_input
            return
        self.errors[prompt_input.target, prompt_input.text] = str(result)
        self._failure_count += 1
        if self._control_input is None and self._failure_count >= _MAX_INITIAL_FAILURES:
            raise self._make_error(f"for the first {self._failure_count} posts that were sent", result)
        if self._failure_count >= _MIN_FAILURES_FOR_MAJORITY_CHECK and 2 * self._failure_count > self._post_count:
            raise self._make_error(f"for {self._failure_count:,} of {self._post_count:,} posts", result)
        if isinstance(result, RequestRejectedError):
            self._unverified_rejection_count += 1
        if self._unverified_rejection_count >= _CONTROL_REQUEST_INTERVAL:
            self._send_control_request(client)

    def _send_control_request(self, client: ChatClient) -> str | None:
        """Send a post that had a label before, and return the served model's name if it gets one again."""
        self._unverified_rejection_count = 0
        if self._control_input is None:
            return None
        result = self._try_classify(client, self._control_input)
        if isinstance(result, RequestRejectedError):
            raise self._make_error("even for a post that it labelled before", result)
        return result.served_model if isinstance(result, Classification) else None

    def _make_error(self, scope_phrase: str, last_failure: Exception) -> StanceError:
        return StanceError(
            f"{self.settings.llm} at {self._url} gave no label {scope_phrase}: {last_failure}. "
            "Any labels so far are cached for the next run."
        )

    def _set_served_model(self, client: ChatClient, served_model: str, cache: ResponseCache) -> None:
        """Record which model answers. Raises `StanceError` if this job already has another model's labels."""
        if served_model == self._served_model:
            return
        cache.set_last_model(served_model)
        if self._served_model is not None:
            raise StanceError(
                f"The server now answers as {client.quote_redacted(served_model)}, but earlier posts have labels from "
                f"{client.quote_redacted(self._served_model)}. "
                "Run the command again, and the new model labels all posts."
            )
        self._served_model = served_model
        # Some servers answer with whatever model they have loaded. Others add a date to its name.
        if served_model and self.settings.llm.lower() not in served_model.lower():
            self._warn_once(
                f"model.llm is {self.settings.llm!r}, but the server answers as {client.quote_redacted(served_model)}."
            )

    def _smooth_one_hot_rows(self, probabilities: np.ndarray) -> np.ndarray:
        """Apply label smoothing to the one-hot rows, which are those of responses without logprobs."""
        is_one_hot = probabilities.max(1) == 1
        if is_one_hot.any():
            self._warn_once(
                f"{self.settings.llm} answered without probabilities. "
                f"Such an answer gets a probability of {_NOMINAL_PROBABILITY:.0%} before calibration."
            )
        other_label_probability = (1 - _NOMINAL_PROBABILITY) / (len(self.labels) - 1)
        probabilities[is_one_hot] = np.where(
            probabilities[is_one_hot] == 1, _NOMINAL_PROBABILITY, other_label_probability
        )
        return probabilities

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning("%s", message)
