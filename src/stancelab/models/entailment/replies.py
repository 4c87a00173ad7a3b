"""Uses the context of a reply: its parent's stance, and whether the reply agrees with its parent.

The two are encoded apart. In one input, an NLI encoder takes the parent's stance for the reply's.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stancelab.core.labels import AGAINST, FAVOR, NONE, STANCES
from stancelab.core.posts import Posts, group_indices_by_value, split_context, truncate_text
from stancelab.core.predictions import softmax
from stancelab.encoders.hypotheses import HypothesisEncoder
from stancelab.models.entailment.zero_shot import LOGIT_SCALE, ZeroShotModel
from stancelab.text.language import is_mostly_chinese

_MAX_PARENT_CHARACTERS = 300
# A reply signals its agreement or disagreement at its start.
_MAX_REPLY_PREFIX_CHARACTERS = 150
_AGREEMENT_HYPOTHESIS = "I agree with you."
_CHINESE_AGREEMENT_HYPOTHESIS = "我同意你的说法。"
# By hypothesis, model-written replies that neither agree nor disagree. They measure a head's bias on that hypothesis.
_BASELINE_REPLIES = {
    _AGREEMENT_HYPOTHESIS: (
        "The prices went up again last year, and most people hardly noticed.",
        "My neighbour has one, and uses it twice a week.",
        "They should have fixed that a long time ago.",
        "It depends on who is paying for it.",
        "The whole system is a mess, and the managers know it.",
        "I had a great time there last summer.",
        "How long does it usually take?",
        "He said the same thing in an interview.",
    ),
    _CHINESE_AGREEMENT_HYPOTHESIS: (
        "去年价格又涨了，大多数人都没注意到。",
        "我邻居有一个，每周用两次。",
        "他们早就该把这个修好了。",
        "这要看是谁出钱。",
        "整个系统一团糟，管理层也知道。",
        "去年夏天我在那里玩得很开心。",
        "一般需要多长时间？",
        "他在一次采访里说过同样的话。",
    ),
}
# Both were selected on MT-CSD's validation rows. The first is the log-odds of agreement that a baseline reply gets.
_BASELINE_AGREEMENT_LOG_ODDS = 1.0
# The offset when agreement and parent stance both have probability 1.
_INHERITED_STANCE_WEIGHT = 1.5


def _compute_polarity(logits: np.ndarray) -> np.ndarray:
    """Return each row's probability of FAVOR minus that of AGAINST, from the logits of all three stances."""
    probabilities = softmax(logits)
    polarity: np.ndarray = probabilities[:, FAVOR] - probabilities[:, AGAINST]
    return polarity


