"""Order sampling of distinct posts, with equal allocation to strata.

Each post has a pseudo-random sort key that depends only on the design's salt and on the post itself, and the sample is
the posts with the smallest keys. A post with m copies has the smallest of m uniform keys, so the sample is what drawing
rows and dropping repeats would give. Since the keys can be computed again for any table, `estimate` can tell exactly
which of its posts a sample should hold.
"""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from stancelab.core.labels import normalize_label
from stancelab.core.posts import normalize_target
from stancelab.errors import StanceError
from stancelab.study.design import Assignment, DrawRecord, SamplingDesign, SamplingFrame, Stratum
from stancelab.study.grouping import Grouping
from stancelab.study.post_index import DistinctPosts, PostIndex, convert_to_uniform, hash_string, mix_hashes
from stancelab.tables.read_options import normalize_header

# A post whose copies were expected to be drawn this often counts for so many rows that a sample is not valid without
# its label. Such posts come first in each workbook.
HIGH_DUPLICATION_DRAW_COUNT = 2
_MIN_POSTS_PER_STRATUM = 2
_NAME_HASH_BYTES = 4
_FINGERPRINT_MASK = 2**48 - 1


def hash_target(target: str) -> int:
    """Return the hash by which a record names its target."""
    return hash_string(normalize_target(target), _NAME_HASH_BYTES)


@dataclass(frozen=True)
class StratifiedRows:
    """The rows of a table, each in a stratum."""

    index: PostIndex
    # For each stratum.
    name_hashes: np.ndarray
    # For each row.
    stratum_indices: np.ndarray
    # A hash of each row's post and stratum.
    row_hashes: np.ndarray
    # The sampling units: the copies of one post within one stratum.
    sampling_units: DistinctPosts

    @classmethod
    def from_index(cls, index: PostIndex, grouping: Grouping | None) -> "StratifiedRows":
        """Stratify by `grouping`, or put all rows into one stratum for None."""
        if grouping is None:
            name_hashes = np.zeros(1, np.uint64)
            stratum_indices = np.zeros(len(index.post_hashes), np.int32)
        else:
            hashes = [hash_string(normalize_label(name), _NAME_HASH_BYTES) for name in grouping.group_names]
            name_hashes = np.array(hashes, np.uint64)
            stratum_indices = grouping.group_indices
        row_hashes = mix_hashes(index.post_hashes, name_hashes[stratum_indices])
        sampling_units = (
            index.distinct_posts if grouping is None else DistinctPosts.from_hashes(row_hashes, index.target_indices)
        )
        return cls(index, name_hashes, stratum_indices, row_hashes, sampling_units)

    @property
    def unit_stratum_indices(self) -> np.ndarray:
        """Each unit's stratum index."""
        return self.stratum_indices[self.sampling_units.first_row_indices]

    @property
    def unit_post_indices(self) -> np.ndarray:
        """Each unit's index among the distinct posts."""
        return self.index.distinct_posts.post_indices[self.sampling_units.first_row_indices]

    def compute_fingerprints(self) -> list[int]:
        """Return a hash of each target's rows that does not depend on their order."""
        row_indices = self.index.post_row_indices
        sums = np.zeros(len(self.index.targets), np.uint64)
        np.add.at(sums, self.index.target_indices[row_indices], self.row_hashes[row_indices])
        return [total & _FINGERPRINT_MASK for total in sums.tolist()]

    def compute_sort_keys(self, salt: int, target_hashes: np.ndarray) -> np.ndarray:
        """Return each unit's sort key, from 0 to 1. `target_hashes` has each target's hash at the time of the draw."""
        row_indices = self.sampling_units.first_row_indices
        salts = mix_hashes(target_hashes, salt)[self.index.target_indices[row_indices]]
        uniform_keys = convert_to_uniform(mix_hashes(self.row_hashes[row_indices], salts))
        sort_keys: np.ndarray = -np.expm1(np.log1p(-uniform_keys) / self.sampling_units.copy_counts)
        return sort_keys

    def compute_inclusion_probabilities(self, sampling_rates: np.ndarray) -> np.ndarray:
        """Return, for each distinct post, the probability that a row of it is drawn at these rates by stratum."""
        exclusion_probabilities = np.ones(len(self.index.distinct_posts))
        np.multiply.at(
            exclusion_probabilities,
            self.unit_post_indices,
            (1 - sampling_rates[self.unit_stratum_indices]) ** self.sampling_units.copy_counts,
        )
        return 1 - exclusion_probabilities

    def compute_highly_duplicated_mask(self, sampling_rates: np.ndarray) -> np.ndarray:
        """Return a mask of the distinct posts with at least HIGH_DUPLICATION_DRAW_COUNT expected draws."""
        expected_draw_counts = np.bincount(
            self.unit_post_indices, sampling_rates[self.unit_stratum_indices] * self.sampling_units.copy_counts
        )
        return expected_draw_counts >= HIGH_DUPLICATION_DRAW_COUNT


def solve_sampling_rate(copy_counts: np.ndarray, sample_size: int) -> float:
    """Return the rate of rows at which `sample_size` of the posts with these copy counts are expected to be drawn."""
    if sample_size >= len(copy_counts):
        return 1.0
    distinct_copy_counts, post_counts = np.unique(copy_counts, return_counts=True)
    lower_bound = 0.0
    upper_bound = sample_size / len(copy_counts)
    # Bisection. Importing scipy.optimize would add a third to the start-up time of `sample`.
    for _ in range(60):
        midpoint = (lower_bound + upper_bound) / 2
        if post_counts @ (1 - (1 - midpoint) ** distinct_copy_counts) < sample_size:
            lower_bound = midpoint
        else:
            upper_bound = midpoint
    return upper_bound


