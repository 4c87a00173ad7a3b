"""The protocol, not the accuracy, against the server at STANCELAB_TEST_LLM_URL, which must support logprobs."""

import os
from types import SimpleNamespace

import pytest

from tests.helpers import read_metrics, read_sample_rows, write_rows
from tests.models.llm.llm_helpers import (
    TEXTS,
    make_model,
    prepare_train_arguments,
)

MODEL_NAME = os.environ.get("STANCELAB_TEST_LLM", "test")

pytestmark = pytest.mark.skipif("STANCELAB_TEST_LLM_URL" not in os.environ, reason="STANCELAB_TEST_LLM_URL is not set")


@pytest.fixture
def server():
    return SimpleNamespace(url=os.environ["STANCELAB_TEST_LLM_URL"])


def test_predict_matches_test_score_of_train(server, cli):
    test_rows = read_sample_rows("test")[:6]
    write_rows("test.csv", test_rows)
    overrides = [f"model.llm='{MODEL_NAME}'", "model.examples=2", "data.test=test.csv", "logger=none"]
    assert (
        "without probabilities"
        not in cli(*prepare_train_arguments(server, *overrides, rows=read_sample_rows()[:18])).err
    )
    rows = cli("predict", "run", "test.csv", "--url", server.url).parse_rows()
    correct_count = sum(row["predicted_stance"] == row["Stance"] for row in rows)
    assert read_metrics("run")["test"]["accuracy"] == pytest.approx(100 * correct_count / len(test_rows), abs=0.01)
    assert len({row["p_favor"] for row in rows}) > 1


def test_letter_verbalizers_get_probabilities(server):
    model = make_model(server, ["very glad", "very sad"], llm=MODEL_NAME, retries=5)
    probabilities = model.predict_proba(TEXTS, "cats")
    assert probabilities.sum(1) == pytest.approx(1)
    assert len(set(probabilities[:, 0])) > 1


def test_constrained_answers_get_nominal_probability(server):
    labels = [f"topic {number}" for number in range(30)]
    probabilities = make_model(server, labels, llm=MODEL_NAME, retries=5).predict_proba(TEXTS, "cats")
    assert probabilities.max(1) == pytest.approx(0.9)
