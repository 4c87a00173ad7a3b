"""Repeats a recorded design's draw on the current table, to check the coded posts against it and to weight them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stancelab.errors import StanceError
from stancelab.study.annotation_checks import MISALIGNED_COLUMNS_ADVICE
from stancelab.study.design import ASSUMED_RANDOM_DRAW, Assignment, DrawRecord, SamplingDesign, SamplingFrame
from stancelab.study.grouping import Grouping
from stancelab.study.post_index import MISSING_INDEX, PostIndex, get_text_bits
from stancelab.study.random_sampling import StratifiedRows, hash_target
from stancelab.study.record_linkage import AnnotatedPost
from stancelab.study.representativeness import is_overlap_too_small
from stancelab.study.sample_weights import (
    RejectedSamples,
    WeightedSample,
    describe_population_growth,
    format_target_clause,
)
from stancelab.study.subgroups import iterate_common_subgroups
from stancelab.utils.console import log

# Edits to the table may bring this many new posts into the draw, per drawn post. They count as skipped.
_MAX_EDITED_FRACTION = 0.02


@dataclass(frozen=True)
class _RecordedDraw:
    """A record, and the coded post that carries it."""

    record: DrawRecord
    post: AnnotatedPost


@dataclass(frozen=True)
class _SamplingRound:
    """One sample of the table. Each array has one entry for each distinct post."""

    salt: int
    # Whether the sample represents the post's target.
    is_covered: np.ndarray
    draw_probabilities: np.ndarray
    # The probability that a coder reached the post if it was drawn. Below 1 if coding stopped early.
    reach_probabilities: np.ndarray
    # 1 for a drawn post that a coder reached, 0 for any other, and a fraction where that is not known.
    reached_indicators: np.ndarray
    coded_post_by_index: dict[int, AnnotatedPost]

    def reindex(self, post_indices: np.ndarray, post_count: int) -> "_SamplingRound":
        """Return a subgroup's round for the whole table, in which its posts have `post_indices`."""

        def scatter_values(values: np.ndarray) -> np.ndarray:
            scattered_values = np.zeros(post_count, values.dtype)
            scattered_values[post_indices] = values
            return scattered_values

        return _SamplingRound(
            salt=self.salt,
            is_covered=scatter_values(self.is_covered),
            draw_probabilities=scatter_values(self.draw_probabilities),
            reach_probabilities=scatter_values(self.reach_probabilities),
            reached_indicators=scatter_values(self.reached_indicators),
            coded_post_by_index={int(post_indices[index]): post for index, post in self.coded_post_by_index.items()},
        )


def _compute_reached_mask(assignment: Assignment, draws: Sequence[_RecordedDraw]) -> np.ndarray:
    """Return a mask of the draw indices that a coder reached, given that coders label their posts in order."""
    is_coded = np.zeros(assignment.sample_size, bool)
    # A post that another sample drew too may have been coded for that one.
    is_coded_in_sample = np.zeros(assignment.sample_size, bool)
    for draw in draws:
        is_coded[draw.record.draw_index] |= draw.post.is_coded
        sample_count = len(draw.post.records) + len(draw.post.legacy_records)
        is_coded_in_sample[draw.record.draw_index] |= draw.post.is_coded and sample_count == 1
    if any(draw.post.sampling_method == ASSUMED_RANDOM_DRAW for draw in draws):
        return is_coded

    is_reached = np.zeros(assignment.sample_size, bool)
    coder_numbers = np.array([assignment.get_assigned_coder_number(index) for index in range(assignment.sample_size)])
    for coder_number in np.unique(coder_numbers):
        draw_indices = np.flatnonzero(coder_numbers == coder_number)
        reached_count = np.flatnonzero(is_coded_in_sample[draw_indices]).max(initial=-1) + 1
        while reached_count < len(draw_indices) and is_coded[draw_indices[reached_count]]:
            reached_count += 1
        is_reached[draw_indices[:reached_count]] = True
    return is_reached


