"""Checkpoint selection and calibration, which must not leak a fold's labels into its own score."""

from dataclasses import replace

import numpy as np
import pytest

from stancelab.core.learner import FitResult
from stancelab.models.svm.learner import SvmLearner
from stancelab.training import calibration, ensemble
from tests.helpers import read_metrics, read_sample_rows
from tests.training_helpers import read_details, train_on_rows

STANCES = ("FAVOR", "AGAINST", "NONE")
SINGLE_TARGET_ROWS = [row for row in read_sample_rows() if row["Target"] == "Remote work"]


def patch_svm_logits(monkeypatch, make_checkpoint_logits):
    """Replace the SVM's validation logits with the result of `make_checkpoint_logits(validation_labels, rng)`."""
    original_fit = SvmLearner.fit

    def fit_with_fake_logits(learner, request):
        validation_labels = learner.task.posts.labels[request.split.validation_indices]
        checkpoint_logits = make_checkpoint_logits(validation_labels, np.random.default_rng(request.split.seed))
        weights = original_fit(learner, replace(request, last_checkpoint_index=0)).weights[0]
        return FitResult(checkpoint_logits, dict.fromkeys(range(request.last_checkpoint_index + 1), weights))

    monkeypatch.setattr(SvmLearner, "fit", fit_with_fake_logits)


@pytest.mark.slow
def test_cv_score_has_no_checkpoint_selection_bias(cli, monkeypatch):
    checkpoint_count = 25
    patch_svm_logits(monkeypatch, lambda labels, rng: list(rng.normal(size=(checkpoint_count, len(labels), 3))))
    overrides = ["model=svm", f"model.c={[1] * checkpoint_count}", "metric=accuracy", "cv.folds=5"]
    reported_scores = []
    best_checkpoint_scores = []
    for seed in range(8):
        random_labels = np.random.default_rng(seed).permutation(STANCES * 15)
        rows = [row | {"Stance": label} for row, label in zip(SINGLE_TARGET_ROWS, random_labels, strict=False)]
        train_on_rows(cli, rows, *overrides, f"seed={seed}", run_directory=seed)
        metrics = read_metrics(str(seed))
        reported_scores.append(metrics["cv"]["accuracy"])
        best_checkpoint_scores.append(max(metrics["members"][0]["score_by_checkpoint"]))
    assert np.mean(best_checkpoint_scores) > 44
    assert np.mean(reported_scores) == pytest.approx(100 / 3, abs=5)


@pytest.mark.parametrize(("metric", "expected_c", "expected_score"), [("accuracy", 1, 75), ("f_avg", 2, 62.5)])
def test_checkpoint_selection_uses_configured_metric(cli, monkeypatch, metric, expected_c, expected_score):
    # The first checkpoint is correct on the NONE rows, which are 75% of all, and the second on the other rows.
    patch_svm_logits(monkeypatch, lambda labels, rng: [np.eye(3)[[2] * len(labels)], np.eye(3)[labels % 2]])
    rows = [row | {"Stance": STANCES[min(index % 8, 2)]} for index, row in enumerate(SINGLE_TARGET_ROWS)]
    cli_result = train_on_rows(cli, rows, "model=svm", "model.c=[1,2]", f"metric={metric}")
    metrics = read_metrics("run")
    assert metrics["members"][0]["chosen"] == {"c": expected_c}
    assert metrics["cv"][metric] == expected_score
    assert f"{expected_score:.2f}" in cli_result.out


def test_fold_ensemble_weights_are_fitted_on_other_folds(cli, monkeypatch):
    calls = []

    def record_fit_weights(logits, *arguments):
        weights = calibration.fit_weights(logits, *arguments)
        calls.append((logits, weights))
        return weights

    monkeypatch.setattr(ensemble, "fit_weights", record_fit_weights)
    train_on_rows(cli, SINGLE_TARGET_ROWS, "model=ensemble", "model.members=[nbow,svm]", "cv.folds=4")
    (all_logits, _), *fold_calls = calls
    reported_probabilities = np.array(read_details("run")["predictions"]["cv"]["probabilities"])
    checked_indices = []
    for calibration_logits, weights in fold_calls:
        # The SVM's first logit identifies a row.
        fold_indices = np.flatnonzero(~np.isin(all_logits[1, :, 0], calibration_logits[1, :, 0]))
        exponentials = np.exp(np.tensordot(weights, all_logits[:, fold_indices], 1))
        expected = exponentials / exponentials.sum(1, keepdims=True)
        np.testing.assert_allclose(reported_probabilities[fold_indices], expected, atol=1e-4)
        checked_indices += fold_indices.tolist()
    assert sorted(checked_indices) == list(range(len(SINGLE_TARGET_ROWS)))
