"""Likely label errors: the rows whose labels get the lowest probabilities from a model that was not trained on them."""

from dataclasses import dataclass

import numpy as np

from stancelab.core.predictions import Predictions
from stancelab.report.export import ReportBlock, ReportTable, format_csv, truncate_post
from stancelab.report.model_description import pluralize
from stancelab.report.runs.grouping import RunGroup, Section
from stancelab.tables.read_options import CONTEXT_COLUMN

_MAX_DISPLAYED_CANDIDATES = 100
# Part of the documented file name NAME-doubtful-labels.csv.
_BLOCK_KEY = "doubtful-labels"
_HEADER = ["ID", "Target", "Text", "Label", "Likelier label", "Probability of the label", "Probability of the likelier"]


@dataclass
class LabelErrorCandidate:
    """A labelled row for which the model predicts a different label."""

    id: str
    target: str
    text: str
    context: str
    gold_label: str
    predicted_label: str
    gold_probability: float
    predicted_probability: float

    @property
    def excerpt(self) -> str:
        """The text, truncated for the page."""
        return truncate_post(self.text)

    @property
    def context_excerpt(self) -> str:
        """The context, truncated for the page."""
        return truncate_post(self.context)

    def to_cells(self) -> list[str]:
        """Return the candidate as a CSV row."""
        return [
            self.id,
            self.target,
            self.text,
            self.gold_label,
            self.predicted_label,
            f"{self.gold_probability:.4f}",
            f"{self.predicted_probability:.4f}",
        ]


def find_label_error_candidates(predictions: Predictions) -> list[LabelErrorCandidate]:
    """Return the misclassified rows of held-out `predictions`, in ascending order of gold label probability."""
    posts = predictions.posts
    label_names = predictions.labels.names
    y_pred = predictions.predicted_indices
    gold_probabilities = predictions.probabilities[np.arange(len(posts)), posts.labels]
    predicted_probabilities = predictions.probabilities.max(1)
    return [
        LabelErrorCandidate(
            id=posts.ids[row_index],
            target=posts.targets[row_index],
            text=posts.texts[row_index],
            context=posts.contexts[row_index],
            gold_label=label_names[posts.labels[row_index]],
            predicted_label=label_names[y_pred[row_index]],
            gold_probability=float(gold_probabilities[row_index]),
            predicted_probability=float(predicted_probabilities[row_index]),
        )
        for row_index in np.argsort(gold_probabilities, kind="stable").tolist()
        if y_pred[row_index] != posts.labels[row_index]
    ]


def _select_best_group(section: Section, split: str) -> RunGroup | None:
    """Return the best group among those with the most training rows, or None unless it beats the majority baseline."""
    groups = [group for group in section.groups if group.has_scores(split)]
    if not groups:
        groups = [trial for trials in section.trials_by_search.values() for trial in trials if trial.has_scores(split)]
    if not groups:
        return None

    def get_sort_key(group: RunGroup) -> tuple[int, float]:
        mean_score = float(np.mean([run.get_saved_score(split) for run in group.runs]))
        return group.first_run.count_rows("train"), mean_score

    best_group = max(groups, key=get_sort_key)
    baseline_score = np.mean([run.get_baseline_score(split) or 0 for run in best_group.runs])
    return best_group if best_group.get_mean_score(split) > baseline_score else None


def _average_predictions(group: RunGroup, split: str, section: Section) -> Predictions:
    """Average the probabilities of the seeds that were scored on the same rows as the first seed."""
    # With `data.shots`, each seed samples different rows.
    runs = group.runs if group.first_run.shots is None else [group.first_run]
    seed_predictions = [run.get_predictions(split) for run in runs]
    posts = seed_predictions[0].posts
    probabilities = [
        predictions.probabilities for predictions in seed_predictions if predictions.posts.ids == posts.ids
    ]
    return Predictions(posts, np.mean(probabilities, 0), section.labels)


def build_label_error_blocks(section: Section) -> list[ReportBlock]:
    """Return the block of likely label errors, or no block if the runs have no held-out rows."""
    split = section.reference_run.validation_split
    if not split:
        return []
    title = "Training labels to check" if split == "cv" else "Dev labels to check"
    group = _select_best_group(section, split)
    if not group:
        note = "No model here beats the majority baseline on held-out rows, so none can detect label errors."
        return [ReportBlock(_BLOCK_KEY, title, "label_errors", {"candidates": [], "note": note})]
    predictions = _average_predictions(group, split, section)
    candidates = find_label_error_candidates(predictions)
    note = (
        f"On held-out rows, {group.name} disagrees with {len(candidates):,} of "
        f"{pluralize(len(predictions.posts), 'label')}. "
        "The least probable come first. Each is a wrong label or a hard post, so read it before you change it."
    )
    if len(candidates) > _MAX_DISPLAYED_CANDIDATES:
        note += f" The page has the first {_MAX_DISPLAYED_CANDIDATES}, and the CSV file has them all."
    if split == "dev":
        note += " To check the training labels, train without a dev set."
    header = _HEADER
    rows = [candidate.to_cells() for candidate in candidates]
    if predictions.posts.has_context:
        header = [*header, CONTEXT_COLUMN.capitalize()]
        rows = [[*cells, candidate.context] for cells, candidate in zip(rows, candidates, strict=True)]
    table = ReportTable(_BLOCK_KEY, title, header, rows)
    content = {"candidates": candidates[:_MAX_DISPLAYED_CANDIDATES], "note": note}
    return [ReportBlock(_BLOCK_KEY, title, "label_errors", content, {".csv": format_csv(table)})]
