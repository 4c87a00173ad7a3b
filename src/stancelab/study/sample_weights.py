"""The coded rows of a table of posts, with the weights that make them represent all its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from stancelab.study.post_index import PostIndex
from stancelab.study.record_linkage import AnnotatedPost


@dataclass(frozen=True)
class SampleRows:
    """Arrays with one entry for each row that has a label, in ascending order of `indices`."""

    # Into the table of posts.
    indices: np.ndarray
    # (rows, labels)
    labels: np.ndarray
    # The number of the table's rows that each represents.
    expansion_weights: np.ndarray
    # A row's variance factor is its independent factor, plus its shared factor for each row of its sampling unit in
    # the same group.
    independent_variance_factors: np.ndarray
    shared_variance_factors: np.ndarray
    # Into `WeightedSample.posts_by_unit`.
    unit_indices: np.ndarray
    # Each row's contribution to the number of coded posts.
    coded_count_contributions: np.ndarray
    # Whether its label is that of a different text, as 0.3.0 gave to near duplicates.
    has_near_duplicate_label: np.ndarray

    def take(self, positions: np.ndarray) -> "SampleRows":
        """Return the entries at `positions`."""
        return SampleRows(*(getattr(self, array_field.name)[positions] for array_field in fields(self)))

    def compute_variance_factors(self) -> np.ndarray:
        """Return the variance factor of each row, for a group that has exactly these rows."""
        _, inverse_indices, row_counts = np.unique(self.unit_indices, return_inverse=True, return_counts=True)
        factors: np.ndarray = (
            self.independent_variance_factors + self.shared_variance_factors * row_counts[inverse_indices]
        )
        return factors


@dataclass(frozen=True)
class WeightedSample:
    """A probability sample of a table of posts."""

    rows: SampleRows
    # For each sampling unit (a set of rows that was drawn as one), the coded posts that gave its label.
    posts_by_unit: list[list[AnnotatedPost]]
    # The expansion weight of each row that belongs to the sample and has no label.
    missing_weight_by_row_index: dict[int, float] = field(default_factory=dict)

    @classmethod
    def from_inclusion_probabilities(
        cls,
        index: PostIndex,
        coded_posts_by_index: Mapping[int, list[AnnotatedPost]],
        inclusion_probabilities: np.ndarray,
        label_count: int,
    ) -> "WeightedSample":
        """Weight every copy of each coded post by Horvitz and Thompson's rule.

        `coded_posts_by_index` and `inclusion_probabilities` are indexed by distinct post.
        """
        post_unit_indices = np.full(len(index.distinct_posts), -1)
        post_unit_indices[list(coded_posts_by_index)] = np.arange(len(coded_posts_by_index))
        row_indices = index.distinct_posts.find_row_indices(post_unit_indices >= 0)
        post_indices = index.distinct_posts.post_indices[row_indices]
        unit_labels = np.array([average_labels(posts, label_count) for posts in coded_posts_by_index.values()])
        sample_rows = SampleRows(
            indices=row_indices,
            labels=unit_labels.reshape(-1, label_count)[post_unit_indices[post_indices]],
            expansion_weights=1 / inclusion_probabilities[post_indices],
            independent_variance_factors=inclusion_probabilities[post_indices],
            shared_variance_factors=1 - inclusion_probabilities[post_indices],
            unit_indices=post_unit_indices[post_indices],
            coded_count_contributions=np.ones(len(row_indices)),
            has_near_duplicate_label=np.zeros(len(row_indices), bool),
        )
        return cls(sample_rows, list(coded_posts_by_index.values()))

    def find_posts(self, row_mask: np.ndarray | slice = slice(None)) -> list[AnnotatedPost]:
        """Return the coded posts that label the selected rows of the sample."""
        unit_indices = np.unique(self.rows.unit_indices[row_mask])
        return list(dict.fromkeys(post for unit_index in unit_indices for post in self.posts_by_unit[unit_index]))

    def count_coded_posts(self, rows: SampleRows) -> int:
        """Return the number of coded posts behind some rows. A post with copies in two groups counts in both."""
        unit_indices, inverse_indices = np.unique(rows.unit_indices, return_inverse=True)
        post_counts = [len(self.posts_by_unit[unit_index]) for unit_index in unit_indices]
        total = np.minimum(np.bincount(inverse_indices, rows.coded_count_contributions), post_counts).sum()
        return max(round(total), 1) if post_counts else 0

    @property
    def missing_fraction(self) -> float:
        """The fraction of the sample's weight that has no label."""
        missing_weight = sum(self.missing_weight_by_row_index.values())
        return float(missing_weight and missing_weight / (missing_weight + self.rows.expansion_weights.sum()))


