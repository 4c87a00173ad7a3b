"""Trains and runs the encoder-based models, on small random encoders and on one pretrained encoder."""

import json
import pickle
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

import stancelab
from stancelab import StanceError, StanceModel
from stancelab.cli import main
from stancelab.encoders.features import FeatureExtractor
from stancelab.encoders.hub import find_encoder
from stancelab.utils.cache import get_cache_directory
from tests.encoders.helpers import get_single_target_columns, save_bertweet_encoder, save_t5_encoder
from tests.format_fixtures import FIXTURES_DIRECTORY
from tests.helpers import (
    FAST_SETTINGS,
    SMOKE_OVERRIDES,
    read_job_metrics,
    read_metrics,
    read_rows,
    read_sample_columns,
    read_sample_rows,
    write_rows,
)

PRETRAINED_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TARGET = "Remote work"


def train_frozen_model(encoder, columns=None, **options):
    settings = FAST_SETTINGS | {"model.encoder": encoder}
    return stancelab.train(columns or get_single_target_columns(), model="frozen", settings=settings, **options)


def get_encoder_key(model):
    return "embeddings.encoder" if model == "nbow" else "model.encoder"


def read_feature_cache():
    return {path: path.read_bytes() for path in get_cache_directory("features").glob("*.db")}


@pytest.fixture
def encoded_post_counts(monkeypatch):
    """The number of posts that the encoder runs on, for each call of a feature extractor that runs it."""
    counts = []
    compute_batches = FeatureExtractor._compute_batches

    def count_and_compute_batches(self, inputs, indices, sentence_count):
        if indices:
            counts.append(len(indices))
        return compute_batches(self, inputs, indices, sentence_count)

    monkeypatch.setattr(FeatureExtractor, "_compute_batches", count_and_compute_batches)
    return counts


@pytest.fixture(scope="module")
def frozen_model(tiny_encoder_directory):
    """A trained model, whose training posts are in the feature cache."""
    return train_frozen_model(tiny_encoder_directory)


