"""POST /predict."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab import StanceModel
from stancelab.core.posts import Posts
from stancelab.inference.model_worker import ModelWorker
from stancelab.server import prediction_routes
from stancelab.server.prediction_routes import MAX_EXPLAINED_TEXTS, MAX_TEXTS
from tests.server.server_helpers import ARABIC_TEXT, TARGET, make_rows, serve_in_thread, wait_until

TEXTS = [row["text"] for row in make_rows(16, seed=2)]
JSON_HEADERS = {"Content-Type": "application/json"}
OPTIONAL_KEYS = ["target", "targets", "context", "language"]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(st.characters(exclude_categories=())) | st.just(TARGET),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values, max_size=2),
    max_leaves=5,
)


def post_json(client, body):
    """Post `body` to /predict as ASCII-escaped JSON, since httpx cannot encode a lone surrogate or NaN."""
    return client.post("/predict", content=json.dumps(body), headers=JSON_HEADERS)


class BlockingPredictSpy:
    """A spy on `StanceModel.predict_posts` that records each batch size, and blocks until `release_event` is set."""

    def __init__(self, monkeypatch):
        self.batch_sizes = []
        self.release_event = threading.Event()
        original_predict = StanceModel.predict_posts

        def predict_posts(model, posts):
            self.batch_sizes.append(len(posts))
            assert self.release_event.wait(60)
            if "crash" in posts.texts:
                raise RuntimeError("crash")
            return original_predict(model, posts)

        monkeypatch.setattr(StanceModel, "predict_posts", predict_posts)


def test_predict_gives_the_probabilities_of_the_python_api(client, svm_model):
    targets = [TARGET, "buses"] * 8
    result = client.post("/predict", json={"texts": TEXTS, "target": targets}).json()
    assert result["probabilities"] == svm_model.predict_proba(TEXTS, targets).tolist()
    assert result["labels"] == svm_model.predict(TEXTS, targets)
    assert result["classes"] == list(svm_model.labels)


def test_predict_gives_a_row_for_each_post_and_target(client, svm_model):
    result = client.post("/predict", json={"texts": TEXTS[:2], "targets": [TARGET, "Buses"]}).json()
    assert result["probabilities"] == svm_model.predict_proba(TEXTS[:2], targets=[TARGET, "Buses"]).tolist()
    assert result["targets"] == [TARGET, "Buses"] * 2


def test_predict_warns_of_context_that_the_model_cannot_use(client):
    (warning,) = client.post("/predict", json={"texts": "Yes", "target": TARGET, "context": "No"}).json()["warnings"]
    assert "cannot use context" in warning


def test_predict_takes_one_post_as_a_string(client):
    assert client.post("/predict", json={"texts": "I love it", "target": TARGET}).json()["labels"] == ["FAVOR"]


def test_predict_takes_no_posts(client):
    assert client.post("/predict", json={"texts": [], "target": TARGET}).json()["probabilities"] == []


def test_predict_gives_null_and_the_cause_for_a_post_without_a_prediction(client):
    result = client.post("/predict", json={"texts": [None, " ", ARABIC_TEXT, *TEXTS], "target": TARGET}).json()
    assert result["labels"][:3] == [None] * 3
    assert result["probabilities"][:3] == [[None] * 3] * 3
    assert "no text" in result["errors"][0]
    assert "language: ar" in result["errors"][2]
    assert result["errors"][3:] == [None] * len(TEXTS)


def test_predict_with_a_declared_language_labels_every_post(client, svm_model):
    result = client.post("/predict", json={"texts": [ARABIC_TEXT], "target": TARGET, "language": "en"}).json()
    assert result["probabilities"] == svm_model.predict_proba(ARABIC_TEXT, TARGET, language="en").tolist()


def test_predict_accepts_lone_surrogate(client):
    response = post_json(client, {"texts": ["I love it \ud83d"], "target": TARGET, "explain": True})
    assert response.json()["labels"] == ["FAVOR"]


def test_predict_explains_as_the_python_api_does(client, svm_model):
    result = client.post("/predict", json={"texts": [TEXTS[0], ""], "target": TARGET, "explain": True}).json()
    effects = [(word["text"], word["effect"]) for word in result["explanations"][0]["words"]]
    assert effects == svm_model.explain(TEXTS[0], TARGET, by="effect")
    assert result["explanations"][1]["words"] == []
    assert result["evidence"] == [None, None]


def test_predict_takes_the_documented_number_of_posts(client, svm_model):
    texts = (TEXTS * MAX_TEXTS)[1 : MAX_TEXTS + 1]
    result = client.post("/predict", json={"texts": texts, "target": TARGET, "language": "en"}).json()
    expected_labels = (svm_model.predict(TEXTS, TARGET) * MAX_TEXTS)[1 : MAX_TEXTS + 1]
    assert result["labels"] == expected_labels


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"texts": ["a"]}, "The target is missing"),
        ({"texts": ["a"], "target": "Ferries"}, "Unknown target 'Ferries'"),
        ({"texts": ["a", "b", "c"], "target": [TARGET] * 2}, "3 texts and 2 targets"),
        ({"texts": [1], "target": TARGET}, "texts.0: Input should be a valid string"),
        ({"text": ["a"]}, "texts: Field required"),
        ({"texts": ["a"], "target": TARGET, "explian": True}, "explian: Extra inputs"),
        ({"texts": ["a"], "target": TARGET, "language": "klingon"}, "language must be one of"),
        ({"texts": [ARABIC_TEXT], "target": TARGET}, "reads only en"),
        ({"texts": ["a" * 100_001], "target": TARGET}, "limit is 100,000"),
        ({"texts": ["a"] * (MAX_TEXTS + 1), "target": TARGET}, "at most 10000 items"),
        ({"texts": ["a"] * (MAX_EXPLAINED_TEXTS + 1), "target": TARGET, "explain": True}, "up to 100 texts"),
        ({"texts": ["a"] * 5001, "targets": [TARGET, "Buses"]}, "texts times targets, got 10,002"),
        ({"texts": ["a"] * 400, "target": TARGET, "context": "a" * 100_000}, "up to 32,000,000 characters"),
        ({"texts": ["a"], "target": TARGET, "targets": [TARGET]}, "only one of target and targets"),
        ({"texts": ["a"], "target": TARGET, "context": ["b", "c"]}, "1 texts and 2 contexts"),
    ],
)
def test_predict_names_the_cause_of_a_refusal(client, body, message):
    response = client.post("/predict", json=body)
    assert response.status_code == 422
    assert re.search(message, response.json()["detail"])


def test_predict_without_a_content_type_names_the_header(client):
    assert "Content-Type: application/json" in client.post("/predict", content=b'{"texts": []}').json()["detail"]


@pytest.mark.parametrize("content", [b"", b"{", b"\xff\xfe\xff", b"[" * 100_000, b"9" * 5000], ids=len)
def test_predict_refuses_malformed_json(client, content):
    assert client.post("/predict", content=content, headers=JSON_HEADERS).status_code in (400, 422)


@given(st.fixed_dictionaries({"texts": JSON_VALUES}, optional=dict.fromkeys(OPTIONAL_KEYS, JSON_VALUES)))
def test_predict_never_fails_on_any_json(client, body):
    assert post_json(client, body).status_code in (200, 422)


def test_predict_batches_concurrent_requests(client, svm_model, monkeypatch):
    expected_probabilities = svm_model.predict_proba(TEXTS, TARGET)
    predict_spy = BlockingPredictSpy(monkeypatch)
    submitted_posts = []
    original_submit = ModelWorker.submit_posts

    def submit_posts(worker, posts, *arguments):
        future = original_submit(worker, posts, *arguments)
        submitted_posts.append(posts)
        return future

    monkeypatch.setattr(ModelWorker, "submit_posts", submit_posts)
    with ThreadPoolExecutor(len(TEXTS)) as pool:
        responses = pool.map(lambda text: client.post("/predict", json={"texts": text, "target": TARGET}), TEXTS)
        wait_until(lambda: len(submitted_posts) == len(TEXTS))
        predict_spy.release_event.set()
        probabilities = [response.json()["probabilities"][0] for response in responses]
    assert len(predict_spy.batch_sizes) <= 2
    np.testing.assert_array_equal(probabilities, expected_probabilities)


def test_model_worker_fails_only_the_request_that_raises(svm_model, monkeypatch):
    predict_spy = BlockingPredictSpy(monkeypatch)
    worker = ModelWorker(svm_model, "cpu")
    worker.submit(predict_spy.release_event.wait)
    futures = [
        worker.submit_posts(Posts.from_texts([text], [TARGET]), svm_model)
        for text in ("I love it", "crash", "I hate it")
    ]
    predict_spy.release_event.set()
    assert futures[0].result().predicted_names + futures[2].result().predicted_names == ["FAVOR", "AGAINST"]
    assert isinstance(futures[1].exception(), RuntimeError)
    assert predict_spy.batch_sizes[0] == 3
    worker.close()


def test_predict_refuses_requests_past_the_waiting_limit(svm_run_directory, monkeypatch):
    monkeypatch.setattr(prediction_routes, "MAX_WAITING_REQUESTS", 1)
    with serve_in_thread(svm_run_directory, "--target", TARGET) as client, ThreadPoolExecutor(1) as pool:
        predict_spy = BlockingPredictSpy(monkeypatch)
        first_response = pool.submit(client.post, "/predict", json={"texts": "I love it"})
        wait_until(lambda: predict_spy.batch_sizes)
        status_codes = [client.post("/predict", json={"texts": "a"}).status_code, client.get("/health").status_code]
        predict_spy.release_event.set()
        assert status_codes == [429, 200]
        assert first_response.result().json()["labels"] == ["FAVOR"]


def test_openapi_schema_describes_predict(client):
    schema = client.get("/openapi.json").json()
    assert {"/predict", "/health", "/files"} <= schema["paths"].keys()
    assert {"texts", "target", "explain"} <= schema["components"]["schemas"]["PredictRequest"]["properties"].keys()
