"""Zero-shot prediction by natural language inference, with hypotheses such as "I am in favor of TARGET"."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, Self

import numpy as np

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts
from stancelab.core.predictor import JOINT_MODEL_KEY, BasePredictor, FoldWeights, LoadOptions, Weights
from stancelab.encoders.encoder import Encoder
from stancelab.encoders.features import FeatureExtractor
from stancelab.encoders.hub import find_encoder
from stancelab.encoders.hypotheses import DEFINITIONS_HYPOTHESIS, HypothesisEncoder
from stancelab.encoders.records import HypothesisEncoderRecord
from stancelab.encoders.vocabulary import has_multilingual_vocabulary
from stancelab.errors import StanceError
from stancelab.models.entailment.replies import compute_zero_shot_logits
from stancelab.models.entailment.segment_effects import estimate_deletion_effects
from stancelab.models.entailment.window_pooling import WindowPooler, select_evidence
from stancelab.models.entailment.zero_shot import LOGIT_SCALE, ZeroShotModel

# The number of (post, hypothesis) pairs whose features are in memory at a time.
_PAIR_CHUNK_SIZE = 4096


def build_zero_shot_components(
    encoder: Encoder, labels: LabelSet, hypothesis_names: Sequence[str] = ("favor",)
) -> tuple[HypothesisEncoder, ZeroShotModel]:
    """Return a hypothesis encoder, and the zero-shot model that scores its features.

    Raises:
        StanceError: If `encoder` is not an NLI model.
    """
    if encoder.source.nli_label_indices is None:
        raise StanceError(
            f"The encoder {encoder.source.name} is not an NLI model with entailment, neutral and contradiction labels."
        )
    zero_shot_model = ZeroShotModel.from_source(encoder.source, labels)
    feature_extractor = FeatureExtractor(encoder, zero_shot_model.get_pooling(encoder.source))
    names = list(hypothesis_names) if labels.stances else [DEFINITIONS_HYPOTHESIS]
    return HypothesisEncoder(feature_extractor, names, labels), zero_shot_model


class EntailmentPredictor(BasePredictor):
    """A predictor that adds a fitted bias to the zero-shot logits."""

    kind = "entailment"
    is_slow = True

    def __init__(
        self,
        fold_weights: FoldWeights,
        labels: LabelSet,
        hypothesis_encoder: HypothesisEncoder,
        zero_shot_model: ZeroShotModel | None,
    ) -> None:
        super().__init__(fold_weights, labels)
        self.hypothesis_encoder = hypothesis_encoder
        self.zero_shot_model = zero_shot_model

    @classmethod
    def create_zero_shot(cls, encoder: str, language: str, device: str, labels: LabelSet) -> Self:
        """Return an untrained predictor. `encoder` is a role, a Hugging Face name or a directory."""
        fold_weights = {JOINT_MODEL_KEY: [Weights({"bias": np.zeros(len(labels))})]}
        nli_encoder = Encoder.from_source(find_encoder(encoder, language), device)
        return cls(fold_weights, labels, *build_zero_shot_components(nli_encoder, labels))

    @property
    def metadata(self) -> dict[str, Any]:
        """Return what a run records about the encoder and its general head."""
        has_general_head = bool(self.zero_shot_model and self.zero_shot_model.head)
        return self.hypothesis_encoder.feature_extractor.encoder.metadata | {"general_head": has_general_head}

    @property
    def is_multilingual(self) -> bool:
        """Return whether the encoder is multilingual."""
        return has_multilingual_vocabulary(self.hypothesis_encoder.feature_extractor.encoder.tokenizer)

    @property
    def uses_context(self) -> bool:
        """Return whether a reply can inherit its parent's label, which requires zero-shot scores of stances."""
        return self.zero_shot_model is not None and self.labels.stances is not None

    def _compute_model_logits(self, model_key: str, posts: Posts) -> np.ndarray:
        pairs_per_post = len(self.labels) if DEFINITIONS_HYPOTHESIS in self.hypothesis_encoder.hypothesis_names else 1
        chunk_size = _PAIR_CHUNK_SIZE // pairs_per_post
        pooler = WindowPooler(self.hypothesis_encoder, self.zero_shot_model)
        chunk_logits = []
        for start in range(0, len(posts), chunk_size):
            chunk = posts[start : start + chunk_size]
            chunk_logits.append(self.compute_logits_from_features(model_key, pooler(chunk), chunk))
        return np.concatenate(chunk_logits)

    def compute_logits_from_features(self, model_key: str, features: np.ndarray, posts: Posts) -> np.ndarray:
        """Return the (posts, labels) logits for the encoder's `features` of `posts`."""
        assert self.zero_shot_model is not None
        bias = self.fold_weights[model_key][0].arrays["bias"]
        logits: np.ndarray = (
            compute_zero_shot_logits(self.hypothesis_encoder, self.zero_shot_model, features, posts) + bias
        )
        return logits

    @property
    def uses_windows(self) -> bool:
        """Return whether it reads a long post in windows. A model of format 1 or 2 truncates it."""
        return self.hypothesis_encoder.uses_windows

    def find_long_posts(self, posts: Posts) -> np.ndarray:
        """Return a mask of the posts that it reads in several windows."""
        windows_by_post = WindowPooler(self.hypothesis_encoder, self.zero_shot_model).split_posts(posts)
        return np.array([len(windows) > 1 for windows in windows_by_post], bool)

    def find_evidence(self, posts: Posts, label_indices: np.ndarray) -> list[str]:
        """Return the window of each long post that contributes most to its label in `label_indices`, or ""."""
        pooler = WindowPooler(self.hypothesis_encoder, self.zero_shot_model)
        passages = [""] * len(posts)
        for model_key, row_indices, model_posts in self._iterate_posts_by_model(posts):
            windows_by_post = pooler.split_posts(model_posts)
            is_long = [len(windows) > 1 for windows in windows_by_post]
            encoded_posts = pooler.encode_windows(
                model_posts.filter_rows(is_long), list(compress(windows_by_post, is_long))
            )
            for row_index, windows in zip(row_indices[is_long], encoded_posts, strict=True):
                logits = self.compute_logits_from_features(model_key, windows.features, windows.posts)
                passages[row_index] = select_evidence(windows, logits, label_indices[row_index], self.labels)
        return passages

    @property
    def has_gradients(self) -> bool:
        """Return whether the encoder runs in int8, the backend that has a backward pass."""
        return self.hypothesis_encoder.feature_extractor.encoder.precision == "int8"

    def get_coefficients(self, target: str) -> np.ndarray:
        """Return the (hypotheses, features, labels) derivatives of the logits' linear terms for `target`."""
        coefficients = np.zeros((*self.hypothesis_encoder.feature_shape, len(self.labels)))
        if self.zero_shot_model and self.zero_shot_model.head:
            stance_coefficients = LOGIT_SCALE * self.zero_shot_model.head["slopes"]
            hypothesis_index = self.hypothesis_encoder.hypothesis_names.index("favor")
            coefficients[hypothesis_index] = stance_coefficients[:, list(self.labels.stances or ())]
        return coefficients

    def estimate_deletion_effects(
        self, posts: Posts, segments_by_post: Sequence[list[str]], logit_gradients: np.ndarray
    ) -> list[np.ndarray]:
        """Estimate the effect of removing each segment of each post, from one backward pass of the encoder."""
        head = partial(self.compute_logits_from_features, JOINT_MODEL_KEY)
        coefficients_by_target = {target: self.get_coefficients(target) for target in set(posts.targets)}
        return estimate_deletion_effects(
            self.hypothesis_encoder, head, coefficients_by_target, posts, segments_by_post, logit_gradients
        )

    def pack_weights(self) -> None:
        """Load the encoder, and pack its weights for large batches."""
        self.hypothesis_encoder.feature_extractor.pack_weights()

    def disable_feature_cache(self) -> None:
        """Stop caching features, since later posts are unlikely to recur."""
        self.hypothesis_encoder.feature_extractor.use_cache = False

    def _save_shared_state(self, directory: Path) -> dict[str, Any]:
        if self.zero_shot_model:
            self.zero_shot_model.save(directory)
        return self.hypothesis_encoder.save(directory).to_json_dict() | {"zero_shot": self.zero_shot_model is not None}

    @classmethod
    def load(cls, directory: Path, shared_state: dict[str, Any], labels: LabelSet, load_options: LoadOptions) -> Self:
        """Load the predictor that `save` wrote to `directory`."""
        record = HypothesisEncoderRecord.model_validate(shared_state)
        constructor_arguments = {
            "hypothesis_encoder": HypothesisEncoder.from_record(directory, record, labels, load_options.device),
            "zero_shot_model": ZeroShotModel.load(directory) if shared_state["zero_shot"] else None,
        }
        return super().load(directory, constructor_arguments, labels, load_options)
