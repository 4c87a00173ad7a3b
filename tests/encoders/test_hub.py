"""Default encoders are pinned to a commit, downloads resume, and an encoder with missing weights is rejected."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

import stancelab
from stancelab.encoders.hub import ENCODERS_BY_ROLE, PINNED_REVISIONS, find_encoder, resolve_commit
from tests.encoders.helpers import get_single_target_columns
from tests.helpers import FAST_SETTINGS

FROZEN_INT8_CASE = ("frozen", {"model.encoder": "encoder"})
FROZEN_FP32_CASE = ("frozen", {"model.encoder": "encoder", "trainer.precision": "fp32"})
FINETUNED_CASE = ("finetuned", {"model.encoder": "encoder"})
DISTILLED_CASE = ("nbow", {"embeddings.encoder": "encoder"})


@pytest.fixture
def hub_with_newer_commits(monkeypatch):
    """A fake hub cache in which every repository's main branch is ahead of the pinned commit."""

    def get_cached_path(name, file_name, revision):
        return f"snapshots/{revision or 'newer-commit'}/{file_name}"

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", get_cached_path)
    resolve_commit.cache_clear()
    yield
    resolve_commit.cache_clear()


def copy_encoder_without_weights(encoder_directory, name_substring):
    path = Path(shutil.copytree(encoder_directory, "encoder"), "model.safetensors")
    tensors = load_file(path)
    remaining_tensors = {name: tensor.clone() for name, tensor in tensors.items() if name_substring not in name}
    assert len(remaining_tensors) < len(tensors)
    save_file(remaining_tensors, path, {"format": "pt"})


@pytest.mark.parametrize("role", ENCODERS_BY_ROLE)
@pytest.mark.parametrize("language", ["en", "zh", "de", "other"])
def test_find_encoder_pins_role_to_commit(hub_with_newer_commits, role, language):
    source = find_encoder(role, language)
    assert re.fullmatch("[0-9a-f]{40}", source.revision)
    assert source.revision == PINNED_REVISIONS[source.name]


def test_find_encoder_prefers_explicit_revision(hub_with_newer_commits):
    assert find_encoder(ENCODERS_BY_ROLE["nli"]["en"] + "@v2", "en").revision == "v2"


def test_find_encoder_follows_main_branch_of_other_encoders(hub_with_newer_commits):
    assert find_encoder("someone/encoder", "en").revision == "newer-commit"


@pytest.mark.parametrize(
    ("name_substring", "model_and_settings"),
    [
        *[
            ("layer.1.output.dense.weight", case)
            for case in (FROZEN_INT8_CASE, FROZEN_FP32_CASE, FINETUNED_CASE, DISTILLED_CASE)
        ],
        *[(name, case) for name in ("classifier.", "pooler.") for case in (FROZEN_INT8_CASE, FROZEN_FP32_CASE)],
    ],
)
def test_train_rejects_encoder_with_missing_weights(tiny_encoder_directory, name_substring, model_and_settings):
    copy_encoder_without_weights(tiny_encoder_directory, name_substring)
    model, settings = model_and_settings
    with pytest.raises(stancelab.StanceError, match=f"safetensors files lack .*{name_substring}"):
        stancelab.train(get_single_target_columns(), model=model, settings=FAST_SETTINGS | settings)


def test_encoder_source_loads_without_unused_pooler(tiny_encoder_directory):
    copy_encoder_without_weights(tiny_encoder_directory, "pooler.")
    assert len(find_encoder("encoder", "en").load_pretrained("AutoModel").encoder.layer) == 2


def test_download_encoder_resumes_interrupted_download(tiny_encoder_directory, monkeypatch, caplog):
    """The hub cache has one of two shards, and that one is truncated."""
    snapshot_directory = Path(shutil.copytree(tiny_encoder_directory, "snapshot"))
    weight_bytes = (snapshot_directory / "model.safetensors").read_bytes()
    (snapshot_directory / "model.safetensors").unlink()
    weight_map = {"first.weight": "model-1.safetensors", "second.weight": "model-2.safetensors"}
    (snapshot_directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    shard_paths = [snapshot_directory / file_name for file_name in weight_map.values()]
    shard_paths[0].write_bytes(weight_bytes[:1000])

    def download_missing_shards(name, dry_run=False, **options):
        missing_paths = [path for path in shard_paths if not path.exists()]
        if not dry_run:
            for path in missing_paths:
                path.write_bytes(weight_bytes)
        return [SimpleNamespace(file_size=91_000_000, will_download=True) for _ in missing_paths]

    monkeypatch.setattr("stancelab.encoders.hub._get_snapshot_directory", lambda *_: snapshot_directory)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_missing_shards)
    monkeypatch.setattr("stancelab.utils.console.log.handlers", [caplog.handler])
    assert find_encoder("someone/sharded-encoder", "en").path == snapshot_directory
    assert all(path.read_bytes() == weight_bytes for path in shard_paths)
    assert "182 MB" in caplog.text
