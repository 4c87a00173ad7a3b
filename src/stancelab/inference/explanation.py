"""The effect of removing each word on a post's predicted label: by deletion for any model, or from gradients."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from stancelab.core.posts import Posts, clean_text
from stancelab.core.predictions import Predictions, blend_logits
from stancelab.core.predictor import BasePredictor
from stancelab.inference.model_state import ModelState
from stancelab.text.tokenization import has_han

# The (word, weight) pairs of one post, in text order.
WordWeights = list[tuple[str, float]]

# Each segment costs one prediction, so the segments of a longer post have several words.
_MAX_SEGMENTS = 40
# The number of posts whose feature gradients are in memory at a time.
_ESTIMATION_CHUNK_SIZE = 256
_MAX_TOP_WORDS = 5
# In log-odds. A smaller effect is noise.
_MIN_EFFECT = 0.05
_TOKEN_PATTERN = re.compile(r"\S+\s*")
# Replaces a text that is empty once its only segment is removed.
_PLACEHOLDER_TEXT = "."


def select_top_indices(effects: WordWeights, sign: int) -> list[int]:
    """Return the indices of the distinct words with the largest effects for (`sign` is +1) or against (-1) a label."""
    index_by_word: dict[str, int] = {}
    for index, (word, effect) in sorted(enumerate(effects), key=lambda entry: -sign * entry[1][1]):
        if sign * effect >= _MIN_EFFECT:
            index_by_word.setdefault(word, index)
    return list(index_by_word.values())[:_MAX_TOP_WORDS]


def _split_chinese_words(token: str) -> list[str]:
    """Split a whitespace-delimited `token` into words if it is Chinese. The last word keeps the trailing whitespace."""
    if not has_han(token):
        return [token]
    import rjieba

    stripped_token = token.rstrip()
    *words, last_word = rjieba.cut(stripped_token)
    return [*words, last_word + token[len(stripped_token) :]]


def _split_segments(text: str) -> list[str]:
    """Split `text` into at most `_MAX_SEGMENTS` segments, whose concatenation is `text`."""
    words = []
    for token in _TOKEN_PATTERN.findall(text):
        words += _split_chinese_words(token)
    words_per_segment = math.ceil(len(words) / _MAX_SEGMENTS) or 1
    return ["".join(words[start : start + words_per_segment]) for start in range(0, len(words), words_per_segment)]


def _remove_segment(segments: list[str], index: int) -> str:
    text = "".join(segments[:index] + segments[index + 1 :])
    return text if clean_text(text) else _PLACEHOLDER_TEXT


def _compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    clipped_probabilities = np.clip(probabilities, 1e-9, 1 - 1e-9)
    log_odds: np.ndarray = np.log(clipped_probabilities / (1 - clipped_probabilities))
    return log_odds


def _iterate_deletions(
    function: Callable[[Posts], np.ndarray], posts: Posts, segments_by_post: Sequence[list[str]]
) -> Iterator[np.ndarray]:
    """Yield, for each post, the rows of `function` for its full text and then for the text without each segment."""
    texts = []
    offsets = [0]
    for segments in segments_by_post:
        texts.append("".join(segments))
        texts += [_remove_segment(segments, index) for index in range(len(segments))]
        offsets.append(len(texts))
    repeated_posts = posts.select_rows(np.repeat(np.arange(len(posts)), np.diff(offsets)))
    outputs = function(replace(repeated_posts, texts=texts))
    for start, end in pairwise(offsets):
        yield outputs[start:end]


def _pair_with_words(segments: list[str], effects: np.ndarray) -> WordWeights:
    return list(zip(map(str.strip, segments), np.nan_to_num(effects).tolist(), strict=True))


def compute_word_effects(predict: Callable[[Posts], Predictions], posts: Posts) -> list[WordWeights]:
    """Return, for each word of each post, the log-odds of the predicted label minus its log-odds without that word."""
    if not len(posts):
        return []
    segments_by_post = [_split_segments(clean_text(text)) for text in posts.texts]
    log_odds_by_post = _iterate_deletions(
        lambda variants: _compute_log_odds(predict(variants).probabilities), posts, segments_by_post
    )
    effects_by_post = []
    for segments, log_odds in zip(segments_by_post, log_odds_by_post, strict=True):
        label_log_odds = log_odds[:, log_odds[0].argmax()]
        effects_by_post.append(_pair_with_words(segments, label_log_odds[0] - label_log_odds[1:]))
    return effects_by_post


def _compute_log_odds_gradients(probabilities: np.ndarray) -> np.ndarray:
    """Return the gradient of the most probable label's log-odds with respect to the logits, for each row."""
    is_predicted = np.eye(probabilities.shape[1], dtype=bool)[probabilities.argmax(1)]
    other_probabilities = np.where(is_predicted, 0, probabilities)
    other_sums = other_probabilities.sum(1, keepdims=True)
    gradients: np.ndarray = is_predicted - other_probabilities / other_sums.clip(np.finfo(float).tiny)
    return gradients


