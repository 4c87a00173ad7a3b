"""Fine-tuning from an NLI head, with LoRA, and with gradient accumulation."""

import math
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import stancelab
from stancelab import StanceError, StanceModel
from stancelab.configuration.compose import load_model_settings
from stancelab.experiment import pipeline
from stancelab.models.finetuned import learner, parallel_linear, predictor
from tests.encoders.helpers import OPTIONS_BY_MODEL_TYPE, save_random_encoder
from tests.training_helpers import train_on_rows

TEXTS = [f"{'zzz' if index % 2 else 'qqq'} {'abcde'[index % 5] * (index // 5 + 1)}" for index in range(24)]
TRAIN_COLUMNS = {"text": TEXTS, "label": ["con", "pro"] * 12}
NEW_TEXTS = ["zzz ab", "qqq ab", "work", "zz", "home is best", "no"]
SETTINGS = {"cv.enabled": False, "model.epochs": 1, "trainer.precision": "fp32", "trainer.workers": 1}
LORA_SETTINGS = {"model.lora_rank": 2, "model.lr": 0.01}


def train_model(encoder, settings, **arguments):
    all_settings = SETTINGS | {"model.encoder": encoder} | settings
    return stancelab.train(TRAIN_COLUMNS, model="finetuned", target="cats", settings=all_settings, **arguments)


def get_saved_tensor_names(model):
    model.save("model")
    return [name.partition("/")[2] for name in load_file(next(Path("model").glob("*/members.safetensors")))]


@pytest.fixture(scope="module")
def lora_model(tiny_encoder_directory):
    return train_model(tiny_encoder_directory, LORA_SETTINGS | {"model.epochs": 6})


@pytest.mark.parametrize("labels", [["pro", "con"], ["con", "pro"]])
def test_finetuned_starts_from_nli_prediction(tiny_encoder_directory, labels):
    negligible_update_settings = {
        "optimizer": "sgd",
        "optimizer.lr": 1e-12,
        "scheduler": "cosine",
        "trainer.max_steps": 1,
    }
    model = train_model(
        tiny_encoder_directory, negligible_update_settings | {"trainer.gradient_clip_val": 1e-12}, labels=labels
    )
    nli_model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_encoder_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_encoder_directory)
    inputs = tokenizer(NEW_TEXTS, ["I am in favor of cats."] * len(NEW_TEXTS), padding=True, return_tensors="pt")
    contradiction, _, entailment = nli_model(**inputs).logits.detach().numpy().T
    log_probabilities = dict(zip(labels, np.log(model.predict_proba(NEW_TEXTS)).T, strict=True))
    actual_log_odds = log_probabilities["pro"] - log_probabilities["con"]
    np.testing.assert_allclose(actual_log_odds, (entailment - contradiction) / 4, atol=1e-4)


@pytest.mark.parametrize(("zero_shot", "has_nli_head"), [(True, True), (False, False)])
def test_finetuned_trains_top_layers_and_head(tiny_encoder_directory, zero_shot, has_nli_head):
    names = get_saved_tensor_names(
        train_model(tiny_encoder_directory, {"model.train_layers": 1, "model.zero_shot": zero_shot})
    )
    assert ("encoder.classifier.weight" in names) == has_nli_head
    assert any(".layer.1." in name for name in names)
    assert not any(".layer.0." in name or "embeddings" in name for name in names)


def test_finetuned_applies_dropout_in_nli_head(tiny_encoder_directory):
    probabilities_without_dropout, probabilities_with_dropout = (
        train_model(tiny_encoder_directory, {"model.dropout": rate}).predict_proba(NEW_TEXTS) for rate in (0, 0.9)
    )
    assert not np.allclose(probabilities_without_dropout, probabilities_with_dropout)


def test_lora_learns_separable_data(lora_model):
    assert lora_model.predict(TEXTS) == ["AGAINST", "FAVOR"] * 12


def test_lora_saves_only_factors_of_the_layers(lora_model):
    layer_names = [name for name in get_saved_tensor_names(lora_model) if ".layer." in name]
    # Two layers have six linear maps each.
    assert sorted(name.rpartition(".")[2] for name in layer_names) == ["lora_down"] * 12 + ["lora_up"] * 12


def test_lora_model_predicts_without_peft(lora_model, monkeypatch):
    lora_model.save("model")
    monkeypatch.setitem(sys.modules, "peft", None)
    np.testing.assert_allclose(StanceModel.load("model").predict_proba(NEW_TEXTS), lora_model.predict_proba(NEW_TEXTS))


@pytest.mark.parametrize("model_type", ["deberta-v2", "roberta"])
def test_lora_merged_weights_match_peft(model_type, monkeypatch):
    """Each fold's validation logits come from peft's adapters, and the predictor's from the merged weights."""
    ensembles = []
    original_train_model = pipeline.train_model

    def record_ensemble(*arguments):
        ensembles.append(original_train_model(*arguments))
        return ensembles[0]

    monkeypatch.setattr(pipeline, "train_model", record_ensemble)
    save_random_encoder(Path("encoder"), model_type)
    train_model("encoder", LORA_SETTINGS | {"cv.enabled": True, "cv.folds": 2, "cv.near_copies": False})
    [member] = ensembles[0].members
    task = member.learner.task
    fold_predictor = member.create_predictor(refit=False)
    # The same predictor serves both folds, so the second must not see the first's update.
    for fold, weights in enumerate(member.fold_weights[""]):
        fold_predictor.fold_weights = {"": [weights]}
        is_in_fold = task.fold_indices == fold
        actual_logits = fold_predictor.compute_logits(task.posts.filter_rows(is_in_fold))
        np.testing.assert_allclose(actual_logits, member.validation_logits[is_in_fold], atol=1e-3)


