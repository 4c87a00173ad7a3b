"""Tests of how models use the context of a reply, from Python, the commands and the report."""

import logging
from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab.core.labels import STANCES, LabelSet
from stancelab.encoders.hypotheses import HypothesisEncoder
from stancelab.errors import StanceError
from stancelab.models.entailment.replies import ReplyFeatures
from tests.fake_llm_server import FakeLlmServer
from tests.helpers import read_metrics, write_rows
from tests.models.llm.llm_helpers import make_model

PARENT_BY_STANCE = {"FAVOR": "love love love", "AGAINST": "no way, not that"}
# Only the context tells the labels apart.
REPLY_ROWS = [
    {"text": "Exactly this", "quoted": f"{parent_text} {index}", "target": "Trams", "stance": stance}
    for index in range(12)
    for stance, parent_text in PARENT_BY_STANCE.items()
]
REPLIES = ["Exactly this"] * 2
CONTEXTS = [f"{parent_text} 12" for parent_text in PARENT_BY_STANCE.values()]
LOGITS_BY_STANCE = dict(zip(STANCES.names, 20 * np.eye(3), strict=True))


class IdentityZeroShotModel:
    """A zero-shot model whose features are its logits."""

    def compute_logits(self, encoder, features):
        return features[:, 0].copy()


@pytest.fixture(scope="module")
def zero_shot_model(tiny_encoder_directory):
    return stancelab.StanceModel.zero_shot(str(tiny_encoder_directory), "en").copy_without_language_check()


@pytest.fixture(scope="module")
def frozen_model(tiny_encoder_directory):
    settings = {"model.encoder": tiny_encoder_directory, "model.l2": 0.01, "cv.folds": 2, "trainer.workers": 1}
    return stancelab.train(REPLY_ROWS, model="frozen", columns={"context": "quoted"}, settings=settings)


@pytest.fixture
def captured_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("stancelab"), "propagate", True)
    return caplog


def compute_offsets(reply_stance, agreement_stance, parent_stance, labels=STANCES):
    reply_logits, agreement_logits, parent_logits = (
        LOGITS_BY_STANCE[name][None, None] for name in (reply_stance, agreement_stance, parent_stance)
    )
    reply_features = ReplyFeatures(np.array([0]), parent_logits, agreement_logits, np.zeros((1, 1, 3)))
    return reply_features.compute_score_offsets(
        HypothesisEncoder(None, ["favor"], labels), IdentityZeroShotModel(), reply_logits
    )[0]


@pytest.mark.parametrize(
    ("reply_stance", "agreement_stance", "parent_stance", "expected_signs"),
    [
        ("NONE", "FAVOR", "FAVOR", [1, 0, -1]),
        ("NONE", "FAVOR", "AGAINST", [0, 1, -1]),
        ("NONE", "AGAINST", "FAVOR", [0, 1, -1]),
        ("NONE", "AGAINST", "AGAINST", [1, 0, -1]),
        ("NONE", "NONE", "FAVOR", [0, 0, 0]),
        ("NONE", "FAVOR", "NONE", [0, 0, 0]),
        ("AGAINST", "FAVOR", "FAVOR", [0, 0, 0]),
    ],
)
def test_score_offsets_follow_agreement_and_parent(reply_stance, agreement_stance, parent_stance, expected_signs):
    assert np.sign(compute_offsets(reply_stance, agreement_stance, parent_stance).round(3)).tolist() == expected_signs


def test_score_offsets_ignore_a_bias_that_the_baseline_shares():
    encoder = HypothesisEncoder(None, ["favor"], STANCES)
    parent = LOGITS_BY_STANCE["FAVOR"][None, None]
    offsets = []
    for bias in (np.zeros((1, 1, 3)), np.array([[[-2.0, 2.0, 0.0]]])):
        reply_features = ReplyFeatures(np.array([0]), parent, bias + np.array([1, 0, 0]), bias)
        offsets.append(reply_features.compute_score_offsets(encoder, IdentityZeroShotModel(), np.zeros((1, 1, 3))))
    assert np.allclose(*offsets)


def test_score_offsets_follow_the_order_of_the_labels():
    offsets = compute_offsets("NONE", "FAVOR", "FAVOR", LabelSet.from_names(["AGAINST", "FAVOR"]))
    assert np.sign(offsets).tolist() == [0, 1]


def test_zero_shot_depends_on_context(zero_shot_model):
    first_row, second_row = zero_shot_model.predict_proba(REPLIES, "Trams", context=CONTEXTS)
    assert not np.allclose(first_row, second_row, atol=1e-6, rtol=0)


@pytest.mark.parametrize("model_name", ["zero_shot_model", "frozen_model"])
def test_post_without_context_is_read_alone(request, model_name):
    model = request.getfixturevalue(model_name)
    contexts = [None, float("nan"), " ", "[deleted]", "love"]
    probabilities = model.predict_proba(["Exactly this"] * 5, "Trams", context=contexts)
    assert np.allclose(probabilities[:4], model.predict_proba("Exactly this", "Trams"), atol=1e-9, rtol=0)


