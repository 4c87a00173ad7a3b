"""Prediction with a prompted language model on a server."""

from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts
from stancelab.core.predictor import BasePredictor, FoldWeights, LoadOptions
from stancelab.models.llm.batch_client import BatchClient
from stancelab.models.llm.prompt import ExampleSelector, PromptInput
from stancelab.models.llm.settings import LlmRequestSettings, validate_url


class LlmPredictor(BasePredictor):
    """A predictor whose fold weights are sets of few-shot examples."""

    kind = "llm"
    is_slow = True
    uses_server = True

    def __init__(
        self, fold_weights: FoldWeights, labels: LabelSet, settings: LlmRequestSettings, url: str | None
    ) -> None:
        super().__init__(fold_weights, labels)
        self.url = None if url is None else validate_url(url)
        self.batch_client = BatchClient(labels, settings, self.url)

    @property
    def is_multilingual(self) -> bool:
        """Return True, since the server's model is unknown."""
        return True

    @property
    def uses_context(self) -> bool:
        """Return True, since a reply's prompt has its context."""
        return True

    def get_error(self, target: str, text: str) -> str | None:
        """Return why the server gave this post no label, if it gave none."""
        return self.batch_client.errors.get((target, text))

    def with_fold_weights(self, fold_weights: FoldWeights) -> Self:
        """Return a copy with other examples. It shares the client, which knows the options that the server accepts."""
        predictor = copy(self)
        predictor.fold_weights = fold_weights
        return predictor

    @cached_property
    def _selectors_by_model_key(self) -> dict[str, list[ExampleSelector]]:
        example_count = self.batch_client.settings.examples
        return {
            model_key: [ExampleSelector(weights, example_count) for weights in fold_weights]
            for model_key, fold_weights in self.fold_weights.items()
        }

    def _compute_model_logits(self, model_key: str, posts: Posts) -> np.ndarray:
        prompt_inputs = []
        for selector in self._selectors_by_model_key[model_key]:
            examples_by_target = {target: selector.select_examples(target) for target in set(posts.targets)}
            for target, text, context in zip(posts.targets, posts.texts, posts.contexts, strict=True):
                prompt_inputs.append(PromptInput(target, text, examples_by_target[target], context))
        logits = np.log(self.batch_client.predict_probabilities(prompt_inputs))
        mean_logits: np.ndarray = logits.reshape(-1, len(posts), len(self.labels)).mean(0)
        return mean_logits

    def _save_shared_state(self, directory: Path) -> dict[str, Any]:
        return self.batch_client.settings.model_dump()

    @classmethod
    def _load_shared_state(
        cls, directory: Path, shared_state: dict[str, Any], load_options: LoadOptions
    ) -> dict[str, Any]:
        return {"settings": LlmRequestSettings(**shared_state), "url": load_options.url}
