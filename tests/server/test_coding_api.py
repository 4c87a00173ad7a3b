"""The routes under /coding, and how other commands read the label log."""

import shutil
from pathlib import Path

import openpyxl
import pytest

import stancelab
from tests.helpers import REPOSITORY_ROOT
from tests.server.server_helpers import get_true_label, make_unlabelled_rows, put_label, serve_in_thread

POSTS = [row | {"area": f"area {index % 3}"} for index, row in enumerate(make_unlabelled_rows(120))]
WORKBOOK_PATH = Path("coding/coder-1.xlsx")
LABEL_LOG_PATH = Path("coding/coder-1.label-log.jsonl")


@pytest.fixture
def sampled_rows():
    return stancelab.sample(POSTS, 30, coders=2, overlap=10, show="area", output="coding")


@pytest.fixture
def client(sampled_rows):
    with serve_in_thread("--code", Path("coding").resolve(), "--coder", 1) as client:
        yield client


def get_post(client, index):
    return client.get(f"/coding/posts/{index}").json()["post"]


def label_first_posts(client, post_count):
    for index in range(post_count):
        post = get_post(client, index)
        put_label(client, "coding", post, get_true_label(post["text"])).raise_for_status()


def edit_workbook(path, edit_rows):
    """Save the first sheet as `edit_rows` returns it, given a list of dicts."""
    workbook = openpyxl.load_workbook(path)
    sheet = workbook.worksheets[0]
    header, *rows = sheet.values
    for row_number, row in enumerate(edit_rows([dict(zip(header, row, strict=True)) for row in rows]), 2):
        for column, cell in enumerate(row.values(), 1):
            sheet.cell(row_number, column).value = cell
    workbook.save(path)


def fill_true_labels(rows, row_count=20):
    return [row | {"stance": get_true_label(row["text"])} for row in rows[:row_count]] + rows[row_count:]


def test_coding_shows_the_posts_in_the_drawn_order_even_if_the_workbook_is_sorted(client, sampled_rows):
    edit_workbook(WORKBOOK_PATH, lambda rows: sorted(rows, key=lambda row: row["text"]))
    posts = [get_post(client, index) for index in range(20)]
    assert [(post["text"], post["shown_cells"]) for post in posts] == [
        (row["text"], {"area": row["area"]}) for row in sampled_rows if row["coder"] == "coder-1"
    ]
    assert client.get("/coding/posts/20").status_code == 404


def test_coding_server_has_no_model(client):
    assert [client.post("/predict").status_code, client.get("/review/posts").status_code] == [404, 404]


@pytest.mark.parametrize("source", [WORKBOOK_PATH, LABEL_LOG_PATH, Path("download.xlsx")], ids=str)
def test_agree_and_estimate_read_the_labels_as_those_of_a_workbook(client, svm_model, source):
    Path("expected").mkdir()
    expected_path = shutil.copy(WORKBOOK_PATH, "expected")
    original_content = WORKBOOK_PATH.read_bytes()
    edit_workbook(expected_path, lambda rows: fill_true_labels(rows, 15))
    edit_workbook("coding/coder-2.xlsx", fill_true_labels)
    put_label(client, "coding", get_post(client, 0), "NONE")
    put_label(client, "coding", get_post(client, 0), "FAVOR")
    label_first_posts(client, 16)
    put_label(client, "coding", get_post(client, 15), None)
    Path("download.xlsx").write_bytes(client.get("/coding/workbook").content)

    def get_results(path):
        files = {"first": path, "second": "coding/coder-2.xlsx"}
        agreement = stancelab.agree(files)
        return agreement["shared"], agreement["agreement"], stancelab.estimate(svm_model, POSTS, files)

    assert get_results(source) == get_results(expected_path)
    assert WORKBOOK_PATH.read_bytes() == original_content


def test_train_reads_the_workbook_with_its_new_labels(client, cli):
    argv = ["train", "data=custom", f"data.train={WORKBOOK_PATH}", "model=majority", "logger=none", "hydra.run.dir=run"]
    label_first_posts(client, 12)
    assert "12 training" in cli(*argv).err
    label_first_posts(client, 13)
    assert "finished run with other settings or data" in cli(*argv, expect_success=False).err


def test_coding_continues_after_the_labels_in_the_workbook(client):
    edit_workbook(WORKBOOK_PATH, lambda rows: fill_true_labels(rows, 4))
    progress = client.get("/coding/description").json()["progress"]
    assert progress == {"post_count": 20, "labelled_count": 4, "next_index": 4}


