"""How `model=llm` handles invalid responses, HTTP errors and timeouts."""

import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab import StanceError
from tests.fake_llm_server import (
    CLOSE_CONNECTION,
    Response,
    make_completion,
    make_error_response,
    respond_by_keyword,
)
from tests.models.llm.llm_helpers import (
    EXPECTED_PROBABILITIES,
    SHARED_SERVER_HYPOTHESIS_SETTINGS,
    STANCES,
    TEXTS,
    make_model,
    prepare_train_arguments,
)


@pytest.mark.parametrize(
    "response",
    [
        *map(make_completion, [None, "", "UNKNOWN", "not AGAINST", "FAVOR or NONE", "None of these", "<think>FAVOR"]),
        *map(make_completion, ['{"label": null}', '{"label": "FAVOR", "label": "NONE"}', '{"label": "FAVOR']),
        make_completion("None", finish_reason="length"),
        make_completion("NONE", finish_reason="content_filter"),
        *map(Response, [b"<html>NONE</html>", {"choices": []}, {"error": "NONE"}, ["NONE"]]),
        *map(make_error_response, [400, 401, 404, 429, 500]),
        CLOSE_CONNECTION,
    ],
)
def test_failed_response_raises_without_being_cached(server, model, response):
    server.respond = lambda request: response
    with pytest.raises(StanceError):
        model.predict(TEXTS[0], "cats")
    server.respond = respond_by_keyword
    assert model.predict_proba(TEXTS[0], "cats")[0] == pytest.approx(EXPECTED_PROBABILITIES[0])


@SHARED_SERVER_HYPOTHESIS_SETTINGS
@given(prefix=st.text(), word=st.from_regex("[g-m]{1,4}", fullmatch=True), label=st.sampled_from(STANCES))
def test_label_among_other_words_is_rejected(server, model, prefix, word, label):
    server.respond = lambda request: make_completion(f"{prefix} {word} {label}")
    with pytest.raises(StanceError, match="is not a label"):
        model.predict("a post", "cats")


def test_transient_errors_are_retried(server):
    failures = [CLOSE_CONNECTION, make_error_response(429), make_error_response(503)]
    server.respond = lambda request: failures.pop(0) if failures else respond_by_keyword(request)
    assert make_model(server, retries=3).predict_proba(TEXTS, "cats") == pytest.approx(EXPECTED_PROBABILITIES)
    assert len(server.requests) == 6


def test_unresponsive_server_times_out(server):
    test_finished = threading.Event()

    def respond_after_test(request):
        test_finished.wait(20)
        return CLOSE_CONNECTION

    server.respond = respond_after_test
    with pytest.raises(StanceError, match=r"timed out after 0\.05 seconds"):
        make_model(server, timeout=0.05).predict(TEXTS, "cats")
    test_finished.set()


@pytest.mark.parametrize("response", [make_error_response(401), make_completion("Hello!")])
def test_predict_aborts_early_if_every_request_fails(server, model, response):
    server.respond = lambda request: response
    with pytest.raises(StanceError):
        model.predict([f"post {index}" for index in range(500)], "cats")
    assert len(set(server.posts)) < 100


def test_failed_train_resumes_from_response_cache(server, cli):
    arguments = prepare_train_arguments(server, "logger=none", "model.parallel=1", "model.retries=0")
    failure = make_error_response(500, "Down.")
    server.respond = lambda request: respond_by_keyword(request) if len(server.requests) <= 8 else failure
    assert "Down." in cli(*arguments, expect_success=False).err
    assert not Path("run/metrics.json").exists()
    server.respond = respond_by_keyword
    server.requests = []
    cli(*arguments)
    # A request of the failed run may arrive late, so this counts distinct posts and not requests.
    assert len(set(server.posts)) == 18 - 8


def test_missing_openai_package_error_names_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(StanceError, match="llm extra"):
        make_model(server).predict(TEXTS, "cats")