def test_lora_names_missing_extra(tiny_encoder_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(StanceError, match=r"pip install '\.\[lora\]'"):
        train_model(tiny_encoder_directory, LORA_SETTINGS)


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, 6e-5), ({"lora_rank": 8}, 2e-4), ({"lora_rank": 8, "lr": 0.5}, 0.5)]
)
def test_learning_rate_default_depends_on_lora(overrides, expected):
    assert load_model_settings("finetuned", overrides).lr == expected


def test_gradient_accumulation_matches_larger_batches(tiny_encoder_directory):
    def compute_probabilities(batch_size, accumulated_count):
        settings = {"model.batch_size": batch_size, "model.accumulate_grad_batches": accumulated_count}
        shared_settings = {"model.dropout": 0, "model.epochs": 2, "optimizer": "sgd", "optimizer.lr": 0.05}
        return train_model(tiny_encoder_directory, settings | shared_settings).predict_proba(NEW_TEXTS)

    # Both take one step an epoch, on all 24 rows.
    expected = compute_probabilities(4, 6)
    np.testing.assert_allclose(compute_probabilities(2, 12), expected, atol=1e-4)
    assert not np.allclose(compute_probabilities(4, 1), expected, atol=1e-3)


def test_report_describes_fine_tuning(cli, tiny_encoder_directory, monkeypatch):
    # `epochs: auto` needs three passes over the 24 rows to reach this count.
    monkeypatch.setattr(learner, "_MIN_TRAINED_ROW_COUNT", 49)
    overrides = [f"model.encoder={tiny_encoder_directory}", "model.lora_rank=2", "model.accumulate_grad_batches=3"]
    rows = [
        {"text": text, "target": "cats", "label": label} for text, label in zip(*TRAIN_COLUMNS.values(), strict=True)
    ]
    train_on_rows(cli, rows, "model=finetuned", "cv.enabled=false", "trainer.max_epochs=null", *overrides)
    cli("report", "run", "-o", "report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "inference head, fine-tuned in its top 2 layer(s) through low-rank adapters (LoRA) of rank 2" in page
    assert "learning rate of 0.0002, in batches of 8, with gradients accumulated over 3 batches, for 3 epochs" in page


def compute_transformers_logits(model_directory, texts):
    """Return the logits of a saved NLI classifier for `texts`, as computed by an unmodified transformers model."""
    saved_arrays = load_file(next(model_directory.glob("*/members.safetensors")))
    tensors = {name.partition("/")[2]: torch.from_numpy(array) for name, array in saved_arrays.items()}
    nli_model = transformers.AutoModelForSequenceClassification.from_pretrained("encoder")
    nli_model.load_state_dict({name.removeprefix("encoder."): tensor for name, tensor in tensors.items()}, strict=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained("encoder")
    inputs = tokenizer(texts, ["I am in favor of cats."] * len(texts), padding=True, return_tensors="pt")
    return (nli_model(**inputs).logits @ tensors["classify.weight"].T + tensors["classify.bias"]).detach()


@pytest.mark.parametrize("model_type", OPTIONS_BY_MODEL_TYPE)
def test_finetuned_pruned_encoder_matches_transformers(model_type, monkeypatch):
    monkeypatch.setattr(predictor, "_BATCHES_PER_CHUNK", 2)
    save_random_encoder(Path("encoder"), model_type)
    model = train_model("encoder", {"model.train_layers": 2, "model.lr": 1e-3}, labels=["pro", "con"])
    model.save("model")
    # The last text has more tokens than DeBERTa has relative position buckets.
    texts = [*NEW_TEXTS, "the long one " * 30]
    expected = compute_transformers_logits(Path("model"), texts).softmax(1)
    np.testing.assert_allclose(model.predict_proba(texts), expected, atol=1e-5)


def test_finetuned_cached_hidden_states_match_uncached(monkeypatch):
    save_random_encoder(Path("encoder"), "deberta-v2")
    settings = {"model.train_layers": 1, "optimizer": "sgd", "optimizer.lr": 0.05}
    actual = train_model("encoder", settings).predict_proba(NEW_TEXTS)
    monkeypatch.setattr(learner, "_MAX_CACHED_VALUE_COUNT", 0)
    np.testing.assert_allclose(actual, train_model("encoder", settings).predict_proba(NEW_TEXTS), atol=1e-3)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_finetuned_weights_do_not_depend_on_the_core_count(tiny_encoder_directory, monkeypatch, lora_rank):
    def compute_probabilities(core_count, min_weight_size):
        monkeypatch.setenv("OMP_NUM_THREADS", str(core_count))
        monkeypatch.setattr(parallel_linear, "_MIN_WEIGHT_SIZE", min_weight_size)
        settings = {"model.lora_rank": lora_rank, "optimizer": "sgd", "optimizer.lr": 0.05}
        return train_model(tiny_encoder_directory, settings).predict_proba(NEW_TEXTS)

    with mock.patch.object(parallel_linear, "map_on_cores", wraps=parallel_linear.map_on_cores) as map_on_cores:
        stock_probabilities = compute_probabilities(1, math.inf)
        assert not map_on_cores.called
        expected = compute_probabilities(1, 0)
        assert map_on_cores.called
    np.testing.assert_array_equal(compute_probabilities(3, 0), expected)
    np.testing.assert_allclose(expected, stock_probabilities, atol=1e-4)


def test_finetuned_warns_that_context_is_ignored(lora_model, caplog):
    lora_model.predict(["zzz ab"], context=["qqq ab"])
    assert "The model (finetuned) cannot use context" in caplog.text


def test_finetuned_warns_about_truncated_post(lora_model, caplog):
    lora_model.predict(["word " * 200])
    assert "Truncated 1 post(s)" in caplog.text