class _DesignReplay:
    """One design, applied to the current table."""

    def __init__(self, design: SamplingDesign, draws: Sequence[_RecordedDraw], population: StratifiedRows) -> None:
        self.design = design
        self.draws = draws
        self.population = population
        self.index = population.index
        self.draws_by_frame: dict[SamplingFrame, list[_RecordedDraw]] = defaultdict(list)
        for draw in draws:
            self.draws_by_frame[draw.record.frame].append(draw)

        target_hashes = np.array(list(map(hash_target, self.index.targets)), np.uint64)
        self.target_index_by_frame = {
            frame: self._find_frame_target_index(frame, target_hashes) for frame in self.draws_by_frame
        }
        for frame, target_index in self.target_index_by_frame.items():
            if target_index != MISSING_INDEX:
                target_hashes[target_index] = frame.target_hash
        # For each draw, the index of its post in the table, or MISSING_INDEX.
        self.post_indices = np.array([self._find_post_index(draw) for draw in draws])

        stratum_by_hash = {draw.record.stratum.name_hash: draw.record.stratum for draw in draws}
        strata = [stratum_by_hash.get(name_hash) for name_hash in population.name_hashes.tolist()]
        self.sampling_rates = np.array([stratum.sampling_rate if stratum else 0 for stratum in strata])
        cutoffs = np.array([stratum.sort_key_cutoff if stratum else 0 for stratum in strata])
        is_drawn_unit = (
            population.compute_sort_keys(design.salt, target_hashes) < cutoffs[population.unit_stratum_indices]
        )
        self.is_recorded = np.isin(np.arange(len(self.index.distinct_posts)), self.post_indices)
        # The posts that this design would draw from this table, and that are in no coded file.
        self.is_absent = (np.bincount(population.unit_post_indices, is_drawn_unit) > 0) & ~self.is_recorded
        self.post_target_indices = self.index.target_indices[self.index.distinct_posts.first_row_indices]

    def _find_frame_target_index(self, frame: SamplingFrame, target_hashes: np.ndarray) -> int:
        if len(matching_indices := np.flatnonzero(target_hashes == frame.target_hash)):
            return int(matching_indices[0])
        post = self.draws_by_frame[frame][0].post
        target_index = self.index.find_target_index(post.target)
        if target_index is None and frame.target_hash == hash_target(""):
            raise StanceError(
                f"The sample was drawn without a target, and {self.index.source} has several. "
                "Give the coded file a target column."
            )
        return MISSING_INDEX if target_index is None else target_index

    def _find_post_index(self, draw: _RecordedDraw) -> int:
        target_index = self.target_index_by_frame[draw.record.frame]
        row_indices = self.index.find_row_indices_by_post_hash(draw.record.post_hash, target_index)
        post_hash = self.index.compute_post_hash(draw.post.text, draw.post.context)
        has_other_text = get_text_bits(post_hash) != get_text_bits(draw.record.post_hash)
        if has_other_text and len(self.index.find_row_indices_by_post_hash(post_hash, target_index)):
            raise StanceError(
                f"The coded post {draw.post.text[:40]!r} has another post's record. {MISALIGNED_COLUMNS_ADVICE}"
            )
        return int(self.index.distinct_posts.post_indices[row_indices[0]]) if len(row_indices) else MISSING_INDEX

    def get_rejection_reasons(self) -> dict[SamplingFrame, str | None]:
        """Return, for each frame whose target the table has, why it does not cover that target's rows, or None."""
        index = self.index
        fingerprints = self.population.compute_fingerprints()
        matched_counts = np.bincount(self.post_target_indices, self.is_recorded, len(index.targets)).astype(int)
        absent_counts = np.bincount(self.post_target_indices, self.is_absent, len(index.targets)).astype(int)
        if len({draw.record.draw_index for draw in self.draws}) == self.design.assignment.sample_size:
            # Every stratum has a record then, so a post in any other stratum is new or has been moved.
            is_in_unknown_stratum = (
                self.population.compute_inclusion_probabilities(self.sampling_rates) == 0
            ) & ~self.is_recorded
            absent_counts += np.bincount(self.post_target_indices[is_in_unknown_stratum], minlength=len(index.targets))
        reason_by_frame: dict[SamplingFrame, str | None] = {}
        for frame, target_index in self.target_index_by_frame.items():
            if target_index == MISSING_INDEX:
                continue
            reason_by_frame[frame] = None
            if fingerprints[target_index] == frame.fingerprint:
                continue
            # Of the posts that the design draws from this table, the coded files should hold their usual fraction.
            drawn_count = matched_counts[target_index] + absent_counts[target_index]
            record_count = len({draw.record.draw_index for draw in self.draws_by_frame[frame]})
            if index.row_counts[target_index] > frame.row_count:
                reason_by_frame[frame] = describe_population_growth(index, target_index, frame.row_count)
            elif absent_counts[target_index] <= _MAX_EDITED_FRACTION * frame.sample_size:
                continue
            elif is_overlap_too_small(matched_counts[target_index], frame.sample_size, drawn_count, record_count):
                changed_fields = (
                    f"their texts or their {self.design.stratify!r}" if self.design.stratify else "their texts"
                )
                reason_by_frame[frame] = (
                    f"{index.source} has posts{format_target_clause(index, target_index)} that were not among the "
                    f"{frame.row_count:,} that the sample was drawn from, or {changed_fields} have changed."
                )
        return reason_by_frame

    def build_round(self, frames: Sequence[SamplingFrame]) -> _SamplingRound:
        """Compute each post's probability of having been drawn and reached, for the targets of `frames`."""
        is_covered = np.isin(self.post_target_indices, [self.target_index_by_frame[frame] for frame in frames])
        is_reached_draw = _compute_reached_mask(self.design.assignment, self.draws)
        is_absent_draw = np.ones(len(is_reached_draw), bool)
        is_absent_draw[[draw.record.draw_index for draw in self.draws]] = False
        # An absent post was deleted, or lies beyond where its coder stopped. Which of the two is known only by count.
        # If no draw is absent, such a post was edited in the table.
        reached_indicators = self.is_absent * (is_reached_draw[is_absent_draw].mean() if is_absent_draw.any() else 1.0)
        probabilities = self.population.compute_inclusion_probabilities(self.sampling_rates)
        is_highly_duplicated = self.population.compute_highly_duplicated_mask(self.sampling_rates)
        coded_post_by_index = {}
        for draw, post_index in zip(self.draws, self.post_indices.tolist(), strict=True):
            if post_index != MISSING_INDEX and is_covered[post_index]:
                probabilities[post_index] = draw.record.inclusion_probability
                reached_indicators[post_index] = is_reached_draw[draw.record.draw_index]
                if draw.post.is_coded and (reached_indicators[post_index] or is_highly_duplicated[post_index]):
                    coded_post_by_index[post_index] = draw.post

        is_drawn = (self.is_recorded | self.is_absent) & is_covered
        is_ordinary_draw = is_drawn & ~is_highly_duplicated
        reach_probability = reached_indicators[is_ordinary_draw].mean() if is_ordinary_draw.any() else 1.0
        reached_indicators[is_drawn & is_highly_duplicated] = 1
        return _SamplingRound(
            salt=self.design.salt,
            is_covered=is_covered,
            draw_probabilities=probabilities * is_covered,
            reach_probabilities=np.where(is_highly_duplicated, 1, reach_probability),
            reached_indicators=reached_indicators * is_covered,
            coded_post_by_index=coded_post_by_index,
        )


