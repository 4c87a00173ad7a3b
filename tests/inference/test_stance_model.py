"""`StanceModel.predict`, `predict_proba` and `explain`."""

import numpy as np
import pandas as pd
import pytest

from stancelab import StanceError, StanceModel
from tests.helpers import read_rows, read_sample_columns, read_sample_rows


@pytest.fixture(scope="module")
def model(tan_run_directory):
    return StanceModel.load(tan_run_directory)


def test_predict_accepts_tables_of_any_library(model):
    import datasets
    import polars
    import pyarrow

    columns = read_sample_columns("test")
    expected = model.predict(columns["Tweet"], columns["Target"])
    for create_table in (dict, pd.DataFrame, polars.DataFrame, pyarrow.table, datasets.Dataset.from_dict):
        table = create_table(columns)
        assert model.predict(table) == expected
        assert model.predict(table["Tweet"], table["Target"]) == expected
    assert model.predict(read_sample_rows("test")) == expected
    assert model.predict(polars.LazyFrame(columns)) == expected


def test_predict_rejects_dataset_dict(model):
    import datasets

    dataset_dict = datasets.DatasetDict(test=datasets.Dataset.from_dict(read_sample_columns("test")))
    with pytest.raises(StanceError):
        model.predict(dataset_dict, "Remote work")


@pytest.mark.parametrize("texts", [[["a"]], b"post", {"n": [1]}, 3], ids=repr)
def test_predict_rejects_invalid_texts(model, texts):
    with pytest.raises(StanceError):
        model.predict(texts, "Remote work")


def test_predict_rejects_target_count_mismatch(model):
    with pytest.raises(StanceError, match="2 texts and 1 targets"):
        model.predict(["a", "b"], ["Remote work"])


def test_predict_matches_run_predictions(model, tan_run_directory):
    rows = read_rows(tan_run_directory / "predictions.tsv")
    labels = model.predict([row["Tweet"] for row in rows], [row["Target"] for row in rows])
    assert labels == [row["Stance"] for row in rows]


def test_predict_returns_empty_label_for_empty_text(model):
    assert model.predict([None, ""], "Remote work") == ["", ""]


def test_predict_accepts_empty_list(model):
    assert model.predict([], "Remote work") == []


def test_predict_proba_is_independent_of_batch(model):
    columns = read_sample_columns("test")
    texts = columns["Tweet"]
    targets = columns["Target"]
    batch_probabilities = model.predict_proba(texts * 20, targets * 20)
    np.testing.assert_allclose(batch_probabilities[-1:], model.predict_proba(texts[-1], targets[-1]), atol=1e-6)


def test_explain_returns_attention_per_token(model):
    tokens, weights = zip(*model.explain("I love #RemoteWork", "Remote work"), strict=True)
    assert tokens == ("i", "love", "#", "remote", "work")
    assert sum(weights) == pytest.approx(1)


def test_explain_returns_list_per_post(model):
    assert list(map(len, model.explain(["one", "two words"], "Remote work"))) == [1, 2]


def test_explain_accepts_empty_list(model):
    assert model.explain([], "Remote work") == []


def test_explain_is_independent_of_batch(model):
    columns = read_sample_columns("test")
    texts = [*columns["Tweet"], "", "\u200b"]
    targets = [*columns["Target"], "Remote work", "Remote work"]
    for text, target, batch_weights in zip(texts, targets, model.explain(texts, targets), strict=True):
        expected = [(token, pytest.approx(weight, abs=1e-6)) for token, weight in model.explain(text, target)]
        assert batch_weights == expected


def test_explain_does_not_truncate_long_post(model):
    assert len(model.explain("word " * 19_000, "Remote work")) == 19_000