@dataclass(frozen=True)
class RandomSample:
    """The drawn posts, in the order in which coders get them."""

    design: SamplingDesign
    # The index of one row of each post.
    row_indices: np.ndarray
    records: list[DrawRecord]


def _draw_round_robin(
    queues: list[np.ndarray], unit_post_indices: np.ndarray, sample_size: int
) -> tuple[list[int], list[int]]:
    """Let each stratum in turn take units from its queue up to its next new post.

    Returns the unit through which each post was drawn, and how many units each stratum took.
    """
    unit_index_by_post_index: dict[int, int] = {}
    consumed_counts = [0] * len(queues)
    pending_strata = deque(range(len(queues)))
    while pending_strata and len(unit_index_by_post_index) < sample_size:
        stratum_index = pending_strata.popleft()
        for unit_index in queues[stratum_index][consumed_counts[stratum_index] :]:
            consumed_counts[stratum_index] += 1
            if unit_post_indices[unit_index] not in unit_index_by_post_index:
                unit_index_by_post_index[int(unit_post_indices[unit_index])] = int(unit_index)
                pending_strata.append(stratum_index)
                break
    return list(unit_index_by_post_index.values()), consumed_counts


def _round_for_record(value: float) -> float:
    return float(f"{value:.10g}")


def _build_stratum(name_hash: int, sort_keys: np.ndarray, copy_counts: np.ndarray, consumed_count: int) -> Stratum:
    """Return a stratum's record, from arrays of its units in ascending order of their keys."""
    cutoff = sort_keys[consumed_count - 1 : consumed_count + 1].mean() if consumed_count < len(sort_keys) else 1.0
    return Stratum(
        name_hash, _round_for_record(cutoff), _round_for_record(solve_sampling_rate(copy_counts, consumed_count))
    )


def draw_random_sample(index: PostIndex, assignment: Assignment, seed: int, strata: Grouping | None) -> RandomSample:
    """Draw `assignment.sample_size` distinct posts, or all if there are fewer.

    Each group of `strata` gets the same number of posts. One that has too few leaves the rest to the others.
    """
    population = StratifiedRows.from_index(index, strata)
    stratify = strata.argument if strata else ""
    unit_stratum_indices = population.unit_stratum_indices
    unit_counts = np.bincount(unit_stratum_indices, minlength=len(population.name_hashes))
    stratum_count = int(np.count_nonzero(unit_counts))
    min_sample_size = min(_MIN_POSTS_PER_STRATUM * stratum_count, len(index.distinct_posts))
    if strata and assignment.sample_size < min_sample_size:
        raise StanceError(
            f"--stratify {stratify} makes {stratum_count:,} strata, which need n of at least "
            f"{min_sample_size:,}, got {assignment.sample_size:,}. Choose a column with fewer values."
        )

    fingerprints = population.compute_fingerprints()
    salt = hash_string(repr([int(seed), sum(fingerprints), normalize_header(stratify)]), _NAME_HASH_BYTES)
    target_hashes = list(map(hash_target, index.targets))
    sort_keys = population.compute_sort_keys(salt, np.array(target_hashes, np.uint64))
    queues = np.split(np.lexsort([sort_keys, unit_stratum_indices]), np.cumsum(unit_counts)[:-1])
    unit_post_indices = population.unit_post_indices
    drawn_unit_indices, consumed_counts = _draw_round_robin(queues, unit_post_indices, assignment.sample_size)

    stratum_records = [
        _build_stratum(name_hash, sort_keys[queue], population.sampling_units.copy_counts[queue], consumed_count)
        for name_hash, queue, consumed_count in zip(
            population.name_hashes.tolist(), queues, consumed_counts, strict=True
        )
    ]
    sampling_rates = np.array([stratum.sampling_rate for stratum in stratum_records])
    inclusion_probabilities = population.compute_inclusion_probabilities(sampling_rates)

    unit_indices = np.random.default_rng([salt, len(drawn_unit_indices)]).permutation(drawn_unit_indices)
    unit_indices = unit_indices[
        np.argsort(
            ~population.compute_highly_duplicated_mask(sampling_rates)[unit_post_indices[unit_indices]], kind="stable"
        )
    ]
    row_indices = population.sampling_units.first_row_indices[unit_indices]
    design = SamplingDesign(salt, assignment.resize(len(unit_indices)), stratify)
    frame_by_target_index = {
        target_index: SamplingFrame(
            target_hashes[target_index], int(index.row_counts[target_index]), fingerprints[target_index], sample_size
        )
        for target_index, sample_size in Counter(index.target_indices[row_indices].tolist()).items()
    }
    records = [
        DrawRecord(
            design=design,
            frame=frame_by_target_index[index.target_indices[row_index]],
            stratum=stratum_records[unit_stratum_indices[unit_index]],
            post_hash=int(index.post_hashes[row_index]),
            inclusion_probability=_round_for_record(inclusion_probabilities[unit_post_indices[unit_index]]),
            draw_index=draw_index,
        )
        for draw_index, (unit_index, row_index) in enumerate(zip(unit_indices, row_indices, strict=True))
    ]
    return RandomSample(design, row_indices, records)
