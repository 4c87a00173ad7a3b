"""`model=llm` with servers that reject posts, change models, return reasoning or truncate prompts."""

from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab import StanceError
from tests.fake_llm_server import (
    Response,
    make_completion,
    make_error_response,
    make_token,
    respond_by_keyword,
)
from tests.helpers import read_metrics, read_rows, write_rows
from tests.models.llm.llm_helpers import STANCES, VERB_BY_STANCE, make_model

BLOCKED_TEXT = "I love forbidden things"


def make_rows(row_count, seed=0):
    """Return labelled rows about one target."""
    letters = np.random.default_rng(seed).choice(list("bcdfgkmnprs"), (row_count, 12))
    labels = [STANCES[index % 3] for index in range(row_count)]
    return [
        {"text": f"I {VERB_BY_STANCE[label]} {''.join(word)}", "target": "cats", "stance": label}
        for label, word in zip(labels, letters, strict=True)
    ]


def make_texts(text_count):
    """Return texts that cycle through the stances."""
    return [row["text"] for row in make_rows(text_count)]


def prepare_predict_arguments(server, texts, **columns):
    """Save a model and a file of `texts`, and return the command line that predicts them."""
    make_model(server).save("model")
    write_rows("posts.csv", [{"text": text, "target": "cats", **columns} for text in texts])
    return ["predict", "model", "posts.csv", "--url", server.url]


def get_train_arguments(server, *overrides):
    """Return the command line that trains on train.csv with sequential requests."""
    model_overrides = ["model=llm", f"model.url={server.url}", "model.llm=tiny", "model.retries=0", "model.parallel=1"]
    return ["train", *model_overrides, "data=custom", "data.train=train.csv", "cv.folds=3", "logger=none", *overrides]


def make_filtering_responder(response):
    """Return a responder that sends `response` for a blocked post."""
    return lambda request: response if "forbidden" in request.post else respond_by_keyword(request)


def make_constant_responder(served_model, label):
    """Return a responder that always answers `label`, under the model name `served_model`."""
    return lambda request: make_completion(label, [make_token(label, 0.9)], model=served_model)


def make_failing_responder(server, request_count, respond, failure):
    """Return a responder that uses `respond` for the first `request_count` requests, then sends `failure`."""
    return lambda request: respond(request) if len(server.requests) <= request_count else failure


