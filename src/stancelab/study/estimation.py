"""From a model's probabilities and a coded sample to each group's shares."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stancelab.core.labels import normalize_label
from stancelab.errors import StanceError, format_list
from stancelab.inference.stance_model import StanceModel
from stancelab.study.aggregation import PopulationPredictions, PredictionCollector, PredictRows
from stancelab.study.analysis_options import AnalysisOptions, compute_per_weights
from stancelab.study.coded_sample import CodedSample, build_coded_sample, get_stratify_arguments
from stancelab.study.grouping import GroupCollector, Grouping, find_combinations, require_group_limit, split_by_group
from stancelab.study.post_index import MISSING_INDEX, PostIndex, build_post_index
from stancelab.study.ppi import LabelledSample, Population, ShareEstimate, estimate_shares
from stancelab.study.record_linkage import AnnotationSet, get_sampling_record_key
from stancelab.study.sample_weights import SampleRows
from stancelab.study.subsampling import GroupRows, Subsample
from stancelab.tables.columns import Columns

_IN_SAMPLE_NOTE = (
    "coded posts that may have trained the model and have no out-of-fold prediction, so their groups go without it"
)
_IMBALANCE_NOTE = (
    "coded posts that are spread over the groups unlike a random sample, and so give no share over all groups"
)


@dataclass(frozen=True)
class GroupEstimate:
    """The shares of one target's posts in one group."""

    target: str
    # One for each grouping that was asked for.
    group_names: tuple[str, ...]
    shares: ShareEstimate
    post_count: int
    coded_count: int
    # The distinct posts that have no label.
    uncoded_count: int


@dataclass(frozen=True)
class _Group:
    """The rows of one target's posts in one group."""

    target: str
    group_names: tuple[str, ...]
    row_indices: np.ndarray
    # The analysis weights of those rows.
    weights: np.ndarray
    coded_rows: SampleRows
    # The coded rows, or none if they are no random sample of this group.
    sample_rows: SampleRows

    @cached_property
    def sample(self) -> LabelledSample:
        """`sample_rows`, with indices into `row_indices`."""
        rows = self.sample_rows
        indices = self.row_indices.searchsorted(rows.indices)
        return LabelledSample(indices, rows.labels, rows.expansion_weights, rows.compute_variance_factors())

    def uses_model(self, predictions: PopulationPredictions) -> bool:
        """Return whether the group has coded posts, none of whose labels the model's probabilities have seen."""
        indices = self.sample_rows.indices
        return len(indices) > 0 and not predictions.is_in_sample[indices].any()


@dataclass(frozen=True)
class Comparison:
    """Two groups of one grouping."""

    grouping_index: int
    first_group_name: str
    second_group_name: str

    @classmethod
    def from_argument(cls, names: Sequence[str], groupings: Sequence[Grouping]) -> "Comparison":
        """Find the two groups that --difference names."""
        if isinstance(names, str) or len(names) != 2 or normalize_label(names[0]) == normalize_label(names[1]):
            raise StanceError(f"difference must name two different groups, got {names!r}.")
        matches = []
        for index, grouping in enumerate(groupings):
            name_by_key = {normalize_label(name): name for name in grouping.group_names}
            if all(normalize_label(name) in name_by_key for name in names):
                matches.append(cls(index, *(name_by_key[normalize_label(name)] for name in names)))
        if len(matches) > 1:
            raise StanceError(f"Several --by columns have the groups {format_list(names)}. Keep one of them.")
        if not matches:
            choices = [
                f" {grouping.column.name!r} has {format_list(grouping.group_names, 12)}." for grouping in groupings
            ]
            raise StanceError(f"No --by column has both of the groups {format_list(names)}.{''.join(choices)}")
        return matches[0]


