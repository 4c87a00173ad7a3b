"""Models and runs that a release has saved give the same predictions in every later release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from stancelab import StanceModel
from stancelab.core.posts import Posts
from tests.fake_llm_server import FakeLlmServer
from tests.format_fixtures import FIXTURE_NAMES, FIXTURES_DIRECTORY, write_fixture


@pytest.fixture
def server():
    with FakeLlmServer() as server:
        yield server


def iterate_json_keys(value, prefix):
    if isinstance(value, list):
        for element in value:
            yield from iterate_json_keys(element, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, element in value.items():
            yield f"{prefix}.{key}"
            yield from iterate_json_keys(element, f"{prefix}.{key}")


def get_stored_keys(directory):
    """Return the path of each file, and of each key in a JSON or safetensors file."""
    keys = set()
    for path in filter(Path.is_file, directory.rglob("*")):
        name = path.relative_to(directory).as_posix()
        keys.add(name)
        if path.suffix == ".json":
            keys.update(iterate_json_keys(json.loads(path.read_bytes()), name))
        elif path.suffix == ".safetensors":
            keys.update(f"{name}.{key}" for key in load_file(path))
    return keys


@pytest.mark.parametrize("fixture_name", ["format-1-encoders", "format-2", "format-2-second-opinion", *FIXTURE_NAMES])
def test_load_gives_recorded_predictions(fixture_name, server, monkeypatch):
    monkeypatch.setattr("stancelab.kernels.precision.has_native_bf16", lambda device: False)
    expected = json.loads((FIXTURES_DIRECTORY / fixture_name / "expected.json").read_text(encoding="utf-8"))
    model = StanceModel.load(FIXTURES_DIRECTORY / fixture_name, url=server.url)
    posts = Posts.from_texts(expected["texts"], expected["targets"])
    np.testing.assert_allclose(
        [predictor.compute_logits(posts) for predictor in model.predictors], expected["logits"], atol=2e-3
    )
    np.testing.assert_allclose(model.predict_proba(posts.texts, posts.targets), expected["probabilities"], atol=1e-3)


# A small batch and a large one take different code paths through the LSTM.
@pytest.mark.parametrize("copy_count", [1, 40])
def test_load_format_1_run_gives_recorded_predictions(copy_count):
    run_directory = FIXTURES_DIRECTORY / "format-1"
    expected = json.loads((run_directory / "expected.json").read_text(encoding="utf-8"))
    model = StanceModel.load(run_directory)
    probabilities = model.predict_proba(expected["texts"] * copy_count, expected["targets"] * copy_count)
    np.testing.assert_allclose(probabilities, expected["probabilities"] * copy_count, atol=1e-5)


def test_load_restores_format_2_metadata():
    model = StanceModel.load(FIXTURES_DIRECTORY / "format-2")
    assert model.labels == ("pro", "con", "neutral")
    assert len(model.training_rows) == 24
    assert model.predictors[2].hypothesis_encoder.feature_extractor.encoder.precision == "int8"


@pytest.mark.parametrize("fixture_name", ["format-1", "format-2", *FIXTURE_NAMES])
def test_report_reads_saved_run(cli, fixture_name):
    assert "on 1 run(s)" in cli("report", FIXTURES_DIRECTORY / fixture_name).err


@pytest.mark.parametrize("fixture_name", FIXTURE_NAMES)
@pytest.mark.slow
def test_train_writes_fixture_keys(fixture_name, server):
    """A failure means that the saved format changed. See "Saved formats" in docs/architecture.md."""
    write_fixture(fixture_name, server.url)
    assert get_stored_keys(Path(fixture_name)) == get_stored_keys(FIXTURES_DIRECTORY / fixture_name)


def test_save_preserves_format_2_keys():
    StanceModel.load(FIXTURES_DIRECTORY / "format-2").save("copy")
    assert get_stored_keys(Path("copy")) >= get_stored_keys(FIXTURES_DIRECTORY / "format-2" / "model")


def test_report_names_missing_key(cli):
    shutil.copytree(FIXTURES_DIRECTORY / "format-2", "run")
    metrics = json.loads(Path("run/metrics.json").read_bytes())
    del metrics["data"]["counts"]
    Path("run/metrics.json").write_text(json.dumps(metrics))
    assert "data.counts: Field required" in cli("report", "run", expect_success=False).err
