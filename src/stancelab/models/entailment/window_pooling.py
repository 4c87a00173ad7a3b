"""Encodes a long post in windows of sentences, and pools their features so that a passage about the target decides.

The pooled features are a weighted mean of the windows that take a clear stance, and of an excerpt that is encoded whole
and carries the post's overall tone. Training and prediction therefore see one row of features for each post.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, pairwise

import numpy as np

from stancelab.core.labels import LabelSet
from stancelab.core.posts import Posts
from stancelab.core.predictions import softmax
from stancelab.encoders.hypotheses import HypothesisEncoder
from stancelab.encoders.tokenizer import Tokenizer
from stancelab.models.entailment.zero_shot import ZeroShotModel
from stancelab.text.windows import compute_mention_scores, split_windows

# Changing a constant in this module changes the predictions of saved models, and so the saved format.

# A post of up to this many tokens is encoded whole.
_MAX_WHOLE_POST_TOKENS = 256
_WINDOW_TOKENS = 64
_MAX_EXCERPT_TOKENS = 480
# The tokens left beside an excerpt for the special tokens, and for the spaces that join its windows.
_RESERVED_TOKENS = 16
# The tokens left for the hypothesis, in an encoder whose maximum length is below that of a whole post.
_HYPOTHESIS_TOKENS = 32
# The stance score, in logits, at which one window weighs about as much as the rest of its post.
_DECISIVE_STANCE_SCORE = 4.0
# The score, in logits, that a window gains by mentioning the whole target.
_MENTION_BONUS = 2.0
_INVERSE_TEMPERATURE = 3.0
# The weight that a window with a clear stance approaches, relative to the rest of its post.
_MAX_STANCE_WEIGHT = 10.0
# The total prior weight of a post's windows, relative to the prior weight that one mention of the target adds.
_UNIFORM_PRIOR_WEIGHT = 0.1
# The number of windows whose features are in memory at a time. A chunk may exceed it by one post's windows.
_WINDOW_CHUNK_SIZE = 8192


@dataclass(frozen=True)
class EncodedWindows:
    """The windows of one post, with their features and pooling weights."""

    # One row for each window, with the post's target. It has no context, since only the whole post is a reply.
    posts: Posts
    # Shape (window_count, hypothesis_count, feature_count).
    features: np.ndarray
    # Shape (window_count,), from `compute_mention_weights`.
    mention_weights: np.ndarray
    # Shape (window_count,), from `compute_stance_weights`.
    stance_weights: np.ndarray

    def pool_features(self, excerpt_features: np.ndarray | None) -> np.ndarray:
        """Return the post's features, of shape (hypothesis_count, feature_count).

        The excerpt has the weight 1. Without `excerpt_features`, the windows' mean by `mention_weights` replaces it.
        """
        if excerpt_features is None:
            excerpt_features = np.einsum("w,whf->hf", self.mention_weights, self.features)
        feature_sums = excerpt_features + np.einsum("w,whf->hf", self.stance_weights, self.features)
        pooled_features: np.ndarray = feature_sums / (1 + self.stance_weights.sum())
        return pooled_features.astype(self.features.dtype)


def compute_stance_scores(logits: np.ndarray, labels: LabelSet) -> np.ndarray:
    """Return how much more each window takes a stance than the post's median window does, in logits.

    `logits` has shape (window_count, label_count). The scores do not depend on a head's bias for the no-stance label.
    Without such a label, a window's lowest logit takes its place.
    """
    baseline_logits = logits[:, labels.no_stance_mask] if any(labels.no_stance_mask) else logits
    margins = logits[:, labels.polar_label_indices].max(1) - baseline_logits.min(1)
    scores: np.ndarray = margins - np.median(margins)
    return scores


def compute_mention_weights(mention_scores: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1, about equal over the windows that mention the target, or over all if none does."""
    # A surname alone, or one word of a claim, counts as most of a mention.
    weights: np.ndarray = np.sqrt(mention_scores) + _UNIFORM_PRIOR_WEIGHT / len(mention_scores)
    weights /= weights.sum()
    return weights


def compute_stance_weights(mention_scores: np.ndarray, stance_scores: np.ndarray) -> np.ndarray:
    """Return a logistic function of each window's stance score, from 0 to `_MAX_STANCE_WEIGHT`.

    One clear stance therefore outweighs any number of neutral windows, and several clear stances count about equally.
    """
    excess_scores = stance_scores + _MENTION_BONUS * np.sqrt(mention_scores) - _DECISIVE_STANCE_SCORE
    # The lower bound only prevents an overflow.
    weights: np.ndarray = 1 / (np.exp(-_INVERSE_TEMPERATURE * excess_scores.clip(-100)) + 1 / _MAX_STANCE_WEIGHT)
    return weights


def build_excerpt(windows: list[str], target: str, hypothesis_token_count: int, tokenizer: Tokenizer) -> str:
    """Join as many `windows` as fit beside a hypothesis, in their order. Those that mention `target` have priority."""
    max_tokens = min(_MAX_EXCERPT_TOKENS, tokenizer.info.max_length - hypothesis_token_count - _RESERVED_TOKENS)
    lacks_mention = np.array(compute_mention_scores(target, windows)) == 0
    ranked_indices = np.argsort(lacks_mention, kind="stable")
    cumulative_token_counts = np.take(tokenizer.count_tokens(windows), ranked_indices).cumsum()
    window_count = max(1, int((cumulative_token_counts <= max_tokens).sum()))
    return " ".join(windows[index] for index in sorted(ranked_indices[:window_count]))


