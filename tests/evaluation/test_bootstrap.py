"""The bootstrap of grouped rows, and Holm's correction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab.core.labels import STANCES
from stancelab.evaluation.bootstrap import (
    SIGNIFICANCE_LEVEL,
    RowGrouping,
    adjust_p_values,
    choose_resample_count,
    compute_bootstrap_scores,
    compute_p_value,
)


@given(st.lists(st.floats(0, 0.06), max_size=6))
def test_adjust_p_values_rejects_what_the_step_down_procedure_rejects(p_values):
    expected_rejections = []
    for index, p_value in enumerate(sorted(p_values)):
        if p_value * (len(p_values) - index) >= 0.05:
            break
        expected_rejections.append(p_value)
    assert sorted(np.array(p_values)[adjust_p_values(p_values) < 0.05]) == expected_rejections


@pytest.mark.parametrize("test_count", [1, 55, 465])
def test_choose_resample_count_lets_a_corrected_test_be_significant(test_count):
    p_value = compute_p_value(np.ones(choose_resample_count(test_count)))
    assert adjust_p_values([p_value] * test_count).max() < SIGNIFICANCE_LEVEL


def test_compute_bootstrap_scores_weights_subsets_regardless_of_their_size():
    subset_indices = np.repeat([0, 1], [90, 30])
    grouping = RowGrouping(np.arange(120), subset_indices, np.array([1.0, 3.0]))
    # Only the rows of the first subset are predicted correctly.
    scores = compute_bootstrap_scores(np.zeros(120, int), [subset_indices[None]], STANCES, "accuracy", grouping, 50)
    assert scores == pytest.approx(np.full((1, 50), 25))