def _compute_union_probabilities(rounds: Sequence[_SamplingRound]) -> np.ndarray:
    """Return each post's probability of being drawn and reached in at least one round.

    Rounds with different salts are independent. Those with one salt draw nested sets, in independent orders.
    """
    exclusion_probabilities = np.ones(len(rounds[0].reached_indicators))
    for salt in {sample_round.salt for sample_round in rounds}:
        nested_rounds = [sample_round for sample_round in rounds if sample_round.salt == salt]
        thresholds = np.array([sample_round.draw_probabilities for sample_round in nested_rounds])
        unreached_probabilities = 1 - np.array([sample_round.reach_probabilities for sample_round in nested_rounds])
        sort_order = np.argsort(-thresholds, 0)
        # A sort key between two neighbouring thresholds is drawn by every round with a higher threshold.
        threshold_gaps = -np.diff(np.take_along_axis(thresholds, sort_order, 0), axis=0, append=0)
        exclusion_probabilities *= 1 - (
            threshold_gaps * (1 - np.take_along_axis(unreached_probabilities, sort_order, 0).cumprod(0))
        ).sum(0)
    return 1 - exclusion_probabilities


def _build_subgroup_round(
    replay: _DesignReplay, frames: Sequence[SamplingFrame], strata: Grouping | None
) -> _SamplingRound | None:
    """Return the round of frames that cover a subgroup of the table, or None if no such subgroup is found."""
    index = replay.index
    is_in_frames = np.isin(replay.post_target_indices, [replay.target_index_by_frame[frame] for frame in frames])
    for subgroup in iterate_common_subgroups(
        index, index.distinct_posts.first_row_indices[replay.is_recorded & is_in_frames]
    ):
        subgroup_index = index.restrict(subgroup.row_mask)
        subgroup_replay = _DesignReplay(replay.design, replay.draws, StratifiedRows.from_index(subgroup_index, strata))
        reason_by_frame = subgroup_replay.get_rejection_reasons()
        if not any(reason_by_frame[frame] for frame in frames):
            log.info("One sample was drawn from the posts with %s, and counts for those.", subgroup.description)
            post_indices = index.distinct_posts.post_indices[subgroup_index.distinct_posts.first_row_indices]
            return subgroup_replay.build_round(frames).reindex(post_indices, len(index.distinct_posts))
    return None


