"""Lightning's Trainer arguments, callbacks, optimizers and loggers, as settings of `stancelab train`."""

import contextlib
import os
from pathlib import Path

import numpy as np
import pytest

import stancelab
from stancelab.cli import main
from stancelab.lightning import StanceModule
from tests.helpers import SMOKE_OVERRIDES, read_metrics, read_rows
from tests.training_helpers import (
    ONE_TARGET_OVERRIDES,
    TINY_SETTINGS,
    convert_rows_to_columns,
    get_doc_commands,
    make_separable_rows,
    read_details,
    read_probabilities,
)

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")

TRAIN_SMALL_TAN_ARGV = ["train", *SMOKE_OVERRIDES, *ONE_TARGET_OVERRIDES, "model.hidden=8"]
# From the same seed, each precision would draw different dropout masks.
NO_DROPOUT_SETTINGS = {"model.dropout": 0, "model.vector_dropout": 0}

# The callback blocks each epoch until the logger has received the previous one.
BLOCKING_CALLBACK_SOURCE = """
import os
import time
from pathlib import Path

import pytorch_lightning as pl

class PidLogger(pl.loggers.logger.DummyLogger):
    def log_metrics(self, metrics, step=None):
        Path(f"logged-{step}").write_text(str(os.getpid()))

class WaitForLogger(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        for _ in range(6000):
            if not trainer.current_epoch or Path(f"logged-{trainer.current_epoch}").exists():
                Path(f"trained-{os.getpid()}").touch()
                return
            time.sleep(0.01)
        raise RuntimeError("The logger did not receive the previous epoch within 60 s.")
"""
ZERO_WEIGHTS_CALLBACK_SOURCE = """
import pytorch_lightning as pl

class ZeroWeights(pl.Callback):
    def on_fit_end(self, trainer, module):
        for parameter in module.parameters():
            parameter.data.zero_()
"""


def compute_tan_probabilities(extra_settings):
    """Train a tiny TAN with `extra_settings`, and return its probabilities for the training texts."""
    settings = TINY_SETTINGS | {
        "trainer.max_epochs": 3,
        "model.hidden": 8,
        "cv.select": False,
        "trainer.precision": "fp32",
    }
    train_table = convert_rows_to_columns(make_separable_rows(["cats"], 24))
    model = stancelab.train(train_table, embeddings="random", settings=settings | extra_settings)
    return model.predict_proba(train_table["text"])


@pytest.fixture(scope="module")
def default_probabilities():
    return compute_tan_probabilities({})


@pytest.fixture(scope="module")
def float32_probabilities():
    return compute_tan_probabilities(NO_DROPOUT_SETTINGS | {"trainer.precision": "32-true"})


@pytest.fixture(scope="module")
def docs_run_directories(tmp_path_factory):
    """Return the run directories of the documented commands, in order: TensorBoard, CSVLogger and RMSprop."""
    working_directory = tmp_path_factory.mktemp("docs")
    run_directories = []
    with contextlib.chdir(working_directory):
        for index, argv in enumerate(get_doc_commands("lightning.md", "Lightning from the command line")):
            assert (
                main([*argv, *ONE_TARGET_OVERRIDES, "trainer.workers=2", "model.hidden=8", f"hydra.run.dir={index}"])
                == 0
            )
            run_directories.append(working_directory / str(index))
    return run_directories


@pytest.mark.slow
def test_tensorboard_logger_matches_run_files(docs_run_directories):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_directory = docs_run_directories[0]
    events = EventAccumulator(str(next(run_directory.rglob("events.*")))).Reload()
    history = read_details(run_directory)["curves"][1]["points"]
    logged_losses = [(event.step, event.value) for event in events.Scalars("Remote work/fold 2/held_out_loss")]
    assert logged_losses == [(metrics["epoch"], pytest.approx(metrics["held_out_loss"])) for metrics in history]
    assert events.Scalars("test/f_avg")[0].value == pytest.approx(read_metrics(run_directory)["test"]["f_avg"])


@pytest.mark.slow
def test_lr_monitor_logs_decaying_learning_rate(docs_run_directories):
    rows = read_rows(next(docs_run_directories[1].rglob("metrics.csv")), ",")
    column = "Remote work/fold 1/lr-Adam"
    first_learning_rate, last_learning_rate = (float(row[column]) for row in rows if row[column])
    assert 4e-3 > first_learning_rate > last_learning_rate


@pytest.mark.slow
def test_checkpoint_callback_saves_each_fold(docs_run_directories):
    paths = docs_run_directories[1].glob("lightning_logs/*/checkpoints/*.ckpt")
    assert [StanceModule.load_from_checkpoint(path).hparams["hidden"] for path in paths] == [8, 8]


@pytest.mark.slow
def test_docs_commands_train_different_models(docs_run_directories):
    assert (
        read_probabilities(docs_run_directories[0])
        != read_probabilities(docs_run_directories[1])
        != read_probabilities(docs_run_directories[2])
    )


