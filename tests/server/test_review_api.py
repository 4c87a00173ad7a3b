"""The routes under /review, and how other commands read the corrections."""

import json
import shlex
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stancelab.core.labels import STANCES
from stancelab.core.posts import clean_text
from stancelab.datasets.correction_file import CorrectionFile, get_correction_key
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from tests.helpers import read_rows, write_rows
from tests.server.server_helpers import ARABIC_TEXT, TARGET, make_rows, make_unlabelled_rows, put_label, serve_in_thread

TRAINING_ROW = make_rows(1)[0]
FORMULA_TEXT = '@mayor =1+1 I "love"\tthe tram,\nreally'
ROWS = [
    *make_unlabelled_rows(20),
    *make_unlabelled_rows(5, seed=2, target="Buses"),
    {"id": "formula", "target": TARGET, "text": FORMULA_TEXT},
    {"id": "copy", "target": "trams", "text": FORMULA_TEXT.upper()},
    {"id": "trained", "target": TARGET, "text": TRAINING_ROW["text"]},
    {"id": "arabic", "target": TARGET, "text": ARABIC_TEXT},
    {"id": "blank", "target": TARGET, "text": ""},
]


@pytest.fixture(scope="module")
def review_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("review")
    write_rows(directory / "posts.csv", ROWS)
    return directory


@pytest.fixture(scope="module")
def shared_client(svm_run_directory, review_directory):
    argv = ["--posts", review_directory / "posts.csv", "--corrections", review_directory / "my fixes.csv"]
    with serve_in_thread(svm_run_directory, *argv) as client:
        yield client


@pytest.fixture
def corrections_path(review_directory):
    (review_directory / "my fixes.csv").unlink(missing_ok=True)
    return review_directory / "my fixes.csv"


@pytest.fixture
def client(shared_client, corrections_path):
    return shared_client


def get_posts(client, **query):
    return client.get("/review/posts", params={"limit": 200, **query}).json()["posts"]


def get_post(client, post_id):
    return next(post for post in get_posts(client) if post["id"] == post_id)


def correct_post(client, post_id, label):
    return put_label(client, "review", get_post(client, post_id), label).raise_for_status().json()


def run_retrain_command(client, cli):
    """Run the command that the page shows, and return the new run's counts of changed rows."""
    program, *argv = shlex.split(client.get("/review/description").json()["retrain_command"])
    assert program == "stancelab"
    cli(*argv)
    notes = json.loads(Path("run-corrected/metrics.json").read_bytes())["data"]["notes"]
    return notes.get("labels changed by data.corrections", 0), notes.get("training rows added by data.corrections", 0)


def test_review_lists_the_least_certain_first(client, svm_model):
    *posts, last_post = get_posts(client)
    probabilities = svm_model.predict_proba([post["text"] for post in posts], [post["target"] for post in posts])
    assert [post["probabilities"] for post in posts] == probabilities.tolist()
    assert probabilities.max(1).tolist() == sorted(probabilities.max(1))
    assert (last_post["id"], last_post["prediction"]) == ("arabic", None)


def test_review_lists_duplicates_once(client):
    assert len(get_posts(client)) == len(ROWS) - 2
    assert get_post(client, "formula")["row_count"] == 2


def test_review_marks_training_rows(client):
    assert [post["id"] for post in get_posts(client) if post["is_in_training"]] == ["trained"]


def test_review_filters_by_target_prediction_and_words(client):
    all_posts = get_posts(client)
    assert get_posts(client, target="Buses") == [post for post in all_posts if post["target"] == "Buses"]
    assert get_posts(client, prediction="NONE") == [post for post in all_posts if post["prediction"] == "NONE"]
    assert [post["id"] for post in get_posts(client, search="REALLY @Mayor")] == ["formula"]


def test_review_filters_by_status(client):
    first_post, second_post, *other_posts = get_posts(client)
    correct_post(client, first_post["id"], first_post["prediction"])
    counts = correct_post(client, second_post["id"], "UNKNOWN")["counts"]
    assert (counts["reviewed_count"], counts["changed_count"]) == (2, 1)
    assert [post["index"] for post in get_posts(client, status="reviewed")] == [0, 1]
    assert [post["index"] for post in get_posts(client, status="changed")] == [1]
    assert get_posts(client, status="unreviewed") == other_posts


def test_review_pages_skip_no_post_while_it_is_corrected(client):
    indices = []
    start = 0
    while start is not None:
        page = client.get("/review/posts", params={"status": "unreviewed", "start": start, "limit": 7}).json()
        indices += [post["index"] for post in page["posts"]]
        put_label(client, "review", page["posts"][0], "NONE").raise_for_status()
        start = page["next_start"]
    assert indices == list(range(len(ROWS) - 2))


def test_retrain_command_trains_on_the_corrections(client, cli):
    correct_post(client, "formula", "NONE")
    correct_post(client, "formula", "FAVOR")
    correct_post(client, "trained", "NONE" if TRAINING_ROW["stance"] != "NONE" else "FAVOR")
    assert run_retrain_command(client, cli) == (1, 1)
    assert clean_text(FORMULA_TEXT) in map(clean_text, read_run_texts("run-corrected"))


def test_correction_of_duplicates_changes_all_their_training_rows(svm_run_directory):
    write_rows("posts.csv", [{"id": post_id, "text": "I love the tram", "stance": "FAVOR"} for post_id in "ab"])
    with serve_in_thread(svm_run_directory, "--posts", "posts.csv", "--target", TARGET) as client:
        correct_post(client, "a", "AGAINST")
    corpus = load_corpus(DataSettings(train="posts.csv", corrections="corrections-posts.csv", target=TARGET))
    assert [STANCES.names[label] for label in corpus.train.labels] == ["AGAINST", "AGAINST"]


