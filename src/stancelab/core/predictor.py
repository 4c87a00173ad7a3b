"""The base class of predictors, which routes posts to per-target weights, and the serialization of those weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from safetensors.numpy import load_file

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts, group_indices_by_value
from stancelab.utils.console import log
from stancelab.utils.filesystem import read_json, write_arrays, write_json

# The target name under which a joint model, which serves all targets, is stored.
JOINT_MODEL_KEY = ""


@dataclass
class Weights:
    """The learned parameters of one fit."""

    arrays: dict[str, np.ndarray]
    # The vocabulary, if one of `arrays` has a row per word.
    words: list[str] = field(default_factory=list)


# By target, or under `JOINT_MODEL_KEY`: the weights of each fold's model, or of one refit.
FoldWeights = dict[str, list[Weights]]


@dataclass(frozen=True)
class LoadOptions:
    """The user's options for loading a saved model. They are never read from the model's directory."""

    device: str = "cpu"
    # The modules that the model may import.
    trust: str | Sequence[str] = ()
    # The server that posts may be sent to.
    url: str | None = None

    @property
    def trusted_modules(self) -> Sequence[str]:
        """`trust` as a sequence of module names."""
        return [self.trust] if isinstance(self.trust, str) else self.trust


class DropCachesOnPickleMixin:
    """A mixin that omits `cached_property` values from pickles. They are recomputed on first use."""

    def __getstate__(self) -> dict[str, Any]:
        cached_names = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached_names}


class BasePredictor(DropCachesOnPickleMixin, ABC):
    """A trained model. For each target, or for all, it holds the fold models or one refit, and averages logits."""

    # Its key in `MODEL_KINDS`, which saved models store.
    kind: ClassVar[str]
    # Whether large inputs run faster in worker processes than in this predictor's threads.
    prefers_processes = False
    # Whether a prediction is so expensive that results should be cached, and written to the cache often.
    is_slow = False
    # Whether a server makes its predictions. A row of logits can then be NaN, and `get_error` returns the reason.
    uses_server = False

    def __init__(self, fold_weights: FoldWeights, labels: LabelSet) -> None:
        self.fold_weights = fold_weights
        self.labels = labels

    @property
    def is_multilingual(self) -> bool:
        """Whether it supports languages that do not occur in its training posts."""
        return False

    @property
    def uses_windows(self) -> bool:
        """Whether it reads a long post in windows of sentences, so that `find_evidence` can return one."""
        return False

    def find_long_posts(self, posts: Posts) -> np.ndarray:
        """Return a mask of the posts that it reads in several windows."""
        return np.zeros(len(posts), bool)

    def find_evidence(self, posts: Posts, label_indices: np.ndarray) -> list[str]:
        """Return the passage of each long post that decided its label in `label_indices`, and "" for other posts."""
        return [""] * len(posts)

    @property
    def uses_context(self) -> bool:
        """Whether its predictions depend on `Posts.contexts`."""
        return False

    def get_error(self, target: str, text: str) -> str | None:
        """Return the reason that `compute_logits` returned NaN for this post, or None if it did not."""
        return None

    @abstractmethod
    def _compute_model_logits(self, model_key: str, posts: Posts) -> np.ndarray:
        """Compute the mean logits of the models in `fold_weights[model_key]`.

        Args:
            model_key: A target, or `JOINT_MODEL_KEY`.
            posts: Posts with cleaned, non-empty texts. If `model_key` is a target, all have that target.

        Returns:
            An array of shape (len(posts), n_labels). A row must not depend on the other posts.
        """

    def _save_shared_state(self, directory: Path) -> dict[str, Any]:
        """Write the state that all fold models share to `directory`, and return JSON for `_load_shared_state`."""
        return {}

    @classmethod
    def _load_shared_state(
        cls, directory: Path, shared_state: dict[str, Any], load_options: LoadOptions
    ) -> dict[str, Any]:
        """Return the constructor's extra keyword arguments, from the files and JSON of `_save_shared_state`."""
        return shared_state

    def pack_weights(self) -> None:
        """Convert the weights now to the layout for large batches, which a prediction would otherwise wait for."""

    def disable_feature_cache(self) -> None:
        """Stop caching per-post features: after training, posts are unlikely to recur."""

    def compute_attention(self, posts: Posts) -> list[list[float]] | None:
        """Return the attention weight of each token of each post, or None if the model has no attention."""
        return None

    @property
    def has_gradients(self) -> bool:
        """Whether it implements `estimate_deletion_effects`."""
        return False

    def estimate_deletion_effects(
        self, posts: Posts, segments_by_post: Sequence[list[str]], logit_gradients: np.ndarray
    ) -> list[np.ndarray]:
        """Estimate the effect of removing each segment of each post, without predicting the shortened texts.

        Args:
            posts: Posts with cleaned, non-empty texts and no context, none of which is in `find_long_posts`.
            segments_by_post: Consecutive pieces of each post's text, such as its words.
            logit_gradients: Shape (len(posts), n_labels). A post's score is its logits' dot product with its row.

        Returns:
            For each post and each of its segments, the score minus the score without that segment.
        """
        raise NotImplementedError

    def _iterate_posts_by_model(self, posts: Posts) -> Iterator[tuple[str, np.ndarray, Posts]]:
        """Yield each key of `fold_weights` that `posts` need, with the row indices and the posts that it serves."""
        model_keys = [JOINT_MODEL_KEY] * len(posts) if JOINT_MODEL_KEY in self.fold_weights else posts.targets
        for model_key, row_indices in group_indices_by_value(model_keys).items():
            model_posts = posts if len(row_indices) == len(posts) else posts.select_rows(row_indices)
            yield model_key, row_indices, model_posts

    def compute_logits(self, posts: Posts) -> np.ndarray:
        """Return logits of shape (len(posts), n_labels), each row from the models of that post's target."""
        logits = np.empty((len(posts), len(self.labels)))
        for model_key, row_indices, model_posts in self._iterate_posts_by_model(posts):
            logits[row_indices] = self._compute_model_logits(model_key, model_posts)
        return logits

    def save(self, directory: Path) -> dict[str, Any]:
        """Create `directory`, write the weights to it, and return the JSON that `load` takes as `shared_state`."""
        directory.mkdir(parents=True)
        named_weights: list[tuple[str, Weights]] = []
        for model_key, model_weights in self.fold_weights.items():
            named_weights += [(model_key, weights) for weights in model_weights]
        save_weights(directory, named_weights)
        return self._save_shared_state(directory)

    @classmethod
    def load(cls, directory: Path, shared_state: dict[str, Any], labels: LabelSet, load_options: LoadOptions) -> Self:
        """Load the predictor that `save` wrote to `directory`."""
        fold_weights: FoldWeights = {}
        for model_key, weights in load_weights(directory):
            fold_weights.setdefault(model_key, []).append(weights)
        return cls(fold_weights, labels, **cls._load_shared_state(directory, shared_state, load_options))


def warn_context_is_ignored(model_name: str) -> None:
    """Log that the posts have a context, which the model `model_name` cannot use."""
    log.warning("The model (%s) cannot use context, and reads each reply alone.", model_name)


def save_weights(directory: Path, named_weights: Sequence[tuple[str, Weights]]) -> None:
    """Write (target, weights) pairs to members.json and members.safetensors in `directory`."""
    entries = []
    arrays = {}
    for index, (target, weights) in enumerate(named_weights):
        entries.append({"target": target, "words": weights.words})
        for name, array in weights.arrays.items():
            arrays[f"{index}/{name}"] = array
    write_json(directory / "members.json", entries, indent=None)
    write_arrays(directory / "members.safetensors", arrays)


def load_weights(directory: Path) -> list[tuple[str, Weights]]:
    """Read the (target, weights) pairs that `save_weights` wrote to `directory`."""
    entries = read_json(directory / "members.json")
    named_weights = [(entry["target"], Weights({}, entry["words"])) for entry in entries]
    for key, array in load_file(directory / "members.safetensors").items():
        index, _, name = key.partition("/")
        _, weights = named_weights[int(index)]
        weights.arrays[name] = array
    return named_weights
