"""A pool of single-threaded worker processes, which are forked where that is safe, and otherwise spawned."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, Literal

from stancelab.errors import StanceError
from stancelab.utils.runtime import allow_imports_from_working_directory, is_cli_process, retain_freed_memory

# Called with an item, and a function that sends a message to the parent process.
WorkerFunction = Callable[[Any, Callable[[Any], None]], Any]

StartMethod = Literal["fork", "spawn"]

# A spawned worker takes seconds to import torch, so spawning is faster only for jobs that take longer than this.
_MIN_SECONDS_FOR_SPAWN = 12
_IDLE_TIMEOUT_SECONDS = 30
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

# Empty, except in a worker process.
_worker_state: dict[str, Any] = {}


def can_start_workers() -> bool:
    """Return whether this process may start workers, which a daemon process or a worker may not."""
    return not (multiprocessing.current_process().daemon or _worker_state)


def can_fork() -> bool:
    """Return whether forking is safe: on Linux, if CUDA cannot be initialized and no other thread can hold a lock."""
    # In a command-line process, all other threads belong to the experiment logger, which workers do not use.
    is_cli_main_thread = is_cli_process() and threading.current_thread() is threading.main_thread()
    other_threads_hold_no_locks = threading.active_count() == 1 or is_cli_main_thread
    has_gpu = "torch" in sys.modules and sys.modules["torch"].cuda.device_count() > 0
    return sys.platform == "linux" and other_threads_hold_no_locks and not has_gpu


def choose_start_method(estimated_seconds: float) -> StartMethod | None:
    """Return the start method for a job that takes `estimated_seconds` serially, or None to run it in this process."""
    if not can_start_workers():
        return None
    if can_fork():
        return "fork"
    return "spawn" if estimated_seconds > _MIN_SECONDS_FOR_SPAWN else None


class ProcessPool:
    """A pool of `worker_count` processes that apply `function` to submitted items.

    Forked workers inherit `function` with its inputs and imports. Spawned workers unpickle it, and exit when idle.
    """

    def __init__(self, function: WorkerFunction, worker_count: int, start_method: StartMethod) -> None:
        context: Any
        if start_method == "fork":
            context = multiprocessing.get_context("fork")
        else:
            from joblib.externals import loky

            context = loky.backend.get_context("loky")
        # The stop signal is a pipe, because an Event has a lock that a killed worker might never release.
        self._stop_receiver, self._stop_sender = context.Pipe(duplex=False)
        self._message_queue = context.SimpleQueue()
        initializer_arguments = (function, self._stop_receiver, self._message_queue, os.getpid())
        if start_method == "fork":
            self._executor = ProcessPoolExecutor(worker_count, context, _initialize_worker, initializer_arguments)
        else:
            # Unlike multiprocessing's spawned workers, loky's do not re-run the user's main script.
            self._executor = loky.ProcessPoolExecutor(
                max_workers=worker_count,
                timeout=_IDLE_TIMEOUT_SECONDS,
                context=context,
                initializer=_initialize_worker,
                initargs=initializer_arguments,
                env=dict.fromkeys(_THREAD_COUNT_VARIABLES, "1"),
            )

    def submit(self, item: Any) -> Future[Any]:
        """Schedule the pool's function on `item`, and return the future of its result."""
        # This call may start a worker. A spawned worker copies sys.path, in which it must find the user's modules.
        with _defer_sigint(), allow_imports_from_working_directory():
            return self._executor.submit(_process_item, item)

    def iterate_messages(self) -> Iterator[Any]:
        """Yield the pending messages from workers, without blocking."""
        while not self._message_queue.empty():
            yield self._message_queue.get()

    @contextmanager
    def terminate_on_error(self, out_of_memory_hint: str) -> Iterator[None]:
        """Terminate the workers immediately if the block raises any exception, including KeyboardInterrupt.

        Raises:
            StanceError: A worker was killed. The message ends with `out_of_memory_hint`.
        """
        try:
            yield
        except BaseException as error:
            self._stop_sender.send(True)
            self.close()
            if isinstance(error, BrokenExecutor):
                raise StanceError(
                    f"A worker process was killed, probably because it ran out of memory. {out_of_memory_hint}"
                ) from error
            raise

    def close(self) -> None:
        """Shut down the pool, and wait for the workers to exit."""
        self._executor.shutdown()


def _initialize_worker(function: WorkerFunction, stop_receiver: Any, message_queue: Any, parent_pid: int) -> None:
    # Held between items: if a worker exited while sending a result, the pool would wait for the rest indefinitely.
    exit_lock = threading.Lock()
    exit_lock.acquire()

    def run_unless_stopped(item: Any) -> Any:
        exit_lock.release()
        try:
            gc.collect()  # A Lightning trainer has reference cycles, which keep the previous item's tensors alive.
            return None if stop_receiver.poll() else function(item, message_queue.put)
        finally:
            exit_lock.acquire()

    def exit_when_stopped_or_orphaned() -> None:
        while os.getppid() == parent_pid and not (stop_receiver.poll() and exit_lock.acquire(blocking=False)):
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "win32":
        parent_pid = os.getppid()  # On Windows, the direct parent is a launcher process.
    threading.Thread(target=exit_when_stopped_or_orphaned, daemon=True).start()
    os.environ["OMP_NUM_THREADS"] = "1"
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    retain_freed_memory()
    gc.freeze()  # Scanning inherited objects would trigger copy-on-write for every page that holds one.
    _worker_state["function"] = run_unless_stopped


def _process_item(item: Any) -> Any:
    return _worker_state["function"](item)


@contextmanager
def _defer_sigint() -> Iterator[None]:
    """Delay SIGINT until the block ends, because Python discards a KeyboardInterrupt that is raised during a fork."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received_signals: list[int] = []
    previous_handler = signal.signal(signal.SIGINT, lambda signal_number, _: received_signals.append(signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    if received_signals:
        signal.raise_signal(signal.SIGINT)