def read_run_texts(run_directory):
    return json.loads(Path(run_directory, "details.json").read_bytes())["predictions"]["cv"]["texts"]


def test_removed_correction_leaves_the_training_label(client, cli):
    correct_post(client, "trained", "UNKNOWN")
    correct_post(client, "trained", None)
    assert run_retrain_command(client, cli) == (0, 0)


def test_estimate_refuses_corrections_as_a_sample(client, cli, svm_run_directory, review_directory, corrections_path):
    for post in get_posts(client)[:-1]:
        put_label(client, "review", post, post["prediction"])
    cli_result = cli(
        "estimate", svm_run_directory, review_directory / "posts.csv", "--coded", corrections_path, expect_success=False
    )
    assert "not drawn at random" in cli_result.err


def test_correction_from_an_outdated_tab_is_refused(client):
    outdated_post = get_post(client, "formula")
    correct_post(client, "formula", "NONE")
    assert put_label(client, "review", outdated_post, "FAVOR").status_code == 409
    assert get_post(client, "formula")["correction"] == "NONE"


@pytest.mark.parametrize(
    ("changes", "label", "status_code"), [({"index": 1}, "NONE", 409), ({"index": -1}, "NONE", 409), ({}, "maybe", 422)]
)
def test_invalid_correction_saves_nothing(client, corrections_path, changes, label, status_code):
    assert put_label(client, "review", get_posts(client)[0] | changes, label).status_code == status_code
    assert not corrections_path.exists()


def test_correction_keeps_what_the_user_has_edited_in_the_file(client, corrections_path):
    correct_post(client, "trained", "NONE")
    (row,) = read_rows(corrections_path, ",")
    write_rows(corrections_path, [row | {"stance": "favour", "comment": "checked"}])
    assert get_post(client, "trained")["correction"] == "FAVOR"
    correct_post(client, "formula", "NONE")
    assert [(row["stance"], row["comment"]) for row in read_rows(corrections_path, ",")] == [
        ("favour", "checked"),
        ("NONE", ""),
    ]


def test_review_reads_corrections_under_a_header_in_another_case(client, corrections_path):
    write_rows(corrections_path, [{"Target": TARGET, " TEXT": TRAINING_ROW["text"], "Stance": "none"}])
    assert get_post(client, "trained")["correction"] == "NONE"


def test_correction_that_cannot_be_written_is_not_confirmed(client, monkeypatch):
    def raise_disk_error(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_error)
    assert put_label(client, "review", get_post(client, "formula"), "NONE").status_code == 503
    assert get_post(client, "formula")["correction"] is None


def test_second_server_on_the_same_corrections_is_refused(
    client, cli, svm_run_directory, review_directory, corrections_path
):
    argv = ["--posts", review_directory / "posts.csv", "--corrections", corrections_path, "--port", 0]
    assert "Another stancelab serve is writing" in cli("serve", svm_run_directory, *argv, expect_success=False).err


def test_corrections_survive_a_restart(svm_run_directory):
    write_rows("posts.csv", ROWS)
    with serve_in_thread(svm_run_directory, "--posts", "posts.csv") as client:
        correct_post(client, "formula", "AGAINST")
    with serve_in_thread(svm_run_directory, "--posts", "posts.csv") as client:
        assert get_post(client, "formula")["correction"] == "AGAINST"
    assert read_rows("corrections-posts.csv", ",")[0]["text"] == "'" + FORMULA_TEXT


def test_same_text_replies_to_different_posts_are_corrected_separately(svm_run_directory, cli):
    parents = {"a": "I love the tram", "b": "I hate the tram"}
    write_rows("posts.csv", [{"id": key, "text": "I agree", "above": parent} for key, parent in parents.items()])
    argv = ["--posts", "posts.csv", "--target", TARGET, "--context-column", "above"]
    with serve_in_thread(svm_run_directory, *argv) as client:
        correct_post(client, "a", "FAVOR")
        correct_post(client, "b", "AGAINST")
    with serve_in_thread(svm_run_directory, *argv) as client:
        corrections = {post["context"]: post["correction"] for post in get_posts(client)}
        assert corrections == {parents["a"]: "FAVOR", parents["b"]: "AGAINST"}
        assert run_retrain_command(client, cli) == (0, 2)


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("posts.csv", ROWS, "names the file of posts"),
        ("other.csv", [TRAINING_ROW | {"likes": 3}], "Name a new file"),
        ("other.csv", [TRAINING_ROW | {"stance": "maybe"}], "line 2: the label 'maybe'"),
    ],
)
def test_serve_refuses_another_file_as_corrections(cli, svm_run_directory, name, rows, message):
    write_rows("posts.csv", ROWS)
    content = Path(write_rows(name, rows)).read_bytes()
    assert (
        message
        in cli(
            "serve", svm_run_directory, "--posts", "posts.csv", "--corrections", name, "--port", 0, expect_success=False
        ).err
    )
    assert Path(name).read_bytes() == content


@settings(max_examples=20)
@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
@given(st.lists(st.text("\"',;\t\r\n =@\\aé猫").filter(clean_text), min_size=1, max_size=3))
def test_correction_file_finds_any_text_again(suffix, texts):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"corrections.{suffix}")
        corrections = CorrectionFile(path, STANCES)
        rows = [{"id": "", "target": TARGET, "text": text} for text in texts]
        for row in rows:
            corrections.set_label(row, "FAVOR")
        assert CorrectionFile(path, STANCES).label_by_key == dict.fromkeys(map(get_correction_key, rows), "FAVOR")