class TestRejectedPosts:
    @pytest.mark.parametrize("index", [0, 3])
    @pytest.mark.parametrize(
        ("response", "expected_error"),
        [
            *[
                (make_error_response(status, "Flagged."), f"status {status}: 'Flagged.'")
                for status in (400, 403, 451, 500)
            ],
            (make_completion("I cannot help with that."), "the answer 'I cannot help with that.' is not a label"),
        ],
    )
    def test_predict_gives_rejected_post_an_error_cell(self, server, cli, response, expected_error, index):
        texts = make_texts(3)
        texts.insert(index, BLOCKED_TEXT)
        arguments = prepare_predict_arguments(server, texts)
        server.respond = make_filtering_responder(response)
        # In the second run, the rejected post is the only one that is not cached.
        for _ in range(2):
            cli_result = cli(*arguments)
            rows = cli_result.parse_rows()
            rejected_row = rows.pop(index)
            assert (rejected_row["predicted_stance"], rejected_row["p_favor"]) == ("", "")
            assert rejected_row["error"].startswith(expected_error)
            assert [(row["predicted_stance"], row["error"]) for row in rows] == [(label, "") for label in STANCES]
            assert "no label for 1 of 4 posts" in cli_result.err

    def test_predict_retries_only_rejected_post(self, server, cli):
        arguments = prepare_predict_arguments(server, [*make_texts(3), BLOCKED_TEXT])
        server.respond = make_filtering_responder(make_error_response(400))
        cli(*arguments)
        server.respond = respond_by_keyword
        server.requests.clear()
        assert "error" not in cli(*arguments).parse_rows()[0]
        assert server.posts == [BLOCKED_TEXT]

    def test_predict_keeps_input_column_named_error(self, server, cli):
        server.respond = make_filtering_responder(make_error_response(400, "Flagged."))
        row = cli(*prepare_predict_arguments(server, [BLOCKED_TEXT, *make_texts(3)], error="mine")).parse_rows()[0]
        assert (row["error"], row["prediction_error"]) == ("mine", "status 400: 'Flagged.'")

    def test_predict_tolerates_rejected_posts_sorted_first(self, server):
        server.respond = make_filtering_responder(make_error_response(403))
        texts = [f"{BLOCKED_TEXT} {index}" for index in range(12)] + make_texts(18)
        assert make_model(server).predict(texts, "cats") == [""] * 12 + STANCES * 6

    def test_predict_stops_if_most_posts_are_rejected(self, server, cli):
        arguments = prepare_predict_arguments(server, [BLOCKED_TEXT, f"{BLOCKED_TEXT} too", *make_texts(1)])
        server.respond = make_filtering_responder(make_error_response(400, "Flagged."))
        assert "no label for 2 of 3 posts" in cli(*arguments, "-o", "out.csv", expect_success=False).err
        assert not Path("out.csv").exists()

    @pytest.mark.parametrize("status", [400, 403, 500])
    def test_predict_stops_if_server_starts_to_reject_every_post(self, server, status):
        server.respond = make_failing_responder(
            server, 7, respond_by_keyword, make_error_response(status, "No credit.")
        )
        with pytest.raises(StanceError, match=r"labelled before.*No credit"):
            make_model(server, parallel=1).predict(make_texts(9), "cats")

    def test_error_message_hides_parts_of_key(self, server, monkeypatch):
        monkeypatch.setenv("STANCELAB_LLM_KEY", "sk-test-0123456789abcdef")
        server.respond = lambda request: make_error_response(403, "Key sk-test-01*** or ***cdef lacks access.")
        with pytest.raises(StanceError, match=r"'Key \[key\] or \[key\] lacks access\.'.*STANCELAB_LLM_KEY"):
            make_model(server).predict("a post", "cats")

    def test_train_reports_rejected_rows_as_unscored(self, server, cli):
        blocked_row = {"text": BLOCKED_TEXT, "target": "cats", "stance": "AGAINST"}
        write_rows("train.csv", [*make_rows(12), blocked_row])
        write_rows("test.csv", [*make_rows(3, seed=1), blocked_row])
        server.respond = make_filtering_responder(make_error_response(400))
        cli(*get_train_arguments(server, "data.test=test.csv", "hydra.run.dir=runs/filtered"))
        metrics = read_metrics("runs/filtered")
        for split, row_count in (("cv", 12), ("test", 3)):
            assert [metrics[split][key] for key in ("accuracy", "rows", "failed_rows")] == [100, row_count, 1]
        assert [row["Stance"] for row in read_rows("runs/filtered/predictions.tsv")] == [*STANCES, ""]

        server.respond = respond_by_keyword
        cli(*get_train_arguments(server, "data.test=test.csv", "name=whole", "hydra.run.dir=runs/whole"))
        cli("report", "runs", "-o", "report.html")
        assert "Some runs leave out rows" in Path("report.html").read_text(encoding="utf-8")

    def test_student_trains_without_posts_that_teacher_rejects(self, server):
        server.respond = make_filtering_responder(make_error_response(400))
        teacher = {"model": "llm", "url": server.url, "llm": "tiny"}
        settings = {"model.teacher": teacher, "cv.folds": 2, "trainer.workers": 1}
        unlabelled = {"text": [BLOCKED_TEXT, *make_texts(30)]}
        student = stancelab.train(None, unlabelled=unlabelled, model="svm", target="cats", settings=settings)
        assert student.predict(["I love it", "I hate it", "I saw it"]) == STANCES


class TestServedModel:
    @pytest.mark.parametrize("first_model", ["tiny", "first.gguf"])
    def test_resumed_predict_uses_only_new_model(self, server, cli, first_model):
        arguments = prepare_predict_arguments(server, make_texts(9))
        server.respond = make_failing_responder(
            server, 4, make_constant_responder(first_model, "FAVOR"), make_error_response(503)
        )
        cli(*arguments, expect_success=False)
        server.respond = make_constant_responder("second.gguf", "AGAINST")
        assert {row["predicted_stance"] for row in cli(*arguments).parse_rows()} == {"AGAINST"}

    def test_finished_predict_is_not_reused_for_other_loaded_model(self, server, cli):
        arguments = prepare_predict_arguments(server, make_texts(6))
        for served_model, label in [("first.gguf", "FAVOR"), ("second.gguf", "AGAINST"), ("first.gguf", "FAVOR")]:
            server.respond = make_constant_responder(served_model, label)
            server.requests.clear()
            assert {row["predicted_stance"] for row in cli(*arguments).parse_rows()} == {label}
        assert len(server.requests) == 1

    def test_predict_stops_if_model_changes_midway(self, server):
        model = make_model(server, parallel=1)
        server.respond = make_failing_responder(
            server, 3, make_constant_responder("tiny", "FAVOR"), make_constant_responder("second.gguf", "AGAINST")(None)
        )
        with pytest.raises(StanceError, match=r"now answers as 'second\.gguf'.*'tiny'"):
            model.predict(make_texts(6), "cats")
        assert model.predict(make_texts(6), "cats") == ["AGAINST"] * 6

    def test_resumed_train_reuses_no_fold_of_other_model(self, server, cli):
        write_rows("train.csv", make_rows(12))
        arguments = get_train_arguments(server, "hydra.run.dir=run")
        server.respond = make_failing_responder(
            server, 6, make_constant_responder("first.gguf", "FAVOR"), make_error_response(503)
        )
        cli(*arguments, expect_success=False)
        server.respond = make_constant_responder("second.gguf", "AGAINST")
        cli(*arguments)
        assert np.sum(read_metrics("run")["cv"]["confusion"], 0).tolist() == [0, 12, 0]


