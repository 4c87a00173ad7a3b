"""A user's script that trains, tests and predicts in two processes: python -m tests.lightning.distributed_job"""

from itertools import chain

import pytorch_lightning as pl
import torch

from stancelab.lightning import StanceModule
from tests.lightning.helpers import create_datamodule, create_trainer, flatten_parameters

# These give 11 training batches and 9 validation rows, which two processes cannot share equally.
DATA_ARGUMENTS = {"folds": 9, "batch_size": 7}


class RankRecorder(pl.callbacks.BasePredictionWriter):
    """A callback that saves what each process trained on, ended with, and predicted."""

    def __init__(self):
        super().__init__("epoch")
        self.rows_by_epoch = {}

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        self.rows_by_epoch.setdefault(trainer.current_epoch, []).extend(batch.row_indices.tolist())

    def on_fit_end(self, trainer, module):
        fit_state = {"rows": self.rows_by_epoch, "parameters": flatten_parameters(module), "scores": module.scores}
        torch.save(fit_state, f"fit-{trainer.global_rank}.pt")

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        rank_predictions = {"probabilities": torch.cat(predictions), "indices": list(chain(*batch_indices[0]))}
        torch.save(rank_predictions, f"predict-{trainer.global_rank}.pt")


def run_job():
    """Run every stage. The workers are forked, which takes less time than importing torch again."""
    torch.set_num_threads(1)
    data = create_datamodule(**DATA_ARGUMENTS)
    module = StanceModule("nbow", tune_vectors=True)
    trainer = create_trainer(
        devices=2, strategy="ddp_fork", max_epochs=2, callbacks=[RankRecorder()], enable_checkpointing=False
    )
    trainer.fit(module, datamodule=data)
    test_scores = trainer.test(module, datamodule=data, verbose=False)[0]
    trainer.predict(module, datamodule=data)
    # A loader that is created outside the Trainer takes another path through Lightning.
    external_loader_scores = trainer.validate(module, data.val_dataloader(), verbose=False)[0]
    module.to_model(data).save("model")
    torch.save({"parameters": flatten_parameters(module), "scores": test_scores | external_loader_scores}, "main.pt")


if __name__ == "__main__":
    run_job()
