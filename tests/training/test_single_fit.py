"""`cv.enabled=false`: one fit on all training rows."""

from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab.models.svm.learner import SvmLearner
from tests.helpers import SMOKE_OVERRIDES, read_metrics, read_sample_columns
from tests.training_helpers import ONE_TARGET_OVERRIDES, TINY_SETTINGS, convert_rows_to_columns, make_separable_rows

SINGLE_FIT_SETTINGS = TINY_SETTINGS | {"cv.enabled": False}
TRAIN_COLUMNS = convert_rows_to_columns(make_separable_rows(["cats"], 120))


def test_single_fit_trains_once_on_all_rows(monkeypatch):
    splits = []
    original_fit = SvmLearner.fit

    def record_fit(learner, request):
        splits.append(request.split)
        return original_fit(learner, request)

    monkeypatch.setattr(SvmLearner, "fit", record_fit)
    model = stancelab.train(TRAIN_COLUMNS, model="svm", settings=SINGLE_FIT_SETTINGS)
    assert [(len(split.train_indices), len(split.validation_indices)) for split in splits] == [(120, 0)]
    assert model.metrics["cv"] is None


def test_single_fit_equals_refit_without_selection():
    test_columns = read_sample_columns("test")
    predictions = []
    for settings in ({"cv.enabled": False}, {"cv.final": "refit", "cv.select": False}):
        all_settings = TINY_SETTINGS | settings | {"trainer.max_epochs": 2}
        model = stancelab.train(read_sample_columns(), model="nbow", embeddings="random", settings=all_settings)
        predictions.append(model.predict(test_columns))
    assert len(set(predictions[0])) > 1
    assert predictions[0] == predictions[1]


def test_single_fit_still_validates_on_dev_set():
    dev_columns = {"text": ["we say yes", "they say no"], "target": ["cats"] * 2, "label": ["con", "pro"]}
    model = stancelab.train(TRAIN_COLUMNS, dev=dev_columns, model="svm", settings=SINGLE_FIT_SETTINGS)
    assert model.metrics["dev"]["rows"] == 2


def test_single_fit_averages_primary_members():
    settings = SINGLE_FIT_SETTINGS | {"model.members": ["svm", "majority"], "model.second_opinion": "nbow"}
    model = stancelab.train(TRAIN_COLUMNS, model="ensemble", settings=settings)
    assert [predictor.kind for predictor in model.predictors] == ["svm", "majority"]
    assert model.weights == pytest.approx([0.5, 0.5])


def test_single_fit_distills_a_teacher():
    unlabelled = {"text": ["they said yes", "they said no"], "target": ["cats"] * 2}
    settings = SINGLE_FIT_SETTINGS | {"model.teacher": "majority"}
    model = stancelab.train(TRAIN_COLUMNS, unlabelled=unlabelled, model="svm", settings=settings)
    assert np.isfinite(model.predict_proba(["post says yes"])).all()


def test_single_fit_run_is_tested_and_reported(cli):
    overrides = [*SMOKE_OVERRIDES, *ONE_TARGET_OVERRIDES, "model=svm", "cv.enabled=false", "hydra.run.dir=run"]
    result = cli("train", *overrides)
    assert "Cross-validated" not in result.out
    assert "near duplicates" not in result.err
    assert read_metrics("run")["test"]["f_avg"] > 0
    cli("report", "run", "-o", "report.html")
    assert "in a single fit" in Path("report.html").read_text(encoding="utf-8")


def test_search_is_refused_without_validation_rows(cli):
    overrides = [*SMOKE_OVERRIDES, "model=svm", "model.balance=0,1", "cv.enabled=false"]
    assert "a search has no validation score" in cli("train", "-m", *overrides, expect_success=False).err
