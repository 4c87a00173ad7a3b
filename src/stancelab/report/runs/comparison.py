"""The comparison of a section's models on one score, with paired tests and Holm's correction."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from stancelab.evaluation.bootstrap import SIGNIFICANCE_LEVEL, adjust_p_values, compute_p_value
from stancelab.report.runs.grouping import RunGroup, Section
from stancelab.report.runs.resampling import resample_scores


@dataclass(frozen=True)
class Comparison:
    """One score of each model of a section."""

    # Each model's score with each of its seeds.
    seed_scores: dict[RunGroup, np.ndarray]
    # For each pair of models, corrected for all pairs. It is empty if the models were scored on different rows.
    adjusted_p_values: dict[frozenset[RunGroup], float]

    @property
    def best_group(self) -> RunGroup:
        """The model with the highest mean score."""
        return max(self.seed_scores, key=lambda group: self.seed_scores[group].mean())

    def is_significantly_worse(self, group: RunGroup) -> bool:
        """Return whether `group` differs from the best model. The correction for all pairs covers that choice."""
        return self.adjusted_p_values.get(frozenset((group, self.best_group)), 1) < SIGNIFICANCE_LEVEL


def _compute_pairwise_p_values(bootstrap_scores: dict[RunGroup, np.ndarray]) -> dict[frozenset[RunGroup], float]:
    pairs = list(combinations(bootstrap_scores, 2))
    p_values = [compute_p_value(bootstrap_scores[first] - bootstrap_scores[second]) for first, second in pairs]
    return dict(zip(map(frozenset, pairs), adjust_p_values(p_values).tolist(), strict=True))


def compare_pooled_scores(section: Section) -> Comparison:
    """Compare the section's models on their pooled scores."""
    seed_scores = {group: group.get_seed_scores(section.split) for group in section.ranked_groups}
    return Comparison(seed_scores, _compute_pairwise_p_values(section.bootstrap_scores))


def compare_target_means(section: Section, targets: Sequence[str]) -> Comparison:
    """Compare the section's models on the mean of their scores on `targets`."""
    groups = section.ranked_groups
    seed_scores = {
        group: np.mean([group.get_seed_scores(section.split, "by_target", target) for target in targets], 0)
        for group in groups
    }
    if len(groups) < 2 or not section.has_paired_rows:
        return Comparison(seed_scores, {})
    bootstrap_scores = resample_scores([group.runs for group in groups], section.split, targets)
    return Comparison(seed_scores, _compute_pairwise_p_values(dict(zip(groups, bootstrap_scores, strict=True))))