@dataclass
class RejectedSamples:
    """The samples that were left out, and why."""

    # A sentence for each sample that does not represent the table.
    reasons: list[str] = field(default_factory=list)
    coded_posts: set[AnnotatedPost] = field(default_factory=set)

    def add_sample(self, posts: Sequence[AnnotatedPost], reason: str) -> None:
        """Record that the sample of `posts` was drawn from other posts than the table's."""
        if coded_posts := [post for post in posts if post.is_coded]:
            self.reasons.append(reason)
            self.coded_posts.update(coded_posts)


def format_target_clause(index: PostIndex, target_index: int) -> str:
    """Return " about 'TARGET'" for a message, or "" if the table has one target."""
    return f" about {index.targets[target_index]!r}" if len(index.targets) > 1 else ""


def describe_population_growth(index: PostIndex, target_index: int, sampled_row_count: int) -> str:
    """Return the reason for rejecting a sample of fewer rows than the table has."""
    return (
        f"The sample was drawn from {sampled_row_count:,} posts{format_target_clause(index, target_index)}, "
        f"and {index.source} has {index.row_counts[target_index]:,}."
    )


def average_labels(posts: Sequence[AnnotatedPost], label_count: int) -> np.ndarray:
    """Return the mean of the posts' label distributions."""
    mean: np.ndarray = np.mean([post.get_label_distribution(label_count) for post in posts], 0)
    return mean


def pool_samples(
    first_sample: WeightedSample, second_sample: WeightedSample, target_indices: np.ndarray
) -> WeightedSample:
    """Combine two independent samples. Within each target, each counts in proportion to its number of coded posts.

    A row that is in both takes the first sample's label. `target_indices` has one entry for each row of the table.
    """
    samples = (first_sample, second_sample)
    unit_counts = np.zeros((2, target_indices.max() + 1))
    for sample, sample_counts in zip(samples, unit_counts, strict=True):
        _, positions = np.unique(sample.rows.unit_indices, return_index=True)
        np.add.at(sample_counts, target_indices[sample.rows.indices[positions]], 1)
    fractions = unit_counts / np.maximum(unit_counts.sum(0), 1)

    row_weights = np.zeros(len(target_indices))
    missing_weight_by_row_index: dict[int, float] = {}
    for sample, sample_fractions in zip(samples, fractions, strict=True):
        rows = sample.rows
        row_weights[rows.indices] += sample_fractions[target_indices[rows.indices]] * rows.expansion_weights
        for row_index, weight in sample.missing_weight_by_row_index.items():
            missing_weight_by_row_index[row_index] = (
                missing_weight_by_row_index.get(row_index, 0) + sample_fractions[target_indices[row_index]] * weight
            )

    row_sets = (
        first_sample.rows,
        replace(second_sample.rows, unit_indices=second_sample.rows.unit_indices + len(first_sample.posts_by_unit)),
    )
    concatenated_rows = SampleRows(
        *(
            np.concatenate([getattr(row_set, array_field.name) for row_set in row_sets])
            for array_field in fields(SampleRows)
        )
    )
    row_indices, positions = np.unique(concatenated_rows.indices, return_index=True)
    pooled_rows = replace(concatenated_rows.take(positions), expansion_weights=row_weights[row_indices])
    return WeightedSample(
        pooled_rows, first_sample.posts_by_unit + second_sample.posts_by_unit, missing_weight_by_row_index
    )
