"""Builds NLI hypotheses about a target, and encodes each post paired with them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts, normalize_target
from stancelab.encoders.encoder import Encoder, Pooling
from stancelab.encoders.features import FeatureExtractor
from stancelab.encoders.records import HypothesisEncoderRecord
from stancelab.text.language import is_mostly_chinese
from stancelab.text.tokenization import has_han

# The hypothesis name that expands to one hypothesis per label: that label's definition.
DEFINITIONS_HYPOTHESIS = "definitions"
# The columns of a feature vector that hold the NLI logits.
NLI_LOGITS_SLICE = slice(-3, None)

# The (favor, against) templates, by language and target form. None is specific to a target.
_TEMPLATES = {
    ("en", "name"): ("I am in favor of {}.", "I am against {}."),
    ("en", "claim"): ("I agree that {}.", "I disagree that {}."),
    ("en", "question"): ("{}? My answer is yes.", "{}? My answer is no."),
    ("zh", "name"): ("我支持{}。", "我反对{}。"),
    ("zh", "claim"): ("我同意{}。", "我不同意{}。"),
    ("zh", "question"): ("{}？我的回答是肯定的。", "{}？我的回答是否定的。"),
}
# For English and Chinese targets.
_QUESTION_PATTERN = re.compile(r"[?？吗]$|^(?:should|is|are|does|do)\s|是否", re.IGNORECASE)
_CLAIM_PATTERN = re.compile(
    r"\s(?:is|are|was|were|should|must|will|can|has|have|does)(?:n't|not)?\s|.应该.|.必须.|[!。！]$", re.IGNORECASE
)
# For any language, by punctuation. A name may end in a full stop, as in "U.S.", so a claim needs at least four words.
_MULTILINGUAL_QUESTION_PATTERN = re.compile(r"[?？؟\u037e՞]|^¿|(?:ですか|ますか|べきか|니까|는가|나요)[。.]?$")
_MULTILINGUAL_CLAIM_PATTERN = re.compile(r"(?:\S+\s){3,}\S*\w\w[.।۔]$")


def detect_target_form(target: str, preprocessing_version: int) -> str:
    """Classify `target` as a "question", a "claim" or a "name"."""
    is_multilingual = preprocessing_version > 1
    if _QUESTION_PATTERN.search(target) or (is_multilingual and _MULTILINGUAL_QUESTION_PATTERN.search(target)):
        return "question"
    if _CLAIM_PATTERN.search(target) or (is_multilingual and _MULTILINGUAL_CLAIM_PATTERN.match(target)):
        return "claim"
    return "name"


def build_hypothesis(stance: str, target: str, text: str, preprocessing_version: int, description: str = "") -> str:
    """Build the hypothesis that `text` takes `stance` on `target`.

    It is in Chinese if `text` is, and otherwise in English, which multilingual NLI models accept with any premise.
    """
    is_chinese = is_mostly_chinese(text) if preprocessing_version > 1 else has_han(text)
    language = "zh" if is_chinese else "en"
    return _fill_template(stance, target, language, preprocessing_version, description)


@lru_cache(maxsize=4096)
def _fill_template(stance: str, target: str, language: str, preprocessing_version: int, description: str) -> str:
    favor_template, against_template = _TEMPLATES[language, detect_target_form(target, preprocessing_version)]
    trailing_characters = ".?!。？！ "
    if preprocessing_version > 1:
        trailing_characters += "؟\u037e"  # The Arabic and Greek question marks.
    subject = target.rstrip(trailing_characters)
    if description:
        subject += f" ({description.rstrip('.。 ')})"
    template = favor_template if stance == "favor" else against_template
    return template.format(subject)


def build_hypotheses(stance: str, posts: Posts, labels: LabelSet, preprocessing_version: int) -> list[str]:
    """Build one hypothesis for each post, including the codebook's description of its target."""
    description_by_target = {
        normalize_target(target): description for target, description in labels.descriptions.items()
    }
    return [
        build_hypothesis(
            stance, target, text, preprocessing_version, description_by_target.get(normalize_target(target), "")
        )
        for target, text in zip(posts.targets, posts.texts, strict=True)
    ]


