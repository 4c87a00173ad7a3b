"""Splits a large prediction between processes. Tokenization holds the GIL, so threads gain little."""

import time
from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np

from stancelab.core.posts import Posts
from stancelab.utils.process_pool import ProcessPool, can_start_workers, choose_start_method
from stancelab.utils.runtime import get_cpu_count

# Returns probabilities of shape (post_count, label_count).
PredictFunction = Callable[[Posts], np.ndarray]

# Fewer posts are predicted in less time than a process takes to start.
_MIN_POSTS_PER_PROCESS = 3000
_WARM_UP_POST_COUNT = 128
_KILLED_WORKER_HINT = "Set OMP_NUM_THREADS=1."


class ParallelPredictor:
    """A runner for one model's prediction function, which uses worker processes when they are expected to be faster."""

    def __init__(self) -> None:
        self._seconds_per_post = 0.0
        self._elapsed_seconds = 0.0
        self._spawned_pool: ProcessPool | None = None

    def predict(self, predict_shard: PredictFunction, posts: Posts) -> np.ndarray:
        """Return `predict_shard(posts)`, computed in this process or in one shard per worker."""
        max_shard_count = len(posts) // _MIN_POSTS_PER_PROCESS
        if max_shard_count <= 1:
            return predict_shard(posts)
        shard_count = min(get_cpu_count(), max_shard_count)
        if shard_count <= 1 or not can_start_workers():
            return predict_shard(posts)
        if not self._seconds_per_post:
            # The first call loads lazy resources, such as the Chinese dictionary, which forked workers then inherit.
            predict_shard(posts[:_WARM_UP_POST_COUNT])
            self._predict_with_timing(predict_shard, posts[:_WARM_UP_POST_COUNT])
        start_method = choose_start_method(self._elapsed_seconds + self._seconds_per_post * len(posts))
        with suppress(OSError, NotImplementedError):  # Some sandboxes allow no subprocesses.
            if start_method == "fork":
                return self._predict_in_forked_pool(predict_shard, posts, shard_count)
            if start_method == "spawn":
                return self._predict_in_spawned_pool(predict_shard, posts, shard_count)
        return self._predict_with_timing(predict_shard, posts)

    def _predict_with_timing(self, predict_shard: PredictFunction, posts: Posts) -> np.ndarray:
        start_time = time.perf_counter()
        probabilities = predict_shard(posts)
        duration_seconds = time.perf_counter() - start_time
        self._elapsed_seconds += duration_seconds
        self._seconds_per_post = duration_seconds / len(posts)
        return probabilities

    def _predict_in_forked_pool(self, predict_shard: PredictFunction, posts: Posts, shard_count: int) -> np.ndarray:
        pool = ProcessPool(lambda shard_index, _: predict_shard(posts[shard_index::shard_count]), shard_count, "fork")
        with closing(pool), pool.terminate_on_error(_KILLED_WORKER_HINT):
            futures = [pool.submit(shard_index) for shard_index in range(shard_count)]
            return interleave_shards([future.result() for future in futures])

    def _predict_in_spawned_pool(self, predict_shard: PredictFunction, posts: Posts, shard_count: int) -> np.ndarray:
        """Predict in spawned workers, which later calls reuse until their idle timeout."""
        pool = self._spawned_pool or ProcessPool(lambda shard, _: predict_shard(shard), get_cpu_count(), "spawn")
        # An error terminates the pool, so it is stored again only after success.
        self._spawned_pool = None
        with pool.terminate_on_error(_KILLED_WORKER_HINT):
            futures = [pool.submit(posts[shard_index::shard_count]) for shard_index in range(shard_count)]
            shards = [future.result() for future in futures]
        self._spawned_pool = pool
        return interleave_shards(shards)


def interleave_shards(shards: list[np.ndarray]) -> np.ndarray:
    """Return the array whose rows `[index::len(shards)]` are `shards[index]`."""
    array = np.empty((sum(map(len, shards)), shards[0].shape[1]))
    for shard_index, shard in enumerate(shards):
        array[shard_index :: len(shards)] = shard
    return array
