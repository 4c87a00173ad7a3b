"""Runs one model for many callers, on one thread. Requests that wait at the same time are predicted as one batch."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from stancelab.core.posts import Posts
from stancelab.core.predictions import Predictions
from stancelab.inference.stance_model import StanceModel
from stancelab.text.language import parse_language
from stancelab.utils.runtime import get_cpu_count

Result = TypeVar("Result")

# A batch takes about a second or less, which bounds the wait of the other callers.
_BATCH_SIZE = 2000
_SLOW_MODEL_BATCH_SIZE_PER_CORE = 16
_SLOW_MODEL_GPU_BATCH_SIZE = 1024


class _Request(NamedTuple):
    posts: Posts
    model: StanceModel
    future: Future[Predictions]


class ModelWorker:
    """The only user of `model`, which is not safe to call from several threads. Tasks run in order of arrival."""

    def __init__(self, model: StanceModel, device: str) -> None:
        self.model = model
        self.device = device
        self.batch_size = _BATCH_SIZE
        if model.is_slow:
            self.batch_size = (
                _SLOW_MODEL_BATCH_SIZE_PER_CORE * get_cpu_count() if device == "cpu" else _SLOW_MODEL_GPU_BATCH_SIZE
            )
        self._model_by_language: dict[str, StanceModel] = {}
        self._executor = ThreadPoolExecutor(1, "model")
        self._pending_requests: deque[_Request] = deque()
        self._lock = threading.Lock()

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        """Schedule any task that uses the model."""
        return self._executor.submit(task)

    def select_model(self, posts: Posts, language: str | None) -> StanceModel:
        """Validate `posts` as `StanceModel.predict` does, and return the model that predicts them.

        Requests that declare the same `language` get the same model, so that they can share a batch.
        """
        self.model.prepare_posts(posts)
        model = self.model.resolve_model_for_language(posts, language)
        return model if language is None else self._model_by_language.setdefault(parse_language(language), model)

    def submit_posts(self, posts: Posts, model: StanceModel) -> Future[Predictions]:
        """Schedule the prediction of up to `batch_size` posts, by the model that `select_model` returned for them."""
        request = _Request(posts, model, Future())
        with self._lock:
            self._pending_requests.append(request)
        # Each request schedules one batch. Most of those find that an earlier batch has taken their request.
        self._executor.submit(self._run_batch)
        return request.future

    def split_posts(self, posts: Posts) -> Iterator[Posts]:
        """Yield slices for `submit_posts`. Awaiting each slice lets other callers' requests run in between."""
        return (posts[start : start + self.batch_size] for start in range(0, len(posts), self.batch_size))

    def _dequeue_batch(self) -> list[_Request]:
        requests: list[_Request] = []
        post_count = 0
        with self._lock:
            while self._pending_requests and post_count < self.batch_size:
                if requests and self._pending_requests[0].model is not requests[0].model:
                    break
                request = self._pending_requests.popleft()
                if request.future.set_running_or_notify_cancel():
                    requests.append(request)
                    post_count += len(request.posts)
        return requests

    def _run_batch(self) -> None:
        if requests := self._dequeue_batch():
            self._predict_requests(requests)

    def _predict_requests(self, requests: list[_Request]) -> None:
        try:
            predictions = requests[0].model.predict_posts(sum((request.posts for request in requests), Posts()))
        except Exception as error:
            if len(requests) == 1:
                requests[0].future.set_exception(error)
            else:
                # One caller's posts must not fail another's.
                for request in requests:
                    self._predict_requests([request])
            return
        start_index = 0
        for request in requests:
            row_range = range(start_index, start_index + len(request.posts))
            failures = {
                row_index - start_index: failure
                for row_index, failure in predictions.failures.items()
                if row_index in row_range
            }
            probabilities = predictions.probabilities[row_range.start : row_range.stop]
            request.future.set_result(Predictions(request.posts, probabilities, predictions.labels, failures))
            start_index = row_range.stop

    def close(self) -> None:
        """Drop the waiting tasks, and wait for the running one."""
        self._executor.shutdown(cancel_futures=True)
