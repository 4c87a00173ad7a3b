"""Fixtures that all tests share."""

import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from stancelab.cli import main
from tests.helpers import SMOKE_OVERRIDES, CommandResult, read_sample_rows

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

if "STANCELAB_DATA" in os.environ:
    os.environ["STANCELAB_DATA"] = str(Path(os.environ["STANCELAB_DATA"]).resolve())


def pytest_collection_finish():
    """Exempt the imported libraries' objects from garbage collection, each pass over which takes about a second."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolated_directories(tmp_path_factory):
    """Isolate the tests from the user's caches and W&B settings."""
    for variable in ("STANCELAB_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[variable] = str(tmp_path_factory.mktemp("private"))
    for variable in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_PROJECT", "WANDB_ENTITY"):
        os.environ.pop(variable, None)


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    """Run each test in its own empty directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process, and asserts that its exit code matches `expect_success`."""

    def run_command(*argv, expect_success=True):
        capsys.readouterr()
        exit_message = ""
        try:
            exit_code = main([str(argument) for argument in argv])
        except SystemExit as system_exit:
            exit_code = system_exit.code
        if isinstance(exit_code, str):
            # The interpreter would print this message, and exit with code 1.
            exit_message = exit_code + "\n"
            exit_code = 1
        stdout, stderr = capsys.readouterr()
        stderr += exit_message
        assert (exit_code == 0) == expect_success, stderr
        return CommandResult(exit_code, stdout, stderr)

    return run_command


@pytest.fixture(scope="session")
def tan_run_directory(tmp_path_factory, isolated_directories):
    """The run directory of a small TAN model that is trained on the bundled sample."""
    run_directory = tmp_path_factory.mktemp("tan") / "run"
    assert main(["train", *SMOKE_OVERRIDES, f"hydra.run.dir={run_directory}"]) == 0
    return run_directory


@pytest.fixture(scope="session")
def tiny_encoder_directory(tmp_path_factory):
    """The directory of a randomly initialized NLI model, whose vocabulary is the characters of the bundled sample."""
    import torch
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    sample_text = " ".join(row["Tweet"].lower() for row in read_sample_rows())
    characters = sorted({character for character in sample_text if not character.isspace()})
    continuation_tokens = [f"##{character}" for character in characters if character.isascii()]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *continuation_tokens]
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(tokens),
        id2label=dict(enumerate(["contradiction", "neutral", "entailment"])),
        initializer_range=0.3,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
    )
    directory = tmp_path_factory.mktemp("encoder")
    BertForSequenceClassification(config).save_pretrained(directory)
    BertTokenizer(vocab={token: token_id for token_id, token in enumerate(tokens)}).save_pretrained(directory)
    return directory
