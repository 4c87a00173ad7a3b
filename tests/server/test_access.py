"""Who may call the server, and the command's arguments. Every request goes to the test's own server on loopback."""

import http.client
import socket

import pytest

from stancelab import StanceError
from stancelab.server.access import resolve_token
from stancelab.server.file_routes import MAX_UPLOAD_BYTES
from stancelab.server.schemas import MAX_BODY_BYTES
from tests.server.server_helpers import TARGET, serve_in_thread

TOKEN = "a-token-for-this-test"


@pytest.fixture(scope="module")
def token_client(svm_run_directory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("STANCELAB_TOKEN", TOKEN)
        with serve_in_thread(svm_run_directory) as client:
            monkeypatch.undo()
            yield client


@pytest.mark.parametrize(
    ("host", "status_code"),
    [("localhost:9000", 200), ("[::1]:9000", 200), ("example.test", 403), ("localhost.example.test", 403), ("", 403)],
)
def test_host_header_must_be_loopback(client, host, status_code):
    assert client.get("/health", headers={"Host": host}).status_code == status_code


@pytest.mark.parametrize("origin", ["http://example.test", "null", "http://127.0.0.1:1"])
def test_origin_of_another_site_is_refused(client, origin):
    assert client.post("/files", content=b"text\na\n", headers={"Origin": origin}).status_code == 403


def test_own_origin_is_accepted(client):
    headers = {"Origin": str(client.base_url).rstrip("/")}
    assert client.post("/predict", json={"texts": "a", "target": TARGET}, headers=headers).status_code == 200


@pytest.mark.parametrize("path", ["/static/..%2Fapp.py", "/static/review.html", "/files/..%2F..%2Fx/output", "/docs"])
def test_request_names_no_file(client, path):
    assert client.get(path).status_code == 404


def test_page_may_load_only_its_own_files(client):
    assert client.get("/").headers["content-security-policy"].startswith("default-src 'self';")


@pytest.mark.parametrize(("path", "limit"), [("/predict", MAX_BODY_BYTES), ("/files", MAX_UPLOAD_BYTES)])
def test_body_over_the_limit_is_refused_before_it_is_sent(client, path, limit):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request("POST", path, headers={"Content-Length": str(limit + 1), "Content-Type": "application/json"})
    assert connection.getresponse().status == 413
    connection.close()


def test_upload_may_be_larger_than_a_json_body(client):
    response = client.post("/files", params={"name": "a.parquet"}, content=bytes(MAX_BODY_BYTES + 1))
    assert response.status_code == 202


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_resolve_token_makes_one_for_any_address_but_loopback(address):
    assert len({resolve_token(address, None), resolve_token(address, ""), None}) == 3
    assert resolve_token(address, TOKEN) == TOKEN


def test_resolve_token_refuses_a_short_token():
    with pytest.raises(StanceError, match="STANCELAB_TOKEN must be 16"):
        resolve_token("127.0.0.1", "secret")


@pytest.mark.parametrize("path", ["/", "/health", "/model", "/openapi.json", "/?token=wröng"])
def test_token_is_needed_for_every_path(token_client, path):
    token_client.cookies.clear()
    assert token_client.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_token_in_a_header_is_accepted_under_any_host_name(token_client):
    headers = {"Authorization": f"Bearer {TOKEN}", "Host": "lab.example.test"}
    assert token_client.get("/health", headers=headers).json()["status"] == "ok"


def test_token_in_the_address_becomes_a_cookie(token_client):
    response = token_client.get("/", params={"token": TOKEN}, follow_redirects=True)
    assert (response.status_code, response.url.query) == (200, b"")
    assert token_client.get("/model").status_code == 200
    assert token_client.get("/model", headers={"Origin": "http://example.test"}).status_code == 403


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "Name a RUN"),
        (["missing"], "missing contains no model"),
        (["RUN", "--code", "coding"], "a coder must not see"),
        (["--code", "coding", "--posts", "a.csv"], "--posts cannot be combined with --code"),
        (["--code", "missing"], "missing is no directory with a workbook"),
        (["RUN", "--coder", "1"], "--coder needs --code"),
        (["RUN", "--corrections", "a.csv"], "--corrections needs --posts"),
        (["RUN", "--posts", "missing.csv"], "missing.csv does not exist"),
        (["RUN", "--posts", "a.csv", "--corrections", "a.xlsx"], "--corrections must end in"),
        (["RUN", "--target", "Ferries"], "Unknown target"),
        (["RUN", "--language", "klingon"], "--language must be one of"),
        (["RUN", "--codebook", "codebook.yaml"], "--codebook is for zero-shot"),
    ],
)
def test_serve_names_the_cause_of_invalid_arguments(cli, svm_run_directory, argv, message):
    argv = [svm_run_directory if argument == "RUN" else argument for argument in argv]
    assert message in cli("serve", *argv, "--port", "0", expect_success=False).err


def test_serve_reports_a_port_in_use(cli, svm_run_directory):
    with socket.create_server(("127.0.0.1", 0)) as other_socket:
        port = other_socket.getsockname()[1]
        assert (
            f"Cannot listen on 127.0.0.1, port {port}"
            in cli("serve", svm_run_directory, "--port", port, expect_success=False).err
        )


def test_serve_names_the_missing_extra(cli, svm_run_directory, monkeypatch):
    monkeypatch.setattr("stancelab.commands.serve.find_spec", lambda name: None)
    assert "pip install '.[serve]'" in cli("serve", svm_run_directory, expect_success=False).err
