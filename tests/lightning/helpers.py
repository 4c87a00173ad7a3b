"""Small datamodules and quiet Trainers."""

import pytorch_lightning as pl
import torch

from stancelab.lightning import StanceDataModule


def create_datamodule(target="Remote work", **arguments):
    """Return a datamodule of the sample data with small random word vectors."""
    return StanceDataModule("sample", target, embeddings="random", settings={"embeddings.width": 16}, **arguments)


def create_trainer(**arguments):
    """Return a CPU Trainer that prints and logs nothing, unless `arguments` override that."""
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return pl.Trainer(**defaults | arguments)


def flatten_parameters(module):
    """Return a copy of all parameters of `module` as one vector."""
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
