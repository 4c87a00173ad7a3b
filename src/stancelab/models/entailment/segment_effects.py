"""Estimates the effect of removing each segment of a post on an encoder model's logits, from the encoder's gradient."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from stancelab.core.posts import Posts
from stancelab.encoders.hypotheses import NLI_LOGITS_SLICE, HypothesisEncoder
from stancelab.encoders.tokenizer import Tokenizer
from stancelab.utils.differentiation import compute_central_difference

# Maps features of shape (post_count, hypothesis_count, feature_count), and their posts, to logits.
Head = Callable[[np.ndarray, Posts], np.ndarray]


def _compute_nli_jacobian(head: Head, features: np.ndarray, post: Posts) -> np.ndarray:
    """Return the (hypothesis_count, 3, label_count) central differences of `head` in one post's NLI logits."""
    logit_count = 3 * len(features)
    directions = np.zeros((logit_count, *features.shape))
    directions[..., NLI_LOGITS_SLICE] = np.eye(logit_count).reshape(logit_count, -1, 3)
    posts = post.select_rows([0] * logit_count)
    derivatives = compute_central_difference(lambda values: head(values, posts), features, directions)
    return derivatives.reshape(len(features), 3, -1)


def _sum_by_segment(segments: list[str], token_effects: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Return the sum of the effects of each segment's tokens."""
    # Counting the tokens of each prefix works with any tokenizer, even one that gives no offsets.
    token_counts = tokenizer.count_tokens([prefix.rstrip() for prefix in accumulate(segments)])
    token_ends = np.maximum.accumulate(token_counts).clip(max=len(token_effects))
    cumulative_effects = np.concatenate([[0], token_effects.cumsum()])
    return np.diff(cumulative_effects[token_ends], prepend=0)


def estimate_deletion_effects(
    encoder: HypothesisEncoder,
    head: Head,
    coefficients_by_target: dict[str, np.ndarray],
    posts: Posts,
    segments_by_post: Sequence[list[str]],
    logit_gradients: np.ndarray,
) -> list[np.ndarray]:
    """Estimate the effects that `BasePredictor.estimate_deletion_effects` specifies.

    Args:
        encoder: The model's encoder.
        head: The model's function of the features. It must be linear in all but the NLI logits.
        coefficients_by_target: Its linear part, of shape (hypothesis_count, feature_count, label_count).
        posts: Prepared posts that have no context, and are read whole.
        segments_by_post: Each post's text, in pieces.
        logit_gradients: Shape (post_count, label_count).
    """
    rows = zip(posts.targets, logit_gradients, strict=True)
    feature_gradients = np.stack([coefficients_by_target[target] @ gradient for target, gradient in rows])
    if encoder.feature_extractor.pooling.has_nli_logits:
        for index, features in enumerate(encoder(posts)):
            jacobian = _compute_nli_jacobian(head, features, posts.select_rows([index]))
            feature_gradients[index, :, NLI_LOGITS_SLICE] = jacobian @ logit_gradients[index]
    tokenizer = encoder.feature_extractor.encoder.tokenizer
    token_effects_by_post = encoder.estimate_token_effects(posts, feature_gradients)
    return [
        _sum_by_segment(segments, token_effects, tokenizer)
        for segments, token_effects in zip(segments_by_post, token_effects_by_post, strict=True)
    ]
