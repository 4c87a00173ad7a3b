"""Tests of whether coded posts look like a random sample, for files whose design is missing or incomplete."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import bdtr, betaln, gammaln

from stancelab.core.labels import IN_TRAINING_COLUMN, PREDICTION_COLUMN, normalize_label
from stancelab.errors import StanceError
from stancelab.study.date_parsing import parse_dates, strip_time
from stancelab.study.design import ASSUME_RANDOM_ADVICE
from stancelab.study.post_index import DistinctPosts, PostIndex
from stancelab.study.subsampling import Subsample
from stancelab.tables.table import get_cell_text, is_nested

# By Bernstein's inequality, a random sample passes this in one feature less than once in 10,000 times.
_MAX_Z_SCORE = 4.5
_GROUP_SIGNIFICANCE_LEVEL = 1e-4
_OVERLAP_SIGNIFICANCE_LEVEL = 1e-3
_DUPLICATE_SIGNIFICANCE_LEVEL = 1e-5
_MAX_REFERENCE_SIZE = 20_000
_MAX_CATEGORIES = 50
_QUANTILES = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
_DATE_HEADER_PATTERN = re.compile("date|time|day|created|published|posted|datum|fecha|日期|时间", re.IGNORECASE)
# What `predict` adds to a table can depend on which of its rows were coded.
_PREDICTION_HEADER_PATTERN = re.compile(f"{PREDICTION_COLUMN}|{IN_TRAINING_COLUMN}|confidence|p_.+")
# A column that is blank in this fraction of the uncoded rows was filled in by the coders.
_MIN_BLANK_FRACTION = 0.95
# Smaller shifts in the mean probability do little harm. Out-of-fold probabilities differ somewhat in any case.
_MIN_PREDICTION_SHIFT = 0.05
_MIN_OUT_OF_FOLD_SHIFT = 0.15
# Equal counts of all labels are suspect from this count on, if they are improbable or the model sees a shift too.
_MIN_BALANCED_COUNT = 20
_MAX_BALANCE_PROBABILITY = 0.05
_MAX_BALANCED_Z_SCORE = 2.5


def create_not_random_error(evidence: str) -> StanceError:
    """Return the error that rejects coded posts as a random sample, citing `evidence`."""
    return StanceError(
        f"The coded posts are no random sample, and would give a wrong share: {evidence}. Pass every coder's complete "
        f"file, or draw a sample with stancelab sample. {ASSUME_RANDOM_ADVICE}"
    )


def is_overlap_too_small(matched_count: int, population_size: int, matchable_count: int, sample_size: int) -> bool:
    """Test whether a random sample is unlikely to have at most `matched_count` of `matchable_count` posts."""
    if matchable_count > population_size or sample_size > population_size:
        return True

    def compute_log_binomial(set_size: int, subset_size: np.ndarray | int) -> np.ndarray:
        value: np.ndarray = -np.log(set_size + 1) - betaln(set_size - subset_size + 1, subset_size + 1)
        return value

    # The hypergeometric distribution's lower tail. Importing scipy.stats for it would take half a second.
    unmatchable_count = population_size - matchable_count
    overlap_counts = np.arange(
        max(sample_size - unmatchable_count, 0), min(matched_count, matchable_count, sample_size) + 1
    )
    log_combinations = compute_log_binomial(matchable_count, overlap_counts) + compute_log_binomial(
        unmatchable_count, sample_size - overlap_counts
    )
    return bool(
        np.exp(log_combinations - compute_log_binomial(population_size, sample_size)).sum()
        < _OVERLAP_SIGNIFICANCE_LEVEL
    )


def _compute_two_sided_p_values(counts: np.ndarray, trial_count: int, probabilities: np.ndarray) -> np.ndarray:
    lower_tails = bdtr(counts, trial_count, probabilities)
    upper_tails = bdtr(trial_count - counts, trial_count, 1 - probabilities)
    p_values: np.ndarray = 2 * np.minimum(lower_tails, upper_tails)
    return p_values


def has_group_imbalance(observed_counts: np.ndarray, expected_counts: np.ndarray) -> bool:
    """Return whether some group has far more, or far fewer, of the coded posts than expected."""
    if len(observed_counts) < 2 or not expected_counts.any():
        return False
    probabilities = expected_counts / expected_counts.sum()
    p_values = _compute_two_sided_p_values(observed_counts, observed_counts.sum(), probabilities)
    return bool(len(p_values) * p_values.min() < _GROUP_SIGNIFICANCE_LEVEL)


def require_plausible_duplicates(index: PostIndex, distinct_posts: DistinctPosts, draw_counts: np.ndarray) -> None:
    """Raise StanceError if a post with many copies was drawn far more or less often than chance allows.

    `draw_counts` has, for each post of `distinct_posts`, how many of its rows were drawn.
    """
    target_indices = index.target_indices[distinct_posts.first_row_indices]
    duplicated_post_indices = np.flatnonzero(distinct_posts.copy_counts > 1)
    for target_index in np.unique(target_indices[duplicated_post_indices]):
        post_indices = duplicated_post_indices[target_indices[duplicated_post_indices] == target_index]
        total_draw_count = round(draw_counts[target_indices == target_index].sum())
        fractions = distinct_posts.copy_counts[post_indices] / index.row_counts[target_index]
        p_values = _compute_two_sided_p_values(
            draw_counts[post_indices].round().astype(int), total_draw_count, fractions
        )
        if len(post_indices) * p_values.min() < _DUPLICATE_SIGNIFICANCE_LEVEL:
            post_index = post_indices[p_values.argmin()]
            (text,) = index.read_posts([distinct_posts.first_row_indices[post_index]]).texts
            raise create_not_random_error(
                f"{text[:40]!r} is {fractions[p_values.argmin()]:.0%} of the posts, "
                f"and {draw_counts[post_index] / total_draw_count:.0%} of the sample"
            )


def _parse_numbers(values: Sequence[str]) -> np.ndarray | None:
    """Return NaN for a blank, or None unless every other value is a number."""
    with suppress(ValueError):
        return np.array([float(value.replace(",", ".") or "nan") for value in values])
    return None


def _parse_day_numbers(cells: Sequence[Any], date_order: str | None) -> np.ndarray | None:
    values = list(map(strip_time, cells))
    with suppress(StanceError):
        dates = parse_dates(dict.fromkeys(values, 0), "year", date_order, "")
        return np.array([dates[value].toordinal() if value else np.nan for value in values])
    return None


@dataclass(frozen=True)
class RandomnessCheck:
    """Compares the coded posts with a random reference set of posts. Each array is aligned with `row_indices`."""

    index: PostIndex
    # One row of each coded post and of each reference post, ascending.
    row_indices: np.ndarray
    is_coded: np.ndarray
    # The groups within which the sample should be random.
    group_indices: np.ndarray
    # Those groups, divided by the number of copies, so that all posts of a stratum had one chance to be coded.
    stratum_indices: np.ndarray

    @classmethod
    def from_posts(
        cls, index: PostIndex, distinct_posts: DistinctPosts, is_coded: np.ndarray, row_group_indices: np.ndarray
    ) -> "RandomnessCheck":
        """Draw the reference set. `is_coded` masks `distinct_posts`; `row_group_indices` covers the whole table."""
        is_reference = index.random_keys[distinct_posts.first_row_indices] < _MAX_REFERENCE_SIZE / len(distinct_posts)
        post_indices = np.flatnonzero(is_coded | is_reference)
        post_indices = post_indices[np.argsort(distinct_posts.first_row_indices[post_indices])]
        row_indices = distinct_posts.first_row_indices[post_indices]
        copy_count_bins = np.round(2 * np.log2(distinct_posts.copy_counts[post_indices])).astype(np.int64)
        _, stratum_indices = np.unique(
            row_group_indices[row_indices] * (copy_count_bins.max() + 1) + copy_count_bins, return_inverse=True
        )
        return cls(index, row_indices, is_coded[post_indices], row_group_indices[row_indices], stratum_indices)

    def restrict_to_subsample(self, subsample: Subsample) -> "RandomnessCheck":
        """Keep the coded posts, and the reference posts of `subsample` that have equal chances within their stratum."""
        post_indices = subsample.distinct_posts.post_indices[self.row_indices]
        min_probabilities = np.ones(self.stratum_indices.max() + 1)
        np.minimum.at(min_probabilities, self.stratum_indices, subsample.inclusion_probabilities[post_indices])
        mask = self.is_coded | (subsample.keys[post_indices] < min_probabilities[self.stratum_indices])
        _, stratum_indices = np.unique(self.stratum_indices[mask], return_inverse=True)
        return RandomnessCheck(
            self.index, self.row_indices[mask], self.is_coded[mask], self.group_indices[mask], stratum_indices
        )

    def _sum_by_group(self, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        sums: np.ndarray = sparse.csr_array((np.ones(len(indices)), (indices, np.arange(len(indices))))) @ values
        return sums

    def _compute_shifts(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coded posts' shift in each feature's mean, and its z-score: for each target, and then for all.

        `features` has shape (rows, features), and values from 0 to 1.
        """
        stratum_sizes = np.bincount(self.stratum_indices)[:, None]
        deviations = (
            features - (self._sum_by_group(self.stratum_indices, features) / stratum_sizes)[self.stratum_indices]
        )
        variances = (self._sum_by_group(self.stratum_indices, deviations**2) / stratum_sizes)[self.stratum_indices]
        target_indices = self.index.target_indices[self.row_indices[self.is_coded]]

        def sum_coded_rows(values: np.ndarray) -> np.ndarray:
            target_sums = self._sum_by_group(target_indices, values[self.is_coded])
            return np.vstack([target_sums, target_sums.sum(0)])

        deviation_sums = np.abs(sum_coded_rows(deviations))
        coded_counts = np.maximum(sum_coded_rows(np.ones((len(self.row_indices), 1))), 1)
        return deviation_sums / coded_counts, deviation_sums / np.sqrt(
            sum_coded_rows(variances) + deviation_sums / 3 + 1e-12
        )

    def _is_concentrated(self, values: np.ndarray) -> bool:
        """Return whether the coded posts are concentrated in a part of the range of `values`, within their groups."""
        _, value_ranks = np.unique(values, return_inverse=True)
        group_starts = self.group_indices.astype(np.int64) * len(values)
        keys = group_starts + value_ranks
        sorted_keys = np.sort(keys)
        starts = sorted_keys.searchsorted(group_starts)
        quantiles = (sorted_keys.searchsorted(keys) - starts) / (
            sorted_keys.searchsorted(group_starts + len(values)) - starts
        )
        is_below = quantiles[:, None] < _QUANTILES
        is_between = is_below[:, 1:] & ~is_below[:, :-1]
        return bool(self._compute_shifts(np.c_[quantiles, is_below, is_between])[1].max() > _MAX_Z_SCORE)

    def _find_skewed_category(self, values: Sequence[str]) -> str | None:
        keys = np.array(list(map(normalize_label, values)), object)
        common_keys = Counter(keys).most_common(_MAX_CATEGORIES) + Counter(keys[self.is_coded]).most_common(
            _MAX_CATEGORIES
        )
        categories = list(dict(common_keys))
        z_scores = self._compute_shifts(np.stack([keys == category for category in categories], 1).astype(float))[
            1
        ].max(0)
        return str(categories[z_scores.argmax()]) if z_scores.max() > _MAX_Z_SCORE else None

    def _read_columns(self) -> Iterator[tuple[str, list[Any], list[str]]]:
        """Yield the name, the cells and the texts of each column that describes the posts, and not their coding."""
        columns = self.index.columns
        row_cells = self.index.read_cells(self.row_indices)
        for column_index, name in enumerate(columns.table.header):
            if column_index == columns.require_column("text").index or _PREDICTION_HEADER_PATTERN.fullmatch(name):
                continue
            cells = [None if is_nested(row[column_index]) else row[column_index] for row in row_cells]
            values = [get_cell_text(cell).strip()[:200] for cell in cells]
            is_blank = np.array([value.casefold() in ("", "na", "nan") for value in values])
            if is_blank[~self.is_coded].mean() < _MIN_BLANK_FRACTION:
                yield name, cells, np.where(is_blank, "", values).tolist()

    def require_no_concentration(self, date_order: str | None) -> None:
        """Raise StanceError if the coded posts are concentrated in a part of the table, a range of dates or a group."""
        if self.is_coded.all():
            return
        source = self.index.source
        for name, cells, values in self._read_columns():
            numbers = _parse_day_numbers(cells, date_order) if _DATE_HEADER_PATTERN.search(name) else None
            numbers = _parse_numbers(values) if numbers is None else numbers
            if numbers is not None and self._is_concentrated(numbers):
                raise create_not_random_error(f"they crowd into one range of the column {name!r} of {source}")
            if (category := self._find_skewed_category(values)) is not None:
                raise create_not_random_error(
                    f"far too many or too few have {category[:40]!r} in the column {name!r} of {source}"
                )
        if self._is_concentrated(self.row_indices):
            raise create_not_random_error(f"they crowd into one range of the rows of {source}")

    def require_no_prediction_shift(self, probabilities: np.ndarray, is_out_of_fold: bool) -> None:
        """Raise StanceError if the model's probabilities or confidence on the coded posts differ from the rest."""
        row_probabilities = probabilities[self.row_indices]
        shifts, z_scores = self._compute_shifts(np.c_[row_probabilities, (row_probabilities**2).sum(1)])
        min_shift = _MIN_OUT_OF_FOLD_SHIFT if is_out_of_fold else _MIN_PREDICTION_SHIFT
        if np.any((z_scores > _MAX_Z_SCORE) & (shifts > min_shift)):
            raise create_not_random_error("the model's predictions for them differ from those for the other posts")

    def require_no_label_quota(self, target_index: int, label_counts: np.ndarray, probabilities: np.ndarray) -> None:
        """Raise StanceError if a target's coded posts seem to have been chosen to give each label the same count."""
        counts = label_counts[label_counts > 0]
        is_in_target = self.index.target_indices[self.row_indices] == target_index
        if len(counts) < 2 or np.ptp(counts) or counts[0] < _MIN_BALANCED_COUNT or self.is_coded[is_in_target].all():
            return
        # The probability of equal counts if the labels were equally common, which is when it is highest.
        log_probability = gammaln(counts.sum() + 1) - gammaln(counts + 1).sum() - counts.sum() * math.log(len(counts))
        is_shifted = (
            self._compute_shifts(probabilities[self.row_indices])[1][target_index].max() > _MAX_BALANCED_Z_SCORE
        )
        if log_probability < math.log(_MAX_BALANCE_PROBABILITY) or is_shifted:
            raise create_not_random_error(f"each of their {len(counts)} labels occurs exactly {counts[0]:,.0f} times")