def _assign_groups(index: PostIndex, groupings: Sequence[Grouping]) -> tuple[np.ndarray, np.ndarray]:
    """Return the combinations of a target and one group of each grouping, and each row's index among them."""
    columns = [index.target_indices, *(grouping.group_indices for grouping in groupings)]
    combinations, post_combination_indices = find_combinations([column[index.post_row_indices] for column in columns])
    require_group_limit(len(combinations), index.source)
    row_combination_indices = np.full(len(index.target_indices), MISSING_INDEX, np.int32)
    row_combination_indices[index.post_row_indices] = post_combination_indices
    return combinations, row_combination_indices


def _identifies_by_context(annotation_set: AnnotationSet, columns: Columns) -> bool:
    """Return whether the coded posts tell equal replies to different posts apart, by their records, context or IDs."""
    posts = annotation_set.posts
    if not any(map(get_sampling_record_key, posts)):
        return any(post.context for post in posts) or (
            all(post.id for post in posts) and bool(columns.find_column("id"))
        )
    if not any(post.was_drawn_as_reply for post in posts):
        # A context column that is entirely empty shows that the sample had contexts, but drew no reply.
        return {post.context for post in posts if post.records} == {""}
    if not columns.has_context():
        raise StanceError(
            "The sample was drawn from replies with their context. Pass the same --context-column or "
            "--parent-column as to sample."
        )
    return True


def _create_stratum_collector(columns: Columns, argument: str, date_order: str | None) -> GroupCollector:
    try:
        return GroupCollector.from_argument(columns, argument, date_order)
    except StanceError as error:
        raise StanceError(
            f"The sample was drawn with --stratify {argument}, so that column is needed. {error}"
        ) from error