def split_long_text(text: str, tokenizer: Tokenizer) -> list[str]:
    """Return the windows of `text`, or `[text]` if it is short enough to be encoded whole."""
    max_length = tokenizer.info.max_length
    max_tokens = min(_MAX_WHOLE_POST_TOKENS, max(max_length - _HYPOTHESIS_TOKENS, max_length // 2))
    # Comparing the character count first saves tokenizing a short post twice.
    if len(text) <= max_tokens or tokenizer.count_tokens([text])[0] <= max_tokens:
        return [text]
    return split_windows(text, tokenizer.count_tokens, min(_WINDOW_TOKENS, max_tokens // 2))


@dataclass(frozen=True)
class WindowPooler:
    """A function from posts of any length to one row of features each."""

    hypothesis_encoder: HypothesisEncoder
    # It scores the windows. Without it, there is no excerpt, and all windows are weighted by their mentions.
    zero_shot_model: ZeroShotModel | None

    def __call__(self, posts: Posts) -> np.ndarray:
        """Return features of shape (post_count, hypothesis_count, feature_count)."""
        windows_by_post = self.split_posts(posts)
        is_long = [len(windows) > 1 for windows in windows_by_post]
        if not any(is_long):
            return self.hypothesis_encoder(posts)
        if self.zero_shot_model is None:
            return np.stack([windows.pool_features(None) for windows in self.encode_windows(posts, windows_by_post)])
        tokenizer = self.hypothesis_encoder.feature_extractor.encoder.tokenizer
        long_row_indices = np.flatnonzero(is_long)
        long_posts = posts.select_rows(long_row_indices)
        texts = list(posts.texts)
        hypothesis_token_counts = self.hypothesis_encoder.count_hypothesis_tokens(long_posts)
        for row_index, target, token_count in zip(
            long_row_indices, long_posts.targets, hypothesis_token_counts, strict=True
        ):
            texts[row_index] = build_excerpt(windows_by_post[row_index], target, token_count, tokenizer)
        features = self.hypothesis_encoder(Posts.from_texts(texts, posts.targets))
        encoded_posts = self.encode_windows(long_posts, list(compress(windows_by_post, is_long)))
        for row_index, windows in zip(long_row_indices, encoded_posts, strict=True):
            features[row_index] = windows.pool_features(features[row_index])
        return features

    def split_posts(self, posts: Posts) -> list[list[str]]:
        """Return the windows of each post. A short post has one, as does any post of a model that truncates."""
        if not self.hypothesis_encoder.uses_windows:
            return [[text] for text in posts.texts]
        tokenizer = self.hypothesis_encoder.feature_extractor.encoder.tokenizer
        return [split_long_text(text, tokenizer) for text in posts.texts]

    def encode_windows(self, posts: Posts, windows_by_post: list[list[str]]) -> Iterator[EncodedWindows]:
        """Yield the encoded windows of each post, in order. `windows_by_post` is from `split_posts`."""
        window_counts = np.array([len(windows) for windows in windows_by_post])
        chunk_indices = window_counts.cumsum() // _WINDOW_CHUNK_SIZE
        for chunk_index in np.unique(chunk_indices):
            row_indices = np.flatnonzero(chunk_indices == chunk_index)
            texts = [window for row_index in row_indices for window in windows_by_post[row_index]]
            targets = [posts.targets[row_index] for row_index in row_indices.repeat(window_counts[row_indices])]
            window_posts = Posts.from_texts(texts, targets)
            features = self.hypothesis_encoder(window_posts)
            for start, end in pairwise([0, *window_counts[row_indices].cumsum().tolist()]):
                yield self._weight_windows(window_posts[start:end], features[start:end])

    def _weight_windows(self, window_posts: Posts, features: np.ndarray) -> EncodedWindows:
        mention_scores = np.array(compute_mention_scores(window_posts.targets[0], window_posts.texts))
        stance_weights = np.zeros(len(window_posts))
        if self.zero_shot_model:
            logits = self.zero_shot_model.compute_logits(self.hypothesis_encoder, features)
            stance_scores = compute_stance_scores(logits, self.hypothesis_encoder.labels)
            stance_weights = compute_stance_weights(mention_scores, stance_scores)
        return EncodedWindows(window_posts, features, compute_mention_weights(mention_scores), stance_weights)


def select_evidence(windows: EncodedWindows, logits: np.ndarray, label_index: int, labels: LabelSet) -> str:
    """Return the window that contributes most to the label `label_index`, given the windows' `logits`.

    For the no-stance label, only a window that mentions the target is evidence, so the result may be "".
    """
    contributions = (windows.mention_weights + windows.stance_weights) * softmax(logits)[:, label_index]
    if labels.no_stance_mask[label_index]:
        contributions *= np.array(compute_mention_scores(windows.posts.targets[0], windows.posts.texts)) > 0
    return windows.posts.texts[int(contributions.argmax())] if contributions.any() else ""