def test_frozen_model_learns_from_context(frozen_model):
    assert frozen_model.metrics["cv"]["accuracy"] > 90
    assert frozen_model.predict(REPLIES, context=CONTEXTS) == list(PARENT_BY_STANCE)


def test_saved_model_reads_its_context_column(cli, frozen_model):
    frozen_model.save("model")
    write_rows("posts.csv", [{"text": "Exactly this", "quoted": context} for context in CONTEXTS])
    # The second run reads the prediction cache.
    for _ in range(2):
        rows = cli("predict", "model", "posts.csv").parse_rows()
        assert [row["predicted_stance"] for row in rows] == list(PARENT_BY_STANCE)


def test_predict_follows_parent_ids_for_each_target(cli, frozen_model):
    frozen_model.save("model")
    rows = [{"id": index + 1, "to": "", "text": context} for index, context in enumerate(CONTEXTS)]
    write_rows("posts.csv", rows + [{"id": f"r{row['id']}", "to": row["id"], "text": "Exactly this"} for row in rows])
    result = cli("predict", "model", "posts.csv", "--parent-column", "to", "--target", "Trams", "--target", "Cars")
    labels = [row["predicted_stance"] for row in result.parse_rows() if row["to"] and row["target"] == "Trams"]
    assert labels == list(PARENT_BY_STANCE)


def test_context_argument_names_a_column(frozen_model):
    assert frozen_model.predict({"text": REPLIES, "above": CONTEXTS}, context="above") == list(PARENT_BY_STANCE)


def test_context_count_must_match(zero_shot_model):
    with pytest.raises(StanceError, match="got 2 texts and 1 contexts"):
        zero_shot_model.predict(REPLIES, "Trams", context=["love"])


def test_explain_depends_on_context(frozen_model):
    first_effects, second_effects = frozen_model.explain(REPLIES, context=CONTEXTS)
    assert first_effects != second_effects


def test_missing_context_logs_a_warning(frozen_model, captured_log):
    frozen_model.predict(REPLIES)
    assert "trained on replies with their context, and these posts have none" in captured_log.text


def test_model_that_cannot_use_context_logs_warnings(captured_log):
    model = stancelab.train(REPLY_ROWS, model="majority", columns={"context": "quoted"})
    model.predict(REPLIES, context=CONTEXTS)
    assert captured_log.text.count("The model (majority) cannot use context") == 2


def test_llm_gets_one_prompt_for_each_context(tmp_path, monkeypatch):
    monkeypatch.setenv("STANCELAB_CACHE", str(tmp_path / "cache"))
    with FakeLlmServer() as server:
        make_model(server).predict(["Exactly this"] * 3, "Trams", context=["First\nPost: x", "Second", None])
    prompts = {request.body["messages"][-1]["content"] for request in server.requests}
    assert sorted(prompt.splitlines()[1] for prompt in prompts) == [
        "Earlier in the thread: First Post: x",
        "Earlier in the thread: Second",
        "Post: Exactly this",
    ]


def test_llm_examples_keep_their_context(tmp_path, monkeypatch):
    monkeypatch.setenv("STANCELAB_CACHE", str(tmp_path / "cache"))
    with FakeLlmServer() as server:
        settings = {"model.url": server.url, "model.llm": "tiny", "model.examples": 2, "cv.enabled": False}
        stancelab.train(REPLY_ROWS, model="llm", columns={"context": "quoted"}, settings=settings).save("model")
        stancelab.StanceModel.load("model", url=server.url).predict("Well", "Trams")
    conversation = str(server.requests[-1].body["messages"])
    assert all(f"Earlier in the thread: {context}" in conversation for context in PARENT_BY_STANCE.values())


@pytest.mark.slow
def test_report_shows_the_context_of_mistakes(cli, tiny_encoder_directory):
    rows = [row | {"quoted": f"<3 {row['quoted']}"} for row in REPLY_ROWS]
    mislabelled_row = rows[0] | {"quoted": "<3 love love love 12", "stance": "AGAINST"}
    write_rows("posts.csv", [*rows, mislabelled_row])
    data_overrides = ["data=custom", "data.train=posts.csv", "data.columns.context=quoted"]
    model_overrides = ["model=frozen", f"model.encoder={tiny_encoder_directory}", "model.l2=0.01", "cv.folds=2"]
    cli("train", *data_overrides, *model_overrides, "logger=none", "trainer.workers=1", "hydra.run.dir=run")
    cli("report", "run", "-o", "report.html")
    assert read_metrics("run")["cv"]["rows"] == 25
    assert "In reply to: &lt;3 love love love 12" in Path("report.html").read_text(encoding="utf-8")
    assert "Reply context" in next(Path("report-tables").glob("*-doubtful-labels.csv")).read_text(encoding="utf-8")
