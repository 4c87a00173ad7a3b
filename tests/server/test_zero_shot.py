"""`stancelab serve zero-shot`, on tiny encoders: languages, replies and long posts."""

import shlex
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stancelab import StanceModel
from stancelab.encoders.hub import ENCODERS_BY_ROLE
from stancelab.encoders.int8 import layers
from tests.helpers import write_rows
from tests.server.server_helpers import CHINESE_TEXT, TARGET, run_job, serve_in_thread

ENGLISH_TEXTS = ["I never want to go back to the office again", "The new line to the town centre opens on Monday"]
AMBIGUOUS_TEXT = "lol"


@pytest.fixture(scope="module", autouse=True)
def default_encoders(tiny_encoder_directory, tmp_path_factory):
    """The multilingual encoder has another classifier, so that a prediction shows which encoder made it."""
    directory = shutil.copytree(tiny_encoder_directory, tmp_path_factory.mktemp("multilingual") / "encoder")
    weights = load_file(directory / "model.safetensors")
    weights["classifier.weight"] = -weights["classifier.weight"]
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    with pytest.MonkeyPatch.context() as monkeypatch:
        encoders = {"en": str(tiny_encoder_directory), "zh": str(directory), "other": str(directory)}
        monkeypatch.setitem(ENCODERS_BY_ROLE, "nli", encoders)
        yield


@pytest.fixture(scope="module")
def client(default_encoders):
    with serve_in_thread("zero-shot", "--target", TARGET) as client:
        yield client


@pytest.fixture(scope="module")
def model(default_encoders):
    return StanceModel.zero_shot(language="auto")


@pytest.mark.parametrize(
    "options",
    [{}, {"language": "en"}, {"language": "zh"}, {"context": ["Trams are great", None, "电车", "No trams!"]}],
    ids=str,
)
def test_predict_gives_the_probabilities_of_zero_shot(client, model, options):
    texts = [*ENGLISH_TEXTS, CHINESE_TEXT, AMBIGUOUS_TEXT]
    result = client.post("/predict", json={"texts": texts, **options}).json()
    np.testing.assert_array_equal(result["probabilities"], model.predict_proba(texts, TARGET, **options))


def test_serve_packs_the_weights_before_the_first_request():
    texts = [f"{ENGLISH_TEXTS[0]} {index}" for index in range(10)]
    with (
        serve_in_thread("zero-shot", "--target", TARGET) as client,
        mock.patch.object(layers, "_create_packed_matmul", wraps=layers._create_packed_matmul) as create_matmul,
    ):
        client.post("/predict", json={"texts": texts, "explain": True}).raise_for_status()
    assert not create_matmul.called


def test_predict_explains_by_gradient(client, model):
    result = client.post("/predict", json={"texts": ENGLISH_TEXTS[:2], "explain": True}).json()
    for text, explanation in zip(ENGLISH_TEXTS[:2], result["explanations"], strict=True):
        effects = {word["text"]: word["effect"] for word in explanation["words"]}
        assert effects == pytest.approx(dict(model.explain(text, TARGET, by="gradient")))
        assert effects != pytest.approx(dict(model.explain(text, TARGET, by="effect")))


def test_predict_reads_a_reply_with_its_context(client):
    result = client.post("/predict", json={"texts": ["Exactly this"] * 2, "context": [None, ENGLISH_TEXTS[0]]}).json()
    assert result["probabilities"][0] != result["probabilities"][1]


def test_predict_does_not_depend_on_the_other_posts_of_a_batch(client, model):
    result = client.post("/predict", json={"texts": ENGLISH_TEXTS[1]}).json()
    np.testing.assert_array_equal(result["probabilities"], model.predict_proba(ENGLISH_TEXTS, TARGET)[1:])


def test_predict_gives_the_passage_that_decided_a_long_post(client, model):
    texts = [". ".join([*ENGLISH_TEXTS * 4, "I love trams."]), ENGLISH_TEXTS[0], ""]
    result = client.post("/predict", json={"texts": texts, "evidence": True}).json()
    assert result["evidence"] == [model.find_evidence(texts[0], TARGET)[0], None, None]


def test_file_job_writes_what_predict_zero_shot_writes(client, cli):
    rows = [
        {"id": 1, "parent": "", "text": ENGLISH_TEXTS[0]},
        {"id": 2, "parent": 1, "text": ENGLISH_TEXTS[1]},
        {"id": 3, "parent": "", "text": AMBIGUOUS_TEXT},
    ]
    content = Path(write_rows("posts.csv", rows)).read_bytes()
    cli(
        "predict",
        "zero-shot",
        "posts.csv",
        "--target",
        TARGET,
        "--parent-column",
        "parent",
        "--confidence",
        "-o",
        "a.csv",
    )
    job = run_job(client, content, name="posts.csv", parent_column="parent")
    assert client.get(f"/files/{job['id']}/output").content == Path("a.csv").read_bytes()


def test_review_of_zero_shot_shows_the_command_of_a_first_model():
    write_rows("posts.csv", [{"text": text} for text in ENGLISH_TEXTS])
    with serve_in_thread(
        "zero-shot", "--posts", "posts.csv", "--target", "A", "--target", "B", "--labels", "pro,con"
    ) as client:
        description = client.get("/review/description").json()
    assert description["targets"] == ["A", "B"]
    assert {"data.train=corrections-posts.csv", "data.labels=[pro,con]"} <= set(
        shlex.split(description["retrain_command"])
    )


def test_predict_does_not_depend_on_the_language_of_the_reviewed_posts(model):
    write_rows("posts.csv", [{"text": text} for text in ENGLISH_TEXTS])
    texts = [ENGLISH_TEXTS[0], CHINESE_TEXT, AMBIGUOUS_TEXT]
    with serve_in_thread("zero-shot", "--posts", "posts.csv", "--target", TARGET) as client:
        result = client.post("/predict", json={"texts": texts}).json()
    np.testing.assert_array_equal(result["probabilities"], model.predict_proba(texts, TARGET))
