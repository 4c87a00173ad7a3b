"""A disk cache of a slow model's predictions, so that a repeated post is computed once and a killed job resumes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from stancelab import __version__
from stancelab.core.posts import Posts
from stancelab.core.predictions import PredictionFailure, Predictions
from stancelab.inference.stance_model import StanceModel
from stancelab.utils.cache import KeyValueCache
from stancelab.utils.hashing import hash_json

# The subdirectory of the user's cache directory.
_CACHE_NAME = "answers"
_CACHE_VERSION = 2

# Returns the predictions and the number of cache hits.
CachedPredictFunction = Callable[[Posts], tuple[Predictions, int]]


@contextmanager
def cache_predictions(model: StanceModel, device: str, shard_key: object = None) -> Iterator[CachedPredictFunction]:
    """Yield a function that predicts with `model`, through the cache if the model is slow and has a checksum.

    Each `shard_key` has a separate cache, since several machines cannot safely write to the same one.
    """
    # A server's model can change between runs, which only that predictor's own cache accounts for.
    if model.uses_server or not (model.is_slow and model.checksum):
        yield lambda posts: (model.predict_posts(posts), 0)
        return

    def predict_with_cache(posts: Posts) -> tuple[Predictions, int]:
        keys = [hash_json(input_key)[:32] for input_key in posts.get_input_keys()]
        computed_indices: list[int] = []
        failures: dict[int, PredictionFailure] = {}

        def compute_values(missing_keys: set[str]) -> Iterator[dict[str, bytes]]:
            computed_indices.extend(row_index for row_index, key in enumerate(keys) if key in missing_keys)
            predictions = model.predict_posts(posts.select_rows(computed_indices))
            failures.update({computed_indices[index]: failure for index, failure in predictions.failures.items()})
            # A post that failed is not cached, so the next run retries it.
            yield {
                keys[row_index]: probabilities.tobytes()
                for row_index, probabilities in zip(computed_indices, predictions.probabilities, strict=True)
                if row_index not in failures
            }

        bytes_by_key = cache.get_or_compute(keys, compute_values)
        missing_value = np.full(len(model.labels), np.nan).tobytes()
        probabilities = np.stack([np.frombuffer(bytes_by_key.get(key, missing_value)) for key in keys])
        cache_hit_count = len(posts) - len(computed_indices)
        return Predictions(posts, probabilities, model.label_set, failures), cache_hit_count

    cache_key = [__version__, model.checksum, model.stances, model.language_profiles, device, shard_key]
    with KeyValueCache(_CACHE_NAME, _CACHE_VERSION, cache_key) as cache:
        yield predict_with_cache