class TestRequestOptions:
    @pytest.mark.parametrize("faulty_request_number", [1, 3])
    def test_reply_without_logprobs_changes_no_other_prompt(self, server, faulty_request_number):
        server.respond = lambda request: respond_by_keyword(
            request, logprobs=len(server.requests) != faulty_request_number
        )
        probabilities = make_model(server, parallel=1).predict_proba(make_texts(9), "cats")
        assert probabilities.max(1) == pytest.approx([0.8] * 9)
        assert [request.is_constrained for request in server.requests].count(True) == 1

    def test_rejected_request_changes_no_later_options(self, server):
        server.respond = lambda request: (
            make_error_response(400) if len(server.requests) == 2 else respond_by_keyword(request)
        )
        make_model(server, parallel=1).predict(make_texts(9), "cats")
        assert {request.body["top_logprobs"] for request in server.requests} == {20}

    def test_each_temperature_gets_new_request(self, server):
        for settings in ({}, {"temperature": 0.6}, {"temperature": None}):
            make_model(server, **settings).predict("a post", "cats")
        assert [request.body.get("temperature", "absent") for request in server.requests] == [0, 0.6, "absent"]

    def test_max_completion_tokens_is_sent_with_logprobs(self, server):
        server.respond = lambda request: (
            make_error_response(400) if "max_tokens" in request.body else respond_by_keyword(request)
        )
        assert make_model(server, temperature=0.6).predict_proba("I love it", "cats")[0, 0] == pytest.approx(0.8)
        assert {"max_completion_tokens", "logprobs", "temperature"} <= set(server.requests[-1].body)


def make_message_responder(message, finish_reason="stop"):
    """Return a responder that always sends `message`."""
    return lambda request: Response({"choices": [{"message": message, "finish_reason": finish_reason}]})


class TestReasoning:
    @pytest.mark.parametrize(
        "message",
        [
            {"content": None, "reasoning_content": "AGAINST"},
            {"content": "", "reasoning_content": 'Maybe FAVOR? No.\n```json\n{\n "label": "AGAINST"\n}\n```'},
            {"content": "\n", "reasoning": "The author is not in FAVOR.\n**AGAINST**"},
            {"content": "AGAINST", "reasoning_content": "FAVOR"},
        ],
    )
    def test_answer_is_read_from_reasoning_if_content_is_empty(self, server, message):
        server.respond = make_message_responder(message)
        assert make_model(server).predict("a post", "cats") == ["AGAINST"]

    @pytest.mark.parametrize(("reasoning", "finish_reason"), [("It could be\nFAVOR", "length"), ("Not FAVOR", "stop")])
    def test_unfinished_reasoning_is_no_answer(self, server, reasoning, finish_reason):
        server.respond = make_message_responder({"content": None, "reasoning_content": reasoning}, finish_reason)
        with pytest.raises(StanceError, match="no label"):
            make_model(server).predict("a post", "cats")


def make_truncating_responder(max_tokens, drops_oldest_turn=False):
    """Return a responder that counts each word as a token, and silently truncates a prompt to `max_tokens`."""

    def respond(request):
        token_counts = [len(message["content"].split()) for message in request.body["messages"]]
        while drops_oldest_turn and sum(token_counts) > max_tokens and len(token_counts) > 2:
            token_counts.pop(1)
        response = respond_by_keyword(request)
        response.body["usage"] = {"prompt_tokens": min(sum(token_counts), max_tokens)}
        return response

    return respond


class TestTruncation:
    def test_truncated_prompt_gets_error_cell(self, server, cli):
        server.respond = make_truncating_responder(400)
        texts = ["I love " + "this " * word_count for word_count in (1, 250, 330, 240)]
        rows = cli(*prepare_predict_arguments(server, texts)).parse_rows()
        assert [row["predicted_stance"] for row in rows] == ["FAVOR", "FAVOR", "", "FAVOR"]
        assert rows[2]["error"].startswith("the server truncated the prompt to 400 tokens")

    def test_dropped_examples_stop_training(self, server, cli):
        write_rows("train.csv", make_rows(30))
        server.respond = make_truncating_responder(150, drops_oldest_turn=True)
        assert (
            "truncated the prompt" in cli(*get_train_arguments(server, "model.examples=12"), expect_success=False).err
        )

    def test_truncation_check_costs_one_request_for_equal_prompts(self, server):
        server.respond = make_truncating_responder(4000)
        make_model(server).predict([f"{index} I love " + "this " * 200 for index in range(10)], "cats")
        assert len(server.requests) == 10 + 1


def test_answer_is_read_from_multipart_content(server):
    thinking_part = {"type": "thinking", "thinking": [{"type": "text", "text": "FAVOR"}]}
    server.respond = lambda request: make_completion([thinking_part, {"type": "text", "text": "AGAINST"}])
    assert make_model(server).predict(make_texts(2), "cats") == ["AGAINST"] * 2