def test_later_of_page_and_spreadsheet_wins(client):
    put_label(client, "coding", get_post(client, 0), "FAVOR", notes="Sarcasm?")
    edit_workbook(WORKBOOK_PATH, lambda rows: [rows[0] | {"stance": "AGAINST"}])
    assert (get_post(client, 0)["label"], get_post(client, 0)["notes"]) == ("AGAINST", "Sarcasm?")
    put_label(client, "coding", get_post(client, 0), "NONE")
    assert (get_post(client, 0)["label"], get_post(client, 0)["notes"]) == ("NONE", "Sarcasm?")


def test_invalid_label_updates_save_nothing(client):
    first_post = get_post(client, 0)
    status_codes = [
        put_label(client, "coding", get_post(client, 1), "FAVOR").status_code,
        put_label(client, "coding", first_post | {"key": get_post(client, 1)["key"]}, "FAVOR").status_code,
        put_label(client, "coding", first_post | {"label": "NONE"}, "FAVOR").status_code,
        put_label(client, "coding", first_post, "maybe").status_code,
        put_label(client, "coding", first_post, "FAVOR", notes="a" * 10_001).status_code,
    ]
    assert status_codes == [409, 409, 409, 422, 422]
    assert not LABEL_LOG_PATH.exists()


def test_label_that_cannot_be_written_is_not_confirmed(client, monkeypatch):
    def raise_disk_error(descriptor):
        raise OSError("No space left on device")

    label_first_posts(client, 1)
    content = LABEL_LOG_PATH.read_bytes()
    monkeypatch.setattr("os.fsync", raise_disk_error)
    assert put_label(client, "coding", get_post(client, 1), "NONE").status_code == 503
    assert get_post(client, 1)["label"] is None
    assert LABEL_LOG_PATH.read_bytes() == content


@pytest.mark.parametrize(("removed_byte_count", "expected_index"), [(1, 3), (30, 2)])
def test_coding_continues_after_a_truncated_log(client, removed_byte_count, expected_index):
    label_first_posts(client, 3)
    LABEL_LOG_PATH.write_bytes(LABEL_LOG_PATH.read_bytes()[:-removed_byte_count])
    assert client.get("/coding/description").json()["progress"]["next_index"] == expected_index
    label_first_posts(client, 4)
    LABEL_LOG_PATH.touch()
    assert client.get("/coding/description").json()["progress"]["next_index"] == 4


def test_damaged_log_is_refused(sampled_rows, cli):
    LABEL_LOG_PATH.write_text("stance: FAVOR\n")
    assert "line 1: not an entry of a label log" in cli("agree", "coding/*.xlsx", expect_success=False).err


def test_second_server_for_one_coder_is_refused(client, cli):
    cli_result = cli("serve", "--code", "coding", "--coder", "coder-1", "--port", 0, expect_success=False)
    assert "Another stancelab serve is writing" in cli_result.err


@pytest.mark.parametrize("argv", [[], ["--coder", "3"]])
def test_serve_lists_the_coders(sampled_rows, cli, argv):
    assert (
        "--coder must be one of '1', '2'"
        in cli("serve", "--code", "coding", *argv, "--port", 0, expect_success=False).err
    )


def test_serve_refuses_a_workbook_with_a_column_sorted_alone(sampled_rows, cli):
    def sort_texts(rows):
        return [row | {"text": text} for row, text in zip(rows, sorted(row["text"] for row in rows), strict=True)]

    edit_workbook(WORKBOOK_PATH, sort_texts)
    assert (
        "no longer on its own row"
        in cli("serve", "--code", "coding", "--coder", 1, "--port", 0, expect_success=False).err
    )


def test_coding_takes_own_labels_on_posts_that_have_no_record(cli):
    model = stancelab.train(
        [row | {"stance": "ab"[index % 2]} for index, row in enumerate(POSTS[:10])], model="majority", labels="a,b"
    )
    stancelab.sample(POSTS, 3, model=model, output="coding")
    with serve_in_thread("--code", "coding") as client:
        assert client.get("/coding/description").json()["classes"] == ["a", "b"]
        put_label(client, "coding", get_post(client, 0), "b", notes="=1+1 猫")
    model.save("model")
    rows = cli("predict", "model", WORKBOOK_PATH).parse_rows()
    assert [(row["stance"], row["notes"]) for row in rows] == [("b", "=1+1 猫"), ("", ""), ("", "")]


def test_coding_opens_a_workbook_of_0_3_0():
    shutil.copytree(REPOSITORY_ROOT / "tests" / "fixtures" / "study-0.3.0" / "round-1", "coding")
    with serve_in_thread("--code", "coding", "--coder", 1) as client:
        put_label(client, "coding", get_post(client, 0), "NONE", notes="Changed in the page").raise_for_status()
    assert "Changed in the page" in str(stancelab.agree("coding/*.xlsx")["merged"])
