"""The routes under /files."""

import gzip
import json
import threading
from pathlib import Path

import pytest

import stancelab
from stancelab import StanceModel
from stancelab.inference import file_jobs
from tests import fake_llm_server
from tests.helpers import read_rows, write_rows
from tests.server.server_helpers import ARABIC_TEXT, TARGET, make_unlabelled_rows, run_job, serve_in_thread, wait_until

ROWS = [*make_unlabelled_rows(12), {"id": "blank", "target": TARGET, "text": ""}]


def download_output(client, job):
    return client.get(f"/files/{job['id']}/output")


@pytest.mark.parametrize(("suffix", "flags"), [("csv", ["--explain"]), ("jsonl", []), ("parquet", [])])
def test_file_job_writes_what_predict_writes(client, cli, svm_run_directory, suffix, flags):
    content = Path(write_rows("posts.csv", ROWS)).read_bytes()
    cli("predict", svm_run_directory, "posts.csv", "--confidence", *flags, "-o", f"expected.{suffix}")
    job = run_job(client, content, name="posts.csv", format=suffix, explain=bool(flags))
    assert (job["row_count"], job["labelled_count"], job["unlabelled_count"]) == (13, 13, 1)
    assert download_output(client, job).content == Path(f"expected.{suffix}").read_bytes()


def test_file_job_gives_a_row_for_each_post_and_target(client):
    job = run_job(client, b"text\nI love it\n", target=[TARGET, "Buses"], format="jsonl")
    assert [json.loads(line)["target"] for line in download_output(client, job).iter_lines()] == [TARGET, "Buses"]
    assert (job["row_count"], job["labelled_count"]) == (2, 2)


def test_file_job_reads_a_compressed_file_with_the_given_options(client):
    content = gzip.compress(json.dumps({"words": "I hate it"}).encode())
    job = run_job(client, content, name="帖子.jsonl.gz", target=TARGET, text_column="words", format="jsonl")
    response = download_output(client, job)
    assert response.json()["predicted_stance"] == "AGAINST"
    assert response.headers["content-disposition"].endswith("%E5%B8%96%E5%AD%90-labelled.jsonl")


def test_file_job_has_the_notes_that_predict_prints(client):
    rows = [*ROWS, {"id": "arabic", "target": TARGET, "text": ARABIC_TEXT}]
    notes = run_job(client, Path(write_rows("posts.csv", rows)).read_bytes(), name="posts.csv")["notes"]
    assert notes[0] == "Read posts.csv: text from 'text', target from 'target'"
    assert notes[1].startswith("1 of 13 posts have no prediction")


def test_upload_without_a_body_is_refused(client):
    assert client.post("/files").status_code == 422


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "posts.csv is empty"),
        (b"a,b\n1,2\n", "posts.csv has no header with a text column"),
        (b"text,target\nI love it,Ferries\n", "posts.csv, line 2: Unknown target"),
        (b"PK\x03\x04 damaged", "posts.csv cannot be read"),
    ],
)
def test_file_job_names_the_users_file_in_its_error(client, content, message):
    job = run_job(client, content, name="posts.csv")
    assert job["error"].startswith(message)
    assert download_output(client, job).status_code == 409


@pytest.mark.parametrize("name", ["../../posts.csv", "..", "a\r\nb: c.csv", "a\0.csv", "C:\\data\\posts.csv"])
def test_upload_name_becomes_no_path_or_header(client, name):
    response = download_output(client, run_job(client, b"text\nI love it\n", name=name, target=TARGET))
    assert "FAVOR" in response.text
    assert "b" not in response.headers
    assert list(Path().iterdir()) == []


def test_deleted_job_stops_and_leaves_no_file(svm_run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(file_jobs, "MAX_UNFINISHED_JOBS", 1)
    release_event = threading.Event()
    original_predict = StanceModel.predict_posts
    with serve_in_thread(svm_run_directory) as client:
        monkeypatch.setattr(
            StanceModel, "predict_posts", lambda *arguments: release_event.wait(60) and original_predict(*arguments)
        )
        job_id = client.post("/files", params={"target": TARGET}, content=b"text\nI love it\n").json()["id"]
        wait_until(lambda: client.get(f"/files/{job_id}").json()["state"] == "labelling")
        status_codes = [client.post("/files", content=b"").status_code, client.delete(f"/files/{job_id}").status_code]
        release_event.set()
        assert status_codes == [429, 204]
        assert client.get(f"/files/{job_id}").status_code == 404
        wait_until(lambda: not list(tmp_path.glob("stancelab-uploads-*/*")))
    assert list(tmp_path.iterdir()) == []


def test_file_job_has_an_error_column_if_a_language_model_rejects_a_post():
    def respond(request):
        return (
            fake_llm_server.make_error_response(400, "Filtered.")
            if "rude" in request.post
            else default_respond(request)
        )

    with fake_llm_server.FakeLlmServer() as server:
        default_respond = server.respond
        server.respond = respond
        stancelab.train(None, model="llm", settings={"model.url": server.url, "model.llm": "tiny"}).save("llm")
        with serve_in_thread("llm", "--url", server.url) as client:
            assert server.requests == []
            job = run_job(client, b"text\nI love it\nI hate it\nrude\n", target=TARGET)
            Path("output.csv").write_bytes(download_output(client, job).content)
    rows = read_rows("output.csv", ",")
    assert [row["predicted_stance"] for row in rows] == ["FAVOR", "AGAINST", ""]
    assert "Filtered." in rows[2]["error"]
