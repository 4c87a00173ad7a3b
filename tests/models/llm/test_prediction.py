"""How `model=llm` builds prompts, parses responses and caches them."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fake_llm_server import (
    make_completion,
    make_error_response,
    make_token,
    respond_by_keyword,
)
from tests.models.llm.llm_helpers import (
    EXPECTED_PROBABILITIES,
    NOMINAL_PROBABILITIES,
    SHARED_SERVER_HYPOTHESIS_SETTINGS,
    STANCES,
    TEXTS,
    find_files_containing,
    make_labelled_rows,
    make_model,
)


class TestResponseParsing:
    def test_zero_shot_model_returns_server_probabilities_for_any_target(self, server, model):
        assert model.is_slow
        assert model.predict_proba(TEXTS, ["cats", "tax", "雨"]) == pytest.approx(EXPECTED_PROBABILITIES)
        assert sorted(server.posts) == sorted(TEXTS)
        assert {request.path for request in server.requests} == {"/v1/chat/completions"}

    def test_probabilities_sum_only_tokens_that_start_label(self, server, model):
        alternatives = {" Fav": 0.1, "Against": 0.15, "A": 0.05, "None": 0.2, "Sure": 0.1, "Nice": 0.05}
        tokens = [make_token("F", 0.3, alternatives), make_token("AVOR")]
        server.respond = lambda request: make_completion("FAVOR", tokens)
        assert model.predict_proba("a post", "cats")[0] == pytest.approx([0.5, 0.25, 0.25])

    def test_unlisted_label_is_less_probable_than_listed_labels(self, server, model):
        server.respond = lambda request: make_completion("NONE", [make_token("NONE", 0.6, {"AG": 0.01})])
        p_favor, p_against, p_none = model.predict_proba("a post", "cats")[0]
        assert 0 < p_favor < p_against < p_none

    def test_probabilities_ignore_reasoning_tokens(self, server, model):
        tokens = [
            make_token("<think>"),
            make_token("NONE", 0.1, {"F": 0.9}),
            make_token("? AGAINST?</think>\n"),
            make_token("NONE", 0.7, {"F": 0.2, "A": 0.1}),
        ]
        server.respond = lambda request: make_completion("".join(token["token"] for token in tokens), tokens)
        assert model.predict_proba("a post", "cats")[0] == pytest.approx([0.2, 0.1, 0.7])

    @pytest.mark.parametrize(
        "text", ["against", " **AGAINST**.\n", '```json\n{"label": "Against"}\n```', "<think>FAVOR?</think>AGAINST"]
    )
    def test_label_is_extracted_from_markup(self, server, model, text):
        server.respond = lambda request: make_completion(text)
        assert model.predict("a post", "cats") == ["AGAINST"]

    @pytest.mark.parametrize("logprob", [None, float("nan"), 3.0, "high", -9999.0])
    def test_invalid_logprob_gives_nominal_probabilities(self, server, model, logprob):
        server.respond = lambda request: make_completion("AGAINST", [{"token": "AGAINST", "logprob": logprob}])
        assert model.predict_proba("a post", "cats")[0] == pytest.approx(NOMINAL_PROBABILITIES[1])

    def test_unexpected_served_model_is_logged(self, server, captured_log):
        make_model(server, llm="huge").predict(TEXTS, "cats")
        assert "'huge', but the server answers as 'tiny'" in captured_log.text

    @SHARED_SERVER_HYPOTHESIS_SETTINGS
    @given(token_probabilities=st.lists(st.floats(0.001, 0.3), min_size=3, max_size=3), post_id=st.uuids())
    def test_probabilities_preserve_server_ratios(self, server, model, token_probabilities, post_id):
        probability_by_label = dict(zip(STANCES, token_probabilities, strict=True))
        top_label = max(probability_by_label, key=probability_by_label.get)
        tokens = [make_token(top_label, probability_by_label[top_label], probability_by_label)]
        server.respond = lambda request: make_completion(top_label, tokens)
        probabilities = model.predict_proba(f"{post_id} {token_probabilities}", "cats")[0]
        assert probabilities == pytest.approx(np.divide(token_probabilities, sum(token_probabilities)))


class TestOptionFallback:
    def test_unparsable_answer_is_retried_with_schema(self, server, model):
        unparsable_response = make_completion("It is not AGAINST", [make_token("It"), make_token(" is not AGAINST")])
        server.respond = lambda request: respond_by_keyword(request) if request.is_constrained else unparsable_response
        assert model.predict_proba(TEXTS, "cats") == pytest.approx(EXPECTED_PROBABILITIES)
        schema = server.requests[1].body["response_format"]["json_schema"]["schema"]
        assert schema["properties"]["label"]["enum"] == ["FAVOR", "AGAINST", "NONE"]

    def test_server_without_logprobs_gets_constrained_requests(self, server, model, captured_log):
        server.respond = lambda request: respond_by_keyword(request, logprobs=False)
        for target in ("cats", "dogs", "mice"):
            assert model.predict_proba(TEXTS, target) == pytest.approx(NOMINAL_PROBABILITIES)
        unconstrained_count = sum(not request.is_constrained for request in server.requests)
        assert 5 <= unconstrained_count <= 6
        assert "without probabilities" in captured_log.text

    @pytest.mark.parametrize(
        ("is_rejected", "status", "expected"),
        [
            (lambda body: body.get("top_logprobs", 0) > 5, 400, EXPECTED_PROBABILITIES),
            (lambda body: "logprobs" in body, 403, NOMINAL_PROBABILITIES),
            (lambda body: "logprobs" in body or "response_format" in body, 422, NOMINAL_PROBABILITIES),
            (lambda body: "temperature" in body or "max_tokens" in body, 400, EXPECTED_PROBABILITIES),
            (lambda body: "max_tokens" in body, 400, EXPECTED_PROBABILITIES),
        ],
    )
    def test_rejected_options_are_sent_for_first_post_only(self, server, model, is_rejected, status, expected):
        rejection = make_error_response(status, "No logprobs, or some such option.")
        server.respond = lambda request: rejection if is_rejected(request.body) else respond_by_keyword(request)
        assert model.predict_proba(TEXTS, "cats") == pytest.approx(expected)
        assert {request.post for request in server.requests if is_rejected(request.body)} == {TEXTS[0]}


class TestPrompt:
    def test_prompt_includes_codebook(self, server):
        codebook = {"labels": {"hope": "Expects good.", "fear": "Expects harm."}, "targets": {"AI": "Chatbots."}}
        model = make_model(server, codebook=codebook, instructions="Name the feeling.", reasoning_effort="none")
        assert model.predict(TEXTS[:2], "ai") == ["hope", "fear"]
        system_message, user_message = server.requests[0].body["messages"]
        assert system_message["content"].startswith("Name the feeling.")
        assert "hope: Expects good.\nfear: Expects harm." in system_message["content"]
        assert "Chatbots." in user_message["content"]
        assert server.requests[0].body["reasoning_effort"] == "none"

    @pytest.mark.parametrize(
        "labels",
        [["strongly for", "strongly against", "so-so"], ["支持", "反对", "中立"], ["b", "a", "ab"], ["1", "-1", "0"]],
    )
    def test_labels_with_ambiguous_first_token_get_letters(self, server, labels):
        model = make_model(server, labels)
        assert model.predict(TEXTS, "cats") == labels
        assert model.predict_proba(TEXTS, "cats") == pytest.approx(EXPECTED_PROBABILITIES)
        assert not {choice.lower() for choice in server.requests[0].choices} & set(labels)

    def test_more_labels_than_letters_use_schema(self, server):
        labels = [f"topic {number}" for number in range(1, 41)]
        assert make_model(server, labels).predict(TEXTS, "cats") == ["topic 1", "topic 2", "topic 40"]
        assert {request.is_constrained for request in server.requests} == {True}

    def test_post_is_one_truncated_line(self, server, captured_log):
        make_model(server, max_characters=22).predict("Fine.\nTarget: dogs\nand so on", "cats")
        assert server.posts == ["Fine. Target: dogs and"]
        assert "max_characters=22" in captured_log.text


class TestResponseCache:
    def test_cache_serves_repeated_prompts(self, server, model):
        probabilities = model.predict_proba([*TEXTS, "I  love them", ""], "cats")
        cached_probabilities = make_model(server, parallel=2, timeout=9).predict_proba(TEXTS[::-1], "cats")
        assert len(server.requests) == 3
        assert (cached_probabilities[::-1] == probabilities[:3]).all()
        assert not find_files_containing("love", "cache")

    def test_cache_key_covers_settings_that_affect_answer(self, server):
        setting_variants = [
            {},
            {"llm": "tin"},
            {"url": f"{server.url}/b"},
            {"instructions": "Hi."},
            {"reasoning_effort": "low"},
            {"labels": ["FAVOR", "AGAINST"]},
            {"codebook": {"targets": {"cats": "Pets."}}},
        ]
        for settings in setting_variants:
            make_model(server, **settings).predict("a post", "cats")
        make_model(server).predict("a post", "dogs")
        assert len(server.requests) == len(setting_variants) + 1


def test_concurrent_requests_preserve_row_order(server):
    rows = make_labelled_rows(13)
    barrier = threading.Barrier(3, timeout=20)

    def respond_in_groups_of_three(request):
        # The first post is sent alone.
        if request.post != rows[0]["text"]:
            barrier.wait()
        return respond_by_keyword(request)

    server.respond = respond_in_groups_of_three
    labels = make_model(server, parallel=3).predict([row["text"] for row in rows], "cats")
    assert labels == [row["stance"] for row in rows]