@pytest.fixture(scope="module")
def zero_shot_directory(tiny_encoder_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("zero_shot") / "model"
    StanceModel.zero_shot(str(tiny_encoder_directory)).save(directory)
    return directory


@pytest.fixture(scope="module")
def sweep_directory(tiny_encoder_directory, tmp_path_factory):
    """A sweep over the three encoder-based models, whose encoder has since been deleted."""
    directory = tmp_path_factory.mktemp("encoder_sweep")
    encoder_directory = shutil.copytree(tiny_encoder_directory, directory / "encoder")
    overrides = ["model=frozen,finetuned,entailment", f"model.encoder={encoder_directory}", *SMOKE_OVERRIDES]
    assert main(["train", "-m", *overrides, f"hydra.sweep.dir={directory / 'sweep'}"]) == 0
    shutil.rmtree(encoder_directory)
    assert len(read_job_metrics(directory / "sweep")) == 3
    return directory / "sweep"


@pytest.fixture(scope="module")
def ensemble_run(tiny_encoder_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ensemble") / "run"
    members = f"model.members=[tan,svm,{{model:frozen,encoder:{tiny_encoder_directory}}}]"
    assert main(["train", *SMOKE_OVERRIDES, "model=ensemble", members, f"hydra.run.dir={directory}"]) == 0
    return directory


@pytest.fixture(scope="module")
def pretrained_encoder():
    """The name of a downloaded encoder. Tests are skipped only if huggingface_hub itself cannot download it."""
    try:
        assert find_encoder(PRETRAINED_ENCODER, "en").path.is_dir()
    except StanceError:
        try:
            huggingface_hub.hf_hub_download(PRETRAINED_ENCODER, "model.safetensors")
        except LocalEntryNotFoundError:
            pytest.skip(f"{PRETRAINED_ENCODER} is not cached, and Hugging Face is unreachable")
        raise
    return PRETRAINED_ENCODER


@pytest.fixture(scope="module")
def pretrained_run(pretrained_encoder, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    train_path = write_rows(directory / "english.csv", [row for row in read_sample_rows() if row["Target"].isascii()])
    overrides = ["model=frozen", f"model.encoder={pretrained_encoder}", "data=custom", f"data.train={train_path}"]
    assert main(["train", *overrides, "logger=none", f"hydra.run.dir={directory / 'run'}"]) == 0
    return directory / "run"


@pytest.mark.slow
def test_run_records_checksum_of_local_encoder(sweep_directory):
    for metrics in read_job_metrics(sweep_directory).values():
        assert len(metrics["members"][0]["revision"]) == 64


@pytest.mark.slow
def test_copied_model_reproduces_test_predictions_without_encoder(cli, sweep_directory):
    test_path = write_rows("test.csv", read_sample_rows("test"))
    for job_name in read_job_metrics(sweep_directory):
        model_directory = shutil.copytree(sweep_directory / job_name / "model", job_name)
        rows = cli("predict", model_directory, test_path).parse_rows()
        actual = [[float(row[f"p_{label}"]) for label in ("favor", "against", "none")] for row in rows]
        details = json.loads((sweep_directory / job_name / "details.json").read_bytes())
        np.testing.assert_allclose(actual, details["predictions"]["test"]["probabilities"], atol=1e-4)
        assert np.std(actual, 0).min() > 1e-3


@pytest.mark.slow
def test_report_renders_encoder_sweep(cli, sweep_directory):
    cli("report", sweep_directory, "-o", "report.html")
    assert "finetuned" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_ensemble_favors_most_accurate_member(ensemble_run):
    metrics = read_metrics(ensemble_run)
    assert [member["name"] for member in metrics["members"]] == ["tan", "svm", "frozen"]
    tan_metrics, svm_metrics, frozen_metrics = metrics["members"]
    # With a random encoder and a barely trained TAN, only the SVM is better than chance.
    assert svm_metrics["weight"] > 2 * tan_metrics["weight"]
    assert metrics["cv"]["f_avg"] > frozen_metrics["score_by_checkpoint"][0] + 5


@pytest.mark.slow
def test_ensemble_explains_prediction(ensemble_run):
    assert StanceModel.load(ensemble_run).explain("hello", TARGET) == [("hello", 1.0)]


def test_feature_cache_is_reused_with_any_seed(frozen_model, tiny_encoder_directory, encoded_post_counts):
    assert train_frozen_model(tiny_encoder_directory).metrics == frozen_model.metrics
    assert train_frozen_model(tiny_encoder_directory, seed=1).metrics != frozen_model.metrics
    assert encoded_post_counts == []


def test_feature_cache_misses_only_new_post(frozen_model, tiny_encoder_directory, encoded_post_counts):
    columns = get_single_target_columns()
    columns["Tweet"][0] = "a post that is new"
    train_frozen_model(tiny_encoder_directory, columns)
    assert encoded_post_counts == [1]


def test_encoder_caches_are_rebuilt_if_damaged(frozen_model, tiny_encoder_directory):
    for cache_name in ("features", "integers", "tokenizers"):
        paths = list(filter(Path.is_file, get_cache_directory(cache_name).rglob("*")))
        assert paths
        for path in paths:
            content = path.read_bytes()
            path.write_bytes(b"\xff" * 100 + content[100 : len(content) // 2])
    assert train_frozen_model(tiny_encoder_directory).metrics == frozen_model.metrics


def test_predict_does_not_write_feature_cache(frozen_model):
    expected = read_feature_cache()
    assert expected
    frozen_model.predict_proba(["a post that is not in the cache"], TARGET)
    pickle.loads(pickle.dumps(frozen_model)).predict_proba(["another post that is not in the cache"], TARGET)
    assert read_feature_cache() == expected


def test_frozen_model_can_be_pickled_after_prediction(frozen_model):
    expected = frozen_model.predict_proba(["an unseen post"], TARGET)
    unpickled_model = pickle.loads(pickle.dumps(frozen_model))
    np.testing.assert_array_equal(unpickled_model.predict_proba(["an unseen post"], TARGET), expected)


def test_interrupted_prediction_encodes_each_distinct_post_once(
    cli, zero_shot_directory, encoded_post_counts, monkeypatch
):
    distinct_texts = [f"post {letter} {'x' * length}" for length in range(7) for letter in "abcdefghij"]
    Path("posts.txt").write_text("".join(f"{text}\n" for text in distinct_texts * 2))
    monkeypatch.setattr("stancelab.inference.batch_prediction.get_max_chunk_rows", lambda *_: 20)
    argv = ["predict", zero_shot_directory, "posts.txt", "--target", "Cats", "-o", "out.csv"]
    original_predict_posts = StanceModel.predict_posts

    def interrupt_third_chunk(self, posts):
        if len(encoded_post_counts) == 2:
            raise KeyboardInterrupt
        return original_predict_posts(self, posts)

    with monkeypatch.context() as patch:
        patch.setattr(StanceModel, original_predict_posts.__name__, interrupt_third_chunk)
        assert cli(*argv, expect_success=False).exit_code == 130
    assert not list(Path().glob("*.csv"))
    cli(*argv)
    assert encoded_post_counts == [20, 20, 20, 10]
    texts = Path("posts.txt").read_text().splitlines()
    expected = StanceModel.load(zero_shot_directory).predict_proba(texts, "Cats")
    np.testing.assert_allclose([float(row["p_favor"]) for row in read_rows("out.csv", ",")], expected[:, 0], atol=1e-6)


def test_predict_warns_about_truncated_post(cli):
    Path("posts.txt").write_text("word " * 2000 + "\n[SEP] short\n")
    model_directory = FIXTURES_DIRECTORY / "format-2"
    target = StanceModel.load(model_directory).trained_targets[0]
    assert "Truncated 1 post(s)" in cli("predict", model_directory, "posts.txt", "--target", target).err


def test_finetuned_model_learns_separable_data(tiny_encoder_directory):
    texts = []
    for index in range(60):
        cue_word = "zzz" if index % 2 else "qqq"
        filler_word = "abcde"[index % 5] * (index // 5 + 1)
        texts.append(f"{cue_word} {filler_word}")
    columns = {"text": texts, "label": ["con", "pro"] * 30}
    settings = FAST_SETTINGS | {
        "model.encoder": tiny_encoder_directory,
        "model.lr": 3e-3,
        "trainer.max_epochs": 8,
        "cv.near_copies": False,
    }
    model = stancelab.train(columns, model="finetuned", target="Cats", settings=settings)
    assert model.metrics["cv"]["f_avg"] > 85
    assert model.predict(["zzz ab", "qqq ab"]) == ["FAVOR", "AGAINST"]


@pytest.mark.parametrize("save_encoder", [save_t5_encoder, save_bertweet_encoder])
@pytest.mark.parametrize("model", ["frozen", "finetuned", "nbow"])
def test_train_supports_other_architectures(save_encoder, model):
    save_encoder(Path("encoder"))
    settings = FAST_SETTINGS | {get_encoder_key(model): "encoder", "trainer.max_epochs": 1}
    stancelab.train(get_single_target_columns(), model=model, settings=settings).save("model")
    probabilities = StanceModel.load("model").predict_proba(["the office", "i work at home"])
    assert not np.allclose(probabilities[0], probabilities[1], atol=1e-7)


@pytest.mark.parametrize(
    ("missing_file_names", "message"),
    [(["tokenizer.json", "vocab.txt"], "tokenizer files are missing"), (["model.safetensors"], "save_pretrained")],
)
@pytest.mark.parametrize("model", ["frozen", "finetuned", "nbow"])
def test_train_rejects_encoder_with_missing_files(tiny_encoder_directory, missing_file_names, message, model):
    shutil.copytree(tiny_encoder_directory, "encoder", ignore=shutil.ignore_patterns(*missing_file_names))
    with pytest.raises(StanceError, match=message):
        stancelab.train(
            get_single_target_columns(), model=model, settings=FAST_SETTINGS | {get_encoder_key(model): "encoder"}
        )


def test_train_rejects_truncated_tokenizer_file(tiny_encoder_directory):
    path = Path(shutil.copytree(tiny_encoder_directory, "encoder"), "tokenizer.json")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(StanceError, match=r"tokenizer\.json is missing or truncated"):
        train_frozen_model("encoder")


def test_predict_rejects_changed_tokenization(frozen_model, monkeypatch):
    frozen_model.save("model")
    monkeypatch.setattr("stancelab.encoders.tokenizer.replace_links", lambda text: text.replace("NOT", ""))
    with pytest.raises(StanceError, match="Tokenization mismatch"):
        StanceModel.load("model").predict("hello", TARGET)


@pytest.mark.slow
def test_pretrained_encoder_outperforms_majority_baseline(pretrained_run):
    metrics = read_metrics(pretrained_run)
    assert metrics["cv"]["f_avg"] > metrics["majority_cv"]["f_avg"] + 20
    assert StanceModel.load(pretrained_run).predict("I love it, the best thing ever", TARGET) == ["FAVOR"]


@pytest.mark.slow
def test_run_records_metadata_of_pretrained_encoder(pretrained_run):
    member_metrics = read_metrics(pretrained_run)["members"][0]
    assert len(member_metrics["revision"]) == 40
    assert member_metrics["precision"] == "int8"


@pytest.mark.slow
def test_pretrained_encoder_predictions_are_independent_of_batch(pretrained_run):
    model = StanceModel.load(pretrained_run)
    texts = read_sample_columns()["Tweet"][:40]
    single_probabilities = np.concatenate([model.predict_proba(text, TARGET) for text in texts[:10]])
    np.testing.assert_allclose(model.predict_proba(texts, TARGET)[:10], single_probabilities, atol=1e-12)


def test_zero_shot_rejects_encoder_without_nli_labels(pretrained_encoder):
    with pytest.raises(StanceError, match="NLI model"):
        StanceModel.zero_shot(pretrained_encoder)
