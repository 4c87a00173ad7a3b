"""Runs a learner's fits in parallel, with one single-threaded process for each CPU core."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from threadpoolctl import ThreadpoolController

from stancelab.core.learner import BaseLearner, EpochMetrics, FitRequest, FitResult
from stancelab.core.task import Split
from stancelab.training.fit_cache import load_fit, save_fit
from stancelab.utils.console import Progress, log
from stancelab.utils.process_pool import ProcessPool, choose_start_method
from stancelab.utils.runtime import GLOBAL_STATE_LOCK, get_cpu_count

# Further processes would only queue for the one GPU.
_MAX_GPU_WORKERS = 8
_PROGRESS_INTERVAL_SECONDS = 0.2

# Takes (request index, the fraction of the fit that is complete) or (request index, one epoch's metrics).
_MessageHandler = Callable[[tuple[int, float | EpochMetrics]], None]


@dataclass(frozen=True)
class TrainingContext:
    """The epoch callback and the fit cache directory of a training run."""

    # Called with the model's name, the split and the metrics at the end of each epoch.
    on_epoch_end: Callable[[str, Split, EpochMetrics], None] | None = None
    # Where finished fits are cached. None disables the cache.
    cache_directory: Path | None = None

    def with_subdirectory(self, name: str) -> Self:
        """Return a copy that caches its fits in the subdirectory `name`."""
        return replace(self, cache_directory=self.cache_directory / name if self.cache_directory else None)

    def without_epoch_callback(self) -> Self:
        """Return a copy that reports no epoch metrics."""
        return replace(self, on_epoch_end=None)


def _attach_callbacks(request: FitRequest, request_index: int, send_message: _MessageHandler) -> FitRequest:
    """Return `request` with callbacks that pass its progress and its epoch metrics to `send_message`."""
    completed_fraction = 0.0
    last_send_time = time.monotonic()

    def send_progress(fraction: float) -> None:
        nonlocal completed_fraction, last_send_time
        completed_fraction += fraction
        if time.monotonic() - last_send_time > _PROGRESS_INTERVAL_SECONDS:
            last_send_time = time.monotonic()
            send_message((request_index, completed_fraction))

    def send_metrics(metrics: EpochMetrics) -> None:
        send_message((request_index, metrics))

    return replace(request, on_progress=send_progress, on_epoch_end=send_metrics)


def _run_fit(
    learner: BaseLearner[Any],
    requests: Sequence[FitRequest],
    cache_directory: Path | None,
    request_index: int,
    send_message: _MessageHandler,
) -> FitResult:
    result = learner.fit(_attach_callbacks(requests[request_index], request_index, send_message))
    if cache_directory:
        save_fit(cache_directory, requests[request_index], result)
    return result


def _get_worker_count(learner: BaseLearner[Any], fit_count: int) -> int:
    trainer_settings = learner.task.training_settings.trainer
    device_worker_limit = fit_count if trainer_settings.accelerator == "cpu" else _MAX_GPU_WORKERS
    default_count = min(get_cpu_count(), learner.max_workers or device_worker_limit)
    return min(fit_count, trainer_settings.workers or default_count)


def run_fits(learner: BaseLearner[Any], requests: Sequence[FitRequest], context: TrainingContext) -> list[FitResult]:
    """Return one result for each of `requests`, from the cache where possible.

    Each fit is seeded, and torch and BLAS have one thread in it, so the results do not depend on the number of workers.
    """
    model_name = learner.settings.name
    result_by_index: dict[int, FitResult] = {}
    completed_fractions = [0.0] * len(requests)
    run_fit = partial(_run_fit, learner, requests, context.cache_directory)

    def handle_message(message: tuple[int, float | EpochMetrics]) -> None:
        request_index, payload = message
        if not isinstance(payload, dict):
            progress.update(max(0, payload - completed_fractions[request_index]))
            completed_fractions[request_index] = max(payload, completed_fractions[request_index])
        elif context.on_epoch_end:
            context.on_epoch_end(model_name, requests[request_index].split, payload)

    def record_result(request_index: int, result: FitResult) -> None:
        result_by_index[request_index] = result
        handle_message((request_index, 1.0))

    with Progress(f"Training {model_name}", len(requests), "fits") as progress:
        for request_index, request in enumerate(requests):
            if context.cache_directory and (cached_result := load_fit(context.cache_directory, request)):
                result_by_index[request_index] = cached_result
                progress.skip(1)
                for metrics in cached_result.history:
                    handle_message((request_index, metrics))
        if result_by_index:
            log.info("%s: resuming from %d cached fit(s) of %d", model_name, len(result_by_index), len(requests))
        pending_indices = [
            request_index for request_index in range(len(requests)) if request_index not in result_by_index
        ]
        pending_indices.sort(key=lambda request_index: len(requests[request_index].split.train_indices))

        remaining_seconds = 0.0
        # Finding the loaded libraries takes as long as a small fit, so it is done once.
        thread_pools = ThreadpoolController().select(user_api="blas")
        while pending_indices:
            worker_count = _get_worker_count(learner, len(pending_indices))
            # An explicit trainer.workers always starts that many workers, however short the fits are.
            start_method = choose_start_method(
                math.inf if learner.task.training_settings.trainer.workers else remaining_seconds
            )
            if worker_count > 1 and start_method:
                with thread_pools.limit(limits=1 if start_method == "fork" else None):
                    pool = ProcessPool(run_fit, worker_count, start_method)
                    _run_in_pool(pool, pending_indices[::-1], handle_message, record_result)
                break
            start_time = time.perf_counter()
            request_index = pending_indices.pop(0)
            with GLOBAL_STATE_LOCK, thread_pools.limit(limits=1):
                record_result(request_index, run_fit(request_index, handle_message))
            if learner.leaves_reference_cycles:
                gc.collect(1)  # The CLI's threshold makes automatic collections rare.
            remaining_seconds = (time.perf_counter() - start_time) * len(pending_indices)
    return [result_by_index[request_index] for request_index in range(len(requests))]


def _run_in_pool(
    pool: ProcessPool,
    request_indices: Sequence[int],
    handle_message: _MessageHandler,
    record_result: Callable[[int, FitResult], None],
) -> None:
    with closing(pool), pool.terminate_on_error("Try trainer.workers=1."):
        index_by_future = {pool.submit(index): index for index in request_indices}
        while index_by_future:
            completed_futures = wait(index_by_future, _PROGRESS_INTERVAL_SECONDS, FIRST_COMPLETED).done
            for message in pool.iterate_messages():
                handle_message(message)
            for future in completed_futures:
                record_result(index_by_future.pop(future), future.result())