def _build_rounds(
    replays: Sequence[_DesignReplay], strata: Mapping[str, Grouping], rejected_samples: RejectedSamples
) -> list[_SamplingRound]:
    """Return the rounds that have a coded post. One of a subgroup counts if another covers its whole target."""
    reasons_by_replay = {replay: replay.get_rejection_reasons() for replay in replays}
    rounds = [
        replay.build_round([frame for frame, reason in reason_by_frame.items() if not reason])
        for replay, reason_by_frame in reasons_by_replay.items()
    ]
    covered_target_indices = {
        replays[0].post_target_indices[post_index]
        for sample_round in rounds
        for post_index in sample_round.coded_post_by_index
    }
    for replay, reason_by_frame in reasons_by_replay.items():
        frames = [
            frame
            for frame in reason_by_frame
            if reason_by_frame[frame] and replay.target_index_by_frame[frame] in covered_target_indices
        ]
        if frames and (subgroup_round := _build_subgroup_round(replay, frames, strata.get(replay.design.stratify))):
            rounds.append(subgroup_round)
            reason_by_frame |= dict.fromkeys(frames)
        for frame, reason in reason_by_frame.items():
            if reason:
                rejected_samples.add_sample([draw.post for draw in replay.draws_by_frame[frame]], reason)
    return [sample_round for sample_round in rounds if sample_round.coded_post_by_index]


def weight_recorded_posts(
    posts: Sequence[AnnotatedPost],
    index: PostIndex,
    strata: Mapping[str, Grouping],
    label_count: int,
    rejected_samples: RejectedSamples,
) -> WeightedSample | None:
    """Weight the posts that have a `DrawRecord`, or return None if no coded one is in a sample of this table.

    `strata` has the table's grouping for each design's `stratify`.
    """
    draws_by_design: dict[SamplingDesign, list[_RecordedDraw]] = defaultdict(list)
    for post in posts:
        for record in post.records:
            draws_by_design[record.design].append(_RecordedDraw(record, post))
    replays = [
        _DesignReplay(design, draws, StratifiedRows.from_index(index, strata.get(design.stratify)))
        for design, draws in draws_by_design.items()
    ]
    rounds = _build_rounds(replays, strata, rejected_samples)
    if not rounds:
        return None

    coded_posts_by_index: dict[int, list[AnnotatedPost]] = defaultdict(list)
    for sample_round in rounds:
        for post_index, post in sample_round.coded_post_by_index.items():
            if post not in coded_posts_by_index[post_index]:
                coded_posts_by_index[post_index].append(post)
    inclusion_probabilities = _compute_union_probabilities(rounds)
    missing_weights = np.max([sample_round.reached_indicators for sample_round in rounds], 0) / np.maximum(
        inclusion_probabilities, 1e-300
    )
    # No coded post represents a stratum that has no record, so each of its posts is missing with weight 1.
    is_covered = np.any([sample_round.is_covered for sample_round in rounds], 0)
    missing_weights[is_covered & (inclusion_probabilities == 0)] = 1
    missing_weights[list(coded_posts_by_index)] = 0
    missing_row_indices = index.distinct_posts.find_row_indices(missing_weights > 0)
    row_weights = missing_weights[index.distinct_posts.post_indices[missing_row_indices]]
    return replace(
        WeightedSample.from_inclusion_probabilities(
            index, dict(sorted(coded_posts_by_index.items())), inclusion_probabilities, label_count
        ),
        missing_weight_by_row_index=dict(zip(missing_row_indices.tolist(), row_weights.tolist(), strict=True)),
    )