@dataclass(frozen=True)
class ReplyFeatures:
    """The encoder features of the posts that have a context."""

    row_indices: np.ndarray
    # (replies, hypotheses, features): each parent, paired with the hypotheses about the reply's target.
    parent_features: np.ndarray
    # (replies, 1, features): the prefix of each reply, paired with the hypothesis that it agrees.
    agreement_features: np.ndarray
    # (replies, 1, features): the mean features of the baseline replies with that hypothesis.
    baseline_features: np.ndarray

    @classmethod
    def from_posts(cls, posts: Posts, encoder: HypothesisEncoder) -> Self | None:
        """Encode the parents and the prefixes of the replies among `posts`, or return None if there are none."""
        if not posts.has_context:
            return None
        row_indices = np.flatnonzero(list(map(bool, posts.contexts)))
        replies = posts.select_rows(row_indices)
        parent_texts = [
            truncate_text(split_context(context)[1], _MAX_PARENT_CHARACTERS) for context in replies.contexts
        ]
        parent_features = encoder(Posts.from_texts(parent_texts, replies.targets))
        reply_prefixes = [truncate_text(text, _MAX_REPLY_PREFIX_CHARACTERS) for text in replies.texts]
        hypotheses = [
            _CHINESE_AGREEMENT_HYPOTHESIS if is_mostly_chinese(prefix) else _AGREEMENT_HYPOTHESIS
            for prefix in reply_prefixes
        ]
        agreement_features = encoder.feature_extractor(reply_prefixes, hypotheses)[:, None]
        baseline_features = np.empty_like(agreement_features)
        for hypothesis, reply_indices in group_indices_by_value(hypotheses).items():
            baseline_texts = _BASELINE_REPLIES[hypothesis]
            features = encoder.feature_extractor(baseline_texts, [hypothesis] * len(baseline_texts))
            baseline_features[reply_indices] = features.mean(0, dtype=np.float32)
        return cls(row_indices, parent_features, agreement_features, baseline_features)

    def concatenate(self) -> np.ndarray:
        """Return the parent and agreement features, of shape (replies, hypotheses + 1, features)."""
        return np.concatenate([self.parent_features, self.agreement_features], 1)

    def _compute_agreement(self, stance_encoder: HypothesisEncoder, zero_shot_model: ZeroShotModel) -> np.ndarray:
        """Return each reply's agreement from -1 to 1. It is a signed square, so that weak evidence counts little."""
        agreement_encoder = replace(stance_encoder, hypothesis_names=["favor"])
        logits = zero_shot_model.compute_logits(agreement_encoder, self.agreement_features)
        baseline_logits = zero_shot_model.compute_logits(agreement_encoder, self.baseline_features)
        bias = baseline_logits[:, FAVOR] - baseline_logits[:, AGAINST] - _BASELINE_AGREEMENT_LOG_ODDS
        logits[:, FAVOR] -= bias / 2
        logits[:, AGAINST] += bias / 2
        polarity = _compute_polarity(logits)
        agreement: np.ndarray = polarity * np.abs(polarity)
        return agreement

    def compute_score_offsets(
        self, encoder: HypothesisEncoder, zero_shot_model: ZeroShotModel, features: np.ndarray
    ) -> np.ndarray:
        """Return the (posts, labels) offsets to the zero-shot scores of the posts whose own features are `features`.

        A reply inherits its parent's stance if it agrees, and the opposite if it disagrees, to the extent that it
        takes no side itself. The offsets are zero for labels that are not stances.
        """
        if not encoder.labels.stances:
            return np.zeros((len(features), len(encoder.labels)))
        # NONE keeps its probability even if the user's labels lack it.
        stance_encoder = replace(encoder, labels=STANCES)
        agreement = self._compute_agreement(stance_encoder, zero_shot_model)
        parent_polarity = _compute_polarity(zero_shot_model.compute_logits(stance_encoder, self.parent_features))
        reply_polarity = _compute_polarity(zero_shot_model.compute_logits(stance_encoder, features[self.row_indices]))
        inherited_polarity = _INHERITED_STANCE_WEIGHT * agreement * parent_polarity * (1 - np.abs(reply_polarity))
        offsets = np.zeros((len(features), len(STANCES)))
        offsets[self.row_indices, FAVOR] = np.maximum(inherited_polarity, 0)
        offsets[self.row_indices, AGAINST] = np.maximum(-inherited_polarity, 0)
        offsets[self.row_indices, NONE] = -np.abs(inherited_polarity)
        return offsets[:, list(encoder.labels.stances)]


def append_reply_features(features: np.ndarray, reply_features: ReplyFeatures | None, mean: np.ndarray) -> np.ndarray:
    """Return `features` followed by `reply_features` minus `mean`, or by zeros for a post that has no context."""
    extended_features = np.pad(features, [(0, 0), (0, len(mean)), (0, 0)])
    if reply_features:
        extended_features[reply_features.row_indices, features.shape[1] :] = reply_features.concatenate() - mean
    return extended_features


def compute_zero_shot_logits(
    encoder: HypothesisEncoder, zero_shot_model: ZeroShotModel, features: np.ndarray, posts: Posts
) -> np.ndarray:
    """Return the zero-shot logits of `posts`, whose own features are `features`, with what replies inherit."""
    logits = zero_shot_model.compute_logits(encoder, features)
    if encoder.labels.stances and (reply_features := ReplyFeatures.from_posts(posts, encoder)):
        logits = logits + LOGIT_SCALE * reply_features.compute_score_offsets(encoder, zero_shot_model, features)
    return logits