@dataclass(frozen=True)
class EstimationPlan:
    """The inputs of an estimate that are computed and validated before the model predicts."""

    model: StanceModel
    annotation_set: AnnotationSet
    index: PostIndex
    groupings: list[Grouping]
    options: AnalysisOptions
    sample: CodedSample
    # For each row: its combination of a target and all groupings, and the value of --weight or 1.
    cell_indices: np.ndarray
    row_weights: np.ndarray

    @classmethod
    def from_table(
        cls,
        model: StanceModel,
        annotation_set: AnnotationSet,
        columns: Columns,
        by_collectors: Sequence[GroupCollector],
        options: AnalysisOptions,
        date_order: str | None,
    ) -> "EstimationPlan":
        """Read the table of posts once, and find and weight the coded posts in it."""
        stratum_collectors = {
            argument: _create_stratum_collector(columns, argument, date_order)
            for argument in get_stratify_arguments(annotation_set)
        }
        collectors = [*by_collectors, *stratum_collectors.values(), *options.collectors]
        index = build_post_index(
            columns, collectors, model.match_target, _identifies_by_context(annotation_set, columns)
        )
        groupings = [collector.build_grouping() for collector in by_collectors]
        strata = {argument: collector.build_grouping() for argument, collector in stratum_collectors.items()}
        _, cell_indices = _assign_groups(index, groupings)
        row_weights = (
            options.weight.get_weights(index.post_row_indices) if options.weight else np.ones(len(cell_indices))
        )
        sample = build_coded_sample(annotation_set, index, strata, cell_indices, date_order)
        return cls(model, annotation_set, index, groupings, options, sample, cell_indices, row_weights)

    def iterate_groups(self, grouping_indices: Sequence[int]) -> Iterator[_Group]:
        """Yield each target's groups, by these groupings at once."""
        sample = self.sample.weighted_sample
        cell_counts = self.sample.cell_counts
        per_collector = self.options.per
        groupings = [self.groupings[index] for index in grouping_indices]
        combinations, row_group_indices = _assign_groups(self.index, groupings)
        for (target_index, *group_indices), row_indices, positions in zip(
            combinations.tolist(),
            split_by_group(row_group_indices, len(combinations)),
            split_by_group(row_group_indices[sample.rows.indices], len(combinations)),
            strict=True,
        ):
            names = (grouping.group_names[index] for grouping, index in zip(groupings, group_indices, strict=True))
            is_imbalanced = cell_counts and cell_counts.is_imbalanced(np.unique(self.cell_indices[row_indices]))
            weights = self.row_weights[row_indices]
            if per_collector:
                weights = compute_per_weights(per_collector.cluster_ids[row_indices])
            yield _Group(
                target=self.index.targets[target_index],
                group_names=tuple(names),
                row_indices=row_indices,
                weights=weights,
                coded_rows=sample.rows.take(positions),
                sample_rows=sample.rows.take(positions[:0] if is_imbalanced else positions),
            )

    def build_estimate(self, predict_rows: PredictRows, predict_all: bool) -> "Estimate":
        """Predict every row, or else a subsample, and run the tests of randomness that need the predictions."""
        collector = PredictionCollector(self.model, predict_rows, self.index, self.sample)
        predictions = collector.collect_predictions() if predict_all else self._predict_subsample(collector)
        collector.require_equal_failure_rates()
        self._require_random_predictions(predictions)
        return Estimate(self, predictions)

    def _predict_subsample(self, collector: PredictionCollector) -> PopulationPredictions:
        # Every breakdown that a table or a page may show, so that the subsample does not depend on the output.
        grouping_indices = tuple(range(len(self.groupings)))
        breakdowns = {(), grouping_indices, *((index,) for index in grouping_indices)}
        groups = [group for breakdown in breakdowns for group in self.iterate_groups(breakdown)]
        coded_row_indices = self.sample.weighted_sample.rows.indices
        if check := self.sample.randomness_check:
            coded_row_indices = np.concatenate([coded_row_indices, check.row_indices[check.is_coded]])
        distinct_posts = self.index.distinct_posts
        pilot = Subsample.draw_pilot(
            distinct_posts,
            self.index.random_keys[distinct_posts.first_row_indices],
            coded_row_indices,
            (GroupRows(group.row_indices, group.weights, group.sample) for group in groups),
        )
        predictions = collector.collect_predictions(pilot)
        if predictions.subsample is None:
            return predictions
        # A sample that fails is refused before most of the model's work.
        collector.require_equal_failure_rates()
        self._require_random_predictions(predictions)
        model_groups = (
            GroupRows(group.row_indices, group.weights, group.sample)
            for group in groups
            if group.uses_model(predictions)
        )
        return collector.collect_predictions(pilot.extend_selection(model_groups, predictions.probabilities))

    def _require_random_predictions(self, predictions: PopulationPredictions) -> None:
        check = self.sample.randomness_check
        if check is None:
            return
        if predictions.subsample:
            check = check.restrict_to_subsample(predictions.subsample)
        row_indices = self.sample.weighted_sample.rows.indices
        if not predictions.is_in_sample[row_indices].any():
            check.require_no_prediction_shift(predictions.probabilities, predictions.is_out_of_fold[row_indices].any())
        if not self.sample.is_recorded:
            for target_index, label_counts in self._count_labels_by_target().items():
                check.require_no_label_quota(target_index, label_counts, predictions.probabilities)

    def _count_labels_by_target(self) -> dict[int, np.ndarray]:
        sample = self.sample.weighted_sample
        label_counts_by_target: dict[int, np.ndarray] = {}
        unit_indices, first_positions = np.unique(sample.rows.unit_indices, return_index=True)
        target_indices = self.index.target_indices[sample.rows.indices[first_positions]]
        for unit_index, target_index in zip(unit_indices, target_indices.tolist(), strict=True):
            for post in sample.posts_by_unit[unit_index]:
                label_counts_by_target[target_index] = label_counts_by_target.get(
                    target_index, 0
                ) + post.get_label_distribution(len(self.model.labels))
        return label_counts_by_target


