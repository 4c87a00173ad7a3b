"""Each model's misclassified posts, for the page's script to filter and search, and attention heat maps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stancelab.core.posts import group_indices_by_value
from stancelab.core.predictions import Predictions
from stancelab.errors import StanceError
from stancelab.evaluation.metrics import MAX_DISPLAYED_TARGETS, compute_confusion_matrix
from stancelab.report.export import ReportBlock, truncate_post
from stancelab.report.runs.grouping import RunGroup, Section
from stancelab.utils.console import log

_MAX_HEAT_MAPS = 10
_MAX_MODELS_PER_HEAT_MAP = 4
_MAX_MISTAKES_PER_MODEL = 2000
# Full opacity needs at least this multiple of the uniform weight, so that uniform attention is pale.
_FULL_OPACITY_WEIGHT_RATIO = 3
_SPLIT_PHRASES = {"test": "on the test set", "dev": "on the dev set", "cv": "in cross-validation"}

# Each token, its attention weight in percent, and its background opacity from 0 to 1.
HighlightedTokens = list[tuple[str, int, float]]


def _highlight_tokens(weighted_tokens: Sequence[tuple[str, float]]) -> HighlightedTokens:
    weights = [weight for _, weight in weighted_tokens]
    full_opacity_weight = min(max([_FULL_OPACITY_WEIGHT_RATIO / max(1, len(weights)), *weights]), 1)
    return [(token, round(100 * weight), round(weight / full_opacity_weight, 2)) for token, weight in weighted_tokens]


def _select_heat_map_indices(predictions: Predictions) -> list[int]:
    """Return the row index of the most confident correct prediction for each target and polar label."""
    y_true = predictions.posts.labels
    confidence = predictions.probabilities.max(1)
    is_correct = predictions.predicted_indices == y_true
    row_indices = []
    for target_row_indices in group_indices_by_value(predictions.posts.targets).values():
        for label_index in predictions.labels.polar_label_indices:
            correct_indices = target_row_indices[
                is_correct[target_row_indices] & (y_true[target_row_indices] == label_index)
            ]
            if len(correct_indices):
                row_indices.append(int(correct_indices[confidence[correct_indices].argmax()]))
    return row_indices[:_MAX_HEAT_MAPS]


@dataclass
class _HeatMap:
    """One post's attention weights under several models."""

    target: str
    gold_label: str
    tokens_by_model: dict[str, HighlightedTokens] = field(default_factory=dict)


@dataclass
class _AttentionCollector:
    """A collector of attention weights that loads each group's model once, for both its mistakes and the heat maps."""

    section: Section
    trusted_modules: Sequence[str]
    heat_map_by_row_index: dict[int, _HeatMap] = field(default_factory=dict)
    error_messages: list[str] = field(default_factory=list)

    def highlight_rows(self, group: RunGroup, row_indices: list[int]) -> dict[int, HighlightedTokens]:
        """Return the highlighted tokens by row index, and add the group's model to the heat maps.

        The result is empty if the model has no attention or cannot be loaded.
        """
        run = group.first_run
        # A run with `evaluation` has no single model.
        if run.evaluation or not any(member.has_attention for member in run.metrics.members):
            return {}
        # Imported here because the rest of the report does not need torch.
        from stancelab.inference.stance_model import StanceModel

        predictions = run.get_predictions(self.section.split)
        heat_map_indices = self._get_heat_map_indices(predictions)
        all_indices = [*heat_map_indices, *row_indices]
        posts = predictions.posts.select_rows(all_indices)
        try:
            model = StanceModel.load(run.directory, trust=self.trusted_modules)
            attention_weights = (
                model.compute_attention(replace(posts, texts=list(map(truncate_post, posts.texts)))) or []
            )
        except StanceError as error:
            message = f"No heat maps for {group.name}. {error}"
            self.error_messages.append(message)
            log.warning("%s", message)
            return {}
        tokens_by_row_index = dict(zip(all_indices, map(_highlight_tokens, attention_weights), strict=False))
        for row_index in heat_map_indices:
            if row_index not in tokens_by_row_index:
                continue
            target = predictions.posts.targets[row_index]
            gold_label = self.section.labels.names[predictions.posts.labels[row_index]]
            heat_map = self.heat_map_by_row_index.setdefault(row_index, _HeatMap(target, gold_label))
            if len(heat_map.tokens_by_model) < _MAX_MODELS_PER_HEAT_MAP:
                heat_map.tokens_by_model[group.name] = tokens_by_row_index[row_index]
        return tokens_by_row_index

    def _get_heat_map_indices(self, predictions: Predictions) -> list[int]:
        if not self.heat_map_by_row_index:
            return _select_heat_map_indices(predictions)
        # A row index identifies the same post for all models only if their rows are paired.
        return list(self.heat_map_by_row_index) if self.section.has_paired_rows else []

    def build_blocks(self) -> list[ReportBlock]:
        """Return the attention block, or no block if there is neither a heat map nor an error to display."""
        notes = list(self.error_messages)
        heat_maps = list(self.heat_map_by_row_index.values())
        if heat_maps:
            best_model_name = next(iter(heat_maps[0].tokens_by_model))
            note = f"The most confident correct predictions of {best_model_name}."
            note += " Under each word is its attention weight, in percent."
            if self.section.split == "cv":
                note += " With no test set, the weights come from the final model, which was trained on these posts."
            notes.insert(0, note)
        if not notes:
            return []
        return [ReportBlock("attention", "Attention", "attention", {"heat_maps": heat_maps, "notes": notes})]


