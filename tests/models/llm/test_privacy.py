"""`model=llm` sends posts only to the URL that the user sets, and never exposes the API key."""

import pickle
import traceback
from pathlib import Path

import pytest

from stancelab import StanceError, StanceModel
from tests.fake_llm_server import (
    FakeLlmServer,
    make_completion,
    make_error_response,
)
from tests.helpers import write_rows
from tests.models.llm.llm_helpers import (
    EXPECTED_PROBABILITIES,
    STANCES,
    TEXTS,
    find_files_containing,
    make_model,
    prepare_train_arguments,
    remove_arguments_with_prefix,
)

API_KEY = "sk-test-0123456789abcdef"
URL_TEMPLATES_WITH_KEY = ["http://me:{key}@{host}", "http://{host}?key={key}"]


@pytest.fixture
def other_server():
    """A second server, to which no post should be sent."""
    with FakeLlmServer() as running_server:
        yield running_server


@pytest.mark.parametrize("missing_key", ["url", "llm"])
def test_required_setting_has_no_default(server, cli, monkeypatch, missing_key):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    arguments = remove_arguments_with_prefix(prepare_train_arguments(server), f"model.{missing_key}=")
    assert f"model.{missing_key}=" in cli(*arguments, expect_success=False).err
    assert not server.requests


def test_saved_model_uses_only_explicit_url(server, other_server, cli, monkeypatch):
    cli(*prepare_train_arguments(other_server, "logger=none", "model.examples=2"))
    other_server.requests.clear()
    monkeypatch.setenv("OPENAI_BASE_URL", other_server.url)
    write_rows("new.csv", [{"text": text, "target": "birds"} for text in TEXTS])
    assert "--url" in cli("predict", "run", "new.csv", "-o", "out.csv", expect_success=False).err
    assert not Path("out.csv").exists()
    with pytest.raises(StanceError, match="url="):
        StanceModel.load("run").predict(TEXTS, "birds")
    rows = cli("predict", "run", "new.csv", "--url", server.url).parse_rows()
    assert [row["predicted_stance"] for row in rows] == STANCES
    assert StanceModel.load("run", url=server.url).predict(TEXTS, "birds") == STANCES
    cli("report", "run", "-o", "report.html")
    assert len(server.requests) == 3
    assert not other_server.requests


def test_cached_predictions_are_not_reused_for_other_url(server, model, cli):
    model.save("model")
    write_rows("new.csv", [{"text": TEXTS[0], "target": "birds"}])
    assert cli("predict", "model", "new.csv", "--url", server.url).parse_rows()[0]["predicted_stance"] == "FAVOR"
    server.respond = lambda request: make_completion("NONE")
    assert cli("predict", "model", "new.csv", "--url", f"{server.url}/b").parse_rows()[0]["predicted_stance"] == "NONE"


def test_client_ignores_environment_variables(server, other_server, monkeypatch):
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, other_server.url.removesuffix("/v1"))
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, API_KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: {API_KEY}\nX-Secret: {API_KEY}")
    assert make_model(server).predict(TEXTS, "cats") == STANCES
    assert API_KEY not in repr(server.requests)
    assert "authorization" not in server.requests[0].headers
    assert not other_server.requests


def test_client_does_not_follow_redirect(server, other_server, model):
    server.respond = lambda request: make_error_response(307, Location=f"{other_server.url}/chat/completions")
    with pytest.raises(StanceError, match="redirect"):
        model.predict(TEXTS, "cats")
    assert not other_server.requests


@pytest.mark.slow
def test_api_key_appears_only_in_authorization_header(server, cli, monkeypatch):
    monkeypatch.setenv("STANCELAB_LLM_KEY", API_KEY + "\n")
    cli_result = cli(*prepare_train_arguments(server, "logger=wandb"))
    assert {request.headers["authorization"] for request in server.requests} == {f"Bearer {API_KEY}"}
    assert list(Path("run").rglob("*.wandb"))
    assert list(Path("cache/llm").iterdir())
    assert API_KEY not in cli_result.out + cli_result.err
    assert not find_files_containing(API_KEY)


@pytest.mark.parametrize(
    "response",
    [
        make_error_response(401, API_KEY[:12]),
        make_error_response(400, API_KEY),
        make_error_response(500, "." * 185 + API_KEY),
        make_completion(API_KEY),
    ],
)
def test_api_key_echoed_by_server_is_redacted(server, monkeypatch, response):
    monkeypatch.setenv("STANCELAB_LLM_KEY", API_KEY)
    server.respond = lambda request: response
    with pytest.raises(StanceError) as error_info:
        make_model(server).predict(TEXTS, "cats")
    assert API_KEY[:12] not in "".join(traceback.format_exception(error_info.value))


def test_malformed_api_key_is_not_in_error_message(server, monkeypatch):
    monkeypatch.setenv("STANCELAB_LLM_KEY", f"{API_KEY}\nmore")
    with pytest.raises(StanceError, match="STANCELAB_LLM_KEY") as error_info:
        make_model(server).predict(TEXTS, "cats")
    assert API_KEY not in str(error_info.value)


@pytest.mark.parametrize("url_template", [*URL_TEMPLATES_WITH_KEY, "{host}/{key}"])
def test_url_with_credentials_is_rejected_without_exposing_them(server, model, cli, url_template):
    url = url_template.format(key=API_KEY, host=server.url.removeprefix("http://"))
    cli_result = cli(*prepare_train_arguments(server, f"model.url='{url}'"), expect_success=False)
    model.save("model")
    with pytest.raises(StanceError, match="server URL") as load_error:
        StanceModel.load("model", url=url)
    with pytest.raises(StanceError, match="server URL") as train_error:
        make_model(server, url=url)
    tracebacks = [*traceback.format_exception(load_error.value), *traceback.format_exception(train_error.value)]
    assert "server URL" in cli_result.err
    assert API_KEY not in "".join([cli_result.out, cli_result.err, *tracebacks])
    assert not find_files_containing(API_KEY)
    assert not server.requests


@pytest.mark.parametrize("url_template", URL_TEMPLATES_WITH_KEY)
def test_sweep_rejects_url_with_credentials_before_recording_it(server, cli, url_template):
    url = url_template.format(key=API_KEY, host=server.url.removeprefix("http://"))
    cli_result = cli("train", "-m", "model=llm", f"model.url={url}", "model.llm=tiny", "seed=0,1", expect_success=False)
    assert "no user name, password or query" in cli_result.err
    assert API_KEY not in cli_result.out + cli_result.err
    assert not find_files_containing(API_KEY)


def test_pickled_model_works_without_storing_api_key(server, monkeypatch):
    monkeypatch.setenv("STANCELAB_LLM_KEY", API_KEY)
    model = make_model(server)
    model.predict("a post", "cats")
    pickled_model = pickle.dumps(model)
    assert API_KEY.encode() not in pickled_model
    assert pickle.loads(pickled_model).predict_proba(TEXTS, "cats") == pytest.approx(EXPECTED_PROBABILITIES)
