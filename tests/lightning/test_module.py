"""`StanceModule` under a user's own Trainer."""

import os
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch

from stancelab import StanceError, StanceModel
from stancelab.lightning import StanceDataModule, StanceModule
from tests.helpers import compute_f_avg, read_rows
from tests.lightning.helpers import create_datamodule, create_trainer, flatten_parameters
from tests.training_helpers import get_doc_code_blocks, make_separable_rows

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


class ParameterRecorder(pl.Callback):
    """A callback that records the parameters after each training step."""

    def __init__(self):
        self.parameters_by_step = []

    def on_train_batch_end(self, trainer, module, *_):
        self.parameters_by_step.append(flatten_parameters(module))


@pytest.fixture(scope="module")
def datamodule():
    return create_datamodule()


@pytest.mark.slow
def test_docs_trainer_example_matches_saved_model():
    Path("example.py").write_text(
        "\n".join(get_doc_code_blocks("lightning.md", "Your own Trainer", "python")), encoding="utf-8"
    )
    namespace = runpy.run_path("example.py")
    test_posts = namespace["data"].test_posts
    model = StanceModel.load("my-model")
    gold_labels = [model.labels[label_index] for label_index in test_posts.labels]
    assert len(gold_labels) == 20
    assert namespace["scores"]["test/f_avg"] == pytest.approx(
        compute_f_avg(gold_labels, model.predict(test_posts.texts))
    )
    trainer_probabilities = torch.cat(create_trainer().predict(namespace["module"], datamodule=namespace["data"]))
    np.testing.assert_allclose(trainer_probabilities, model.predict_proba(test_posts.texts), atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif("STANCELAB_DATA" not in os.environ, reason="needs the benchmarks")
def test_module_beats_majority_baseline_on_semeval():
    pl.seed_everything(0)
    data = StanceDataModule(data="semeval", target="Atheism", folds=5, fold=0, embeddings="random")
    trainer = pl.Trainer(max_epochs=8, callbacks=[pl.callbacks.EarlyStopping("val/f_avg", mode="max")])
    trainer.fit(StanceModule(net="tan"), datamodule=data)
    # Always predicting AGAINST scores 42.1.
    assert trainer.test(ckpt_path="best", datamodule=data)[0]["test/f_avg"] > 45


def test_module_trains_on_all_rows_of_table_without_target_column():
    data_frame = pd.DataFrame(make_separable_rows(["cats"], 60)).drop(columns="target")
    data = StanceDataModule(data_frame, "cats", fold=None, embeddings="random", batch_size=8, labels=["pro", "con"])
    pl.seed_everything(0)
    module = StanceModule("nbow", lr=0.02)
    # With a logger, Lightning merges the hyperparameters of the module and the datamodule.
    create_trainer(max_epochs=3, logger=pl.loggers.CSVLogger(".")).fit(module, datamodule=data)
    assert module.to_model(data).predict(["it says yes", "it says no"]) == ["con", "pro"]
    assert len(read_rows("lightning_logs/version_0/metrics.csv", ",")) == 3


def test_module_rejects_batch_size():
    with pytest.raises(StanceError, match="StanceDataModule"):
        StanceModule(batch_size=8)


def fit_lstm(datamodule, tune_vectors, epoch_count, checkpoint_directory, resume_path=None):
    """Return the final parameters of a seeded fit without dropout, and the path of its checkpoint."""
    pl.seed_everything(0)
    module = StanceModule("lstm", hidden=8, dropout=0, vector_dropout=0, tune_vectors=tune_vectors)
    checkpoint_callback = pl.callbacks.ModelCheckpoint(checkpoint_directory)
    trainer = create_trainer(max_epochs=epoch_count, callbacks=[checkpoint_callback])
    trainer.fit(module, datamodule=datamodule, ckpt_path=resume_path)
    return flatten_parameters(module), checkpoint_callback.best_model_path


@pytest.mark.parametrize("tune_vectors", [False, True])
def test_resumed_fit_matches_uninterrupted_fit(datamodule, tune_vectors):
    expected_parameters, _ = fit_lstm(datamodule, tune_vectors, 4, "uninterrupted")
    halfway_parameters, checkpoint_path = fit_lstm(datamodule, tune_vectors, 2, "halfway")
    assert not torch.allclose(halfway_parameters, expected_parameters)
    resumed_parameters, _ = fit_lstm(datamodule, tune_vectors, 4, "resumed", checkpoint_path)
    torch.testing.assert_close(resumed_parameters, expected_parameters)


@pytest.mark.parametrize("tune_vectors", [False, True])
def test_load_from_checkpoint_restores_parameters(datamodule, tune_vectors):
    expected_parameters, checkpoint_path = fit_lstm(datamodule, tune_vectors, 1, "checkpoints")
    module = StanceModule.load_from_checkpoint(checkpoint_path)
    torch.testing.assert_close(flatten_parameters(module), expected_parameters)


@pytest.mark.parametrize("tune_vectors", [False, True])
def test_checkpoint_rejects_other_word_vectors(datamodule, tune_vectors):
    _, checkpoint_path = fit_lstm(datamodule, tune_vectors, 1, "checkpoints")
    other_datamodule = create_datamodule(seed=1)
    loaded_module = StanceModule.load_from_checkpoint(checkpoint_path)
    with pytest.raises(StanceError, match="other word vectors"):
        create_trainer().test(loaded_module, datamodule=other_datamodule)
    with pytest.raises(StanceError, match="other word vectors"):
        create_trainer().test(StanceModule("lstm"), datamodule=other_datamodule, ckpt_path=checkpoint_path)


def test_checkpoint_reproduces_its_validation_loss(datamodule):
    checkpoint_callback = pl.callbacks.ModelCheckpoint(monitor="val/loss", save_top_k=-1)
    trainer = create_trainer(max_epochs=3, callbacks=[checkpoint_callback])
    trainer.fit(StanceModule("nbow"), datamodule=datamodule)
    loss_by_path = {path: loss.item() for path, loss in checkpoint_callback.best_k_models.items()}
    assert len(set(loss_by_path.values())) == 3
    for path, loss in loss_by_path.items():
        assert trainer.validate(ckpt_path=path, datamodule=datamodule)[0]["val/loss"] == pytest.approx(loss)


@pytest.mark.parametrize("window_epochs", [0, 0.5, 2])
def test_final_weights_are_moving_average_of_each_fit(datamodule, window_epochs):
    epoch_count = 3
    module = StanceModule("nbow", averaging=window_epochs)
    for _ in range(2):
        recorder = ParameterRecorder()
        trainer = create_trainer(max_epochs=epoch_count, callbacks=[recorder], enable_checkpointing=False)
        trainer.fit(module, datamodule=datamodule)
        parameters_by_step = recorder.parameters_by_step
        window_steps = window_epochs * len(parameters_by_step) / epoch_count
        average = parameters_by_step[0]
        for update_count, parameters in enumerate(parameters_by_step[1:], 1):
            averaging_rate = max(1 / window_steps, 2 / (update_count + 2)) if window_epochs else 1
            average = average + averaging_rate * (parameters - average)
        torch.testing.assert_close(flatten_parameters(module), average)
        assert torch.allclose(average, parameters_by_step[-1], atol=1e-6) == (window_epochs == 0)


@pytest.mark.parametrize(("interval", "expected_decay"), [(None, 0.5**2), ("step", 0.5**12)])
def test_module_accepts_factory_functions(datamodule, interval, expected_decay):
    def create_scheduler(optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"scheduler": scheduler, "interval": interval} if interval else scheduler

    trainer = create_trainer(max_epochs=2, enable_checkpointing=False)
    trainer.fit(StanceModule("nbow", partial(torch.optim.SGD, lr=0.1), create_scheduler), datamodule=datamodule)
    assert isinstance(trainer.optimizers[0], torch.optim.SGD)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 * expected_decay)