def _collect_mistakes(
    group: RunGroup, collector: _AttentionCollector, targets: list[str], index_by_post: dict[tuple[str, ...], int]
) -> dict[str, Any]:
    """Return one model's entry in the JSON that browser.js reads.

    Each misclassified (target, text, context) triple is added to `index_by_post`, so that the page stores it only once.
    """
    predictions = group.first_run.get_predictions(collector.section.split)
    posts = predictions.posts
    y_pred = predictions.predicted_indices
    confidence = predictions.probabilities.max(1)
    mistake_indices = np.flatnonzero(posts.labels != y_pred)
    confidence_order = np.argsort(-confidence[mistake_indices], kind="stable")
    displayed_indices = mistake_indices[confidence_order][:_MAX_MISTAKES_PER_MODEL].tolist()
    tokens_by_row_index = collector.highlight_rows(group, displayed_indices)
    mistakes = []
    for row_index in displayed_indices:
        post_key = (
            posts.targets[row_index],
            truncate_post(posts.texts[row_index]),
            truncate_post(posts.contexts[row_index]),
        )
        mistakes.append(
            {
                "postIndex": index_by_post.setdefault(post_key, len(index_by_post)),
                "gold": int(posts.labels[row_index]),
                "predicted": int(y_pred[row_index]),
                "confidence": round(100 * float(confidence[row_index])),
                "tokens": tokens_by_row_index.get(row_index),
            }
        )

    # The pooled confusion matrix comes first, followed by one for each target.
    confusion_matrices = [compute_confusion_matrix(posts.labels, y_pred, predictions.labels).tolist()]
    row_targets = np.array(posts.targets, object)
    for target in targets:
        target_mask = row_targets == target
        confusion_matrices.append(
            compute_confusion_matrix(posts.labels[target_mask], y_pred[target_mask], predictions.labels).tolist()
        )
    return {
        "name": group.name,
        "seed": group.first_run.seed,
        "mistakeCount": len(mistake_indices),
        "mistakes": mistakes,
        "matrices": confusion_matrices,
    }


def build_error_analysis_blocks(section: Section, trusted_modules: Sequence[str]) -> list[ReportBlock]:
    """Return the attention block and the mistakes block. `trusted_modules` may be imported to load custom nets."""
    # Under `cross_target`, a post has several predictions.
    if not section.ranked_groups or section.evaluation == "cross_target":
        return []
    targets = list(section.ranked_groups[0].first_run.get_scores(section.split)["by_target"])
    if len(targets) > MAX_DISPLAYED_TARGETS:
        targets = []
    collector = _AttentionCollector(section, trusted_modules)
    index_by_post: dict[tuple[str, ...], int] = {}
    models = [_collect_mistakes(group, collector, targets, index_by_post) for group in section.ranked_groups]
    content = {
        "models": models,
        "posts": [{"target": target, "text": text, "context": context} for target, text, context in index_by_post],
        "labels": section.labels.names,
        "targets": targets,
    }
    mistakes_block = ReportBlock("mistakes", f"Mistakes {_SPLIT_PHRASES[section.split]}", "mistakes", content)
    return [*collector.build_blocks(), mistakes_block]