@dataclass(frozen=True)
class Estimate:
    """The shares of a table of posts, for any combination of its groupings."""

    plan: EstimationPlan
    predictions: PopulationPredictions

    @property
    def labels(self) -> tuple[str, ...]:
        """The labels' names."""
        return self.plan.model.labels

    @cached_property
    def overall_groups(self) -> list[GroupEstimate]:
        """Each target's shares."""
        return self.estimate_groups([])

    @cached_property
    def crossed_groups(self) -> list[GroupEstimate]:
        """Each target's shares, broken down by all groupings at once."""
        return self.estimate_groups(range(len(self.plan.groupings))) if self.plan.groupings else self.overall_groups

    @property
    def notes(self) -> Counter[str]:
        """What readers must know about the coded posts: a count for each description."""
        notes = self.plan.sample.notes.copy()
        notes[_IN_SAMPLE_NOTE] = self.count_coded_posts(self.predictions.is_in_sample)
        if self.plan.sample.cell_counts:
            notes[_IMBALANCE_NOTE] = sum(
                group.coded_count for group in self.overall_groups if not group.shares.sample_size
            )
        return +notes

    @property
    def predicted_post_count(self) -> int | None:
        """The number of distinct posts in the subsample, the coded ones included, or None if all were predicted."""
        subsample = self.predictions.subsample
        return int(subsample.is_selected.sum()) if subsample else None

    def count_coded_posts(self, row_mask: np.ndarray) -> int:
        """Return the number of coded posts that label the rows of the table that `row_mask` selects."""
        sample = self.plan.sample.weighted_sample
        return len(sample.find_posts(row_mask[sample.rows.indices]))

    @cached_property
    def _missing_weights(self) -> np.ndarray:
        weight_by_row_index = self.plan.sample.weighted_sample.missing_weight_by_row_index
        weights = np.zeros(len(self.plan.cell_indices))
        weights[list(weight_by_row_index)] = list(weight_by_row_index.values())
        return weights

    def estimate_groups(self, grouping_indices: Sequence[int]) -> list[GroupEstimate]:
        """Return each target's shares, broken down by these groupings at once."""
        plan = self.plan
        groupings = [plan.groupings[index] for index in grouping_indices]
        # Within a group of the cluster column, the estimate is about that one cluster.
        fixed_columns = [grouping.column for grouping in groupings if not grouping.period]
        clusterings = [
            collector.cluster_ids for collector in plan.options.clusterings if collector.column not in fixed_columns
        ]
        post_indices = plan.index.distinct_posts.post_indices
        return [
            GroupEstimate(
                target=group.target,
                group_names=group.group_names,
                shares=self._estimate_shares(group, clusterings),
                post_count=len(group.row_indices),
                coded_count=plan.sample.weighted_sample.count_coded_posts(group.coded_rows),
                uncoded_count=len(
                    np.setdiff1d(post_indices[group.row_indices], post_indices[group.coded_rows.indices])
                ),
            )
            for group in plan.iterate_groups(grouping_indices)
        ]

    def _estimate_shares(self, group: _Group, clusterings: list[np.ndarray]) -> ShareEstimate:
        row_indices = group.row_indices
        sample_rows = group.sample_rows
        population = Population(group.weights, None, [cluster_ids[row_indices] for cluster_ids in clusterings])
        if group.uses_model(self.predictions):
            population = replace(population, probabilities=self.predictions.probabilities[row_indices].astype(float))
            if self.predictions.subsample:
                population = self.predictions.subsample.apply_design(population, row_indices)
        shares = estimate_shares(population, group.sample)
        if not shares.sample_size:
            return shares
        sample_weights = sample_rows.expansion_weights * group.weights[group.sample.indices]
        missing_weight = self._missing_weights[row_indices] @ group.weights
        near_duplicate_weights = (sample_weights * sample_rows.has_near_duplicate_label) @ sample_rows.labels
        unverified_share = (missing_weight * shares.share + near_duplicate_weights) / (
            missing_weight + sample_weights.sum()
        )
        return replace(shares, unverified_share=unverified_share)

    def iterate_pairs(self, comparison: Comparison) -> Iterator[tuple[GroupEstimate, GroupEstimate]]:
        """Yield the two groups' estimates, for each target that has both."""
        groups = self.estimate_groups([comparison.grouping_index])
        group_by_key = {(group.target, *group.group_names): group for group in groups}
        for target in self.plan.index.targets:
            first_group = group_by_key.get((target, comparison.first_group_name))
            second_group = group_by_key.get((target, comparison.second_group_name))
            if first_group and second_group:
                yield first_group, second_group