def _get_predictor_weights(model: ModelState, posts: Posts) -> np.ndarray:
    """Return the (posts, predictors) weights of the logits, which in a cascade differ between posts."""
    weights = np.tile(np.array(model.weights), (len(posts), 1))
    if model.cascade:
        first_stage_weights = model.cascade.weights
        first_stage = model.predictors[: len(first_stage_weights)]
        logits = np.stack([predictor.compute_logits(posts) for predictor in first_stage])
        probabilities = blend_logits(logits, first_stage_weights, np.isin(model.labels, model.stances))
        is_certain = ~model.cascade.find_uncertain_rows(probabilities)
        weights[is_certain] = np.pad(first_stage_weights, (0, len(model.weights) - len(first_stage)))
    return weights


def _compute_predictor_effects(
    predictor: BasePredictor, posts: Posts, segments_by_post: Sequence[list[str]], logit_gradients: np.ndarray
) -> list[np.ndarray]:
    """Return the effects that `estimate_deletion_effects` specifies, by deletion if `predictor` has no gradients."""
    if predictor.has_gradients:
        return predictor.estimate_deletion_effects(posts, segments_by_post, logit_gradients)
    logits_by_post = _iterate_deletions(
        lambda variants: predictor.compute_logits(variants.clean_texts()), posts, segments_by_post
    )
    rows = zip(logits_by_post, logit_gradients, strict=True)
    return [(logits[0] - logits[1:]) @ gradient for logits, gradient in rows]


def find_estimable_posts(model: ModelState, posts: Posts) -> np.ndarray:
    """Return a mask of the prepared `posts` that `estimate_word_effects` accepts.

    The gradient covers neither a reply's agreement with its parent, nor the weights of a long post's windows.
    """
    if not any(predictor.has_gradients for predictor in model.predictors):
        return np.zeros(len(posts), bool)
    is_estimable = np.array([not context for context in posts.contexts], bool)
    for predictor in model.predictors:
        is_estimable &= ~predictor.find_long_posts(posts)
    return is_estimable


def estimate_word_effects(model: ModelState, posts: Posts, probabilities: np.ndarray) -> list[WordWeights]:
    """Estimate `compute_word_effects` for prepared `posts` without context, which have `probabilities`."""
    if not len(posts):
        return []
    segments_by_post = [_split_segments(text) for text in posts.texts]
    effects_by_post = [np.zeros(len(segments)) for segments in segments_by_post]
    log_odds_gradients = _compute_log_odds_gradients(probabilities)
    for predictor, weights in zip(model.predictors, _get_predictor_weights(model, posts).T, strict=True):
        weighted_indices = np.flatnonzero(weights)
        for start in range(0, len(weighted_indices), _ESTIMATION_CHUNK_SIZE):
            indices = weighted_indices[start : start + _ESTIMATION_CHUNK_SIZE]
            chunk_segments = [segments_by_post[index] for index in indices]
            gradients = weights[indices, None] * log_odds_gradients[indices]
            chunk_effects = _compute_predictor_effects(predictor, posts.select_rows(indices), chunk_segments, gradients)
            for index, effects in zip(indices, chunk_effects, strict=True):
                effects_by_post[index] += effects
    return list(map(_pair_with_words, segments_by_post, effects_by_post))