def get_upper_layer_groups(layer_count: int) -> tuple[tuple[int, ...], ...]:
    """Return the 1-based numbers of the third and the fourth quarter of the layers, as two groups."""
    quarters = np.array_split(np.arange(layer_count // 2, layer_count) + 1, 2)
    return tuple(tuple(quarter.tolist()) for quarter in quarters if len(quarter))


@dataclass
class HypothesisEncoder:
    """A function from posts to the features of each post paired with each of its hypotheses."""

    feature_extractor: FeatureExtractor
    # Any of "favor", "against" and "definitions". If it is empty, each post is encoded without a hypothesis.
    hypothesis_names: list[str]
    labels: LabelSet
    # Whether its model splits a long post into windows before calling it. Otherwise the post is truncated.
    uses_windows: bool = True

    def _build_text_pairs(self, posts: Posts) -> list[list[str]]:
        """Return, for each hypothesis, its text for each post."""
        text_pairs = []
        for name in self.hypothesis_names:
            if name != DEFINITIONS_HYPOTHESIS:
                text_pairs.append(
                    build_hypotheses(
                        name, posts, self.labels, self.feature_extractor.encoder.options.preprocessing_version
                    )
                )
                continue
            for label in self.labels.names:
                definition = self.labels.definitions.get(label) or f"This post is {label}."
                text_pairs.append([definition.replace("{target}", target) for target in posts.targets])
        return text_pairs

    def count_hypothesis_tokens(self, posts: Posts) -> np.ndarray:
        """Return the token count of each post's longest hypothesis. `hypothesis_names` must not be empty."""
        count_tokens = self.feature_extractor.encoder.tokenizer.count_tokens
        token_counts = [count_tokens(text_pairs) for text_pairs in self._build_text_pairs(posts)]
        max_token_counts: np.ndarray = np.max(token_counts, 0)
        return max_token_counts

    def __call__(self, posts: Posts) -> np.ndarray:
        """Return features of shape (post_count, hypothesis_count, feature_count)."""
        extractor = self.feature_extractor
        if self.hypothesis_names:
            outputs = [extractor(posts.texts, text_pairs) for text_pairs in self._build_text_pairs(posts)]
        else:
            outputs = [extractor(posts.texts)]
        features = np.stack(outputs, 1)
        if extractor.encoder.options.preprocessing_version == 1 and not extractor.pooling.has_nli_logits:
            # Models in format 1 expect three zeros in place of the NLI logits.
            return np.pad(features, [(0, 0), (0, 0), (0, 3)])
        return features

    @property
    def feature_shape(self) -> tuple[int, int]:
        """The hypothesis count and the feature count of each post."""
        encoder = self.feature_extractor.encoder
        pooling = self.feature_extractor.pooling
        hypothesis_count = sum(
            len(self.labels) if name == DEFINITIONS_HYPOTHESIS else 1 for name in self.hypothesis_names
        )
        sentence_count = 2 if hypothesis_count else 1
        feature_count = len(pooling.layer_groups) * sentence_count * encoder.source.config["hidden_size"]
        if pooling.has_nli_logits or encoder.options.preprocessing_version == 1:
            feature_count += 3
        return max(1, hypothesis_count), feature_count

    def estimate_token_effects(self, posts: Posts, feature_gradients: np.ndarray) -> list[np.ndarray]:
        """Estimate how much each token of each post adds to the sum of its features times `feature_gradients`."""
        all_text_pairs: Sequence[list[str] | None] = self._build_text_pairs(posts) or [None]
        effects_by_hypothesis = [
            self.feature_extractor.estimate_token_effects(posts.texts, text_pairs, gradients)
            for text_pairs, gradients in zip(all_text_pairs, feature_gradients.swapaxes(0, 1), strict=True)
        ]
        summed_effects = []
        for post_effects in zip(*effects_by_hypothesis, strict=True):
            # A longer hypothesis truncates an overlong post earlier.
            token_count = min(map(len, post_effects))
            summed_effects.append(np.sum([effects[:token_count] for effects in post_effects], 0))
        return summed_effects

    def save(self, directory: Path) -> HypothesisEncoderRecord:
        """Return the record of the encoder, hypotheses and pooling, and copy a local encoder into `directory`."""
        encoder_record = self.feature_extractor.encoder.save(directory)
        return HypothesisEncoderRecord(
            source=encoder_record.source,
            options=encoder_record.options,
            hypothesis_names=self.hypothesis_names,
            layer_groups=self.feature_extractor.pooling.layer_groups,
            has_nli_logits=self.feature_extractor.pooling.has_nli_logits,
            uses_windows=self.uses_windows,
        )

    @classmethod
    def from_record(cls, directory: Path, record: HypothesisEncoderRecord, labels: LabelSet, device: str) -> Self:
        """Recreate the instance that `save` wrote to `directory` and described in `record`."""
        encoder = Encoder.from_record(directory, record, device)
        if record.layer_groups is None or record.has_nli_logits is None:
            pooling = Pooling(
                get_upper_layer_groups(encoder.source.layer_count), encoder.source.nli_label_indices is not None
            )
        else:
            pooling = Pooling(record.layer_groups, record.has_nli_logits)
        return cls(FeatureExtractor(encoder, pooling), record.hypothesis_names, labels, record.uses_windows)
