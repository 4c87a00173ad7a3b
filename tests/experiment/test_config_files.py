"""The files in conf/, and the errors for invalid overrides."""

from pathlib import Path

import pytest
import torch
import yaml
from omegaconf import OmegaConf

import stancelab
from stancelab import StanceError
from stancelab.configuration.compose import compose_config, to_settings
from stancelab.experiment.fingerprint import flatten_settings
from tests.helpers import REPOSITORY_ROOT, read_sample_columns

REQUIRED_OVERRIDES = {
    "file": ["embeddings.path=v.txt"],
    "llm": ["model.url=http://127.0.0.1:1/v1", "model.llm=m"],
    # For the default model, TAN, for_model/ replaces some of this file's values.
    "paper": ["model=lstm"],
}
# Composition expands a model's name to its settings, and converts `auto` workers to None.
CONVERTED_KEYS = ("model.members", "model.teacher", "model.second_opinion.model", "trainer.workers")


@pytest.mark.parametrize(
    "path", sorted((REPOSITORY_ROOT / "conf").glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_config_file_values_reach_settings(path):
    group = path.parent.name
    overrides = REQUIRED_OVERRIDES.get(path.stem, [])
    config = compose_config([f"{group}={path.stem}", *overrides], include_hydra_config=True)
    assert config.hydra.runtime.choices[group] == path.stem
    hydra_settings = OmegaConf.to_container(config.hydra, enum_to_str=True)
    actual_settings = flatten_settings(to_settings(config).model_dump() | {"hydra": hydra_settings})

    file_content = yaml.safe_load(path.read_bytes())
    file_content.pop("defaults", None)
    is_global = path.read_text("utf-8").startswith("# @package _global_")
    expected_settings = flatten_settings(file_content if is_global else {group: file_content})
    skipped_keys = (*CONVERTED_KEYS, *(override.partition("=")[0] for override in overrides if "." in override))
    for key, value in expected_settings.items():
        is_interpolation = "${" in str(value)
        is_resolved_by_validation = (key, value) == ("model.lr", "auto")
        if not (key.startswith(skipped_keys) or is_interpolation or is_resolved_by_validation):
            # Validation may convert a scalar to a one-element list, or to a string.
            assert actual_settings[key] in (value, [value], str(value)), key


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("model=tna", "lstme"),
        ("modle=tan", "embeddings"),
        ("model.hiden=3", "hidden"),
        ("cv.final=mean", "'folds' or 'refit'"),
        ("model.attention=mine", "'paper' or 'target'"),
        ("model.lr=-1", "greater than 0"),
        ("model.dropout=2", "less than 1"),
        ("model.joint=maybe", "'auto'"),
        ("+model.colour=red", "hidden"),
        ("data.train=posts.csv", "data=custom"),
        ("data=custom", "data.train"),
        ("embeddings=file", "embeddings.path"),
        ("seed=(", "seed"),
    ],
)
def test_train_invalid_override_prints_one_line_error(cli, override, expected_message):
    *log_lines, error_line = cli("train", "logger=none", override, expect_success=False).err.splitlines()
    assert error_line.startswith("error: ")
    assert expected_message in error_line
    assert all(line.startswith(("Data: ", "Language: ")) for line in log_lines)


def test_train_function_suggests_key_for_typo():
    with pytest.raises(StanceError, match="folds"):
        stancelab.train(read_sample_columns(), settings={"cv.flods": 3})


@pytest.mark.skipif(torch.cuda.device_count() or torch.backends.mps.is_available(), reason="has a GPU")
@pytest.mark.parametrize("model_name", ["tan", "svm"])
def test_train_missing_gpu_prints_one_line_error(cli, model_name):
    _, error_line = cli(
        "train", "logger=none", "trainer=gpu", f"model={model_name}", expect_success=False
    ).err.splitlines()
    assert error_line.startswith("error: PyTorch found no")
    assert not list(Path().rglob("metrics.json"))