def test_logger_receives_epochs_while_worker_trains(cli, write_user_module):
    write_user_module(BLOCKING_CALLBACK_SOURCE)
    overrides = ["logger._target_=mynets.PidLogger", "callbacks.wait._target_=mynets.WaitForLogger"]
    cli(*TRAIN_SMALL_TAN_ARGV, "trainer.workers=2", *overrides)
    assert Path("logged-1").read_text() == Path("logged-2").read_text() == str(os.getpid())
    assert list(Path().glob("trained-*"))
    assert not Path(f"trained-{os.getpid()}").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw"},
        {"optimizer": "sgd"},
        {"scheduler": "cosine"},
        {"scheduler": "plateau", "scheduler.patience": 0, "scheduler.threshold": 0.9},
        {"trainer.gradient_clip_val": 1e-3},
        {"trainer.gradient_clip_val": 1, "trainer.precision": "bf16-mixed"},
        {"trainer.accumulate_grad_batches": 2},
        {"trainer.max_steps": 8},
        {
            "callbacks": "early_stopping",
            "callbacks.early_stopping.patience": 0,
            "callbacks.early_stopping.min_delta": 99,
        },
    ],
    ids=str,
)
def test_training_setting_changes_model(default_probabilities, settings):
    actual_probabilities = compute_tan_probabilities(settings)
    assert np.isfinite(actual_probabilities).all()
    assert not np.array_equal(actual_probabilities, default_probabilities)


@pytest.mark.parametrize(
    "settings",
    [
        {"trainer.precision": 32, "trainer.devices": 1},
        {"callbacks": ["checkpoint", "lr_monitor"], "trainer.num_sanity_val_steps": 1},
        {"trainer.val_check_interval": 0.5},
    ],
    ids=str,
)
def test_neutral_setting_preserves_model(default_probabilities, settings):
    np.testing.assert_array_equal(compute_tan_probabilities(settings), default_probabilities)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed", "64-true"])
def test_precision_approximates_float32(float32_probabilities, precision):
    actual_probabilities = compute_tan_probabilities(NO_DROPOUT_SETTINGS | {"trainer.precision": precision})
    assert 0 < abs(actual_probabilities - float32_probabilities).max() < 0.03


def test_validation_scores_weights_changed_on_fit_end(cli, write_user_module):
    write_user_module(ZERO_WEIGHTS_CALLBACK_SOURCE)
    cli(*TRAIN_SMALL_TAN_ARGV, "cv.select=false", "callbacks.zero._target_=mynets.ZeroWeights", "hydra.run.dir=run")
    np.testing.assert_allclose(read_probabilities("run", "cv"), 1 / 3, atol=1e-4)


def test_trainer_argument_instantiates_profiler(cli):
    override = "+trainer.profiler={_target_:pytorch_lightning.profilers.SimpleProfiler,dirpath:.,filename:times}"
    cli(*TRAIN_SMALL_TAN_ARGV, "trainer.max_epochs=1", override)
    assert "training_step" in Path("fit-times.txt").read_text()


def test_finetuned_model_accepts_lightning_settings(tiny_encoder_directory):
    def compute_probabilities(extra_settings):
        settings = (
            TINY_SETTINGS
            | {"model.encoder": tiny_encoder_directory, "model.lr": 0.01, "model.epochs": 1}
            | extra_settings
        )
        return stancelab.train(
            convert_rows_to_columns(make_separable_rows(["cats"], 12)), model="finetuned", settings=settings
        ).predict_proba("yes")

    lightning_settings = {"scheduler": "cosine", "callbacks": "early_stopping", "trainer.gradient_clip_val": 0.01}
    actual_probabilities = compute_probabilities(lightning_settings)
    assert np.isfinite(actual_probabilities).all()
    assert not np.array_equal(actual_probabilities, compute_probabilities({}))


def test_refit_with_validation_callbacks_uses_best_validated_epoch(cli):
    trainer_overrides = ["trainer.max_epochs=5", "+trainer.check_val_every_n_epoch=2", "+trainer.min_epochs=5"]
    # These monitor a `val/` metric, which the refit does not log.
    monitor_overrides = ["callbacks=[early_stopping,checkpoint]", "scheduler=plateau"]
    cli(*TRAIN_SMALL_TAN_ARGV, *trainer_overrides, *monitor_overrides, "cv.final=refit", "hydra.run.dir=run")
    [member] = read_metrics("run")["members"]
    history = read_details("run")["curves"][0]["points"]
    validated_epochs = [metrics["epoch"] for metrics in history if "held_out_loss" in metrics]
    assert validated_epochs == [2, 4, 5]
    assert member["chosen"]["epoch"] == validated_epochs[np.argmax(member["score_by_checkpoint"])]


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("+trainer.devices=2", "trainer.workers"),
        ("+trainer.colour=red", "not an argument"),
        ("trainer.gradient_clip_val=1", "+trainer.gradient_clip_val"),
        ("+trainer.gradient_clip_val=much", "gradient_clip_val"),
        ("optimizer.lr=1", "optimizer=NAME"),
        ("trainer.precision=8", "bf16"),
        ("optimizer._target_=torch.optim.Nothing", "optimizer"),
        ("scheduler._target_=torch.optim.lr_scheduler.StepLR", "step_size"),
        ("+callbacks.mine.patience=1", "_target_"),
        ("callbacks.mine._target_=builtins.dict", "callbacks.mine"),
        ("logger._target_=fractions.Fraction", "not a Lightning logger"),
        ("+logger.colour=red", "logger.colour"),
        ("model.net=nowhere.Net", "nowhere"),
        ("model.net=pathlib.Path", "WordNet"),
    ],
)
def test_invalid_lightning_override_prints_one_line_error(cli, override, expected_message):
    error_line = cli(*TRAIN_SMALL_TAN_ARGV, override, expect_success=False).err.splitlines()[-1]
    assert error_line.startswith("error: ")
    assert expected_message in error_line
